"""MindSpore's scheduler where no launcher has started one: the muster binary runs it for as long as rank 0 lives."""

from __future__ import annotations

import socket
import sys
from collections.abc import Mapping

from muster._agent import Agent
from muster._errors import Error
from muster._wire import hello

_SCRIPT = "import mindspore.communication; mindspore.communication.init()"
_running: list[Agent] = []  # a scheduler ends when its connection closes


def family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def start(ip: str, cluster: Mapping[str, str]) -> int:
    """Return the scheduler's port once it listens. `cluster` has the variables that it shares with the workers."""
    with socket.socket(family(ip)) as holder:
        try:
            holder.bind((ip, 0))
        except OSError as error:
            raise Error(f"rank 0 cannot start MindSpore's scheduler at {ip}: {error.strerror}") from None
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # lets the scheduler bind it too
        port: int = holder.getsockname()[1]
        env = {**cluster, "MS_SCHED_PORT": port, "MS_ROLE": "MS_SCHED", "RANK_ID": 0}
        command = ["env", "-u", "MS_NODE_ID", *(f"{name}={value}" for name, value in env.items())]
        address = f"[{ip}]:{port}"
        agent = Agent("sidecar", "--", "MindSpore's scheduler", address, *command, sys.executable, "-c", _SCRIPT)
        try:
            agent.connection.request(hello())
        except BaseException:
            agent.stop()
            raise
    _running.append(agent)
    return port
