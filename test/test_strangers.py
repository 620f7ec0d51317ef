"""Malformed bytes, stalled clients and crowds, on every socket of a job, leave that job unharmed."""

import contextlib
import json
import os
import random
import select
import struct
import sys

import pytest

from harness import PATIENCE, PROGRAMS, eventually, reserved_port
from listeners import connect, exchange, listeners

RANK = [sys.executable, PROGRAMS / "uses_every_port.py"]
UP = r"^up (\d+) (\d+) (\d+)$"

# Each of our protocols' openings, followed by sizes that are not to be believed.
OPENINGS = [
    b"",
    b"\x16\x03\x01\x3f\xff\x01",
    b"\x00\xce\xf7\x85\x3c\x0b",
    b"PUT /a/b HTTP/1.1\r\nHost: h\r\nContent-Length: 4611686018427387904\r\n\r\n",
    b"muster/1",
    struct.pack("<IIQQI", 5, 0, 1 << 39, 1, 0) + b"Stage",
    struct.pack("<IIQQI", 4, 3, 1 << 39, 1, 0) + b"Dump",
]
STALLED = 70  # more than --http keeps


@pytest.fixture
def held():
    with contextlib.ExitStack() as stack:
        yield stack


def pester(addresses, held):
    noise = random.Random(1).randbytes(70_000)
    for address in addresses:
        for opening in OPENINGS:
            for rest in noise, b"\xff" * 100, bytes(100):
                exchange(address, opening + rest)
        for number in range(STALLED):
            client = held.enter_context(connect(address))
            with contextlib.suppress(ConnectionError):
                client.sendall(OPENINGS[number % len(OPENINGS)][:-1])


def agent(muster, node, port, *flags, **options):
    place = ["--nodes", 2, "--node-rank", node, "--leader", f"127.0.0.1:{port}", "--framework", "paddle"]
    return muster.start("run", *place, *flags, *RANK, **options)


def finish(muster, running):
    (muster.folder / "go").touch()
    assert [one.wait().lines[0] for one in running] == ["sum 3"] * 2


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_job(muster, held, transport):
    env = {"MUSTER_TRANSPORT": "tcp"} if transport == "tcp" else {}
    port, http = held.enter_context(reserved_port()), held.enter_context(reserved_port())
    running = [agent(muster, 0, port, "--http", f"127.0.0.1:{http}", env=env)]
    eventually(lambda: len(listeners([running[0].pid])) == 3, "the leader, --http and the agent's socket")
    pester(early := listeners([running[0].pid]), held)

    running.append(agent(muster, 1, port, env=env))
    stores = {int(number) for one in running for number in one.expect(UP)[0][1:]}
    later = listeners(muster.processes()) - early
    # Besides the two stores, the other agent's socket, two each for the hook and PMIx, and each rank's port and
    # abstract socket.
    assert stores < later and len(later) == (9 if transport == "tcp" else 11)
    pester(later, held)

    assert exchange(http, b"GET /readyz HTTP/1.0\r\n\r\n").startswith(b"HTTP/1.0 200")
    assert len(json.loads(muster.run("status", "--json").stdout)["ranks"]) == 2
    finish(muster, running)


def test_a_meeting_point(muster, held):
    port = held.enter_context(reserved_port())
    running = [muster.spawn(*RANK, 0, f"127.0.0.1:{port}")]
    eventually(lambda: port in listeners(muster.processes()), "rank 0 to listen")
    pester(early := listeners(muster.processes()), held)
    running.append(muster.spawn(*RANK, 1, f"127.0.0.1:{port}"))
    for one in running:
        one.expect(UP)
    pester(listeners(muster.processes()) - early, held)
    finish(muster, running)


@pytest.mark.parametrize("at", ["open ports", "stores"])
def test_a_crowd_leaves_the_job_its_descriptors(muster, held, at):
    limit = 128
    under = ["sh", "-c", f'ulimit -n {limit} && exec "$@"', "sh"]
    port, http = held.enter_context(reserved_port()), held.enter_context(reserved_port())
    running = [agent(muster, 0, port, "--http", f"127.0.0.1:{http}", under=under), agent(muster, 1, port, under=under)]
    (rank, *stores), _ = ([int(number) for number in one.expect(UP)[0]] for one in running)
    [collectives] = (address for address in listeners([rank]) if isinstance(address, int))

    with contextlib.ExitStack() as crowd:
        hang_ups = {address: select.poll() for address in (stores if at == "stores" else [port, http, collectives])}
        for address, poll in hang_ups.items():
            for _ in range(limit):
                poll.register(crowd.enter_context(connect(address)), select.POLLRDHUP)
        for poll in hang_ups.values():
            assert poll.poll(PATIENCE * 1000), "nobody was turned away"
        for pid in running[0].pid, rank:
            assert len(os.listdir(f"/proc/{pid}/fd")) < limit - 8
    if at == "stores":
        running[0].expect(r"clients of port \d+ \(torch\) are turned away, .* 128 open files: raise the hard limit")
    eventually(lambda: len(os.listdir(f"/proc/{running[0].pid}/fd")) < limit // 2, "the crowd to be gone")
    finish(muster, running)
