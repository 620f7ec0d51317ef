"""A driver's connection to a pool."""

from __future__ import annotations

import codecs
import contextlib
import contextvars
import itertools
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from muster._errors import Error, RankDied, from_reply
from muster._pool import payload
from muster._pool.calls import Call, Futures, Items, Request
from muster._pool.recycling import KEEP_SECONDS, Recycler
from muster._pool.terminal import Terminal
from muster._queues import next_from
from muster._wire import Body, Connection, Frame, encode, locked, message

# This many bytes of arguments may be in unfinished tasks. Each task counts for at least a share of that.
_QUEUE_BYTES = 1 << 30
_QUEUE_TASKS = 1024
# A stream with a full buffer fails the work behind it once it has not been read for this long.
_UNREAD_SECONDS = 1.0
_FLUSH = Call()  # abandoned like any plain request, it has the monitor send what is queued


class Driver:
    """Any thread may start calls. The driver has two threads of its own, which no signal handler interrupts.

    The receiver hands replies to their calls. The monitor cancels the calls that were abandoned, and keeps streams
    that are not being read from holding up other work. An event loop must never wait, so a third thread sends its
    tasks, and the monitor its acknowledgements.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._lock = threading.RLock()  # never held while waiting
        self._calls: dict[int, Call] = {}
        self._blocking: set[Items] = set()  # streams that work waits behind, until the monitor has dealt with them
        self._numbers = itertools.count(1)
        self._weight = 0
        self._refusal: Error | None = None
        self._waiters: set[queue.SimpleQueue[None]] = set()
        self._for_monitor: queue.SimpleQueue[Call | None] = queue.SimpleQueue()  # None only wakes it
        # Cancels a call that nobody waits for any longer. As one call into C, it is safe in a finalizer, and a second
        # interrupt cannot cut it short.
        self.abandon: Callable[[Call], None] = self._for_monitor.put
        self.last_failure = (0, -1)  # the latest call that raised, and its first rank to do so
        self.death = ""  # of a worker, as a call was last told, until the pool is opened again
        self._recycler = Recycler()
        self._sender = ThreadPoolExecutor(1, "muster-sender")  # whose thread starts with the first use
        self._context = contextvars.copy_context()
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2)]
        self._terminal = Terminal(connection)
        self._receiver = threading.Thread(target=self._receive, name="muster", daemon=True)
        self._monitor = threading.Thread(target=self._run_monitor, name="muster-monitor", daemon=True)
        self._monitor.start()
        self._receiver.start()
        self._own_threads = self._receiver.ident, self._monitor.ident

    @property
    def in_callback(self) -> bool:
        return threading.get_ident() in self._own_threads

    def summary(self) -> str:
        """What this driver knows without asking, since a `repr` must not wait."""
        if self._refusal:
            return str(self._refusal).partition("\n")[0]
        names = [call.name for call in self._calls.copy().values() if call.ranks]
        work = f"{len(names)} unfinished ({names[0]}{', ...' * (len(names) > 1)})" if names else "idle"
        return f"{work}, {self.death}" if self.death else work

    def check_may_wait(self) -> None:
        if self.in_callback:
            raise Error("a future's callback cannot wait for the pool, whose replies it holds up")

    def write(self, pickled: payload.Pickled) -> Body:
        if isinstance(pickled, bytes):
            return pickled
        try:
            return self._recycler.write(*pickled)
        finally:
            self._for_monitor.put(None)  # which lets go of the memory when no more calls come

    def submit(self, call: Call, header: bytes, bodies: Sequence[Body]) -> None:
        """Send a task, after waiting for room in the queue."""
        if not isinstance(call, Items):  # a stream may stay open for any time, so it must not keep others out
            call.weight = min(max(sum(map(len, bodies)), _QUEUE_BYTES // _QUEUE_TASKS), _QUEUE_BYTES)
        self._context = contextvars.copy_context()  # by which a notebook knows the cell that output belongs to
        self._send(call, header, bodies)

    def submit_nowait(self, call: Call, header: bytes, pickled: payload.Pickled) -> None:
        """Have a task written and sent, in the order of these calls. An error goes to the call."""
        if self.connection.ended:
            raise (self._refusal or self.connection.ended).with_traceback(None)
        try:
            self._sender.submit(contextvars.copy_context().run, self._write_and_submit, call, header, pickled)
        except RuntimeError as error:
            raise (self._refusal or Error(f"task {call.name} cannot be sent: {error}")).with_traceback(None) from None

    def _write_and_submit(self, call: Call, header: bytes, pickled: payload.Pickled) -> None:
        try:
            if not call.closed:
                self.submit(call, header, [self.write(pickled)])
        except Exception as error:
            call.fail(error if isinstance(error, Error) else Error(f"task {call.name} cannot be sent: {error!r}"))

    def request(self, header: bytes, call: Request | None = None) -> Request:
        call = call or Request()
        self.check_may_wait()
        self._send(call, header, [b""])
        return call

    def _send(self, call: Call, header: bytes, bodies: Sequence[Body]) -> None:
        if self.connection.ended:  # before the lock, which a forked child may find taken
            raise (self._refusal or self.connection.ended).with_traceback(None)
        try:
            if not locked(self._lock, self._enqueue, call, header, bodies):
                self._wait_until(lambda: locked(self._lock, self._enqueue, call, header, bodies))
            self.connection.flush()
        except BaseException:
            self.abandon(call)
            raise

    def _enqueue(self, call: Call, header: bytes, bodies: Sequence[Body]) -> bool:
        """Number a call and queue its frames, if there is room. The caller holds the lock."""
        if call.closed:
            return True
        if self._refusal and (call.ranks or self.connection.ended):
            raise self._refusal.with_traceback(None)
        if call.weight and self._weight + call.weight > _QUEUE_BYTES and not self.in_callback:
            return False
        number = call.number = next(self._numbers)
        self._calls[number] = call
        self._weight += call.weight
        if len(bodies) == 1:
            self.connection.enqueue(encode(header, number, bodies[0]))
        else:
            self.connection.enqueue(*[encode(b"Stage", number, body) for body in bodies], encode(header, number, b""))
        return True

    def _forget(self, call: Call) -> None:
        locked(self._lock, self._remove, call)
        if self._waiters:
            self._wake_waiters()

    def _remove(self, call: Call) -> None:
        if call.number in self._calls:
            del self._calls[call.number]
            self._weight -= call.weight

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        """threading.Condition would do, if an interrupt could not leave its lock in the wrong state."""
        changes: queue.SimpleQueue[None] = queue.SimpleQueue()
        try:
            self._waiters.add(changes)
            for _ in iter(condition, True):  # a `while` loop could skip the `finally`, in Python 3.13
                next_from(changes)
        finally:
            self._waiters.discard(changes)

    def _wake_waiters(self) -> None:
        for changes in self._waiters.copy():
            changes.put(None)

    def withdraw(self, task: Futures) -> None:
        """Take a task back and cancel its futures, unless a rank may have begun it."""
        with contextlib.suppress(Error):  # also in a callback, which cannot wait for the answer
            self.request(message("Withdraw", Task=task.number), _Withdrawal(task, self._forget)).wait()

    def acknowledge(self, stream: Items, item: int) -> None:
        """Let the rank that sent an item send its next, unless that has been done."""
        if stream.unacknowledged.pop(item, None) is not None:
            self.connection.send(b"OK", item)

    def acknowledge_nowait(self, stream: Items, item: int) -> None:
        if stream.unacknowledged.pop(item, None) is not None:
            self.connection.enqueue(encode(b"OK", item, b""))
            self._for_monitor.put(_FLUSH)

    def refuse(self, why: Error) -> None:
        """Take no more tasks."""
        locked(self._lock, setattr, self, "_refusal", self._refusal or why)
        self._wake_waiters()

    def cancel_all(self, why: Error) -> None:
        for call in self._calls.copy().values():
            self._cancel(call, why)

    def _cancel(self, call: Call, why: Error) -> None:
        if locked(self._lock, lambda: call.number in self._calls):  # locked, so that Cancel cannot overtake the call
            call.fail(why)  # first, or the leader's answer could give it another reason
            self.connection.send(b"Cancel", call.number)
            self._forget(call)

    def drain(self, why: Error) -> None:
        """Wait for the tasks under way. Streams are cancelled, as their reader may be gone."""
        for call in self._calls.copy().values():
            if isinstance(call, Items):
                self._cancel(call, why)
        self._wait_until(lambda: not self._weight)

    def close(self) -> None:
        self.connection.hang_up()
        if not self.in_callback:
            self._receiver.join()
            self._monitor.join()

    def _run_monitor(self) -> None:
        while not self.connection.ended:
            timeout = _UNREAD_SECONDS / 10 if self._blocking else KEEP_SECONDS / 2 if self._recycler else None
            with contextlib.suppress(queue.Empty):
                self._clean_up(self._for_monitor.get(timeout=timeout))
            self._recycler.expire()
            for stream in self._blocking.copy():
                self._blocking.remove(stream)
                self._unblock(stream)
        self._recycler.expire(at_once=True)

    def _clean_up(self, abandoned: Call | None) -> None:
        if abandoned and abandoned.ranks:
            self._cancel(abandoned, Error(f"task {abandoned.name} was interrupted"))
            self._wake_waiters()  # the sender may be waiting for room for it
        elif abandoned:  # a plain request runs its course
            self.connection.flush()

    def _unblock(self, stream: Items) -> None:
        """Buffer a stream's items, as work waits behind it, or have that work fail."""
        if stream.closed or stream.number not in self._calls:
            return
        if not stream.full:
            for item in stream.unacknowledged.copy():
                self.acknowledge(stream, item)
        elif time.monotonic() - stream.last_read >= _UNREAD_SECONDS:
            self.connection.send(message("BufferFull", Task=stream.number))
        else:
            self._blocking.add(stream)

    def _receive(self) -> None:
        try:
            while True:
                self._dispatch(self.connection.receive())
        except BaseException as error:
            why = error if isinstance(error, Error) else Error(f"the connection to the pool has failed: {error!r}")
            self.connection.ended = self.connection.ended or why
            self.connection.hang_up()
            self.refuse(why)
            self.cancel_all(self._refusal or why)
            self.connection.close()
            self._for_monitor.put(None)
            self._sender.shutdown(wait=False)

    def _dispatch(self, frame: Frame) -> None:
        if frame.name == b"Output":
            with contextlib.suppress(MemoryError, OSError):
                self._context.run(self._print, frame.fields()["Stderr"], bytes(payload.read(frame.body)))
            self.connection.send(b"OK", frame.call)
            return
        if frame.name in (b"Prompt", b"Resumed"):
            self._terminal.take(frame)
            return
        fields = frame.fields()
        call = self._calls.get(fields["Task"] if frame.name in (b"Item", b"Blocking") else frame.call)
        if call is None:
            return
        if frame.name == b"Error":
            error = from_reply(fields)
            if isinstance(error, RankDied):
                self.death = f"rank {error.rank} has died"
            call.fail(error)
            self._forget(call)
        elif frame.name == b"Blocking" and isinstance(call, Items):
            self._blocking.add(call)
            self._for_monitor.put(None)
        else:
            self._deliver(call, frame, fields)

    def _deliver(self, call: Call, frame: Frame, fields: dict[str, Any]) -> None:
        if "Error" in fields and call.number != self.last_failure[0]:
            self.last_failure = call.number, fields["Rank"]
        try:
            if call.take(frame, fields):
                self._forget(call)
        except (MemoryError, OSError) as error:
            self._cancel(call, Error(f"what task {call.name} gave cannot be received: {error!r}"))

    def _print(self, to_stderr: bool, text: bytes) -> None:
        stream = sys.stderr if to_stderr else sys.stdout
        decoded = self._decoders[to_stderr].decode(text)
        try:
            try:
                stream.write(decoded)
            except UnicodeEncodeError:
                stream.write(decoded.encode("ascii", "backslashreplace").decode())
            stream.flush()
        except (OSError, ValueError, AttributeError):  # closed or None, as the program's own prints will find
            pass


class _Withdrawal(Request):
    """Cancels the futures on the receiver's thread, so that this happens even if the caller is interrupted."""

    def __init__(self, task: Futures, forget: Callable[[Call], None]) -> None:
        super().__init__()
        self._task, self._forget = task, forget

    def take(self, frame: Frame, fields: dict[str, Any]) -> bool:
        self._task.mark_cancelled()
        self._forget(self._task)
        return super().take(frame, fields)
