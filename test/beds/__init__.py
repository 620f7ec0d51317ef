"""The outside software that tests run against. `install.sh` installs it; a test skips where any of it is missing."""

import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

ROOT = Path(os.environ.get("MUSTER_TESTBEDS") or Path.home() / ".cache/muster-testbeds")

# What the tests use of each environment, whose installation may have stopped half way.
_MODULES = {
    "torch": "torch numpy sklearn mpi4py cloudpickle ipykernel jupyter_client zmq expecttest",
    "torch-old": "torch numpy cloudpickle expecttest",
    "newest": "torch jax jaxlib numpy cloudpickle",
    "deepspeed": "torch deepspeed",
    "openmpi4": "mpi4py numpy cloudpickle",
    "openmpi4-debian": "mpi4py numpy cloudpickle",
    "openmpi5": "mpi4py numpy cloudpickle zmq",
    "frameworks": "torch accelerate numpy scipy cloudpickle paddle mindspore jax jaxlib",
    "models": "torch transformers safetensors tokenizers huggingface_hub accelerate lightning",
}
_FILES = {"models": ["distilgpt2/config.json", "distilgpt2/tokenizer.json", "distilgpt2/model.safetensors"]}
_FIND_MODULES = """
import importlib.util, sys
if missing := [name for name in sys.argv[1:] if not importlib.util.find_spec(name)]:
    sys.exit("no module " + ", ".join(missing))
"""


def program(name, bed=None):
    """The path of a program, from the named environment or else from the system."""
    search = str(ROOT / bed / "bin") if bed else f"{os.environ['PATH']}:/usr/sbin:/sbin"
    path = shutil.which(name, path=search)
    if path is None:
        _skip(f"{name} is missing{f' from the test bed {bed!r}' if bed else ''}")
    if missing := [file for file in _FILES.get(bed, ()) if not (ROOT / bed / file).exists()]:
        _skip(f"{missing[0]} is missing from the test bed {bed!r}")
    if bed in _MODULES and (why := _failure(ROOT / bed / "bin/python", "-c", _FIND_MODULES, *_MODULES[bed].split())):
        _skip(f"the test bed {bed!r} is incomplete ({why})")
    return path


def python(bed):
    """The interpreter of the named environment."""
    return program("python", bed)


def compiler(name, header):
    """The path of a C or C++ compiler of the system's that can build a program with this header."""
    path = program(name)
    if why := _failure(path, "-include", header, "main.c"):
        _skip(f"{name} cannot build a program with {header} ({why})")
    return path


def unshare():
    """The path of unshare, where it may make pid namespaces. Being root is not enough in a container."""
    path = program("unshare")
    if why := _failure(path, "--pid", "--fork", "--mount-proc", "true"):
        pytest.skip(f"a pid namespace needs root ({why})")
    return path


def _skip(why):
    pytest.skip(f"{why}: run `make testbeds`")


@functools.cache
def _failure(*command):
    """Why a command fails, if it does, in a scratch folder that holds an empty program as main.c."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "main.c").write_text("int main(void) { return 0; }\n")
        try:
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120, check=False)
        except OSError as error:
            return str(error)
    return result.returncode and (result.stderr.strip().partition("\n")[0] or f"status {result.returncode}")
