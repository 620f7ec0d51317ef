"""`muster.Pool` on its own: tasks, their order, and their data."""

import concurrent.futures
import os
import pickle
import sys
import threading
import time
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

import muster as m
from harness import eventually, process_state
from muster import state

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # as a script's own functions are sent


@pytest.fixture
def pool(muster):
    pool = m.Pool(4)
    yield pool
    pool.abort()


def count():
    state["calls"] = state.get("calls", 0) + 1
    return state["calls"]


def wait_for(name):
    Path(f"{name}.{m.rank()}.waiting").touch()
    while not os.path.exists(name):
        time.sleep(0.005)


def test_workers_keep_their_state(pool):
    assert pool.size == 4
    assert pool.submit_sync(count) == [1, 1, 1, 1]
    assert pool.submit_sync(count) == [2, 2, 2, 2]


def test_results_are_in_rank_order_whoever_finishes_first(pool):
    def last_first(x, *, scale):
        time.sleep(0.02 * (3 - m.rank()))
        return m.rank(), m.world_size(), x * scale

    assert pool.submit_sync(last_first, 2, scale=3) == [(rank, 4, 6) for rank in range(4)]
    assert pool.scatter(last_first, "abcd", scale=2) == [(rank, 4, 2 * x) for rank, x in enumerate("abcd")]
    futures = pool.submit(last_first, 1, scale=1)
    assert all(isinstance(future, concurrent.futures.Future) for future in futures)
    assert [future.result()[0] for future in futures] == [0, 1, 2, 3]


def test_each_task_sees_the_drivers_globals_as_they_are_then(pool):
    scope = {"__name__": "__main__"}
    exec("import math as lib\ndef name(): return getattr(lib, '__name__', lib)", scope)
    assert pool.submit_sync(scope["name"]) == pool.submit_sync(scope["name"]) == ["math"] * 4
    for lib, name in (os, "os"), ([], []), (time, "time"):
        scope["lib"] = lib
        assert pool.submit_sync(scope["name"]) == [name] * 4
    exec("seen = []\ndef grow(): seen.append(1); return len(seen)", scope)
    exec("def bump():\n global n\n try: n += 1\n except NameError: n = 1\n return n", scope)
    for stateful in scope["grow"], scope["bump"]:
        assert pool.submit_sync(stateful) == pool.submit_sync(stateful) == [1] * 4


def test_some_ranks_only(pool):
    assert pool.options(ranks=[3, 1]).submit_sync(m.rank) == [1, 3]
    assert pool.options(ranks=[2]).scatter(lambda x: (m.rank(), x), ["x"]) == [(2, "x")]
    busy = pool.options(ranks=[0]).submit(wait_for, "go")
    assert pool.options(ranks=[1]).submit_sync(count) == [1]
    everywhere = pool.submit(count)
    assert [future.result() for future in everywhere[1:]] == [2, 1, 1] and not busy[0].done()


def test_misuse_is_refused_at_once(pool):
    for bad, kind in [
        (lambda: m.Pool(0), ValueError),
        (lambda: m.Pool(), m.Error),
        (lambda: m.Pool(job="nobody"), m.Error),
        (lambda: m.Pool(1, env={"A": 1}), TypeError),
        (lambda: pool.options(ranks=[4]), ValueError),
        (lambda: pool.options(ranks=[]), ValueError),
        (lambda: pool.options(timeout=0), ValueError),
        (lambda: pool.scatter(abs, [1, 2]), ValueError),
        (lambda: pool.submit(3), TypeError),
        (lambda: pool.submit(print, pool), TypeError),
        (m.barrier, m.Error),
    ]:
        with pytest.raises(kind):
            bad()
    assert pool.submit_sync(count) == [1] * 4


def test_workers_follow_the_drivers_path_and_folder(pool, monkeypatch):
    Path("lib").mkdir()
    Path("lib/late_module.py").write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(Path("lib").resolve())
    monkeypatch.chdir("lib")
    assert pool.submit_sync(lambda: (__import__("late_module").ANSWER, os.getcwd())) == [(42, os.getcwd())] * 4


def test_variables(muster):
    with m.Pool(1, env={"A": "\udcff=1", "UCX_TLS": "sm"}) as pool:
        [(clean, mpi)] = pool.submit_sync(m.split_mpi_env, ["RANK"])
    assert clean["A"] == "\udcff=1" and not clean.keys() & mpi.keys()
    assert (mpi["UCX_TLS"], mpi["PMI_RANK"], mpi["RANK"]) == ("sm", "0", "0")


def test_all_ranks_see_one_order_from_many_threads(pool):
    def note(tag):
        state.setdefault("order", []).append(tag)

    def submit(thread):
        for i in range(100):
            view = pool.options(ranks=[thread, (thread + 1) % 4]) if i % 3 == 0 else pool
            (view.submit_sync if i % 10 == 0 else view.submit)(note, (thread, i))

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(submit, range(4)))
    orders = pool.submit_sync(lambda: state["order"])
    assert [len(order) for order in orders] == [4 * 66 + 2 * 34] * 4
    for one in orders:
        for other in orders:
            shared = set(one) & set(other)
            assert [tag for tag in one if tag in shared] == [tag for tag in other if tag in shared]


def test_a_task_is_cancelled_on_all_its_ranks_or_none(pool):
    running, queued = pool.submit(wait_for, "go"), pool.submit(count)
    assert not running[0].cancel()
    assert queued[2].cancel() and all(future.cancelled() for future in queued)
    assert len(concurrent.futures.wait(queued).done) == 4
    Path("go").touch()
    assert pool.submit_sync(count) == [1] * 4


def test_a_fast_submitter_waits(pool):
    pool.submit(wait_for, "go")
    submitted = []
    thread = threading.Thread(target=lambda: [submitted.append(pool.submit(count)) for _ in range(1500)])
    thread.start()
    eventually(lambda: len(submitted) >= 1023)
    thread.join(0.2)
    assert len(submitted) == 1023
    Path("go").touch()
    thread.join()
    assert submitted[-1][0].result() == 1500


def test_a_callback_may_submit_but_not_wait(pool):
    outcome = concurrent.futures.Future()

    def callback(_):
        try:
            pool.submit_sync(count)
        except m.Error as error:
            outcome.set_result((error, pool.submit(count)))

    pool.submit(wait_for, "go")[0].add_done_callback(callback)
    Path("go").touch()
    error, futures = outcome.result()
    assert "callback" in str(error) and futures[0].result() == 1


def test_streams(pool):
    items = list(pool.stream(lambda n: (10 * m.rank() + i for i in range(n)), 3))
    for rank in range(4):
        assert [item for source, item in items if source == rank] == [10 * rank + i for i in range(3)]

    def failing():
        yield 1
        raise KeyError("k")

    seen = []
    with pytest.raises(m.TaskError, match="KeyError"):
        seen.extend(pool.options(ranks=[2]).stream(failing))
    assert seen == [(2, 1)]


def test_a_stream_waits_for_its_reader_and_ends_with_its_loop(pool):
    def endless():
        while True:
            yield count()

    for _, item in pool.options(ranks=[0]).stream(endless):
        time.sleep(0.02)
        if item == 5:
            break
    [made] = pool.options(ranks=[0]).submit_sync(lambda: state["calls"])
    assert made <= 7


@pytest.mark.parametrize("size", [0, 10, 30_000, 1 << 22])
def test_arrays_arrive_whole_writable_and_private(pool, size):
    def add_rank(array, raw):
        array += m.rank()
        m.barrier()
        return array, array[::2], raw

    array, raw = np.arange(size, dtype=np.float32), os.urandom(size)
    for rank, (whole, strided, echoed) in enumerate(pool.submit_sync(add_rank, array, raw)):
        assert np.array_equal(whole, array + rank) and np.array_equal(strided, whole[::2]) and echoed == raw
        whole[:] = 0


def test_a_large_argument_is_in_memory_once(pool):
    def backing_file(array):
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            if start <= array.ctypes.data < end:
                return tuple(line.split()[4:6])

    [(_, name)] = set(pool.submit_sync(backing_file, np.ones(1 << 22)))
    assert name == "/memfd:muster"


def test_more_than_four_gibibytes(muster):
    array = np.zeros((4 << 30) + 5, dtype=np.uint8)
    array[-1], array[1 << 31] = 7, 9
    with m.Pool(2) as pool:
        assert pool.submit_sync(lambda a: (a.size, a[-1], a[1 << 31]), array) == [(array.size, 7, 9)] * 2


def test_large_results_hold_no_descriptors(pool):
    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    before = descriptors()
    kept = [pool.submit_sync(np.ones, 1 << 18) for _ in range(20)]
    assert descriptors() <= before + 4 and all(array.sum() == 1 << 18 for arrays in kept for array in arrays)


def test_what_a_task_prints_comes_labelled_before_its_result(pool, capsys):
    def talk():
        print("python", m.rank())
        os.system("echo child é >&2")

    pool.options(ranks=[1, 2]).submit_sync(talk)
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == ["[1] python 1", "[2] python 2"]
    assert sorted(err.splitlines()) == ["[1] child é", "[2] child é"]


def test_shutdown_lets_queued_tasks_finish_and_workers_exit_in_order(muster):
    pool = m.Pool(2)
    pids = pool.submit_sync(lambda: (__import__("atexit").register(Path(f"exit.{m.rank()}").touch), os.getpid())[1])
    pool.submit(wait_for, "go")
    last = pool.submit(count)
    pool.shutdown(wait=False)
    with pytest.raises(m.Error, match="shut down"):
        pool.submit(count)
    Path("go").touch()
    pool.shutdown()
    assert [future.result(0) for future in last] == [1, 1]
    assert not any(map(process_state, pids)) and len(list(Path().glob("exit.*"))) == 2
    pool.shutdown()


def test_abort_does_not_wait(pool):
    pids, futures = pool.submit_sync(os.getpid), pool.submit(time.sleep, 600)
    pool.abort()
    assert not any(map(process_state, pids)) and "aborted" in str(futures[0].exception(0))


def test_a_pool_that_nobody_holds_ends(muster):
    [pid] = m.Pool(1).submit_sync(os.getpid)
    eventually(lambda: process_state(pid) is None)


def test_a_worker_may_have_a_pool_of_its_own(muster):
    def nested():
        with m.Pool(2) as inner:
            return inner.submit_sync(m.world_size)

    with m.Pool(1) as pool:
        assert pool.submit_sync(nested) == [[2, 2]]


def test_a_view_keeps_its_pool_and_can_end_it(muster):
    view = m.Pool(2).options(ranks=[1]).options(timeout=600)
    assert (view.size, view.submit_sync(m.rank)) == (1, [1])
    [pid] = view.submit_sync(os.getpid)
    view.shutdown()
    assert not process_state(pid)


def test_large_arguments_share_memory_only_with_those_that_no_worker_has_kept(pool):
    def take(data, keep):
        view = memoryview(data).cast("B")
        if keep:
            m.state.setdefault("kept", []).append(view)
        return view[-1]

    def held():
        links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        return [link for link in links if "memfd:muster" in link]

    for n in range(12):
        data = pickle.PickleBuffer(bytearray([n]) * ((2 << 20) + n % 3))
        assert set(pool.submit_sync(take, data, n % 4 == 0)) == {n}
    assert pool.submit_sync(lambda: [set(view) for view in m.state["kept"]])[0] == [{0}, {4}, {8}]
    eventually(lambda: not held())
