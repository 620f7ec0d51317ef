"""Fixtures that every test shares. harness.py has the tools behind them."""

import fcntl
import os
import signal
import subprocess

import pytest

from harness import BIN, REPOSITORY, Muster


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")
    parser.addoption("--gpu-python", help="run test_gpu.py on real GPUs, with this Python's torch")
    parser.addoption("--all-of-mpi4py", action="store_true", help="run the whole of mpi4py's own suite")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr[2]}"
    return report


def pytest_sessionstart(session):
    # A script's background job ignores SIGINT, and so would every program that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not hasattr(session.config, "workerinput"):  # once, also where tests run in parallel
        subprocess.run(["make", "--silent", "build"], cwd=REPOSITORY, check=True)


@pytest.fixture
def muster(tmp_path, monkeypatch):
    """The built command, with a state folder and a working folder of this test's own.

    The test's own process gets the same setting, so it can use the Python package too. Afterwards, no process that
    the test caused may be left.
    """
    for name in list(os.environ):
        if name.startswith(("MUSTER_", "SLURM_", "MASTER_", "OMP_")) and name != "MUSTER_TESTBEDS":
            monkeypatch.delenv(name)
    command = Muster(tmp_path)
    for name, value in command.setting.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    yield command
    assert command.clean_up() == [], "processes were left behind"


@pytest.fixture(scope="session")
def go_program():
    """Builds a Go main package of this repository, named by its folder, and returns the binary's path."""

    def build(package):
        binary = BIN / "test" / package.replace("/", "-")
        binary.parent.mkdir(exist_ok=True)
        with open(binary.parent / ".lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            env = os.environ | {"CGO_ENABLED": "0"}
            subprocess.run(["go", "build", "-o", binary, f"./{package}"], cwd=REPOSITORY, env=env, check=True)
        return binary

    return build
