"""Shows, on the driver's terminal, the pdb of a task that is at a breakpoint."""

from __future__ import annotations

import contextlib
import os
import select
import sys
import threading

from muster._errors import Error
from muster._pool import payload
from muster._wire import Connection, Frame, message

_POLL_SECONDS = 0.1


def present() -> bool:
    try:
        return sys.stdin.isatty() and (sys.stdout.isatty() or sys.stderr.isatty())
    except (AttributeError, ValueError):  # None, or closed
        return False


def _in_foreground() -> bool:
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:  # it is not the controlling terminal, so it has no background
        return True


class Terminal:
    """Reads only while a prompt is open, and on a thread of its own, so that the pool's replies keep coming."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._open = 0  # the number of that prompt

    def take(self, frame: Frame) -> None:
        if frame.name == b"Resumed":
            self._open = 0
        else:
            self._prompt(frame.fields()["Number"], bytes(payload.read(frame.body)), frame.fields()["Input"])

    def _prompt(self, number: int, text: bytes, wants_input: bool) -> None:
        self._open = number
        if not present() or not _in_foreground():
            self._answer(number, decline=True)
            return
        if wants_input:
            threading.Thread(target=self._read, args=(number,), name="muster-terminal", daemon=True).start()
        stream = sys.stdout if sys.stdout.isatty() else sys.stderr
        with contextlib.suppress(OSError, ValueError):
            stream.write(text.decode(errors="replace"))
            stream.flush()
        if not wants_input:
            self._answer(number)

    def _read(self, number: int) -> None:
        with contextlib.suppress(OSError, ValueError):
            poller = select.poll()
            poller.register(sys.stdin, select.POLLIN)
            while _in_foreground():
                typed = poller.poll(1000 * _POLL_SECONDS)
                if self._open != number or self._connection.ended:
                    return
                if typed and _in_foreground():
                    self._answer(number, os.read(sys.stdin.fileno(), 4096))  # a terminal gives one line at a time
                    return
        self._answer(number, decline=True)

    def _answer(self, number: int, line: bytes = b"", decline: bool = False) -> None:
        with contextlib.suppress(Error):
            self._connection.send(message("Answer", Number=number, Decline=decline), 0, line)
