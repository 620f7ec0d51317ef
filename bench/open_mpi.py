"""Times one Open MPI program under muster and under its own mpirun, in turns."""

import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from figures import BEDS, ENV, MUSTER, Comparison, Times, size
from launch import elapsed

VERSIONS = {"Open MPI 5": ("openmpi5", "sm"), "Open MPI 4.1": ("openmpi4", "vader")}  # the bed, and its shared memory
CPUS = len(os.sched_getaffinity(0))


def printed(argv: list[str]) -> float:
    return float(subprocess.check_output(argv, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=ENV))


def take_turns(bed: str, settings: list[str], args: list[str], rounds: int, measure: Callable[..., float]) -> Times:
    launchers = {
        "muster": [MUSTER, "run"],
        "mpirun": [f"{BEDS}/{bed}/bin/mpirun", "--allow-run-as-root", "--oversubscribe"],
    }
    times: Times = {name: [] for name in launchers}
    for _ in range(rounds):
        for name, launcher in launchers.items():
            times[name].append(measure(["env", *settings, *launcher, "-n", *args]))
    return times


def compare(version: str, program: str) -> None:
    bed, shared_memory = VERSIONS[version]
    build = [f"{BEDS}/{bed}/bin/mpicc", "-O2", str(Path(__file__).with_name("mpi.c")), "-o", program]
    subprocess.run(build, env=ENV | {"OMPI_CC": "gcc"}, check=True)
    local = ["OMPI_MCA_pml=ob1", "UCX_MEM_EVENTS=no", f"OMPI_MCA_btl=self,{shared_memory}"]
    table = Comparison(version, ["mpirun"])
    cases = [("", [], 5), (", shared memory only", local, 11)]
    if (lstopo := BEDS / bed / "bin" / "lstopo-no-graphics").exists():
        subprocess.run([lstopo, "--force", f"{program}.xml"], check=True)
        cases += [(", also a saved topology", [*local, f"HWLOC_XMLFILE={program}.xml", "HWLOC_THISSYSTEM=1"], 11)]
    for case, settings, rounds in cases:
        for ranks in "4", "32":
            times = take_turns(bed, settings, [ranks, program], rounds, elapsed)
            table.row(f"Init to Finalize, {ranks} ranks{case}", times, goal=0.8)
    for count, floats, calls in (CPUS, 1, 100_000), (CPUS, 1 << 18, 500), (2 * CPUS, 1, 10_000):
        times = take_turns(bed, local, [str(count), program, str(floats), str(calls)], 11, printed)
        table.row(f"Allreduce of {size(4 * floats)}, {count} ranks on {CPUS} cores", times)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for version in VERSIONS:
            compare(version, f"{folder}/mpi")
