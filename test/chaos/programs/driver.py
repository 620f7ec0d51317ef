"""driver.py NAME [JOB ROLE]: sends rounds of numbered tasks, and restarts or repairs the pool when it breaks."""

import asyncio
import itertools
import os
import sys
import time

from journal import note, take_step, whoami

import muster


def work(task, meet=False):
    rank, attempt = whoami()
    step = muster.state[attempt] = muster.state.get(attempt, -1) + 1
    note("task", rank, attempt, task)
    take_step(step)
    if meet:
        muster.barrier()
    return attempt, step


async def linger(task):
    """Overlaps with the next task, and ends before it on some ranks and after it on others."""
    result = work(task)
    await asyncio.sleep(muster.rank() % 3 * 0.03)
    return result


def drive(me, job=None, role=None):
    def failed(error):
        last_line = str(error).splitlines()[-1]
        note("error", me, 0, last_line if isinstance(error, muster.TaskError) else error)

    def persist(action):
        for _ in range(3):
            try:
                return action()
            except muster.Error as error:
                failed(error)
        sys.exit(3)

    def restart():
        note("restart", me, 0)
        pool.restart()

    def repair():
        note("repair", me, 0)
        pool.repair()

    pool = persist(lambda: muster.Pool(job=job, role=role or None))
    for number in itertools.count():
        if os.path.exists("finish"):
            break
        if (me, str(number)) == ("d0", os.environ["CHAOS_RESTART_AT"]):
            persist(restart)
        try:
            tasks = [f"{me}.{2 * number + i}" for i in range(2)]
            first = pool.submit(linger if os.environ["CHAOS_OVERLAP"] else work, tasks[0])
            for task, futures in zip(tasks, [first, pool.submit(work, tasks[1], meet=True)], strict=True):
                attempts, steps = zip(*(future.result() for future in futures), strict=True)
                note("result", me, attempts[0], " ".join([task, *map(str, steps)]))
        except muster.Error as error:
            failed(error)
            if isinstance(error, muster.RankDied) or "restarted" not in str(error):
                persist(repair if os.environ["CHAOS_IN_PLACE"] else restart)
        time.sleep(
            0.01 if number < 3 else 0.15 if me == "d0" else 0.35
        )  # so that one is often idle while the other acts
    note("done", me, 0)


drive(*sys.argv[1:])
