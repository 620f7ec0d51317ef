"""The decorator, and its conversation with the leader. internal/wire/proto/recovery.go has the messages."""

from __future__ import annotations

import functools
import inspect
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from muster import _job
from muster._errors import Error, describe, from_reply, secondary_kind
from muster._queues import next_from
from muster._recovery import groups
from muster._recovery.progress import StateLost, progress
from muster._wire import Frame, message

P = ParamSpec("P")
T = TypeVar("T")

_calling = threading.Lock()  # held by the outermost recoverable call


def recoverable(function: Callable[P, T]) -> Callable[P, T]:
    """Have every rank call `function` again after a dead rank has been replaced, as `--max-restarts` allows.

    What lives outside the function survives, and `catch_up` gives it to the replacement. Groups do not survive, torch's
    or muster's, so the function must make them. It returns once it has on every rank. Outside a muster job it is
    just called.
    """
    deferred = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if not callable(function) or any(test(function) for test in deferred):
        raise TypeError(f"muster.recoverable takes a function that does its work when called, not {function!r}")

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return _call(functools.partial(function, *args, **kwargs))

    return call


def _call(function: Callable[[], T]) -> T:
    member = _job.find_membership()
    if member is None or _job.task or not _calling.acquire(blocking=False):
        return function()
    try:
        with _Leader(member) as leader:
            return _call_until_done(leader, function)
    finally:
        _calling.release()


def _call_until_done(leader: _Leader, function: Callable[[], T]) -> T:
    while leader.enter():
        try:
            value = function()
        except BaseException as error:
            if not leader.leave(error):
                raise
        else:
            if not leader.leave():
                return value
            del value
        groups.drop()  # out here, as the exception's frames refer to the groups
    return function()


class _Leader:
    """The connection. Its thread does all waking, so none can come after the reply that ends an attempt."""

    def __init__(self, member: _job.Membership) -> None:
        self._connection = member.connect()
        self._connection.request(b"Watch")
        self._pid = os.getpid()
        self._call = 1
        self._replies: queue.SimpleQueue[Frame | Error] = queue.SimpleQueue()
        self._interrupted = False
        self._thread = threading.Thread(target=self._read, name="muster-recovery", daemon=True)
        self._thread.start()

    def __enter__(self) -> _Leader:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.hang_up()
        self._thread.join()
        self._connection.close()

    def enter(self) -> bool:
        """Wait for the attempt to begin, and return whether a recovery can follow it."""
        entered = self._ask(b"Enter")
        progress.enter(entered["Recovered"])
        if entered["Attempt"] != _job.membership().attempt:
            groups.begin_attempt(entered["Attempt"])
        if not entered["Plain"] and os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") == "1":
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"  # or NCCL's watchdog would end the survivors
        return not entered["Plain"]

    def leave(self, error: BaseException | None = None) -> bool:
        """Tell how the function has ended, and return whether to call it again."""
        if os.getpid() != self._pid:  # the function forked, and this is the child
            return False
        if error is None:
            return bool(self._ask(b"Leave")["Again"])
        if isinstance(error, StateLost):
            header = message("Leave", Error=str(error), Restart=True)
        elif isinstance(error, Exception):
            secondary = bool(secondary_kind(error)) or (self._interrupted and groups.is_from_waking(error))
            header = message("Leave", Error=describe(error, error.__traceback__), Secondary=secondary)
        else:
            header = message("Leave", Error=type(error).__name__)
        try:
            return bool(self._ask(header)["Again"]) and isinstance(error, Exception)
        except Error:  # the job is ending, and the function's error says more
            return False

    def _ask(self, header: bytes) -> dict[str, Any]:
        self._call += 1
        self._connection.send(header, self._call)
        reply = next_from(self._replies)
        if isinstance(reply, Error):
            raise reply
        if reply.name == b"Error":
            raise from_reply(reply.fields())
        return reply.fields()

    def _read(self) -> None:
        in_attempt = False
        while True:
            try:
                frame = self._connection.receive(time.monotonic() + groups.WAKE_SECONDS if self._interrupted else None)
            except Error as error:
                return self._replies.put(error)
            except TimeoutError:
                groups.wake()
                continue
            if frame.call:
                in_attempt, self._interrupted = frame.name == b"Entered", False
                self._replies.put(frame)
            elif frame.name == b"Interrupt" and in_attempt:
                self._interrupted = True
                groups.wake()
