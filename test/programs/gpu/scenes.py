"""The scene that is named on the command line. Where one goes wrong, rank 1 is the cause."""

import datetime
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from devices import DEVICE, RANK, init, total

PRELOADED = "torch._dynamo" in sys.modules  # which only a warm parent imports unasked


def place():
    init()
    node = None
    if DEVICE.type == "cuda":
        gpu = torch.cuda.get_device_properties(DEVICE)
        address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        node = Path("/sys/bus/pci/devices", address, "numa_node")
    node = int(node.read_text()) if node and node.exists() else -1
    print(json.dumps({"sum": total(RANK + 1), "node": node, "cpus": sorted(os.sched_getaffinity(0))}))
    dist.destroy_process_group()


def bad_index():
    init()
    total(1)
    torch.ones(4, device=DEVICE)[torch.tensor([RANK * 99], device=DEVICE)].item()
    total(1)


def stay_away():
    """In the group's very first call, unless that would make the communicator."""
    init(cpu_backend="like_nccl")
    if DEVICE.type == "cuda":
        total(1)
    if RANK == 1:
        time.sleep(600)  # pause
    total(1)


def time_out():
    init()
    total(1)
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))
    if RANK == 1:
        time.sleep(600)
    total(1)


def fail_once():
    init()
    print(os.environ["MUSTER_ATTEMPT"], total(RANK + 1), PRELOADED, flush=True)
    total(1)
    if (os.environ["MUSTER_ATTEMPT"], RANK) == ("0", 1):
        sys.exit(3)
    total(1)
    dist.destroy_process_group()


def recover():
    import muster

    torch.manual_seed(0)
    model, step = torch.nn.Linear(4, 1).to(DEVICE), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    expected = torch.nn.Linear(4, 1).to(DEVICE)
    expected.load_state_dict(model.state_dict())

    def loss(net, step):
        return (net(torch.full((2, 4), step / 10, device=DEVICE)) - 1).square().mean()

    @muster.recoverable
    def train():
        nonlocal step
        init()
        step = muster.catch_up(step, model, optimizer)
        ddp = torch.nn.parallel.DistributedDataParallel(model)
        while step < 6:
            if (os.environ["MUSTER_ATTEMPT"], RANK, step) == ("0", 1, 3):
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            loss(ddp, step).backward()
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            muster.barrier()
            optimizer.step()
            step += 1

    train()
    alone = torch.optim.SGD(expected.parameters(), lr=0.1, momentum=0.9)
    for number in range(6):
        alone.zero_grad()
        loss(expected, number).backward()
        alone.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    print("trained", step)
    dist.destroy_process_group()


globals()[sys.argv[1]]()
