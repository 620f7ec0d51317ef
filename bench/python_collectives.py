"""Times a float32 allreduce from Python on 2 ranks: through numpy beside mpi4py, and through torch beside gloo.

It also times a training step of a DDP model on both backends. Each pair runs in the same processes and takes turns.
"""

import argparse
import socket
import subprocess
import time
from collections.abc import Callable

import figures
from figures import BEDS, ENV, MUSTER, Comparison

OPEN_MPI = [f"{BEDS}/openmpi5/bin/mpirun", "--allow-run-as-root", "--bind-to", "core"]
PARTS = {  # the launcher, the test bed, the table's title and the peer's name
    "openmpi": (OPEN_MPI, "openmpi5", "numpy, under Open MPI", "mpi4py"),
    "mpich": ([f"{BEDS}/torch/bin/mpiexec", "-bind-to", "core"], "torch", "numpy, under MPICH", "mpi4py"),
    "torch": ([MUSTER, "run", "--bind", "cores"], "torch", "torch.distributed", "gloo"),
}
TORCH_GOALS = {1 << 10: 0.05, 64 << 10: 0.05, 1 << 20: 0.2, 64 << 20: 0.5}
TURN_SECONDS = 0.005

Call = Callable[[], object]


class Contest:
    """Times pairs of calls on every rank, and prints their table on the first."""

    def __init__(self, part: str, rounds: int) -> None:
        import muster

        self.world, self.rounds = muster.world(), rounds
        title, self.peer = PARTS[part][2:]
        self.table = Comparison(title, [self.peer]) if self.world.rank == 0 else None

    def seconds(self, call: Call, count: int) -> float:
        self.world.barrier()
        start = time.perf_counter()
        for _ in range(count):
            call()
        return max(self.world.all_gather_object((time.perf_counter() - start) / count))

    def compare(self, case: str, ours: Call, theirs: Call, goal: float | None = None) -> None:
        calls, counts = {"muster": ours, self.peer: theirs}, {}
        for name, call in calls.items():
            self.seconds(call, 3)  # to warm up
            counts[name] = max(3, int(TURN_SECONDS / self.seconds(call, 10)))
        times: figures.Times = {name: [] for name in calls}
        for _ in range(self.rounds):
            for name, call in calls.items():
                times[name].append(self.seconds(call, counts[name]))
        if self.table:
            self.table.row(case, times, goal)


def beside_mpi(part: str, sizes: list[int], rounds: int) -> None:
    import numpy as np
    from mpi4py import MPI

    import muster

    comm = MPI.COMM_WORLD
    with socket.socket() as holder:  # keeps the port for rank 0
        holder.bind(("127.0.0.1", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        muster.init(comm.rank, comm.size, f"127.0.0.1:{comm.bcast(holder.getsockname()[1])}")
    world, contest = muster.world(), Contest(part, rounds)
    for size in sizes:
        data = np.ones(size // 4, np.float32)
        calls = lambda d=data: world.all_reduce(d), lambda d=data: comm.Allreduce(MPI.IN_PLACE, d)
        for call in calls:
            call()
        assert (data == 4).all()
        data[:] = 0  # which stays finite
        contest.compare(f"Allreduce of {figures.size(size)}", *calls, goal=1)
    muster.barrier()


def beside_gloo(sizes: list[int], rounds: int) -> None:
    import torch
    import torch.distributed as dist
    from torch import nn

    import muster.torch  # noqa: F401

    def trainer(group: dist.ProcessGroup, width: int) -> Call:
        layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU())]
        model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), process_group=group)
        optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(32, width)
        return lambda: (optimizer.zero_grad(), model(batch).square().mean().backward(), optimizer.step())

    dist.init_process_group("muster")
    groups = dist.group.WORLD, dist.new_group(backend="gloo")
    contest = Contest("torch", rounds)
    for size in sizes:
        data = torch.ones(size // 4)
        calls = [lambda d=data, g=group: dist.all_reduce(d, group=g) for group in groups]
        for call in calls:
            call()
        assert data.eq(4).all()
        data.zero_()
        contest.compare(f"Allreduce of {figures.size(size)}", *calls, goal=TORCH_GOALS.get(size))
    for width in 256, 1024:
        contest.compare(f"A DDP step, layers {width} wide", *(trainer(group, width) for group in groups))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--sizes", nargs="+", type=int, default=[1 << 10, 64 << 10, 1 << 20, 64 << 20])
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--as-rank", choices=PARTS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank == "torch":
        return beside_gloo(args.sizes, args.rounds)
    if args.as_rank:
        return beside_mpi(args.as_rank, args.sizes, args.rounds)

    for part in args.parts:
        launcher, bed, *_ = PARTS[part]
        options = ["--as-rank", part, "--rounds", args.rounds, "--sizes", *args.sizes]
        command = [*launcher, "-n", 2, BEDS / bed / "bin/python", __file__, *options]
        subprocess.run(list(map(str, command)), env=ENV, check=True, timeout=600)


if __name__ == "__main__":
    main()
