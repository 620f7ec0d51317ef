"""A stream, as its user sees it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from muster._pool.calls import Items, value_of
from muster._pool.driver import Driver

T = TypeVar("T", covariant=True)


class Stream(Generator[tuple[int, T], None, None]):
    """What `Pool.stream` returns: an iterator of `(rank, item)`, and a context manager that closes it.

    The task is submitted when the first item is asked for. It is interrupted when the stream is closed or dropped,
    and when asking for an item raises.
    """

    __module__ = "muster"

    def __init__(self, driver: Driver, call: Items, submit: Callable[[], None], pool: object) -> None:
        self._driver, self._call = driver, call
        self._abandon = functools.partial(driver.abandon, call)
        self._unsubmitted = [submit]  # popped, so that only one thread submits
        self._pool = pool  # which would shut down if it were collected

    def __next__(self) -> tuple[int, T]:
        call = self._call
        try:
            if call.empty:
                self._driver.check_may_wait()
            while self._unsubmitted:
                self._unsubmitted.pop()()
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

    __del__ = property(operator.attrgetter("_abandon"))  # a finalizer written in Python could be interrupted

    def __repr__(self) -> str:
        return f"<muster.Stream of task {self._call.name}>"
