"""asyncio in the driver, and `async def` tasks that overlap in the workers."""

import array
import asyncio
import itertools
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import cloudpickle
import pytest

import muster as m
from harness import PATIENCE, eventually

cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture
def pool(muster):
    pool = m.Pool(2)
    yield pool
    pool.abort()


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def wait_for_file(name):
    Path(f"began{m.rank()}").touch()
    while not os.path.exists(name):
        time.sleep(0.01)


async def meet(count, value):
    """Returns only once `count` of these are under way."""
    arrived, all_here = m.state.setdefault("meeting", ([], asyncio.Event()))
    arrived.append(value)
    if len(arrived) == count:
        all_here.set()
    await all_here.wait()
    if value == "bad":
        raise KeyError(value)
    return value


async def forever(name):
    try:
        Path(f"began{m.rank()}").touch()
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        m.state[name] = "cancelled"
        raise


def count():
    try:
        yield from itertools.count()
    finally:
        m.state["ended"] = True


async def count_async():
    try:
        for n in itertools.count():
            yield n
    finally:
        m.state["ended"] = True


def began():
    return os.path.exists("began0") and os.path.exists("began1")


def test_calls_past_a_full_queue_need_no_threads_and_keep_their_order(pool):
    async def main():
        threads = threading.active_count()
        first = asyncio.create_task(pool.submit_async(wait_for_file, "go"))
        note = lambda n: m.state.setdefault("seen", []).append(n)  # noqa: E731
        calls = [asyncio.create_task(pool.submit_async(note, n)) for n in range(1200)]
        await until(lambda: "1024 unfinished (wait_for_file, ...)" in repr(pool))
        assert threading.active_count() <= threads + 1
        for n in 1100, 1023, 900:  # not yet written, waiting for room, and queued
            calls[n].cancel()
        await asyncio.wait([calls[900], calls[1023], calls[1100]])
        Path("go").touch()
        await asyncio.wait([first, *calls])

    run(main())
    assert pool.submit_sync(lambda: m.state["seen"]) == [[n for n in range(1200) if n not in (900, 1023, 1100)]] * 2


def test_the_loop_runs_on_while_the_agent_reads_nothing(pool):
    agent = pool._session._agent._process.pid

    async def main():
        os.kill(agent, signal.SIGSTOP)
        try:
            sizes = [60_000] * 50 + [64 << 20]
            calls = asyncio.gather(*(pool.submit_async(len, bytes(size)) for size in sizes))
            await asyncio.sleep(0.2)
        finally:
            os.kill(agent, signal.SIGCONT)
        assert await calls == [[size, size] for size in sizes]

    run(main())


def test_errors_and_cancelling(pool):
    async def main():
        with pytest.raises(m.TaskError, match="ZeroDivisionError"):
            await pool.submit_async(lambda: 1 / 0)
        with pytest.raises(TypeError, match="pickle"):
            await pool.submit_async(len, threading.Lock())
        call = asyncio.create_task(pool.submit_async(wait_for_file, "never"))
        await until(began)
        call.cancel()
        assert await pool.submit_async(m.rank) == [0, 1]
        pool.shutdown()
        with pytest.raises(m.Error, match="shut down"):
            await pool.submit_async(m.rank)

    run(main())


@pytest.mark.parametrize("generator", [count, count_async])
@pytest.mark.parametrize("how", ["break", "cancel", "close"])
def test_leaving_an_async_for_ends_the_generator(pool, generator, how):
    one = pool.options(ranks=[1])
    stream, seen = one.stream(generator), []

    async def read():
        async for item in stream:
            seen.append(item)
            if how == "break" and len(seen) == 3:
                break

    async def main():
        reader = asyncio.create_task(read())
        await until(lambda: len(seen) >= 3)
        if how == "cancel":
            reader.cancel()
        elif how == "close":
            await asyncio.to_thread(stream.close)
        await asyncio.wait([reader])
        assert reader.cancelled() if how == "cancel" else reader.result() is None

    run(main())
    assert seen[:3] == [(1, 0), (1, 1), (1, 2)]
    eventually(lambda: one.submit_sync(lambda: m.state.get("ended")) == [True])


def test_tasks_overlap_and_each_has_its_own_end(pool):
    async def main():
        values = [*range(100), "bad"]
        late = asyncio.create_task(pool.options(timeout=1).submit_async(forever, "late"))
        dropped = asyncio.create_task(pool.submit_async(forever, "dropped"))
        calls = [pool.submit_async(meet, len(values), value) for value in values]
        *results, error = await asyncio.gather(*calls, return_exceptions=True)
        assert results == [[n, n] for n in range(100)] and isinstance(error.__cause__, KeyError)
        assert "in meet" in str(error) and "overlap.py" not in str(error)
        assert await pool.submit_async(lambda: m.state["meeting"][0]) == [values] * 2
        assert await pool.submit_async(lambda: asyncio.run(asyncio.sleep(0, "own loop"))) == ["own loop"] * 2
        with pytest.raises(m.Timeout):
            await late
        assert await pool.submit_async(lambda: m.state.get("dropped")) == [None, None]
        dropped.cancel()

    run(main())
    eventually(
        lambda: pool.submit_sync(lambda: [m.state.get("late"), m.state.get("dropped")]) == [["cancelled"] * 2] * 2
    )


def test_unread_async_streams_hold_up_nothing(pool):
    streams = [pool.options(ranks=[0]).stream(count_async) for _ in range(100)]
    for n in range(3):
        assert [next(stream) for stream in streams] == [(0, n)] * 100
        assert list(pool.options(ranks=[0]).stream(range, 2)) == [(0, 0), (0, 1)]


def test_a_cancelled_task_that_keeps_the_loop_is_interrupted(pool):
    async def block():
        await asyncio.sleep(0)
        time.sleep(1000)

    other = pool.submit(meet, 2, "other")
    with pytest.raises(m.Timeout):
        pool.options(timeout=0.5).submit_sync(block)
    assert pool.submit_sync(meet, 2, "next") == ["next"] * 2
    assert [future.result() for future in other] == ["other"] * 2


def total(n):
    data = array.array("q", [n])
    m.world().all_reduce(data)
    return data[0]


def test_collectives_work_until_a_task_first_waits(pool):
    async def early(n):
        result = total(n)
        m.barrier()
        await asyncio.sleep(0.01 * ((n + m.rank()) % 3))
        return result

    async def late(how):
        await asyncio.sleep(0)
        if how == "thread":
            await asyncio.get_running_loop().run_in_executor(None, total, 1)
        m.barrier() if how == "barrier" else total(1)

    async def on_one_rank():
        if m.rank():
            await asyncio.sleep(0)
        total(1)

    futures = [pool.submit(early if n % 3 else total, n) for n in range(30)]
    assert [[future.result() for future in each] for each in futures] == [[2 * n] * 2 for n in range(30)]
    for task in (late, "here"), (late, "thread"), (late, "barrier"), (on_one_rank,):
        with pytest.raises(m.TaskError, match="only until it first waits"):
            pool.submit_sync(*task)
    assert pool.submit_sync(total, 2) == [4, 4]


TALKER = """
import asyncio, sys, muster
async def talk(name):
    here = muster.state.setdefault("here", set())
    here.add(name)
    while len(here) < 2:
        await asyncio.sleep(0.01)
    for n in range(20):
        print(name, n)
        await asyncio.sleep(0.005)
muster.Pool(job="shared").submit_sync(talk, sys.argv[1])
"""


def test_each_driver_gets_what_its_own_task_prints(muster):
    served = muster.start("serve", "-n", 1, "--name", "shared")
    eventually(lambda: "shared" in muster.run("ps").stdout)
    drivers = {name: muster.spawn(sys.executable, "-c", TALKER, name) for name in ("ann", "bob")}
    for name, driver in drivers.items():
        assert [line.split()[-2:] for line in driver.wait().stdout.splitlines()] == [[name, str(n)] for n in range(20)]
    muster.run("stop", "shared")
    served.wait()


def test_one_tasks_result_does_not_tear_the_line_of_another(muster):
    driver = muster.script("""
        import asyncio, os, muster

        async def begin_a_line():
            print("begun", end="")
            muster.state["rest"] = asyncio.Event()
            await muster.state["rest"].wait()
            print(" and ended")

        def speak():
            print("other")
            open("spoken", "x").close()

        async def end_the_line():
            while not os.path.exists("spoken"):
                await asyncio.sleep(0.01)
            muster.state["rest"].set()

        with muster.Pool(2) as pool:
            first, second = pool.options(ranks=[0]), pool.options(ranks=[1])
            first.submit(begin_a_line)
            first.submit_sync(int)
            second.submit(speak)
            first.submit_sync(end_the_line)
    """)
    job = muster.spawn(sys.executable, driver).wait()
    assert job.lines == ["[0] begun and ended", "[1] other"]


def test_a_death_ends_the_overlapping_tasks_that_need_the_rank_and_no_others(pool):
    survivor, doomed = pool.options(ranks=[0]).submit(meet, 2, "kept"), pool.submit(forever, "doomed")
    os.kill(pool.submit_sync(os.getpid)[1], signal.SIGKILL)
    assert isinstance(doomed[0].exception(), m.RankDied) and "rank 1 has died" in repr(pool)
    assert pool.repair() == [1] and "died" not in repr(pool)
    assert pool.options(ranks=[0]).submit_sync(meet, 2, "new") == ["new"] and survivor[0].result() == "kept"
    eventually(lambda: pool.submit_sync(lambda: m.state.get("doomed")) == ["cancelled", None])
    assert next(pool.options(ranks=[0]).stream(count_async)) == (0, 0)


def test_a_worker_with_a_loop_sleeps_when_idle(pool):
    def wake_ups(pid):
        lines = [line for task in Path(f"/proc/{pid}/task").glob("*/status") for line in task.read_text().splitlines()]
        return sum(int(line.split()[1]) for line in lines if "ctxt_switches" in line)

    def sleeps():
        before = wake_ups(pid)
        time.sleep(1.2)
        return wake_ups(pid) == before

    with pytest.raises(m.Timeout):
        pool.options(timeout=0.5).submit_sync(forever, "x")
    pid = pool.submit_sync(os.getpid)[0]
    eventually(sleeps)


def test_status_shows_a_task_that_overlaps(muster):
    driver = muster.script("""
        import asyncio, muster

        async def patient():
            await asyncio.Event().wait()

        pool = muster.Pool()
        [waiting] = pool.submit(patient)
        pool.submit_sync(print, "passed")
        waiting.result()
    """)
    muster.start("drive", "-n", 1, sys.executable, driver).expect("passed")
    assert json.loads(muster.run("status", "--json").stdout)["ranks"][0]["task"] == "patient"
