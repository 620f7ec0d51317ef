"""The error that ended a rank is the one that is shown and blamed, whatever the rank prints afterwards."""

import signal
import sys

import pytest

import beds

PRELUDE = """
import atexit, faulthandler, multiprocessing, os, resource, sys, threading, time, traceback
import muster

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
faulthandler.enable()

def fail():
    raise RuntimeError("Connection closed by peer")

def fail_at_exit():
    threading.main_thread().join()
    fail()

class Loader:
    def __del__(self):
        fail()

muster.barrier()
if muster.rank() == 0:
    time.sleep(600)
"""
RAISE = "raise ValueError('loss is NaN')"
AFTERMATHS = {
    "a destructor": "loader = Loader()",
    "an exit hook": "atexit.register(fail)",
    "a thread": "threading.Thread(target=fail_at_exit).start()",
    "a child": "atexit.register(lambda: (child := multiprocessing.get_context('fork').Process(target=fail),"
    " child.start(), child.join()))",
    "a long log": "atexit.register(lambda: [print('closing shard', i, file=sys.stderr) for i in range(20000)])",
    "a dump": "atexit.register(faulthandler.dump_traceback)",
}


def verdict(muster, program, status):
    """Rank 1 runs the program, and must be blamed."""
    script = muster.script(PRELUDE + program)
    job = muster.run("run", "-n", 2, "--report", "report.json", sys.executable, script, status=status)
    culprit = muster.report()["culprit"]
    assert culprit["rank"] == 1 and len(culprit["stderr_tail"].encode()) <= 16 << 10
    assert len(job.said) <= 12
    return job.said


@pytest.mark.parametrize("aftermath", AFTERMATHS)
def test_the_fatal_exception_outranks_what_follows_it(muster, aftermath):
    said = verdict(muster, f"{AFTERMATHS[aftermath]}\n{RAISE}", 1)
    assert said[2] == "ValueError: loss is NaN" and "Connection closed" not in "".join(said)


@pytest.mark.parametrize("rest", ["'x' * (1 << 20)", r"'\nrow' * 20000"])
def test_a_long_exception_keeps_its_type_and_first_line(muster, rest):
    assert verdict(muster, f"raise ValueError('bad rows' + {rest})", 1)[2].startswith("ValueError: bad rows")


def test_an_ignored_exception_is_not_the_reason_for_an_exit(muster):
    assert verdict(muster, "loader = Loader()\nsys.exit('no data')", 1)[1:-1] == ["no data"]


def test_a_cpp_exception_outranks_the_dump_of_threads(muster):
    source = '#include <stdexcept>\nextern "C" void step() { throw std::runtime_error("CUDA error: misaligned"); }'
    muster.spawn(
        beds.compiler("c++", "stdexcept"), "-shared", "-fPIC", "-o", "step.so", muster.script(source, "step.cc")
    ).wait()
    threads = "for _ in range(90): threading.Thread(target=time.sleep, args=[600], daemon=True).start()\n"
    said = verdict(muster, threads + "import ctypes; ctypes.CDLL('./step.so').step()", 128 + signal.SIGABRT)
    assert said[2].split() == "what(): CUDA error: misaligned".split() and "Thread" not in "".join(said)


def test_a_logged_error_outranks_its_frames_and_the_abort(muster):
    error = "[E ProcessGroupNCCL.cpp:1] NCCL error: unhandled system error"
    frames = r"'\nframe #1: <unknown function> + 0x1000 (0x7f0000001000 in libtorch_cuda.so)' * 400"
    said = verdict(muster, f"print('[rank1]:{error}' + {frames}, file=sys.stderr)\nos.abort()", 128 + signal.SIGABRT)
    assert said[1] == error and "frame #" not in "".join(said)
