"""Holds each of a Python group's calls against numpy, on any number of ranks."""

import array
import ctypes
import pickle

import numpy as np
import pytest

import muster

world = muster.world()
rank, size, last = world.rank, world.size, world.size - 1
same = np.testing.assert_array_equal


def inputs(dtype, count):
    """Every rank's data. The numbers are small, so that results are exact in any order."""
    numbers = np.random.default_rng(count).integers(-2, 3, (size, count))
    return (numbers * (1 + 1j) if np.dtype(dtype).kind == "c" else numbers).astype(dtype)


for dtype in "bBhHiIlLqQefd":
    for op, oracle in {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}.items():
        every = inputs(dtype, 37)
        world.all_reduce(data := every[rank].copy(), op)
        same(data, oracle.reduce(every, dtype=dtype))
for largest in np.int8(127), np.uint64(2**64 - 1), np.float16(65504), np.float32(2.0**127):
    world.all_reduce(data := np.full(100, largest), "average")
    assert (data == largest).all()
world.all_reduce(data := np.array(float(rank)), "average")
assert data == last / 2
world.all_reduce(data := np.full(3, 1 + 2j, np.complex64))
same(data, size * (1 + 2j))
world.all_reduce(data := np.array([rank == last, False]), "max")
same(data, [True, False])
for data in array.array("h", [1]), bytearray([1]), (ctypes.c_double * 1)(1), memoryview(bytearray(8)).cast("q"):
    data[0] = 1
    world.all_reduce(data)
    assert data[0] == size

for dtype, count in ("f", 0), ("f", 100_001), ("D", 5), (">i4", 5), ("i2,f8", 5):
    every = inputs(dtype, size * count)
    every.flags.writeable = False
    blocks = every.reshape(size, size, count)
    world.broadcast(data := every[rank] if rank == last else np.empty_like(every[0]), last)
    same(data, every[last])
    world.all_gather(data := np.empty_like(every), every[rank])
    same(data, every)
    world.gather(data := np.empty_like(every) if rank == last else None, every[rank], last)
    same(data, every if rank == last else None)
    world.scatter(data := np.empty_like(every[0]), every if rank == last else None, last)
    same(data, every[rank])
    world.all_to_all(data := np.empty_like(blocks[0]), every[rank])
    same(data, blocks[:, rank])
    sent = np.repeat(inputs(dtype, size)[rank], range(size))
    world.all_to_all(data := np.empty((size, rank), dtype), sent, [rank] * size, range(size))
    same(data, np.repeat(inputs(dtype, size)[:, rank : rank + 1], rank, axis=1))
    if rank > 0:
        world.recv(data := np.empty_like(every[0]), rank - 1, tag=-5)
        same(data, every[rank - 1])
    if rank < last:
        world.send(every[rank], rank + 1, tag=-5)
    if dtype in "fD":
        world.reduce(data := every[rank].copy() if rank == last else every[rank], root=last)
        same(data, every.sum(0) if rank == last else every[rank])
        world.reduce_scatter(data := np.empty(count, dtype), every[rank])
        same(data, blocks.sum(0)[rank])

names = ["x" * 1000 * member for member in range(size)]
assert world.broadcast_object(names[rank], last) == names[last]
assert world.gather_object(names[rank], last) == (names if rank == last else None)
assert world.all_gather_object(names[rank]) == names

# Refused before anything is sent, so the group stays usable.
grid = np.zeros((3, 3))
world.all_reduce(grid)  # an array of a dtype that has been seen is inspected another way
for error, words, call in [
    (ValueError, "contiguous", lambda: world.all_reduce(grid[:, 0])),
    (ValueError, "contiguous", lambda: world.all_reduce(grid.T)),
    (ValueError, "read-only", lambda: world.all_reduce(b"1234")),
    (ValueError, "read-only", lambda: world.all_reduce(np.frombuffer(bytes(8)))),
    (TypeError, "not list", lambda: world.all_reduce([1.0])),
    (TypeError, "pointers", lambda: world.broadcast(np.array([None]))),
    (TypeError, "pointers", lambda: world.broadcast(np.zeros(1, "i4,O"))),
    (TypeError, "no sum", lambda: world.all_reduce(np.zeros(1, ">f4"))),
    (TypeError, "no sum", lambda: world.all_reduce(np.zeros(1, bool))),
    (TypeError, "no sum", lambda: world.all_reduce(np.zeros(1, np.longdouble))),
    (TypeError, "no product", lambda: world.all_reduce(np.zeros(1, complex), "product")),
    (TypeError, "float64, but src of type int64", lambda: world.all_gather(np.zeros(size), np.zeros(1, np.int64))),
    (ValueError, "op must be", lambda: world.all_reduce(grid, "mean")),
    (ValueError, "positive", lambda: world.barrier(timeout=-1)),
    (OverflowError, "", lambda: world.broadcast(grid, 1 << 32)),
    (muster.Error, "does not fit", lambda: muster.mesh(tp=size + 1)),
    (muster.Error, "twice", lambda: world.subgroup("pair", [0, 0])),
    (muster.Error, "no group named 'pair'", lambda: muster.group("pair")),
]:
    with pytest.raises(error, match=words or None):
        call()

half = world.split("half", rank % 2, key=-rank)
assert half is muster.group("half") is pickle.loads(pickle.dumps(half))
assert half.all_gather_object(rank) == list(half.ranks) == sorted(range(rank % 2, size, 2), reverse=True)
assert world.split("none", -1) is None
half.close()
assert world.subgroup("half", [rank]).size == 1

if size > 1:
    with pytest.raises(muster.Error, match=r"do not match.*(1 float64.*2 float64|2 float64.*1 float64)"):
        world.subgroup("uneven", range(size)).all_reduce(np.zeros(1 + (rank == last)))
    pair = world.subgroup("pair", [0, last])
    if rank == 0:
        with pytest.raises(muster.Timeout) as caught:
            pair.barrier(timeout=0.2)
        assert caught.value.ranks == [last]
world.barrier()
print("ok")
