"""A pool's worker: `python -m muster.worker`. It begins tasks one at a time, on the main thread."""

from __future__ import annotations

import _thread
import faulthandler
import os
import signal
import sys
import time
from types import CoroutineType, GeneratorType

from muster import _job
from muster._errors import Error
from muster._pool import failure, modules, payload
from muster._pool.task import Unpacker, runtime
from muster._wire import Body, Connection, Frame, Shared, message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from muster._pool.overlap import Loop

__all__: list[str] = []  # it is a program

# Signals that no program is likely to want.
_INTERRUPT = signal.SIGRTMAX - 2
_DUMP_STACKS = signal.SIGRTMAX - 3
_MAX_RECOVERIES = 100  # in a row


class _Worker:
    def __init__(self) -> None:
        member = _job.membership()
        self._tasks = member.connect()
        self._control = member.connect()
        self._pid = os.getpid()
        self._main = _thread.get_ident()
        self._unpacker = Unpacker()
        self._loop: Loop | None = None  # from the first `async def` task on
        self._task = 0  # the latest
        self._running = 0  # the task, while it may be interrupted
        self._interrupted: dict[int, str] = {}
        self._waking = _thread.allocate_lock()  # keeps a late wake-up from the groups that follow a repair

    def serve(self) -> None:
        signal.signal(_INTERRUPT, self._on_interrupt)
        for notice in signal.SIGUSR1, signal.SIGUSR2:  # muster passes these on, and by default they would kill
            signal.signal(notice, lambda *_: None)
        self._control.request(b"Watch")
        _thread.start_new_thread(self._watch, (self._control,))
        # faulthandler needs no GIL, so it shows the stacks even of a worker that is stuck in native code.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        faulthandler.register(_DUMP_STACKS, writer)
        self._tasks.send(message("Enlist", Runtime=runtime(), StackSignal=_DUMP_STACKS), 0, Shared(reader))
        stray: Exception | None = None  # from a signal handler that a task has left behind
        failures = 0
        while True:
            try:
                if stray:
                    self._recover(stray)
                    stray, failures = None, 0
                return self._serve_tasks()
            except Exception as error:
                stray, failures = error, failures + 1
                if failures > _MAX_RECOVERIES:
                    raise

    def _recover(self, error: Exception) -> None:
        """Go on after an exception outside a task's code. It fails the task at hand, if that has no result yet."""
        name, number = self._tasks.last_received
        if name == b"Task":
            self._task = number
        header, number = self._tasks.last_sent
        answered = header.startswith(b"Result") and number == self._task
        if self._task and not answered and not (self._loop and self._task in self._loop):
            self._finish(*failure.report(error))
        else:
            self._tasks.flush()
            _job.announce(0)
            print(f"muster: ignored between tasks: {error!r}", file=sys.stderr)

    def _serve_tasks(self) -> None:
        while True:
            try:
                frame = (self._loop or self._tasks).receive()
            except Error:
                return
            if frame.name == b"Task":  # other frames may answer an item whose wait was interrupted
                self._serve_task(frame)
            elif frame.name == b"Reset":
                self._reset(frame.fields()["Attempt"])
            del frame  # frees the task's shared memory

    def _reset(self, attempt: int) -> None:
        from muster._recovery import groups

        with self._waking:
            try:
                groups.drop()
            except Exception:  # the repair must not wait for a worker that will never enlist
                import traceback

                traceback.print_exc()
                os._exit(1)
        groups.begin_attempt(attempt)
        self._tasks.send(message("Enlist", Runtime=runtime(), StackSignal=_DUMP_STACKS))

    def _serve_task(self, task: Frame) -> None:
        self._task = task.call
        _job.announce(task.call)
        try:
            header, body = b"Result", self._run(task)
        except BaseException as error:
            header, body = failure.report(error)
        if body is not None:
            self._finish(header, body)

    def _finish(self, header: bytes, body: Body) -> None:
        self._answer(self._task, header, body)
        _job.announce(0)  # after the result, so that this rank's error comes before those that it causes

    def _answer(self, task: int, header: bytes, body: Body) -> None:
        if os.getpid() != self._pid:  # the task forked, and the child returned
            os._exit(header != b"Result")
        _job.flush_output()
        modules.note_imports()
        self._tasks.send(header, task, body)
        if self._interrupted:
            for number in [number for number in list(self._interrupted) if number <= self._task]:
                del self._interrupted[number]

    def _run(self, task: Frame) -> Body | None:
        """Returns the result, or None if the event loop has taken the task over."""
        prefix, pickled, *buffers = payload.split(payload.read(task.body))
        self._unpacker.enter(prefix)
        try:
            self._allow_interrupt(task.call)
            function, args, kwargs, _job.task_ranks, streams = self._unpacker.load(pickled, buffers)
            if failure.kept and not failure.is_debugger(function):
                failure.kept.clear()
            value = function(*args, **kwargs)
            overlaps = _is_async_iterable(value) if streams else type(value) is CoroutineType
            if streams and not overlaps:
                self._stream(task.call, value)
                value = None
        finally:
            self._running = 0
        if not overlaps:
            return payload.pack(value)
        self._overlap(task, value, streams)
        return None

    def _overlap(self, task: Frame, work: object, streams: bool) -> None:
        if not self._loop:
            from muster._pool.overlap import Loop  # asyncio takes longer to import than a worker to start

            self._loop = Loop(self._tasks, self._answer, _INTERRUPT)
        self._loop.start(task, work, streams)
        if why := self._interrupted.get(task.call):
            self._loop.cancel(task.call, why)

    def _stream(self, number: int, items: Iterable[object]) -> None:
        header = message("Item", Task=number)
        try:
            for item in items:
                self._running = 0  # the leader ends this wait itself, and the generator may then clean up undisturbed
                self._tasks.request(header, payload.pack(item))
                self._allow_interrupt(number)
        finally:
            if isinstance(items, GeneratorType):  # its clean-up belongs to this task, whoever else refers to it
                items.close()

    def _allow_interrupt(self, number: int) -> None:
        self._running = number
        self._raise_if_interrupted()

    def _on_interrupt(self, *_: object) -> None:
        self._raise_if_interrupted()
        if self._loop:
            self._loop.raise_if_overdue()

    def _raise_if_interrupted(self) -> None:
        if why := self._interrupted.get(self._running):
            self._running = 0
            raise failure.Interrupted(why)

    def _watch(self, control: Connection) -> None:
        try:
            while True:
                frame = control.receive()
                over = frame.fields() if frame.name == b"TaskOver" else {}
                if over.get("Died") and "torch" in sys.modules:
                    _thread.start_new_thread(self._wake, (over["Task"],))
                if over.get("Interrupt"):
                    self._interrupted[over["Task"]] = over["Why"]
                    if self._running == over["Task"]:
                        signal.pthread_kill(self._main, _INTERRUPT)
                    if self._loop:
                        self._loop.cancel(over["Task"], over["Why"])
        except Error:
            pass

    def _wake(self, task: int) -> None:
        """Free a task that has lost a rank from torch's groups. Those of a task that ends by itself are spared."""
        from muster._recovery import groups

        while self._task < task or _job.task == task:
            time.sleep(groups.WAKE_SECONDS)
            with self._waking:
                if _job.task == task:
                    groups.wake()


def _is_async_iterable(value: object) -> bool:
    return hasattr(value, "__aiter__") and not hasattr(value, "__iter__")


def main() -> None:
    if not os.environ.pop("MUSTER_WORKER", None):
        sys.exit("muster.worker is for a pool to start, as in: muster serve -n 4 python -m muster.worker")
    _Worker().serve()


if __name__ == "__main__":
    from muster import worker  # the names in __main__ are the driver's to define

    worker.main()
