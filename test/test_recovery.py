"""Recovery in place, without torch."""

import signal
import socket
import sys
from pathlib import Path

import pytest

import beds
from beds.network import Network
from gangs import agents, finish
from harness import PROGRAMS, eventually

LOOP = [sys.executable, PROGRAMS / "recovers.py"]


def results(*born):
    """What the three ranks of LOOP print, if they were started in these attempts."""
    return [f"{rank} born {attempt} has 666666 666666" for rank, attempt in enumerate(born)]


def run(muster, *faults, flags=(), restarts=3, status=0):
    flags = "--max-restarts", restarts, "--report", "report.json", *flags
    return muster.run("run", "-n", 3, *flags, *LOOP, *faults, status=status)


def start(muster, *faults):
    return muster.start("run", "-n", 3, "--max-restarts", 3, "--report", "report.json", *LOOP, *faults)


def test_a_killed_rank_is_replaced_and_the_others_keep_their_state(muster):
    job = run(muster, "2.0.3=0.0.3,kill", flags=["--trace", "trace.json"])
    assert job.lines == results(0, 0, 1)
    assert "rank 2" in job.said[0] and "SIGKILL" in job.said[0]
    assert job.said[1:] == ["recovering (1 of 3): rank 2 starts again, and ranks 0-1 keep their state"]
    assert muster.report()["attempts"][0]["replaced"] == [2]
    assert "recover" in Path("trace.json").read_text()
    assert not Path("2.1.2").exists(), "the replacement repeated a step"


CASES = {
    "rank 0 dies": (["0.0.3=kill"], (1, 0, 0)),
    "before the first step": (["0.0.enter=1.0.enter,2.0.enter,kill"], (1, 0, 0)),
    "a rank raises": (["1.0.3=raise"], (0, 1, 0)),
    "a rank exits": (["1.0.3=exit"], (0, 1, 0)),
    "two die together": (["0.0.3=1.0.3,kill", "1.0.3=0.0.3,kill"], (1, 1, 0)),
    "a survivor dies in the recovery": (["0.0.3=1.0.3,kill", "1.0.3=0.1.start,kill"], (1, 1, 0)),
    "the replacement is killed as it starts": (["1.0.3=kill", "1.1.start=kill"], (0, 2, 0)),
    "the replacement dies in catch_up": (["1.0.3=kill", "1.1.copy=kill"], (0, 2, 0)),
    "others have returned": (["1.0.end=0.0.end,2.0.end,kill"], (0, 1, 0)),
    "every rank in turn": (["0.0.1=kill", "1.1.3=kill", "2.2.5=kill"], (1, 2, 3)),
}


@pytest.mark.parametrize("case", CASES)
def test_the_result_is_that_of_an_undisturbed_run(muster, case):
    faults, born = CASES[case]
    assert run(muster, *faults).lines == results(*born)


def test_a_call_that_a_dead_rank_left_waiting_does_not_bar_its_replacement(muster):
    """The leader may hear late that the dead one's connection has closed. Here it stays open, in a message to us."""
    script = muster.script("""
        import os, signal, socket, sys, threading, time, traceback, muster

        def await_file(name):
            while not os.path.exists(name):
                time.sleep(0.01)

        def die_in_the_recovery():
            await_file("0 is replaced")
            main = threading.main_thread().ident
            while "in enter" not in "".join(traceback.format_stack(sys._current_frames()[main])):
                time.sleep(0.01)
            to_test = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            to_test.connect("keep")
            socket.send_fds(to_test, [b"."], [fd for fd in range(3, 64) if os.path.exists(f"/dev/fd/{fd}")])
            os.kill(os.getpid(), signal.SIGKILL)

        @muster.recoverable
        def work():
            if os.environ["MUSTER_ATTEMPT"] != "0":
                return print("recovered")
            if muster.rank() == 1:
                threading.Thread(target=die_in_the_recovery).start()
            muster.barrier()
            if muster.rank() == 0:
                os._exit(1)
            muster.barrier()

        if os.environ["MUSTER_ATTEMPT"] != "0":
            open(f"{muster.rank()} is replaced", "x").close()
            await_file("1 is replaced")
        work()
    """)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as keep:
        keep.bind("keep")
        job = muster.run("run", "-n", 3, "--max-restarts", 1, sys.executable, script)
    assert job.lines == ["recovered"] * 3 and job.said[-1] == "rank 1 starts again too"


def test_a_rank_whose_source_dies_half_way_is_no_holder(muster):
    script = muster.script("""
        import os, signal, muster
        rank, attempt = muster.rank(), lambda: int(os.environ["MUSTER_ATTEMPT"])

        class Fuse:
            load_state_dict = id

            def state_dict(self):
                if (rank, attempt()) == (0, 1):
                    os.kill(int(open("source").read()), signal.SIGKILL)
                return {}

        first, second = bytearray(1), bytearray(20_000_000)

        @muster.recoverable
        def train():
            if rank == 1:
                print(os.getpid(), file=open("source", "w"), flush=True)
            muster.catch_up(0, first, Fuse(), second)  # the step tells nothing
            if attempt() == 0:
                first[0] = second[-1] = 9
                muster.barrier()
                rank or os._exit(1)
            muster.barrier()

        train()
        print(first[0], second[-1])
    """)
    assert muster.run("run", "-n", 3, "--max-restarts", 3, sys.executable, script).lines == ["9 9"] * 3
    job = muster.run("run", "-n", 2, "--max-restarts", 3, sys.executable, script)
    assert job.lines == ["0 0"] * 2 and "no rank is left that holds the state of rank 0" in job.stderr
    assert "restarting" in job.said[-1]


def test_a_survivor_that_does_not_come_back_is_replaced_too(muster):
    job = run(muster, "0.0.3=sleep", "1.0.3=0.0.3,kill", flags=["--grace", "3s"])
    assert job.lines == [*results(1, 1, 0), "asleep"]
    assert "rank 0 did not come back within 3s, and starts again too" in job.said


def test_the_rank_that_hangs_is_replaced(muster):
    job = run(muster, "1.0.3=sleep", flags=["--hang-timeout", "4s"])
    assert job.lines == [*results(0, 1, 0), "asleep"] and "no progress" in job.stderr


def test_a_replacement_that_cannot_start_brings_a_whole_restart(muster):
    job = run(muster, "1.0.3=kill", "1.1.start=raise")
    assert job.lines == results(2, 2, 2) and "ended before it came to the recoverable function" in job.stderr


def test_a_death_outside_the_function_brings_a_whole_restart(muster):
    job = run(muster, "0.0.start=sleep", "1.0.enter=0.0.start,kill")
    assert set(job.lines) - {"asleep"} == set(results(1, 1, 1)) and "not in a recoverable function" in job.stderr


def test_an_mpi_world_restarts_whole(muster):
    script = muster.script("""
        import os, muster
        from mpi4py import MPI
        born = os.environ["MUSTER_ATTEMPT"]

        @muster.recoverable
        def meet():
            muster.barrier()
            (MPI.COMM_WORLD.rank, born) == (1, "0") and os._exit(1)

        meet()
        print("born", born)
    """)
    job = muster.run("run", "-n", 2, "--max-restarts", 1, beds.python("torch"), script)
    assert job.lines == ["born 1"] * 2 and any("MPI" in line for line in job.said)


@pytest.mark.parametrize("late", [False, True], ids=["waiting", "late"])
def test_no_rank_goes_past_the_function_when_the_attempt_restarts_whole(muster, late):
    script = muster.script(f"""
        import os, signal, muster
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        born = os.environ["MUSTER_ATTEMPT"]

        @muster.recoverable
        def work():
            muster.barrier()
            if born == "0" and muster.rank() == 1:
                os._exit(1)
            if born == "0" and {late}:
                signal.sigwait([signal.SIGTERM])

        work()
        print("born", born)
    """)
    job = muster.run("run", "-n", 2, "--max-restarts", 1, "--torch-store", "rank0", sys.executable, script)
    assert job.lines == ["born 1"] * 2
    assert job.said[0].startswith("rank 1 ") and "the attempt has failed" in job.stderr


def test_the_budget_runs_out(muster):
    job = run(muster, "0.0.1=kill", "1.1.3=raise", restarts=1, status=1)
    assert job.lines == [] and muster.report()["culprit"]["rank"] == 1
    assert "ValueError: loss is NaN" in muster.report()["message"]


def test_a_signal_ends_a_recovery(muster):
    job = start(muster, "1.0.3=kill", "1.1.start=sleep")
    job.expect("asleep")
    job.signal(signal.SIGTERM)
    assert job.wait(143).lines == ["asleep"]
    eventually(lambda: not muster.processes())


def test_across_machines(muster):
    with Network() as net:
        running = agents(muster, net, "run", "-n", 3, "--max-restarts", 3, *LOOP, "0.0.1=kill", "1.1.3=kill", nodes=3)
        assert finish(running) == results(1, 2, 0)


def test_without_a_job_or_a_budget_the_function_is_just_called(muster):
    assert muster.spawn(sys.executable, "-c", ALONE).wait().stdout == "(5, 3)\n"
    assert run(muster, restarts=0).lines == results(0, 0, 0)


ALONE = """
import muster
inner = muster.recoverable(lambda x: (x, muster.catch_up(3, {})))
print(muster.recoverable(inner)(x=5))
"""


def test_in_go(muster, go_program):
    job = muster.run("run", "-n", 3, "--max-restarts", 2, go_program("test/programs/recovers_go"))
    assert job.lines == ["0 born 1 has 666666", "1 born 0 has 666666", "2 born 2 has 666666"]


def test_waits_for_other_survivors_are_woken(muster):
    script = muster.script("""
        import os, muster

        @muster.recoverable
        def wait():
            rank, world = muster.rank(), muster.world()
            if os.environ["MUSTER_ATTEMPT"] == "0":
                try:
                    world.barrier()
                    rank == 3 and os._exit(1)
                    muster.barrier() if rank == 2 else world.recv(bytearray(1), 1 - rank)
                except muster.RankDied as error:
                    print(rank, "lost", error.rank)
                    raise

        wait()
    """)
    assert muster.run("run", "-n", 4, "--max-restarts", 1, sys.executable, script).lines == [
        f"{rank} lost 3" for rank in range(3)
    ]


@pytest.mark.parametrize(
    ("steps", "dies", "says"),
    [
        ("[5, 5, 4, 5]", [3], "rank 2 is held only as of step 4"),
        ("[5, 5, 5, 5]", [2, 3], "no rank is left that holds the state of rank 2"),
    ],
)
def test_replica_groups_that_cannot_reach_one_step_restart_whole(muster, steps, dies, says):
    script = muster.script(f"""
        import os, muster
        rank, step, born = muster.rank(), 0, os.environ["MUSTER_ATTEMPT"]

        @muster.recoverable
        def train():
            global step
            step = muster.catch_up(step, {{}}, group=muster.mesh(shard=2, replica=2)["replica"])
            if os.environ["MUSTER_ATTEMPT"] == "0":
                step = {steps}[rank]
                try:
                    muster.barrier()
                finally:
                    rank in {dies} and os._exit(1)

        train()
        print(born, step)
    """)
    job = muster.run("run", "-n", 4, "--max-restarts", 2, sys.executable, script)
    assert job.lines == ["2 0"] * 4 and job.expect(says)


def test_catch_up_fills_in_place_and_only_those_behind(muster):
    script = muster.script("""
        import collections, resource, muster, numpy as np, pytest
        rank = muster.rank()
        step = [7, 6, 7][rank]

        class Counter:
            def state_dict(self):
                return vars(self).copy()

            def load_state_dict(self, state):
                vars(self).update(state)

        large, strided, counter = np.full(100_000_000, step, np.uint8), np.full((3, 4), step).T, Counter()
        inner, counter.count = np.full((), step), step
        mixed = {"inner": inner, "counter": counter, "resized": np.ones(step), step: [bytearray(step), (step, "a")]}
        mixed |= {"dates": np.full(2, step, "M8[D]"), "objects": np.array([step, None]), "empty": np.ones((0, 2))}
        tally = collections.Counter(a=step)
        muster.world().barrier()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        step = muster.catch_up(step, large, strided, mixed)
        step = muster.catch_up(step, tally)  # which is behind too, though the step no longer shows it
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak < 40_000
        assert step == large.min() == large.max() == strided.min() == inner == counter.count == tally["a"] == 7
        assert mixed["inner"] is inner and mixed["counter"] is counter and mixed["resized"].shape == (7,)
        assert 6 not in mixed and mixed[7] == [bytearray(7), (7, "a")] and mixed["objects"][0] == 7
        assert mixed["dates"][1] == np.datetime64(7, "D")

        muster.catch_up(8, own := {"rank": rank})
        assert own == {"rank": rank}
        with pytest.raises(TypeError, match="type float in place"):
            muster.catch_up(9, 1.5)
        with pytest.raises(ValueError, match="must have this rank"):
            muster.catch_up(9, group=[(rank + 1) % 3])
        with pytest.raises(TypeError, match="does its work when called"):
            muster.recoverable(lambda: (yield))
        try:
            muster.catch_up(9 + bool(rank), np.ones(2 + rank))
        except muster.Error as error:
            print(error)
    """)
    assert muster.run("run", "-n", 3, sys.executable, script).lines == [
        "catch_up cannot fill object 1 of rank 0 in place: it differs in type or shape from that of rank 1"
    ]


def test_a_survivor_is_no_larger_after_200_recoveries(muster):
    script = muster.script("""
        import os, muster
        state, usage = {}, {}

        @muster.recoverable
        def train():
            attempt = int(os.environ["MUSTER_ATTEMPT"])
            muster.catch_up(0, state)
            muster.world().all_reduce(bytearray(1 << 20))
            pages = int(open("/proc/self/statm").read().split()[1])
            usage[attempt] = len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), pages
            muster.barrier()
            if muster.rank() and attempt < 200:
                os._exit(1)

        train()
        muster.rank() or print(*usage[50], *usage[200])
    """)
    job = muster.run("run", "-n", 2, "--max-restarts", 200, sys.executable, "-S", script, timeout=280)
    files, threads, pages, later_files, later_threads, later_pages = map(int, job.stdout.split())
    assert later_files <= files and later_threads <= threads + 4 and later_pages <= pages + 2000  # Go pools threads
