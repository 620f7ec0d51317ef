"""The work handles of the torch backend, and the threads behind those that are asynchronous."""

from __future__ import annotations

import atexit
import collections
import os
import queue
import threading
from collections.abc import Callable, Hashable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from muster import _job
from muster._errors import Error, Timeout
from muster._group.group import detach


class Work(dist.Work):
    """One call. Its tensors are the result."""

    def __init__(self, call: Callable[[], None], tensors: list[torch.Tensor], lane: Hashable) -> None:
        super().__init__()
        _job.check_turn()  # here, as another thread may make the call
        self.lane = lane
        self._call, self._tensors, self._task = call, tensors, _job.task
        self._error: Exception | None = None
        self._done = threading.Event()
        self._ended = torch.futures.Future()

    def run(self) -> None:
        try:
            if _job.task != self._task:  # it would meet the next task's calls
                raise Error("the task that queued this call ended before its turn")
            self._call()
        except Exception as error:
            self._error = error
        except BaseException:
            self._error = Error("the call was interrupted")
            raise
        finally:
            self._done.set()
            self._ended.set_result(None)

    def result(self) -> list[torch.Tensor]:
        if self._error:
            raise self._error
        return self._tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not timeout and not self._done.is_set():
            lanes.drive(self.lane, until=self)
            self._done.wait()
        elif timeout and not self._done.wait(timeout.total_seconds()):
            raise Timeout(f"the call is still in progress after {timeout}")
        self.result()
        return True

    def get_future(self) -> Any:
        return self._ended.then(lambda _: self.result())  # an error that is raised here reaches torch's C++ too

    def is_completed(self) -> bool:
        return self._done.is_set()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error


class Lanes:
    """Runs work in order within a lane, and lanes side by side.

    A lane is offered to background threads, but whoever waits for it drives it if none has begun to: handing a small
    call to another thread and back takes far longer than the call.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._queues: dict[Hashable, collections.deque[Work]] = {}  # of the lanes that are not idle
        self._drivers: dict[Hashable, int] = {}
        self._offers: queue.SimpleQueue[Hashable] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []  # no fewer than those lanes, since a call may wait for long

    def submit(self, work: Work) -> None:
        if self._is_driving(work.lane):  # a callback may wait for this work, which in the queue would be behind it
            return work.run()
        with self._changed:
            if work.lane in self._queues:
                return self._queues[work.lane].append(work)
            self._queues[work.lane] = collections.deque([work])
            self._offers.put(work.lane)
            if len(self._threads) < len(self._queues):
                self._threads.append(threading.Thread(target=self._serve, name="muster.torch", daemon=True))
                self._threads[-1].start()

    def _serve(self) -> None:
        while (lane := self._offers.get()) is not None:
            self.drive(lane)

    def drive(self, lane: Hashable, until: Work | None = None) -> None:
        """Run the lane's work on this thread, unless another is doing so."""
        with self._changed:
            if lane in self._drivers or lane not in self._queues or (until and until.is_completed()):
                return
            self._drivers[lane], works = threading.get_ident(), self._queues[lane]
        try:
            while works and not (until and until.is_completed()):
                works.popleft().run()
        finally:
            with self._changed:
                del self._drivers[lane]
                if works:
                    self._offers.put(lane)
                else:
                    del self._queues[lane]
                    self._changed.notify_all()

    def _is_driving(self, lane: Hashable) -> bool:
        """Whether this thread is running the lane's work, or a future's callback."""
        return self._drivers.get(lane) == threading.get_ident()

    def settle(self, lane: Hashable) -> None:
        """Wait until the lane is idle."""
        if lane in self._queues and not self._is_driving(lane):
            self.drive(lane)
            with self._changed:
                self._changed.wait_for(lambda: lane not in self._queues)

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
