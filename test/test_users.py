"""muster works for a user who is not root, and keeps that user's job from another.

The users are numbers that no account has. As they cannot reach the checkout, they get a copy of what they need.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import cloudpickle
import pytest

import beds
from gangs import STAY
from harness import BIN, PROGRAMS, REPOSITORY, eventually, reserved_port
from listeners import listeners

PYTHON = "/usr/bin/python3"
FIRST_UID = 1_900_000_000 + 2 * os.getpid()
DRIVER = """
import os, muster
with muster.Pool({}) as pool:
    print(pool.submit_sync(lambda data: (os.getuid(), len(data)), bytes(1 << 20)))
"""


@pytest.fixture(scope="module")
def kit(go_program):
    try:
        subprocess.run([PYTHON, "-c", "import sys; assert sys.version_info >= (3, 10)"], user=FIRST_UID, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"acting as another user needs root, and Python 3.10 as {PYTHON}: {error}")
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        kit = Path(name)
        for package in REPOSITORY / "python/muster", Path(cloudpickle.__file__).parent:
            shutil.copytree(package, kit / "python" / package.name)
        shutil.copy(BIN / "muster", kit)
        shutil.copy(go_program("test/programs/collectives"), kit / "collectives")
        for script in PROGRAMS / "uses_every_port.py", REPOSITORY / "test/listeners.py", REPOSITORY / "test/harness.py":
            shutil.copy(script, kit / "python")
        subprocess.run(["chmod", "-R", "a+rX", kit], check=True)
        yield kit


class User:
    """Has a home that others may read, so that only muster's own care protects what is in it."""

    def __init__(self, muster, kit, uid):
        self.uid, self.home, self.sockets = uid, Path(tempfile.mkdtemp(dir=kit)), Path(f"/tmp/muster-{uid}")
        self._muster, self._kit = muster, kit
        self.home.chmod(0o755)
        os.chown(self.home, uid, uid)

    def start(self, *argv, env=None):
        kit = self._kit
        setting = {"PATH": f"{kit}:/usr/bin:/bin", "PYTHONPATH": kit / "python", "MUSTER_BIN": kit / "muster"}
        setting |= {"HOME": self.home, "MUSTER_DIR": "", "XDG_STATE_HOME": "", "TMPDIR": "/tmp"} | (env or {})
        who = {"user": self.uid, "group": self.uid, "extra_groups": [], "umask": 0o022}
        return self._muster.spawn(*argv, env=setting, cwd=self.home, **who)

    def run(self, *argv, status=0, env=None):
        return self.start(*argv, env=env).wait(status)

    def leftovers(self):
        state = self.home.glob(".local/state/muster/*/*")
        return [*self.sockets.glob("*"), *(path for path in state if path.parent.name != "history")]


@pytest.fixture
def users(muster, kit):
    pair = [User(muster, kit, FIRST_UID + number) for number in range(2)]
    yield pair
    muster.clean_up()
    for user in pair:
        shutil.rmtree(user.sockets, ignore_errors=True)


@pytest.fixture
def user(users):
    return users[0]


def answers(user):
    return [str([(user.uid, 1 << 20)] * 2)]


def test_run_and_go_collectives(user):
    assert user.run("muster", "run", "-n", 2, "collectives", "check").lines == ["0 2 1", "1 2 1"]
    assert user.leftovers() == []


def test_a_pool_and_drive(user):
    assert user.run(PYTHON, "-c", DRIVER.format(2)).lines == answers(user)
    assert user.run("muster", "drive", "-n", 2, PYTHON, "-c", DRIVER.format("")).lines == answers(user)


def test_serve_exec_and_stop(user):
    served = user.start("muster", "serve", "-n", 2, "--name", "llm")
    eventually(lambda: "llm" in user.run("muster", "ps").stdout)
    assert user.run(PYTHON, "-c", DRIVER.format("job='llm'")).lines == answers(user)
    assert user.run("muster", "exec", "llm", "id", "-u").lines == [str(user.uid)] * 2
    assert "main thread" in user.run("muster", "stacks").stdout
    user.run("muster", "stop")
    served.wait()
    assert user.leftovers() == []


def test_nothing_is_left_after_sigkill(muster, user):
    job = user.start("muster", "run", "-n", 2, *STAY)
    job.expect("^up", 2)
    job.signal(signal.SIGKILL)
    eventually(lambda: not muster.processes())
    assert list(user.sockets.iterdir()) == []


# Prints those of its arguments that it can read, or get a reply from.
PROBE = r"""
import json, os, struct, sys
from listeners import exchange
REQUESTS = {
    "torch": struct.pack("<BIBI", 0, 0x3C85F7CE, 13, 1), "http": b"GET /a/b HTTP/1.0\r\n\r\n", "rank": b"",
    "agent": struct.pack("<IIQQI", 1, 0, 0, 1, 0) + b"?", "pmix": bytes(16),
}
reached = []
for kind, where in json.loads(sys.argv[1]):
    try:
        if kind == "file":
            os.close(os.open(where, os.O_RDONLY))
        if kind == "file" or exchange(where, REQUESTS[kind]):
            reached.append([kind, where])
    except PermissionError:
        pass
print(json.dumps(reached))
"""


def test_two_agents_are_kept_from_another_user(muster, users):
    owner, other = users
    with reserved_port() as port:
        place = ["--nodes", 2, "--leader", f"127.0.0.1:{port}"]
        flags = [*place, "--name", "mine", "--framework", "paddle", "--log-dir", "logs"]
        rank = [PYTHON, "-m", "uses_every_port"]
        running = [owner.start("muster", "run", *flags, "--node-rank", 0, *rank)]
        intruder = other.run("muster", "run", *place, "--node-rank", 1, "true", status=125)
        assert "has another secret" in intruder.stderr
        running.append(owner.start("muster", "run", *flags, "--node-rank", 1, *rank))
        (pid, torch, keys), _ = ([int(n) for n in one.expect(r"^up (\d+) (\d+) (\d+)$")[0]] for one in running)

    state = owner.home / ".local/state/muster"
    [socket] = map(str, owner.sockets.glob("*.0.*.sock"))
    [abstract] = (address for address in listeners([pid]) if isinstance(address, str))
    # Shared memory has no name, so a process's descriptors and its memory are the only ways to it.
    files = [
        state / "key",
        *state.glob("jobs/*"),
        state / "history",
        *owner.home.glob("logs/*/*/rank-0.log"),
        f"/proc/{pid}/fd",
    ]
    files += [f"/proc/{running[0].pid}/{name}" for name in ("fd", "environ")]
    targets = [["file", str(path)] for path in files]
    targets += [["torch", torch], ["http", keys], ["rank", abstract], ["agent", socket]]
    targets += [["pmix", int(re.search(r"PMIX_SERVER_URI3=[^\0]*:(\d+)", Path(f"/proc/{pid}/environ").read_text())[1])]]
    assert len(targets) == 12

    def reached(user):
        return json.loads(user.run(PYTHON, "-c", PROBE, json.dumps(targets)).stdout)

    assert reached(owner) == targets
    assert reached(other) == []

    borrowed = {"MUSTER_DIR": state}
    assert "mine" in owner.run("muster", "ps").stdout
    assert "mine" not in other.run("muster", "ps", env=borrowed).stdout
    for command in ["status", "mine"], ["stacks", "mine"], ["stop", "mine"], ["debug", "mine"], ["exec", "mine", "id"]:
        assert "no running job" in other.run("muster", *command, status=125, env=borrowed).stderr
    assert "no running job" in other.run(PYTHON, "-c", DRIVER.format("job='mine'"), status=1, env=borrowed).stderr

    # The agent asks the kernel who calls, even if its socket has been opened to all.
    owner.run("muster", "kv", "set", "k", "private", env={"MUSTER_SOCKET": socket})
    with opened(owner.sockets), opened(Path(socket)):
        for command in ["kv", "get", "k"], ["kv", "set", "k", "theirs"], ["status"], ["stacks"], ["stop"]:
            refused = other.run("muster", *command, status=125, env={"MUSTER_SOCKET": socket})
            assert refused.stdout == "" and "permission denied" not in refused.stderr
    assert owner.run("muster", "kv", "get", "k", env={"MUSTER_SOCKET": socket}).stdout == "private\n"

    (owner.home / "go").touch()
    assert [one.wait().lines[0] for one in running] == ["sum 3"] * 2


@contextlib.contextmanager
def opened(path):
    mode = path.stat().st_mode
    path.chmod(0o777)
    yield
    path.chmod(mode)


def test_a_socket_folder_that_another_user_has_taken_is_not_used(users):
    owner, other = users
    other.run("mkdir", "-m", "777", owner.sockets)
    spare = Path(f"/dev/shm/muster-{owner.uid}")
    try:
        assert Path(owner.run("muster", "run", "printenv", "MUSTER_SOCKET").stdout).parent == spare
    finally:
        shutil.rmtree(spare, ignore_errors=True)


def limited(limit, *argv):
    return beds.program("prlimit"), limit, *argv


CAUGHT = """
import muster
try:
    print(muster.{})
except muster.Error as error:
    raise SystemExit(error)
"""
POOL, WORLD = CAUGHT.format("Pool(2).submit_sync(int)"), CAUGHT.format("world().size")


@pytest.mark.parametrize(
    ("limit", "argv", "says"),
    [
        ("--nproc=14", ["muster", "run", "-n", 2, "true"], "ulimit -u is 14"),
        ("--nproc=2", [PYTHON, "-c", POOL], "ulimit -u is 2"),
        ("--nproc=14", [PYTHON, "-c", POOL], "ulimit -u is 14"),
        (f"--as={400 << 20}", [PYTHON, "-c", POOL], "ulimit -v is 409600 KiB"),
    ],
)
def test_a_low_limit_is_named_in_one_line(user, limit, argv, says):
    [line] = user.run(*limited(limit, *argv), status=125 if argv[0] == "muster" else 1).stderr.splitlines()
    assert says in line


@pytest.mark.parametrize(("limit", "says"), [("--nproc=4", "ulimit -u is 4"), (f"--as={1280 << 20}", "ulimit -v is")])
def test_collectives_name_a_low_limit(user, limit, says):
    job = user.run("muster", "run", "-n", 1, *limited(limit, PYTHON, "-c", WORLD), status=1)
    assert len(job.said) == 2 and says in job.said[1]


def test_a_job_is_refused_if_its_heap_could_not_grow(user):
    size = user.run("muster", "run", "-n", 1, "sh", "-c", "grep VmSize /proc/$PPID/status").stdout.split()[1]
    # Where its heap begins decides whether muster starts with one arena of 64 MiB, or with two.
    tight = limited(f"--as={(int(size) << 10) + (4 << 20)}", "muster", "run", "true")
    eventually(lambda: user.run(*tight, status=None).stderr.startswith("muster: too little address space"), timeout=10)


def test_the_stated_minimum_of_each_limit_is_enough(user):
    def run(address_space, *argv):
        return user.run(*limited("--nproc=64", f"--as={address_space << 20}", *argv), env={"GOMAXPROCS": 2}).lines

    assert run(1536, PYTHON, "-c", POOL) == ["[0, 0]"]
    assert run(2048 + 64, "muster", "run", "-n", 2, PYTHON, "-c", WORLD) == ["2", "2"]
