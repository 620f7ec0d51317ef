"""Streams that are left, dropped, closed or read out of order. None of that may hold up a pool."""

import concurrent.futures
import itertools
import sys
import time
from collections.abc import Generator
from pathlib import Path

import cloudpickle
import pytest

import muster as m
from harness import eventually

cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture
def pool(muster):
    pool = m.Pool(2)
    yield pool
    pool.abort()


def endless(item=1):
    try:
        yield from itertools.repeat(item)
    finally:
        m.state["cleaned up"] = True


def test_a_stream_does_what_a_generator_does(pool):
    stream = pool.options(ranks=[1]).stream(range, 5)
    assert isinstance(stream, m.Stream) and isinstance(stream, Generator) and iter(stream) is stream
    assert [next(stream), stream.send(None)] == [(1, 0), (1, 1)]
    with pytest.raises(KeyError):
        stream.throw(KeyError("k"))
    assert list(stream) == []

    unread, closed = pool.stream(endless), pool.stream(endless)
    closed.close()
    assert list(closed) == [] and pool.submit_sync(lambda: len(m.state)) == [0, 0]
    with unread as items:
        assert next(items)[1] == 1
    assert any(pool.submit_sync(lambda: m.state.get("cleaned up")))


def test_a_stream_keeps_its_pool_alive(muster):
    assert list(m.Pool(1).stream(range, 2)) == [(0, 0), (0, 1)]


def test_a_dropped_stream_ends(pool):
    next(pool.stream(endless))
    assert pool.submit_sync(m.rank) == [0, 1]


@pytest.mark.parametrize("item", [1, bytes(32 << 20)], ids=["small", "large"])
def test_a_call_behind_a_full_stream_fails_and_names_it(pool, item):
    stream = pool.options(ranks=[0]).stream(endless, item)
    next(stream)
    assert pool.options(ranks=[1]).submit_sync(m.rank) == [1]
    with pytest.raises(m.Error, match="task rank waits behind the stream endless"):
        pool.submit_sync(m.rank)
    assert "stream endless" in str(pool.submit(m.rank)[0].exception())
    with pytest.raises(m.Error, match="stream endless"):
        list(pool.stream(range, 1))
    assert list(itertools.islice(stream, 12)) == [(0, item)] * 12
    stream.close()
    assert pool.submit_sync(m.rank) == [0, 1]


def test_streams_may_be_read_in_any_order(pool):
    streams = [pool.stream(range, 500) for _ in range(3)]
    firsts = [next(stream) for stream in streams]
    for first, stream in reversed(list(zip(firsts, streams, strict=True))):
        items = [first, *stream]
        assert [[item for rank, item in items if rank == r] for r in range(2)] == [list(range(500))] * 2


def test_an_unread_stream_does_not_hold_up_another_driver(muster):
    muster.start("serve", "-n", 2, "--name", "shared")
    eventually(lambda: "shared" in muster.run("ps").stdout)
    with m.Pool(job="shared") as one, m.Pool(job="shared") as other:
        stream = one.stream(range, 100)
        next(stream)
        assert other.submit_sync(m.rank) == [0, 1] and len(list(stream)) == 199
        with one.stream(endless) as stream:
            next(stream)
            with pytest.raises(m.Error, match="behind the stream endless, whose buffer is full: another driver"):
                other.submit_sync(m.rank)
        assert other.submit_sync(m.rank) == [0, 1]


def test_the_loop_may_submit_and_wait(pool):
    assert [pool.submit_sync(abs, -item)[rank] for rank, item in pool.stream(range, 20)].count(19) == 2


def test_work_waits_for_a_long_stream_that_is_being_read(pool):
    stream = pool.options(ranks=[0]).stream(range, 5000)
    next(stream)
    futures = pool.submit(m.rank)
    assert [item for _, item in stream] == list(range(1, 5000)) and futures[0].result() == 0


def test_another_thread_may_close_a_stream_whose_reader_waits(pool):
    def slow():
        Path("begun").touch()
        time.sleep(600)
        yield

    stream = pool.stream(slow)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        read = threads.submit(list, stream)
        eventually(Path("begun").exists)
        stream.close()
        assert read.result() == []
    assert pool.submit_sync(m.rank) == [0, 1]


def test_shutdown_ends_an_open_stream_and_runs_what_waited(pool):
    stream = pool.stream(endless)
    next(stream)
    futures = pool.submit(m.rank)
    pool.shutdown()
    assert [future.result(0) for future in futures] == [0, 1]
    with pytest.raises(m.Error, match="shut down"):
        list(stream)


def test_a_driver_may_exit_with_a_stream_open(muster):
    program = "import itertools, muster; stream = muster.Pool(2).stream(itertools.count); next(stream)"
    assert muster.spawn(sys.executable, "-c", program).wait().stderr == ""
