"""A temporary store that all ranks can reach, given only rank 0's address."""

from __future__ import annotations

import base64
import contextlib
import sys
from collections.abc import Iterator
from typing import Protocol

from muster import _job
from muster._wire import Connection, message

TIMEOUT = 600  # seconds


class Store(Protocol):
    def set(self, key: str, value: str, /) -> None: ...

    def get(self, key: str, /) -> bytes:
        """Waits for the key."""


class _JobStore:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def set(self, key: str, value: str) -> None:
        self._connection.request(message("Set", Key=base64.b64encode(key.encode()).decode()), value.encode())

    def get(self, key: str) -> bytes:
        header = message("Get", Key=base64.b64encode(key.encode()).decode())
        body = self._connection.request(header, timeout=TIMEOUT).body
        assert isinstance(body, bytes)  # only a large value comes in shared memory
        return body


@contextlib.contextmanager
def rendezvous(rank: int, size: int, address: str) -> Iterator[Store]:
    """The store of torch or of the muster job, where that has the same ranks, since it may be what listens at
    `address`. Otherwise rank 0 hosts one there until all have left the block.
    """
    torch = sys.modules.get("torch.distributed")
    if torch and torch.is_initialized() and (torch.get_rank(), torch.get_world_size()) == (rank, size):
        yield torch.distributed_c10d._get_default_store()
        return
    with contextlib.ExitStack() as stack:
        member = _job.find_membership()
        if member is None or (member.rank, member.size) != (rank, size):
            _job.init(rank, size, address, TIMEOUT)
            stack.callback(_job.release)
        yield _JobStore(stack.enter_context(contextlib.closing(_job.membership().connect())))
        _job.barrier(TIMEOUT)
