"""The hook is in every Python rank, and the program cannot tell."""

import sys

import pytest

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
