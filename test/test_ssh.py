"""--hosts and --hostfile, over a real sshd on each node."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import beds
from beds.mpi import OPEN_MPIS
from beds.network import Network, signal_together
from beds.sshd import Sshd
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
    places,
    sums,
)
from harness import eventually, process_state


@pytest.fixture(scope="module")
def sshd():
    with Network() as net, Sshd(net) as sshd:
        yield sshd


@pytest.fixture
def ssh(muster, sshd):
    """Starts muster on the login node, with the usual ssh on its PATH."""

    def start(command, *args, hosts="n1,n2", env=None, **options):
        env = {"PATH": f"{sshd.folder}:{os.environ['PATH']}", **(env or {})}
        where = ["--hosts", hosts] if hosts else []
        return muster.start(command, *where, *args, under=sshd.network.enter("ctl"), env=env, **options)

    return start


def test_places(ssh, sshd):
    job = ssh("run", "--ssh", f"{sshd.script} -q", "-n", 5, *PLACE, hosts="n[1-3]").wait()
    assert (job.lines, job.stderr) == (places(2, 2, 1), "")


@pytest.mark.parametrize("mpi", OPEN_MPIS, ids=str)
def test_open_mpi(ssh, mpi):
    assert ssh("run", "-n", 3, mpi.python, MPI_SUM, env=mpi.on_nodes).wait().lines == sums(3)


def test_a_host_file_as_people_write_it(ssh, sshd):
    Path("hosts").write_bytes(f"\ufeff# rack 1\r\nn1 slots=2\r\n\r\nn2\r\nn2\r\n{sshd.network.ipv6('n3')}\r\n".encode())
    assert ssh("run", "--hostfile", "hosts", *PLACE, hosts=None).wait().lines == places(2, 2, 1)
    Path("hosts").write_text("n1\nn2 slots=many\n")
    assert "line 2" in ssh("run", "--hostfile", "hosts", "true", hosts=None).wait(2).stderr


def test_the_login_node_may_be_a_host(ssh):
    assert ssh("run", "hostname", hosts="localhost,n1").wait().lines == ["ctl", "n1"]


def test_folder_arguments_and_environment_are_carried(muster, ssh):
    odd = os.fsdecode(b"a 'b' \"$c\" \xff")
    job = ssh("run", "sh", "-c", 'echo "$PWD|$ODD|$0|$MUSTER_SECRET"', odd, env={"ODD": odd, "MUSTER_SECRET": "ours"})
    assert job.wait().lines == [f"{muster.folder}|{odd}|{odd}|"] * 2


def test_what_only_the_login_node_has_is_not_carried(ssh, sshd):
    net = sshd.network
    net.run("ctl", ["mkdir", mine := net.unshared / "login"])
    env = {"HOME": mine, "TMPDIR": mine, "CUDA_VISIBLE_DEVICES": "GPU-8932f937", "HIP_VISIBLE_DEVICES": "0,1"}
    job = ssh("run", "sh", "-c", 'echo "$HOME|$TMPDIR|$CUDA_VISIBLE_DEVICES|$HIP_VISIBLE_DEVICES"', hosts="n1", env=env)
    assert job.wait().lines == [f"{sshd.home}|||0,1"]


@pytest.mark.parametrize("shell", ["dash", "tcsh", "fish"])
def test_any_login_shell_however_much_it_prints(muster, shell):
    login = muster.script(f'#!/bin/sh\nprintf "Welcome\\nto $1"\nexec {beds.program(shell)} -c "$2"', "login")
    odd = shutil.copy(muster.path, muster.folder / "it's !a \\\\ muster")
    rank = "readlink /proc/$PPID/exe"
    job = muster.spawn(odd, "run", "--ssh", login, "--hosts", "a", "sh", "-c", rank, env={"HOME": muster.folder})
    assert job.wait().lines == [str(odd)]


def test_a_refused_login_is_explained(muster):
    refusal = "Access denied: you have no active jobs on this node", "Connection closed by 10.0.0.1 port 22"
    refuse = muster.script(f"#!/bin/sh\necho >>tries\nprintf '%s\\r\\n' {shlex.join(refusal)} >&2\nexit 255", "refuse")
    [line] = muster.run("run", "--ssh", refuse, "--hosts", "a", "true", status=125).said
    assert line.endswith("; ".join(refusal)) and Path("tries").read_text() == "\n"


def test_torch(ssh):
    assert ssh("run", beds.python("torch"), TORCH_SUM).wait().lines == sums(2)


def test_a_pool(ssh):
    assert ssh("drive", "-n", 3, *POOL_DRIVER).wait().lines == ["n1 n1 n2"]


def test_verdict_and_report(muster, ssh):
    job = ssh("run", "--report", "report.json", *FAIL).wait(7)
    assert "[1] no data\n" in job.stderr and len(job.said) == 3 and job.said[0].startswith("rank 1 (n2,")
    assert muster.report()["culprit"]["host"] == "n2" and len(muster.report()["ranks"]) == 2


def test_a_missing_program_is_told_once(ssh):
    assert len(ssh("run", "./missing").wait(127).stderr.splitlines()) == 1


def test_stdin_reaches_a_rank_on_another_host(ssh):
    Path("input").write_bytes(bytes(1_000_000))
    with open("input") as file:
        assert ssh("run", "--stdin", 1, "sh", "-c", "echo $RANK $(wc -c)", stdin=file).wait().lines == [
            "0 0",
            "1 1000000",
        ]


def test_no_line_is_torn_or_lost(ssh):
    script = (
        "import os\nfor _ in range(300): [os.write(1, part) for part in [os.environb[b'RANK'] * 3000] * 3 + [b'\\n']]"
    )
    lines = ssh("run", "-n", 4, sys.executable, "-c", script).wait().lines
    assert lines == [str(rank) * 9000 for rank in range(4) for _ in range(300)]


def test_a_slow_reader_is_not_a_lost_node(ssh):
    reader, writer = os.pipe()
    job = ssh("run", "--node-timeout", 2, "seq", 1_000_000, stdout=writer)
    os.close(writer)
    assert int(subprocess.check_output("sleep 3; wc -l", shell=True, stdin=reader, timeout=100)) == 2_000_000
    os.close(reader)
    job.wait()


def test_a_closed_pipe_ends_the_job(ssh):
    reader, writer = os.pipe()
    job = ssh("run", "yes", stdout=writer)
    os.close(writer)
    os.read(reader, 1)
    os.close(reader)
    job.wait(141)


def test_signals_are_passed_on(ssh):
    script = "trap 'echo usr1' USR1; trap 'sleep 0.2; echo saved; exit' TERM; echo up; while :; do sleep 0.05; done"
    job = ssh("run", "sh", "-c", script)
    job.expect("^up", 2)
    job.signal(signal.SIGUSR1)
    job.expect("^usr1", 2)
    job.signal(signal.SIGTERM)
    assert job.wait(143).lines == ["saved", "saved", "up", "up", "usr1", "usr1"]


def test_suspending_outlasts_the_node_timeout(muster, ssh):
    job = ssh("run", "--node-timeout", 2, "sh", "-c", "echo $$; exec sleep 600")
    pids = job.expect(r"^\d+$", 2)
    job.signal(signal.SIGTSTP)
    eventually(lambda: all(process_state(pid) == "T" for pid in [job.pid, *pids]))
    muster.spawn("sleep", 3).wait()
    job.signal(signal.SIGCONT)
    eventually(lambda: all(process_state(pid) == "S" for pid in pids))
    job.signal(signal.SIGTERM)
    assert job.wait(143).said == ["stopped by SIGTERM"]


@pytest.fixture
def leftovers(sshd):
    """Returns the processes that have come to these nodes since the test began, and are still there."""
    net = sshd.network
    before = {node: net.pids(node) for node in net.nodes}
    return lambda *nodes: set().union(*(net.pids(node) - before[node] for node in nodes))


def test_nothing_outlives_a_killed_launcher(ssh, leftovers):
    job = ssh("run", "sh", "-c", "trap '' TERM HUP; setsid sleep 600 & echo up; sleep 600")
    job.expect("^up", 2)
    job.signal(signal.SIGKILL)
    eventually(lambda: not leftovers("n1", "n2"), timeout=20)


def test_nothing_outlives_a_frozen_launcher(ssh, leftovers):
    job = ssh("run", "--node-timeout", 2, *STAY)
    job.expect("^up", 2)
    job.signal(signal.SIGSTOP)
    eventually(lambda: not leftovers("n1", "n2"))
    job.signal(signal.SIGCONT)
    job.wait(125)


@pytest.mark.parametrize("fault", ["killed", "frozen", "cut off"])
@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_node(ssh, sshd, leftovers, fault, lost):
    net, node = sshd.network, f"n{lost + 1}"
    job = ssh("run", "--node-timeout", 2, *STAY, hosts="n[1-3]")
    job.expect("^up", 3)
    victims = leftovers(node)
    if fault == "cut off":
        net.cut(node)
    else:
        signal_together(victims, signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    try:
        assert job.wait(125).said[-1].startswith(f"lost node {lost} ({node})")
    finally:
        net.heal(node)
        net.signal(node, signal.SIGCONT)
    eventually(lambda: not leftovers(*net.nodes))


def test_a_host_that_cannot_be_reached(ssh, leftovers):
    [line] = ssh("run", *STAY, hosts="n1,n2,ctl2").wait(125).said
    assert line.startswith("cannot start an agent on ctl2: ") and "Could not resolve hostname" in line
    eventually(lambda: not leftovers("n1", "n2"))


def test_a_login_that_stalls(muster, ssh):
    # The other login skips sshd, which on a busy machine could miss the timeout too.
    stall = muster.script('#!/bin/sh\n[ $1 = n2 ] && exec sleep 600\nexec sh -c "$2"', "stall")
    said = ssh("run", "--ssh", stall, "--start-timeout", 3, "true").wait(124).said
    assert said[-1] == "gave up after 3s: no agent has started on n2"


def test_a_folder_that_the_hosts_lack(muster, sshd):
    net = sshd.network
    net.run("ctl", ["mkdir", net.unshared / "mine"])
    under = [*net.enter("ctl"), "env", "-C", net.unshared / "mine"]
    job = muster.run("run", "--hosts", "n1,n2", "--ssh", sshd.script, "true", under=under, status=125)
    assert job.said[0].startswith("the working folder is missing on n")


def test_many_hosts_behind_one_sshd(muster, ssh, sshd):
    gateway = muster.script(f'#!/bin/sh\nshift\nexec {sshd.script} n3 "$@"', "gateway")
    lines = ssh("run", "--ssh", gateway, "sh", "-c", "echo $RANK", hosts="h[1-30]").wait().lines
    assert lines == sorted(map(str, range(30)))


def test_a_breakpoint_and_the_history_are_reached_from_the_login_node(muster, ssh, sshd):
    login = {"under": sshd.network.enter("ctl")}
    job = ssh("run", "--name", "far", sys.executable, "-c", "import time; time.sleep(0.5); breakpoint()\npass")
    job.expect("rank [01] is at a breakpoint", 2)  # rank 0's stdin is a pipe from ssh, which is at its end
    for rank in 0, 1:
        with open(muster.script("continue\n", "commands")) as commands:
            muster.run("debug", "far", rank, stdin=commands, **login)
    job.wait()
    assert "2 ranks on 2 nodes, succeeded" in muster.run("status", "far", **login).stdout


@pytest.mark.parametrize("kind", FAULTS)
@pytest.mark.parametrize("lost", ["n1", "n2"])
def test_a_job_with_a_spare_outlives_a_node(muster, ssh, sshd, lost, kind):
    flags = "--spares", 1, "--max-restarts", 1, "--node-timeout", 2, "--fail-grace", 1, "--report", "report.json"
    job = ssh("run", *flags, *UNTIL_TOLD, hosts="n[1-3]")
    await_agents(muster, sshd.network, 3)
    job.expect("^up 0", 2)
    with fault(kind, sshd.network, lost):
        job.expect("^up 1 1 2 n3")
    Path("end").touch()
    job.wait()
    assert [attempt["reason"] for attempt in muster.report()["attempts"]] == ["node_lost", "ok"]
