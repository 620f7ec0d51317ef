"""MindSpore's scheduler as a child of rank 0, where no launcher has started one."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from concurrent.futures import Future, wait

from muster._errors import Error

# The kernel kills it when its parent goes (PR_SET_PDEATHSIG), which may have happened before it could ask for that.
_SCRIPT = """\
import ctypes, os, signal, sys
ctypes.CDLL(None).prctl(1, signal.SIGKILL)
if os.getppid() == int(sys.argv[1]):
    import mindspore.communication
    mindspore.communication.init()
"""
_TAIL_BYTES = 2000


def family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def start(ip: str, cluster: Mapping[str, str]) -> int:
    """Return the scheduler's port once it listens. `cluster` has the variables that it shares with the workers."""
    with socket.socket(family(ip)) as holder:
        try:
            holder.bind((ip, 0))
        except OSError as error:
            raise Error(f"rank 0 cannot start MindSpore's scheduler at {ip}: {error.strerror}") from None
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # only who knows the port can bind it too
        port: int = holder.getsockname()[1]
        env = {**os.environ, **cluster, "MS_SCHED_PORT": str(port), "MS_ROLE": "MS_SCHED", "RANK_ID": "0"}
        env.pop("MS_NODE_ID", None)

        ended: Future[str] = Future()
        # To the kernel the parent is the thread, so it must be one that outlives the caller's.
        threading.Thread(target=_run, args=(env, ended), name="mindspore-scheduler", daemon=True).start()
        while not _listens(ip, port):
            if wait([ended], timeout=0.1).done:
                raise Error(ended.result() or "MindSpore's scheduler left before it had begun")
    ended.add_done_callback(_complain)
    return port


def _listens(ip: str, port: int) -> bool:
    with socket.socket(family(ip)) as probe:
        return probe.connect_ex((ip, port)) == 0


def _run(env: Mapping[str, str], ended: Future[str]) -> None:
    """`ended` gets what went wrong, if anything did."""
    try:
        with tempfile.TemporaryFile() as log:
            argv = [sys.executable, "-c", _SCRIPT, str(os.getpid())]
            # In a session of its own, since Ctrl-C is for the ranks.
            status = subprocess.call(
                argv, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
            log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
            last_words = log.read().decode(errors="replace").splitlines()[-5:]
    except OSError as error:
        ended.set_result(f"cannot start MindSpore's scheduler: {error}")
        return
    how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    ended.set_result("\n".join([f"MindSpore's scheduler {how}", *last_words]) if status else "")


def _complain(ended: Future[str]) -> None:
    for line in ended.result().splitlines():
        print("muster:", line, file=sys.stderr, flush=True)
