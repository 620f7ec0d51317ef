"""Times 4 DDP ranks to their first step, at the launch and after a kill: warm, cold and under torchrun."""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from figures import BEDS, ENV, MUSTER, duration, head, line

RANKS = 4
ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 3
PYTHON = f"{BEDS}/torch/bin/python"
LAUNCHERS = {
    "warm": [MUSTER, "run", "--warm", "-n", str(RANKS), "--max-restarts", "1", PYTHON],
    "cold": [MUSTER, "run", "-n", str(RANKS), "--max-restarts", "1", PYTHON],
    "torchrun": [f"{BEDS}/torch/bin/torchrun", "--standalone", f"--nproc-per-node={RANKS}", "--max-restarts=1"],
}
# torchrun keeps one store for all attempts, where a rank could find the address of a peer that is dead.
TRAIN = """
import os
import time

import torch
import torch.distributed as dist

store, rank, size = next(dist.rendezvous("env://"))
store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters())
model(torch.randn(32, 64)).sum().backward()
optimizer.step()
os.write(1, f"{os.getpid()}\\n".encode())
time.sleep(600)
"""


def family(pid):
    children = [word for file in Path(f"/proc/{pid}/task").glob("*/children") for word in file.read_text().split()]
    return [pid, *(member for child in children for member in family(child))]


def memory(pid):
    total = 0
    for member in family(pid):
        with contextlib.suppress(OSError):
            total += int(Path(f"/proc/{member}/smaps_rollup").read_text().partition("Pss:")[2].split()[0]) * 1024
    return total


def measure(argv):
    """The seconds to the first step, those from a kill to the next, and the job's bytes."""
    began = time.perf_counter()
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(argv, env=ENV | {"OMP_NUM_THREADS": "1", "MUSTER_WARM": "0"}, **pipes) as job:
        try:
            ranks = [int(job.stdout.readline()) for _ in range(RANKS)]
            launch, used = time.perf_counter() - began, memory(job.pid)
            began = time.perf_counter()
            os.kill(ranks[-1], signal.SIGKILL)
            for _ in range(RANKS):
                int(job.stdout.readline())
            return launch, time.perf_counter() - began, used
        finally:
            job.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(TRAIN)
        rounds = [{name: measure([*argv, script]) for name, argv in LAUNCHERS.items()} for _ in range(ROUNDS)]
    head(f"{RANKS} DDP ranks", "`--warm`", "Cold", "torchrun", "Warm over cold", "Range (rounds)", "Goal")
    rows = [
        ("Launch to first step", duration, 0.45),
        ("Kill to first step of the next attempt", duration, 0.1),
        ("Memory of the job (PSS)", lambda count: f"{count / 1e6:.0f} MB", 0.5),
    ]
    for i, (case, show, goal) in enumerate(rows):
        ratios = [each["warm"][i] / each["cold"][i] for each in rounds]
        ratio = statistics.median(ratios)
        medians = [show(statistics.median(each[name][i] for each in rounds)) for name in LAUNCHERS]
        spread = f"{min(ratios):.2g}-{max(ratios):.2g} ({ROUNDS})"
        line([case, *medians, f"{ratio:.2g}", spread, f"{goal:g}" + ", missed" * (ratio > goal)])
