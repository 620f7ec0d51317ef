"""Times sending weights from one trainer to two generators, over a bridge and through Ray's object store."""

import statistics
import sys
import time

from figures import MUSTER, Comparison
from peers import PEERS, run_isolated, start_ray

GENERATORS, ELEMENTS, ROUNDS = 2, 64 << 20, 11


def report(weights, send):
    """send returns the last weight of each generator. The first sends warm up both sides' memory."""
    times = []
    for step in range(10):
        weights[-1] = step
        began = time.perf_counter()
        got = send()
        times.append(time.perf_counter() - began)
        assert got == [step] * GENERATORS
    print(statistics.median(times[3:]))


def with_muster(weights):
    import muster

    group = muster.bridge("weights", trainer=[0], generator=None)

    def send():
        group.broadcast(weights)
        return group.all_gather_object(float(weights[-1]))[1:]

    if muster.role() == "trainer":
        report(weights, send)
    else:
        for _ in range(10):
            send()


def with_ray(weights):
    import ray

    start_ray(ray, GENERATORS)

    @ray.remote
    class Generator:
        def __init__(self, weights):
            self.weights = weights.copy()

        def load(self, weights):
            self.weights[:] = weights
            return float(self.weights[-1])

    def send():
        shared = ray.put(weights)  # stored once, for all of them
        return ray.get([generator.load.remote(shared) for generator in generators])

    generators = [Generator.remote(weights) for _ in range(GENERATORS)]
    report(weights, send)
    ray.shutdown()


CONTENDERS = {
    "muster": (with_muster, [MUSTER, "run", "--role", "trainer=1", "--role", f"generator={GENERATORS}"]),
    "Ray": (with_ray, []),
}

if __name__ == "__main__" and sys.argv[1:]:
    import numpy

    CONTENDERS[sys.argv[1]][0](numpy.ones(ELEMENTS, numpy.float32))
elif __name__ == "__main__":
    seconds = {name: [] for name in CONTENDERS}
    for turn in range(ROUNDS):
        for name in sorted(CONTENDERS, reverse=turn % 2 == 1):
            seconds[name].append(float(run_isolated(*CONTENDERS[name][1], PEERS / "python", __file__, name)))
    Comparison("Weights", ["Ray"]).row("256 MiB to 2 generators", seconds, 0.5)
