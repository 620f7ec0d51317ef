"""What the parent and its forks need from Linux."""

from __future__ import annotations

import ctypes
import mmap
import os
import signal
import struct
import time
from collections.abc import Iterable
from contextlib import suppress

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


class NativeReads:
    """Sees which of some variables native code reads, which no hook in Python can.

    Each is put into the C library's environment so that its value, which is empty, begins on a page that nothing has
    touched. getenv looks only at names, so the page is mapped in when its caller reads the value.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self.names = ["_NEVER_ASKED_FOR", *names]  # whatever reads the first has read them all, as exec does
        self.memory = mmap.mmap(-1, 2 * mmap.PAGESIZE * len(self.names), mmap.MAP_PRIVATE)
        with suppress(OSError):
            self.memory.madvise(mmap.MADV_NOHUGEPAGE)
        self.start = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.values = range(mmap.PAGESIZE, len(self.memory), 2 * mmap.PAGESIZE)
        for name, value in zip(self.names, self.values, strict=True):
            entry = os.fsencode(name) + b"="
            self.memory[value - len(entry) : value] = entry
            _libc.putenv(ctypes.c_void_p(self.start + value - len(entry)))

    def first(self) -> str | None:
        """One that has been read since the last call."""
        pages = ctypes.create_string_buffer(2 * len(self.names))
        _libc.mincore(ctypes.c_void_p(self.start), ctypes.c_size_t(len(self.memory)), pages)
        read = [name for name, page in zip(self.names, pages.raw[1::2], strict=True) if page & 1]
        if self.names[0] not in read:
            return read[0] if read else None
        for value in self.values:
            self.memory.madvise(mmap.MADV_DONTNEED, value, mmap.PAGESIZE)
        return None

    def close(self) -> None:
        for name in self.names:
            os.unsetenv(name)
        # The memory stays, since a library may have kept a pointer.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.memory))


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
        with suppress(OSError), open(f"/proc/self/task/{task}/comm") as file:
            names.append(file.read().strip())
    return [name for name in names if name != "jemalloc_bg_thd"]  # jemalloc does without it


def kill_children() -> None:
    for task in os.listdir("/proc/self/task"):
        with suppress(OSError), open(f"/proc/self/task/{task}/children") as file:
            for pid in file.read().split():
                os.kill(int(pid), signal.SIGKILL)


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
