"""What the parent and its forks need from Linux."""

from __future__ import annotations

import ctypes
import os
import signal
import struct
import time

_PR_SET_PDEATHSIG, _PR_SET_MM, _PR_SET_MM_MAP = 1, 35, 14
_libc = ctypes.CDLL(None, use_errno=True)
_libc.malloc.restype = _libc.sbrk.restype = ctypes.c_void_p
_libc.prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
_keeper = os.getppid()


def die_with_parent(on: bool = True) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL if on else 0, 0, 0, 0)


def await_adoption(by_exit_of: int) -> None:
    """Wait until the keeper, which adopts all orphans below it, is this process's parent."""
    while os.getppid() == by_exit_of:
        time.sleep(0.0005)
    die_with_parent()
    if os.getppid() != _keeper:
        os._exit(1)


def show(args: list[bytes], env: list[bytes]) -> None:
    """Make these the process's /proc/PID/cmdline and /proc/PID/environ."""
    cmdline, environ = (b"".join(word + b"\0" for word in words) for words in (args, env))
    start = _libc.malloc(len(cmdline + environ))
    ctypes.memmove(start, cmdline + environ, len(cmdline + environ))
    with open("/proc/self/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
    code, code_end, data, data_end, heap, stack = (int(fields[number - 3]) for number in (26, 27, 45, 46, 47, 28))
    middle, layout = start + len(cmdline), ctypes.create_string_buffer(104)  # struct prctl_mm_map
    addresses = code, code_end, data, data_end, heap, _libc.sbrk(ctypes.c_long(0)), stack, start, middle, middle
    struct.pack_into("12QIi", layout, 0, *addresses, middle + len(environ), 0, 0, -1)
    if _libc.prctl(_PR_SET_MM, _PR_SET_MM_MAP, ctypes.addressof(layout), len(layout), 0):
        raise OSError(ctypes.get_errno(), "this kernel cannot show a forked process's own variables in /proc")


def variables() -> dict[bytes, bytes]:
    """The C library's variables, which native code may have changed behind os.environ."""
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(_libc, "environ")
    found: list[tuple[bytes, bytes]] = []
    while entry := entries[len(found)]:
        found.append(entry.partition(b"=")[::2])
    return dict(found)


def descriptors() -> dict[int, str]:
    links = {int(name): f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")}
    return {number: os.readlink(link) for number, link in links.items() if os.path.lexists(link)}


def mappings() -> list[tuple[str, str]]:
    """The permissions and file of each."""
    with open("/proc/self/maps", errors="replace") as file:
        return [(fields[1], fields[-1]) for fields in (line.rstrip().split(None, 5) for line in file)]


def threads() -> list[str]:
    """The names of the threads other than this one that a fork would lose."""
    if len(os.listdir("/proc/self/task")) > 1:  # libraries that are ready for a fork, as OpenBLAS is, end theirs now
        pid = os.fork()
        if not pid:
            os._exit(0)
        os.waitpid(pid, 0)
    names = []
    for task in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        try:
            with open(f"/proc/self/task/{task}/comm") as file:
                names.append(file.read().strip())
        except OSError:
            pass
    return [name for name in names if name != "jemalloc_bg_thd"]  # jemalloc does without it


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def mpi_is_initialised() -> bool:
    for file in {file for _, file in mappings() if "/libmpi" in file}:
        flag = ctypes.c_int()
        if ask := getattr(ctypes.CDLL(file, os.RTLD_NOLOAD), "MPI_Initialized", None):
            ask(ctypes.byref(flag))
        if flag.value:
            return True
    return False
