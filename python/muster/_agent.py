"""Starting the muster binary for this process alone: as the agent of its pool or rank, or to run a sidecar."""

import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig

from muster._errors import Error
from muster._limits import check_agent
from muster._wire import Connection


def binary() -> str:
    """The muster that was installed with this package, unless MUSTER_BIN names another."""
    if named := os.environ.get("MUSTER_BIN"):
        return named
    package = os.path.dirname(os.path.abspath(__file__))
    for folder in (
        os.path.join(package, "../../../../bin"),  # from lib/pythonX.Y/site-packages/muster
        os.path.join(package, "../bin"),  # after `pip install --target`
        os.path.dirname(sys.executable),
    ):
        if found := shutil.which("muster", path=os.path.normpath(folder)):
            return found
    if found := shutil.which("muster", path=sysconfig.get_path("scripts")) or shutil.which("muster"):
        return found
    raise Error("the muster binary is not installed with this package nor on PATH; MUSTER_BIN may name it")


def _launcher_socket() -> list[int]:
    """The PMI socket of MPICH's mpiexec, which is an agent's only way to ask that launcher for its rank."""
    fd = os.environ.get("PMI_FD", "")
    return [int(fd)] if fd.isdigit() and os.path.exists(f"/proc/self/fd/{fd}") else []


class Agent:
    """A child that ends when `connection` does, or this process."""

    def __init__(self, *args: str, **order: object) -> None:
        argv = ["muster", *args] if args else ["muster-agent", json.dumps(order)]
        passed = _launcher_socket() if order.get("Size") == 0 else []
        check_agent(binary())
        ours, theirs = socket.socketpair()
        with theirs:
            stdin = theirs.fileno()
            self.connection = Connection(ours)
            try:
                # In a session of its own, since Ctrl-C is for the driver.
                self._process = subprocess.Popen(
                    argv, executable=binary(), stdin=stdin, pass_fds=passed, start_new_session=True
                )
            except OSError as error:
                raise Error(f"cannot start {binary()}: {error.strerror}") from None

    def wait(self) -> None:
        self._process.wait()

    def stop(self) -> None:
        """End an agent that may still be looking for its leader, and so not reading its connection."""
        self.connection.close()
        self._process.terminate()
        self.wait()


def nanoseconds(seconds: float) -> int:
    """A timeout as the protocol has it."""
    if not seconds > 0:
        raise ValueError(f"a timeout must be a positive number of seconds, not {seconds!r}")
    return max(1, int(min(seconds, 1e9) * 1e9))
