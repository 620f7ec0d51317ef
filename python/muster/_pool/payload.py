"""Python values as bodies of frames.

A body is a count, that many sizes, and that many parts. The first part is a prefix of the caller's, the second is a
pickle, and the rest are the pickle's out-of-band buffers, each aligned to 64 bytes. A large body is written once to
shared memory, which each receiver maps privately: arrays then arrive writable, and are copied only where written.
"""

from __future__ import annotations

import errno
import functools
import os
import pickle
import struct

from muster._wire import Body, Lost, Shared

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SHARE_FROM = 64 << 10  # below this, one write to the socket takes the whole frame
_MAP_FROM = 1 << 20  # below this, a copy is cheaper than a mapping
_MAP_FIXED, _MFD_CLOEXEC = 0x10, 1  # not every Python has these
PLAIN = frozenset((type(None), bool, int, float, str))  # these need no cloudpickle
_NO_BUFFERS = struct.Struct("<QQQ")
_NONE = _NO_BUFFERS.pack(2, 0, len(pickle.dumps(None, 5))) + pickle.dumps(None, 5)  # the commonest result
_ONLY_A_PICKLE = _NONE[:16]


# A small body, or the parts of a large one and its size. These may still be the value's own memory.
Pickled = bytes | tuple[list["Any"], int]


def pack(value: object) -> Body:
    if value is None:
        return _NONE
    pickled = dump(value)
    return pickled if isinstance(pickled, bytes) else _share(*pickled)


def write(pickled: Pickled, share: bool = True) -> Body:
    """Without `share`, even a large body holds no descriptor."""
    if isinstance(pickled, bytes):
        return pickled
    return _share(*pickled) if share else b"".join(pickled[0])


def dump(value: object, prefix: bytes = b"", plain: bool = False) -> Pickled:
    """Only a task has a prefix. With `plain`, the caller knows that the value holds only PLAIN ones."""
    buffers: list[memoryview] = []
    chunks: list[Any]
    if plain or type(value) in PLAIN:
        pickled = pickle.dumps(value, 5)
        if len(prefix) + len(pickled) < _SHARE_FROM:
            return _NO_BUFFERS.pack(2, len(prefix), len(pickled)) + prefix + pickled
        chunks = [pickled]
    else:
        from muster._pool import pickler  # a worker that returns only plain values never imports cloudpickle

        chunks = pickler.dump(value, buffers, to_worker=bool(prefix))
    sizes = [len(prefix), sum(map(len, chunks)), *map(len, buffers)]
    parts = [struct.pack(f"<{1 + len(sizes)}Q", len(sizes), *sizes), prefix, *chunks]
    size = len(parts[0]) + sizes[0] + sizes[1]
    for buffer in buffers:
        padding = -size % 64
        parts += (bytes(padding), buffer)
        size += padding + len(buffer)
    return (parts, size) if size >= _SHARE_FROM else b"".join(parts)


def _share(parts: list[Any], size: int) -> Body:
    create: Any = getattr(os, "memfd_create", None) or _libc().memfd_create  # conda's Pythons are built without it
    try:
        # In one call, so that an interrupt cannot come while the descriptor has no owner.
        shared = next(map(Shared, map(create, (b"muster",), (_MFD_CLOEXEC,)), ("r+",)))
    except (OSError, ValueError) as error:  # the C library's -1 gives the second
        if isinstance(error, OSError) and error.errno not in (errno.EMFILE, errno.ENFILE):
            raise
        return b"".join(parts)
    fill(shared, parts, size)
    return shared


def fill(shared: Shared, parts: list[Any], size: int) -> None:
    shared.size = size
    with open(shared.fileno(), "wb", closefd=False) as file:
        file.writelines(parts)


@functools.cache
def _libc() -> Any:
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    return libc


def split(data: bytes | memoryview) -> list[Any]:
    """The prefix, the pickle and its buffers."""
    if isinstance(data, memoryview):
        view = data
    else:
        count, prefix_size, _ = _NO_BUFFERS.unpack_from(data)
        if count == 2:
            return [data[24 : 24 + prefix_size], data[24 + prefix_size :]]
        view = memoryview(bytearray(data))
    (count,) = struct.unpack_from("<Q", view)
    parts: list[Any] = []
    at = 8 + 8 * count
    for size in struct.unpack_from(f"<{count}Q", view, 8):
        if len(parts) >= 2:
            at += -at % 64
        parts.append(view[at : at + size])
        at += size
    parts[0] = bytes(parts[0])
    return parts


def unpack(data: bytes | memoryview) -> Any:
    if isinstance(data, bytes) and data.startswith(_ONLY_A_PICKLE):
        return None if data == _NONE else pickle.loads(data[24:])
    _, pickled, *buffers = split(data)
    return pickle.loads(pickled, buffers=buffers)


def read(body: Body | Lost) -> bytes | memoryview:
    """The bytes of a body that was received. They hold no descriptor, so any number of them may be kept."""
    if isinstance(body, bytes):
        return body
    if isinstance(body, Lost):
        raise OSError(errno.EMFILE, "too many files are open to take a large message: raise the limit (ulimit -n)")
    if body.size >= _MAP_FROM:
        return _map(body)
    data = bytearray(body.size)
    os.preadv(body.fileno(), [data], 0)
    return memoryview(data)


def _map(shared: Shared) -> memoryview:
    """An mmap object of the file would keep a descriptor. So this maps the file over an anonymous one."""
    import ctypes
    import mmap

    memory = mmap.mmap(-1, shared.size, mmap.MAP_PRIVATE)
    address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    if _libc().mmap(address, ctypes.c_size_t(shared.size), protection, flags, shared.fileno(), ctypes.c_long(0)) == -1:
        raise MemoryError(f"mapping {shared.size} bytes: {os.strerror(ctypes.get_errno())}")
    return memoryview(memory)
