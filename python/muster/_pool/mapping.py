"""The driver's end of `Pool.map`. Items go in batches, whose size follows what the last ones cost."""

from __future__ import annotations

import collections
import itertools
import queue
import time
from collections.abc import Callable, Iterator
from typing import Any

from muster._pool.calls import Request, value_of
from muster._pool.driver import Driver
from muster._queues import next_from
from muster._wire import Frame

# A batch is to take about this long, to read or to run, and is kept below these sizes.
_SECONDS, _MAX_ITEMS, _MAX_BYTES = 0.01, 8192, 1 << 20
# Batches for each rank: those under way, and those that may be read while an earlier one is awaited.
_UNFINISHED, _AHEAD = 2, 32


class _Batch(Request):
    def __init__(self, name: str, items: list[Any]) -> None:
        super().__init__(name, (0,))  # one rank answers, whichever it is
        self.items = items
        self.results: list[Any] | None = None
        self.error: Exception | None = None  # of the item after those


class Mapper:
    """`submit` sends a batch's items as its task, and returns their size in bytes."""

    def __init__(self, driver: Driver, name: str, ranks: int, submit: Callable[[Request, list[Any]], int]) -> None:
        self._driver, self._name, self._ranks, self._submit = driver, name, ranks, submit
        self._batches: collections.deque[_Batch] = collections.deque()  # in the items' order
        self._answered: queue.SimpleQueue[_Batch] = queue.SimpleQueue()
        self._unfinished = 0
        self._reading = True
        self._yielded = 0
        self._fit_to_run = self._fit_to_read = 1.0  # how many items make a batch

    def results(self, items: Iterator[Any]) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._batch_results(items))

    def _batch_results(self, items: Iterator[Any]) -> Iterator[list[Any]]:
        self._driver.check_may_wait()
        try:
            while self._reading or self._batches:
                if self._answered.empty() and (self._read(items) or not self._batches):
                    continue
                first = self._batches[0]
                if first.results is None or not self._answered.empty():
                    self._take(next_from(self._answered))
                    continue
                self._batches.popleft()
                self._yielded += len(first.results)
                yield first.results
                if first.error:
                    raise first.error
        finally:
            for batch in self._batches:
                self._driver.abandon(batch)

    def _read(self, items: Iterator[Any]) -> bool:
        """Submit one more batch, if one is wanted."""
        waiting = not self._batches or self._batches[0].results is None
        ahead = (_AHEAD if waiting else _UNFINISHED) * self._ranks
        if not self._reading or self._unfinished >= _UNFINISHED * self._ranks or len(self._batches) >= ahead:
            return False
        count = max(1, int(min(self._fit_to_run, self._fit_to_read, 8 * self._yielded, _MAX_ITEMS)))
        batch, began, error = _Batch(self._name, []), time.monotonic(), None
        try:
            batch.items += itertools.islice(items, count)
        except Exception as raised:  # the results of the earlier items come first
            error = raised
        self._reading = len(batch.items) == count
        if batch.items:
            self._batches.append(batch)
            size = self._start(batch)
            self._fit_to_read = _fit(count, time.monotonic() - began, size)
        if error:
            self._batches.append(last := _Batch(self._name, []))
            last.results, last.error = [], error
        return True

    def _start(self, batch: _Batch) -> int:
        answered = self._answered
        batch.wakers = [lambda: answered.put(batch)]
        self._unfinished += 1
        return self._submit(batch, batch.items)

    def _take(self, batch: _Batch) -> None:
        self._unfinished -= 1
        batch.results = []
        try:
            [(fields, body)] = batch.wait()
            batch.results, seconds, failure = value_of(self._name, fields, body)
            if failure:
                self._driver.last_failure = batch.number, fields["Rank"]
                value_of(self._name, Frame(failure[0], 0, b"").fields() | {"Rank": fields["Rank"]}, failure[1])
        except Exception as error:
            batch.error, self._reading = error, False
            return
        self._fit_to_run = _fit(len(batch.results), seconds, len(body))
        rest, batch.items = batch.items[len(batch.results) :], []
        if rest:
            size, at = -(-len(rest) // self._ranks), self._batches.index(batch) + 1
            for i, start in enumerate(range(0, len(rest), size)):
                self._batches.insert(at + i, part := _Batch(self._name, rest[start : start + size]))
                self._start(part)


def _fit(count: int, seconds: float, size: int) -> float:
    return count * min(_SECONDS / max(seconds, 1e-9), _MAX_BYTES / size)
