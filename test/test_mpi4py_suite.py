"""mpi4py's own tests pass under muster, as far as they do under each MPI's launcher.

`make test` runs those that depend most on the launcher, and `make mpi4py-suite` all of them.
"""

import re

import pytest

from beds.mpi import MPIS

LONGEST = 3600  # seconds
SOME = "test_comm", "test_dynproc", "test_environ", "test_session", "test_win", "test_spawn.TestSpawnMultipleWorld"


def pytest_generate_tests(metafunc):
    runs = {"some": (2, ["test/main.py", *SOME])}
    if metafunc.config.getoption("--all-of-mpi4py"):
        runs = {f"all-{ranks}": (ranks, ["test/main.py"]) for ranks in (1, 2)}
        runs["futures"] = 1, ["demo/futures/test_futures.py"]
    metafunc.parametrize(("ranks", "arguments"), runs.values(), ids=runs)


def failures(job):
    return set(re.findall(r"\b(?:FAIL|ERROR): \w+ \(([\w.]+)\)", job.stderr))


@pytest.mark.timeout(2 * LONGEST)
@pytest.mark.parametrize("mpi", MPIS, ids=str)
def test_suite(muster, mpi, ranks, arguments):
    def run(*launcher):
        script, *names = arguments
        job = muster.spawn(*launcher, "-n", ranks, mpi.python, mpi.suite / script, *names, env=mpi.env)
        return job.wait(None, LONGEST)

    ours = run(muster.path, "run")
    summaries = re.findall(r"Ran [1-9]\d* tests in .*", ours.stderr)
    print(*summaries, *re.findall(r"(?:OK|FAILED) \(.*", ours.stderr), *sorted(failures(ours)), sep="\n")
    assert summaries, ours.stderr[-4000:]
    if ours.returncode != 0:
        assert failures(ours) and failures(ours) <= failures(run(*mpi.launcher)), ours.stderr[-4000:]
