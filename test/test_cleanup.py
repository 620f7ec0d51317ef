"""Nothing outlives a job, and nothing else is touched. The `muster` fixture checks the first after every test too."""

import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

import beds
from beds.network import signal_together
from harness import children, eventually, process_state

FAMILY = """
    sleep 600 & echo pid $!
    setsid sh -c 'trap "" TERM HUP; sleep 600 & echo pid $!; echo pid $$; wait' &
    (setsid sleep 600 & echo pid $!)
    echo pid $$; echo socket $MUSTER_SOCKET
    wait
"""


def start_family(muster, **options):
    job = muster.start("run", "-n", 2, "sh", "-c", FAMILY, **options)
    return job, job.expect(r"^pid (\d+)$", 10), Path(job.expect(r"^socket (\S+)$")[0])


def files_of(muster, socket):
    job = socket.name.split(".")[0]
    return [*socket.parent.glob(f"{job}*"), *muster.folder.glob(f"state/**/*{job}*")]


@pytest.mark.parametrize("victim", ["muster", "its process group", "its keeper"])
def test_sigkill_leaves_nothing(muster, victim):
    job, pids, socket = start_family(muster, start_new_session=True)
    target = {"muster": job.pid, "its process group": -job.pid, "its keeper": children(job.pid)[0]}[victim]
    os.kill(target, signal.SIGKILL)
    job.wait(125 if victim == "its keeper" else -signal.SIGKILL)
    eventually(lambda: not any(map(process_state, pids)) and not muster.processes())
    assert list(socket.parent.glob(socket.name.split(".")[0] + "*")) == []


def test_sigkill_leaves_no_socket_when_no_rank_runs(muster):
    job = muster.start("serve", "-n", 1, "--name", "idle")
    [record] = eventually(lambda: list(muster.folder.glob("state/jobs/*.json")))
    socket = Path(muster.report(record)["socket"])
    broken_start = "import muster; muster.Pool(job='idle', env={'PYTHONHOME': '/nowhere'})"
    muster.spawn(sys.executable, "-c", broken_start).wait(1)
    muster.spawn("sleep", 0.2).wait()  # nothing tells when the attempt has been cleared away
    job.signal(signal.SIGKILL)
    eventually(lambda: not muster.processes())
    assert not socket.exists()


def test_sigkill_leaves_no_socket_that_was_only_just_made(muster):
    [socket] = map(Path, muster.run("run", "printenv", "MUSTER_SOCKET").lines)
    ours = "".join(socket.suffixes[-2:])  # which stands for the state folder

    def sockets():
        return [name for name in os.listdir(socket.parent) if name.endswith(ours)]

    for _ in range(30):
        job = muster.start("run", "sleep", 600)
        eventually(sockets, "the socket", pause=0)  # the moment is short
        job.signal(signal.SIGKILL)
        job.wait(-signal.SIGKILL)  # and for the keeper, which shares its stderr
        assert sockets() == []


def test_what_a_killed_job_left_on_disk_is_swept(muster):
    job = muster.start("run", "--name", "doomed", "sh", "-c", "echo $MUSTER_SOCKET; exec sleep 600")
    socket = Path(job.expect(r"^/\S+")[0])
    eventually(lambda: list(muster.folder.glob("state/jobs/*.json")), "the job's record")
    signal_together([*children(job.pid), job.pid], signal.SIGKILL)
    eventually(lambda: not muster.processes())
    assert files_of(muster, socket)
    assert "doomed" not in muster.run("ps").stdout
    assert files_of(muster, socket) == []


def test_a_daemon_that_holds_stdout_does_not_hold_the_job(muster):
    job = muster.run("run", "-n", 2, "sh", "-c", "setsid sleep 600 & echo $! $MUSTER_SOCKET")
    for line in job.lines:
        pid, socket = line.split()
        assert process_state(pid) is None and files_of(muster, Path(socket)) == []


def test_an_attempts_leftovers_are_gone_before_the_next(muster):
    script = "if [ $MUSTER_ATTEMPT = 0 ]; then setsid sleep 600 & echo $! >pid; exit 1; fi; ! kill -0 $(cat pid)"
    muster.run("run", "--max-restarts", 1, "sh", "-c", script)


def test_a_fork_chain_is_caught(muster):
    hopper = "import os, time\nos.setsid()\nopen('up', 'w')\nwhile not os.fork(): time.sleep(0.001)"
    muster.run("run", "sh", "-c", f'{sys.executable} -c "{hopper}" & until [ -e up ]; do :; done')
    assert muster.processes() == []


@pytest.mark.parametrize("kill_keeper", [False, True])
def test_children_that_muster_inherited_are_left_alone(muster, kill_keeper):
    shell = "sleep 600 >/dev/null 2>&1 & echo bystander $!; exec muster run sh -c 'echo keeper $PPID; exec sleep 600'"
    job = muster.spawn("sh", "-c", shell)
    [bystander], [keeper] = job.expect(r"bystander (\d+)"), job.expect(r"keeper (\d+)")
    os.kill(*((int(keeper), signal.SIGKILL) if kill_keeper else (job.pid, signal.SIGTERM)))
    job.wait(125 if kill_keeper else 143)
    assert process_state(bystander) is not None
    os.kill(int(bystander), signal.SIGKILL)


def test_as_the_first_process_of_a_container(muster):
    container = [beds.unshare(), "--pid", "--fork", "--mount-proc", "--kill-child"]
    job = muster.start(
        "run", "-n", 2, "sh", "-c", "trap 'echo saved; exit' TERM; echo up; sleep 600 & wait", under=container
    )
    job.expect("^up", 2)
    [init] = children(job.pid)
    stray = muster.spawn(beds.program("nsenter"), "--target", init, "--pid", "sh", "-c", "sleep 0.1 >/dev/null 2>&1 &")
    stray.wait()
    eventually(lambda: len(children(init)) == 1, "the stray orphan to be reaped")
    os.kill(init, signal.SIGTERM)
    assert job.wait(143).stdout.count("saved") == 2


def test_cleaning_up_needs_no_root(muster):
    under = []
    if os.geteuid() == 0:
        under = [beds.program("setpriv"), "--reuid=65534", "--regid=65534", "--clear-groups"]
    with open(muster.path, "rb") as binary:  # that user may not be able to reach the checkout
        fd = binary.fileno()
        job = muster.spawn(*under, f"/proc/self/fd/{fd}", "run", "-n", 2, "sh", "-c", FAMILY, pass_fds=[fd], cwd="/")
    pids = job.expect(r"^pid (\d+)$", 10)
    job.signal(signal.SIGKILL)
    eventually(lambda: not any(map(process_state, pids)))


def test_a_daemon_that_proc_conceals_is_caught(muster):
    container = [beds.unshare(), "--pid", "--fork", "--mount", "--kill-child"]
    script = f"""
        mount -t proc -o hidepid=2 proc /proc
        rank='setsid ./sleep 600 & echo $!; while [ -e /proc/$! ]; do :; done'
        daemon=$({beds.program("setpriv")} --reuid=65534 --regid=65534 --clear-groups ./muster run sh -c "$rank")
        [ -e /proc/$daemon ] || echo gone
    """
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        shutil.copy(muster.path, folder)
        os.chmod(shutil.copy(shutil.which("sleep"), folder), 0o711)  # a program that cannot be read is undumpable
        assert muster.spawn(*container, "sh", "-ec", script, cwd=folder).wait().lines == ["gone"]
