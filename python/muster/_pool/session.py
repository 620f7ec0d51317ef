"""Opening a pool, and ending or leaving it."""

from __future__ import annotations

import atexit
import base64
import json
import os
import sys
import threading
import warnings
from collections.abc import Mapping

from muster._agent import Agent, nanoseconds
from muster._errors import Error
from muster._job import inside
from muster._pool import terminal
from muster._pool.driver import Driver
from muster._pool.task import Packer, runtime
from muster._wire import Connection, hello, message

_MAX_WORKERS = 4096
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; from muster.worker import main; main()"


class Session:
    """The life of a pool's connection, which may outlast the `Pool` while queued tasks finish."""

    def __init__(
        self, size: int, job: str | None, role: str | None, env: Mapping[str, str], start_timeout: float, warm: bool
    ) -> None:
        self.size = size
        self.packer = Packer()
        self._env = [_variable(key, value) for key, value in env.items()]
        if warm or os.environ.get("MUSTER_WARM") == "1":
            modules = ["muster.worker", *(name for name in list(sys.modules) if name.partition(".")[0] != "muster")]
            self._env.append(
                "MUSTER_WARM_IMPORTS=" + json.dumps({"Path": list(map(str, sys.path)), "Modules": modules})
            )
        self._pid = os.getpid()
        self._agent: Agent | None = None
        self._owned = False
        if job is not None:
            self._agent = Agent("attach", "--", job)
        elif role is not None and not inside():
            raise Error(f"Pool(role={role!r}) attaches only within a job; elsewhere give job= too")
        elif role is None and (not inside() or "MUSTER_RANK" in os.environ):
            if not size:
                raise Error("Pool() attaches only in the driver of `muster drive`; elsewhere give a size, or job=")
            if size > _MAX_WORKERS:
                raise ValueError(f"a pool on one machine has at most {_MAX_WORKERS} workers, not {size}")
            self._agent, self._owned = Agent(Ranks=size, StartTimeout=nanoseconds(start_timeout)), True
        connection = self._agent.connection if self._agent else Connection.to(os.environ["MUSTER_SOCKET"])
        self.driver = Driver(connection)
        _sessions.add(self)
        try:
            self.job = self.driver.request(hello(role=role)).wait()[0][0]["Job"]
            if terminal.present():
                connection.send(message("Debug", Tasks=True))
            self.open()
        except BaseException:
            self.abort()
            raise

    def open(self, restart: bool = False, repair: bool = False) -> list[int]:
        """Returns the ranks that a repair has replaced."""
        args = [sys.executable, "-c", _BOOTSTRAP, *map(str, sys.path)]
        worker = {"args": _encode(args), "env": _encode(self._env)}
        header = message("Open", Worker=worker, Runtime=runtime(), Size=self.size, Restart=restart, Repair=repair)
        [(pool, _)] = self.driver.request(header).wait()
        self.size, self.driver.death = pool["Size"], ""
        if pool["EnvIgnored"] and not repair:
            warnings.warn("the pool's workers were warm already, so they get env= only on restart()", stacklevel=4)
        return list(pool.get("Replaced") or ())

    def shutdown(self, wait: bool) -> None:
        if self._pid != os.getpid() or self not in _sessions:
            return
        self.driver.refuse(_SHUT_DOWN)
        if not wait or self.driver.in_callback:
            threading.Thread(target=self.shutdown, args=(True,), name="muster-shutdown", daemon=True).start()
            return
        try:
            self.driver.drain(_SHUT_DOWN)
            self._leave(b"Stop")
        except BaseException:
            self.abort()
            raise

    def abort(self) -> None:
        if self._pid == os.getpid():
            aborted = Error("the pool was aborted")
            self.driver.refuse(aborted)
            self.driver.cancel_all(aborted)
            self._leave(message("Stop", Now=True))

    def _leave(self, stop: bytes) -> None:
        if self._agent and self._owned:
            self.driver.connection.send(stop)
            self._agent.wait()
        self.driver.close()
        if self._agent:
            self._agent.wait()
        _sessions.discard(self)


_SHUT_DOWN = Error("the pool has been shut down")
_sessions: set[Session] = set()


@atexit.register
def _shut_down_all() -> None:
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for session in list(_sessions):
        if interrupted:
            session.abort()
        else:
            session.shutdown(wait=True)


def _variable(key: str, value: str) -> str:
    if not isinstance(key, str) or not isinstance(value, str):
        raise TypeError(f"env={{{key!r}: {value!r}}}: names and values must be strings")
    if not key or "=" in key or "\0" in key + value:
        raise ValueError(f"env={{{key!r}: {value!r}}} is not a valid variable")
    return f"{key}={value}"


def _encode(words: list[str]) -> list[str]:
    return [base64.b64encode(os.fsencode(word)).decode() for word in words]
