"""breakpoint() for a rank that has no stdin: pdb, with its input and output led through the job.

The Go package internal/wire has the format of frames, and internal/wire/proto/debug.go the messages.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import pdb
import queue
import select
import signal
import socket
import struct
import sys
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import FrameType
    from typing import Any

_VERSION = 2
_PREFIX = struct.Struct("<IIQQI")
_MAX_TEXT = 64 << 10  # characters in one frame

_local = threading.local()


def choose_hook() -> Callable[..., Any]:
    """What breakpoint() calls now. The program may have set PYTHONBREAKPOINT, or replaced its stdin, since it began."""
    in_job = all(name in os.environ for name in ("MUSTER_SOCKET", "MUSTER_RANK", "MUSTER_ATTEMPT"))
    if os.environ.get("PYTHONBREAKPOINT") or not in_job or _has_stdin():
        return sys.__breakpointhook__
    return _set_trace


def _has_stdin() -> bool:
    if sys.stdin is None or getattr(sys.stdin, "closed", False):
        return False
    try:
        fd = sys.stdin.fileno()
        if os.path.samestat(os.fstat(fd), os.stat(os.devnull)):
            return False
        # A launcher such as ssh or srun gives a pipe, and closes it when it has no input itself.
        poller = select.poll()
        poller.register(fd, select.POLLIN)
        if poller.poll(0) != [(fd, select.POLLHUP)]:
            return True
        # This raises once the stream has been read, and so may have lines in its buffer.
        sys.stdin.reconfigure(errors=sys.stdin.errors)  # type: ignore[union-attr]
    except (AttributeError, OSError, ValueError):
        return True
    return False


def _set_trace(*, header: str | None = None, **options: Any) -> None:
    if not hasattr(_local, "console"):  # one for each thread, as a step may lead to another breakpoint()
        _local.console = _Console()
    debugger = _Debugger(_local.console)
    if header is not None:
        debugger.message(header)
    debugger.set_trace(sys._getframe(1), **options)


class _Connection:
    """One breakpoint's connection to the job. A thread reads it, so that Ctrl-C is heard while a command runs."""

    def __init__(self, on_interrupt: Callable[[], None]) -> None:
        self.pid = os.getpid()
        self._calls = 0
        self._replies: queue.SimpleQueue[tuple[int, bytes | None]] = queue.SimpleQueue()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)  # whatever the program's default
        with contextlib.suppress(OSError):  # the first request fails then
            self._socket.connect(os.environ["MUSTER_SOCKET"])
        threading.Thread(target=self._read, args=(on_interrupt,), name="muster-debugger", daemon=True).start()
        rank, attempt = int(os.environ["MUSTER_RANK"]), int(os.environ["MUSTER_ATTEMPT"])
        self.request("Hello", b"", Version=_VERSION, Role=os.getenv("MUSTER_ROLE"), Rank=rank, Attempt=attempt)

    def request(self, name: str, body: bytes, **fields: object) -> bytes | None:
        """Returns the body of the reply, or None for an error."""
        self._calls += 1
        header = f"{name} {json.dumps(fields)}".encode()
        frame = _PREFIX.pack(len(header), 0, len(body), self._calls, 0) + header + body
        try:
            self._socket.sendall(frame, socket.MSG_NOSIGNAL)
        except OSError:
            return None
        while True:
            with contextlib.suppress(queue.Empty):  # Python misses a signal that comes just as a wait begins
                call, reply = self._replies.get(timeout=0.5)
                if call in (self._calls, 0):  # else the wait for it was interrupted
                    return reply

    def _read(self, on_interrupt: Callable[[], None]) -> None:
        with contextlib.suppress(OSError, struct.error), self._socket, self._socket.makefile("rb") as frames:
            while True:
                header_size, _, body_size, call, _ = _PREFIX.unpack(frames.read(_PREFIX.size))
                name, body = frames.read(header_size).partition(b" ")[0], frames.read(body_size)
                if name == b"StopCommand":
                    on_interrupt()
                elif call:
                    self._replies.put((call, None if name == b"Error" else body))
        self._replies.put((0, None))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # a forked child may hold it open


class _Abandoned(BaseException):
    """Carries a KeyboardInterrupt that is meant for the program, such as a pool's, past pdb, which would swallow it."""


class _Console(io.TextIOBase):
    """pdb's stdin and stdout."""

    def __init__(self) -> None:
        self.where = ""
        self._connection: _Connection | None = None
        self._thread = threading.get_ident()
        self._text = ""
        self._in_command = False
        self._interruptible = False

    def write(self, text: str) -> int:
        if threading.get_ident() != self._thread:  # pdb makes this sys.stdout during a command
            return sys.__stdout__.write(text) if sys.__stdout__ else len(text)
        self._text += text
        if self._in_command and self._connection and text.endswith("\n"):
            self._send(wants_input=False)
        elif not self._connection:  # a breakpoint's `commands` may print and continue for ever
            self._text = self._text[-_MAX_TEXT:]
        return len(text)

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        """Gives the end of input if nobody comes, as /dev/null would."""
        try:
            return (self._send(wants_input=True) or b"").decode(errors="replace")
        except KeyboardInterrupt as interrupt:
            if self._in_command:
                raise
            raise _Abandoned(interrupt) from None

    def _send(self, wants_input: bool) -> bytes | None:
        if not self._connection or self._connection.pid != os.getpid():
            self._connection = _Connection(self._interrupt)
        text, self._text, reply = self._text, "", None
        for start in range(0, len(text) or 1, _MAX_TEXT):
            body, last = text[start : start + _MAX_TEXT].encode(errors="replace"), start + _MAX_TEXT >= len(text)
            reply = self._connection.request("Prompt", body, Where=self.where, Input=wants_input and last)
        return reply

    @contextlib.contextmanager
    def command(self) -> Iterator[None]:
        """A command's output is sent line by line, and in the main thread Ctrl-C interrupts it."""
        main = threading.current_thread() is threading.main_thread()
        handler = signal.getsignal(signal.SIGINT) if main else None  # also None if it was set from C
        before = self._in_command, self._interruptible
        if handler is not None:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        self._in_command, self._interruptible = True, handler is not None
        try:
            yield
        finally:
            self._in_command, self._interruptible = before
            if handler is not None:
                signal.signal(signal.SIGINT, handler)

    def _interrupt(self) -> None:
        if self._interruptible:
            signal.pthread_kill(self._thread, signal.SIGINT)

    def disconnect(self) -> None:
        if self._connection and self._connection.pid == os.getpid():
            self._connection.close()
        self._connection, self._text = None, ""


class _Debugger(pdb.Pdb):
    def __init__(self, console: _Console) -> None:
        stream: Any = console
        super().__init__(stdin=stream, stdout=stream, skip=["_muster_hook*"], nosigint=True)
        self._console = console
        self._stepping = True

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        if frame:
            self._console.where = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        self._stepping = True
        try:
            if frame and frame.f_globals.get("__name__") == "muster.worker":  # a step has left the task
                self.set_continue()
            else:
                super().interaction(frame, traceback)
        except BaseException as error:
            self._console.disconnect()
            self.set_quit()
            if isinstance(error, _Abandoned):
                raise error.args[0] from None
            raise
        if not self._stepping:
            self._console.disconnect()

    def set_continue(self) -> None:
        self._stepping = False
        super().set_continue()

    def set_quit(self) -> None:
        self._stepping = False
        super().set_quit()

    def onecmd(self, line: str) -> bool:
        # pdb does this for a statement, but not for `p` or `interact`.
        streams = sys.stdin, sys.stdout
        sys.stdin = sys.stdout = self.stdout
        try:
            with self._console.command():
                return super().onecmd(line)
        finally:
            sys.stdin, sys.stdout = streams

    def do_interact(self, arg: str) -> bool | None:
        with contextlib.redirect_stderr(self.stdout):
            return super().do_interact(arg)

    do_interact.__doc__ = pdb.Pdb.do_interact.__doc__
