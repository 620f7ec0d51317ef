"""MPI programs with no mpiexec."""

import signal
import subprocess
from pathlib import Path

import pytest

import beds
from harness import EXAMPLES, eventually


def compiled(muster, compiler):
    subprocess.run(
        [beds.compiler(compiler, "mpi.h"), EXAMPLES / "allreduce.c", "-o", "allreduce"], check=True, timeout=120
    )
    return "./allreduce"


def mpi4py(muster, text, ranks=3, status=0):
    prelude = "import os, sys, time\n"
    return muster.run("run", "-n", ranks, beds.python("torch"), "-c", prelude + text, status=status)


WORLD = "from mpi4py import MPI; world = MPI.COMM_WORLD; rank = world.rank\n"


def test_an_mpich_program_sums(muster):
    job = muster.run("run", "-n", 4, compiled(muster, "mpicc.mpich"))
    assert job.lines == [f"rank {rank} of 4: the sum is 10" for rank in range(4)]


def test_an_open_mpi_program_is_refused_with_the_line_to_use(muster):
    job = muster.run("run", "-n", 4, compiled(muster, "mpicc.openmpi"), status=2)
    assert job.stdout == "" and job.said[0].endswith("mpirun -n 4 muster run ./allreduce")


def test_mpi4py_sums(muster):
    assert mpi4py(muster, WORLD + "print(rank, world.allreduce(rank + 1))").lines == ["0 6", "1 6", "2 6"]


def test_workers_have_an_mpi_world_and_their_driver_is_alone(muster):
    script = muster.script("""
        import muster
        def size():
            from mpi4py import MPI
            return MPI.COMM_WORLD.allreduce(1)
        print(size(), muster.Pool().submit_sync(size))
    """)
    assert muster.run("drive", "-n", 2, beds.python("torch"), script).stdout == "1 [2, 2]\n"


def test_abort_ends_the_job_with_its_status_and_leaves_no_memory(muster):
    job = mpi4py(
        muster,
        WORLD + "print(open('/proc/self/maps').read()); world.Abort(9) if rank == 1 else world.Barrier()",
        status=9,
    )
    assert job.said[0].startswith("rank 1 ") and "called MPI_Abort with status 9" in job.said[0]
    assert not any(Path(segment).exists() for segment in job.expect(r"/dev/shm/\S+"))


def test_killing_muster_leaves_no_memory_either(muster):
    program = WORLD + "print(open('/proc/self/maps').read(), 'ready'); input() if rank else world.recv()"
    job = muster.start("run", "-n", 2, "--stdin", 1, beds.python("torch"), "-c", program, stdin=subprocess.PIPE)
    job.expect("ready", 2)
    job.signal(signal.SIGKILL)
    eventually(lambda: not any(Path(segment).exists() for segment in job.expect(r"/dev/shm/\S+")))


@pytest.mark.parametrize(
    "program",
    [
        "os.environ['RANK'] == '1' and sys.exit()\n" + WORLD + "world.Barrier()",
        WORLD + "os._exit(0) if rank == 1 else world.Barrier()",
    ],
    ids=["before MPI_Init", "without MPI_Finalize"],
)
def test_a_rank_that_leaves_early_is_blamed(muster, program):
    job = mpi4py(muster, program, status=None)
    assert job.returncode != 0 and job.said[0].startswith("rank 1 ") and "left early" in job.said[0]


def test_a_rank_that_hangs_in_finalize_after_raising_gets_a_notice(muster):
    program = WORLD + "1 / 0 if rank == 1 else world.recv(source=1)"
    job = muster.start("run", "-n", 2, beds.python("torch"), "-c", program)
    job.expect(r"^muster: waiting: rank 1 printed a traceback .* but has not exited \(ZeroDivisionError")
