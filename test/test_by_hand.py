"""Agents that are started one by one, with --nodes, --node-rank and --leader."""

import contextlib
import os
import signal
import socket
import sys
from pathlib import Path

import pytest

import beds
from beds.mpi import MPIS
from beds.network import Network
from gangs import FAIL, MPI_SUM, PLACE, POOL_DRIVER, STAY, TORCH_SUM, agent, agents, finish, places, sums
from harness import eventually, reserved_port


@pytest.fixture
def local(muster):
    """Starts an agent on this machine, for a leader on loopback."""
    with reserved_port() as port:

        def start(index, command, *args, nodes=2, **options):
            flags = ["--nodes", nodes, "--node-rank", index, "--leader", f"127.0.0.1:{port}"]
            return muster.start(command, *flags, *args, **options)

        start.port = port
        yield start


@pytest.fixture(scope="module")
def net():
    with Network() as net:
        yield net


def test_agents_that_share_a_machine_share_its_local_ranks(local):
    host = socket.gethostname()
    assert finish([local(i, "run", "-n", 3, *PLACE) for i in (1, 0)]) == [f"{r} 3 {r} 3 0 {host}" for r in range(3)]


def test_pool_over_two_agents(local):
    assert finish([local(i, "drive", "-n", 3, *POOL_DRIVER) for i in (0, 1)]) == [" ".join([socket.gethostname()] * 3)]


def test_a_driver_gets_whole_lines_from_two_agents(muster, local):
    driver = muster.script("""
        import time, muster
        def speak():
            for _ in range(2):
                print("begun", end=" ")
                muster.barrier()
                time.sleep(0.1)  # long enough for the start to be shown
                print("ended")
            print("unfinished", end="")
        muster.Pool().submit_sync(speak)
    """)
    lines = finish([local(i, "drive", sys.executable, driver) for i in (0, 1)])
    assert lines == [f"[{rank}] {text}" for rank in (0, 1) for text in ("begun ended", "begun ended", "unfinished")]


def test_every_agent_has_the_same_verdict_and_report(muster, local):
    running = [local(i, "run", "--report", f"{i}.json", *FAIL, nodes=3) for i in range(3)]
    finish(running, 7)
    assert running[0].said == running[1].said == running[2].said
    assert running[0].said[0].startswith("rank 1 ") and running[0].said[1] == "no data"
    assert muster.report("0.json") == muster.report("2.json")
    assert len(muster.report("2.json")["ranks"]) == 3


def test_a_signal_to_one_agent_reaches_all_ranks(local):
    script = "trap 'echo usr1' USR1; trap 'echo saved; exit' TERM; echo up; while :; do sleep 0.05; done"
    running = [local(i, "run", "sh", "-c", script) for i in (0, 1)]
    for pattern, number in [("^up", signal.SIGUSR1), ("^usr1", signal.SIGTERM)]:
        for one in running:
            one.expect(pattern)
        running[1].signal(number)
    assert finish(running, 143) == ["saved", "saved", "up", "up", "usr1", "usr1"]


def test_restart_takes_in_every_agent(local):
    script = "muster barrier; [ $RANK$MUSTER_ATTEMPT = 10 ] && exit 3; muster barrier && echo $RANK $MUSTER_ATTEMPT"
    assert finish([local(i, "run", "--max-restarts", 1, "sh", "-c", script) for i in (0, 1)]) == ["0 1", "1 1"]


def test_an_agent_without_ranks(local):
    assert finish([local(i, "run", "-n", 1, "echo", "once") for i in (0, 1)]) == ["once"]


def test_the_leader_may_take_master_port(local):
    script = f"[ $MASTER_PORT != {local.port} ]"
    finish([local(i, "run", "sh", "-c", script, env={"MASTER_PORT": local.port}) for i in (0, 1)])


def test_a_node_rank_claimed_twice(local):
    running = [local(i, "run", "true", nodes=3) for i in (0, 1, 1)]
    host = socket.gethostname()
    finish(running, 2)
    assert [one.said[-1] for one in running] == [f"node 1 is claimed twice: by {host} and by {host}"] * 3


def test_agents_that_disagree(local):
    running = [local(0, "run", "true"), local(1, "run", "true", nodes=3)]
    host = socket.gethostname()
    finish(running, 2)
    assert [one.said[-1] for one in running] == [f"node 1 ({host}) has --nodes 3, but node 0 ({host}) has 2"] * 2


def test_the_timeout_lists_who_is_missing(local):
    assert local(0, "run", "--start-timeout", 0.2, "true", nodes=4).wait(124).said == [
        "gave up after 200ms: nodes 1-3 of 4 have not joined"
    ]
    [line] = local(1, "run", "--start-timeout", 0.5, "true").wait(124).said
    assert f"waiting for the leader at 127.0.0.1:{local.port}" in line


def test_a_wrong_secret_is_refused_and_harms_nobody(local):
    leader = local(0, "run", "echo", "fine", env={"MUSTER_SECRET": "right"})
    stranger = local(1, "run", "true", env={"MUSTER_SECRET": "wrong"}).wait(125)
    assert "has another secret: set MUSTER_SECRET" in stranger.stderr
    Path("secret").write_text("right\n")
    assert finish([leader, local(1, "run", "--secret-file", "secret", "echo", "fine")]) == ["fine", "fine"]


def test_the_secret_is_in_no_child_and_no_file(muster, local):
    secret = os.urandom(16).hex()
    running = [local(i, "run", "--log-dir", "logs", *STAY, env={"MUSTER_SECRET": secret}) for i in (0, 1)]
    for one in running:
        one.expect("^up")
    descendants = set(muster.processes()) - {one.pid for one in running}
    assert len(descendants) >= 4
    files = [Path(f"/proc/{pid}/{part}") for pid in descendants for part in ("environ", "cmdline")]
    files += [path for path in muster.folder.rglob("*") if path.is_file()]
    assert [path for path in files if secret.encode() in path.read_bytes()] == []


def test_ipv6_needs_brackets(muster):
    said = muster.run("run", "--nodes", 2, "--node-rank", 1, "--leader", "::1:7000", "true", status=2).stderr
    assert "write [::1]:7000" in said


def test_ipv6_loopback(muster, net):
    flags = ["--nodes", 2, "--leader", "[::1]:7000"]
    finish([muster.start("run", *flags, "--node-rank", i, "muster", "barrier", under=net.enter("n1")) for i in (0, 1)])


def test_places_on_three_machines(muster, net):
    assert finish(agents(muster, net, "run", "-n", 5, *PLACE, nodes=3)) == places(2, 2, 1)


@contextlib.contextmanager
def names(net, **files):
    """Gives machines another /etc/hosts for a while."""
    before = {node: net.hosts_file(node).read_text() for node in files}
    try:
        for node, text in files.items():
            net.hosts_file(node).write_text(text)
        yield
    finally:
        for node, text in before.items():
            net.hosts_file(node).write_text(text)


def test_an_agent_waits_for_the_leaders_name(muster, net):
    with names(net, n2="127.0.0.1 localhost\n"):
        second = agent(muster, net, 1, "run", *PLACE)
        second.expect(r"waiting for the leader at n1:7000 \(.*lookup n1")
    assert finish([second, agent(muster, net, 0, "run", *PLACE)]) == places(1, 1)


def test_torch_over_ipv6_where_names_lead_only_to_loopback(muster, net):
    with names(net, n1="127.0.1.1 n1\n", n2="127.0.1.1 n2\n"):
        running = agents(muster, net, "run", beds.python("torch"), TORCH_SUM, leader=f"[{net.ipv6('n1')}]:7000")
        assert finish(running) == sums(2)


@pytest.mark.parametrize("mpi", MPIS, ids=str)
def test_mpi_across_machines(muster, net, mpi):
    assert finish(agents(muster, net, "run", "-n", 3, mpi.python, MPI_SUM, env=mpi.on_nodes)) == sums(3)


PING_STORE = """
import socket, struct, sys
with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as store:
    try:
        store.sendall(struct.pack("<BIBI", 0, 0x3C85F7CE, 13, 42))
        print("admitted" if store.recv(4) == struct.pack("<I", 42) else "refused")
    except ConnectionError:
        print("refused")
"""


@pytest.mark.parametrize("allowed", [False, True])
def test_the_store_admits_the_gang_and_who_is_allowed(muster, net, allowed):
    flags = ["--port-range", "7100-7109", *(["--allow", f"{net.ipv4('n3')}/32"] if allowed else [])]
    running = agents(muster, net, "run", *flags, "sh", "-c", "echo $MASTER_ADDR $MASTER_PORT; exec sleep 600")
    [(host, port)] = running[1].expect(r"^(\S+) (\d+)$")
    assert host == net.ipv4("n1") and 7100 <= int(port) <= 7109

    def ping(machine, host):
        return net.run(machine, [sys.executable, "-c", PING_STORE, host, port]).stdout.strip()

    assert ping("n2", host) == ping("n2", net.ipv6("n1")) == "admitted"
    assert ping("n3", host) == ("admitted" if allowed else "refused")
    assert ping("ctl", host) == "refused"
    muster.run("stop", under=net.enter("n2"))
    finish(running, 143)


def test_a_large_argument_crosses_once_for_each_machine(muster, net):
    def received():
        return int(net.run("n2", ["cat", "/sys/class/net/eth0/statistics/rx_bytes"]).stdout)

    size, before = 16 << 20, received()
    driver = f"import muster; print(*set(muster.Pool().submit_sync(len, bytes({size}))))"
    assert finish(agents(muster, net, "drive", "--per-node", 3, sys.executable, "-c", driver)) == [str(size)]
    assert size < received() - before < 1.5 * size


def test_a_served_pool_from_a_login_node(muster, net):
    login = {"under": net.enter("ctl")}
    running = agents(muster, net, "serve", "--name", "llm", "-n", 3)
    eventually(lambda: ["llm", "serve", "3", "2", "n1"] == muster.run("ps", **login).stdout.split()[9:14])

    driver = muster.spawn(*net.enter("ctl"), *POOL_DRIVER, "llm")
    assert driver.wait().lines == ["n1 n1 n2"]
    assert muster.run("exec", "llm", *PLACE, **login).lines == places(2, 1)
    assert muster.run("exec", "llm", *FAIL, status=7, **login).said[0].startswith("rank 1 (n1,")

    before = set(muster.processes())
    guest = muster.start("exec", "llm", *STAY, **login)
    guest.expect("^up", 3)
    guest.signal(signal.SIGKILL)
    eventually(lambda: set(muster.processes()) <= before, "the guests to go")

    guest = muster.start("exec", "llm", *STAY, **login)
    guest.expect("^up", 3)
    muster.run("stop", "llm", **login)
    finish(running)
    guest.wait(125)


def test_a_barriers_timeout_does_not_name_ranks_that_wait_under_another_agent(muster, net):
    script = """case $RANK in
        0) muster kv wait arriving; muster barrier --timeout 700ms;;
        1) muster barrier;;
        2) muster kv set arriving yes; muster barrier;;
        3) exec sleep 600;;
    esac"""
    leader, other = agents(muster, net, "run", "-n", 4, "sh", "-c", script)
    leader.expect(r": rank 3 has not reached the barrier")
    finish([leader, other], 124)
