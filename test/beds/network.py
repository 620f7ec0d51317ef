"""Machines made of namespaces: a controller `ctl` and the nodes `n1`, `n2` and `n3`, on a bridge with no route out.

    with Network() as net:
        net.run("n1", ["hostname"]).stdout                  # "n1\\n"
        agent = net.start("n2", [muster, "run", ...])       # a Popen, whose pid is the command's own
        net.cut("n2"); net.heal("n2")
        net.signal("n2", signal.SIGSTOP)                    # freezes the node; SIGKILL crashes it

Each machine has its own interfaces (IPv4 and IPv6), ports, host name and /etc/hosts. Process ids and files are
shared, except for the folder `net.unshared`. Networks have no global name, so any number can run at once. Leaving the
block kills every process on the machines. Needs root.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import eventually, process_state

from . import program

CONTROLLER = "ctl"
NODES = ("n1", "n2", "n3")
_NUMBERS = {CONTROLLER: 254} | {node: number for number, node in enumerate(NODES, 1)}

# Mounts are made anew for each command, because joining a mount namespace would lose the working folder.
_MOUNT = """mount -t sysfs sysfs /sys && mount --bind "$1/hosts" /etc/hosts && mount --bind "$1/unshared" "$2" &&
shift 2 && exec "$@" """


def signal_together(pids, number):
    """Stops the processes before it kills them, so that none lives to report another's death, as in a crash."""

    def send(number):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def stop():  # A process's threads run on until one of them has taken the signal, and an agent wakes its keeper.
        send(signal.SIGSTOP)
        return not any(map(_may_run, pids))

    if number in (signal.SIGSTOP, signal.SIGKILL):
        eventually(stop, "the processes to stop", pause=0.002)
    send(number)


def _may_run(pid):
    with contextlib.suppress(OSError):
        return any(process_state(thread) in ("R", "S") for thread in os.listdir(f"/proc/{pid}/task"))
    return False


class Network:
    """The machines. `folder` is a short, private, shared directory that goes with them."""

    controller = CONTROLLER
    nodes = NODES

    def __enter__(self):
        if os.geteuid() != 0:
            pytest.skip("network namespaces need root")
        self._ip, self._nsenter, self._unshare = program("ip"), program("nsenter"), program("unshare")
        self._holders = {}
        self._started = []
        with contextlib.ExitStack() as stack:
            self.folder = Path(tempfile.mkdtemp(prefix="muster-bed-", dir="/tmp"))
            stack.callback(shutil.rmtree, self.folder)
            stack.callback(self._destroy)
            self.unshared = self.folder / "unshared"
            self.unshared.mkdir()
            for machine in _NUMBERS:
                self._create(machine)
            self._connect()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def ipv4(self, machine):
        return f"10.77.0.{_NUMBERS[machine]}"

    def ipv6(self, machine):
        return f"fd77::{_NUMBERS[machine]}"

    def hosts_file(self, machine):
        """The machine's /etc/hosts, which at first gives every name its IPv4 address. Rewrite it in place."""
        return self.folder / machine / "hosts"

    def enter(self, machine):
        """The words that, put before a command, run it on the machine."""
        mount = [
            self._unshare,
            "--mount",
            "/bin/sh",
            "-c",
            _MOUNT,
            "sh",
            str(self.folder / machine),
            str(self.unshared),
        ]
        return [*self._join(machine), *mount]

    def run(self, machine, command, *, timeout=60, **options):
        """`subprocess.run` on the machine, with the output captured as text."""
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        command = [*self.enter(machine), *command]
        return subprocess.run(command, check=False, capture_output=True, text=True, timeout=timeout, **options)

    def start(self, machine, command, **options):
        """`subprocess.Popen` on the machine. The network reaps it at the end."""
        options.setdefault("stdin", subprocess.DEVNULL)
        self._started.append(subprocess.Popen([*self.enter(machine), *command], **options))
        return self._started[-1]

    def cut(self, node):
        """Drops the node's packets at the bridge. Neither side sees its link go down or gets a reset."""
        self._configure(CONTROLLER, f"link set to-{node} nomaster")

    def heal(self, node):
        self._configure(CONTROLLER, f"link set to-{node} master eth0")
        for machine in _NUMBERS:
            self._configure(machine, "neigh flush all")

    def pids(self, machine):
        """The live processes on the machine, daemons of other beds included."""
        holder = self._holders[machine].pid
        namespace = os.readlink(f"/proc/{holder}/ns/net")
        found = set()
        for name in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{name}/ns/net") == namespace:
                    found.add(int(name))
        return found - {holder}

    def signal(self, machine, number):
        """Signals every process on the machine, and returns their ids."""
        pids = self.pids(machine)
        signal_together(pids, number)
        return pids

    def _join(self, machine):
        return [self._nsenter, "--target", str(self._holders[machine].pid), "--net", "--uts"]

    def _configure(self, machine, *commands):
        batch = "\n".join(commands) + "\n"
        subprocess.run([*self._join(machine), self._ip, "-batch", "-"], input=batch, text=True, check=True, timeout=30)

    def _create(self, machine):
        (self.folder / machine / "unshared").mkdir(parents=True)
        names = "".join(f"{self.ipv4(name)} {name}\n" for name in _NUMBERS)
        self.hosts_file(machine).write_text(f"127.0.0.1 localhost\n::1 ip6-localhost\n{names}")
        # The namespaces last as long as this process, which ends with its stdin even if the tests are killed.
        hold = f"hostname {machine} && echo ready && exec cat"
        holder = subprocess.Popen(
            [self._unshare, "--net", "--uts", "/bin/sh", "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        if holder.stdout.readline() != b"ready\n":
            holder.communicate()
            pytest.skip("this system does not allow new namespaces")
        self._holders[machine] = holder

    def _connect(self):
        # A bridge without an address of its own takes a port's, and changes it when that port is cut.
        self._configure(CONTROLLER, "link add eth0 address 02:00:00:77:00:fe type bridge mcast_snooping 0")
        for node in NODES:
            self._configure(
                CONTROLLER,
                f"link add to-{node} type veth peer name eth0 netns {self._holders[node].pid}",
                f"link set to-{node} master eth0 up",
            )
        for machine in _NUMBERS:
            self._configure(
                machine,
                "link set lo up",
                f"address add {self.ipv4(machine)}/24 dev eth0",
                f"address add {self.ipv6(machine)}/64 dev eth0 nodad",
                "link set eth0 up",
            )
        # The kernel notices new carriers up to a second late, and drops packets until then.
        show = [*self._join(CONTROLLER), self._ip, "-brief", "link", "show", "master", "eth0"]
        eventually(lambda: subprocess.check_output(show, text=True).count(" UP ") == len(NODES), "the links")

    def _destroy(self):
        eventually(lambda: not any(self.signal(machine, signal.SIGKILL) for machine in self._holders), "all to die")
        for process in [*self._started, *self._holders.values()]:
            with process:
                process.kill()
