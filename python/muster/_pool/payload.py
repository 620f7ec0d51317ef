"""Python values as bodies of frames.

A body is a count, that many sizes, and that many parts. The first part is a prefix of the caller's, the second is a
pickle, and the rest are the pickle's out-of-band buffers, each aligned to 64 bytes. A large body is written once to
shared memory, which each receiver maps privately: arrays then arrive writable, and are copied only where written.
"""

from __future__ import annotations

import os
import pickle
import struct
import weakref

from muster._wire import Body, Shared

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SHARE_FROM = 64 << 10  # below this, one write to the socket takes the whole frame
_MAP_FROM = 1 << 20  # below this, a copy is cheaper than a mapping
PLAIN = frozenset((type(None), bool, int, float, str))  # these need no cloudpickle
_NO_BUFFERS = struct.Struct("<QQQ")


def pack(value: object, prefix: bytes = b"", plain: bool = False) -> Body:
    """With `plain`, the caller knows that the value holds only PLAIN ones."""
    buffers: list[memoryview] = []
    chunks: list[Any]
    if plain or type(value) in PLAIN:
        pickled = pickle.dumps(value, 5)
        if len(prefix) + len(pickled) < _SHARE_FROM:
            return _NO_BUFFERS.pack(2, len(prefix), len(pickled)) + prefix + pickled
        chunks = [pickled]
    else:
        from muster._pool.pickler import dump  # a worker that returns only plain values never imports cloudpickle

        chunks = dump(value, buffers)
    sizes = [len(prefix), sum(map(len, chunks)), *map(len, buffers)]
    parts = [struct.pack(f"<{1 + len(sizes)}Q", len(sizes), *sizes), prefix, *chunks]
    size = len(parts[0]) + sizes[0] + sizes[1]
    for buffer in buffers:
        padding = -size % 64
        parts += (bytes(padding), buffer)
        size += padding + len(buffer)
    return b"".join(parts) if size < _SHARE_FROM else _share(parts, size)


def _share(parts: list[Any], size: int) -> Shared:
    shared = Shared(_memfd(), size)
    with open(shared.fd, "wb", closefd=False) as file:
        file.writelines(parts)
    return shared


def _memfd() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("muster")
    import ctypes  # conda's Pythons are built against a C library that lacks it

    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"muster", 1)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def split(body: Body) -> list[Any]:
    """The prefix, the pickle and its buffers."""
    if isinstance(body, Shared):
        view = _view(body)
    else:
        count, prefix_size, _ = _NO_BUFFERS.unpack_from(body)
        if count == 2:
            return [body[24 : 24 + prefix_size], body[24 + prefix_size :]]
        view = memoryview(bytearray(body))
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


def unpack(body: Body) -> Any:
    _, pickled, *buffers = split(body)
    return pickle.loads(pickled, buffers=buffers)


def read(body: Body) -> bytes:
    """The bytes of a body that is no pickle."""
    return bytes(_view(body)) if isinstance(body, Shared) else body


def _view(shared: Shared) -> memoryview:
    if shared.size < _MAP_FROM:
        data = bytearray(shared.size)
        os.preadv(shared.fd, [data], 0)
        return memoryview(data)
    # The mmap module would hold a descriptor for as long as the array lives, and a thousand results would use them up.
    import ctypes
    import mmap

    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    size = ctypes.c_size_t(shared.size)
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    address = libc.mmap(None, size, protection, mmap.MAP_PRIVATE, shared.fd, ctypes.c_long(0))
    if address == -1:
        raise MemoryError(f"mapping {shared.size} bytes: {os.strerror(ctypes.get_errno())}")
    # ctypes keeps each array type for ever, so there is one type for each power of two.
    memory = (ctypes.c_char * (1 << shared.size.bit_length())).from_address(address)
    weakref.finalize(memory, libc.munmap, ctypes.c_void_p(address), size).atexit = False
    return memoryview(memory).cast("B")[: shared.size]
