"""Each way to set muster up or install it works from a fresh clone, and gives something that works away from it."""

import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import beds
import readme
from harness import EXAMPLES, PROGRAMS

BUILD_TIME = 900
pytestmark = pytest.mark.timeout(2 * BUILD_TIME)
RECOVERS = """
    import sys
    preloaded = "cloudpickle" in sys.modules
    import os, cloudpickle, muster
    state, step = {}, 0

    @muster.recoverable
    def work():
        global step
        step = muster.catch_up(step, state)
        if step == 0:
            state["kept"], step = 7, 1
            muster.barrier()
            if muster.rank() == 1:
                os._exit(1)
        muster.barrier()

    work()
    print(muster.rank(), "kept", state["kept"], preloaded)
"""


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of one commit, with the source as it is now. It borrows the tools of the tests' environment."""
    folder = tmp_path_factory.mktemp("clone")
    readme.copy_checkout(folder)
    git = [beds.program("git"), "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in "init -q", "add .", "commit -qm source":
        subprocess.run([*git, *command.split()], cwd=folder, check=True)
    (folder / ".venv").mkdir()
    for entry in Path(sys.prefix).glob("[!.]*"):
        (folder / ".venv" / entry.name).symlink_to(entry)
    (folder / ".venv/.ready").touch()
    return folder


@pytest.fixture
def shell(muster, monkeypatch, clone):
    """Runs a command line in the clone, with nothing of the checkout in the environment."""
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.delenv("MUSTER_BIN")
    monkeypatch.delenv("RES_OPTIONS")  # pip needs its index
    monkeypatch.setenv("PATH", os.environ["PATH"].split(":", 1)[1])
    monkeypatch.setenv("GOFLAGS", "-trimpath")  # so that every clone shares Go's cache
    return lambda line, **env: muster.spawn("sh", "-c", line, cwd=clone, env=env).wait(timeout=BUILD_TIME)


def install(muster, what):
    muster.spawn(sys.executable, "-m", "venv", "--without-pip", "env").wait()
    muster.spawn(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", what).wait(timeout=BUILD_TIME)
    return Path("env")


def check_binary(muster, shell, binary, emulator=()):
    assert "INTERP" not in muster.spawn(beds.program("readelf"), "--program-headers", binary).wait().stdout
    commit = shell("git rev-parse HEAD").stdout.strip()
    assert f", commit {commit}," in muster.spawn(*emulator, binary, "version").wait().stdout


def check_environment(muster, shell, folder):
    python, binary = folder / "bin/python", folder / "bin/muster"
    check_binary(muster, shell, binary)
    shutil.copy(EXAMPLES / "pool.py", "example.py")
    for command in [python], [binary, "drive", "-n", 4]:  # the second must find that Python
        assert "[2, 2, 2, 2]" in muster.spawn(*command, "example.py").wait().stdout
    program = "import array, muster; a = array.array('f', [1]); muster.world().all_reduce(a); print(a[0])"
    assert muster.spawn(binary, "run", "-n", 2, python, "-c", program).wait().lines == ["2.0"] * 2
    job = muster.spawn(binary, "run", "-n", 2, "--warm", "--max-restarts", 1, muster.script(RECOVERS)).wait()
    assert job.lines == ["0 kept 7 True", "1 kept 7 True"] and job.said[-1].startswith("recovering (1 of 1): rank 1 ")


def test_the_readmes_set_up(shell):
    demo, test = readme.SET_UP
    shown = shell(demo)
    assert len(re.findall("drew ticket [1-4]", shown.stdout)) == 4 and shown.stdout.count("squares: [1") == 2
    assert shown.said[0].startswith("rank 2 ")
    assert "pytest" in shell(test, MAKEFLAGS="--dry-run").stdout  # for real, it is what runs this


def test_the_readmes_pip_install(muster, shell, clone):
    shell(readme.INSTALL[0])
    check_environment(muster, shell, clone / "env")


def test_the_readmes_go_install(muster, shell):
    _, line = readme.INSTALL
    assert "warning" not in shell(line, GOBIN=muster.folder).stderr
    check_binary(muster, shell, "./muster")
    assert muster.spawn("./muster", "run", "-n", 2, "sh", "-c", "echo $RANK").wait().lines == ["0", "1"]


def test_pip_install_from_git(muster, shell, clone):
    check_environment(muster, shell, install(muster, f"git+file://{clone}"))


def test_make_dist(muster, shell, clone):
    shell("make dist", GOFLAGS="-buildvcs=false")  # a user's setting that must not keep the commit out
    for cpu, machine in ("amd64", "x86_64"), ("arm64", "aarch64"):
        emulator = [] if machine == platform.machine() else [beds.program(f"qemu-{machine}")]
        check_binary(muster, shell, clone / f"dist/muster-linux-{cpu}", emulator)

    [wheel] = clone.glob("dist/*.whl")
    needs = muster.spawn(
        beds.program("readelf"), "--version-info", zipfile.ZipFile(wheel).extract("muster/libmuster.so")
    ).wait()
    glibc = max(map(int, re.findall(r"GLIBC_2\.(\d+)", needs.stdout)))
    assert wheel.name.endswith(f"-py3-none-manylinux_2_{glibc}_{platform.machine()}.whl")
    shutil.rmtree("muster")

    folder = install(muster, wheel)
    check_environment(muster, shell, folder)
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", folder / "bin/python"]
    muster.spawn(*mypy, shutil.copy(PROGRAMS / "typed_user.py", ".")).wait()
