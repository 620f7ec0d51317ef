"""A pool whose dead workers are replaced while the others keep their state."""

import array
import asyncio
import ctypes
import os
import signal
import sys

import cloudpickle
import pytest

import muster as m
from harness import eventually, process_state

cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture
def pool(muster):
    pool = m.Pool(3)
    pool.submit_sync(lambda: m.state.update(kept=m.rank()))
    yield pool
    pool.abort()


def count():
    m.barrier()
    m.world().all_reduce(total := array.array("q", [1]))
    return total[0], m.state.get("kept"), os.environ["MUSTER_ATTEMPT"]


def test_only_the_dead_worker_is_replaced(pool):
    assert pool.repair() == [] and pool.submit_sync(count) == [(3, rank, "0") for rank in range(3)]
    pids = pool.submit_sync(os.getpid)
    with pytest.raises(m.RankDied) as caught:
        pool.submit_sync(lambda: os._exit(9) if m.rank() == 0 else m.world().recv(bytearray(1), 3 - m.rank()))
    assert (caught.value.rank, caught.value.exit_code) == (0, 9)
    with pytest.raises(m.RankDied):
        pool.submit_sync(int)
    assert pool.options(ranks=[1, 2]).submit_sync(os.getpid) == pids[1:]

    assert pool.repair() == [0]
    assert pool.submit_sync(count) == [(3, None, "1"), (3, 1, "1"), (3, 2, "1")]
    assert pool.submit_sync(lambda: m.catch_up(len(m.state), m.state)) == [1] * 3
    assert pool.submit_sync(m.recoverable(lambda: m.state["kept"])) == [1, 1, 2]


def test_repairs_follow_each_other(pool):
    for attempt, dead in enumerate([[1], [1], [0, 2], [0, 1, 2]], 1):
        for pid in (pids := pool.options(ranks=dead).submit_sync(os.getpid)):
            os.kill(pid, signal.SIGKILL)
        for rank in dead:
            assert isinstance(pool.options(ranks=[rank]).submit(int)[0].exception(), m.RankDied)
        assert pool.repair() == dead and not any(map(process_state, pids))
        assert [(total, seen) for total, _, seen in pool.submit_sync(count)] == [(3, str(attempt))] * 3


def test_a_worker_that_is_stuck_is_replaced_too(pool):
    def step():
        m.barrier()
        if m.rank() == 0:
            os._exit(1)
        if m.rank() == 1:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            ctypes.PyDLL(None).sleep(600)

    futures = pool.submit(step)
    eventually(futures[0].done)
    assert pool.repair() == [0, 1]
    assert [kept for _, kept, _ in pool.submit_sync(count)] == [None, None, 2]


def test_an_error_about_another_rank_is_known_by_its_type(pool):
    def step():
        if m.rank() == 0:
            raise m.RankDied("in words that muster never uses")
        try:
            m.barrier()
        except m.Error:
            pass
        if m.rank() == 1:
            raise ValueError("the cause")

    with pytest.raises(m.TaskError, match="the cause"):
        pool.submit_sync(step)


def test_workers_that_run_an_event_loop_are_repaired(pool):
    async def wait():
        await asyncio.sleep(0.01 if m.rank() == 1 else 600)
        os._exit(1)

    with pytest.raises(m.RankDied):
        pool.submit_sync(wait)
    assert pool.repair() == [1]
    assert [kept for _, kept, _ in pool.submit_sync(count)] == [0, None, 2]
