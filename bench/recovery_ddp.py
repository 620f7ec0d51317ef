"""The job that recovery.py kills a rank of. Each rank tells its pid after an attempt's first step, and then waits."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

import muster

model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512))
optimizer = torch.optim.Adam(model.parameters())
step = 0


def train():
    global step
    # torchrun keeps its store from one attempt to the next, with the addresses of the dead in it.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    if sys.argv[1] == "recover":
        step = muster.catch_up(step, model, optimizer)
    ddp = nn.parallel.DistributedDataParallel(model)
    optimizer.zero_grad()
    ddp(torch.randn(32, 512)).square().mean().backward()
    optimizer.step()
    step += 1
    os.write(1, f"{rank} {os.getpid()}\n".encode())
    dist.recv(torch.empty(1), (rank + 1) % size)  # which nobody sends


(muster.recoverable(train) if sys.argv[1] == "recover" else train)()
