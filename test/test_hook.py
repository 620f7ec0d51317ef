"""The hook is in every Python rank, and the program cannot tell."""

import re
import sys

import pytest

from harness import eventually

SURROUNDINGS = """
import os, subprocess, sys
child = subprocess.check_output([sys.executable, "-c", "import sys; print('_muster_hook' in sys.modules)"])
print("_muster_hook" in sys.modules)
print(sys.path, os.environ.get("PYTHONPATH"), getattr(sys.modules.get("sitecustomize"), "OWNER", None), child)
"""


@pytest.mark.parametrize("path", ["unset PYTHONPATH", "export PYTHONPATH=own:/nowhere"])
@pytest.mark.parametrize("wrapper", ["", "PYTHONPATH=$PYTHONPATH:/more", "PYTHONPATH=/more:$PYTHONPATH"])
def test_a_rank_sees_the_path_and_the_sitecustomize_that_it_would_without_the_hook(muster, path, wrapper):
    (muster.folder / "own").mkdir()
    (muster.folder / "own/sitecustomize.py").write_text("OWNER = 'user'")
    (muster.folder / "show.py").write_text(SURROUNDINGS)
    (muster.folder / "wrapper.sh").write_text(f"{wrapper} {sys.executable} show.py")

    def run(flags):
        return muster.spawn("sh", "-c", f"{path}; muster run {flags} sh wrapper.sh").wait(0)

    hooked, plain = run(""), run("--no-inspect")
    assert hooked.stdout.splitlines() == ["True", plain.stdout.splitlines()[1]]
    assert plain.stdout.startswith("False")
    assert ("user" in hooked.stdout) == ("own" in path)
    assert hooked.stderr == ""


def test_stacks_need_nothing_installed_and_do_no_harm(muster):
    script = muster.script("""
        import ctypes, os

        def stuck():
            return ctypes.PyDLL(None).system(b"echo up; while [ ! -e done ]; do /bin/sleep 0.1; done")

        os.fork() or os._exit(0)
        print("status", stuck())
    """)
    job = muster.start("run", "-n", 2, "/bin/sh", "-c", f"{sys.executable} {script}; true", env={"PATH": "/nowhere"})
    job.expect("up", 2)
    for _ in range(2):
        assert re.search(r"^ranks 0-1 \(.*\n.*\n +stuck +\S+script.py:4$", muster.run("stacks").stdout, re.M)
    (muster.folder / "done").touch()
    assert job.wait().lines == ["status 0"] * 2 + ["up"] * 2 and job.stderr == ""


def test_without_the_hook_stacks_come_from_py_spy(muster):
    script = muster.script("import time\nprint('up')\ntime.sleep(600)")
    muster.start("run", "--no-inspect", sys.executable, script).expect("up")
    eventually(lambda: "script.py:3" in muster.run("stacks").stdout)
