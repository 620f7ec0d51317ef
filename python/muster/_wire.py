"""Frames on a Unix socket. The Go package internal/wire has the format, and internal/wire/proto the messages."""

from __future__ import annotations

import _thread
import functools
import json
import os
import select
import socket
import struct
import time
import weakref

from muster._errors import Error, Timeout, from_reply

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

VERSION = 2
NOBODY = -3  # the rank of a client that is none

_PREFIX = struct.Struct("<IIQQI")
_FD = struct.Struct("i")
_CONTROL_SIZE = socket.CMSG_SPACE(8 * _FD.size)
# As plain numbers, since an operation on one of these enums takes a microsecond.
_TRUNCATED, _NO_SIGPIPE, _CLOSE_ON_EXEC = map(int, (socket.MSG_CTRUNC, socket.MSG_NOSIGNAL, socket.MSG_CMSG_CLOEXEC))
_CANCEL_SECONDS = 2.0  # for the leader to say who was missing


class Shared:
    """A body in shared memory, which crosses a socket as a descriptor."""

    __slots__ = ("fd", "size")

    def __init__(self, fd: int, size: int) -> None:
        self.fd = fd
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __del__(self, close: Any = os.close) -> None:  # `os` may be gone at exit
        close(self.fd)


Body = bytes | Shared


class Frame:
    __slots__ = ("_json", "body", "call", "name")

    def __init__(self, header: bytes, call: int, body: Body) -> None:
        self.name, _, self._json = header.partition(b" ")
        self.call = call
        self.body = body

    def fields(self) -> dict[str, Any]:
        """Not to be changed, since frames with equal headers share them."""
        return (_parse_short if len(self._json) < 40 else json.loads)(self._json or b"{}")


_parse_short: Callable[[bytes], dict[str, Any]] = functools.lru_cache(maxsize=8192)(json.loads)


def message(name: str, **fields: object) -> bytes:
    """The header of a frame."""
    return f"{name} {json.dumps(fields)}".encode() if fields else name.encode()


def hello(rank: int = NOBODY, attempt: int = 0) -> bytes:
    """A client's first request, whose reply is its place in the job."""
    return message("Hello", Version=VERSION, Rank=rank, Attempt=attempt)


class Connection:
    """One thread at a time may receive; any may send. A forked child loses its copy, so it keeps nobody waiting."""

    def __init__(self, sock: socket.socket) -> None:
        sock.settimeout(None)  # whatever the program's default
        self._socket = sock
        poller = select.poll()
        poller.register(sock, select.POLLIN)
        self._poll = poller.poll
        self._send_lock = _thread.allocate_lock()
        self._buffer = b""
        self._fds: list[int] = []
        self._last_call = 0
        self.ended: Error | None = None
        _connections.add(self)

    @classmethod
    def to(cls, path: str) -> Connection:
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.connect(path)
        except OSError as error:
            sock.close()
            raise Error(f"cannot reach the job at {path}: {error.strerror}") from None
        return cls(sock)

    def send(self, header: bytes, call: int = 0, body: Body = b"") -> None:
        """Send a frame. On a broken connection it is dropped, and `receive` tells why."""
        try:
            with self._send_lock:
                if isinstance(body, Shared):
                    head = _PREFIX.pack(len(header), 1, body.size, call, 0) + header
                    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _FD.pack(body.fd))]
                    sent = self._socket.sendmsg([head], rights, _NO_SIGPIPE)
                    if sent < len(head):
                        self._socket.sendall(head[sent:], _NO_SIGPIPE)
                else:
                    frame = _PREFIX.pack(len(header), 0, len(body), call, 0) + header + body
                    self._socket.sendall(frame, _NO_SIGPIPE)
        except ConnectionError:
            pass
        except OSError:
            if self._socket.fileno() >= 0:
                raise

    def receive(self, deadline: float | None = None) -> Frame:
        """Wait for a frame. Raises `TimeoutError` at the deadline, and `Error` when the connection has ended."""
        while True:
            buffer = self._buffer
            if len(buffer) >= _PREFIX.size:
                header_size, fds, body_size, call, _ = _PREFIX.unpack_from(buffer)
                body_at = _PREFIX.size + header_size
                end = body_at if fds else body_at + body_size
                if len(buffer) >= end:
                    self._buffer = buffer[end:]
                    body = Shared(self._fds.pop(0), body_size) if fds else buffer[body_at:end]
                    frame = Frame(buffer[_PREFIX.size : body_at], call, body)
                    if call or frame.name != b"Error":
                        return frame
                    self.ended = self.ended or from_reply(frame.fields())  # the agent's last word
                    continue
            self._read(deadline)

    def _read(self, deadline: float | None) -> None:
        if self.ended:
            raise self.ended.with_traceback(None)
        try:
            while deadline is not None and not self._poll(min(max(0, deadline - time.monotonic()), 3600) * 1000):
                if time.monotonic() >= deadline:
                    raise TimeoutError
            data, control, flags, _ = self._socket.recvmsg(1 << 16, _CONTROL_SIZE, _CLOSE_ON_EXEC)
        except (OSError, ValueError) as error:
            if not isinstance(error, ConnectionError) and self._socket.fileno() >= 0:
                raise
            data, control, flags = b"", [], 0
        self._buffer += data
        for _, _, fds in control:
            self._fds.extend(fd for (fd,) in _FD.iter_unpack(fds))
        if not data:
            self.ended = self.ended or Error("the job has ended: its agent is gone")
        elif flags & _TRUNCATED:
            self._buffer = b""
            self.ended = Error("too many files are open to take a large message: raise the limit (ulimit -n)")

    def request(self, header: bytes, body: Body = b"", timeout: float | None = None) -> Frame:
        """Send a request and receive until its reply, for a connection that one thread has to itself."""
        call = self._last_call = self._last_call + 1
        self.send(header, call, body)
        try:
            reply = self._reply(call, timeout)
        except BaseException as error:
            self.send(b"Cancel", call)
            if type(error) is not TimeoutError:
                raise
            try:
                reply = self._reply(call, _CANCEL_SECONDS)
            except TimeoutError:
                raise Timeout(f"no answer from the job's leader after {timeout}s") from None
        if reply.name == b"Error":
            raise from_reply(reply.fields()) from None
        return reply

    def _reply(self, call: int, timeout: float | None) -> Frame:
        deadline = None if timeout is None else time.monotonic() + timeout
        while (frame := self.receive(deadline)).call != call:
            pass  # to a request that was interrupted
        return frame

    def hang_up(self) -> None:
        """End the connection, and wake the thread that receives."""
        try:
            self._socket.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass

    def close(self) -> None:
        self.ended = self.ended or Error("the connection to the job is closed")
        self._socket.close()

    def _forked(self) -> None:
        self.ended = Error("this process was forked from the one that holds the connection to the job")
        self._send_lock = _thread.allocate_lock()
        self._buffer = b""
        self.close()


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


def _after_fork() -> None:
    for connection in list(_connections):
        connection._forked()


os.register_at_fork(after_in_child=_after_fork)
