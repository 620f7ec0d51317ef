"""Checks of `ulimit -v` and `ulimit -u`. Go's runtime crashes where they are too low, before any Go code can check."""

import contextlib
import os
import resource

from muster._errors import Error

_ADDRESS_SPACE = 1536 << 20  # Go reserves most of this as it starts, and never touches it


def check_agent(binary: str) -> None:
    """Raise `Error` if the muster binary could not run a job."""
    _check_threads(24)
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if 0 <= limit < _ADDRESS_SPACE:
        import subprocess

        # Go does start under some lower limits. The caller reports a binary that cannot be run at all.
        with contextlib.suppress(OSError):
            if subprocess.run([binary, "version"], capture_output=True, check=False).returncode != 0:
                raise Error(f"too little address space: ulimit -v is {limit >> 10} KiB; raise it to 1.5 GiB or more")


def check_library() -> None:
    """Raise `Error` if loading libmuster might end this process."""
    _check_threads(8)
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit >= 0:
        with open("/proc/self/statm") as statm:
            needed = int(statm.read().split()[0]) * resource.getpagesize() + _ADDRESS_SPACE
        if limit < needed:
            raise Error(
                f"too little address space: ulimit -v is {limit >> 10} KiB, and collectives need {needed >> 10} or more"
            )


def _check_threads(needed: int) -> None:
    limit, _ = resource.getrlimit(resource.RLIMIT_NPROC)
    if (
        limit >= 0
        and os.getuid() != 0
        and _all_threads() + needed > limit
        and (used := _user_threads()) + needed > limit
    ):
        raise Error(
            f"too few processes allowed: ulimit -u is {limit}, you have {used} processes and threads, "
            f"and muster needs at least {needed} more"
        )


def _all_threads() -> int:
    """The machine's count, which is quick to read, and usually far below the limit."""
    with contextlib.suppress(OSError), open("/proc/loadavg") as loadavg:
        return int(loadavg.read().split()[3].partition("/")[2])
    return 0


def _user_threads() -> int:
    count = 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            folder = os.stat(f"/proc/{pid}/task")
            count += folder.st_nlink - 2 if folder.st_uid == os.getuid() else 0
    return count
