"""Data-parallel training that survives the death of a rank, with no checkpoint:

    muster run -n 4 --max-restarts 3 --warm examples/ddp_recover.py

Kill any of the pids that it prints, or give --kill-at. The final weights are the same, bit for bit, as those of
a run left alone.
"""

import argparse
import hashlib
import os
import signal

import torch
import torch.distributed as dist
from torch import nn

import muster
import muster.torch  # registers the backend "muster"

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--backend", default="gloo", choices=["gloo", "muster"])
parser.add_argument("--steps", type=int, default=5000)
parser.add_argument("--log-every", type=int, default=500)
parser.add_argument("--kill-at", type=int, metavar="STEP", help="the last rank kills itself at this step, once")
args = parser.parse_args()

# What lives outside the recoverable function survives.
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters())
step = 0


def loss_of(ddp: nn.Module) -> torch.Tensor:
    """The batch depends on the step and the rank alone, so a step that is repeated sees the same one."""
    seed = step * dist.get_world_size() + dist.get_rank()
    x = torch.randn(64, 32, generator=torch.Generator().manual_seed(seed))
    return nn.functional.mse_loss(ddp(x), x.sin().sum(1, keepdim=True))


@muster.recoverable
def train() -> None:
    global step
    dist.init_process_group(args.backend)
    step = muster.catch_up(step, model, optimizer)
    ddp = nn.parallel.DistributedDataParallel(model)
    loss_of(ddp).backward()  # only for equal bits: a new DDP adds up its first gradients in another order
    print(f"rank {dist.get_rank()}, pid {os.getpid()}, begins at step {step}", flush=True)
    while step < args.steps:
        if (step, dist.get_rank() + 1, os.getenv("MUSTER_ATTEMPT")) == (args.kill_at, dist.get_world_size(), "0"):
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        loss = loss_of(ddp)
        loss.backward()
        optimizer.step()
        step += 1
        if step % args.log_every == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)


train()
weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
print(f"weights {hashlib.sha256(weights).hexdigest()[:16]}")
dist.destroy_process_group()
