"""Carries out one plan, and writes down its history."""

import contextlib
import fcntl
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

from harness import BIN, REPOSITORY

from . import faults, processes
from .history import Command, History, Note
from .loop import Loop

PROGRAMS = Path(__file__).parent / "programs"
GANG_PACKAGE = "test/chaos/programs/gang"
GANG = BIN / "test" / GANG_PACKAGE.replace("/", "-")
MUSTER = BIN / "muster"
SOCKETS, SHARED_MEMORY = Path("/tmp/muster-0"), Path("/dev/shm")

# Seconds; far beyond all of a plan's timeouts together.
HANG_TIME, CLEAN_UP_TIME = 40, 10

# The bystander is as close to muster as a stranger gets: its child, in its process group.
BESIDE_A_BYSTANDER = 'sleep 600 >/dev/null 2>&1 & echo "start - 0 - $!" >journal; exec "$@"'


class Trial(Loop):
    """The programs work until they find the file `finish`, which is made only if the job should survive its faults."""

    def __init__(self, site, plan, patience):
        super().__init__()
        self.site, self.plan, self.patience = site, plan, patience
        self.history = History(plan)
        self.folder = site.net.folder / "trial"
        self.secret = secrets.token_hex(32)
        self.finishing = False
        self.faults_over = False  # but for those that wait for the end
        self.passing = 0  # faults that are yet to be undone
        self.frozen = []  # processes, until the others have ended
        self.undo_at_last = []
        self._children = {}
        self._unread = b""

    def run(self):
        ssh = self.site.ssh if self.plan.ssh else None
        with self._furnished():
            self._start_job(ssh)
            for part in faults.inflict(self), self._conduct(), self._call_as_a_stranger(), self._start_drivers():
                self.begin(part)
            if self._await_end(HANG_TIME * self.patience):
                self._mend()
                self._await_end(HANG_TIME)
            self._inspect()
        return self.history

    def scan(self):
        roles = {c.pid: c.role for c in self.history.commands if c.status is None}
        self.read_journal()
        found = processes.scan(self.site.hosts, roles, self.site.residents)
        self.read_journal()
        # A bystander is told by its pid, and before that is known, by its lack of a part in the job.
        expected = len(self.history.started("agent", "launcher")) - len(self._bystanders)
        shells = [p for p in found if expected and p.role == "other" and roles.get(p.parent) in ("agent", "launcher")]
        found = [p for p in found if p.pid not in self._bystanders and p not in shells]
        for p in found:
            given = p.pid in roles or p.role == "other"  # a fork of an agent still has its environment
            if self.secret in " ".join([*p.argv, *([] if given else p.env.values())]):
                self.history.leaks.append(str(p))
        return found

    @property
    def idle(self):
        """Whether a served pool has lost its drivers, so that no more steps will come."""
        drivers = self.history.started("driver")
        return bool(drivers) and all(driver.status is not None for driver in drivers)

    def read_journal(self):
        with contextlib.suppress(BlockingIOError):
            *lines, self._unread = (self._unread + os.read(self._journal, 1 << 16)).split(b"\n")
            for line in lines:
                kind, who, attempt, host, text = [*line.decode().split(" ", 4), ""][:5]
                if kind == "error":
                    text = self.plan.renumber(text, self.plan.role_of(who))
                self.history.notes.append(Note(self.now(), kind, who, int(attempt), host, text))

    def stop_reading(self, pid):
        """Leaves a command's stdout unread, and returns what reads it again."""
        pipe = self._children[pid].stdout
        if pipe not in [key.fileobj for key in self.selector.get_map().values()]:
            return lambda: None
        key = self.selector.unregister(pipe)
        return lambda: self.watch(pipe, key.data)

    @property
    def _bystanders(self):
        return {int(note.text) for note in self.history.noted("start")}

    @contextlib.contextmanager
    def _furnished(self):
        self.folder.mkdir()
        os.mkfifo(self.folder / "journal")
        self._journal = os.open(self.folder / "journal", os.O_RDWR | os.O_NONBLOCK)
        self.watch(self._journal, self.read_journal)
        self._strangers_files = {SOCKETS / "other.sock", SHARED_MEMORY / "other"}
        (SHARED_MEMORY / "other").touch()
        with socket.socket(socket.AF_UNIX) as listener, self.selector:
            listener.bind(str(SOCKETS / "other.sock"))
            os.utime(SOCKETS / "other.sock", (0, 0))  # old enough for a sweep to consider
            yield
        while left := processes.scan(self.site.hosts, {}, self.site.residents):
            for process in left:
                processes.send(process.pid, signal.SIGKILL)
        for child in self._children.values():
            with child:
                child.kill()
        os.close(self._journal)
        for path in self.folder, *SOCKETS.iterdir(), *SHARED_MEMORY.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _start(self, role, host, *argv, **env):
        plan = self.plan
        env |= {
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "PYTHONPATH": str(REPOSITORY / "python"),
            "MUSTER_BIN": str(MUSTER),
            "MUSTER_DIR": str(self.folder / "state"),
            "CHAOS_FILL": "x" * plan.width,
            "CHAOS_CRASH": "{}.0.{}".format(*plan.crash) if plan.crash else "",
            "CHAOS_STUBBORN": "1" * plan.stubborn,
            "CHAOS_IN_PLACE": "1" * plan.in_place,
            "CHAOS_OVERLAP": "1" * plan.overlap,
            "CHAOS_SPLIT": str(plan.split),
            "CHAOS_RESTART_AT": str(plan.restart_at),
        }
        child = subprocess.Popen(
            [*self.site.net.enter(host), *map(str, argv)],
            cwd=self.folder,
            env=env | ({"MUSTER_TRANSPORT": "tcp"} if plan.tcp else {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        if any(fault.action == "stall" for fault in plan.faults):  # so that it is soon felt
            fcntl.fcntl(child.stdout, fcntl.F_SETPIPE_SZ, 4096)
        command = Command(role, host, child.pid)
        self._children[child.pid] = child
        self.history.commands.append(command)
        self._gather(child.stdout, command.stdout)
        self._gather(child.stderr, command.stderr)
        exit_event = open(os.pidfd_open(child.pid), "rb", buffering=0)

        def exited():
            with exit_event:
                self.selector.unregister(exit_event)
            command.status = child.wait()
            if role == "agent":
                parts = "keeper", "parent", "rank", "descendant"
                command.outlived_by = [str(p) for p in self.scan() if p.host == host and p.role in parts]

        self.watch(exit_event, exited)
        return command

    def _gather(self, pipe, into):
        def ready():
            if data := os.read(pipe.fileno(), 1 << 16):
                into.extend(data)
            else:
                self.selector.unregister(pipe)

        self.watch(pipe, ready)

    def _program(self, *args):
        return {
            "shell": ["sh", PROGRAMS / "rank.sh"],
            "collectives": [GANG, "rank"],
            "go": [GANG, "driver", *args],
            "python": [sys.executable, PROGRAMS / ("rank.py" if self.plan.command == "run" else "driver.py"), *args],
        }[self.plan.program]

    def _start_job(self, ssh):
        plan = self.plan
        flags = [f"--{name}={seconds * self.patience}s" for name, seconds in plan.timeouts.items()]
        flags += [f"--role={role}={len(plan.ranks_of(role))}" for role in "ab"] if plan.split else ["-n", plan.ranks]
        flags += ["--name=chaos", "--log-dir=logs"]
        flags += ["--max-restarts", plan.restarts] if plan.restarts else []
        flags += ["--warm"] * plan.warm + ["--spares=1"] * plan.spare
        program = [] if plan.command == "serve" else self._program("d0")
        if ssh:
            places = [("launcher", "ctl", ["--hosts", ",".join(plan.hosts), "--ssh", ssh])]
        else:
            by_hand = ["--nodes", plan.nodes, "--leader", "n1:7000", "--node-rank"]
            places = [("agent", host, [*by_hand, node]) for node, host in enumerate(plan.hosts)]
        for role, host, where in places:
            muster = [MUSTER, plan.command, *flags, *where, f"--report={host}.json", *program]
            self._start(role, host, "sh", "-c", BESIDE_A_BYSTANDER, "sh", *muster, MUSTER_SECRET=self.secret)

    def _job_runs(self):
        return any(command.status is None for command in self.history.started("agent", "launcher"))

    def _records(self):
        return list(self.folder.glob("state/jobs/*.json"))

    def _start_drivers(self):
        while self.plan.driver_hosts and not self._records():
            yield 2 * faults.POLL
        for index, host in enumerate(self.plan.driver_hosts):
            self._start("driver", host, *self._program(f"d{index}", "chaos", self.plan.role_of(f"d{index}")))

    def _call_as_a_stranger(self):
        yield lambda: self.history.noted("step")
        self.scan()  # for the secret, now that every kind of process exists
        with contextlib.suppress(OSError, IndexError):
            port = json.loads(self._records()[0].read_text())["leader"][0].rpartition(":")[2]
            self._start("stranger", "ctl", GANG, "stranger", f"{self.site.net.ipv4('n1')}:{port}")

    def _conduct(self):
        history = self.history
        yield lambda: self.faults_over and not self.passing
        if self.plan.restart_at:
            yield lambda: history.noted("restart") or any(d.status is not None for d in history.started("driver"))
        steps = len(history.noted("step")) + self.plan.ranks * (6 if self.plan.driver_hosts else 3)
        yield lambda: (len(history.noted("step")) >= steps or self.idle) and not any(h.fatal for h in history.hits)
        self.finishing = True
        (self.folder / "finish").touch()
        if self.plan.command == "serve":
            yield lambda: all(c.status is not None or c.host in self._out_of_reach for c in history.started("driver"))
            while self._job_runs():
                stop = self._start("stop", "ctl", MUSTER, "stop", "chaos")
                yield lambda stop=stop: stop.status is not None
                yield 0.5

    @property
    def _out_of_reach(self):
        """Where a driver is cut off or frozen, or its agent is."""
        return {hit.host for hit in self.history.hits if hit.fault.action in ("cut", "freeze") and not hit.fault.lasts}

    def _unfinished(self):
        """The commands, or else the agents behind ssh, that should end: all but those that depend on the frozen."""
        hosts = {p.host for p in self.frozen if p.role in ("agent", "launcher")}
        hosts |= {hit.host for hit in self.history.struck("freeze", "node") if self.frozen and not hit.fault.lasts}
        drivers = {p.pid for p in self.frozen if p.role == "driver" and self.plan.command == "serve"}
        running = [command for command in self.history.commands if command.status is None]
        ours = [c for c in running if c.host not in hosts and c.pid not in drivers]
        return ours or [p for p in self.scan() if p.role == "agent" and p.host not in hosts]

    def _await_end(self, seconds):
        deadline = self.now() + seconds
        while unfinished := self._unfinished():
            if self.now() > deadline:
                self.history.hung = [str(process) for process in unfinished]
                self._ask_for_stacks(unfinished)
                return False
            ours = [command for command in unfinished if isinstance(command, Command)]
            self.run_until(lambda ours=ours: any(c.status is not None for c in ours), 1 if ours else 0.1)
        return True

    def _ask_for_stacks(self, hung):
        for process in hung:
            processes.send(process.pid, signal.SIGABRT)
        self.run_until(lambda: False, 1)

    def _mend(self):
        self.frozen = []
        for undo in self.undo_at_last:
            undo()
        self.run_until(lambda: not self.passing, HANG_TIME)

    def _inspect(self):
        history = self.history
        if history.hung:
            self._mend()
            return
        # With both of muster's processes killed, nobody is there to clean up, until the next muster on that machine.
        killed = [{hit.host for hit in history.struck("kill term", target)} for target in ("agent", "keeper")]
        bereft = killed[0] & killed[1] | {hit.host for hit in history.struck("kill", "node")}
        deadline = self.now() + CLEAN_UP_TIME
        while True:
            left = [p for p in self.scan() if p.role != "sshd" and (p.host not in bereft or p.role == "rank")]
            left += {*SOCKETS.iterdir(), *SHARED_MEMORY.iterdir()} - self._strangers_files
            if not left or self.now() > deadline:
                break
            self.run_until(lambda: False, 0.3 if bereft else 0.05)
            for host in list(bereft)[:1]:
                self.site.net.run(
                    host, [MUSTER, "ps"], env={"PATH": os.environ["PATH"], "MUSTER_DIR": self.folder / "state"}
                )
        self.run_until(lambda: len(self.selector.get_map()) == 1, CLEAN_UP_TIME)  # only the journal
        history.left = [str(thing) for thing in left]

        standing = {p.pid for p in processes.scan(self.site.hosts, {}, self.site.residents) if p.state != "T"}
        history.harmed = [f"the bystander {pid}" for pid in self._bystanders - standing]
        history.harmed += [str(path) for path in self._strangers_files if not path.exists()]

        secret = self.secret.encode()
        history.leaks += [
            str(path) for path in self.folder.rglob("*") if path.is_file() and secret in path.read_bytes()
        ]
        history.leaks += [f"the output of {c}" for c in history.commands if secret in c.stdout + c.stderr]
        for command in history.started("agent", "launcher"):
            with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
                command.report = json.loads((self.folder / f"{command.host}.json").read_text())
