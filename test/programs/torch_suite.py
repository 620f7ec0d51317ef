"""Runs PyTorch's own distributed_test, as it ships in torch, on three ranks. Prints a line for each test.

    torch_suite.py BACKEND [PATTERN...]

Every backend gets the tests that torch would give to gloo. The ranks are forked, which saves importing torch in each.
"""

import fnmatch
import importlib
import multiprocessing
import os
import sys
import tempfile
import unittest

import torch

import muster.torch  # noqa: F401

backend, *patterns = sys.argv[1:]

# The suite chooses its tests by this name as it is imported, and runs them on the backend of the same variable later.
os.environ.update(BACKEND="gloo", WORLD_SIZE="3", INIT_METHOD="file://")
os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
# It asks for eight ranks where three will do.
importlib.import_module("torch.testing._internal.common_distributed").skip_if_small_worldsize = lambda test: test
suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")
suite.BACKEND = os.environ["BACKEND"] = backend
suite.MASTER_ADDR = "127.0.0.1"


class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        suite.INIT_METHOD = f"file://{tempfile.mkdtemp(dir=os.environ['TEMP_DIR'])}/store"  # for a second start
        self._start_processes(multiprocessing.get_context("fork").Process)

    def run_test(self, name, pipe):
        if name.startswith("test_accumulate_gradients"):  # these build no model for a name that they do not know
            suite.BACKEND = "gloo"  # the group has been made already
        assert torch.distributed.get_backend() == backend
        super().run_test(name, pipe)


Tests.setUpClass()
for name in unittest.defaultTestLoader.getTestCaseNames(Tests):
    if any(fnmatch.fnmatch(name, pattern) for pattern in patterns or "*"):
        Tests(name).run(result := unittest.TestResult())
        problems = [text for _, text in result.errors + result.failures]
        print(*problems, sep="\n", end="", file=sys.stderr, flush=True)
        print("result:", name, "failed" if problems else "skipped" if result.skipped else "passed", flush=True)
