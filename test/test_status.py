"""`muster status` and `muster stacks`: finding who holds a job up."""

import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest

import beds
import muster as m
from beds.network import Network
from gangs import agents
from harness import PROGRAMS, eventually
from terminal import Terminal

SKIPS = [sys.executable, PROGRAMS / "skips_barrier.py"]


def status(muster, *args, **options):
    return json.loads(muster.run("status", "--json", *args, **options).stdout)


def diagnosed(muster, pattern, **options):
    """Wait for a diagnosis, and return the status that has it."""
    seen = []

    def matches():
        seen[:] = [status(muster, **options)]
        return re.fullmatch(pattern, seen[0]["diagnosis"])

    try:
        eventually(matches)
    except AssertionError:
        raise AssertionError(f"no diagnosis {pattern!r} in {seen}") from None
    return seen[0]


@pytest.fixture(scope="module")
def net():
    with Network() as network:
        yield network


def start_across(muster, net, *program):
    running = agents(muster, net, "run", "-n", 4, *program)
    for agent in running:
        agent.expect("^up", 2)
    return running


def test_the_rank_that_deadlocks_before_a_barrier_is_found_from_any_machine(muster, net):
    running = start_across(muster, net, *SKIPS, "deadlock")
    for machine in "n1", "n2", "ctl":  # the last has no agent, only the state folder
        seen = diagnosed(muster, r"ranks 0-1,3 have waited \d+s in a barrier for rank 2", under=net.enter(machine))
    ranks = seen["ranks"]
    assert [rank["host"] for rank in ranks] == ["n1", "n1", "n2", "n2"]
    assert [rank["wait"] and rank["wait"]["for"] for rank in ranks] == ["2", "2", None, "2"]
    assert all(rank["memory_bytes"] > 1e6 and rank["cpu_seconds"] > 0 for rank in ranks)
    assert "skips_barrier" in Path(f"/proc/{ranks[2]['pid']}/cmdline").read_text()

    odd, rest = re.split(r"^(?=ranks? \S+ \()", muster.run("stacks", under=net.enter("n1")).stdout, flags=re.M)[1:]
    assert odd.startswith("rank 2 (n2, pid ") and re.search(r"load_batch +\S+skips_barrier.py:14", odd)
    assert rest.startswith("ranks 0-1,3 (2 hosts)") and "barrier" in rest
    running[0].expect("^muster: waiting: ranks 0-1,3 in a barrier for rank 2$")


def test_a_stopped_rank_is_found_and_looking_does_no_harm(muster, net):
    running = start_across(muster, net, *SKIPS, "stop")
    seen = diagnosed(muster, r".* in a barrier for rank 2, which is stopped", under=net.enter("n1"))
    assert seen["ranks"][2]["state"] == "stopped"
    assert "rank 2 (n2, " in muster.run("stacks", under=net.enter("n1")).stdout
    os.kill(seen["ranks"][2]["pid"], signal.SIGCONT)
    for agent in running:
        agent.wait()


def test_an_agent_that_does_not_answer_is_named(muster, net):
    running = agents(muster, net, "run", "--node-timeout", "10m", "sh", "-c", "echo up; exec sleep 600")
    running[1].expect("up")
    running[1].signal(signal.SIGSTOP)
    diagnosed(muster, "rank 1 is out of reach: the agent on n2 does not answer", under=net.enter("n1"))


def test_many_ranks_fold_into_a_few_rows(muster):
    script = "echo up; case $RANK in 7) exit;; 40) while :; do :; done;; *) exec sleep 600;; esac"
    muster.start("run", "-n", 100, "sh", "-c", script).expect("up", 100)
    diagnosed(muster, r"rank 40 is running; ranks 0-6,8-39,41-99 are asleep, and silent for \S+; rank 7 has exited")
    rows = [re.split("  +", row) for row in muster.run("status").stdout.splitlines()[4:]]
    assert [(row[0], row[3]) for row in rows] == [
        ("0-6,8-39,41-99", "sleeping"),
        ("7", "exited (0)"),
        ("40", "running"),
    ]
    assert len(muster.run("status", "--all").stdout.splitlines()) == 104


def test_waits_for_keys_are_shown_as_text(muster):
    muster.start("run", "-n", 2, "sh", "-c", r"""echo up; muster kv get "$(printf 'a\033[2Jb')" """).expect("up", 2)
    diagnosed(muster, r'ranks 0-1 have waited \d+s for the key "a\\x1b\[2Jb"')
    assert "\x1b" not in muster.run("status").stdout + muster.run("ps").stdout + muster.run("stacks").stdout


def test_who_waits_in_torchs_store(muster):
    program = "import os, time; print('up'); os.environ['RANK'] == '0' and time.sleep(600)\n"
    program += "import torch.distributed as dist; dist.init_process_group('gloo')"
    muster.start("run", "-n", 2, beds.python("torch"), "-c", program).expect("up", 2)
    diagnosed(muster, r'rank 1 has waited \d+s for the key ".*" of torch\'s store')


def test_a_script_with_its_own_port_gets_a_hint(muster):
    program = "import torch.distributed as dist; dist.init_process_group('gloo', 'env://')"
    job = muster.start("run", "sh", "-c", f'MASTER_PORT=1 exec {beds.python("torch")} -c "{program}"')
    job.expect("needs --torch-store rank0")


def test_go_ranks_show_their_collective_and_their_stacks(muster, go_program):
    muster.start("run", "-n", 3, go_program("test/programs/straggler")).expect("up", 3)
    diagnosed(muster, r"ranks 0,2 have waited \d+s in .*[aA]ll[rR]educe.* for rank 1")
    stacks = muster.run("stacks").stdout
    assert re.search(r"^rank 1 \(.*\n.*\n +time.Sleep .*\n +main.nap .*\n +main.main ", stacks, re.M)


def test_workers_show_their_task_and_stacks_with_nothing_installed(muster, monkeypatch):
    def stall():
        print("up")
        __import__("ctypes").PyDLL(None).pause() if m.rank() == 1 else m.barrier()  # with the GIL held
        time.sleep(600)

    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    pool = m.Pool(3)
    assert status(muster)["diagnosis"] == "the pool is idle"
    pool.submit(stall)
    seen = diagnosed(muster, r"ranks 0,2 have waited \d+s in a barrier for rank 1")
    assert [rank["task"] for rank in seen["ranks"]] == ["stall"] * 3 and seen["pool"]["unfinished_tasks"] == 1
    assert re.search(r"^rank 1 \(.*\n.*\n +stall .*\n(.*\n)*ranks 0,2 \(", muster.run("stacks").stdout, re.M)
    pool.abort()


def test_stacks_say_what_they_lack(muster):
    script = f"echo up; [ $RANK = 0 ] && exec sleep 600; exec {os.path.realpath(sys.executable)} -c 'input()'"
    Path("bare").mkdir()
    Path("bare/sh").symlink_to("/bin/sh")
    Path("bare/sleep").symlink_to("/bin/sleep")
    reader, writer = os.pipe()
    flags = "-n", 2, "--stdin", 1, "--no-inspect"
    muster.start("run", *flags, "sh", "-c", script, env={"PATH": "bare"}, stdin=reader).expect("up", 2)
    eventually(lambda: re.search("(?s)runs `sleep 600`.*install py-spy", muster.run("stacks").stdout))
    os.close(reader)
    os.close(writer)


def test_watch_refreshes_until_the_job_ends(muster):
    muster.start("run", "--name", "watched", "sh", "-c", "echo up; exec sleep 600").expect("up")
    assert "watched" in muster.run("__complete", "status", "").lines
    watch = muster.start("status", "--watch", "watched")
    watch.expect(r"^job \w+ \(watched\)", 2)
    muster.run("stop")
    assert watch.wait().said == ["the job has ended: stopped by SIGTERM"]
    assert muster.run("status", status=125).said == ["no job is running"]


def test_a_long_wait_is_a_progress_line_on_a_terminal(muster):
    terminal = Terminal(muster)
    terminal.type("muster run -n 2 sh -c '[ $RANK = 0 ] && read _; muster barrier'\n")
    for _ in range(2):
        terminal.expect(r"muster: waiting: rank 1 in a barrier for rank 0 \(\d+s\)[^\n]*?\r(?!\n)")
    terminal.type("\n")
    terminal.expect(r"\x1b\[K")
    assert terminal.status() == 0
