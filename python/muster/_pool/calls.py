"""What a driver waits for: the three ways in which a task's results are collected, and plain requests."""

from __future__ import annotations

import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from muster._errors import Error, TaskError
from muster._pool import payload
from muster._wire import Body, Frame

if TYPE_CHECKING:
    from muster._pool.driver import Driver


class Call:
    """`take` and `fail` run on the thread that receives."""

    number = 0
    weight = 0  # its share of the driver's queue

    def take(self, frame: Frame) -> bool:
        """Handle a reply, and say whether it was the last."""
        raise NotImplementedError

    def fail(self, error: Error) -> None:
        raise NotImplementedError


class Request(Call):
    """A call whose caller waits for all its replies, or for the first that tells of an error."""

    def __init__(self, expected: int = 1) -> None:
        self._expected = expected
        self._replies: list[tuple[dict[str, Any], Body]] = []
        self._over: queue.SimpleQueue[Error | None] = queue.SimpleQueue()

    def take(self, frame: Frame) -> bool:
        fields = frame.fields()
        self._replies.append((fields, frame.body))
        if len(self._replies) < self._expected and "Error" not in fields:
            return False
        self._over.put(None)
        return True

    def fail(self, error: Error) -> None:
        self._over.put(error)

    def wait(self) -> list[tuple[dict[str, Any], Body]]:
        if error := self._over.get():
            raise error
        return self._replies


def value_of(name: str, result: dict[str, Any], body: Body) -> Any:
    """What a task returned on one rank. Raises `TaskError` if it raised."""
    rank = result["Rank"]
    if "Error" not in result:
        try:
            return payload.unpack(body)
        except Exception as error:
            raise TaskError(f"what task {name} gave on rank {rank} cannot be unpickled: {error!r}", rank) from error
    try:
        cause = payload.unpack(body)
    except Exception:  # as when its class takes other arguments than it passes on
        cause = None
    raise TaskError(f"task {name} failed on rank {rank}:\n{result['Error']}", rank) from cause


class Futures(Call):
    """A future for each rank."""

    def __init__(self, name: str, ranks: Sequence[int], driver: Driver) -> None:
        self._name = name
        self._driver = driver
        self._cancelling = threading.RLock()  # a future's callback may cancel its siblings
        self.pending = {rank: _Future(self) for rank in ranks}

    def take(self, frame: Frame) -> bool:
        result = frame.fields()
        future = self.pending.pop(result["Rank"], None)
        if future is None:  # another thread is aborting the pool
            return False
        try:
            value = value_of(self._name, result, frame.body)
        except TaskError as error:
            future.set_exception(error)
        else:
            future.set_result(value)
        return not self.pending

    def fail(self, error: Error) -> None:
        for rank in list(self.pending):
            if future := self.pending.pop(rank, None):
                future.set_exception(error)

    def cancel(self) -> None:
        if self._driver.in_callback:  # it cannot wait for the answer, nor for a thread that does
            return
        with self._cancelling:
            if self.pending and self._driver.withdraw(self):
                futures, self.pending = self.pending, {}
                for future in futures.values():
                    Future.cancel(future)
                    future.set_running_or_notify_cancel()


class _Future(Future[Any]):
    def __init__(self, call: Futures) -> None:
        super().__init__()
        self._call = call

    def cancel(self) -> bool:
        """Cancel the task on all its ranks, unless one of them may have begun it."""
        if not self.done():
            self._call.cancel()
        return self.cancelled()


class Stream(Call):
    """Items as they come. A rank sends its next when the driver has taken the last."""

    def __init__(self, size: int) -> None:
        self._running = size
        self.events: queue.SimpleQueue[Frame | Error | None] = queue.SimpleQueue()

    def take(self, frame: Frame) -> bool:
        self.events.put(frame)
        self._running -= frame.name == b"Result"
        if not self._running:
            self.events.put(None)
        return not self._running

    def fail(self, error: Error) -> None:
        self.events.put(error)
