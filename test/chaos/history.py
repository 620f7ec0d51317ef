"""What happened in a trial, as witnesses other than muster tell it.

The programs write to a journal, which is one pipe, so their notes are in one order. A note is a line of
`KIND WHO ATTEMPT HOST TEXT`, where WHO is a rank's number, counted through both roles, or d0 or d1
for a driver.

    start    muster is about to be run; TEXT is the pid of a bystander
    begin    the rank begins its work in an attempt; TEXT is its pid
    step     the rank has printed its line number TEXT
    term     it got SIGTERM
    crash    it fails on purpose; TEXT is its pid
    error    a call failed with TEXT
    parted   a call on the bridge failed with TEXT
    wrong    a call gave the wrong result
    task     a worker begins the task TEXT, such as d0.7
    result   a driver has the results of a task: its name, and how many tasks each worker had run before
    restart  a driver calls restart()
    repair   a driver calls repair()
    done     it has reached its end
"""

from dataclasses import dataclass, field

from .plan import Fault, Plan


@dataclass
class Note:
    time: float
    kind: str
    who: str
    attempt: int
    host: str
    text: str


@dataclass
class Hit:
    """A fault that has struck."""

    time: float
    fault: Fault
    host: str
    pid: int | None
    attempt: int | None  # of a rank
    early: bool  # no rank had begun its work
    late: bool  # the programs had been told to finish
    login: bool  # it killed an ssh login that had yet to bring up its agent
    spared: bool  # the job has a spare, and may outlive this machine

    @property
    def isolates(self):
        """Whether it may have parted the host's agent from the others."""
        f = self.fault
        return f.target in ("agent", "node", "ssh", "launcher") and f.action != "term" and not f.brief

    @property
    def fatal(self):
        """Whether the job must fail now, however its programs fare."""
        if self.fault.kind == "freeze launcher" and self.early:  # it is thawed at once if it has started no agent
            return False
        if self.login:  # to the launcher that may be a busy sshd, so it logs in again
            return False
        # SIGTERM stops the job only through an agent that has joined it.
        if self.spared and self.fault.target != "launcher" and (self.isolates or self.early):
            return False
        return self.fault.target in ("agent", "node", "ssh", "launcher") and not self.fault.lasts and not self.late


@dataclass
class Command:
    """A process that the trial started: an agent, the launcher, a driver, `muster stop` or the stranger."""

    role: str
    host: str
    pid: int
    status: int | None = None
    stdout: bytearray = field(default_factory=bytearray)
    stderr: bytearray = field(default_factory=bytearray)
    report: dict | None = None
    outlived_by: list[str] = field(default_factory=list)  # the job's processes on its machine as it exited

    def __str__(self):
        return f"the {self.role} on {self.host}"


@dataclass
class History:
    plan: Plan
    notes: list[Note] = field(default_factory=list)
    hits: list[Hit] = field(default_factory=list)
    commands: list[Command] = field(default_factory=list)
    hung: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    harmed: list[str] = field(default_factory=list)
    leaks: list[str] = field(default_factory=list)  # where the secret was seen

    def noted(self, *kinds):
        return [note for note in self.notes if note.kind in kinds]

    def started(self, *roles):
        return [command for command in self.commands if command.role in roles]

    def struck(self, actions, targets):
        """The hits with one of these actions on one of these targets, both given as words."""
        return [h for h in self.hits if h.fault.action in actions.split() and h.fault.target in targets.split()]

    def hosts_of(self, rank):
        """Where a rank may have run. A spare takes over ranks, and a new leader deals them all again."""
        return set(self.plan.hosts) if self.plan.spare else {self.plan.host_of(int(rank))}

    def isolated(self, host):
        return any(hit.isolates and hit.host in (host, "ctl") for hit in self.hits)

    def __str__(self):
        events = [(n.time, f"{n.kind} {n.who} (attempt {n.attempt}, {n.host}) {n.text}") for n in self.notes]
        events += [(h.time, f"*** {h.fault.kind} on {h.host}, pid {h.pid}") for h in self.hits]
        lines = [repr(self.plan), *(f"{time:7.3f} {text}" for time, text in sorted(events))]
        for c in self.commands:
            lines.append(f"--- {c}, pid {c.pid}: status {c.status}")
            for line in (c.stdout + c.stderr).decode(errors="replace").splitlines():
                lines.append(line if len(line) < 300 else f"{line[:30]}...{line[-30:]} ({len(line)} bytes)")
        return "\n".join(lines)
