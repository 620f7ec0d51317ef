"""Times starting, relaying and ending a gang, beside MPICH's Hydra, Open MPI and torchrun from the test beds."""

import os
import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from figures import BEDS, ENV, MUSTER, Comparison, duration, head, line

LAUNCHERS = {
    "muster": [MUSTER, "run", "-n"],
    "Hydra 4": ["mpiexec.mpich", "-n"],
    "Hydra 5": [f"{BEDS}/torch/bin/mpiexec", "-n"],
    "Open MPI 5": [f"{BEDS}/openmpi5/bin/mpirun", "--allow-run-as-root", "--oversubscribe", "-n"],
    "torchrun": [f"{BEDS}/torch/bin/torchrun", "--no-python", "--nproc-per-node"],
}
FAST = "muster", "Hydra 4", "Hydra 5"


def elapsed(argv, stdout=subprocess.DEVNULL):
    began = time.perf_counter()
    status = subprocess.call(argv, stdin=subprocess.DEVNULL, stdout=stdout, stderr=subprocess.DEVNULL, env=ENV)
    assert status == 0, argv
    return time.perf_counter() - began


def cpu_time(argv):
    """Of the launcher and all that it starts."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    elapsed(argv)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def take_turns(names, rounds, args, measure=elapsed):
    times = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            times[name].append(measure([*LAUNCHERS[name], *args]))
    return times


def into_a_pipe(argv):
    with subprocess.Popen(["wc", "-c"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as counter:
        taken = elapsed(argv, counter.stdin)
        assert int(counter.communicate()[0]) >= 70_000_000
    return taken


def compare():
    table = Comparison("Launching", list(LAUNCHERS)[1:])
    table.row("Start and end 4 empty ranks", take_turns(FAST, 201, ["4", "/bin/true"]), goal=1)
    table.row("Start and end 64", take_turns(FAST, 41, ["64", "/bin/true"]), goal=1)
    table.row("The CPU time of 4", take_turns(FAST, 101, ["4", "/bin/true"], cpu_time))
    table.row("The CPU time of 64", take_turns(FAST, 21, ["64", "/bin/true"], cpu_time))
    for peer in "Open MPI 5", "torchrun":
        table.row(f"Start and end 4, beside {peer}", take_turns(["muster", peer], 5, ["4", "/bin/true"]))
    with tempfile.NamedTemporaryFile(buffering=0) as lines:
        lines.write((b"x" * 69 + b"\n") * 250_000)
        table.row(
            "Relay 70 MB of lines into a pipe", take_turns(FAST, 31, ["4", "cat", lines.name], into_a_pipe), goal=1
        )


def death_to_exit():
    script = f'{MUSTER} barrier; test "$RANK" = 2 && echo $$; exec sleep 60'
    argv = [MUSTER, "run", "-n", "4", "sh", "-c", script]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        victim = int(job.stdout.readline())
        began = time.perf_counter()
        os.kill(victim, 9)
        assert job.wait() == 137
        return time.perf_counter() - began


def idle(seconds=5):
    """The resident bytes of both of muster's processes, and their share of a CPU."""
    with subprocess.Popen([MUSTER, "run", "-n", "8", "sleep", "60"], stderr=subprocess.DEVNULL) as job:
        time.sleep(1)
        keepers = [pid for file in Path(f"/proc/{job.pid}/task").glob("*/children") for pid in file.read_text().split()]
        both = [Path(f"/proc/{pid}") for pid in (job.pid, *keepers)]

        def cpu():
            return sum(int(file.read_text().split()[0]) for one in both for file in one.glob("task/*/schedstat")) / 1e9

        before = cpu()
        time.sleep(seconds)
        busy = (cpu() - before) / seconds
        pages = sum(int((one / "statm").read_text().split()[1]) for one in both)
        job.terminate()
    return pages * os.sysconf("SC_PAGESIZE"), busy


if __name__ == "__main__":
    compare()
    head("Supervising", "muster", "Goal")
    deaths = [death_to_exit() for _ in range(21)]
    spread = f"{duration(statistics.median(deaths))}, at worst {duration(max(deaths))}"
    line(["From a rank's death to muster's exit", spread, "50 ms"])
    resident, busy = idle()
    line(["Both processes of an idle agent with 8 ranks", f"{resident / 1e6:.0f} MB, {busy:.1%} of a CPU", "30 MB"])
