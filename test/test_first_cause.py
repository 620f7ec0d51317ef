"""Waiters, late signals and restarts: the verdict keeps the first cause, and is kept."""

import os
import re
import signal
import sys

import pytest

import beds


def test_ranks_that_time_out_in_gloo_point_at_the_one_that_slept(muster):
    script = muster.script("""
        import datetime, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        group = dist.new_group(timeout=datetime.timedelta(seconds=10))
        dist.barrier()
        if dist.get_rank() == 1:
            time.sleep(600)
        dist.all_reduce(torch.ones(4), group=group)
    """)
    job = muster.run("run", "-n", 3, "--report", "report.json", beds.python("torch"), script, status=1)
    assert re.match(r"rank 1 .* kept the others waiting", job.said[0])
    assert job.said[-1] == "ranks 0,2 failed or were stopped because of it"
    assert muster.report()["culprit"]["rank"] == 1


@pytest.mark.parametrize(("absent", "culprit"), [("1", 1), ("[12]", None)])
def test_a_timeout_in_a_barrier_blames_the_absent_rank_if_there_is_one(muster, absent, culprit):
    script = f"""
        muster barrier
        case $RANK in {absent}) exec sleep 600;; 0) muster barrier --timeout 2s;; *) muster barrier;; esac
    """
    muster.run("run", "-n", 3, "--report", "report.json", "sh", "-c", script, status=124)
    assert (muster.report()["culprit"] or {}).get("rank") == culprit


def test_a_rank_that_raises_and_then_hangs_in_mpi_finalize_is_the_culprit(muster):
    script = muster.script("""
        from mpi4py import MPI
        MPI.COMM_WORLD.Barrier()
        if MPI.COMM_WORLD.rank == 1:
            raise ValueError("bad mesh")
        MPI.COMM_WORLD.Barrier()
    """)
    flags = "--hang-timeout", "3s", "--report", "report.json"
    job = muster.run("run", "-n", 2, *flags, beds.python("torch"), script, status=124)
    assert re.fullmatch(r"no progress for 3s: rank 1 printed a traceback .* \(ValueError: bad mesh\)", job.said[-1])
    assert muster.report()["culprit"]["rank"] == 1


def test_a_driver_has_its_whole_grace_though_its_workers_die_of_the_same_signal(muster):
    script = muster.script("""
        import os, signal, time, muster
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        pool = muster.Pool()
        print("workers", *pool.submit_sync(os.getpid), flush=True)
        signal.sigwait([signal.SIGTERM])
        time.sleep(2)
        print("saved")
    """)
    job = muster.start("drive", "-n", 2, "--fail-grace", "100ms", "--grace", "10m", sys.executable, script)
    [workers] = job.expect(r"^workers (.*)\n")
    for pid in job.pid, *map(int, workers.split()):
        os.kill(pid, signal.SIGTERM)
    assert "saved" in job.wait(143).lines


def test_a_signal_does_not_erase_the_failure_of_a_driver(muster):
    driver = "import muster, os, time; muster.Pool().submit(time.sleep, 600); muster.Pool(); os._exit(3)"
    job = muster.start("drive", "--fail-grace", "10m", sys.executable, "-c", driver, env={"MUSTER_LOG": "debug"})
    job.expect("type=job.Drain ")
    job.signal(signal.SIGTERM)
    assert any(line.startswith("the driver ") for line in job.wait(3).said)


def test_every_attempts_verdict_is_kept(muster):
    script = """
        [ $MUSTER_ATTEMPT = 1 ] && exec sleep 600
        [ $RANK = 1 ] && echo no disk $MUSTER_ATTEMPT >&2 && exit $((71 + MUSTER_ATTEMPT))
        exec sleep 600
    """
    flags = "--max-restarts", 2, "--hang-timeout", "2s", "--log-dir", "logs", "--report", "report.json"
    job = muster.run("run", "-n", 2, *flags, "sh", "-c", script, status=73)
    [folder] = muster.folder.glob("logs/*")
    attempts = muster.report()["attempts"]
    assert [(a["attempt"], a["exit_code"], a["reason"]) for a in attempts] == [
        (0, 71, "rank"),
        (1, 124, "timeout"),
        (2, 73, "rank"),
    ]
    for attempt in attempts:
        assert (folder / f"attempt-{attempt['attempt']}/verdict.txt").read_text().splitlines() == attempt["message"]
    assert attempts[0]["culprit"]["stderr_tail"] == "no disk 0\n"
    assert (folder / "attempt-1/stacks.txt").read_text().splitlines() == attempts[1]["stacks"] != []
    assert (folder / "verdict.txt").read_text().splitlines() == job.said[-3:]
