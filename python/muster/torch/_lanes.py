"""The threads that complete futures, and so run their callbacks.

A callback may make collectives of its own, as DDP's communication hooks do, and every rank must make those at the same
point among the group's others. So from when a call's future is asked for until its callbacks have run, the group's lane
is busy, and other threads' collectives wait in it to be started.
"""

from __future__ import annotations

import atexit
import collections
import os
import queue
import threading
from collections.abc import Callable, Hashable

from muster._group.group import detach


class Lanes:
    """Runs steps in order within a lane, and lanes side by side. A step must not raise."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._steps: dict[Hashable, collections.deque[Callable[[], None]]] = {}  # of the lanes that are busy
        self._drivers: dict[Hashable, int] = {}
        self._offers: queue.SimpleQueue[Hashable] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []  # no fewer than those lanes, since a step may wait for long

    def add(self, lane: Hashable, step: Callable[[], None]) -> None:
        with self._changed:
            if lane in self._steps:
                return self._steps[lane].append(step)
            self._steps[lane] = collections.deque([step])
            self._offers.put(lane)
            if len(self._threads) < len(self._steps):
                self._threads.append(threading.Thread(target=self._serve, name="muster.torch", daemon=True))
                self._threads[-1].start()

    def _serve(self) -> None:
        while (lane := self._offers.get()) is not None:
            self._drivers[lane] = threading.get_ident()
            while step := self._next(lane):
                step()

    def _next(self, lane: Hashable) -> Callable[[], None] | None:
        with self._changed:
            if self._steps[lane]:
                return self._steps[lane].popleft()
            del self._steps[lane], self._drivers[lane]
            self._changed.notify_all()
            return None

    def is_busy(self, lane: Hashable) -> bool:
        return lane in self._steps

    def is_inside(self, lane: Hashable) -> bool:
        """Whether this thread is running one of the lane's steps."""
        return self._drivers.get(lane) == threading.get_ident()

    def settle(self, lane: Hashable) -> None:
        """Wait until the lane is idle."""
        if lane in self._steps and not self.is_inside(lane):
            with self._changed:
                self._changed.wait_for(lambda: lane not in self._steps)

    def stop(self) -> None:
        for _ in self._threads:
            self._offers.put(None)
        for thread in self._threads:
            thread.join()


lanes = Lanes()
os.register_at_fork(after_in_child=lanes.reset)


@atexit.register
def _finish() -> None:
    """A thread that is inside torch when the interpreter shuts down aborts the process."""
    detach()
    lanes.stop()
