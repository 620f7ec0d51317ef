"""--hang-timeout."""

import os
import re
import sys

import pytest

import beds
from harness import PROGRAMS


def test_a_hang_ends_with_the_stacks_and_the_diagnosis(muster):
    program = sys.executable, PROGRAMS / "skips_barrier.py", "deadlock"
    job = muster.run("run", "-n", 3, "--hang-timeout", "2s", "--report", "report.json", *program, status=124)
    assert re.fullmatch(r"no progress for 2s: ranks 0-1 have waited \d+s in a barrier for rank 2", job.said[-1])
    assert job.said[0].startswith("rank 2 (") and "load_batch" in job.said[2]
    report = muster.report()
    assert (report["reason"], report["culprit"]["rank"], report["culprit"]["exit_code"]) == ("timeout", 2, None)


def test_a_hang_uses_a_restart(muster):
    script = "[ $MUSTER_ATTEMPT = 1 ] || exec sleep 600"
    job = muster.run("run", "-n", 2, "--hang-timeout", "1s", "--max-restarts", 1, "sh", "-c", script)
    assert job.said[-2].startswith("no progress for 1s") and job.said[-1] == "restarting (1 of 1)"


@pytest.mark.parametrize(
    "step",
    [
        "pass",
        "print(); time.sleep(0.1)",
        "open('/dev/null', 'wb', 0).write(bytes(1 << 20)); time.sleep(0.1)",
        "muster.heartbeat(); time.sleep(0.1)",
    ],
    ids=["computes", "prints", "writes", "beats"],
)
def test_one_rank_that_works_keeps_the_job_alive(muster, step):
    program = f"import time, muster\nend = time.time() + 4\nwhile muster.rank() and time.time() < end: {step}\n"
    muster.run("run", "-n", 2, "--hang-timeout", "2s", sys.executable, "-c", program + "muster.barrier()")


@pytest.mark.parametrize(
    "call", ["world.barrier()", "(world.recv if world.rank else world.send)(bytearray(1), 1 - world.rank)"]
)
def test_finished_calls_are_progress_and_a_wait_is_not(muster, call):
    script = muster.script(f"""
        import time, muster
        world = muster.world()
        for _ in range(12):
            time.sleep(0.25)
            {call}
        print("done", flush=True)
        time.sleep(600) if world.rank else world.barrier()
    """)
    assert muster.run("run", "-n", 2, "--hang-timeout", "1s", sys.executable, script, status=124).lines == ["done"] * 2


def test_once_a_program_beats_nothing_else_counts(muster, go_program):
    program = "import muster\nmuster.heartbeat()\nwhile True: pass"
    for argv in [sys.executable, "-c", program], [go_program("test/programs/straggler")]:
        job = muster.run("run", "-n", 2, "--hang-timeout", "2s", *argv, status=124)
        assert job.said[-1].startswith("no heartbeat for 2s")


def test_ranks_that_spin_in_mpi_are_caught_and_one_that_computes_is_not(muster):
    script = muster.script("""
        import time
        from mpi4py import MPI
        end = time.time() + 4
        while MPI.COMM_WORLD.rank == 1 and time.time() < end:
            pass
        if MPI.COMM_WORLD.rank == 1:
            print("computed")
            time.sleep(600)
        MPI.COMM_WORLD.Barrier()
    """)
    job = muster.run("run", "-n", 2, "--hang-timeout", "2s", beds.python("torch"), script, status=124)
    assert job.stdout == "computed\n"
    assert re.match(r"no progress for 2s: rank 0 is spinning in lib\S+; rank 1 is asleep", job.said[-1])


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        ("echo 0; echo 37", 0),
        ("echo 0, 81559; echo 0, 81559", 124),
        ("echo '[N/A]'", 0),
        ("exit 9", 0),
        ("echo '0, [N/A]'", 0),
    ],
    ids=["a_gpu_works", "no_gpu_works", "mig", "no_answer", "no_memory_of_its_own"],
)
def test_a_rank_that_spins_in_cuda_is_judged_by_the_gpus(muster, tmp_path, answer, status):
    """The driver and nvidia-smi are stand-ins."""
    source = muster.script("void synchronize(void) { for (;;); }", "cuda.c")
    muster.spawn(beds.compiler("cc", "stdio.h"), "-shared", "-fPIC", "-o", "libcuda.so.1", source).wait()
    muster.script(f"#!/bin/sh\necho >> asked\n{answer}", "nvidia-smi")
    script = muster.script(f"""
        import ctypes, os, threading, time
        threading.Thread(target=ctypes.CDLL("./libcuda.so.1").synchronize, daemon=True).start()
        while not os.path.exists("asked") or os.path.getsize("asked") < 10:  # the timeout takes 7 looks
            time.sleep({600 if status else 0.5})
    """)
    path = f"{tmp_path}:{os.environ['PATH']}"
    muster.run("run", "--hang-timeout", "2s", sys.executable, script, env={"PATH": path}, status=status)


def test_an_idle_pool_is_not_hung_but_a_stuck_task_is(muster):
    program = "import time, muster; pool = muster.Pool(); time.sleep(4); print('idled', flush=True); "
    program += "pool.submit_sync(time.sleep, 600)"
    job = muster.run("drive", "--hang-timeout", "2s", sys.executable, "-c", program, status=124)
    assert job.stdout == "idled\n"


def test_a_stream_or_a_slow_reader_is_no_hang(muster):
    program = "import time, muster; list(muster.Pool().stream(lambda: (time.sleep(0.1) for _ in range(40))))"
    streaming = muster.start("drive", "--hang-timeout", "2s", sys.executable, "-c", program)
    pipeline = "muster run --hang-timeout 2s seq 1000000 | (sleep 4; wc -l)"
    assert muster.spawn("sh", "-c", pipeline).wait().lines == ["1000000"]
    streaming.wait()
