"""Times muster's collectives beside Open MPI 5's and MPICH 5's, in the same processes and in alternating batches.

Shared memory can change its speed severalfold from one process to the next, so separate runs do not compare.
"""

import argparse
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import figures
from figures import BEDS, ENV, REPOSITORY

PEERS = {"Open MPI": "openmpi5", "MPICH": "torch"}  # and their test beds
OPERATIONS = {
    "barrier": "Barrier",
    "allreduce": "Allreduce",
    "average": "Average",
    "broadcast": "Broadcast",
    "allgather": "Allgather",
    "reducescatter": "Reduce-scatter",
    "alltoall": "All-to-all",
}
CPUS = len(os.sched_getaffinity(0))
FLOOR_GOAL = 1.15  # so near the floor, a case has met its goal whatever the peers do


@dataclass
class Scenario:
    title: str
    ranks: int
    goal: float  # the highest ratio that will do
    goal_from: int = 0  # the smallest size that it applies to
    tcp: bool = False
    floor: bool = False
    fresh: bool = False  # the input is written before each call
    sizes: tuple[int, ...] = (1 << 10, 64 << 10, 1 << 20, 64 << 20)
    peers: tuple[str, ...] = ("Open MPI",)  # MPICH never yields a CPU, and would share memory in place of TCP
    operations: tuple[str, ...] = ("barrier", "allreduce")


SCENARIOS = {
    "shm": Scenario("Go, 2 ranks", ranks=2, goal=0.7, floor=True, peers=tuple(PEERS), operations=tuple(OPERATIONS)),
    "fresh": Scenario(
        "Go, 2 ranks, inputs just written",
        ranks=2,
        goal=1,
        fresh=True,
        sizes=(64 << 10, 1 << 20),
        peers=tuple(PEERS),
        operations=("allreduce", "broadcast", "allgather", "reducescatter", "alltoall"),
    ),
    "crowded": Scenario(f"Go, {2 * CPUS} ranks on {CPUS} cores", ranks=2 * CPUS, goal=1),
    "tcp": Scenario("Go, 2 ranks over TCP", ranks=2, goal=1, goal_from=64 << 10, tcp=True),
}


class Case(NamedTuple):
    operation: str
    size: int

    def __str__(self) -> str:
        return OPERATIONS[self.operation] + (f" of {figures.size(self.size)}" if self.size else "")


class Round(NamedTuple):
    """The seconds of one call, in neighbouring batches."""

    muster: float
    peer: float
    floor: float = 0


def program(peer: str) -> str:
    return str(REPOSITORY / "bin" / f"paired-{PEERS[peer]}")


def build(peer: str) -> None:
    bed = BEDS / PEERS[peer]
    if not bed.exists():
        sys.exit(f"{peer} is missing: run test/beds/install.sh")
    flags = {"CGO_CFLAGS": f"-O3 -march=native -I{bed}/include", "CGO_LDFLAGS": f"-L{bed}/lib -Wl,-rpath,{bed}/lib"}
    command = ["go", "build", "-buildvcs=false", "-tags", "mpi", "-o", program(peer), "./bench/paired"]
    subprocess.run(command, cwd=REPOSITORY, env=ENV | flags, check=True)


def launcher(peer: str, scenario: Scenario) -> list[str]:
    programs, ranks = BEDS / PEERS[peer] / "bin", ["-n", str(scenario.ranks)]
    binding = "core" if scenario.ranks <= CPUS else "none"  # as Open MPI does by itself
    if peer == "MPICH":
        return [f"{programs}/mpiexec", *ranks, "-bind-to", binding]
    flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", binding, "--mca", "btl_tcp_if_include", "lo"]
    flags += ["--mca", "osc", "sm"]  # for the floor's window; the others print warnings
    if scenario.tcp:
        flags += ["--mca", "pml", "ob1", "--mca", "btl", "tcp,self", "-x", "MUSTER_TRANSPORT=tcp"]
    return [f"{programs}/mpirun", *flags, *ranks]


def measure(peer: str, scenario: Scenario, cases: list[Case], rounds: int) -> list[tuple[Case, Round]]:
    names = {f"{case.operation}:{case.size}": case for case in cases}
    flags = [f"-rounds={rounds}", f"-floor={scenario.floor}", f"-fresh={scenario.fresh}"]
    command = [*launcher(peer, scenario), program(peer), *flags, *names]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=ENV, check=True, timeout=600).stdout
    return [(names[name], Round(*map(float, times))) for name, *times in map(str.split, output.splitlines())]


def row(scenario: Scenario, case: Case, by_peer: dict[str, list[Round]]) -> list[str]:
    """The ratio is to the peer that does best, and muster's time and the floor's are from that peer's processes."""
    ratios = {peer: [each.muster / each.peer for each in rounds] for peer, rounds in by_peer.items()}
    best = max(ratios, key=lambda peer: statistics.median(ratios[peer]))
    rounds, met = by_peer[best], statistics.median(ratios[best]) <= scenario.goal
    times = [[each.muster for each in rounds], *([each.peer for each in own] for own in by_peer.values())]
    over_floor = []
    if scenario.floor:
        times.append([each.floor for each in rounds])
        ratio = statistics.median(each.muster / each.floor for each in rounds)
        met, over_floor = met or ratio <= FLOOR_GOAL, [f"{ratio:.2f}"]
    goal = f"{scenario.goal:g}{'' if met else ', missed'}" if case.size >= scenario.goal_from else ""
    medians = [figures.duration(statistics.median(own)) for own in times]
    return [str(case), *medians, *figures.ratio_and_range(ratios[best]), *over_floor, goal]


def compare(scenario: Scenario, args: argparse.Namespace) -> None:
    peers = args.peers or scenario.peers
    cases = [
        Case(operation, size)
        for operation in args.operations or scenario.operations
        for size in ([0] if operation == "barrier" else args.sizes or scenario.sizes)
    ]
    results: dict[Case, dict[str, list[Round]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(args.launches):
        for peer in peers:
            for case, times in measure(peer, scenario, cases, args.rounds):
                results[case][peer].append(times)
    floor, over_floor = (["Floor"], ["Over the floor"]) if scenario.floor else ([], [])
    figures.head(scenario.title, "muster", *peers, *floor, "Ratio", "Range (rounds)", *over_floor, "Goal")
    for case in cases:
        figures.line(row(scenario, case, results[case]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, help="in place of each scenario's own")
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, help="in place of each scenario's own")
    parser.add_argument("--sizes", nargs="+", type=int, help="in place of each scenario's own")
    parser.add_argument("--launches", type=int, default=3, help="of each peer")
    parser.add_argument("--rounds", type=int, default=7, help="in each launch")
    parser.add_argument("--no-build", action="store_true", help="run the programs that an earlier run left in bin/")
    args = parser.parse_args()
    if not args.no_build:
        for peer in args.peers or PEERS:
            build(peer)
    for name in args.scenarios:
        compare(SCENARIOS[name], args)


if __name__ == "__main__":
    main()
