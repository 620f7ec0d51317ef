"""Counting accelerators and binding ranks near them. The files of their drivers are stand-ins."""

import os

import pytest

import beds
from beds.files import with_files

CPUS = ["sh", "-c", "echo $LOCAL_RANK $(grep Cpus_allowed_list /proc/self/status | cut -f 2)"]
SIZE = ["sh", "-c", "echo $WORLD_SIZE"]


@pytest.fixture
def crossed(muster):
    """Two CPUs, and a machine whose first GPU is near the second of them."""
    if len(cpus := sorted(os.sched_getaffinity(0))[:2]) < 2:
        pytest.skip("needs two CPUs")
    files = {"sys/devices/system/node/online": "0-1"}
    for node, address in enumerate(["0000:9a:00.0", "0000:18:00.0"]):
        files[f"dev/nvidia{node}"] = ""
        files[f"proc/driver/nvidia/gpus/{address}/information"] = f"Model: \t\t NVIDIA H100\nDevice Minor: \t {node}"
        files[f"sys/bus/pci/devices/{address}/numa_node"] = node
        files[f"sys/devices/system/node/node{node}/cpulist"] = cpus[node]
        files[f"sys/devices/system/cpu/cpu{cpus[node]}/topology/physical_package_id"] = node
    return cpus, with_files(files)


def test_ranks_are_bound_near_their_gpus(muster, crossed):
    (first, second), under = crossed
    commands = [["run", "--per-node", "gpu", "--bind", policy] for policy in ("cores", "numa")]
    for policy in "node", "socket", "exclusive", "core-complex":
        commands.append(["torchrun", "--nproc-per-node=gpu", f"--numa-binding={policy}", "--no-python"])
    for command in commands:
        assert muster.run(*command, *CPUS, under=under).lines == [f"0 {second}", f"1 {first}"]
        swapped = muster.run(*command, *CPUS, under=under, env={"CUDA_VISIBLE_DEVICES": "1,0"})
        assert swapped.lines == [f"0 {first}", f"1 {second}"]


def test_torchruns_binding_needs_a_gpu_for_each_rank(muster, crossed):
    command = "torchrun", "--nproc-per-node=3", "--numa-binding=node", "--no-python", "true"
    job = muster.run(*command, under=crossed[1], status=125)
    assert job.said == ["--numa-binding node: local rank 2 has no GPU to be near"]


def test_an_accelerator_that_cannot_be_counted_asks_for_a_number(muster):
    options = {"under": with_files({"dev/dxg": ""}), "env": {"PYTHON_EXEC": "false"}}
    for command in ["run", "--per-node", "gpu"], ["torchrun", "--nproc-per-node", "auto", "--no-python"]:
        [line] = muster.run(*command, "true", status=2, **options).said
        assert "behind /dev/dxg: give a number" in line
    assert muster.run("run", "--per-node", 2, *SIZE, **options).lines == ["2", "2"]


def test_torch_counts_the_devices_that_muster_cannot(muster):
    """The torch is real, and has been told of a plug-in's three devices."""
    muster.script(
        """
        import types, torch
        print("a plug-in's greeting")
        torch.utils.rename_privateuse1_backend("odd")
        torch._register_device_module("odd", types.SimpleNamespace(is_available=lambda: True, device_count=lambda: 3))
        torch.accelerator.is_available, torch.accelerator.device_count = lambda: True, lambda: 3
        torch.accelerator.current_accelerator = lambda **_: torch.device("odd")
        """,
        "sitecustomize.py",
    )
    options = {"under": with_files({}), "env": {"PYTHON_EXEC": beds.python("torch"), "PYTHONPATH": muster.folder}}
    for kind in "odd", "auto":
        assert muster.run("torchrun", "--nproc-per-node", kind, "--no-python", *SIZE, **options).lines == ["3"] * 3


def test_npu_counts_ascends_devices(muster):
    under = with_files({"dev/davinci0": "", "dev/davinci1": "", "dev/nvidia0": ""})
    assert muster.run("torchrun", "--nproc-per-node", "npu", "--no-python", *SIZE, under=under).lines == ["2", "2"]
