"""The pool, as its user sees it."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, TypeVar

from muster._agent import nanoseconds
from muster._pool.calls import Call, Futures, Items, Request, value_of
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
    `env` has extra variables for new workers, and `start_timeout` is how many seconds a pool's own get to start.
    With `warm`, workers are forked from a parent that has imported the packages which this process has so far.

    A task is any callable that cloudpickle can send. Every rank runs its tasks in the same order, one at a time.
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
    ) -> None:
        if size is not None and operator.index(size) < 1:
            raise ValueError(f"a pool needs at least one worker, not {size}")
        self._session = session = Session(int(size or 0), job, env or {}, start_timeout, warm)
        self._pack = session.packer.pack
        self._ranks = list(range(session.size))
        self._timeout: float | None = None
        self._headers: dict[tuple[str, bool], bytes] = {}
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
        vars(view).setdefault("_whole", self)  # which would shut down if it were collected
        return view

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[Future[T]]:
        """Queue `function(*args, **kwargs)`, and return a future for each rank. Waits only if the queue is full."""
        call = Futures(_name(function), self._ranks, self._session.driver.withdraw)
        futures: list[Future[T]] = list(call.pending.values())
        self._start(call, [self._pack(function, args, kwargs)])
        return futures

    def submit_sync(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Run `function(*args, **kwargs)`, and return the results in rank order. The first error is raised at once."""
        return self._gather(_name(function), [self._pack(function, args, kwargs)])

    def scatter(
        self, function: Callable[Concatenate[Item, P], T], items: Iterable[Item], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        """Like `submit_sync`, but each rank gets its own one of `items` as the first argument."""
        items = list(items)
        if len(items) != len(self._ranks):
            raise ValueError(f"scatter needs one item for each of {len(self._ranks)} ranks, and got {len(items)}")
        name = _name(function)
        bodies = [self._pack(function, (item, *args), kwargs, share=i < _MAX_SHARED) for i, item in enumerate(items)]
        return self._gather(name, bodies)

    def stream(self, function: Callable[P, Iterable[T]], /, *args: P.args, **kwargs: P.kwargs) -> Stream[T]:
        """Run a generator, and give `(rank, item)` as they come.

        A rank waits while the reader is behind, unless other work waits for that rank. Its items are then buffered,
        up to a limit past which that work fails.
        """
        call = Items(_name(function), self._ranks)

        def submit() -> None:
            self._start(call, [self._pack(function, args, kwargs, streams=True)])

        return Stream(self._session.driver, call, submit, self)

    def repair(self) -> list[int]:
        """Replace the workers that are dead or stuck, and return their ranks. The others keep their state.

        If any is replaced, all get fresh groups, torch's too, and an empty store. It waits for the running tasks.
        """
        return self._session.open(repair=True)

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
        return f"<muster.Pool of {self._session.size} workers, job {self._session.job}>"

    def _gather(self, name: str, bodies: list[Body]) -> list[Any]:
        call, driver = Request(name, self._ranks), self._session.driver
        driver.check_may_wait()
        try:
            self._start(call, bodies, gather=True)
            bodies.clear()  # their shared memory need not outlive the workers' use of it
            replies = call.wait()
        except BaseException:  # Ctrl-C, most likely
            driver.abandon(call)
            raise
        if "Error" not in replies[-1][0]:
            replies.sort(key=lambda reply: reply[0]["Rank"])
        else:
            del replies[:-1]
        return [value_of(name, *reply) for reply in replies]

    def _start(self, call: Call, bodies: list[Body], gather: bool = False) -> None:
        name = call.name
        header = self._headers.get((name, gather))
        if header is None:
            timeout = 0 if self._timeout is None else nanoseconds(self._timeout)
            ranks = None if len(self._ranks) == self._session.size else self._ranks
            header = message("Submit", Name=name, Ranks=ranks, Timeout=timeout, Gather=gather)
            self._headers = {(name, gather): header}
        self._session.driver.submit(call, header, bodies)


def _name(function: object) -> str:
    if not callable(function):
        raise TypeError(f"a task must be callable, and {type(function).__name__} is not")
    return getattr(function, "__name__", type(function).__name__)
