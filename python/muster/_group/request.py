"""Calls as values, which can be made at once or started. The library carries out a started one without Python."""

from __future__ import annotations

import array
import enum
import itertools
import json
import math

from muster._errors import from_reply
from muster._group.buffers import inspect, inspect_pair

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    from muster._errors import Error
    from muster._group.group import Group


class Verb(enum.IntEnum):
    """As in cmd/libmuster/muster.h."""

    BARRIER, BROADCAST, REDUCE, ALL_REDUCE, ALL_GATHER, GATHER, SCATTER, REDUCE_SCATTER, ALL_TO_ALL = range(9)
    SEND, RECV, RECV_ANY, WAIT, FREE = range(10, 15)


_IN_PROGRESS = b"null"
_numbers = itertools.count(1)
_kept: dict[int, Request] = {}  # while the library may use their data


class Request:
    """One call of the library. Once started, it and its data are kept until a `wait` has seen its end."""

    __slots__ = ("_arguments", "_data", "_group", "_number", "_verb", "error")

    def __init__(
        self,
        group: Group,
        verb: Verb,
        dst: Any = None,
        src: Any = None,
        op: str = "",
        peer: int = 0,
        tag: int = 0,
        counts: tuple[Iterable[int], Iterable[int]] | None = None,
    ) -> None:
        """The arguments are those of muster_call. A receive from any member puts that member in `src`."""
        output: Any = None
        input: Any = None
        if dst is not None and src is not None and verb is not Verb.RECV_ANY:
            output, input, element = inspect_pair(dst, src)
        elif dst is not None:
            (output, element), input = inspect(dst, False), src
        else:
            input, element = inspect(b"" if src is None else src, False)
        sides = [array.array("q", [n * element.parts for n in side]) for side in counts] if counts else (None, None)
        self._arguments = element.code, element.op(op) if op else 0, peer, tag, output, input, *sides
        self._group, self._verb, self._data, self._number = group, verb, (dst, src), 0
        self.error: Error | None = None

    def run(self, timeout: float) -> None:
        self._group._run(self._verb, timeout, *self._arguments)

    def start(self, timeout: float) -> None:
        """The timeout counts from the call's turn."""
        group, self._number = self._group, next(_numbers)
        _kept[self._number] = self
        if failure := group._library.run(self._verb, group._handle, timeout, *self._arguments, self._number):
            self.error = from_reply(json.loads(failure))

    def wait(self, timeout: float = math.inf) -> bool:
        """Return whether the call has ended, with or without `error`. Any thread may ask."""
        if number := self._number:
            run = self._group._library.run
            reply = run(Verb.WAIT, 0, timeout, 0, 0, 0, number)
            if reply == _IN_PROGRESS:
                return False
            if reply:
                self.error = from_reply(json.loads(reply))
            self._number = 0
            run(Verb.FREE, 0, 0, 0, 0, 0, number)
            _kept.pop(number, None)
        return True
