"""driver.py NAME [JOB]: sends rounds of numbered tasks, and restarts or repairs the pool when it breaks."""

import itertools
import os
import sys
import time

import muster


def note(kind, who, attempt, text=""):
    with open("journal", "w") as journal:
        journal.write(f"{kind} {who} {attempt} {' '.join(str(text).split())[:1000]}\n")


def work(task, meet):
    rank, attempt = muster.rank(), int(os.environ["MUSTER_ATTEMPT"])
    step = muster.state[attempt] = muster.state.get(attempt, -1) + 1
    name = f"{rank}.{attempt}.{step}"
    note("task", rank, attempt, task)
    if step == 0:
        note("begin", rank, attempt, os.getpid())
        silent = [(os.POSIX_SPAWN_CLOSE, 1), (os.POSIX_SPAWN_CLOSE, 2)]
        os.posix_spawnp("sleep", ["sleep", "600"], os.environ, setsid=True, file_actions=silent)
    if name == os.environ["CHAOS_CRASH"]:
        note("crash", rank, attempt, os.getpid())
        os._exit(7)
    os.write(1, f"{name} {os.environ['CHAOS_FILL']}".encode())
    if step == 2:
        time.sleep(0.04)  # muster shows the start of a line after 30 ms
    os.write(1, f" {name}\n".encode())
    note("step", rank, attempt, step)
    if meet:
        muster.barrier()
    return attempt, step


def drive(me, job=None):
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

    pool = persist(lambda: muster.Pool(job=job))
    for number in itertools.count():
        if os.path.exists("finish"):
            break
        if (me, str(number)) == ("d0", os.environ["CHAOS_RESTART_AT"]):
            persist(restart)
        try:
            tasks = [f"{me}.{2 * number + i}" for i in range(2)]
            for task, futures in [(task, pool.submit(work, task, task == tasks[1])) for task in tasks]:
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
