"""Frames on a Unix socket. The Go package internal/wire has the format, and internal/wire/proto the messages.

A signal handler, such as Ctrl-C's, may raise when a function begins, when a loop repeats, and when a call returns. In
the last case the call's result is lost: how many bytes were sent, or which were received. So this module makes such
system calls as `results.extend(map(call, ...))`, which stores the result before Python code runs again, and changes
related state in statements that have no call between them.
"""

from __future__ import annotations

import _thread
import collections
import errno
import functools
import io
import itertools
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
    from typing import Any, TypeVar

    T = TypeVar("T")

VERSION = 2
NOBODY = -3  # the rank of a client that is none
# Waits wake this often, since a signal that comes as one begins, or goes to another thread, does not end it.
# Much more often, and a rank that waits on a busy machine would seem to want a CPU.
WAKE_SECONDS = 1.0

_PREFIX = struct.Struct("<IIQQI")
_PREFIX_SIZE = _PREFIX.size
_FD = struct.Struct("i")
_CONTROL_SIZE = socket.CMSG_SPACE(8 * _FD.size)
# As plain numbers, since an operation on one of these enums takes a microsecond.
_TRUNCATED, _NO_SIGPIPE, _CLOSE_ON_EXEC = map(int, (socket.MSG_CTRUNC, socket.MSG_NOSIGNAL, socket.MSG_CMSG_CLOEXEC))
_SEND_FLAGS = (_NO_SIGPIPE,)
_RECEIVE_ARGUMENTS = ((1 << 16, _CONTROL_SIZE, _CLOSE_ON_EXEC),)
_CANCEL_SECONDS = 2.0  # for the leader to say who was missing
_DISCONNECTED = (errno.EPIPE, errno.ECONNRESET, errno.ENOTCONN, errno.EBADF)


class Shared(io.FileIO):
    """A body in shared memory, which crosses a socket as a descriptor."""

    size = 0
    __del__ = io.FileIO.close  # one written in Python could be interrupted

    def __len__(self) -> int:
        return self.size


class Lost:
    """A body in shared memory that arrived while this process could open no more files."""


Body = bytes | Shared


class _DeadlinePassed(TimeoutError):
    """Tells our own timeout from one that a signal handler raises."""


class Frame:
    __slots__ = ("_json", "body", "call", "name")

    def __init__(self, header: bytes, call: int, body: Body | Lost) -> None:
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


def hello(rank: int = NOBODY, attempt: int = 0, role: str | None = None) -> bytes:
    """A client's first request, whose reply is its place in the job."""
    return message("Hello", Version=VERSION, Role=role, Rank=rank, Attempt=attempt)


def locked(lock: _thread.RLock, action: Callable[..., T], *args: object) -> T:
    """Call action with a lock held. `with` will not do: in Python 3.14, an interrupt can leave its lock taken."""
    try:
        lock.acquire()
        return action(*args)
    finally:
        try:
            lock.release()
        except RuntimeError:  # the wait for it was interrupted
            pass


# A frame's bytes, the shared memory that goes with them, and the sizes of the pieces that have been sent.
Outgoing = tuple[bytes, Shared | None, list[int]]


def encode(header: bytes, call: int, body: Body) -> Outgoing:
    if isinstance(body, bytes):
        return _PREFIX.pack(len(header), 0, len(body), call, 0) + header + body, None, []
    return _PREFIX.pack(len(header), 1, body.size, call, 0) + header, body, []


def _inline(head: bytes, body: Shared) -> Outgoing:
    """The same frame, with the bytes of its shared memory in place of the descriptor."""
    body.seek(0)
    return encode(head[_PREFIX.size :], _PREFIX.unpack_from(head)[3], body.readall())


class Connection:
    """One thread at a time may receive; any may send. A forked child loses its copy, so it keeps nobody waiting."""

    def __init__(self, sock: socket.socket) -> None:
        sock.settimeout(None)  # whatever the program's default
        self._socket, self._send = sock, sock.send
        poller = select.poll()
        poller.register(sock, select.POLLIN)
        self._poll = poller.poll
        self._send_lock = _thread.RLock()
        self._flushing = False
        self._outbox: collections.deque[Outgoing] = collections.deque()
        self._reads: list[Any] = []  # what recvmsg returned, until it is in the next two
        self._buffer: bytes | bytearray = b""
        self._fds: list[int] = []  # -1 for one that was lost
        self._last_call = 0
        self.ended: Error | None = None
        # The header and call of the last frames, which tell how far an interrupted `send` or `receive` had come.
        self.last_sent = self.last_received = (b"", 0)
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
        frame = encode(header, call, body)
        self.last_sent = header, call
        self._outbox.append(frame)
        locked(self._send_lock, self._flush)

    def enqueue(self, *frames: Outgoing) -> None:
        """Have `flush` send these frames in a row. After an exception, it sends all or none."""
        self._outbox += frames

    def flush(self) -> None:
        """Send the queued frames. After an exception, the next call goes on from the same byte."""
        locked(self._send_lock, self._flush)

    def _flush(self) -> None:
        if self._flushing:  # a signal handler or a finalizer has called us from within _write_outbox
            return
        try:
            self._flushing = True
            self._write_outbox()  # not inline: Python 3.13 can skip `finally` when a loop in its block is interrupted
        except OSError as error:
            if error.errno not in _DISCONNECTED:
                raise
            self._outbox.clear()
        finally:
            self._flushing = False

    def _write_outbox(self) -> None:
        while self._outbox:
            data, shared, sent = self._outbox[0]
            if sent:
                sent.extend(map(self._send, (memoryview(data)[sum(sent) :],), _SEND_FLAGS))
            elif shared is None:
                sent.extend(map(self._send, (data,), _SEND_FLAGS))
            else:
                self._send_descriptor(data, shared, sent)
            if sum(sent) == len(data):
                self._outbox.popleft()

    def _send_descriptor(self, head: bytes, shared: Shared, sent: list[int]) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _FD.pack(shared.fileno()))]
        try:
            sent.extend(map(self._socket.sendmsg, ([head],), (rights,), (_NO_SIGPIPE,)))
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS:  # this user has too many descriptors in flight
                raise
            self._outbox[0] = _inline(head, shared)

    def receive(self, deadline: float | None = None) -> Frame:
        """Wait for a frame. Raises `TimeoutError` at the deadline, and `Error` when the connection has ended."""
        while True:
            if len(self._buffer) < _PREFIX_SIZE:
                self._read(deadline)
                continue
            buffer = self._buffer
            header_size, fds, body_size, call, _ = _PREFIX.unpack_from(buffer)
            body_at = _PREFIX_SIZE + header_size
            end = body_at if fds else body_at + body_size
            if len(buffer) < end:
                if isinstance(buffer, bytes):
                    self._buffer = bytearray(buffer)  # which grows without being copied each time
                self._read(deadline)
                continue
            if type(buffer) is not bytes:
                buffer = bytes(buffer)
            frame = Frame(buffer[_PREFIX_SIZE:body_at], call, Lost() if fds else buffer[body_at:end])
            self._buffer, self.last_received = buffer[end:], (frame.name, call)
            if fds:
                fd, self._fds = self._fds[0], self._fds[1:]
                if fd >= 0:
                    frame.body = Shared(fd)
                    frame.body.size = body_size
            if call or frame.name != b"Error":
                return frame
            self.ended = self.ended or from_reply(frame.fields())  # the agent says why it is about to hang up

    def receive_nowait(self) -> Frame | None:
        try:
            return self.receive(deadline=0)
        except _DeadlinePassed:
            return None

    @property
    def has_unread(self) -> bool:
        """Whether bytes have left the socket, where an event loop would see them, and are yet to be received."""
        return bool(self._buffer or self._reads)

    def fileno(self) -> int:
        return self._socket.fileno()

    def _read(self, deadline: float | None) -> None:
        if self.ended:
            raise self.ended.with_traceback(None)
        if not self._reads:
            # A wait in recvmsg is also woken, for nothing, whenever the peer reads. That costs more than a poll,
            # except in a stream, where the answer is about to come.
            if deadline is None and self.last_received[0] not in (b"Item", b"OK"):
                self._poll()
            while deadline is not None and not self._poll(min(max(0, deadline - time.monotonic()), WAKE_SECONDS) * 1e3):
                if time.monotonic() >= deadline:
                    raise _DeadlinePassed
            try:
                self._reads.extend(itertools.starmap(self._socket.recvmsg, _RECEIVE_ARGUMENTS))
            except OSError as error:
                if error.errno not in _DISCONNECTED:
                    raise
                self._reads.append((b"", [], 0, None))
        data, control, flags, _ = self._reads[0]
        fds = self._fds
        if flags & _TRUNCATED:
            fds = [*fds, -1]
        elif control:
            fds = fds + [fd for _, _, packed in control for (fd,) in _FD.iter_unpack(packed)]
        self._buffer += data
        self._fds, self._reads = fds, []
        if not data:
            self.ended = self.ended or Error("the job has ended: its agent is gone")

    def request(self, header: bytes, body: Body = b"", timeout: float | None = None) -> Frame:
        """Send a request and receive until its reply, for a connection that one thread has to itself."""
        call = self._last_call = self._last_call + 1
        try:
            self.send(header, call, body)
            reply = self._reply(call, timeout)
        except BaseException as error:
            self.send(b"Cancel", call)
            if not isinstance(error, _DeadlinePassed):
                raise
            try:
                reply = self._reply(call, _CANCEL_SECONDS)
            except _DeadlinePassed:
                raise Timeout(f"no answer from the job's leader after {timeout}s") from None
        if reply.name == b"Error":
            raise from_reply(reply.fields()) from None
        return reply

    def _reply(self, call: int, timeout: float | None) -> Frame:
        deadline = float("inf") if timeout is None else time.monotonic() + timeout  # not None, so that it wakes
        while (frame := self.receive(deadline)).call != call:
            pass  # the reply to a request that was interrupted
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
        self._send_lock, self._flushing, self._buffer = _thread.RLock(), False, b""
        self._outbox.clear()
        self.close()


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


def _after_fork() -> None:
    for connection in list(_connections):
        connection._forked()


os.register_at_fork(after_in_child=_after_fork)
