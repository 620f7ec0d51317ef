"""This process as a rank: who it is, and the job's barrier."""

from __future__ import annotations

import _thread
import contextvars
import os
import sys
import time

from muster._errors import Error
from muster._wire import Connection, hello, locked, message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from muster._agent import Agent

    Ranks = list[int] | None  # of a task: None for all, and empty for whichever one runs it


class _State(dict["Any", "Any"]):
    def __reduce__(self) -> str:
        return "state"  # a task that did `from muster import state` must get the worker's, not a copy of the driver's


state: dict[Any, Any] = _State()
"""Lives as long as the worker, from task to task."""


class Membership:
    """This process's place in a job. A forked child inherits it, and makes a connection of its own."""

    def __init__(
        self, socket: str, role: str, rank: int, size: int, attempt: int = 0, agent: Agent | None = None
    ) -> None:
        self.socket, self.role, self.rank, self.size, self.attempt = socket, role, rank, size, attempt
        self._agent = agent
        self._connection = agent.connection if agent else None
        self._pid = os.getpid()
        self._lock = _thread.RLock()

    def connect(self) -> Connection:
        connection = Connection.to(self.socket)
        connection.request(hello(self.rank, self.attempt, self.role))
        return connection

    def request(self, header: bytes, timeout: float | None = None) -> None:
        self._notice_fork()
        locked(self._lock, lambda: self._connected().request(header, timeout=timeout))

    def tell(self, header: bytes) -> None:
        """Send what has no reply, without waiting for another thread's request."""
        self._notice_fork()
        (self._connection or locked(self._lock, self._connected)).send(header)

    def _connected(self) -> Connection:
        self._connection = self._connection or self.connect()
        return self._connection

    def _notice_fork(self) -> None:
        if self._pid != os.getpid():
            self._pid, self._lock, self._agent, self._connection = os.getpid(), _thread.RLock(), None, None

    def leave(self) -> None:
        self._notice_fork()
        if self._connection:
            self._connection.hang_up()
            self._connection.close()
        if self._agent:
            self._agent.wait()

    @property
    def inherited(self) -> bool:
        return self._agent is None or self._pid != os.getpid()


_membership: Membership | None = None

task = 0  # the number of the pool's task that this worker is in
task_ranks: Ranks = None
on_task: list[Callable[[int], None]] = []  # told that number when a task begins, and 0 when it ends
on_task_failure: list[Callable[[], None]] = []
on_release: list[Callable[[], None]] = []

_HEARTBEAT_SECONDS = 0.1
_last_heartbeat = 0.0


class Turn:
    """An `async def` task's time in the pool's order, from its beginning until it first waits."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.over = ranks, False


turn: contextvars.ContextVar[Turn | None] = contextvars.ContextVar("turn", default=None)


def check_turn() -> None:
    """Each rank resumes its overlapping tasks in an order of its own, so their collectives could be mixed up."""
    if (current := turn.get()) and current.over:
        raise Error(
            "an `async def` task can use collectives only until it first waits or yields, since ranks resume such "
            "tasks in different orders: leave the collectives to a plain task"
        )


def announce(number: int) -> None:
    """Say which task this worker is in, or with 0 that it has left it."""
    global task
    task = number
    for callback in on_task:
        callback(number)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except Exception:  # a task has closed or replaced it
            pass


def inside() -> bool:
    """Whether this process is a rank or driver, and not in a task of Slurm's that got the variables from one."""
    return "MUSTER_SOCKET" in os.environ and not os.environ.get("SLURM_TASK_PID")


def _enclosing() -> Membership | None:
    env = os.environ
    if "MUSTER_RANK" not in env or not inside():
        return None
    numbers = int(env["MUSTER_RANK"]), int(env["MUSTER_SIZE"]), int(env["MUSTER_ATTEMPT"])
    return Membership(env["MUSTER_SOCKET"], env.get("MUSTER_ROLE", "default"), *numbers)


def find_membership() -> Membership | None:
    global _membership
    _membership = _membership or _enclosing()
    return _membership


def membership() -> Membership:
    if member := find_membership():
        return member
    raise Error("this process is no rank yet: call muster.init() first, or start it with `muster run`")


def init(rank: int | None = None, size: int | None = None, address: str | None = None, timeout: float = 600) -> None:
    """Make this process a rank, and wait until all the others are.

    Without arguments, the launcher says which: muster, srun, mpirun or torchrun; with none, the world has one rank.
    With them no launcher is needed: rank 0 hosts the meeting point at `address`, which is "host:port".
    """
    global _membership
    if rank is None and size is None and address is None:
        if find_membership():
            return
        rank, size = 0, int(inside())  # a driver is alone; size 0 asks the launcher
    elif rank is None or size is None or (address is None and size != 1):
        raise TypeError("muster.init takes rank, size and address together, or none of them")
    elif not 0 <= rank < size:
        raise ValueError(f"there is no rank {rank} in a world of {size}")
    elif _membership and not _membership.inherited:
        raise Error("this process is a rank already: call muster.release() first")

    from muster._agent import Agent, nanoseconds

    leader = (address or "").removeprefix("tcp://")
    agent = Agent(Rank=int(rank), Size=int(size), Leader=leader, StartTimeout=nanoseconds(timeout))
    try:
        place = agent.connection.request(hello(), timeout=timeout).fields()
        # Otherwise rank 0 could leave, and take the meeting point along, before the last rank has its place.
        agent.connection.request(message("Barrier", Space="links"), timeout=timeout)
    except BaseException:
        agent.stop()
        raise
    _membership = Membership(place["Socket"], place["Role"], place["Rank"], place["Size"], agent=agent)


def release() -> None:
    """Undo `init`. It is safe at any time, and `init` works again afterwards."""
    global _membership
    for callback in on_release:
        callback()
    leaving, _membership = _membership, None
    if leaving:
        leaving.leave()


def role() -> str:
    """The name of this rank's role, which is "default" in a job without `--role`."""
    return membership().role


def rank() -> int:
    """This process's number in its role, from 0."""
    return membership().rank


def world_size() -> int:
    """The number of ranks in this rank's role."""
    return membership().size


def barrier(timeout: float | None = None) -> None:
    """Wait until every rank has called this. `Timeout` lists those that had not; `RankDied` names one that is gone."""
    check_turn()
    membership().request(b"Barrier", timeout)


def heartbeat() -> None:
    """Say that this rank makes progress. From the first call on, `--hang-timeout` counts nothing else.

    It is cheap enough for any loop, and does nothing outside a job.
    """
    global _last_heartbeat
    now = time.monotonic()
    if now - _last_heartbeat >= _HEARTBEAT_SECONDS:
        _last_heartbeat = now
        if member := find_membership():
            member.tell(b"Heartbeat")
