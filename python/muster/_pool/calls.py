"""What a driver waits for: the three ways in which a task's results are collected, and plain requests."""

from __future__ import annotations

import contextlib
import functools
import math
import queue
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import Any

from muster._errors import Error, TaskError
from muster._pool import payload
from muster._queues import next_from
from muster._wire import WAKE_SECONDS, Frame

# A stream's buffer is full when it has this many items for each rank, or this many bytes in all.
_BUFFER_ITEMS = 1024
_BUFFER_BYTES = 256 << 20

Reply = tuple[dict[str, Any], bytes | memoryview]


class Call:
    """Something that the driver has asked of the pool. Its methods run on the driver's own threads."""

    number = 0
    weight = 0  # its share of the driver's queue
    name = ""  # of its task
    ranks: Collection[int] = ()  # of its task; a plain request has none
    closed = False  # if it has yet to be sent, it never will be
    wakers: list[Callable[[], object]] | None = None  # each is called once, at the next event

    def wake(self) -> None:
        while self.wakers:
            with contextlib.suppress(IndexError):  # another thread took the last
                self.wakers.pop()()

    def take(self, frame: Frame, fields: dict[str, Any]) -> bool:
        """Handle a reply, and say whether it was the last."""
        raise NotImplementedError

    def fail(self, error: Error) -> None:
        """End the call, unless it has ended."""
        raise NotImplementedError


class Request(Call):
    """A call whose caller waits for a reply from each rank, or for the first that tells of an error."""

    def __init__(self, name: str = "", ranks: Collection[int] = ()) -> None:
        self.name, self.ranks = name, ranks
        self._replies: list[Reply] = []
        self._over: queue.SimpleQueue[Error | None] = queue.SimpleQueue()

    def take(self, frame: Frame, fields: dict[str, Any]) -> bool:
        self._replies.append((fields, payload.read(frame.body)))
        if len(self._replies) < len(self.ranks) and "Error" not in fields:
            return False
        self._over.put(None)
        if self.wakers:
            self.wake()
        return True

    def fail(self, error: Error) -> None:
        self._over.put(error)
        self.wake()

    @property
    def ready(self) -> bool:
        return not self._over.empty()

    def wait(self) -> list[Reply]:
        if error := next_from(self._over):
            raise error
        return self._replies


async def until_ready(call: Request | Items) -> None:
    import asyncio  # which the caller has imported, and others need not

    loop = asyncio.get_running_loop()
    if call.wakers is None:
        call.wakers = []
    while not call.ready:
        woken = loop.create_future()
        call.wakers.append(functools.partial(_wake_from_thread, woken))
        if not call.ready:
            await woken


def _wake_from_thread(woken: Any) -> None:
    with contextlib.suppress(RuntimeError):  # its loop is closed
        woken.get_loop().call_soon_threadsafe(lambda: woken.done() or woken.set_result(None))


def value_of(name: str, result: dict[str, Any], body: bytes | memoryview) -> Any:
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

    def __init__(self, name: str, ranks: Sequence[int], withdraw: Callable[[Futures], None]) -> None:
        self.name, self.ranks, self.withdraw = name, ranks, withdraw
        self.pending = {rank: _Future(self) for rank in ranks}

    def take(self, frame: Frame, fields: dict[str, Any]) -> bool:
        body = payload.read(frame.body)
        future = self.pending.pop(fields["Rank"], None)
        if future is None:  # another thread is failing the call
            return False
        try:
            value = value_of(self.name, fields, body)
        except TaskError as error:
            future.set_exception(error)
        else:
            future.set_result(value)
        return not self.pending

    def fail(self, error: Error) -> None:
        for rank in list(self.pending):
            if future := self.pending.pop(rank, None):
                future.set_exception(error)

    def mark_cancelled(self) -> None:
        for rank in list(self.pending):
            if future := self.pending.pop(rank, None):
                Future.cancel(future)
                future.set_running_or_notify_cancel()


def _releasing_lock(method: Callable[..., Any]) -> Any:
    """An interrupt in a future's method can leave its lock taken, and the receiver would wait for that for ever."""

    @functools.wraps(method)
    def wrapper(future: Future[Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(future, *args, **kwargs)
        except BaseException:
            try:
                future._condition.release()
            except RuntimeError:  # this thread does not hold it
                pass
            raise

    return wrapper


def _waking(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def wrapper(future: Future[Any], timeout: float | None = None) -> Any:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with future._condition:
            while not Future.done(future) and (left := deadline - time.monotonic()) > 0:
                future._condition.wait(min(left, WAKE_SECONDS))
        return method(future, 0)

    return wrapper


class _Future(Future[Any]):
    result = _releasing_lock(_waking(Future.result))
    exception = _releasing_lock(_waking(Future.exception))
    done = _releasing_lock(Future.done)
    running = _releasing_lock(Future.running)
    cancelled = _releasing_lock(Future.cancelled)
    add_done_callback = _releasing_lock(Future.add_done_callback)

    def __init__(self, call: Futures) -> None:
        super().__init__()
        self._call = call

    def cancel(self) -> bool:
        """Cancel the task on all its ranks, unless one of them may have begun it."""
        if not self.done():
            self._call.withdraw(self._call)
        return bool(self.cancelled())


class Items(Call):
    """The items of a stream. A rank sends its next when the last has been acknowledged."""

    def __init__(self, name: str, ranks: Sequence[int]) -> None:
        self.name, self.ranks = name, ranks
        self._running = len(ranks)
        self.unacknowledged: dict[int, int] = {}  # the rank of each such item, by its number
        self.last_read = time.monotonic()
        self._max_items = _BUFFER_ITEMS * len(ranks)
        self._bytes_received = self._bytes_read = 0  # two counts, so that each has one writer
        self._events: queue.SimpleQueue[tuple[int, Reply] | Error | None] = queue.SimpleQueue()

    def take(self, frame: Frame, fields: dict[str, Any]) -> bool:
        body = payload.read(frame.body)
        self._bytes_received += len(body)
        if frame.name == b"Item":
            self.unacknowledged[frame.call] = fields["Rank"]
            self._events.put((frame.call, (fields, body)))
            if self.wakers:
                self.wake()
            return False
        self._events.put((0, (fields, body)))
        self._running -= 1
        if not self._running:
            self._events.put(None)
        self.wake()
        return not self._running

    def fail(self, error: Error) -> None:
        self._events.put(error)
        self.wake()

    def discard(self) -> None:
        """Free the unread items, and wake a reader."""
        with contextlib.suppress(queue.Empty):
            while True:
                self._events.get_nowait()
        self._events.put(None)
        self.wake()

    def get(self) -> tuple[int, Reply] | None:
        """Wait for an item and its number, or for a rank's result and 0. Returns None at the end."""
        event = next_from(self._events)
        if self.closed:
            return None
        if isinstance(event, Error):
            raise event
        if event:
            self._bytes_read += len(event[1][1])
            self.last_read = time.monotonic()
        return event

    @property
    def ready(self) -> bool:
        return self.closed or not self._events.empty()

    @property
    def full(self) -> bool:
        return self._events.qsize() >= self._max_items or self._bytes_received - self._bytes_read >= _BUFFER_BYTES
