"""A lane plays one seed after another, on a network of its own.

It is a process in namespaces of its own, so no signal of its can reach a stranger, whatever is left in its socket
folder or /dev/shm is its job's, and all its processes end with it.
"""

import json
import os
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import beds
from beds.network import Network
from beds.sshd import Sshd

from . import plan, processes, promises
from .trial import SOCKETS, Trial

# The shell stays, as the process that reaps orphans.
_ISOLATE = f"""mkdir -p -m 700 {SOCKETS} && mount -t tmpfs -o mode=700 sockets {SOCKETS} &&
mount -t tmpfs shm /dev/shm && "$@"; exit"""

# A starved machine can miss a timeout honestly. Such a seed is played again, with timeouts this many times as long.
PATIENCES = 1, 3


class Lane:
    """The outside of a lane."""

    def __enter__(self):
        unshare = [beds.program("unshare"), "--pid", "--kill-child", "--mount-proc"]
        self._process = subprocess.Popen(
            [*unshare, "sh", "-c", _ISOLATE, "sh", sys.executable, "-m", __name__],
            cwd=Path(__file__).parent.parent,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def play(self, seed):
        """The outcome: the promises `broken`, the `history` as text, and what a summary counts."""
        print(seed, file=self._process.stdin, flush=True)
        outcome = self._process.stdout.readline()
        if not outcome:
            raise RuntimeError(f"the lane failed at seed {seed}")
        return json.loads(outcome)


class Site:
    """The inside: the machines, and the processes that belong to no trial."""

    def __init__(self, net):
        self.net = net
        self.residents = processes.pids()
        machines = [net.controller, *net.nodes]
        self.hosts = {net.run(m, ["readlink", "/proc/self/ns/net"]).stdout.strip(): m for m in machines}

    @cached_property
    def ssh(self):
        script = Sshd(self.net).__enter__().script  # the servers end with the network
        self.residents = processes.pids()
        return script

    def play(self, seed):
        the_plan, excused = plan.make(seed), []
        for patience in PATIENCES:
            history = Trial(self, the_plan, patience).run()
            broken = promises.check(history)
            if patience == PATIENCES[-1] or not any(isinstance(finding, promises.Slow) for finding in broken):
                break
            excused = [*broken, str(history)]
        return {
            "seed": seed,
            "scenario": the_plan.scenario,
            "features": the_plan.features,
            "faults": [hit.fault.kind for hit in history.hits] + ["crash rank"] * len(history.noted("crash")),
            "statuses": sorted({c.report["exit_code"] for c in history.commands if c.report}),
            "stranger": [c.stdout.decode().partition(":")[0] for c in history.started("stranger")],
            "broken": broken,
            "excused": excused,
            "history": str(history),
        }


if __name__ == "__main__":
    assert os.getppid() == 1, "a lane signals every process that it sees, so it needs a pid namespace"
    with Network() as network:
        site = Site(network)
        for line in sys.stdin:
            print(json.dumps(site.play(int(line))), flush=True)
