"""A driver's connection to a pool."""

from __future__ import annotations

import codecs
import contextvars
import sys
import threading
from collections.abc import Sequence

from muster._errors import Error, from_reply
from muster._pool import payload
from muster._pool.calls import Call, Request, Stream
from muster._wire import Body, Connection, Frame, message

# This many bytes of arguments may be in unfinished tasks. Each task counts for at least a share of that.
_QUEUE_BYTES = 1 << 30
_QUEUE_TASKS = 1024


class Driver:
    """Any thread may start calls. One of the driver's own receives the replies."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._calls: dict[int, Call] = {}
        self._last_call = 0
        self._weight = 0
        self._refusal: Error | None = None
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._context = contextvars.copy_context()
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2)]
        self._receiver = threading.Thread(target=self._receive, name="muster", daemon=True)
        self._receiver.start()

    @property
    def in_callback(self) -> bool:
        return threading.get_ident() == self._receiver.ident

    def submit(self, call: Call, header: bytes, bodies: Sequence[Body]) -> None:
        """Send a task, after waiting for room in the queue."""
        if self.connection.ended:  # before the lock, which a forked child may find taken
            raise self._refusal or self.connection.ended
        call.weight = min(max(sum(map(len, bodies)), _QUEUE_BYTES // _QUEUE_TASKS), _QUEUE_BYTES)
        self._context = contextvars.copy_context()  # by which a notebook knows the cell that output belongs to
        with self._lock:
            while self._weight + call.weight > _QUEUE_BYTES and not self._refusal and not self.in_callback:
                self._changed.wait()
            if self._refusal:
                raise self._refusal.with_traceback(None)
            self._send(call, header, bodies)

    def _send(self, call: Call, header: bytes, bodies: Sequence[Body] = (b"",)) -> None:
        call.number = self._last_call = self._last_call + 1
        try:
            self._calls[call.number] = call
            self._weight += call.weight
            if len(bodies) > 1:
                for body in bodies:
                    self.connection.send(b"Stage", call.number, body)
            self.connection.send(header, call.number, bodies[0] if len(bodies) == 1 else b"")
        except BaseException:
            self.abandon(call)
            raise

    def request(self, header: bytes) -> Request:
        call = Request()
        self.check_may_wait()
        with self._lock:
            if self.connection.ended:
                raise self._refusal or self.connection.ended
            self._send(call, header)
        return call

    def check_may_wait(self) -> None:
        if self.in_callback:
            raise Error("a future's callback cannot wait for the pool, whose replies it holds up")

    def withdraw(self, call: Call) -> bool:
        try:
            self.request(message("Withdraw", Task=call.number)).wait()
        except Error:
            return False
        return self._forget(call)

    def abandon(self, call: Call) -> bool:
        """Interrupt a call that nobody waits for any longer, and say whether it was still under way."""
        under_way = self._forget(call)
        if under_way:
            self.connection.send(b"Cancel", call.number)
        return under_way

    def _forget(self, call: Call) -> bool:
        with self._lock:
            if self._calls.pop(call.number, None) is None:
                return False
            self._weight -= call.weight
            self._changed.notify_all()
            return True

    def refuse(self, why: Error) -> None:
        """Take no more tasks."""
        with self._lock:
            self._refusal = self._refusal or why
            self._changed.notify_all()

    def cancel(self, why: Error, kind: type[Call] = Call) -> None:
        for call in list(self._calls.values()):
            if isinstance(call, kind) and self.abandon(call):
                call.fail(why)

    def drain(self, why: Error) -> None:
        """Wait for the calls under way. Streams are cancelled, as their reader may be gone."""
        self.cancel(why, Stream)
        with self._lock:
            self._changed.wait_for(lambda: not self._calls)

    def close(self) -> None:
        self.connection.hang_up()
        if not self.in_callback:
            self._receiver.join()

    def _receive(self) -> None:
        try:
            while True:
                self._dispatch(self.connection.receive())
        except BaseException as error:
            why = error if isinstance(error, Error) else Error(f"the connection to the pool has failed: {error!r}")
            self.connection.ended = self.connection.ended or why
            self.refuse(why)
            self.cancel(self._refusal or why)
            self.connection.close()

    def _dispatch(self, frame: Frame) -> None:
        if frame.name == b"Output":
            self._context.run(self._print, frame.fields()["Stderr"], payload.read(frame.body))
            self.connection.send(b"OK", frame.call)
        elif call := self._calls.get(frame.fields()["Task"] if frame.name == b"Item" else frame.call):
            if frame.name != b"Error":
                if call.take(frame):
                    self._forget(call)
            elif self._forget(call):
                call.fail(from_reply(frame.fields()))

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
