"""A pool when its tasks, its workers or its driver fail."""

import ctypes
import os
import signal
import sys
import threading
import time
from pathlib import Path

import cloudpickle
import pytest

import muster as m
from harness import eventually, process_state

cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture
def pool(muster):
    pool = m.Pool(4)
    pool.submit_sync(lambda: m.state.update(kept=m.rank()))
    yield pool
    pool.abort()


def intact(pool):
    return pool.submit_sync(lambda: (m.barrier(), m.state.get("kept"))[1]) == [0, 1, 2, 3]


def test_a_killed_worker_breaks_the_pool_until_a_restart(pool):
    pids = pool.submit_sync(os.getpid)
    running, queued = pool.submit(time.sleep, 600), pool.submit(int)
    os.kill(pids[2], signal.SIGKILL)
    for future in running + queued:
        error = future.exception()
        assert isinstance(error, m.RankDied) and (error.rank, error.exit_code) == (2, 137)
    with pytest.raises(m.RankDied, match=r"until it is restarted: rank 2 .* SIGKILL"):
        pool.submit_sync(int)
    pool.restart()
    assert pool.submit_sync(lambda: (m.barrier(), dict(m.state))[1]) == [{}] * 4
    assert not any(map(process_state, pids))


def test_a_crash_brings_its_last_words(pool):
    with pytest.raises(m.RankDied, match=r"rank 1 .*SIGSEGV.*\nabout to crash"):
        pool.options(ranks=[1]).submit_sync(lambda: (print("about to crash", file=sys.stderr), ctypes.string_at(0)))


def test_an_error_reaches_the_caller_and_releases_the_barrier(pool):
    def step():
        if m.rank() == 3:
            raise ValueError("loss is NaN")
        m.barrier()

    for _ in range(20):
        with pytest.raises(m.TaskError, match=r"(?s)rank 3:.*in step\n.*ValueError: loss is NaN") as caught:
            pool.submit_sync(step)
        assert caught.value.rank == 3 and isinstance(caught.value.__cause__, ValueError)
    assert all("lost rank 3" in str(future.exception()) for future in pool.submit(step)[:3])
    assert intact(pool)


def test_a_result_is_sent_before_the_tasks_collectives_are_ended(pool):
    """As in Go. Otherwise the errors that a rank's failure causes could overtake it."""

    def fail():
        m._job.on_task.append(lambda number: number or eventually(Path("go").exists))
        raise KeyError

    with pytest.raises(m.TaskError, match="KeyError"):
        pool.options(timeout=60).submit_sync(fail)
    Path("go").touch()
    assert intact(pool)


def test_a_rank_that_skips_a_barrier_is_named(pool):
    with pytest.raises(m.TaskError, match="lost rank 1, which has left task"):
        pool.submit_sync(lambda: m.rank() == 1 or m.barrier())
    assert intact(pool)


def test_stuck_ranks_are_named_and_block_neither_restart_nor_exit(pool):
    def step():
        if m.rank() == 3:
            raise ValueError
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGTERM})
        ctypes.PyDLL(None).sleep(600)  # in native code, with the GIL held

    futures = pool.submit(step)
    assert isinstance(futures[3].exception(), m.TaskError) and not futures[0].done()
    with pytest.raises(m.Timeout, match="ranks 0-2 are stuck in task step, which failed on rank 3") as caught:
        pool.submit_sync(lambda: m.state.clear())
    assert caught.value.ranks == futures[0].exception().ranks == [0, 1, 2]
    assert pool.options(ranks=[3]).submit_sync(lambda: m.state["kept"]) == [3]
    pool.restart()
    with pytest.raises(m.TaskError):
        pool.submit_sync(step)
    pool.shutdown()


def spin():
    while m.rank() != 0:
        try:
            pass
        except Exception:
            pass


@pytest.mark.parametrize("endless", [spin, lambda: m.rank() and time.sleep(600), lambda: m.rank() and m.barrier()])
def test_a_timeout_interrupts_and_state_survives(pool, endless):
    with pytest.raises(m.Timeout) as caught:
        pool.options(ranks=[1, 2], timeout=0.3).submit_sync(endless)
    assert caught.value.ranks == [1, 2] and intact(pool)


def test_a_task_that_times_out_in_the_queue_never_runs(pool):
    first = pool.submit(lambda: eventually(Path("go").exists))
    with pytest.raises(m.Timeout, match="before it began"):
        pool.options(timeout=0.05).submit_sync(lambda: m.state.clear())
    Path("go").touch()
    assert all(future.result() for future in first) and intact(pool)


class Picky(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} and {b}")


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def throw(error):
    raise error


def test_what_cannot_be_pickled_fails_that_call_alone(pool):
    with pytest.raises(TypeError, match="pickle"):
        pool.submit_sync(print, threading.Lock())
    for task, says in [
        (threading.Lock, "cannot pickle"),
        (Unloadable, "cannot be unpickled"),
        (lambda x=Unloadable(): x, "no number"),  # noqa: B008
        (lambda: throw(Picky(1, 2)), "Picky: 1 and 2"),
        (lambda: throw(ValueError(threading.Lock())), "ValueError"),
        (lambda: sys.exit(3), "SystemExit: 3"),
    ]:
        with pytest.raises(m.TaskError, match=says):
            pool.submit_sync(task)
    assert intact(pool)


@pytest.mark.parametrize(
    ("trouble", "kind", "timeout"), [("os._exit(4)", m.RankDied, 60), ("time.sleep(600)", m.Timeout, 3)]
)
def test_a_worker_that_does_not_start_is_named_with_its_stderr(muster, trouble, kind, timeout):
    site = f"import os, sys, time\nif os.environ['RANK'] == '1': print('no licence', file=sys.stderr); {trouble}"
    muster.script(site, "sitecustomize.py")
    with pytest.raises(kind, match=r"rank 1 .*\nno licence"):
        m.Pool(2, env={"PYTHONPATH": str(muster.folder)}, start_timeout=timeout)


def test_forks_do_not_break_the_pool(pool):
    def fork():
        if pid := os.fork():
            return os.waitpid(pid, 0)[1]

    assert pool.submit_sync(fork) == [0] * 4
    if (pid := os.fork()) == 0:
        try:
            pool.submit_sync(int)
        except m.Error:
            pool.shutdown()
            os._exit(0)
        os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0 and intact(pool)


def test_a_workers_fork_does_not_hide_its_death(pool):
    with pytest.raises(m.RankDied):
        pool.options(ranks=[0]).submit_sync(lambda: os._exit(1) if ctypes.CDLL(None).fork() else time.sleep(600))


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"])
def test_a_killed_driver_takes_its_pool_along_though_its_fork_lives(muster, fork):
    script = muster.script(f"""
        import ctypes, os, time, muster
        pool = muster.Pool(2)
        workers = pool.submit_sync(os.getpid)
        pool.submit(time.sleep, 600)
        if child := {fork}():
            print(child, *workers, flush=True)
        time.sleep(600)
    """)
    driver = muster.spawn(sys.executable, script)
    [(child, *workers)] = driver.expect(r"^(\d+) (\d+) (\d+)\n")
    driver.signal(signal.SIGKILL)
    eventually(lambda: muster.processes() == [int(child)])
    assert not any(map(process_state, workers))
    os.kill(int(child), signal.SIGKILL)


def test_ctrl_c_interrupts_a_call_and_then_the_exit(muster):
    script = muster.script("""
        import time, muster
        pool = muster.Pool(2)
        try:
            pool.submit_sync(lambda: (muster.state.update(a=1), print("busy"), time.sleep(600)))
        except KeyboardInterrupt:
            print(pool.submit_sync(lambda: muster.state["a"]))
        pool.submit(lambda: (print("again"), time.sleep(600)))
        time.sleep(600)
    """)
    driver = muster.spawn(sys.executable, script, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    for word in "busy", "again":
        driver.expect(word, 2)
        driver.signal(signal.SIGINT)
    assert "[1, 1]" in driver.wait(-signal.SIGINT).stdout


def test_a_barrier_in_a_task_for_some_ranks_is_no_hang(pool):
    with pytest.raises(m.TaskError, match="does not run on rank 1"):
        pool.options(ranks=[0]).submit_sync(m.barrier)
    assert intact(pool)
