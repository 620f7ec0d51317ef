"""The pool, as its user sees it."""

from __future__ import annotations

import inspect
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, TypeVar

from muster._agent import nanoseconds
from muster._errors import Error
from muster._pool import batches, modules, payload
from muster._pool.calls import Call, Futures, Items, Reply, Request, until_ready, value_of
from muster._pool.mapping import Mapper
from muster._pool.session import Session
from muster._pool.stream import Stream
from muster._wire import Body, message

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")

_MAX_SHARED = 64  # of one call's bodies, as each in shared memory holds a descriptor until it is sent


class Pool:
    """A gang of warm workers that keep their state between tasks.

    `Pool(4)` starts four on this machine, which end with it or with this process. In the driver of `muster drive`
    it attaches to the job's pool instead, as `Pool()` does; `Pool(job=…)` attaches to a served pool by name or id.
    `role` chooses among a job's pools, from its driver or from a rank of another role.
    `env` has extra variables for new workers, and `start_timeout` is how many seconds a pool's own get to start.
    With `warm`, workers are forked from a parent that has imported the packages which this process has so far.

    A task is any callable that cloudpickle can send. Every rank begins its tasks in the same order. A plain one has
    the worker to itself; an `async def` one overlaps with later tasks from when it first waits.
    When a worker dies, the calls that need it raise `RankDied` until `repair` or `restart`.
    """

    __module__ = "muster"

    def __init__(
        self,
        size: int | None = None,
        *,
        job: str | None = None,
        env: Mapping[str, str] | None = None,
        start_timeout: float = 60,
        warm: bool = False,
        role: str | None = None,
    ) -> None:
        if size is not None and operator.index(size) < 1:
            raise ValueError(f"a pool needs at least one worker, not {size}")
        self._session = session = Session(int(size or 0), job, role, env or {}, start_timeout, warm)
        self._dump, self._write = session.packer.dump, session.driver.write
        self._ranks = list(range(session.size))
        self._subset: list[int] | None = None  # those ranks, unless they are all
        self._timeout: float | None = None
        self._headers: dict[tuple[str, str], bytes] = {}
        weakref.finalize(self, session.shutdown, False).atexit = False

    @property
    def size(self) -> int:
        """The number of ranks that tasks run on."""
        return len(self._ranks)

    def options(self, *, ranks: Iterable[int] | None = None, timeout: float | None = None) -> Pool:
        """A view whose tasks run on `ranks` only, and are interrupted `timeout` seconds after they were submitted.

        `repair`, `restart`, `shutdown` and `abort` on a view act on the whole pool.
        """
        chosen = self._ranks if ranks is None else sorted(set(map(operator.index, ranks)))
        if not chosen or chosen[0] < 0 or chosen[-1] >= self._session.size:
            raise ValueError(f"ranks={chosen}: choose some from 0 to {self._session.size - 1}")
        if timeout is not None:
            nanoseconds(timeout)
        view = object.__new__(type(self))
        vars(view).update(vars(self), _ranks=chosen, _timeout=timeout or self._timeout, _headers={})
        view._subset = chosen if len(chosen) < self._session.size else None
        vars(view).setdefault("_whole", self)  # which would shut down if it were collected
        return view

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[Future[T]]:
        """Queue `function(*args, **kwargs)`, and return a future for each rank. Waits only if the queue is full."""
        call = Futures(_name(function), self._ranks, self._session.driver.withdraw)
        futures: list[Future[T]] = list(call.pending.values())
        self._start(call, [self._write(self._dump(function, args, kwargs, self._subset))])
        return futures

    def submit_sync(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Run `function(*args, **kwargs)`, and return the results in rank order. The first error is raised at once."""
        return self._gather(_name(function), [self._write(self._dump(function, args, kwargs, self._subset))])

    async def submit_async(self, function: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> list[Any]:
        """`submit_sync` for asyncio. Cancelling it cancels the task.

        Large arrays among the arguments are copied on another thread, so leave them unchanged until it returns.
        """
        call, driver = Request(_name(function), self._ranks), self._session.driver
        try:
            header = self._header(call.name, "Gather")
            driver.submit_nowait(call, header, self._dump(function, args, kwargs, self._subset))
            await until_ready(call)
        except BaseException:
            call.closed = True
            driver.abandon(call)
            raise
        return _values(call.name, call.wait())

    def map(self, function: Callable[[Item], T], items: Iterable[Item], /) -> Iterator[T]:
        """`function(item)` for each item, on whichever rank is free, in the items' order.

        Items are read as results are asked for. The first error is raised in its item's place, and ends the map.
        """
        name, driver = _name(function), self._session.driver
        run = batches.run_async if inspect.iscoroutinefunction(function) else batches.run

        def submit(call: Call, batch: list[Any]) -> int:
            body = self._write(self._dump(run, (function, batch), {}, []))
            self._start(call, [body], "Any")
            return len(body)

        return Mapper(driver, name, self.size, submit).results(iter(items))

    def scatter(
        self, function: Callable[Concatenate[Item, P], T], items: Iterable[Item], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        """Like `submit_sync`, but each rank gets its own one of `items` as the first argument."""
        items = list(items)
        if len(items) != len(self._ranks):
            raise ValueError(f"scatter needs one item for each of {len(self._ranks)} ranks, and got {len(items)}")
        name = _name(function)
        pickles = (self._dump(function, (item, *args), kwargs, self._subset) for item in items)
        return self._gather(name, [payload.write(each, share=i < _MAX_SHARED) for i, each in enumerate(pickles)])

    def stream(self, function: Callable[P, Iterable[T]], /, *args: P.args, **kwargs: P.kwargs) -> Stream[T]:
        """Run a generator, plain or `async def`, and give `(rank, item)` as they come.

        A rank waits while the reader is behind, unless other work waits for that rank. Its items are then buffered,
        up to a limit past which that work fails.
        """
        call = Items(_name(function), self._ranks)

        def submit(may_wait: bool) -> None:
            pickled = self._dump(function, args, kwargs, self._subset, streams=True)
            if may_wait:
                self._start(call, [self._write(pickled)])
            else:
                self._session.driver.submit_nowait(call, self._header(call.name), pickled)

        return Stream(self._session.driver, call, submit, self)

    def repair(self) -> list[int]:
        """Replace the workers that are dead or stuck, and return their ranks. The others keep their state.

        If any is replaced, all get fresh groups, torch's too, and an empty store. It waits for the running tasks.
        """
        return self._session.open(repair=True)

    def reload(self) -> list[str]:
        """Have the workers import the user's changed modules again, and return their names. `muster.state` stays."""
        return sorted(set().union(*self.submit_sync(modules.reload)))

    def debug(self) -> None:
        """Open pdb in the frames of the last task that raised. A rank keeps those until its next task begins."""
        from muster._pool import postmortem

        _, rank = self._session.driver.last_failure
        if rank < 0:
            raise Error("no task has raised, so there is nothing to debug")
        view = self.options(ranks=[rank])
        view._timeout = None

        def ask(line: str | None) -> tuple[str, bool]:
            [answer] = view.submit_sync(postmortem.command, line)
            if answer is None:
                raise Error(f"rank {rank} has begun another task, and let go of the frames of the one that raised")
            return answer

        postmortem.converse(rank, ask)

    def restart(self) -> None:
        """Replace the workers with fresh ones, however stuck they are. Unfinished tasks fail, and all state is lost."""
        self._session.open(restart=True)

    def shutdown(self, wait: bool = True) -> None:
        """Take no more tasks, and let the queued ones finish. Then end the pool's own workers, or only detach."""
        self._session.shutdown(wait)

    def abort(self) -> None:
        """Shut down now: the pool's own workers are killed, and on an attached pool this driver's tasks interrupted."""
        self._session.abort()

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self.abort()
        else:
            self.shutdown()

    def __reduce__(self) -> str:
        raise TypeError("a pool cannot be sent to a task")

    def __repr__(self) -> str:
        session = self._session
        facts = [f"{session.size} workers", session.driver.summary()]
        facts += [f"ranks={self._subset}"] if self._subset else []
        facts += [f"timeout={self._timeout}"] if self._timeout else []
        return f"<muster.Pool of {', '.join(facts)}, job {session.job}>"

    def _gather(self, name: str, bodies: list[Body]) -> list[Any]:
        call, driver = Request(name, self._ranks), self._session.driver
        driver.check_may_wait()
        try:
            self._start(call, bodies, "Gather")
            bodies.clear()  # their shared memory need not outlive the workers' use of it
            replies = call.wait()
        except BaseException:  # Ctrl-C, most likely
            driver.abandon(call)
            raise
        return _values(name, replies)

    def _start(self, call: Call, bodies: list[Body], option: str = "") -> None:
        self._session.driver.submit(call, self._header(call.name, option), bodies)

    def _header(self, name: str, option: str = "") -> bytes:
        """`option` names a field of the Submit message that is to be true."""
        header = self._headers.get((name, option))
        if header is None:
            fields: dict[str, object] = {"Name": name, option: True} if option else {"Name": name}
            if self._subset:
                fields["Ranks"] = self._subset
            if self._timeout is not None:
                fields["Timeout"] = nanoseconds(self._timeout)
            header = message("Submit", **fields)
            self._headers = {(name, option): header}
        return header


def _values(name: str, replies: list[Reply]) -> list[Any]:
    """The results in rank order. If the last reply tells of an error, it raises that."""
    if "Error" not in replies[-1][0]:
        replies.sort(key=lambda reply: reply[0]["Rank"])
    else:
        del replies[:-1]
    return [value_of(name, *reply) for reply in replies]


def _name(function: object) -> str:
    if not callable(function):
        raise TypeError(f"a task must be callable, and {type(function).__name__} is not")
    return getattr(function, "__name__", type(function).__name__)
