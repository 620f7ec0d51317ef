"""Ends gloo's waits from another thread. Gloo has no call for that, so this goes by its sockets."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import struct
import time
from collections.abc import Iterator

_THREAD = "gloo_tcp_loop\n"  # each of gloo's devices has one, which waits in epoll for all of its sockets
_WATCHED = re.compile(r"^tfd: *(\d+) .* ino:([0-9a-f]+)", re.MULTILINE)
_TRIES = 20


def shut_down_connections() -> None:
    """Fail every collective that waits, and every later one on the same groups."""
    for thread in _threads():
        for sock in _sockets(thread):
            if not _listens(sock):  # gloo aborts the process if its listener fails
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)


def stop_accepting(size: int) -> None:
    """Release the newest group from its wait for peers to connect, by connecting as each of them and hanging up."""
    for thread in _threads()[-1:]:
        for listener in filter(_listens, _sockets(thread)):
            family = listener.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN)
            for peer in range(size):
                with contextlib.suppress(OSError), socket.socket(family) as sock:
                    sock.settimeout(1)
                    sock.connect(listener.getsockname())
                    sock.sendall(struct.pack("n", peer))


def _read(path: str) -> str:
    try:
        with open(f"/proc/self/{path}", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _threads() -> list[str]:
    """Oldest first."""
    return [thread for thread in os.listdir("/proc/self/task") if _read(f"task/{thread}/comm") == _THREAD]


def _sockets(thread: str) -> Iterator[socket.socket]:
    for fd, inode in _watched(thread):
        try:
            # With the flag, Python leaves the socket's mode alone, whatever the program's default timeout.
            sock = socket.fromfd(int(fd), socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        except OSError:
            continue
        with sock:
            if os.fstat(sock.fileno()).st_ino == int(inode, 16):  # else the number has just gone to another file
                yield sock


def _watched(thread: str) -> list[tuple[str, str]]:
    """The descriptors and inodes in the thread's epoll set, which is the first argument of the call that it is in."""
    for _ in range(_TRIES):
        call = _read(f"task/{thread}/syscall").split()
        if not call:
            break
        if len(call) > 1 and (watched := _WATCHED.findall(_read(f"fdinfo/{int(call[1], 16)}"))):
            return watched
        time.sleep(0.001)
    return []


def _listens(sock: socket.socket) -> bool:
    return bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
