"""muster under a real Slurm of three nodes."""

import re
import shlex
import sys
from pathlib import Path

import pytest

import beds
from beds.mpi import MPIS
from beds.network import Network
from beds.slurm import Slurm
from gangs import (
    FAIL,
    FAULTS,
    MPI_SUM,
    PLACE,
    POOL_DRIVER,
    STAY,
    TORCH_SUM,
    UNTIL_TOLD,
    await_agents,
    fault,
    learn_through_a_kill,
    places,
    sums,
)
from harness import eventually
from terminal import Terminal


@pytest.fixture(scope="module")
def cluster():
    with Network() as net, Slurm(net) as slurm:
        yield slurm


def client(muster, cluster):
    def start(*command, env=None):
        return muster.spawn(*cluster.network.enter("ctl"), *command, env={"SLURM_CONF": cluster.conf, **(env or {})})

    return start


@pytest.fixture
def login(muster, cluster):
    """Starts a command on the login node."""
    cluster.check_daemons()  # or every later test would wait out its time for the node
    return client(muster, cluster)


def test_one_task_for_each_node(login):
    assert login("srun", "-N3", "muster", "run", "--per-node", 2, *PLACE).wait().lines == places(2, 2, 2)


def test_one_task_for_each_rank_unevenly(login):
    assert login("srun", "-w", "n[1-2]", "-n9", "muster", "run", *PLACE).wait().lines in (places(8, 1), places(5, 4))


def test_cyclic_layout(login):
    lines = login("srun", "-w", "n[1-2]", "--ntasks-per-node=2", "-m", "cyclic", "muster", "run", *PLACE).wait().lines
    assert lines == ["0 4 0 2 0 n1", "1 4 0 2 1 n2", "2 4 1 2 0 n1", "3 4 1 2 1 n2"]


def test_torch(login):
    assert login("srun", "-N3", "muster", "run", beds.python("torch"), TORCH_SUM).wait().lines == sums(3)


def test_a_driver_runs_once(login):
    assert login("srun", "-N3", "muster", "drive", "-n", 4, *POOL_DRIVER).wait().lines == ["n1 n1 n2 n3"]


def test_roles_fill_the_nodes_in_order(login):
    rank = "sh -c 'echo $MUSTER_ROLE $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $(hostname)'"
    job = login("srun", "-N3", "muster", "run", "--per-node", 2, "--role", f"a=3 {rank}", "--role", f"b=2 {rank}")
    assert job.wait().lines == ["a 0 3 0 2 n1", "a 1 3 1 2 n1", "a 2 3 0 1 n2", "b 0 2 0 1 n2", "b 1 2 0 1 n3"]


@pytest.mark.parametrize("store", ["agent", "rank0"])
def test_each_role_has_its_own_torch_and_mpi_world(login, store):
    python = beds.python("torch")
    roles = ["--role", f"mpi=2 {python} {MPI_SUM}", "--role", f"torch=3 {python} {TORCH_SUM}"]
    job = login("srun", "--mpi=pmi2", "-N3", "muster", "run", "--torch-store", store, *roles)
    assert job.wait().lines == sorted(sums(2) + sums(3))


def test_a_role_restarts_alone_and_its_bridge_is_made_again(login):
    learn_through_a_kill(lambda *args: login("srun", "-N3", "muster", *args))


def test_one_verdict_and_one_status(login):
    job = login("srun", "-N3", "sh", "-c", 'muster run "$@"; echo $?', "sh", *FAIL).wait()
    assert job.lines == ["7"] * 3
    assert len(job.said) == 3 and job.said[0].startswith("rank 1 (n2,")


def test_the_verdict_beats_kill_on_bad_exit(muster, login):
    job = login("srun", "-N3", "--kill-on-bad-exit", "muster", "run", "--report", "report.json", *FAIL).wait(None)
    assert job.said[0].startswith("rank 1 (n2,") and muster.report()["exit_code"] == 7


def test_workers_keep_slurms_mpi_world_and_the_driver_does_not(muster, login):
    driver = muster.script("""
        import muster
        from mpi4py import MPI

        def size():
            from mpi4py import MPI
            return MPI.COMM_WORLD.allreduce(1)

        print(MPI.COMM_WORLD.size, *muster.Pool().submit_sync(size))
    """)
    job = login("srun", "--mpi=pmi2", "-N2", "-n3", "muster", "drive", beds.python("torch"), driver)
    assert job.wait().lines == ["1 3 3 3"]


def test_ranks_in_slurms_mpi_world_are_not_taken_for_a_submitted_job(login):
    rank = "muster barrier && echo task=$SLURM_TASK_PID"
    assert login("srun", "--mpi=pmi2", "-N2", "muster", "run", "sh", "-c", rank).wait().lines == ["task="] * 2


@pytest.mark.parametrize("tasks", [2, 4])
@pytest.mark.parametrize("mpi", MPIS, ids=str)
def test_muster_serves_mpi_where_slurm_does_not(login, mpi, tasks):
    job = login("srun", "-N2", "-n", tasks, "muster", "run", "-n", 4, mpi.python, MPI_SUM, env=mpi.on_nodes)
    assert job.wait().lines == sums(4)


def test_slurms_mpi_world_cannot_restart(login):
    job = login("srun", "--mpi=pmi2", "-N2", "muster", "run", "--max-restarts", 1, "true").wait(2)
    assert "cannot be joined twice" in job.said[0]


def test_steps_at_once_and_in_a_row(muster, login):
    rank = "muster kv add n 1 >/dev/null; muster barrier; echo $0 $(muster kv get n)"
    step = f"srun --overlap -N2 muster run sh -c {shlex.quote(rank)}"
    twice = "srun -N2 sh -c 'muster run true && muster run true && muster run echo again'"
    job = login("salloc", "-Q", "-N2", "sh", "-c", f"{step} a & {step} b & wait; {twice}").wait()
    assert job.lines == ["a 2", "a 2", "again", "again", "b 2", "b 2"]


def batch(muster, login, script, *options):
    path = muster.script(f"#!/bin/sh\n{script}\n", "batch.sh")
    output = muster.folder / "batch.out"
    login("sbatch", *options, "--output", output, path).wait()
    eventually(lambda: output.exists() and login("squeue", "--noheader").wait().lines == [], "the batch job")
    # A step may have to wait for Slurm to notice the end of the one before, and srun then says so.
    return sorted(line for line in output.read_text().splitlines() if not re.match(r"srun: .*[Ss]tep creat", line))


def test_a_batch_script_is_not_a_task(muster, login):
    assert batch(muster, login, shlex.join(["muster", "run", *PLACE]), "-N2", "-n4") == places(1)


def test_a_heterogeneous_step_whose_first_node_is_not_the_first_by_name(muster, login):
    step = 'srun -w n3 -N1 -n1 : -w n1 -N1 -n2 muster run --start-timeout 60 sh -c "echo \\$RANK/\\$WORLD_SIZE"'
    assert batch(muster, login, step, "-N3", "--ntasks-per-node=2") == ["0/3", "1/3", "2/3"]


def test_a_batch_job_that_a_rank_submits_is_outside_the_ranks_job(muster, login):
    ranks = shlex.join(["muster", "run", *PLACE])
    follower = muster.script(f"#!/bin/sh\n{ranks}\nsrun {ranks}\nsrun --mpi=pmi2 {ranks}\n", "next.sh")
    submit = f"srun -N1 -n1 muster run --framework jax sbatch -Q -N2 -n2 --open-mode=append -o batch.out {follower}"
    assert batch(muster, login, submit, "-N1", "--open-mode=append") == sorted(places(1) + places(1, 1) * 2)


@pytest.mark.parametrize("command", ["run", "drive"])
def test_the_libraries_in_a_submitted_job_are_outside_too(muster, login, command):
    pool = muster.script("import muster\nprint('pool of', muster.Pool(3).size)\n", "pool.py")
    joined = muster.script("import muster\nmuster.init()\nprint('one of', muster.world_size())\n")
    go = "srun muster bench --sizes 0 | grep -o 'world of [0-9]'"
    follower = muster.script(f"#!/bin/sh\n{sys.executable} {pool}\nsrun {sys.executable} {joined}\n{go}\n", "next.sh")
    submit = f"srun -N1 -n1 muster {command} sbatch -Q -N2 -n2 --open-mode=append -o batch.out {follower}"
    lines = batch(muster, login, submit, "-N1", "--open-mode=append")
    assert lines == ["one of 2", "one of 2", "pool of 3", "world of 2"]


def test_steps_with_a_terminal(muster, cluster):
    """dash, like csh and fish, does not put the command that it starts in $_."""
    size = muster.script("#!/bin/sh\nmuster run sh -c 'echo size=$WORLD_SIZE'\n", "size")
    joined = muster.script("import muster\nmuster.init()\nprint(f'size={muster.world_size()}')\n")
    srun = shlex.join(map(str, [*cluster.network.enter("ctl"), "env", f"SLURM_CONF={cluster.conf}", "srun"]))
    terminal = Terminal(muster)

    def size_of(command):
        terminal.type(command + "\n")
        found = int(terminal.expect(r"size=(\d)")[1])
        terminal.expect(r"(prompt|inner)\$ ")
        return found

    assert size_of(f"{srun} -N2 --pty {size}") == 2
    assert size_of(f"{srun} -N2 --pty {sys.executable} {joined}") == 2
    terminal.type(f"{srun} -N2 --pty env PS1=inn'er$ ' dash -i\n")
    terminal.expect(r"inner\$ ")
    assert size_of(str(size)) == 1
    assert size_of(f"{sys.executable} {joined}") == 1
    assert size_of(f"srun --overlap -N2 {size}") == 2
    terminal.type("exit\n")
    terminal.expect(r"prompt\$ ")


@pytest.mark.parametrize("family", ["mpich", "openmpi"])
def test_mpirun_in_a_batch_script(muster, login, family):
    flags = ["--allow-run-as-root", "--bind-to", "none"] if family == "openmpi" else []
    command = [beds.program(f"mpirun.{family}"), *flags, "-n", "4", "muster", "drive", *map(str, POOL_DRIVER)]
    assert batch(muster, login, shlex.join(command), "-N2", "--ntasks-per-node=2") == ["n1 n1 n2 n2"]


def test_without_a_shared_home_the_secret_is_the_one_setting(cluster, login):
    apart = {"MUSTER_DIR": cluster.network.unshared / "state"}
    job = login("srun", "-N2", "muster", "run", "--start-timeout", 1, "true", env=apart).wait(124)
    assert "or set MUSTER_SECRET" in job.stderr
    job = login("srun", "-N3", "muster", "run", *PLACE, env=apart | {"MUSTER_SECRET": "ours"})
    assert job.wait().lines == places(1, 1, 1)
    job = login("srun", "--mpi=pmi2", "-N2", "muster", "run", "-n", 4, *PLACE, env=apart)
    assert job.wait().lines == places(2, 2)


def test_containers_with_no_shared_home_are_refused_at_once(muster, cluster, login):
    """Each task has a root of its own, named as pyxis does it, into which the host's folders are mounted."""
    enter = muster.script(
        """
        #!/bin/sh -e
        mount -t tmpfs none "$1"; root=$1/pyxis_7.0; shift
        mkdir "$root" "$root/own"; mount --bind "$root" "$root"
        for top in /*/; do mkdir "$root$top"; mount --rbind "$top" "$root$top"; done
        exec chroot "$root" "$@"
        """,
        "enter",
    )
    (data := muster.folder / "enroot").mkdir()
    command = "srun", "-N2", beds.unshare(), "--mount", enter, data, "muster", "run", *PLACE
    job = login(*command, env={"MUSTER_DIR": "/own/state"}).wait(2)
    assert "inside this machine's container" in job.said[0] and "--container-mount-home" in job.said[0]
    assert login(*command).wait().lines == places(1, 1)
    assert login(*command, env={"MUSTER_DIR": "/own/state", "MUSTER_SECRET": "ours"}).wait().lines == places(1, 1)


def listening(cluster):
    return {line.split()[3] for line in cluster.network.run("n1", [beds.program("ss"), "-Hltn"]).stdout.splitlines()}


def test_tasks_on_one_machine_listen_on_loopback_only(muster, cluster, login):
    before = listening(cluster)
    job = login("srun", "-w", "n1", "-N1", "-n2", "muster", "run", *STAY)
    job.expect("^up", 2)
    assert {address.rpartition(":")[0] for address in listening(cluster) - before} == {"127.0.0.1", "[::1]"}
    muster.run("stop", under=cluster.network.enter("n1"))
    job.wait(143)


def test_every_port_that_others_can_reach_is_in_the_range(cluster, login):
    before = listening(cluster)
    job = login("srun", "-N2", "muster", "run", "--port-range", "7100-7109", *STAY, env={"MUSTER_SECRET": "ours"})
    job.expect("^up", 2)
    reachable = [address for address in listening(cluster) - before if not address.startswith("127.")]
    ports = [int(address.rpartition(":")[2]) for address in reachable]
    assert len(ports) == 2 and all(7100 <= port <= 7109 for port in ports)
    login("muster", "stop").wait()
    job.wait(143)


def test_a_notice_of_preemption_and_then_the_end(muster, login):
    rank = muster.script("""
        import os, signal

        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGTERM])
        print("up")
        while signal.sigwait([signal.SIGUSR1, signal.SIGTERM]) == signal.SIGUSR1:
            print("notice", os.environ["RANK"])
        print("saved")
    """)
    job = login("srun", "-N2", "--job-name=preempted", "muster", "run", sys.executable, rank)
    job.expect("^up", 2)
    login("scancel", "--signal=USR1", "--name=preempted").wait()
    job.expect("^notice 0")
    job.expect("^notice 1")
    login("scancel", "--signal=TERM", "--name=preempted").wait()
    assert job.wait(143).lines.count("saved") == 2


def test_one_gpu_for_each_task_is_warned_of(login):
    job = login("srun", "-N1", "-n2", "muster", "run", "true", env={"CUDA_VISIBLE_DEVICES": 0}).wait()
    assert len(job.said) == 1 and "LOCAL_RANK is no device index" in job.said[0]


@pytest.mark.parametrize("kind", FAULTS)
def test_a_lost_node(muster, kind):
    with Network() as net, Slurm(net) as slurm:
        job = client(muster, slurm)("srun", "-N3", "muster", "run", "--node-timeout", 2, *STAY)
        job.expect("^up", 3)
        with fault(kind, net, "n3"):
            job.expect(r"lost node 2 \(n3\), with rank 2")
        job.wait(137 if kind == "killed" else 125)  # srun gives the highest of its tasks'


@pytest.mark.parametrize("kind", FAULTS)
@pytest.mark.parametrize("lost", ["n1", "n2"])
def test_a_job_with_a_spare_outlives_a_node(muster, cluster, login, lost, kind):
    flags = "--spares", 1, "--max-restarts", 1, "--node-timeout", 2, "--fail-grace", 1, "--report", "report.json"
    job = login("srun", "-N3", "--no-kill", "--kill-on-bad-exit=0", "--wait=0", "muster", "run", *flags, *UNTIL_TOLD)
    await_agents(muster, cluster.network, 3)
    job.expect("^up 0", 2)
    with fault(kind, cluster.network, lost):
        job.expect("^up 1 1 2 n3")
    Path("end").touch()
    job.wait(None)  # srun gives the worst status of its tasks
    assert [attempt["reason"] for attempt in muster.report()["attempts"]] == ["node_lost", "ok"]
