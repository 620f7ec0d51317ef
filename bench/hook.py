"""Times what the hook adds to Python's start and to a step of DDP, and the diagnosis of 10,000 ranks."""

import re
import statistics
import subprocess
import sys

from figures import BEDS, ENV, MUSTER, REPOSITORY, duration, head, line

CONTENDERS = {"hook": [], "none": ["--no-inspect"]}
DDP = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
layers = [torch.nn.Linear(512, 512) for _ in range(4)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
batch = torch.ones(64, 512)
for steps in 30, 300:
    began = time.perf_counter()
    for _ in range(steps):
        model(batch).sum().backward()
if dist.get_rank() == 0:
    print("seconds", (time.perf_counter() - began) / steps)
"""
# The rank is a shell, so that the clock begins just before Python does. Each job compiles the hook anew.
START = f"""{sys.executable} -c "import sys, time; print('seconds', time.time() - float(sys.argv[1]))" $EPOCHREALTIME"""


def compare(case, rounds, args, goal):
    times = {name: [] for name in CONTENDERS}
    for turn in range(rounds):
        for name in sorted(CONTENDERS, reverse=turn % 2 == 1):
            argv = [MUSTER, "run", *CONTENDERS[name], *args]
            out = subprocess.check_output(argv, env=ENV | {"LC_ALL": "C"}, stderr=subprocess.DEVNULL, text=True)
            times[name].append(float(re.search(r"seconds (\S+)", out)[1]))
    pairs = list(zip(times["hook"], times["none"], strict=True))
    ratios, added = [ours / plain for ours, plain in pairs], statistics.median(ours - plain for ours, plain in pairs)
    cells = [duration(statistics.median(own)) for own in times.values()]
    spread = f"{min(ratios):.2f}-{max(ratios):.2f} ({rounds})"
    line([case, *cells, f"{added * 1e3:+.2f} ms", f"{statistics.median(ratios):.3f}", spread, goal])


if __name__ == "__main__":
    head("The hook", "With", "Without", "Added", "Ratio", "Range (rounds)", "Goal")
    compare("Python's start", 201, ["bash", "-c", START], "+2 ms")
    compare("A step of DDP, 2 ranks", 7, ["-n", "2", f"{BEDS}/torch/bin/python", "-c", DDP], "1.01")
    argv = ["go", "test", "-run", "^$", "-bench", "TenThousandRanks", "./internal/diagnose"]
    nanoseconds = re.search(r"(\d+) ns/op", subprocess.check_output(argv, cwd=REPOSITORY, text=True))[1]
    head("Diagnosis", "The leader's work", "Goal")
    line(["10,000 simulated ranks under 1,250 agents", duration(int(nanoseconds) / 1e9), "1 s"])
