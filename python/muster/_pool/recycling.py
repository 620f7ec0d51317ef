"""Shared memory that a driver writes again, since most of the cost of a large argument is the kernel's new pages.

Workers may keep an argument, which maps that memory, for any time. So each body is opened anew, and the memory is
written again only once the kernel grants a lease on it, which shows that no other open file or mapping is left.
"""

from __future__ import annotations

import collections
import contextlib
import fcntl
import signal
import time
from typing import Any

from muster._pool import payload
from muster._wire import Body, Shared

_MIN_BYTES, _MAX_BYTES = 1 << 20, 256 << 20
_KEPT = 2  # the workers may still hold the last when the next is written
KEEP_SECONDS = 1.0


class Recycler:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._kept: collections.deque[Shared] = collections.deque(maxlen=_KEPT)
        self._last_use = 0.0

    def __bool__(self) -> bool:
        return bool(self._kept)

    def write(self, parts: list[Any], size: int) -> Body:
        if not _MIN_BYTES <= size <= _MAX_BYTES:
            return payload.write((parts, size))
        self._last_use = time.monotonic()
        memory = self._take_unused()
        if memory is not None:
            memory.seek(0)
            memory.truncate(size)
            payload.fill(memory, parts, size)
            body: Body = memory
        else:
            body = payload.write((parts, size))
        if isinstance(body, bytes):
            return body
        try:
            kept, lent = _reopen(body, "r+"), _reopen(body, "r")
        except OSError:  # too many are open, or /proc is missing
            return body
        body.close()
        if not _is_unused(kept):  # else this kernel does not count those who read
            self._kept.append(kept)
        return lent

    def _take_unused(self) -> Shared | None:
        with contextlib.suppress(IndexError):  # another thread took it
            for _ in range(len(self._kept)):
                memory = self._kept.popleft()
                if _is_unused(memory):
                    return memory
                self._kept.append(memory)
        return None

    def expire(self, at_once: bool = False) -> None:
        if at_once or time.monotonic() - self._last_use >= KEEP_SECONDS:
            self._kept.clear()


def _reopen(memory: Shared, mode: str) -> Shared:
    again = Shared(f"/proc/self/fd/{memory.fileno()}", mode)
    again.size = memory.size
    return again


def _is_unused(memory: Shared) -> bool:
    """After an interrupt here, the lease ends with the file, which nothing else refers to."""
    try:
        fcntl.fcntl(memory, fcntl.F_SETSIG, signal.SIGURG)  # were the lease broken, SIGIO would end the process
        fcntl.fcntl(memory, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        fcntl.fcntl(memory, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError:
        return False
    return True
