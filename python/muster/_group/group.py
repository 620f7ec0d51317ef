"""Groups and their collectives."""

from __future__ import annotations

import array
import atexit
import itertools
import json
import math
import operator
import os
import pickle
import threading
import weakref

from muster import _job
from muster._errors import Error, from_reply
from muster._group.buffers import inspect, inspect_pair
from muster._group.library import Library

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, Literal, TypeVar

    Op = Literal["sum", "product", "min", "max", "average"]
    T = TypeVar("T")

# As in cmd/libmuster/muster.h.
_BARRIER, _BROADCAST, _REDUCE, _ALL_REDUCE, _ALL_GATHER, _GATHER, _SCATTER, _REDUCE_SCATTER, _ALL_TO_ALL = range(9)
_SPLIT, _SEND, _RECV = 9, 10, 11

_turn = _job.turn.get


class Group:
    """A named list of ranks that do collectives together.

    Its members must make the same collective calls in the same order, one at a time. `send`, `recv` and the calls of
    other groups may run beside those, on other threads. The ranks that calls take are positions in the group.

    Data is a contiguous buffer, such as a numpy array, or a CPU tensor, and is used where it lies. A timeout is in
    seconds. A call that fails on one member fails on the others too, and so do the group's later calls; in a pool,
    that lasts until the task ends.
    """

    __module__ = "muster"

    def __init__(self, attachment: _Attachment, fields: dict[str, Any]) -> None:
        self.name: str = fields["Name"]
        self.rank: int = fields["Rank"]
        self.ranks: tuple[int, ...] = tuple(fields["Ranks"])  # in the world
        self.size: int = len(self.ranks)
        self._attachment, self._library, self._handle = attachment, attachment.library, fields["Handle"]
        self._settle: Callable[[], None] | None = None  # waits for the collectives that torch has queued

    def __repr__(self) -> str:
        return f"<muster.Group {self.name!r}: rank {self.rank} of {self.size}>"

    def __reduce__(self) -> tuple[object, ...]:
        return group, (self.name,)  # in another process, its own group of that name

    def _run(
        self,
        verb: int,
        timeout: float | None,
        element: int = 0,
        op: int = 0,
        peer: int = 0,
        tag: int = 0,
        dst: object = None,
        src: object = None,
        dst_counts: object = None,
        src_counts: object = None,
    ) -> None:
        """The arguments are spelled out, since packing and unpacking them would take a tenth of a small call."""
        if _turn():
            _job.check_turn()
        if timeout is None:
            timeout = math.inf
        elif not timeout > 0:
            raise ValueError(f"a timeout must be a positive number of seconds, not {timeout!r}")
        if self._settle and verb < _SEND:
            self._settle()
        run = self._library.run
        if failure := run(verb, self._handle, timeout, element, op, peer, tag, dst, src, dst_counts, src_counts):
            raise from_reply(json.loads(failure))

    def barrier(self, timeout: float | None = None) -> None:
        """Wait until every member has called this."""
        self._run(_BARRIER, timeout)

    def all_reduce(self, data: Any, op: Op = "sum", *, timeout: float | None = None) -> None:
        """Replace `data` with the sum, product, min, max or average of every member's. All get the same bits."""
        region, element = inspect(data, True)
        self._run(_ALL_REDUCE, timeout, element.code, element.op(op), 0, 0, region)

    def reduce(self, data: Any, op: Op = "sum", root: int = 0, *, timeout: float | None = None) -> None:
        """As `all_reduce`, but only `root` gets the result. The others' data is only read."""
        region, element = inspect(data, self.rank == root)
        self._run(_REDUCE, timeout, element.code, element.op(op), root, 0, region)

    def broadcast(self, data: Any, root: int = 0, *, timeout: float | None = None) -> None:
        """Replace every member's `data` with that of `root`."""
        region, element = inspect(data, self.rank != root)
        self._run(_BROADCAST, timeout, element.code, 0, root, 0, region)

    def all_gather(self, dst: Any, src: Any, *, timeout: float | None = None) -> None:
        """Fill `dst` with every member's `src`, in rank order."""
        output, input, element = inspect_pair(dst, src)
        self._run(_ALL_GATHER, timeout, element.code, 0, 0, 0, output, input)

    def gather(self, dst: Any, src: Any, root: int = 0, *, timeout: float | None = None) -> None:
        """As `all_gather`, but only `root` gets the result. The others' `dst` is ignored, and may be None."""
        output, input, element = inspect_pair(dst, src) if self.rank == root else (b"", *inspect(src, False))
        self._run(_GATHER, timeout, element.code, 0, root, 0, output, input)

    def scatter(self, dst: Any, src: Any, root: int = 0, *, timeout: float | None = None) -> None:
        """Fill each member's `dst` with its block of the `src` of `root`. The others' is ignored, and may be None."""
        if self.rank == root:
            output, input, element = inspect_pair(dst, src)
            self._run(_SCATTER, timeout, element.code, 0, root, 0, output, input)
        else:
            output, element = inspect(dst, True)
            self._run(_SCATTER, timeout, element.code, 0, root, 0, output)

    def reduce_scatter(self, dst: Any, src: Any, op: Op = "sum", *, timeout: float | None = None) -> None:
        """Fill each member's `dst` with its block of the reduction of every member's `src`."""
        output, input, element = inspect_pair(dst, src)
        self._run(_REDUCE_SCATTER, timeout, element.code, element.op(op), 0, 0, output, input)

    def all_to_all(
        self,
        dst: Any,
        src: Any,
        dst_counts: Iterable[int] = (),
        src_counts: Iterable[int] = (),
        *,
        timeout: float | None = None,
    ) -> None:
        """Send block i of `src` to rank i, and fill block i of `dst` from it.

        The blocks are equal, unless counts give their numbers of elements.
        """
        output, input, element = inspect_pair(dst, src)
        counts = [array.array("q", [int(n) * element.parts for n in side]) for side in (dst_counts, src_counts)]
        self._run(_ALL_TO_ALL, timeout, element.code, 0, 0, 0, output, input, *counts)

    def send(self, data: Any, to: int, tag: int = 0, *, timeout: float | None = None) -> None:
        """Send `data` to a member, which must `recv` it with the same tag, type and length.

        A large message waits for its `recv`, so two ranks that swap such must do so in opposite orders.
        """
        region, element = inspect(data, False)
        self._run(_SEND, timeout, element.code, 0, to, tag, region)

    def recv(self, data: Any, source: int, tag: int = 0, *, timeout: float | None = None) -> None:
        """Fill `data` with the next message that `source` sends with this tag."""
        region, element = inspect(data, True)
        self._run(_RECV, timeout, element.code, 0, source, tag, region)

    def broadcast_object(self, value: Any = None, root: int = 0, *, timeout: float | None = None) -> Any:
        """Return the `value` of `root`, which is pickled."""
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL) if self.rank == root else b""
        size = array.array("q", [len(data)])
        self.broadcast(size, root, timeout=timeout)
        buffer = data or bytearray(size[0])
        self.broadcast(buffer, root, timeout=timeout)
        return value if self.rank == root else pickle.loads(buffer)

    def gather_object(self, value: T, root: int = 0, *, timeout: float | None = None) -> list[T] | None:
        """Return every member's `value` to `root`, in rank order, and None to the others."""
        pickles = self._gather_bytes(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), root, timeout)
        return [pickle.loads(data) for data in pickles] if self.rank == root else None

    def all_gather_object(self, value: T, *, timeout: float | None = None) -> list[T]:
        """Return every member's `value`, in rank order."""
        pickles = self._gather_bytes(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), 0, timeout)
        return [pickle.loads(data) for data in self.broadcast_object(pickles, timeout=timeout)]

    def _gather_bytes(self, data: bytes, root: int, timeout: float | None) -> list[bytearray]:
        sizes = array.array("q", [0] * self.size)
        self.gather(sizes, array.array("q", [len(data)]), root, timeout=timeout)
        gathered = bytearray(sum(sizes))
        self.all_to_all(gathered, data, sizes, [len(data) * (to == root) for to in range(self.size)], timeout=timeout)
        return [gathered[end - size : end] for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]

    def subgroup(self, name: str, ranks: Iterable[int]) -> Group | None:
        """The group of these members, in this order, or None if this rank is not among them. It waits for nobody.

        A name means one group in a process: the same ranks again give the same group, and others an error.
        """
        groups = self._control("subgroup", Name=name, Ranks=[operator.index(rank) for rank in ranks])
        return groups[0] if groups else None

    def split(self, name: str, color: int, key: int = 0, *, timeout: float | None = None) -> Group | None:
        """A collective: the group of the members that give this color, ordered by key. A negative color gives None."""
        self._run(_SPLIT, timeout, 0, 0, 0, 0, array.array("q", [color, key]), name.encode())
        return self._control("lookup", Name=name)[0] if color >= 0 else None

    def mesh(self, /, **axes: int) -> dict[str, Group]:
        """Lay the members out on a grid, last axis fastest, and return this rank's group along each axis."""
        shape = [{"Name": name, "Size": operator.index(size)} for name, size in axes.items()]
        return {group.name: group for group in self._control("mesh", Axes=shape)}

    def close(self) -> None:
        """Free the group's name for other ranks. Its memory goes once nothing refers to it. A bridge ends."""
        self._control("forget")
        self._attachment.forget(self)

    def _control(self, do: str, **fields: object) -> list[Group]:
        return self._attachment.control(do, Group=self._handle, **fields)


class _Attachment:
    """The library's own connection to the job, and the groups made on it."""

    def __init__(self, library: Library, member: _job.Membership) -> None:
        self.library, self.member = library, member
        self._groups: dict[int, Group] = {}  # those that are open
        self._dropped: list[int] = []  # the handles of closed groups that have been collected
        env = {name: os.environ.get(name, "") for name in ("MUSTER_TRANSPORT", "MUSTER_ENCRYPT")}
        place = {"Socket": member.socket, "Role": member.role, "Rank": member.rank, "Attempt": member.attempt}
        [self.world] = self.control("attach", Env=env, Task=_job.task, **place)

    def control(self, do: str, **fields: object) -> list[Group]:
        with _lock:
            dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
            found = self.library.control(do, Dropped=dropped, **fields)
            return [self._groups.setdefault(each["Handle"], Group(self, each)) for each in found]

    def forget(self, group: Group) -> None:
        """A closed group still works, so the library keeps it until Python has collected it."""
        if group is not self.world and self._groups.pop(group._handle, None) is not None:
            weakref.finalize(group, self._dropped.append, group._handle)


_lock = threading.RLock()
_library: Library | None = None
_attachment: _Attachment | None = None


def world() -> Group:
    """The group of all ranks."""
    global _library, _attachment
    member = _job.membership()
    with _lock:
        if _library is None:
            _library = Library()
            _job.on_task.append(_library.announce)
            _job.on_task_failure.append(_fail_task)
            _job.on_release.append(detach)
            atexit.register(detach)  # gives what this rank has sent time to arrive
        if _attachment is None or _attachment.member is not member:
            _attachment = _Attachment(_library, member)
        return _attachment.world


def detach() -> None:
    global _attachment
    with _lock:
        leaving, _attachment = _attachment, None
        if leaving and not leaving.library.forked:
            leaving.library.control("close")


def _fail_task() -> None:
    if _attachment and not _attachment.library.forked:
        _attachment.world._control("fail")


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


def group(name: str) -> Group:
    """The group that any part of this process has made under this name."""
    if found := world()._control("lookup", Name=name):
        return found[0]
    raise Error(f"rank {_job.rank()} has no group named {name!r}: mesh, split, subgroup or bridge makes one")


def bridge(name: str, /, **members: Iterable[int] | None) -> Group | None:
    """A group across roles, as in `bridge("weights", trainer=[0], generator=None)`, where None is every rank.

    Its ranks are the members in that order, and any other rank gets None. It waits for nobody; the first call on it
    does. Once a member has died or its role has begun a new attempt, calls raise `RankDied`. After any failure,
    this gives a new group. Until then the same name gives the same one.
    """
    parts = [
        {"Role": role, "Ranks": None if ranks is None else [operator.index(rank) for rank in ranks]}
        for role, ranks in members.items()
    ]
    home = world()
    earlier, found = home._control("lookup", Name=name), home._control("bridge", Name=name, Parts=parts)
    if earlier and earlier != found:
        home._attachment.forget(earlier[0])
    return found[0] if found else None


def task_group() -> Group:
    """In a pool's task, the group of the ranks that run it."""
    turn = _turn()
    if not turn and not _job.task:
        raise Error("task_group() is for a pool's tasks; elsewhere, world() is the group of all ranks")
    ranks = turn.ranks if turn else _job.task_ranks
    if ranks is None:
        return world()
    ranks = ranks or [_job.rank()]
    found = world().subgroup("task on " + ",".join(map(str, ranks)), ranks)
    assert found
    return found


def mesh(**axes: int) -> dict[str, Group]:
    """Lay the world out on a grid, as in `mesh(pp=2, tp=2)`, and return this rank's group along each axis."""
    return world().mesh(**axes)
