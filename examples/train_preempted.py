"""Data-parallel training that saves a checkpoint on SIGTERM, and goes on from it when it is started again."""

import os
import signal
import sys

import torch
import torch.distributed as dist

CHECKPOINT = "checkpoint.pt"
STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000

told_to_stop = False


def on_sigterm(*_: object) -> None:
    global told_to_stop
    told_to_stop = True


signal.signal(signal.SIGTERM, on_sigterm)
dist.init_process_group("gloo")
model, step = torch.nn.Linear(32, 1), 0
optimizer = torch.optim.Adam(model.parameters())
if os.path.exists(CHECKPOINT):
    step, weights, moments = torch.load(CHECKPOINT)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
ddp = torch.nn.parallel.DistributedDataParallel(model)
if dist.get_rank() == 0:
    print(f"begins at step {step}")

# The signal reaches the ranks at different moments, so they agree on the step at which to stop.
stop = torch.zeros(1)
while step < STEPS and not stop.item():
    x = torch.randn(64, 32)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(ddp(x), x.sum(1, keepdim=True)).backward()
    optimizer.step()
    step += 1
    dist.all_reduce(stop.fill_(told_to_stop))

if dist.get_rank() == 0:
    torch.save((step, model.state_dict(), optimizer.state_dict()), CHECKPOINT + ".new")
    os.replace(CHECKPOINT + ".new", CHECKPOINT)  # so that a kill never leaves half a file
    print(f"saved step {step}")
dist.barrier()
dist.destroy_process_group()
