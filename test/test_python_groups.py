"""Python's groups, through the C library."""

import os
import shutil
import signal
import sys
import time

import numpy as np
import pytest

import muster as library
from harness import PROGRAMS, REPOSITORY, reserved_port


@pytest.mark.parametrize(("size", "env"), [(1, {}), (3, {}), (4, {"MUSTER_TRANSPORT": "tcp", "MUSTER_ENCRYPT": 1})])
def test_every_collective(muster, size, env):
    assert muster.run("run", "-n", size, sys.executable, PROGRAMS / "collectives.py", env=env).lines == ["ok"] * size


def test_go_and_python_ranks_share_a_job(muster, go_program):
    python = muster.script("""
        import array, muster
        world = muster.world()
        groups = world, world.split("half", world.rank % 2), muster.mesh(pp=2, tp=2)["tp"]
        sums = [array.array("f", [world.rank]) for _ in groups]
        for group, data in zip(groups, sums):
            group.all_reduce(data)
        print(world.rank, *(int(data[0]) for data in sums))
    """)
    either = (
        f"case $RANK in 0|3) exec {sys.executable} {python};; *) exec {go_program('test/programs/gogroups')};; esac"
    )
    assert muster.run("run", "-n", 4, "sh", "-c", either).lines == ["0 6 2 1", "1 6 4 1", "2 6 2 5", "3 6 4 5"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_with_no_launcher_join_twice(muster, method):
    script = muster.script("""
        import array, multiprocessing, sys, muster

        def main(rank, addresses):
            muster.release()
            for address in addresses:
                muster.init(rank, 3, address)
                world, data = muster.world(), array.array("i", [rank])
                world.all_reduce(data)
                muster.barrier()
                muster.release()
                muster.release()
                assert data[0] == 3
                for call, words in (muster.barrier, "init()"), (muster.world, "init()"), (world.barrier, "ended"):
                    try:
                        call()
                        sys.exit(f"{call} worked after release")
                    except muster.Error as error:
                        assert words in str(error), error

        if __name__ == "__main__":
            context = multiprocessing.get_context(sys.argv[1])
            children = [context.Process(target=main, args=(rank, sys.argv[2:])) for rank in (2, 1, 0)]
            for child in children:
                child.start()
            print([child.join() or child.exitcode for child in children])
    """)
    with reserved_port() as port:
        run = muster.spawn(sys.executable, script, method, f"127.0.0.1:{port}", f"tcp://127.0.0.1:{port}").wait()
    assert (run.stdout, run.stderr) == ("[0, 0, 0]\n", "")


def test_a_forked_child_is_refused_and_harms_nothing(muster):
    script = muster.script("""
        import os, sys, muster
        world = muster.world()
        world.barrier()
        if os.fork() == 0:
            for call in world.barrier, lambda: muster.world().barrier(), lambda: muster.mesh(tp=2):
                try:
                    call()
                except muster.Error as error:
                    print("forked" in str(error))
            muster.barrier()
            muster.release()
            sys.exit()
        assert os.wait()[1] == 0
        world.barrier()
    """)
    assert muster.run("run", "-n", 2, sys.executable, script).lines == ["True"] * 6


def test_ctrl_c_ends_a_wait_and_other_threads_run_meanwhile(muster):
    script = muster.script("""
        import os, sys, threading, time, muster
        world = muster.world()
        world.barrier()
        if world.rank == 1:
            muster.barrier()
            sys.exit()

        def report():
            while sys._current_frames()[threading.main_thread().ident].f_code.co_name != "_run":
                time.sleep(0.01)
            print("waiting", os.getpid())

        threading.Thread(target=report).start()
        try:
            world.barrier()
        except KeyboardInterrupt:
            print("interrupted")
        muster.barrier()
    """)
    job = muster.start("run", "-n", 2, sys.executable, script)
    os.kill(int(*job.expect(r"waiting (\d+)")), signal.SIGINT)
    assert "interrupted" in job.wait().stdout


def test_a_killed_rank_is_named_by_its_peers_and_the_verdict(muster):
    script = muster.script("""
        import os, signal, muster
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        world = muster.world()
        world.barrier()
        if world.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            world.barrier()
        except muster.RankDied as error:
            print(error.rank)
            raise
    """)
    job = muster.run("run", "-n", 3, "--report", "report.json", sys.executable, script, status=137)
    assert job.lines == ["1", "1"]
    assert muster.report()["culprit"]["rank"] == 1


def test_a_thread_in_a_collective_does_not_hold_up_the_exit(muster):
    script = muster.script("""
        import threading, muster
        world = muster.world()
        threading.Thread(target=world.recv, args=(bytearray(1), 1 - world.rank), daemon=True).start()
        world.barrier()
    """)
    muster.run("run", "-n", 2, sys.executable, script)


def test_groups_work_again_after_a_task_that_failed(muster):
    def count(absence=None):
        if library.rank() == 1 and absence:
            return absence()
        data = np.ones(1)
        library.mesh(tp=3)["tp"].all_reduce(data)
        return data[0]

    def fail():
        raise ValueError("no luck")

    with library.Pool(3) as pool:
        # In the first round, rank 1 has never loaded the library.
        with pytest.raises(library.TaskError, match="lost rank 1"):
            pool.submit_sync(count, lambda: None)
        with pytest.raises(library.TaskError, match="no luck"):
            pool.submit_sync(count, fail)
        assert pool.submit_sync(count) == [3] * 3

        with pytest.raises(library.TaskError, match="lost rank 1"):
            pool.submit_sync(count, lambda: None)
        with pytest.raises(library.TaskError, match="no luck"):
            pool.submit_sync(count, fail)
        with pytest.raises(library.Timeout):
            pool.options(timeout=0.3).submit_sync(count, signal.pause)
        with pytest.raises(library.TaskError, match="does not run on rank 1"):
            pool.options(ranks=[0, 2]).submit_sync(count)
        assert pool.submit_sync(count) == [3] * 3
        assert pool.submit_sync(lambda: library.group("tp").rank) == [0, 1, 2]


def test_without_the_library_only_collectives_are_missing(muster):
    ignore = shutil.ignore_patterns("libmuster.*")
    shutil.copytree(REPOSITORY / "python/muster", muster.folder / "plain/muster", ignore=ignore)
    program = "import muster; muster.init(); muster.barrier(); print('met'); muster.world()"
    run = muster.spawn(sys.executable, "-c", program, env={"PYTHONPATH": muster.folder / "plain"}).wait(1)
    assert run.stdout == "met\n"
    assert "C compiler" in run.stderr


def test_a_rank_that_comes_late_and_then_leaves_its_task_fails_nobody(muster):
    def step():
        world = library.world()
        if world.rank == 1:
            time.sleep(1.3)  # until the others have told the leader for whom they wait
        world.barrier()
        if rest := world.subgroup("rest", [0, 2]):
            time.sleep(0.1)  # until the leader has had its say
            rest.barrier()
        return world.rank

    with library.Pool(3) as pool:
        for _ in range(3):
            assert pool.submit_sync(step) == [0, 1, 2]


def test_closed_groups_free_their_memory(muster):
    script = muster.script("""
        import os, muster

        def churn(first, last):
            for i in range(first, last):
                group = muster.world().subgroup(f"g{i}" if i % 4 else "again", [0, 1])
                if i % 3:
                    group.barrier()
                group.close()
            group.barrier()  # a closed group still works
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")

        warm = churn(0, 15_000)
        print((churn(15_000, 40_000) - warm) // 25_000)
    """)
    assert max(map(int, muster.run("run", "-n", 2, sys.executable, script).lines)) < 150  # bytes for each


def test_the_library_leaves_the_process_as_it_was(muster):
    script = muster.script("""
        import os, resource, signal, muster

        def state():
            child = os.popen("ulimit -n; env; grep -E 'SigIgn|SigBlk' /proc/self/status").read()
            return resource.getrlimit(resource.RLIMIT_NOFILE), child

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1024))
        before = state()
        muster.world().barrier()
        assert state() == before

        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.kill(os.getpid(), signal.SIGUSR1)  # fatal if one of the library's threads takes it
        signal.sigwait([signal.SIGUSR1])

        muster.release()
        del os.environ["MUSTER_TRANSPORT"]
        before = state()
        muster.world().barrier()
        assert state() == before
    """)
    muster.run("run", "-n", 2, sys.executable, script, env={"MUSTER_TRANSPORT": "auto"})


SHORT_OF_DESCRIPTORS = """
    import os, resource, signal, sys, muster
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    spare, hard = map(int, sys.argv[1:])
    if muster.rank() == 1:
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard))
    world = muster.world()
    muster.barrier()
    if world.rank == 1:
        files = []
        try:
            while True:
                files.append(os.open(os.devnull, os.O_RDONLY))
        except OSError:
            for fd in files[:spare]:
                os.close(fd)
    muster.barrier()
    try:
        world.barrier()
        world.barrier()  # a rank whose link was made may pass the first
    except muster.Error as error:
        print(world.rank, type(error).__name__, error)
    muster.barrier()  # the others must hear of it while rank 1 lives
"""


def test_the_soft_limit_on_open_files_rises_when_links_need_it(muster):
    assert muster.run("run", "-n", 4, sys.executable, muster.script(SHORT_OF_DESCRIPTORS), 0, 1024).lines == []


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("spare", [0, 1, 2, 3])
def test_a_rank_without_descriptors_is_the_culprit(muster, spare, transport):
    program = sys.executable, muster.script(SHORT_OF_DESCRIPTORS), spare, 64
    lines = muster.run("run", "-n", 4, *program, env={"MUSTER_TRANSPORT": transport}).lines
    own = lines.pop(1)
    assert own.startswith("1 Error") and "too many open files" in own and "lost rank" not in own
    assert len(lines) == 3 and all("RankDied" in line and "lost rank 1" in line for line in lines)


def test_a_rank_that_cannot_make_shared_memory_is_the_culprit(muster):
    script = muster.script("""
        import resource, signal, muster
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if muster.rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        world = muster.world()
        if world.rank == 1:
            muster.barrier()  # so rank 0 dials, and the memory is rank 1's to make
        try:
            world.barrier()
        finally:
            if world.rank == 0:
                muster.barrier()
    """)
    job = muster.run("run", "-n", 2, "--report", "report.json", sys.executable, script, status=1)
    assert muster.report()["culprit"]["rank"] == 1
    assert any("making shared memory: ftruncate: file too large" in line for line in job.said)
