"""Times muster's TCPStore beside torch's own libuv server, under the same clients.

Each client connects, publishes a key, reads eight peers' keys and passes four barriers (see storeload/main.go). On a
small machine the clients limit the elapsed time as much as the server does, so the server's own CPU time is shown too.
"""

import argparse
import json
import os
import resource
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from figures import BEDS, ENV, MUSTER, REPOSITORY, Comparison

TORCH_SERVER = """
import socket, sys
from torch.distributed import TCPStore
listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
port = listener.getsockname()[1]
store = TCPStore("127.0.0.1", port, is_master=True, use_libuv=True, master_listen_fd=listener.detach())
print(port, flush=True)
sys.stdin.read()
"""
PHASES = {
    "connect": "Connecting",
    "exchange": "Exchanging keys",
    "barriers": "Four barriers",
    "total": "All of it",
    "server CPU": "The server's CPU time",
}


class Server(NamedTuple):
    pid: int
    port: int


def build(package: str, folder: str) -> str:
    binary = f"{folder}/{Path(package).name}"
    environment = os.environ | {"CGO_ENABLED": "0"}
    subprocess.run(["go", "build", "-o", binary, package], cwd=REPOSITORY, env=environment, check=True)
    return binary


@contextmanager
def serving(*command: str) -> Iterator[Server]:
    """Runs a server that prints its port and lasts until its input ends."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=ENV) as server:
        assert server.stdout is not None
        yield Server(server.pid, int(server.stdout.readline()))


def cpu_seconds(pid: int) -> float:
    """What a process and its live descendants have used."""
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    children = [
        int(child) for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()
    ]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK") + sum(map(cpu_seconds, children))


def measure(load: str, server: Server, clients: int) -> dict[str, float]:
    before = cpu_seconds(server.pid)
    output = subprocess.check_output([load, f"-port={server.port}", f"-clients={clients}"], timeout=300)
    seconds: dict[str, float] = json.loads(output)
    return seconds | {"total": sum(seconds.values()), "server CPU": cpu_seconds(server.pid) - before}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--muster", default=MUSTER, help="the binary to time")
    parser.add_argument("--python", default=str(BEDS / "torch/bin/python"), help="an interpreter that has torch")
    args = parser.parse_args()
    if not os.path.exists(args.python):
        parser.error(f"{args.python} is missing: run `make testbeds`, or pass --python")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        load = build("./bench/storeload", folder)
        servers = {
            "muster": stack.enter_context(serving(args.muster, "run", "-n", "1", "sh", "-c", "echo $MASTER_PORT; cat")),
            "torch": stack.enter_context(serving(args.python, "-c", TORCH_SERVER)),
        }
        runs: dict[str, list[dict[str, float]]] = {name: [] for name in servers}
        for turn in range(args.rounds):
            for name in sorted(servers, reverse=turn % 2 == 1):
                runs[name].append(measure(load, servers[name], args.clients))

    table = Comparison(f"TCPStore with {args.clients:,} clients", ["torch"])
    for phase, case in PHASES.items():
        times = {name: [run[phase] for run in own] for name, own in runs.items()}
        table.row(case, times, goal=0.9 if phase == "total" else None)


if __name__ == "__main__":
    main()
