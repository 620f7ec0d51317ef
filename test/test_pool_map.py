"""`map`, and tasks on some of the ranks as replicas."""

import array
import asyncio
import itertools
import os
import sys
import time
from pathlib import Path

import cloudpickle
import pytest

import muster as m

cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture
def pool(muster):
    pool = m.Pool(4)
    yield pool
    pool.abort()


def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)


def test_results_come_in_order_from_the_ranks_that_are_free(pool):
    assert list(pool.map(lambda n: n * n, range(100_000))) == [n * n for n in range(100_000)]
    assert list(pool.map(abs, [])) == []
    pool.options(ranks=[0]).submit(wait_for_file, "never")
    assert set(pool.options(ranks=[0, 2]).map(lambda _: m.task_group().ranks, range(100))) == {(2,)}


def test_later_items_go_on_while_the_first_is_slow(pool):
    assert len(list(pool.map(lambda n: Path(str(n)).touch() if n else wait_for_file("50"), range(60)))) == 60


def test_slow_items_after_many_quick_ones_are_shared_and_run_once(pool):
    def work(n):
        m.state.setdefault("seen", []).append(n)
        time.sleep(0.06 * (n >= 5000))
        return m.rank()

    assert len(set(list(pool.map(work, range(5016)))[5000:])) > 1
    assert sorted(itertools.chain(*pool.submit_sync(lambda: m.state.get("seen", [])))) == list(range(5016))


def test_items_are_read_lazily_and_leaving_cancels_the_rest(pool):
    items = itertools.count()
    results = pool.map(lambda n: n if n < 3 else wait_for_file("never"), items)
    assert list(itertools.islice(results, 3)) == [0, 1, 2] and next(items) < 1000
    del results
    assert pool.submit_sync(m.rank) == [0, 1, 2, 3]


@pytest.mark.parametrize("at", [0, 3000])
def test_an_error_comes_in_its_place(pool, at):
    def items():
        yield from range(at)
        raise KeyError("no more")

    for results, kind in (
        (pool.map(lambda n: 1 / (n - at), range(5000)), m.TaskError),
        (pool.map(abs, items()), KeyError),
    ):
        assert len(list(itertools.islice(results, at))) == at
        with pytest.raises(kind) as caught:
            next(results)
        assert kind is KeyError or isinstance(caught.value.__cause__, ZeroDivisionError)
        assert list(results) == []


def test_an_async_function_and_a_death(pool):
    async def double(n):
        return await asyncio.sleep(0.001, 2 * n)

    assert list(pool.map(double, range(50))) == list(range(0, 100, 2))
    with pytest.raises(m.RankDied):
        list(pool.map(lambda n: n == 20 and os._exit(1), range(100)))


def test_two_replicas_work_at_once_and_fail_alone(pool):
    def replica(fails):
        group = m.task_group()
        Path(f"here{m.rank()}").touch()
        wait_for_file(f"here{(m.rank() + 2) % 4}")
        if fails and group.rank == 0:
            raise ValueError("bad")
        wait_for_file("here0" if fails else "failed")
        data = array.array("q", [m.rank()])
        group.all_reduce(data)
        return data[0]

    first, second = pool.options(ranks=[0, 1]), pool.options(ranks=[2, 3])
    good = second.submit(replica, False)
    with pytest.raises(m.TaskError, match="bad"):
        first.submit_sync(replica, True)
    Path("failed").touch()
    assert [future.result() for future in good] == [5, 5] and first.submit_sync(replica, False) == [1, 1]
    assert pool.submit_sync(lambda: m.task_group() is m.world()) == [True] * 4
    with pytest.raises(m.Error, match="for a pool's tasks"):
        m.task_group()
