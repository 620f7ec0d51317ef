"""Ranks 0 and 1 have queued two collectives and gone on. Rank 3 receives from rank 2, which does nothing."""

import os
import time

import torch.distributed

rank = int(os.environ["RANK"])
__import__("colorsys")  # torch goes on importing
torch.distributed.distributed_c10d.new_group("0", range(4))
torch.record("0", "send 0->1", 0, done=False, p2p=True)  # a part of a batch is never retired
torch.record("0", "all_reduce", 1206, done=True)
if rank < 2:
    torch.record("0", "_all_gather_base", 1207, done=False)  # gather
    torch.record("0", "all_reduce", 1208, done=False)
if rank == 3:
    torch.distributed.distributed_c10d.new_group("1", [2, 3])
    torch.record("1", "recv 1<-0", 0, done=False, p2p=True)  # receive
print("up")
time.sleep(600)  # pause
