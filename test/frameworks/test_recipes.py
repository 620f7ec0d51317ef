"""The commands of docs/recipes.md do what that page says."""

import os
import re
from pathlib import Path

import pytest

import beds
from beds.network import Network
from beds.slurm import Slurm
from harness import BIN, EXAMPLES, REPOSITORY, eventually

COMMANDS = re.findall(r"^```sh\n(.*)\n```", (REPOSITORY / "docs/recipes.md").read_text(), re.MULTILINE)
*TRAINERS, PREEMPTED = COMMANDS


@pytest.fixture(autouse=True)
def checkout(muster, monkeypatch, request):
    bed = "deepspeed" if "deepspeed" in request.node.name else "models"
    Path("examples").symlink_to(EXAMPLES)
    monkeypatch.setenv("PATH", f"{BIN}:{Path(beds.python(bed)).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def trained_together(job):
    """Ranks that see different data end with equal weights only if they have shared their gradients."""
    one, other = re.findall(r"^weights (.*)", job.wait(timeout=250).stdout, re.MULTILINE)
    return one == other


@pytest.mark.parametrize("command", TRAINERS, ids=lambda command: Path(command).stem)
def test_a_trainer(muster, command):
    assert trained_together(muster.spawn(*command.split()))


def test_lightning_does_not_take_slurms_tasks_for_its_ranks(muster):
    with Network() as net, Slurm(net) as slurm:
        command = "srun", "-N1", "muster", "run", "--per-node=2", "examples/train_lightning.py"
        assert trained_together(muster.spawn(*net.enter(net.controller), *command, env={"SLURM_CONF": slurm.conf}))


@pytest.mark.parametrize("grace_time", [0, 10])
def test_a_preempted_job_goes_on_from_the_step_that_it_had_reached(muster, grace_time):
    def logged(pattern):
        return re.findall(pattern, Path("train.log").read_text()) if Path("train.log").exists() else []

    with Network() as net, Slurm(net, grace_time=grace_time) as slurm:
        job = slurm.run(PREEMPTED.split()).stdout.split()[-1]
        eventually(lambda: logged("begins at step 0"))
        slurm.run(["srun", "--partition=urgent", "-N3", "--exclusive", "true"], timeout=100)
        # A requeued job is held for two minutes. It cannot begin in the second in which its credential was revoked.
        slurm.run(["scontrol", "update", f"job={job}", "StartTime=now+3"])
        eventually(lambda: len(logged("begins at")) == 2)
        [saved] = logged(r"saved step (\d+)")
        assert logged(r"begins at step (\d+)") == ["0", saved] != ["0", "0"]
        slurm.run(["scancel", job])
        eventually(lambda: not slurm.run(["squeue", "--noheader"]).stdout, "the job to leave the queue", pause=0.2)
