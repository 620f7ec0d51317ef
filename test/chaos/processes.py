"""The processes of a lane, and the part that each plays."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Process:
    pid: int
    parent: int
    state: str
    host: str
    argv: list[str]
    env: dict[str, str]
    role: str = "other"

    def __str__(self):
        return f"{self.role} {self.pid} on {self.host} in state {self.state} ({' '.join(self.argv)[:80]})"


def send(pid, signal):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal)


def pids():
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def scan(hosts, known, ignored):
    """The live processes. `hosts` names the network namespaces, and `known` has the roles of some pids."""
    found = {}
    for pid in sorted(pids() - ignored):
        with contextlib.suppress(OSError):
            stat, argv, env = (_read(pid, part) for part in ("stat", "cmdline", "environ"))
            state, parent = stat.rpartition(")")[2].split()[:2]
            host = hosts.get(os.readlink(f"/proc/{pid}/ns/net"))
            if host and state not in "ZX":
                variables = dict(entry.partition("=")[::2] for entry in env.split("\0"))
                found[pid] = Process(pid, int(parent), state, host, argv.split("\0"), variables)
    for process in found.values():
        process.role = known.get(process.pid) or _role(process, found.get(process.parent))
    return list(found.values())


def _read(pid, part):
    with open(f"/proc/{pid}/{part}", "rb", buffering=0) as file:
        return file.read().decode(errors="replace")


def _role(process, parent):
    name = Path(process.argv[0]).name
    if name.startswith("sshd"):
        return "sshd"
    if parent and parent.argv == process.argv:  # between fork and exec
        return "other"
    if name == "muster-keeper":
        return "keeper"
    if name == "muster" and process.argv[1] == "agent":
        return "agent"
    if name == "ssh":
        return "ssh"
    if name == "muster-warm" or "MUSTER_WARM_PARENT" in process.env:
        return "parent"
    if "MUSTER_JOB" not in process.env:
        return "other"
    if parent and parent.argv[0] == "muster-keeper" and name not in ("sleep", "setsid", "muster"):
        return "rank" if "MUSTER_RANK" in process.env else "driver"
    return "descendant"
