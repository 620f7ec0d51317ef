"""A stream, as its user sees it."""

from __future__ import annotations

import functools
import operator
from collections.abc import AsyncIterator, Callable, Generator
from typing import Any, TypeVar

from muster._pool.calls import Items, until_ready, value_of
from muster._pool.driver import Driver

T = TypeVar("T", covariant=True)


class Stream(Generator[tuple[int, T], None, None]):
    """What `Pool.stream` returns: an iterator of `(rank, item)` for `for` or `async for`, and a context manager.

    The task is submitted when the first item is asked for. It is interrupted when the stream is closed or dropped,
    when asking for an item raises, and when an `async for` is left.
    """

    __module__ = "muster"

    def __init__(self, driver: Driver, call: Items, submit: Callable[[bool], None], pool: object) -> None:
        self._driver, self._call = driver, call
        self._abandon = functools.partial(driver.abandon, call)
        self._unsubmitted = [submit]  # popped, so that only one thread submits; it is told whether it may wait
        self._pool = pool  # which would shut down if it were collected

    def __next__(self) -> tuple[int, T]:
        call = self._call
        try:
            if self._driver.in_callback and not call.ready:
                self._driver.check_may_wait()
            while self._unsubmitted:
                self._unsubmitted.pop()(True)
            while not call.closed and (event := call.get()):
                number, (fields, body) = event
                self._driver.acknowledge(call, number)
                value = value_of(call.name, fields, body)  # raises if this is the result of a rank that failed
                if number:
                    return fields["Rank"], value
            raise StopIteration
        except BaseException:
            self.close()
            raise

    async def __anext__(self) -> tuple[int, T]:
        call = self._call
        try:
            while self._unsubmitted:
                self._unsubmitted.pop()(False)
            while True:
                await until_ready(call)
                if call.closed or not (event := call.get()):
                    raise StopAsyncIteration
                number, (fields, body) = event
                self._driver.acknowledge_nowait(call, number)
                value = value_of(call.name, fields, body)
                if number:
                    return fields["Rank"], value
        except BaseException:
            self.close()
            raise

    def __aiter__(self) -> AsyncIterator[tuple[int, T]]:
        return _AsyncLoop(self)

    def close(self) -> None:
        """Interrupt the task, and drop its unread items. Any thread may call it; one that is reading sees the end."""
        self._call.closed = True
        self._abandon()
        self._unsubmitted, self._pool = [], None
        self._call.discard()

    def send(self, value: None, /) -> tuple[int, T]:
        """The same as `next`. Nothing is sent to the task."""
        return next(self)

    def throw(self, error: Any, value: Any = None, traceback: Any = None, /) -> tuple[int, T]:
        """Close the stream, and raise the error as a generator would."""
        self.close()
        return super().throw(error, value, traceback)

    def __enter__(self) -> Stream[T]:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Stream[T]:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    __del__ = property(operator.attrgetter("_abandon"))  # a finalizer written in Python could be interrupted

    def __repr__(self) -> str:
        return f"<muster.Stream of task {self._call.name}>"


class _AsyncLoop(AsyncIterator[tuple[int, T]]):
    """Lives as long as an `async for`, and so closes the stream when that is left, whoever else refers to it."""

    def __init__(self, stream: Stream[T]) -> None:
        self._stream = stream

    async def __anext__(self) -> tuple[int, T]:
        return await self._stream.__anext__()

    def __del__(self) -> None:
        self._stream.close()
