"""`muster ps --all` and `muster status` for jobs that have ended."""

import json
import re
import signal
import stat
import sys

import pytest

import beds
from beds.network import Network
from gangs import STAY, agents, finish
from harness import eventually

FAILS_ONCE = ["sh", "-c", "[ $MUSTER_ATTEMPT = 0 ] && echo no data >&2 && exit 7; echo up; exec sleep 600"]


def listed(muster, **options):
    jobs = json.loads(muster.run("ps", "--all", "--json", **options).stdout)
    return [(job["name"], job["state"], job["exit_code"]) for job in jobs]


def status(muster, name, **options):
    return json.loads(muster.run("status", "--json", name, **options).stdout)


def await_record(muster, text):
    def written():
        try:
            return any(text in path.read_text() for path in muster.folder.glob("state/history/*.json"))
        except FileNotFoundError:
            return False

    eventually(written, "the record")


def test_an_ended_job_has_its_command_attempts_verdict_and_stacks(muster):
    script = muster.script("""
        import os, time
        if os.environ["MUSTER_ATTEMPT"] == "0":
            raise ValueError("no \\x1b]0;data")
        time.sleep(600)
    """)
    muster.run("run", "--name", "train", "-n", 2, "true")
    flags = [
        "--name",
        "train",
        "--max-restarts",
        1,
        "--hang-timeout",
        2,
        "--report",
        "report.json",
        "--log-dir",
        "logs",
    ]
    muster.run("run", *flags, sys.executable, script, "a b", status=124, env={"MUSTER_SECRET": "hush", "TOKEN": "hush"})
    report, seen = muster.report(), status(muster, "train")
    assert seen == status(muster, report["job"]) and {key: seen[key] for key in report} == report
    assert seen["command"] == [sys.executable, str(script), "a b"] and seen["state"] == "ended"
    assert seen["logs"] == str(muster.folder / "logs" / report["job"])

    text = muster.run("status", "train").stdout
    parts = r"\(train\): run, 1 rank on 1 node, failed \(124\).*'a b'.*attempt 0: failed \(1\).*ValueError"
    assert re.search(parts + r".*verdict:\n  no progress.*stacks:.*script.py:4", text, re.DOTALL) and "\x1b" not in text
    assert "script.py:4" in muster.run("stacks", "train").stdout

    assert listed(muster) == [("train", "ended", 0), ("train", "ended", 124)]
    table = muster.run("ps", "--all").stdout.splitlines()
    assert " succeeded " in table[1] and " failed (124) " in table[2]
    assert len(status(muster, table[1].split()[0])["ranks"]) == 2
    assert "kept only of a hang" in muster.run("stacks", table[1].split()[0], status=125).stderr
    assert muster.run("ps", "--json").stdout == "[]\n"
    for command in ["status"], ["status", "other"], ["stop", "train"]:
        muster.run(*command, status=125)

    files = list(muster.folder.glob("state/history/*"))
    assert [stat.S_IMODE(path.stat().st_mode) for path in [*files, files[0].parent]] == [0o600, 0o600, 0o700]
    assert not any("hush" in path.read_text() for path in files)


def test_a_live_job_comes_first_and_a_killed_one_keeps_its_attempts(muster):
    muster.run("run", "--name", "train", "true")
    job = muster.start("run", "--name", "train", "--max-restarts", 1, *FAILS_ONCE)
    job.expect("^up")
    await_record(muster, "no data")
    assert listed(muster) == [("train", "ended", 0), ("train", "running", None)]
    assert status(muster, "train")["attempt"] == 1
    job.signal(signal.SIGKILL)
    job.wait(-signal.SIGKILL)
    assert listed(muster) == [("train", "ended", 0), ("train", "killed", None)]
    assert [attempt["exit_code"] for attempt in status(muster, "train")["attempts"]] == [7]
    assert re.search(r"(?s)killed after at least.*no data.*was killed", muster.run("status", "train").stdout)


def test_only_jobs_that_the_user_starts_are_recorded(muster):
    muster.run("run", "--name", "outer", "-n", 2, "muster", "run", "true")
    muster.spawn(sys.executable, "-c", "import muster; muster.Pool(1).submit_sync(int)").wait()
    assert listed(muster) == [("outer", "ended", 0)]


def test_jobs_on_other_machines(muster):
    with Network() as net:
        afar = {"under": net.enter("ctl")}
        leader, *others = agents(muster, net, "run", "--name", "wide", "--max-restarts", 1, *FAILS_ONCE, nodes=3)
        leader.expect("^up")
        await_record(muster, "no data")
        leader.signal(signal.SIGKILL)
        finish(others, 125)
        seen = status(muster, "wide", **afar)
        assert seen["message"][0].startswith("lost node 0 (n1), the leader") and seen["size"] == 3
        assert [attempt["exit_code"] for attempt in seen["attempts"]] == [7, 125]

        alone = muster.start("run", "--name", "alone", *STAY, under=net.enter("n2"))
        eventually(lambda: "alone" in muster.run("ps", **afar).stdout)
        await_record(muster, "alone")
        alone.signal(signal.SIGKILL)
        alone.wait(-signal.SIGKILL)
        assert listed(muster, **afar) == [("wide", "ended", 125), ("alone", "running", None)]
        assert " unreachable " in muster.run("ps", "--all", **afar).stdout
        assert listed(muster, under=net.enter("n2"))[1] == ("alone", "killed", None)
        eventually(lambda: listed(muster, **afar)[1] == ("alone", "killed", None))


@pytest.mark.parametrize(
    "mount",
    [
        "mount -t tmpfs -o ro tmpfs state",
        "mount -t tmpfs -o size=4k tmpfs state && head -c 4096 /dev/zero >state/filler",
        # A FUSE file system whose server never answers, like a file server that is down.
        "exec 9<>/dev/fuse && mount -i -t fuse -o fd=9,rootmode=40000,user_id=0,group_id=0 hung state",
    ],
    ids=["read-only", "full", "hung"],
)
def test_a_state_folder_that_cannot_be_written_does_no_harm(muster, mount):
    (muster.folder / "state").mkdir()
    under = [beds.program("unshare"), "--mount", "sh", "-c", f'{mount} && "$@"', "sh"]
    if muster.spawn(*under, "true").wait(None).returncode != 0:
        pytest.skip("this system does not allow the mount")
    job = muster.run("run", "-n", 2, "sh", "-c", "sleep 0.3; echo done", under=under)
    assert (job.lines, job.stderr) == (["done"] * 2, "")
