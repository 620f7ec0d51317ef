"""The key-value stores of the job's roles."""

from __future__ import annotations

import base64
import operator
import os

from muster import _job
from muster._errors import Error
from muster._wire import Connection, Frame, hello, message

# A request has a connection to itself, so that one thread's wait does not keep another from setting the key.
_idle: list[tuple[_job.Membership | None, Connection]] = []


class Store:
    """One role's keys and values, the same that `muster kv` uses. Each attempt of the role begins with none.

    A key has at most 8 KiB, and a value 8 MiB. Text is stored as UTF-8. A timeout is in seconds.
    """

    __module__ = "muster"

    def __init__(self, role: str | None) -> None:
        self._role = role

    def __repr__(self) -> str:
        return f"muster.store({self._role!r})"

    def set(self, key: str, value: bytes | str) -> None:
        """Give the key a value."""
        self._request("Set", value.encode() if isinstance(value, str) else bytes(memoryview(value)), Key=_encode(key))

    def get(self, key: str, timeout: float | None = None) -> bytes:
        """Wait until the key has a value, and return it."""
        value = self._request("Get", timeout=timeout, Key=_encode(key)).body
        assert isinstance(value, bytes)  # only tasks and their results travel in shared memory
        return value

    def add(self, key: str, delta: int = 1) -> int:
        """Add to the decimal number under the key, which starts at 0, and return the sum."""
        if not -(1 << 63) <= (delta := operator.index(delta)) < 1 << 63:
            raise OverflowError(f"a counter has 64 bits, too few for {delta}")
        return int(self._request("Add", Key=_encode(key), Delta=delta).fields()["Value"])

    def wait(self, *keys: str, timeout: float | None = None) -> None:
        """Wait until all the keys have values."""
        self._request("Wait", timeout=timeout, Keys=[_encode(key) for key in keys])

    def _request(self, name: str, body: bytes = b"", timeout: float | None = None, **fields: object) -> Frame:
        member = _job.find_membership()
        connection = _take_connection(member)
        try:
            return connection.request(message(name, Owner=self._role, **fields), body, timeout)
        finally:
            _idle.append((member, connection))


def store(role: str | None = None) -> Store:
    """The store of this rank's role, or of another. A driver may use any role's too."""
    if role is not None and not (isinstance(role, str) and role):
        raise TypeError(f"a role is a name, not {role!r}")
    return Store(role)


def _take_connection(member: _job.Membership | None) -> Connection:
    while True:
        try:
            owner, connection = _idle.pop()
        except IndexError:
            break
        if owner is member and not connection.ended:
            return connection
        connection.close()
    if member:
        return member.connect()
    if not _job.inside():
        raise Error("this process is in no job, so it has no store: call muster.init(), or start it with `muster run`")
    connection = Connection.to(os.environ["MUSTER_SOCKET"])
    connection.request(hello())
    return connection


def _encode(key: str) -> str:
    if not isinstance(key, str):
        raise TypeError(f"a key is a str, not {type(key).__name__}")
    return base64.b64encode(os.fsencode(key)).decode()
