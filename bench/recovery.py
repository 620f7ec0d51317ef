"""Times 4 DDP ranks from the kill of one to their next finished step: recovered in place, and restarted whole."""

import os
import signal
import subprocess
import time

from figures import BEDS, ENV, MUSTER, REPOSITORY, Comparison

PYTHON, PROGRAM = f"{BEDS}/torch/bin/python", REPOSITORY / "bench/recovery_ddp.py"
RUN = [MUSTER, "run", "-n", "4", "--max-restarts", "9"]
TORCHRUN = [f"{BEDS}/torch/bin/torchrun", "--standalone", "--nproc-per-node", "4", "--max-restarts", "9"]
JOBS = {
    "warm recovery": [*RUN, "--warm", PYTHON, PROGRAM, "recover"],
    "cold recovery": [*RUN, PYTHON, PROGRAM, "recover"],
    "muster's cold restart": [*RUN, PYTHON, PROGRAM, "restart"],
    "torchrun's restart": [*TORCHRUN, PROGRAM, "restart"],
}
ROUNDS = 3


class Job:
    """It lasts for all rounds, and stands still while the others are timed."""

    def __init__(self, argv):
        self.process = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=ENV)
        self.await_step()

    def await_step(self):
        self.pids = dict(map(int, self.process.stdout.readline().split()) for _ in range(4))

    def time_a_kill(self):
        began = time.perf_counter()
        os.kill(self.pids[2], signal.SIGKILL)
        self.await_step()
        return time.perf_counter() - began

    def end(self):
        self.process.terminate()
        self.process.communicate()


def compare():
    jobs, times = {}, {name: [] for name in JOBS}
    try:
        for name, argv in JOBS.items():
            jobs[name] = Job(argv)
        for _ in range(ROUNDS):
            for name, job in jobs.items():
                time.sleep(0.5)
                times[name].append(job.time_a_kill())
    finally:
        for job in jobs.values():
            job.end()
    ours, theirs = "muster's cold restart", "torchrun's restart"
    table = Comparison("From a kill to the next step", [ours, theirs])
    table.row("Recovery with `--warm`", {"muster": times["warm recovery"], ours: times[ours]}, goal=0.1)
    table.row("The same, beside torchrun", {"muster": times["warm recovery"], theirs: times[theirs]})
    table.row("Recovery without", {"muster": times["cold recovery"], ours: times[ours]})


if __name__ == "__main__":
    compare()
