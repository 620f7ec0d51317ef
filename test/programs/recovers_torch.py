"""Recoveries with torch's groups. The argument names one of the functions."""

import hashlib
import os
import signal
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import muster

RANK = muster.rank()


def attempt():
    return int(os.environ["MUSTER_ATTEMPT"])


def die_if(condition):
    if condition:
        os.kill(os.getpid(), signal.SIGKILL)


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 9), nn.ReLU(), nn.Linear(9, 3))


def learn(model, optimizer, step):
    optimizer.zero_grad()
    model(torch.randn(4, 8, generator=torch.Generator().manual_seed(4 * step + RANK))).square().mean().backward()
    optimizer.step()


def digest(model):
    return hashlib.sha256(b"".join(p.detach().full_tensor().numpy().tobytes() for p in model.parameters())).hexdigest()


def hsdp():
    """Rank 3 dies at step 2. At the end, the weights are compared with those of a second model's run."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, optimizer, step = None, None, 0

    def shard(mesh):
        model = fully_shard(net(), mesh=mesh)
        return model, torch.optim.Adam(model.parameters())

    @muster.recoverable
    def train():
        nonlocal model, optimizer, step
        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        old, (model, optimizer) = (model, optimizer), shard(mesh)
        if old[0] is not None:
            model.load_state_dict(old[0].state_dict())
            optimizer.load_state_dict(old[1].state_dict())
        del old
        step = muster.catch_up(step, model, optimizer, group=mesh["replicate"])
        while step < 4:
            muster.barrier()
            die_if((RANK, attempt(), step) == (3, 0, 2))
            learn(model, optimizer, step)
            step += 1
        undisturbed = shard(mesh)
        for each in range(4):
            learn(*undisturbed, each)
        print("equal" if digest(model) == digest(undisturbed[0]) else "unequal", "in attempt", attempt())

    train()


def fsdp():
    from torch.distributed.fsdp import fully_shard

    born = attempt()

    @muster.recoverable
    def train():
        dist.init_process_group("gloo")
        muster.catch_up(0, fully_shard(net()))
        muster.barrier()
        die_if((RANK, attempt()) == (1, 0))

    train()
    print("born", born)


def waits():
    """Rank 1 dies while the others wait for each other, then as they make a group, then before they use the store."""
    born = attempt()

    @muster.recoverable
    def wait():
        die_if((RANK, attempt()) == (1, 2))
        time.sleep(0.5 * (attempt() == 2))
        dist.init_process_group("gloo")
        muster.barrier()
        if attempt() == 0:
            die_if(RANK == 1)
            dist.recv(torch.ones(1), {0: 2, 2: 3, 3: 0}[RANK])
        if attempt() == 1 == RANK:  # it stops once it has published its address, and never connects
            subprocess.Popen(["sh", "-c", "sleep 0.5; kill -STOP $PPID; sleep 1.5; kill -KILL $PPID"])
        elif attempt() == 1:
            time.sleep(1)
        dist.all_reduce(total := torch.ones(1), group=dist.new_group())
        print(RANK, "born", born, "sums", total.item())

    wait()


def repeats():
    """Rank 1 dies in each attempt but the last. Rank 0 keeps its last DDP, and tells what it holds."""
    model = net()
    optimizer, kept, usage = torch.optim.Adam(model.parameters()), {}, {}
    last = int(os.environ["TORCHELASTIC_MAX_RESTARTS"])

    @muster.recoverable
    def train():
        dist.init_process_group("gloo")
        muster.catch_up(attempt(), model, optimizer)
        assert all(parameter.grad is None for parameter in model.parameters())
        kept["old"], kept["ddp"] = kept.get("ddp"), nn.parallel.DistributedDataParallel(model)
        learn(kept["ddp"], optimizer, attempt())
        muster.barrier()
        pages = int(open("/proc/self/statm").read().split()[1])
        usage[attempt()] = len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), pages
        die_if(RANK and attempt() < last)
        learn(kept["ddp"], optimizer, attempt())

    train()
    if RANK == 0:
        print(*usage[last // 4], *usage[last])


globals()[sys.argv[1]]()
dist.destroy_process_group()
