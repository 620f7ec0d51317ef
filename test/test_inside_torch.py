"""Finding who holds up a torch job that has never heard of muster."""

import re
import sys
import urllib.request
from pathlib import Path

import pytest

import beds
from beds.network import Network
from gangs import agents
from harness import PROGRAMS, eventually, reserved_port
from test_status import diagnosed, status

STALLS = PROGRAMS / "stalls.py"


def line(comment, program=STALLS):
    """A pattern for the place of the line that has this comment."""
    lines = program.read_text().splitlines()
    return f"{program.name}:{next(n for n, text in enumerate(lines, 1) if f'  # {comment}' in text)}"


WAITED = rf"ranks 0-1,3 have waited \d+s in all_reduce \d+ \({line('reduce')}\) for rank 2, which is at "


def play(muster, running, scenes, **options):
    """Checks the diagnosis of each scene, and ends it. Yields the status in between."""
    for scene, diagnosis in scenes.items():
        running.expect(f"^{scene}$")
        yield scene, diagnosed(muster, diagnosis + "(; rank . is a straggler.*)?", **options)
        Path(scene).touch()


SCENES = {
    "skip": WAITED + line("pause"),
    "loader": WAITED + line("load"),
    "gil": WAITED + line("hold"),
    "chain": rf"rank 0 has waited \d+s in all_reduce 1 \({line('reduce')}\) for rank 1, "
    rf"which waits in barrier 1 \({line('second')}\) for rank 2, which is at {line('pause')}",
    "mismatch": rf"ranks 0-1,3 have waited \d+s in all_reduce 1 of 4 float32 \({line('reduce')}\), "
    rf"but rank 2 called broadcast of 4 float32 \({line('odd')}\)",
}
ORDER = "skip", "loader", "gil", "chain", "anew", "mismatch"


def test_each_kind_of_stall_is_named(muster):
    job = muster.start("run", "-n", 4, beds.python("torch"), STALLS, *ORDER, env={"PATH": "/usr/bin:/bin"})
    for scene, seen in play(muster, job, SCENES):
        wait = seen["ranks"][0]["wait"]
        if scene == "skip":
            assert (wait["kind"], wait["for"], wait["site"]) == ("collective", "2", line("reduce"))
            assert seen["ranks"][2]["wait"] is None and seen["ranks"][2]["at"] == line("pause")
            job.expect(rf"^muster: waiting: ranks 0-1,3 in all_reduce 2 .* for rank 2, which is at {line('pause')}$")
        if scene == "gil":
            assert re.search(rf"^rank 2 \(.*\n.*\n +gil +\S+{line('hold')}$", muster.run("stacks").stdout, re.M)
    assert wait["mismatch"].startswith("rank 2 called broadcast")
    assert re.sub(r"(?m)^(muster: waiting|.*hostname of the client socket|.*fork).*\n", "", job.stderr) == ""


def test_so_it_is_across_machines_on_the_oldest_torch(muster):
    with Network() as net:
        program = beds.python("torch-old"), STALLS, "straggler", *ORDER
        running, here = agents(muster, net, "run", "-n", 4, *program), {"under": net.enter("n1")}
        running[0].expect("^straggler$")
        eventually(lambda: [r["rank"] for r in status(muster, **here)["ranks"] if r["straggler"]] == [2])
        Path("straggler").touch()
        assert len(list(play(muster, running[0], SCENES, **here))) == len(SCENES)


def test_a_straggler_is_named_and_an_even_job_names_nobody(muster):
    with reserved_port() as port:
        program = beds.python("torch"), STALLS, "even", "anew", "straggler"
        job = muster.start("run", "-n", 4, "--http", f"127.0.0.1:{port}", *program)
        job.expect("^training$", 4)
    began = status(muster)["seconds"]
    while (seen := status(muster))["seconds"] < began + 6:
        assert not any(rank["straggler"] for rank in seen["ranks"]), seen
    Path("even").touch()
    ranks = diagnosed(muster, r".*; rank 2 is a straggler: the others have waited \S+ of the last \S+ for it")["ranks"]
    assert max(ranks, key=lambda rank: rank["awaited_seconds"])["rank"] == 2
    metrics = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
    assert float(re.search(r'^muster_rank_awaited_seconds\{rank="2".* (\S+)$', metrics, re.M)[1]) > 0
    assert "AWAITED" in muster.run("status").stdout
    Path("straggler").touch()
    job.wait()


def test_when_torch_times_out_the_verdict_names_the_rank_that_was_waited_for(muster):
    job = muster.run("run", "-n", 4, "--report", "report.json", beds.python("torch"), STALLS, "timeout", status=1)
    verdict = "\n".join(job.said)
    assert re.match(rf"rank 2 \(.*\) kept the others waiting.*\n +until +\S+{line('pause')}\n +timeout ", verdict)
    assert re.search(WAITED + line("pause"), verdict) and "timed out waiting" in verdict
    report = muster.report()
    assert report["culprit"]["rank"] == 2 and any(line("pause") in text for text in report["stacks"])


def test_when_gloo_aborts_over_a_size_the_verdict_names_the_odd_rank(muster):
    job = muster.run("run", "-n", 4, beds.python("torch-old"), STALLS, "larger", status=None)
    assert re.match(r"rank 2 \(.*\) called another collective than the others", job.said[0]), job.stderr
    assert "but rank 2 called all_reduce of 400 float32" in "\n".join(job.said)


def test_collectives_are_progress_and_a_wait_in_one_is_a_hang(muster):
    job = muster.run("run", "-n", 4, "--hang-timeout", "3s", beds.python("torch"), STALLS, "quiet", "skip", status=124)
    assert job.lines == ["quiet"] * 4 + ["skip"] * 4
    assert re.fullmatch(f"no progress for 3s: {WAITED}{line('pause')}", job.said[-1])


def test_the_muster_backend_gives_call_sites_and_stragglers_too(muster):
    job = muster.start("run", "-n", 4, beds.python("torch"), STALLS, "straggler", "skip", env={"BACKEND": "muster"})
    job.expect("^straggler$")
    diagnosed(muster, ".*; rank 2 is a straggler.*")
    Path("straggler").touch()
    diagnosed(muster, rf"ranks 0-1,3 have .* \({line('reduce')}\) for rank 2, which is at {line('pause')}.*")


def test_nccls_records_are_read(muster):
    program = PROGRAMS / "nccl/pipeline.py"
    muster.start("run", "-n", 4, sys.executable, program).expect("up", 4)
    seen = diagnosed(
        muster,
        rf"ranks 0-1 have waited \d+s in all_gather_base 1207 \({line('gather', program)}\) for ranks 2-3, "
        rf"of which rank (2 is|3 waits in recv .* for rank 2, which is) at {line('pause', program)}",
    )
    wait = eventually(lambda: status(muster)["ranks"][3]["wait"])
    assert (wait["what"], wait["for"], wait["site"]) == ("recv", "2", line("receive", program))
    assert seen["ranks"][2]["wait"] is None


@pytest.mark.parametrize(
    ("setting", "why"),
    [("TORCH_FR_BUFFER_SIZE=0", "torch's flight recorder is off"), ("PYTHONPATH=", "the hook is not in the process")],
)
def test_status_says_what_it_cannot_see(muster, setting, why):
    program = "import time, torch.distributed as dist; dist.init_process_group('gloo'); print('up'); time.sleep(600)"
    muster.start("run", "env", setting, beds.python("torch"), "-c", program).expect("up")
    eventually(lambda: f"cannot see the collectives of rank 0: {why}" in muster.run("status").stdout)
