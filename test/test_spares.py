"""Jobs that outlive a machine: spares, late agents, checks and a new leader."""

import json
import signal
import sys
from pathlib import Path

import pytest

import beds
from beds.network import Network
from gangs import FAULTS, UNTIL_TOLD, await_agents, fault, finish
from harness import REPOSITORY, eventually

MACHINES = "n1", "n2", "n3", "ctl"
QUICK = ["--node-timeout", 2, "--fail-grace", 1]
RECOVERABLE = """
    import os, socket, muster

    born = os.environ["MUSTER_ATTEMPT"]

    @muster.recoverable
    def work():
        muster.barrier()
        print("up", os.environ["MUSTER_ATTEMPT"], muster.rank(), socket.gethostname(), "born", born)
        muster.world().recv(bytearray(1), 1 - muster.rank())

    work()
"""


@pytest.fixture
def net():
    with Network() as net:
        yield net


@pytest.fixture
def agent(muster, net):
    """Starts an agent by hand. The leader is on n1."""

    def start(index, *args, nodes=3, command="run", on=None, **options):
        flags = ["--nodes", nodes, "--node-rank", index, "--leader", "n1:7000", *QUICK]
        return muster.start(command, *flags, *args, under=net.enter(on or MACHINES[index]), **options)

    return start


@pytest.fixture
def job(muster, net, agent):
    """Starts all agents, and returns once the leader knows of each."""

    def start(*args, nodes=3, **options):
        running = [agent(index, *args, nodes=nodes, **options) for index in range(nodes)]
        running[0].expect("^up")
        await_agents(muster, net, nodes)
        return running

    return start


def tell_to_end():
    Path("end").touch()


@pytest.mark.parametrize("kind", FAULTS)
def test_a_spare_takes_over_the_ranks_of_a_lost_node(muster, net, job, kind):
    n1, n2, n3 = job("--spares", 1, "-n", 4, "--max-restarts", 1, "--report", "report.json", *UNTIL_TOLD)
    n2.expect("^up", 2)
    with fault(kind, net, "n2"):
        assert sorted(n3.expect("^up .*", 2)) == ["up 1 2 4 n3", "up 1 3 4 n3"]
    n2.wait(-9 if kind == "killed" else 125)
    tell_to_end()
    finish([n1, n3])
    assert n1.said[-1] == "node 2 (n3) takes over ranks 2-3"
    assert [attempt["reason"] for attempt in muster.report()["attempts"]] == ["node_lost", "ok"]


@pytest.mark.parametrize("kind", FAULTS)
def test_the_loss_of_a_spare_does_no_harm(net, job, kind):
    n1, n2, _ = job("--spares", 1, *UNTIL_TOLD)
    with fault(kind, net, "n3"):
        n1.expect(r"lost node 2 \(n3\)")
        tell_to_end()
        assert finish([n1, n2]) == ["up 0 0 2 n1", "up 0 1 2 n2"]


def test_a_job_starts_without_its_spare_and_takes_it_later(net, agent):
    args = "--spares", 1, "--max-restarts", 1, "--replace-timeout", 600, *UNTIL_TOLD
    n1, n2 = agent(0, *args), agent(1, *args)
    n2.expect("^up")
    with fault("killed", net, "n2"):
        n1.expect("no spare is free; waiting up to 10m0s for an agent to come")
    again = agent(1, *args)
    again.expect("^up 1 1 2 n2")
    tell_to_end()
    finish([n1, again])


def test_a_job_waits_only_so_long_for_an_agent(net, job):
    n1, n2, _ = job("--max-restarts", 1, "--replace-timeout", 1, *UNTIL_TOLD)
    with fault("killed", net, "n3"):
        finish([n1, n2], 125)
    assert n1.said[-1] == "no agent came in its place within 1s" and n1.said[-2].startswith("lost node 2 (n3)")


def test_flags_that_cannot_work_are_refused(muster, agent):
    assert "at least one must have ranks" in muster.run("run", "--spares", 1, "true", status=2).stderr
    n1, n2 = agent(0, "--spares", 1, "true"), agent(1, "true")
    assert "--spares" in n2.wait(2).stderr and "--spares" in n1.wait(2).stderr


@pytest.mark.parametrize("kind", FAULTS)
def test_the_survivors_keep_their_state_also_if_the_spare_is_lost_too(muster, net, job, kind):
    slow_on_n3 = '[ $(hostname) != n3 ] || { echo starting; exec sleep 600; }; exec "$@"'
    program = "sh", "-c", slow_on_n3, "sh", sys.executable, muster.script(RECOVERABLE)
    n1, n2, n3, ctl = job("--spares", 2, "--max-restarts", 1, *program, nodes=4)
    n2.expect("^up")
    with fault(kind, net, "n2"):
        n3.expect("^starting")
        with fault(kind, net, "n3"):
            ctl.expect("^up 1 1 ctl born 1")
            n1.expect("^up 1 0 n1 born 0")
    muster.run("stop", under=net.enter("n1"))
    finish([n1, ctl], 143)


def test_a_spare_is_warm(muster, net, job, monkeypatch):
    (site := muster.folder / "site-packages").mkdir()
    (site / "heavy.py").write_text("import os\nwith open('imports', 'a') as file: print(os.uname()[1], file=file)\n")
    monkeypatch.setenv("PYTHONPATH", str(site))
    program = muster.script("import heavy, time\nprint('up')\ntime.sleep(600)\n")
    *_, n3 = job("--spares", 1, "--max-restarts", 1, "--warm", sys.executable, program)
    imports = Path("imports").read_text
    eventually(lambda: imports().count("n3") == imports().count("n1"))
    with fault("killed", net, "n2"):
        n3.expect("^up")
    assert imports().count("n3") == imports().count("n1")


CHECK = 'echo $(hostname) >> checked; [ ! -e sick-$(hostname) ] || { echo "GPU 3 has fallen off the bus"; exit 9; }'


def test_a_machine_that_fails_its_check_gives_way_to_a_spare(job):
    Path("sick-n2").touch()
    n1, n2, n3 = job("--spares", 1, "--check", CHECK, *UNTIL_TOLD)
    tell_to_end()
    assert finish([n1, n2, n3]) == ["up 0 0 2 n1", "up 0 1 2 n3"]
    assert n1.said[:2] == ["node 1 (n2) failed its check, which exited with status 9", "GPU 3 has fallen off the bus"]


def test_the_check_runs_before_each_attempt_and_can_end_the_job(muster):
    flags = "--max-restarts", 5, "--check", CHECK, "--report", "report.json"
    job = muster.run("run", *flags, "sh", "-c", "[ $MUSTER_ATTEMPT = 0 ] || touch sick-$(hostname); exit 3", status=125)
    assert len(Path("checked").read_text().split()) == 3 and job.said[-1] == "GPU 3 has fallen off the bus"
    assert muster.report()["reason"] == "check"


def test_a_check_that_hangs_is_ended(muster):
    job = muster.run("run", "--start-timeout", 1, "--check", "echo asking; sleep 600 & wait", "true", status=125)
    assert "check" in job.said[0] and job.said[1] == "asking" and muster.processes() == []


def test_a_machine_whose_ranks_keep_failing_gives_way(job):
    program = UNTIL_TOLD[-1] + "; [ $(hostname) != n2 ] || exit 5; muster barrier"
    n1, *others = job("--spares", 1, "--max-restarts", 2, "sh", "-c", program)
    tell_to_end()
    finish([n1, *others])
    assert n1.said[-2:] == [
        "the ranks of node 1 (n2) were the culprit 2 times in a row",
        "node 2 (n3) takes over rank 1",
    ]


@pytest.mark.parametrize("kind", FAULTS)
def test_the_lowest_survivor_leads_once_the_old_ranks_have_stopped(muster, net, job, kind):
    """Each rank 0 holds a lock for life, and SIGTERM does not end it. Its children, which may outlive it, do not."""
    lock = "[ $RANK != 0 ] || { trap '' TERM; exec 9>lock; flock -n 9 || echo two at once; }"
    exclusive = f"{lock}; {{ {UNTIL_TOLD[-1]}; }} 9>&-"
    program = UNTIL_TOLD if kind == "frozen" else ["sh", "-c", exclusive]  # a frozen muster can stop nothing
    n1, n2, n3 = job("--spares", 1, "--max-restarts", 1, "--report", "report.json", *program)
    n2.expect("^up")
    before = json.loads(muster.run("status", "--json", under=net.enter("n3")).stdout)
    with fault(kind, net, "n1"):
        n2.expect("^up 1 0 2 n2")
        n3.expect("^up 1 1 2 n3")
        after = json.loads(muster.run("status", "--json", under=net.enter("ctl")).stdout)
    assert (after["job"], after["attempt"]) == (before["job"], 1)
    n1.wait(-9 if kind == "killed" else 125)
    tell_to_end()
    assert "two at once" not in finish([n2, n3])
    assert n2.said[-1] == "n2 leads now, as node 0; restarting (1 of 1)"
    assert [attempt["reason"] for attempt in muster.report()["attempts"]] == ["node_lost", "ok"]
    ended = json.loads(muster.run("status", "--json", before["job"], under=net.enter("ctl")).stdout)
    assert (ended["exit_code"], ended["leader"]) == (0, "n2")


def test_a_late_agent_and_stop_find_the_new_leader(muster, net, job, agent):
    args = "--max-restarts", 2, "--replace-timeout", 600, *UNTIL_TOLD
    _, n2, n3 = job(*args)
    n3.expect("^up")
    with fault("killed", net, "n1"):
        n2.expect("looking for the next")
    again = agent(0, *args)
    again.expect(r"^up 1 \d 3 n1")
    muster.run("stop", under=net.enter("ctl"))
    finish([again, n2, n3], 143)


def test_late_agents_find_the_new_leader_without_a_shared_folder(net, agent):
    def start(index):
        apart = {"MUSTER_DIR": net.unshared / "state", "MUSTER_SECRET": "ours"}
        return agent(index, "--max-restarts", 2, "--replace-timeout", 600, *UNTIL_TOLD, nodes=4, env=apart)

    _, n2, n3, _ = running = [start(index) for index in range(4)]
    for one in running:
        one.expect("^up")
    with fault("killed", net, "n1"):
        n3.expect("looking for the next")
    (n1 := start(0)).expect("^up 1")
    net.signal("ctl", signal.SIGKILL)
    n2.expect("no spare is free")
    (ctl := start(3)).expect("^up 2")
    tell_to_end()
    finish([n1, n2, n3, ctl])


@pytest.mark.parametrize("kind", FAULTS)
def test_half_of_the_agents_do_not_go_on(net, job, kind):
    _, n2, n3, ctl = job("--spares", 2, "--max-restarts", 3, *UNTIL_TOLD, nodes=4)
    n2.expect("^up")
    with fault(kind, net, "n1"), fault(kind, net, "n2"):
        assert finish([n3, ctl], 125) == []
    assert "(n1), the leader" in n3.stderr


def test_the_budget_carries_over_to_the_next_leader(net, job):
    _, n2, n3, ctl = job("--spares", 2, "--max-restarts", 1, *UNTIL_TOLD, nodes=4)
    n2.expect("^up")
    with fault("killed", net, "n1"):
        n3.expect("^up 1")
    with fault("killed", net, "n2"):
        finish([n3, ctl], 125)
    assert "up 2" not in n3.stdout + ctl.stdout


def test_a_repair_puts_workers_on_a_spare(muster, net, job):
    driver = muster.script("""
        import socket, muster
        pool = muster.Pool()
        pool.submit_sync(lambda: muster.state.update(kept=True))
        print("up")
        try:
            while True:
                pool.submit_sync(muster.barrier)
        except muster.RankDied:
            print(pool.repair(), pool.submit_sync(lambda: (socket.gethostname(), bool(muster.state))))
            pool.submit_sync(muster.barrier)
    """)
    n1, _, n3 = job("--spares", 1, sys.executable, driver, command="drive")
    with fault("killed", net, "n2"):
        assert finish([n1, n3]) == ["[1] [('n1', True), ('n3', False)]", "up"]


def test_ddp_ends_with_the_same_weights_without_a_machine_and_then_without_the_leader(muster, net, agent):
    example = beds.python("torch"), REPOSITORY / "examples/ddp_recover.py", "--steps=400", "--log-every=1"
    alone = muster.run("run", "-n", 2, *example).expect(r"^weights \w+", 2)
    args = "--spares", 2, "--max-restarts", 2, "--node-timeout", 10, *example
    n1, _, n3, ctl = (agent(index, *args, nodes=4) for index in range(4))
    n1.expect("^step 5:")
    net.signal("n2", signal.SIGKILL)
    assert int(n3.expect(r"^rank 1, .* begins at step (\d+)")[0]) >= 5
    again = agent(1, *args, nodes=4, on="n2")
    await_agents(muster, net, 4)
    net.signal("n1", signal.SIGKILL)
    assert [line for line in finish([again, n3, ctl]) if line.startswith("weights")] == alone
