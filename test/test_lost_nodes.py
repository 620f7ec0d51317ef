"""Machines that crash, freeze or are cut off in the middle of a job."""

import signal
import sys

import pytest

from beds.network import Network
from gangs import STAY, agents, finish
from harness import eventually

QUICK = ["--node-timeout", 2, "--fail-grace", 1]
FAULTS = {
    "killed": lambda net, node: net.signal(node, signal.SIGKILL),
    "frozen": lambda net, node: net.signal(node, signal.SIGSTOP),
    "cut off": lambda net, node: net.cut(node),
}


@pytest.fixture
def net():
    with Network() as net:
        yield net


def gang(muster, net, *args):
    running = agents(muster, net, "run", *QUICK, *args, nodes=3)
    for one in running:
        one.expect("^up")
    return running


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("lost", [0, 1])
def test_survivors_name_the_lost_node(muster, net, fault, lost):
    running = gang(muster, net, *STAY)
    node = net.nodes[lost]
    FAULTS[fault](net, node)
    victim = running.pop(lost)
    finish(running, 125)
    for one in running:
        assert one.said[-1].startswith(f"lost node {lost} ({node})")
    assert [net.pids(other) for other in net.nodes if other != node] == [set(), set()]
    if fault != "killed":
        net.signal(node, signal.SIGCONT)
        victim.wait(125)
        assert net.pids(node) == set()


def test_time_spent_suspended_does_not_count(muster, net):
    running = gang(muster, net, "sh", "-c", "echo up; muster kv wait go")
    for node in net.nodes:
        net.signal(node, signal.SIGSTOP)
    muster.spawn("sleep", 3).wait()
    for node in net.nodes:
        net.signal(node, signal.SIGCONT)
    [record] = muster.folder.glob("state/jobs/*.json")
    muster.run("kv", "set", "go", "now", env={"MUSTER_SOCKET": muster.report(record)["socket"]})
    finish(running)


def test_a_driver_hears_of_a_lost_node(muster, net):
    driver = muster.script("""
        import signal, time
        import muster

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            muster.Pool().submit_sync(lambda: print("up") or time.sleep(600))
        except muster.RankDied as error:
            print("lost", error.rank)
    """)
    leader, other = agents(muster, net, "drive", "--node-timeout", 2, sys.executable, driver)
    leader.expect("up$", 2)
    net.cut("n2")
    assert finish([leader, other], 125) == ["[0] up", "[1] up", "lost 1"]
    assert leader.said[-1].startswith("lost node 1 (n2), with rank 1: silent")


@pytest.mark.parametrize("call", ["muster.barrier()", "world.barrier()"])
def test_a_lost_leader_is_no_ranks_fault(muster, net, call):
    script = muster.script(f"""
        import signal, time, muster
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        world = muster.world()
        world.barrier()
        print("up")
        try:
            {call} if muster.rank() else time.sleep(600)
        except muster.RankDied as error:
            print(error.rank, error)
    """)
    leader, *others = gang(muster, net, "--fail-grace", "1m", sys.executable, script)
    leader.signal(signal.SIGKILL)
    for line in set(finish(others, 125)) - {"up"} or [""]:
        assert line.startswith("-1 the job has ended: lost node 0 (n1), the leader")


def test_ranks_that_were_signalled_keep_their_grace_when_the_leader_is_lost(muster, net):
    script = "trap 'echo saving; sleep 4; echo saved; exit' TERM; echo up; while :; do sleep 0.1; done"
    leader, *others = gang(muster, net, "sh", "-c", script)
    leader.signal(signal.SIGTERM)
    for one in others:
        one.expect("^saving")
    leader.signal(signal.SIGKILL)
    assert finish(others, 125).count("saved") == 2


def test_an_agent_that_gives_up_a_stalled_leader_is_not_blamed(muster, net):
    running = gang(muster, net, *STAY)
    net.signal("n1", signal.SIGSTOP)
    finish(running[1:], 125)
    net.signal("n1", signal.SIGCONT)
    assert "it hung up after node 0 (n1), the leader, had stood still for" in running[0].wait(125).said[-1]


def served_from_afar(muster, net, text):
    """A pool on n1 and n2, and a driver on n3 that has run a task. `text` is the rest of its program."""
    running = agents(muster, net, "serve", "--name", "llm", *QUICK)
    eventually(lambda: list(muster.folder.glob("state/jobs/*.json")), "the job's record")
    start = "import muster, os, time; pool = muster.Pool(job='llm'); pool.submit_sync(int); print('up');"
    driver = muster.spawn(*net.enter("n3"), sys.executable, "-uc", start + text)
    driver.expect("^up")
    return running, driver


@pytest.mark.parametrize("fault", FAULTS)
def test_a_driver_on_another_machine_hears_of_a_lost_leader(muster, net, fault):
    _, driver = served_from_afar(muster, net, "pool.submit_sync(time.sleep, 600)")
    FAULTS[fault](net, "n1")
    assert "RankDied: the job has ended: lost node 0 (n1), the leader" in driver.wait(1).stderr
    net.signal("n1", signal.SIGKILL)


def test_an_idle_driver_on_another_machine_hears_the_verdict(muster, net):
    text = "\nwhile not os.path.exists('go'): time.sleep(0.01)\npool.submit_sync(int)"
    (leader, other), driver = served_from_afar(muster, net, text)
    other.signal(signal.SIGKILL)
    leader.wait(125)
    (muster.folder / "go").touch()
    assert "the job has ended: lost node 1 (n2)" in driver.wait(1).stderr


def test_a_pool_waits_for_a_suspended_driver_but_not_for_one_that_is_cut_off(muster, net):
    text = "pool.submit_sync(lambda: [print('tick') or time.sleep(0.1) for _ in range(6000)])"
    (leader, _), driver = served_from_afar(muster, net, text)
    driver.expect("tick$")
    net.signal("n3", signal.SIGSTOP)
    muster.spawn("sleep", 3).wait()
    assert leader.stdout == ""
    net.cut("n3")
    leader.expect("tick$")
