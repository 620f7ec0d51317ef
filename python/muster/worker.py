"""A pool's worker: `python -m muster.worker`. It runs tasks one at a time, on the main thread."""

from __future__ import annotations

import _thread
import faulthandler
import os
import signal
import sys

from muster import _job
from muster._errors import Error
from muster._pool import payload
from muster._pool.task import Unpacker, runtime
from muster._wire import Body, Connection, Shared, message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

__all__: list[str] = []  # it is a program

# Signals that no program is likely to want.
_INTERRUPT = signal.SIGRTMAX - 2
_DUMP_STACKS = signal.SIGRTMAX - 3
_MOST_TRACEBACK = 64 << 10


class _Interrupted(KeyboardInterrupt):
    """Raised in a task that its driver has given up. `except Exception` does not swallow it."""


class _Worker:
    def __init__(self) -> None:
        member = _job.membership()
        self._tasks = member.connect()
        self._control = member.connect()
        self._pid = os.getpid()
        self._main = _thread.get_ident()
        self._unpacker = Unpacker()
        self._running = 0  # the task, while it may be interrupted
        self._interrupted: dict[int, str] = {}

    def serve(self) -> None:
        signal.signal(_INTERRUPT, lambda *_: self._check())
        for notice in signal.SIGUSR1, signal.SIGUSR2:  # muster passes these on, and by default they would kill
            signal.signal(notice, lambda *_: None)
        self._control.request(b"Watch")
        _thread.start_new_thread(self._watch, (self._control,))
        # faulthandler needs no GIL, so it shows the stacks even of a worker that is stuck in native code.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        faulthandler.register(_DUMP_STACKS, writer)
        self._tasks.send(message("Enlist", Runtime=runtime(), StackSignal=_DUMP_STACKS), 0, Shared(reader, 0))
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        try:
            task = self._tasks.receive()
        except Error:
            return False
        _announce(task.call)
        try:
            header, body = b"Result", self._run(task.call, task.body)
        except BaseException as error:
            header, body = _failure(error)
        if os.getpid() != self._pid:  # the task forked, and the child returned
            os._exit(header != b"Result")
        _announce(0)
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except Exception:  # the task has closed or replaced it
                pass
        self._tasks.send(header, task.call, body)
        if self._interrupted:
            for number in [number for number in list(self._interrupted) if number <= task.call]:
                del self._interrupted[number]
        return True

    def _run(self, number: int, body: Body) -> Body:
        try:
            self._allow_interrupt(number)
            function, args, kwargs, streams = self._unpacker.unpack(body)
            value = function(*args, **kwargs)
            if streams:
                self._stream(number, value)
                value = None
        finally:
            self._running = 0
        return payload.pack(value)

    def _stream(self, number: int, items: Iterable[object]) -> None:
        header = message("Item", Task=number)
        for item in items:
            self._running = 0  # an interrupt must not tear a frame; the leader ends this wait itself
            self._tasks.request(header, payload.pack(item))
            self._allow_interrupt(number)

    def _allow_interrupt(self, number: int) -> None:
        self._running = number
        self._check()

    def _check(self) -> None:
        if why := self._interrupted.get(self._running):
            self._running = 0
            raise _Interrupted(why)

    def _watch(self, control: Connection) -> None:
        try:
            while True:
                frame = control.receive()
                if frame.name == b"TaskOver" and (over := frame.fields())["Interrupt"]:
                    self._interrupted[over["Task"]] = over["Why"]
                    if self._running == over["Task"]:
                        signal.pthread_kill(self._main, _INTERRUPT)
        except Error:
            pass


def _announce(task: int) -> None:
    _job.task = task
    for callback in _job.on_task:
        callback(task)


def _failure(error: BaseException) -> tuple[bytes, Body]:
    import traceback

    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    if len(text) > _MOST_TRACEBACK:
        text = f"{text[: _MOST_TRACEBACK // 2]}\n...\n{text[-_MOST_TRACEBACK // 2 :]}"
    try:
        body = payload.pack(error)
    except Exception:  # the text will have to do
        body = b""
    return message("Result", Error=text), body


def main() -> None:
    if not os.environ.pop("MUSTER_WORKER", None):
        sys.exit("muster.worker is for a pool to start, as in: muster serve -n 4 python -m muster.worker")
    _Worker().serve()


if __name__ == "__main__":
    main()
