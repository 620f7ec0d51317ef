"""A PyTorch job in which one rank's data stops coming. It hangs until you end it, and muster says why."""

import os
import queue

import torch
import torch.distributed as dist

batches = queue.Queue()
for _ in range(7 if os.environ["RANK"] == "2" else 10):
    batches.put(torch.ones(8))

dist.init_process_group("gloo")
for _ in range(10):
    batch = batches.get()
    dist.all_reduce(batch)
