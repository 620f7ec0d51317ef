"""Prints, as JSON, all that could tell a forked rank from one that was started cold."""

import atexit
import fcntl
import gc
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import heavy


def square(number):
    return number * number, os.environ["RANK"]


def kind(fd):
    return os.readlink(f"/proc/self/fd/{fd}").partition(":")[0], fcntl.fcntl(fd, fcntl.F_GETFD), os.get_blocking(fd)


if __name__ == "__main__":
    per_job = "MUSTER_JOB", "MUSTER_SOCKET", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"
    per_job += "PMIX_NAMESPACE", "PMIX_SERVER_URI3"
    scratch = os.environ["MUSTER_SOCKET"].removesuffix(".sock")
    shown = dict(entry.split("=", 1) for entry in Path("/proc/self/environ").read_text().split("\0")[:-1])
    status = dict(line.split(":\t", 1) for line in Path("/proc/self/status").read_text().splitlines())
    names = "__name__", "__file__", "__package__", "__doc__"
    portrait = {
        "rank": os.environ["RANK"],
        "argv": [sys.argv, sys.orig_argv, Path("/proc/self/cmdline").read_text()],
        "main": [sorted(globals()), [globals()[name] for name in names], __spec__ and __spec__.name],
        "path": [sys.path, os.getcwd(), str(sys.flags), len(sys.meta_path), "_muster_hook" in sys.modules],
        "environ": [{key: key in per_job or value for key, value in env.items()} for env in (os.environ, shown)],
        "inherited": subprocess.getoutput("echo $RANK $SET_BY_HEAVY $LC_CTYPE ${MUSTER_WARM_PARENT-none} ${TZ-none}"),
        "descriptors": {fd: kind(fd) for fd in range(64) if os.path.exists(f"/proc/self/fd/{fd}")},
        "streams": [
            (
                stream.name,
                stream.seekable(),
                stream.encoding,
                stream.errors,
                stream.line_buffering,
                stream.write_through,
            )
            for stream in (sys.stdin, sys.stdout, sys.stderr)
        ],
        "stdin": sys.stdin.read(),
        "status": [status[key] for key in ("Name", "Umask", "Threads", "SigBlk", "SigIgn", "SigCgt", "Cpus_allowed")],
        "handler": str(signal.getsignal(signal.SIGINT)),
        "place": [os.getpgrp() == os.getpid(), Path(f"/proc/{os.getppid()}/comm").read_text()],
        "thread": threading.main_thread().native_id == os.getpid(),
        "collector": [gc.isenabled(), gc.get_threshold()],
        "stack": traceback.format_stack(),
    }
    for method in "fork", "spawn":
        with multiprocessing.get_context(method).Pool(1) as pool:
            portrait[method] = pool.map(square, [2, 3])
    print(json.dumps(portrait).replace(scratch, "SCRATCH").replace(f".{os.getpid()} ", ".PID "))
    print("preloaded", heavy.importer != os.getpid())
    atexit.register(print, "the script's exit hook")
    raise ValueError("the end")
