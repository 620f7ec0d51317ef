"""Programs for the tests of jobs on several machines, and ways to start their agents."""

import contextlib
import json
import os
import re
import signal
import sys
from pathlib import Path
from statistics import mean

import beds
from beds.network import signal_together
from harness import EXAMPLES, PROGRAMS, eventually

# Each rank prints its RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, GROUP_RANK and host.
PLACE = ["sh", "-c", "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_RANK $(hostname)"]
# Each rank says that it is up, and stays.
STAY = ["sh", "-c", "echo up $RANK; exec sleep 600"]
# Each rank says its attempt, its number, the size and its host, and stays until there is a file `end`.
UNTIL_TOLD = ["sh", "-c", "echo up $MUSTER_ATTEMPT $RANK $WORLD_SIZE $(hostname); until [ -e end ]; do sleep 0.1; done"]
# Rank 1 fails, once all are up.
FAIL = ["sh", "-c", "muster barrier; [ $RANK = 1 ] || exec sleep 600; echo no data >&2; exit 7"]
# A driver that prints the host of each worker, in rank order.
POOL_DRIVER = [sys.executable, PROGRAMS / "pool_hosts.py"]
# Each rank prints its number, the size and the sum of the numbers.
TORCH_SUM = PROGRAMS / "torch_sum.py"
MPI_SUM = PROGRAMS / "mpi_sum.py"


def roles(*described):
    return [word for role in described for word in ("--role", role)]


def places(*counts):
    """What PLACE prints with this many ranks on n1, n2 and so on."""
    seats = [(local, count, node) for node, count in enumerate(counts) for local in range(count)]
    return sorted(f"{rank} {len(seats)} {' '.join(map(str, seat))} n{seat[2] + 1}" for rank, seat in enumerate(seats))


def sums(size):
    """What TORCH_SUM and MPI_SUM print."""
    return sorted(f"{rank} {size} {sum(range(size))}" for rank in range(size))


def agent(muster, net, index, command, *args, nodes=2, leader="n1:7000", **options):
    """Starts one agent by hand, on the machine that has its number."""
    flags = ["--nodes", nodes, "--node-rank", index, "--leader", leader]
    return muster.start(command, *flags, *args, under=net.enter(net.nodes[index]), **options)


def agents(muster, net, *args, nodes=2, **options):
    return [agent(muster, net, index, *args, nodes=nodes, **options) for index in range(nodes)]


def await_agents(muster, net, count):
    """Waits until the job has this many agents, spares included."""

    def joined():
        status = json.loads(muster.run("status", "--json", under=net.enter("ctl"), status=None).stdout or "{}")
        return status.get("nodes")

    eventually(lambda: joined() == count, f"{count} agents", pause=0.1)


def finish(running, status=0):
    """Waits for agents, which must all exit with this status, and returns their lines of stdout, sorted."""
    return sorted(line for one in running for line in one.wait(status).lines)


def learn_through_a_kill(start):
    """Has `start` run muster with the example of reinforcement learning, and kills a generator."""
    flags = *roles("trainer=2", "generator=2"), "--until", "trainer", "--max-restarts", 1
    job = start("run", *flags, beds.python("torch"), EXAMPLES / "rl.py", 50)
    job.expect("^reward", 12)
    os.kill(int(job.expect(r"generator 1 is pid (\d+)")[0]), signal.SIGKILL)
    parts = job.wait().stdout.split("make the bridge again", 1)
    before, after = ([float(reward) for reward in re.findall(r"reward (\S+)", part)] for part in parts)
    assert len(before) + len(after) == 50 and "role generator: restarting (1 of 1)" in job.said
    assert mean(before[:3]) < mean(before[-3:]) < mean(after[-3:]) > 3 * before[0]


FAULTS = "killed", "frozen", "cut off"


@contextlib.contextmanager
def fault(kind, net, node):
    """Befalls the muster on a node, and mends what it can afterwards. The launcher's own daemons live on."""

    def is_muster(pid):
        with contextlib.suppress(OSError):
            return Path(f"/proc/{pid}/comm").read_text().startswith("muster")

    def send(number):
        signal_together(list(filter(is_muster, net.pids(node))), number)

    if kind == "cut off":
        net.cut(node)
    else:
        send(signal.SIGKILL if kind == "killed" else signal.SIGSTOP)
    try:
        yield
    finally:
        net.heal(node)
        send(signal.SIGCONT)
