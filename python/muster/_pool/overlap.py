"""A worker's event loop, on which `async def` tasks overlap. It runs whenever the worker waits for its next task."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import itertools
import queue
import signal
import threading
import time
import types
from collections.abc import AsyncIterable, Awaitable, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from muster import _job
from muster._errors import Error, from_reply
from muster._pool import payload
from muster._pool.failure import Interrupted, report
from muster._wire import Body, Connection, Frame, message

# A cancelled task that keeps the loop for this long is interrupted as a plain one is. No sooner, since it may be in
# the middle of work that others share.
_BLOCKING_SECONDS = 1.0


class _Task(_job.Turn):
    def __init__(self, number: int, driver: int) -> None:
        super().__init__(_job.task_ranks)
        self.number, self.driver = number, driver
        self.runner: asyncio.Task[None]
        self.why = ""  # it was cancelled


class Loop:
    """`answer` sends a task's result. `interrupt_signal` has the main thread call `raise_if_overdue`."""

    def __init__(self, tasks: Connection, answer: Callable[[int, bytes, Body], None], interrupt_signal: int) -> None:
        self._connection, self._answer, self._signal = tasks, answer, interrupt_signal
        self._items = _job.membership().connect()  # a plain stream would swallow their replies on the other
        self._numbers = itertools.count(1)
        self._acks: dict[int, asyncio.Future[Frame]] = {}
        self._tasks: dict[int, _Task] = {}
        self._driver = 0  # who gets what is printed
        self._stepping: _Task | None = None
        self._steps = 0
        self._overdue = -1  # the step that is to be interrupted
        self._cancelled: queue.SimpleQueue[_Task] = queue.SimpleQueue()
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(initializer=_bar_from_collectives))
        self._loop.add_reader(tasks, self._loop.stop)
        self._loop.add_reader(self._items, self._read_acks)
        threading.Thread(target=self._interrupt_blockers, name="muster-overlap", daemon=True).start()

    def __contains__(self, number: int) -> bool:
        return number in self._tasks

    def receive(self) -> Frame:
        """Run the loop until the worker's next frame has come."""
        if not self._connection.has_unread:
            self._run()
        while (frame := self._connection.receive_nowait()) is None:
            self._run()
        if frame.name == b"Task":
            fields = frame.fields()
            if fields.get("Beside"):
                self._print_at(fields["Driver"])
            self._driver = fields["Driver"]
        return frame

    def _run(self) -> None:
        # asyncio lets these out of a coroutine that a task has started, besides giving them to whoever awaits it.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            self._loop.run_forever()

    def start(self, frame: Frame, work: Any, streams: bool) -> None:
        """Take over a task whose function has returned a coroutine, or an asynchronous iterable to stream."""
        task = _Task(frame.call, frame.fields()["Driver"])
        self._driver = task.driver
        context = contextvars.copy_context()
        context.run(_job.turn.set, task)
        steps = self._step(task, self._stream(task, work) if streams else work)
        task.runner = context.run(self._loop.create_task, self._serve(task, steps))
        self._tasks[task.number] = task

    async def _serve(self, task: _Task, steps: Awaitable[Any]) -> None:
        try:
            header, body = b"Result", payload.pack(await steps)
        except BaseException as error:
            header, body = report(error, keep=not task.why)
        self._answer(task.number, header, body)
        del self._tasks[task.number]
        if not task.over:
            task.over = True
            _job.announce(0)

    @types.coroutine
    def _step(self, task: _Task, coroutine: Any) -> Generator[Any, None, Any]:
        """The same as `await coroutine`, but it knows when that runs, and when it first waits."""
        advance, argument = coroutine.send, None
        while True:
            try:
                self._print_at(task.driver)
                self._steps += 1
                self._stepping = task
                awaited = advance(argument)
            except StopIteration as returned:
                return returned.value
            finally:
                self._stepping, argument = None, None
            self._end_turn(task)
            try:
                yield awaited
                advance = coroutine.send
            except BaseException as error:
                advance, argument = coroutine.throw, error

    def _end_turn(self, task: _Task) -> None:
        if not task.over:
            task.over = True
            self._connection.send(b"Overlap", task.number)
            _job.announce(0)

    def _print_at(self, driver: int) -> None:
        if driver != self._driver:
            _job.flush_output()
            _job.membership().request(message("Redirect", Driver=driver))
            self._driver = driver

    async def _stream(self, task: _Task, items: AsyncIterable[object]) -> None:
        header = message("Item", Task=task.number)
        try:
            async for item in items:
                self._end_turn(task)
                number = next(self._numbers)
                self._items.send(header, number, payload.pack(item))
                ack = self._acks[number] = self._loop.create_future()
                if (reply := await ack).name == b"Error":
                    task.why = task.why or "its reader has gone"
                    raise from_reply(reply.fields())
        finally:
            if isinstance(items, types.AsyncGeneratorType):
                await items.aclose()

    def _read_acks(self) -> None:
        try:
            while reply := self._items.receive_nowait():
                ack = self._acks.pop(reply.call, None)
                if ack and not ack.done():
                    ack.set_result(reply)
        except Error:  # the job is ending
            self._loop.remove_reader(self._items)

    def cancel(self, number: int, why: str) -> None:
        """Any thread may call it."""
        task = self._tasks.get(number)
        if task and not task.why:
            task.why = why
            self._loop.call_soon_threadsafe(task.runner.cancel, why)
            self._cancelled.put(task)

    def _interrupt_blockers(self) -> None:
        """Watches the loop only while a task that was cancelled has yet to end."""
        while True:
            number = self._cancelled.get().number
            while number in self._tasks:
                step = self._steps
                time.sleep(_BLOCKING_SECONDS)
                task = self._stepping
                if task and task.why and step == self._steps:
                    self._overdue = step
                    signal.pthread_kill(threading.main_thread().ident or 0, self._signal)
                del task

    def raise_if_overdue(self) -> None:
        if self._stepping and self._overdue == self._steps:
            self._overdue = -1
            raise Interrupted(self._stepping.why)


def _bar_from_collectives() -> None:
    """A thread of `run_in_executor` does not get its caller's context."""
    turn = _job.Turn(None)
    turn.over = True
    _job.turn.set(turn)
