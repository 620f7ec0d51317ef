"""The README's recipes and programs print what it says they do."""

import os
import re
import sys
from pathlib import Path

import pytest

import beds
import readme
from beds.network import Network
from beds.slurm import Slurm
from beds.sshd import Sshd
from harness import BIN


@pytest.fixture
def shell(muster):
    """Runs a command line as from the root of a checkout, with whatever outside software it names."""

    def run(line, path=(), under=(), **env):
        python = sys.executable
        if re.search("pip install|gpt2", line):
            python, env["PIP_NO_INDEX"] = beds.python("models"), 1  # so pip only checks that the bed has them
            Path("distilbert").symlink_to(beds.ROOT / "models")  # a folder by the model's name is taken for it
        env["PATH"] = ":".join(map(str, [BIN, Path(python).parent, *path, os.environ["PATH"]]))
        return muster.spawn(*under, "sh", "-c", line, env=env | {"GOFLAGS": "-trimpath -buildvcs=false"}).wait(None)

    def run_anywhere(line):
        if line.startswith("mpirun"):
            return run(line, [Path(beds.program("mpirun", "torch")).parent])
        if line.startswith("srun"):
            with Network() as net, Slurm(net) as slurm:
                return run(line, under=net.enter(net.controller), SLURM_CONF=slurm.conf)
        if "--hosts" in line:
            with Network() as net, Sshd(net) as sshd:
                return run(line, [sshd.folder], under=net.enter(net.controller))
        return run(line)

    readme.copy_checkout(muster.folder)
    return run_anywhere


@pytest.mark.parametrize(
    "command", [command for command in readme.RECIPES if command not in (readme.DDP, readme.RECOVERY, *readme.STUCK)]
)
def test_recipe(shell, command):
    shown, job = readme.RECIPES[command], shell(command)
    verdict = [line.removeprefix("muster: ") for line in shown if line.startswith("muster: ")]
    assert job.returncode == (1 if verdict else 0), job.stderr
    if shown:
        assert readme.steady(job.said if verdict else job.stdout.splitlines()) == readme.steady(verdict or shown)


def start_with_torch(muster, command):
    return muster.spawn(
        *command.split(), env={"PATH": f"{BIN}:{Path(beds.python('torch')).parent}:{os.environ['PATH']}"}
    )


def test_the_recovery(muster, shell):
    job = start_with_torch(muster, readme.RECOVERY).wait()
    lines = readme.steady([*job.lines, *(f"muster: {line}" for line in job.said)])
    assert [line for line in readme.steady(readme.RECIPES[readme.RECOVERY]) if line not in lines] == []
    assert "cold" not in job.stderr


def test_the_job_that_is_stuck(muster, shell):
    run, look = readme.STUCK
    start_with_torch(muster, run).expect(f"^{re.escape(readme.RECIPES[run][0])}$")
    assert [re.sub(r"\d+s in", "41s in", line) for line in shell(look).lines] == readme.RECIPES[look]


@pytest.mark.parametrize("program", readme.PROGRAMS, ids=lambda _: "python")
def test_program(muster, program):
    shown = re.findall(r"print\(.*\)  # (.*)", program)
    assert shown and muster.spawn(sys.executable, muster.script(program)).wait().stdout.splitlines() == shown


def test_no_block_is_of_a_kind_that_nothing_runs():
    assert {language for language, _ in readme.BLOCKS} == {"sh", "console", "python"}
