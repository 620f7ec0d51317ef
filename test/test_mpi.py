"""MPI programs with no mpiexec."""

import json
import os
import re
import signal
import struct
import subprocess
from pathlib import Path

import pytest

import beds
from beds.mpi import DEBIAN_OPEN_MPI, MPICH, MPIS, OPEN_MPI_5, OPEN_MPIS
from beds.network import signal_together
from gangs import MPI_SUM, sums
from harness import EXAMPLES, children, eventually
from listeners import exchange

every_mpi = pytest.mark.parametrize("mpi", MPIS, ids=str)
every_open_mpi = pytest.mark.parametrize("mpi", OPEN_MPIS, ids=str)

WORLD = "from mpi4py import MPI; world = MPI.COMM_WORLD; rank = world.rank\n"


def start(muster, mpi, text, *flags, ranks=3, **options):
    return muster.start("run", "-n", ranks, *flags, mpi.python, "-c", "import os, sys\n" + text, env=mpi.env, **options)


@pytest.mark.parametrize(("compiler", "mpi"), [("mpicc.mpich", MPICH), ("mpicc.openmpi", DEBIAN_OPEN_MPI)], ids=str)
def test_a_c_program_sums(muster, compiler, mpi):
    muster.spawn(beds.compiler(compiler, "mpi.h"), EXAMPLES / "allreduce.c", "-o", "allreduce").wait()
    job = muster.run("run", "-n", 4, "./allreduce", env=mpi.env)
    assert job.lines == [f"rank {rank} of 4: the sum is 10" for rank in range(4)] and job.stderr == ""


@every_open_mpi
def test_the_ranks_may_run_one_open_mpi_program_after_another(muster, mpi):
    job = muster.run("run", "-n", 2, "sh", "-c", '"$@" && "$@"', "sh", mpi.python, MPI_SUM, env=mpi.env)
    assert job.lines == sorted(sums(2) * 2)


@every_mpi
@pytest.mark.parametrize("flags", [[], ["--warm"]], ids=["cold", "warm"])
def test_mpi4py_sums_on_one_host(muster, mpi, flags):
    program = WORLD + "print(rank, world.allreduce(rank + 1), world.Split_type(MPI.COMM_TYPE_SHARED).size)"
    assert start(muster, mpi, program, *flags).wait().lines == ["0 6 3", "1 6 3", "2 6 3"]


@every_mpi
def test_each_role_is_a_world(muster, mpi):
    program = WORLD + "import os; print(os.environ['MUSTER_ROLE'], world.allreduce(1))"
    job = muster.run("run", "--role", "a=2", "--role", "b=1", mpi.python, "-c", program, env=mpi.env)
    assert job.lines == ["a 2", "a 2", "b 1"]


@every_mpi
def test_workers_have_an_mpi_world_and_their_driver_is_alone(muster, mpi):
    script = muster.script("""
        import muster
        def size():
            from mpi4py import MPI
            return MPI.COMM_WORLD.allreduce(1)
        pool = muster.Pool()
        print(size(), pool.submit_sync(size))
        pool.restart()
        print(pool.submit_sync(size))
    """)
    assert muster.run("drive", "-n", 2, mpi.python, script, env=mpi.env).stdout == "1 [2, 2]\n[2, 2]\n"


@every_open_mpi
def test_open_mpi_needs_nothing_but_shared_memory_on_one_host(muster, mpi):
    env = mpi.env | {"OMPI_MCA_btl": mpi.env["OMPI_MCA_btl"].removesuffix(",tcp")}
    assert muster.run("run", "-n", 2, mpi.python, "-c", WORLD + "print(world.allreduce(1))", env=env).lines == ["2"] * 2


@every_open_mpi
@pytest.mark.parametrize(("ranks", "yields"), [(1, False), (2, True)])
def test_open_mpi_yields_when_ranks_outnumber_cpus(muster, mpi, ranks, yields):
    program = (
        WORLD + "from ctypes import *; print(c_bool.in_dll(CDLL('libmpi.so.40'), 'ompi_mpi_yield_when_idle').value)"
    )
    one_cpu = [beds.program("taskset"), "-c", min(os.sched_getaffinity(0))]
    job = start(muster, mpi, program, ranks=ranks, under=one_cpu)
    assert job.wait().lines == [str(yields)] * ranks


@every_mpi
def test_a_rank_may_run_mpirun(muster, mpi):
    program = WORLD + "total = world.allreduce(1); rank or print(total)"
    assert muster.run("run", "-n", 1, *mpi.launcher, "-n", 2, mpi.python, "-c", program, env=mpi.env).lines == ["2"]


# Prints the files that the library has made, with a window's among them.
FILES = f"""{WORLD}
from pathlib import Path
window = MPI.Win.Allocate_shared(8)
print(Path('/proc/self/maps').read_text())
print(*Path(os.environ['MUSTER_SOCKET']).parent.glob(os.environ['MUSTER_JOB'] + '.mpi*'))
world.Barrier()
"""


def leftovers(job):
    return [path for path in job.expect(r"/dev/shm/\S+|/\S+\.mpi-\d+") if Path(path).exists()]


@every_mpi
def test_abort_ends_the_job_with_its_status_and_leaves_no_files(muster, mpi):
    job = start(muster, mpi, FILES + "world.Abort(9) if rank == 1 else world.Barrier()").wait(9)
    assert job.said[0].startswith("rank 1 ") and "called MPI_Abort with status 9" in job.said[0]
    assert leftovers(job) == []


@every_mpi
@pytest.mark.parametrize(("ranks", "code", "status"), [(1, 9, 9), (1, 0, 1), (2, 0, 1), (2, 256, 1)])
def test_abort_always_has_a_verdict(muster, mpi, ranks, code, status):
    job = start(muster, mpi, WORLD + f"world.Barrier() if rank else world.Abort({code})", ranks=ranks).wait(status)
    assert re.match(r"rank 0 .* called MPI_Abort", job.said[0])


@every_mpi
@pytest.mark.parametrize("victim", ["agent", "keeper"])
def test_killing_muster_leaves_no_files_either(muster, mpi, victim):
    program = FILES + "print('ready'); input() if rank else world.recv()"
    job = start(muster, mpi, program, "--stdin", 1, ranks=2, stdin=subprocess.PIPE)
    job.expect("ready", 2)
    assert leftovers(job) or mpi is MPICH  # which has unlinked its own by now
    os.kill(job.pid if victim == "agent" else children(job.pid)[0], signal.SIGKILL)
    eventually(lambda: not leftovers(job))


def test_a_later_job_removes_the_folder_if_both_of_musters_processes_were_killed(muster):
    program = WORLD + "print(os.environ['MUSTER_SOCKET'], os.environ['MUSTER_JOB']); input()"
    env = OPEN_MPI_5.env | {"OMPI_MCA_btl": "self"}
    job = muster.start("run", OPEN_MPI_5.python, "-c", "import os\n" + program, env=env, stdin=subprocess.PIPE)
    [(socket, name)] = job.expect(r"^(\S+\.sock) (\w+)$")
    folder = Path(socket).with_name(f"{name}.mpi-1")
    assert folder.exists()
    signal_together([job.pid, *children(job.pid)], signal.SIGKILL)
    job.wait(None)
    eventually(lambda: muster.run("run", "sleep", 0.2) and not folder.exists())


@every_mpi
def test_a_restart_makes_a_new_world(muster, mpi):
    program = FILES + "os.environ['MUSTER_ATTEMPT'] == '0' and rank and os.kill(os.getpid(), 9)\n"
    job = start(muster, mpi, program + "print('sum', world.allreduce(1))", "--max-restarts", 1, ranks=2).wait()
    assert job.expect("^sum.*") == ["sum 2"] * 2 and leftovers(job) == []
    assert re.match("rank 1 .* was killed by SIGKILL", job.said[0])


@every_mpi
@pytest.mark.parametrize(
    "program",
    [
        "os.environ['RANK'] == '1' and sys.exit()\n" + WORLD + "world.Barrier()",
        WORLD + "os._exit(0) if rank == 1 else world.Barrier()",
    ],
    ids=["before MPI_Init", "without MPI_Finalize"],
)
def test_a_rank_that_leaves_early_is_blamed(muster, mpi, program):
    job = start(muster, mpi, program).wait(None)
    assert job.returncode != 0 and job.said[0].startswith("rank 1 ") and "left early" in job.said[0]


@every_open_mpi
def test_status_shows_who_is_late_for_init(muster, mpi):
    program = "os.environ['RANK'] == '1' and input()\n" + WORLD
    job = start(muster, mpi, program, "--stdin", 1, ranks=2, stdin=subprocess.PIPE)

    def wait():
        ranks = json.loads(muster.run("status", "--json", status=None).stdout or "{}").get("ranks")
        return ranks and ranks[0].get("wait")

    assert {"what": "MPI_Init", "for": "1"}.items() <= eventually(wait, pause=0.2).items()
    job.process.stdin.write(b"\n")
    job.process.stdin.close()
    job.wait()


@every_mpi
def test_a_rank_that_hangs_in_finalize_after_raising_gets_a_notice(muster, mpi):
    job = start(muster, mpi, WORLD + "1 / 0 if rank == 1 else world.recv(source=1)", ranks=2)
    job.expect(r"^muster: waiting: rank 1 printed a traceback .* but has not exited \(ZeroDivisionError")


def test_the_hang_timeout_sees_through_a_rank_that_polls_its_sockets(muster):
    program = WORLD + "import time; world.Barrier(); time.sleep(600) if rank else world.Barrier()"
    env = OPEN_MPI_5.env | {"OMPI_MCA_btl": "self,tcp"}
    job = muster.run("run", "-n", 2, "--hang-timeout", 4, OPEN_MPI_5.python, "-c", program, env=env, status=124)
    assert "rank 1 is asleep" in job.stderr


def test_a_client_that_cannot_be_served_gets_one_line_and_the_job_goes_on(muster):
    program = "print(os.environ['PMIX_SERVER_URI3'], os.environ['PMIX_NAMESPACE']); input()\n" + WORLD
    job = start(muster, OPEN_MPI_5, program, ranks=1, stdin=subprocess.PIPE)
    [(port, namespace)] = job.expect(r":(\d+) (\S+)$")
    body = b"native\0" + bytes(5) + namespace.encode() + bytes(5) + b"2.1.1\0v21\0\1hash\0"
    for _ in range(2):
        assert exchange(int(port), struct.pack("=iIII", -1, 0, len(body), 0) + body) == struct.pack(">i", -47)
    job.process.stdin.write(b"\n")
    job.process.stdin.close()
    [line] = job.wait().said
    assert line.startswith('rank 0 has PMIx "2.1.1"') and "mpirun in front of muster" in line
