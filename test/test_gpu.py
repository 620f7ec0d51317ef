"""What to check on a machine with NVIDIA GPUs, by `make test-gpu`. One GPU will do.

In `make test` the same tests run on the newest torch with gloo and CPUs, which checks that release and the tests.
"""

import functools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import beds
from harness import PROGRAMS
from test_inside_torch import line

SCENES = PROGRAMS / "gpu/scenes.py"


@functools.cache
def count_gpus(python):
    """How many GPUs this Python's torch can use with NCCL, or else why none."""
    if not shutil.which(python):
        return f"there is no {python}: name a Python that has torch in GPU_PYTHON"
    program = """if True:
        import sys, torch, torch.distributed as dist
        if not torch.version.cuda or not dist.is_nccl_available():
            sys.exit(f"torch {torch.__version__} was built without CUDA or NCCL")
        torch.cuda.init()
        print(torch.cuda.device_count())
    """
    result = subprocess.run([python, "-c", program], capture_output=True, text=True, timeout=240, check=False)
    if result.returncode:
        return f"{python} can use no GPU: {result.stderr.strip().splitlines()[-1]}"
    return int(result.stdout)


class Machine:
    def __init__(self, muster, gpu_python):
        self.muster, self.real = muster, gpu_python is not None
        if self.real:
            self.python, self.gpus, self.env = gpu_python, count_gpus(gpu_python), {"DEVICE": "cuda"}
            if isinstance(self.gpus, str):
                pytest.skip(self.gpus)
        else:
            self.python, self.gpus = beds.python("newest"), 2
            self.env = {"DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b"}

    def play(self, scene, *flags, status=0):
        return self.muster.run("run", *flags, self.python, SCENES, scene, env=self.env, status=status, timeout=280)


@pytest.fixture
def machine(muster, request):
    return Machine(muster, request.config.getoption("--gpu-python"))


def test_a_rank_for_each_gpu_is_bound_near_it_and_reaches_the_others(machine):
    job = machine.play("place", "--per-node", "gpu", "--bind", "numa")
    ranks = [json.loads(text) for text in job.lines if text.startswith("{")]
    assert [rank["sum"] for rank in ranks] == [machine.gpus * (machine.gpus + 1) // 2] * machine.gpus
    for rank in ranks:
        near = {int(path.name[3:]) for path in Path(f"/sys/devices/system/node/node{rank['node']}").glob("cpu[0-9]*")}
        if len(near & os.sched_getaffinity(0)) >= machine.gpus:
            assert set(rank["cpus"]) <= near


def test_the_verdict_of_an_error_on_the_device_names_its_rank_and_quotes_it(machine):
    job = machine.play("bad_index", "-n", 2, "--report", "report.json", status=None)
    assert job.returncode != 0 and machine.muster.report()["culprit"]["rank"] == 1, job.stderr
    assert ("device-side assert" if machine.real else "IndexError") in "\n".join(job.said)


def test_the_flight_recorder_shows_who_stays_away_and_the_wait_counts_as_a_hang(machine):
    job = machine.play("stay_away", "-n", 2, "--hang-timeout", "10s" if machine.real else "3s", status=124)
    waits = r"rank 0 has waited \d+s in all_reduce \d+ \(devices.py:\d+\)"
    assert re.fullmatch(rf"no progress for \d+s: {waits} for rank 1, which is at {line('pause', SCENES)}", job.said[-1])


def test_a_timeout_is_blamed_on_the_rank_that_was_waited_for(machine):
    job = machine.play("time_out", "-n", 2, status=None)
    assert re.match(r"rank 1 \(.*\) kept the others waiting", job.said[0]), job.stderr


def test_forked_ranks_can_use_the_device_also_after_a_restart(machine):
    job = machine.play("fail_once", "-n", 2, "--warm", "--max-restarts", 1)
    assert [text for text in job.lines if text[:1].isdigit()] == ["0 3 True"] * 2 + ["1 3 True"] * 2, job.stderr


def test_a_recovery_ends_with_the_weights_of_an_undisturbed_run(machine):
    job = machine.play("recover", "-n", 2, "--max-restarts", 1)
    assert job.lines.count("trained 6") == 2
    assert "recovering (1 of 1): rank 1 starts again, and rank 0 keeps its state" in job.said
