"""Makes rank 0 exit last, because the scheduler ends with it.

Each other rank keeps an idle connection to it, which the kernel closes when that rank's process is gone.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
import sys
import time

from muster.mindspore._rendezvous import TIMEOUT, Store

_PORT_KEY = "muster/exit-order/port"
_MAX_WAIT_SECONDS = 30  # the others may be waiting for rank 0 in turn


def arrange(store: Store, rank: int, size: int, ip: str, family: socket.AddressFamily) -> None:
    """Every rank calls it, with rank 0's address."""
    if rank != 0:
        socket.create_connection((ip, int(store.get(_PORT_KEY))), TIMEOUT).detach()
        return
    with socket.create_server((ip, 0), family=family, backlog=size) as listener:
        listener.settimeout(TIMEOUT)
        store.set(_PORT_KEY, str(listener.getsockname()[1]))
        atexit.register(_wait, os.getpid(), [listener.accept()[0] for _ in range(size - 1)])


def _wait(pid: int, others: list[socket.socket]) -> None:
    if os.getpid() != pid or hasattr(sys, "last_value"):  # a forked child, or an exception that nobody caught
        return
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    for other in others:
        with other, contextlib.suppress(OSError):
            other.settimeout(max(0, deadline - time.monotonic()))
            other.recv(1)
