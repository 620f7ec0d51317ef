"""Ends gloo's waits from another thread. Gloo has no call for that, so this goes by its sockets."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import stat
import struct
import time
from collections.abc import Iterator

# Each of gloo's devices has a thread that waits in epoll for all of its sockets. Older releases do not name it, and
# it is then told by the last arguments of that call: 64 events, and 10 ms.
_THREAD, _ARGUMENTS = "gloo_tcp_loop\n", ["0x40", "0xa"]
_WATCHED = re.compile(r"^tfd: *(\d+) .* ino:([0-9a-f]+)", re.MULTILINE)
_RUNNING, _TRIES = ["running"], 20  # a thread shows its call only while it sleeps


def shut_down_connections() -> None:
    """Fail every collective that waits, and every later one on the same groups."""
    for epoll in _epolls():
        for sock in _sockets(epoll):
            if not _listens(sock):  # gloo aborts the process if its listener fails
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)


def stop_accepting(size: int) -> None:
    """Release the newest group from its wait for peers to connect, by connecting as each of them and hanging up."""
    for epoll in _epolls()[-1:]:
        for listener in filter(_listens, _sockets(epoll)):
            for peer in range(size):
                with contextlib.suppress(OSError), socket.socket(listener.family) as sock:
                    sock.settimeout(1)
                    sock.connect(listener.getsockname())
                    sock.sendall(struct.pack("n", peer))


def _read(path: str) -> str:
    try:
        with open(f"/proc/self/{path}", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _epolls() -> list[int]:
    """The descriptors of gloo's epoll sets, oldest first."""
    threads = os.listdir("/proc/self/task")
    named = [thread for thread in threads if _read(f"task/{thread}/comm") == _THREAD]
    calls = dict.fromkeys(named or threads, _RUNNING)
    for _ in range(_TRIES):
        calls |= {thread: _read(f"task/{thread}/syscall").split() for thread in calls if calls[thread] == _RUNNING}
        if _RUNNING not in calls.values():
            break
        time.sleep(0.001)
    return [int(call[1], 16) for call in calls.values() if len(call) > 4 and (named or call[3:5] == _ARGUMENTS)]


def _sockets(epoll: int) -> Iterator[socket.socket]:
    for fd, inode in _WATCHED.findall(_read(f"fdinfo/{epoll}")):
        try:
            status = os.fstat(copy := os.dup(int(fd)))
        except OSError:
            continue
        if not stat.S_ISSOCK(status.st_mode) or status.st_ino != int(inode, 16):  # the number may have been reused
            os.close(copy)
            continue
        # With the flag, Python leaves the socket's mode alone, whatever the program's default timeout.
        with socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=copy) as sock:
            yield sock


def _listens(sock: socket.socket) -> bool:
    return bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
