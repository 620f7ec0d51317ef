"""muster trtllm-llmapi-launch under real launchers, with the stand-in of programs/trtllm."""

import fcntl
import json
import os
import re
import shlex
import signal
from pathlib import Path

import pytest

import beds
from beds.slurm import Slurm
from harness import PROGRAMS

KEY, ADDRESS = "TLLM_SPAWN_PROXY_PROCESS_IPC_HMAC_KEY", "TLLM_SPAWN_PROXY_PROCESS_IPC_ADDR"
SCRUBBED = tuple("OMPI_ PMIX_ PMI_ SLURM_ MPI_ UCX_ I_MPI_ HYDRA_ KMP_ MPICH_ MV2_ CRAY_".split())
BEDS = {"openmpi": "openmpi5", "hydra": "torch", "alone": "torch"}
SURVEY = """
import json, os, sys
from tensorrt_llm import MPI, on_every_rank

ranks = on_every_rank("dict(os.environ, host=os.uname().nodename, sum=world.allreduce(world.rank + 1))")
task = dict(os.environ, size=MPI.COMM_WORLD.size, stdin=sys.stdin.read(), args=sys.argv[1:])
with open("survey.json", "x") as file:  # a second task would fail here
    json.dump([task, *ranks], file)
"""


def setting(muster, bed):
    return {
        "PATH": f"{Path(beds.python(bed)).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(PROGRAMS / "trtllm"),
        "HOME": str(muster.folder),
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }


@pytest.fixture
def launch(muster, net):
    """Starts the drop-in on one machine. The task is Python code, or a list of arguments."""

    def start(engine, task, env=None, **options):
        bed = BEDS[engine]
        under = {"openmpi": ["--oversubscribe", "-n", 2], "hydra": ["-n", 2]}.get(engine)
        under = [*net.enter("n1"), *([beds.program("mpiexec", bed), *under] if under else [])]
        argv = ["python3", "-c", task] if isinstance(task, str) else task
        return muster.start(
            "trtllm-llmapi-launch", *argv, under=under, env=setting(muster, bed) | (env or {}), **options
        )

    return start


def survey(muster, size):
    """Checks what holds under every launcher, and returns the environments of the task and of the ranks."""
    path = muster.folder / "survey.json"
    task, *ranks = json.loads(path.read_text())
    path.unlink()
    assert [rank["sum"] for rank in ranks] == [size * (size + 1) // 2] * size
    assert (task["size"], task["stdin"]) == (1, "")
    assert [name for name in task if name.startswith(SCRUBBED)] == []
    assert re.fullmatch("[0-9a-f]{64}", task[KEY])
    assert [rank.get(KEY) for rank in ranks] == [task[KEY]] + [None] * (size - 1)
    for process in (task, *ranks):
        assert (process["TLLM_SPAWN_PROXY_PROCESS"], process["tllm_mpi_size"]) == ("1", str(size))
        assert "RANK" not in process and "TORCHELASTIC_USE_AGENT_STORE" not in process
    return task, ranks


@pytest.mark.parametrize("engine", ["openmpi", "hydra"])
def test_the_task_runs_once_beside_the_world(muster, launch, engine):
    job = launch(engine, ["python3", "-c", SURVEY, "--help", "a b"], {KEY: "0" * 64, "KMP_BLOCKTIME": 1}).wait()
    task, ranks = survey(muster, 2)
    assert job.lines == ["leader stopped", "stopper in a world of 1"] and job.said == []
    assert task["args"] == ["--help", "a b"] and task[KEY] != "0" * 64
    assert [rank["KMP_BLOCKTIME"] for rank in ranks] == ["1", "1"]
    cache = muster.folder / ".cache/tensorrt_llm/flashinfer"
    assert [rank["FLASHINFER_WORKSPACE_BASE"] for rank in ranks] == [f"{cache}/rank-0", f"{cache}/rank-1"]
    assert not Path(task[ADDRESS].removeprefix("ipc://")).parent.exists()


@pytest.mark.parametrize("bed", ["openmpi5", "torch"])
def test_with_no_launcher(muster, net, bed):
    command = "trtllm-llmapi-launch", "-n", 3, "python3", "-c", SURVEY
    assert muster.run(*command, under=net.enter("n1"), env=setting(muster, bed)).said == []
    _, ranks = survey(muster, 3)
    assert [Path(rank["FLASHINFER_WORKSPACE_BASE"]).name for rank in ranks] == ["rank-0", "rank-1", "rank-2"]


def test_a_size_that_is_not_the_launchers(launch):
    assert "-n 3, but hydra has started 2" in launch("hydra", ["-n", 3, "true"]).wait(2).stderr


def test_across_machines_under_slurm(muster, net):
    link = muster.folder / "trtllm-llmapi-launch"
    link.symlink_to(muster.path)
    command = [str(link), "python3", "-c", SURVEY]
    with Slurm(net) as slurm:
        job = slurm.run(["srun", "--mpi=pmi2", "-N2", "-n3", *command], env=os.environ | setting(muster, "torch"))
        assert job.returncode == 0, job.stderr
        first, ranks = survey(muster, 3)
        assert {rank["host"] for rank in ranks} == {"n1", "n2"}

        job = slurm.run(["srun", "-N2", "-n3", *command], env=os.environ | setting(muster, "openmpi5"))
        assert job.returncode == 0, job.stderr
        survey(muster, 3)

        # A batch script has SLURM_PROCID=0, which all of mpirun's ranks inherit.
        script = shlex.join([beds.program("mpiexec", "openmpi5"), "--oversubscribe", "-n", "2", *command])
        batch = ["sbatch", "--wait", "-N1", "-n4", "-o", "batch.log", "--wrap", script]
        job = slurm.run(batch, env=os.environ | setting(muster, "openmpi5"))
        assert job.returncode == 0, (muster.folder / "batch.log").read_text()
        second, ranks = survey(muster, 2)
        assert [rank["SLURM_PROCID"] for rank in ranks] == ["0", "0"]
    assert first[KEY] != second[KEY] and first[ADDRESS] != second[ADDRESS]


def test_alone_with_an_address_of_the_callers(muster, launch):
    with open(__file__) as stdin:
        launch("alone", SURVEY, {ADDRESS: "tcp://127.0.0.1:10012"}, stdin=stdin).wait()
    task, [rank] = survey(muster, 1)
    assert task[ADDRESS] == rank[ADDRESS] == "tcp://127.0.0.1:10012"
    assert "FLASHINFER_WORKSPACE_BASE" not in rank


def test_flashinfer_folders(muster, launch):
    def folders(**env):
        launch("hydra", SURVEY, env).wait()
        return [rank.get("FLASHINFER_WORKSPACE_BASE") for rank in survey(muster, 2)[1]]

    root = muster.folder / "moved/flashinfer"
    (root / "rank-1").mkdir(parents=True)
    with open(root / "rank-1/.lock", "w") as another_job:
        fcntl.flock(another_job, fcntl.LOCK_EX)
        assert folders(TRTLLM_CACHE_DIR="~/moved") == [f"{root}/rank-0", f"{root}/rank-3"]
    assert folders(TRTLLM_CACHE_DIR="~/moved", TRTLLM_FLASHINFER_WORKSPACE_PER_PROCESS=0) == [str(root)] * 2
    assert folders(FLASHINFER_WORKSPACE_BASE="mine") == ["mine"] * 2
    temporary = folders(TRTLLM_CACHE_DIR="/dev/null")
    assert len(set(temporary)) == 2 and not any(map(os.path.exists, temporary))


@pytest.mark.parametrize(
    ("task", "env", "status", "verdict"),
    [
        ("exit(7)", {"IN_STOPPER": "sys.exit(8)"}, 7, "the driver"),
        ("exit(7)", {"IN_LEADER": "sys.exit(9)"}, 7, "the driver"),
        ("import os; os.kill(os.getpid(), 9)", {}, 137, "the driver"),
        ("", {"IN_STOPPER": "sys.exit(8)"}, 8, "the stopper"),
        ("", {"IN_LEADER": "sys.exit(9)"}, 9, "rank 0"),
        ("", {"IN_STOPPER": "sys.exit()", "TLLM_LLMAPI_LAUNCH_STOP_TIMEOUT": 1}, 124, "the ranks had not shut down 1s"),
    ],
)
def test_the_order_of_exit_statuses(launch, task, env, status, verdict):
    job = launch("hydra", task, env).wait(status)
    assert job.said[0].startswith(verdict)
    assert status == 124 or "stopper in a world of 1" in job.lines


@pytest.mark.parametrize("engine", ["openmpi", "hydra"])
@pytest.mark.parametrize(("rank", "death", "status"), [(0, "os._exit(0)", 1), (1, "os.kill(os.getpid(), 9)", 137)])
def test_a_dead_rank_ends_the_job(launch, engine, rank, death, status):
    task = f"import tensorrt_llm; tensorrt_llm.on_every_rank('world.rank == {rank} and {death}')"
    assert launch(engine, task).wait(status).said[0].startswith(f"rank {rank} (n1")


def test_a_task_that_ignores_sigterm_gets_its_grace(launch):
    task = ["sh", "-c", "trap 'echo term' TERM; echo up; while :; do sleep 0.1; done"]
    job = launch("alone", task, {"TLLM_LLMAPI_LAUNCH_TERM_GRACE_SECONDS": 1})
    job.expect("^up$")
    job.signal(signal.SIGTERM)
    assert "term" in job.wait(143).lines


@pytest.mark.parametrize(
    ("task", "env", "status", "complaint"),
    [
        ([], {}, 2, "name a task"),
        (["no-such-task"], {}, 127, "no-such-task"),
        (["true"], {"TLLM_LLMAPI_LAUNCH_STOP_TIMEOUT": "0"}, 2, "TLLM_LLMAPI_LAUNCH_STOP_TIMEOUT=0"),
        (["true"], {"TLLM_LLMAPI_LAUNCH_TERM_GRACE_SECONDS": "1.5"}, 2, "TLLM_LLMAPI_LAUNCH_TERM_GRACE_SECONDS=1.5"),
        (["true"], {"TLLM_FAULT_TOLERANCE_SHARED_SECRET": "x"}, 2, "TLLM_FAULT_TOLERANCE_"),
    ],
)
def test_bad_input(launch, task, env, status, complaint):
    assert complaint in launch("alone", task, env).wait(status).said[0]
