"""A cgroup that kills muster together with a rank. Its files are stand-ins, and the tests do the killing."""

import sys

import pytest

import gangs
from beds.files import in_oom_group
from beds.network import Network


@pytest.fixture
def net():
    with Network() as net:
        yield net


def test_a_lone_machine_names_its_largest_rank_before_it_is_killed(muster):
    program = "import os, time; kept = b'x' * (int(os.environ['RANK']) << 26); print('up'); time.sleep(600)"
    cgroup = muster.folder / "cgroup"
    job = muster.start("run", "-n", 2, sys.executable, "-c", program, under=in_oom_group(cgroup, 100 << 20))
    job.expect("^up$", 2)
    assert job.said == []
    (cgroup / "memory.stat").write_text(f"anon {90 << 20}\nfile {9 << 20}\nshmem {7 << 20}\n")
    job.expect(r"is running out of memory: 97 of its cgroup's 100 MiB are in use, and rank 1 has the most, \d\d MiB$")
    job.expect("the kernel kills muster too")


@pytest.mark.parametrize(
    ("lost", "grouped", "fault", "hinted"),
    [(0, 0, "killed", True), (1, 1, "killed", True), (1, 0, "killed", False), (1, 1, "cut off", False)],
)
def test_the_others_name_memory_as_a_cause_of_a_lost_node(net, muster, lost, grouped, fault, hinted):
    agents = []
    for index, node in enumerate(["n1", "n2"]):
        under = [*net.enter(node), *(in_oom_group(muster.folder / "cgroup", "max") if index == grouped else [])]
        flags = ["--nodes", 2, "--node-rank", index, "--leader", "n1:7000", "--node-timeout", 3]
        agents.append(muster.start("run", *flags, *gangs.STAY, under=under))
    for agent in agents:
        agent.expect("^up")
    with gangs.fault(fault, net, net.nodes[lost]):
        verdict = agents[1 - lost].wait(125).said[-1]
    assert verdict.startswith(f"lost node {lost} ") and ("may have run out of memory" in verdict) == hinted
