"""Times a pool of 4 Python workers beside mpi4py.futures, Ray and ipyparallel. Then watches its memory."""

import argparse
import json
import os
import statistics
import time
from functools import partial
from pathlib import Path

from figures import Comparison, head, line
from peers import PEERS, run_isolated, start_ray

WORKERS = 4


def empty():
    pass


def last(array):
    return float(array[-1])


# A contender is imported first. It then yields a function that runs a task on every worker and waits for them all.
def with_muster():
    from muster import Pool

    yield
    with Pool(WORKERS) as pool:
        yield pool.submit_sync


def with_mpi4py():
    from mpi4py.futures import MPIPoolExecutor

    yield
    with MPIPoolExecutor(WORKERS, use_pkl5=True) as pool:
        yield lambda *task: [future.result() for future in [pool.submit(*task) for _ in range(WORKERS)]]


def with_ray():
    import ray

    yield
    start_ray(ray, WORKERS)

    @ray.remote
    class Worker:
        def empty(self):
            pass

        def last(self, array):
            return last(array)

    def call(function, *args):
        shared = [ray.put(arg) for arg in args]  # stored once, for all the workers
        return ray.get([getattr(worker, function.__name__).remote(*shared) for worker in workers])

    workers = [Worker.remote() for _ in range(WORKERS)]
    yield call
    ray.shutdown()


def with_ipyparallel():
    import ipyparallel

    yield
    with ipyparallel.Cluster(n=WORKERS, log_level=40) as client:
        yield client[:].apply_sync


CONTENDERS = {"muster": with_muster, "mpi4py.futures": with_mpi4py, "Ray": with_ray, "ipyparallel": with_ipyparallel}
GOALS = {
    "From nothing to the first results": 0.5,
    "An empty call on every worker": 0.25,
    "A call with a 64 MiB array": 0.4,
}


def typical(call, seconds=1):
    times, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end or len(times) < 5:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def measure(name):
    contender = CONTENDERS[name]()
    next(contender)
    began = time.perf_counter()
    call = next(contender)
    call(empty)
    ready = time.perf_counter() - began

    import numpy

    array = numpy.arange(16 << 20, dtype=numpy.float32)
    assert call(last, array) == [array[-1]] * WORKERS
    figures = [ready, typical(lambda: call(empty)), typical(lambda: call(last, array))]
    next(contender, None)
    print(json.dumps(figures))


def run(*args, launcher=()):
    return run_isolated(*launcher, PEERS / "python", __file__, *args)


def square(n):
    return n * n


def count(n):
    for item in range(n):  # noqa: UP028 (Ray calls `send`, which a range lacks)
        yield item


def measure_map(name):
    """multiprocessing gets the best of several chunk sizes."""
    import multiprocessing

    from muster import Pool

    items = range(100_000)
    if name == "muster":
        with Pool(WORKERS) as pool:
            return typical(lambda: list(pool.map(square, items)))
    with multiprocessing.Pool(WORKERS) as pool:
        return min(typical(partial(pool.map, square, items, chunk), 0.25) for chunk in (1000, 4000, 12_500, 25_000))


def measure_stream(name, items=2000):
    if name == "muster":
        from muster import Pool

        with Pool(1) as pool:
            return typical(lambda: list(pool.stream(count, items))) / items
    import ray

    start_ray(ray, WORKERS)
    remote = ray.remote(count)
    return typical(lambda: [ray.get(item) for item in remote.remote(items)]) / items


# Each has its function, its peer and its goal.
PAIRS = {
    "A map of 100,000 small items": (measure_map, "multiprocessing", 1),
    "A streamed item": (measure_stream, "Ray", 0.1),
}


def compare_pairs(rounds):
    table = Comparison("Maps and streams", [peer for _, peer, _ in PAIRS.values()])
    for case, (_, peer, goal) in PAIRS.items():
        times = {"muster": [], peer: []}
        for _ in range(rounds):
            for name, own in times.items():
                own.append(float(run("--pair", case, name).splitlines()[-1]))
        table.row(case, times, goal)


def compare(names, rounds):
    figures = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            launcher = [PEERS / "mpiexec", "-n", "1"] if name == "mpi4py.futures" else []
            figures[name].append(json.loads(run("--measure", name, launcher=launcher).splitlines()[-1]))
    table = Comparison("A pool of 4 Python workers", names[1:])
    for i, (case, goal) in enumerate(GOALS.items()):
        table.row(case, {name: [one[i] for one in own] for name, own in figures.items()}, goal)


def soak(tasks):
    """Print the resident memory of the driver, the agent and a worker as the tasks go by."""
    from muster import Pool

    def resident(pid):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6

    with Pool(WORKERS) as pool:
        worker, keeper = pool.submit_sync(lambda: (os.getpid(), os.getppid()))[0]
        agent = Path(f"/proc/{keeper}/stat").read_text().rpartition(")")[2].split()[1]
        head("Resident after", "Driver", "Agent", "A worker")
        for done in range(1, tasks + 1):
            futures = pool.submit(empty)
            if done in (tasks // 100, tasks):
                futures[-1].result()
                line([f"{done:,} tasks", *(f"{resident(pid):.0f} MB" for pid in (os.getpid(), agent, worker))])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="+", choices=list(CONTENDERS)[1:], default=list(CONTENDERS)[1:])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tasks", type=int, default=1_000_000, help="over which to watch memory; 0 for none")
    parser.add_argument("--measure", choices=[*CONTENDERS, "memory"], help=argparse.SUPPRESS)
    parser.add_argument("--pair", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.pair:
        print(PAIRS[options.pair[0]][0](options.pair[1]))
    elif options.measure == "memory":
        soak(options.tasks)
    elif options.measure:
        measure(options.measure)
    else:
        compare(["muster", *options.peers], options.rounds)
        compare_pairs(options.rounds)
        if options.tasks:
            print(run("--measure", "memory", "--tasks", str(options.tasks)), end="")
