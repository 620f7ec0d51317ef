"""What a seed stands for: a job, and the faults that befall it."""

import random
import re
from dataclasses import dataclass, replace

SCENARIOS = {
    "run shell": 4,
    "run collectives": 5,
    "run python": 3,
    "drive go": 3,
    "drive python": 2.5,
    "serve go": 3,
    "serve python": 1.5,
}

# Seconds. They are short so that seeds are quick, and a trial multiplies them by its patience.
TIMEOUTS = {"node-timeout": 2, "start-timeout": 6, "grace": 1, "fail-grace": 1}
HANG_TIMEOUT = 4
# No timeout may take a pause or cut that is shorter than this for a loss.
BRIEF = 0.4

ACTIONS = {
    "rank": ["kill", "kill", "term", "freeze"],
    "keeper": ["kill", "kill", "term", "freeze"],
    "parent": ["kill"],
    "agent": ["kill", "term", "freeze"],
    "node": ["kill", "freeze", "cut", "cut"],
    "driver": ["kill", "term", "freeze"],
    "launcher": ["kill", "term", "freeze"],
    "ssh": ["kill", "freeze"],
    "reader": ["stall"],
}


@dataclass(frozen=True)
class Fault:
    """Its moment is one of:

    start     muster is about to be run, or the previous fault has struck
    work      the ranks have made this many `steps` each
    reaction  a rank or driver has noticed the crash or the previous fault, or the job has gone on regardless
    end       the first rank or driver is done, or a served pool is told to stop

    It then waits for its target to exist, and for `delay`.
    """

    action: str
    target: str
    index: int  # of the rank, the driver or the node; node 0 has the leader
    moment: str
    steps: int = 0
    delay: float = 0
    lasts: float | None = None  # a freeze or cut without it is for good

    @property
    def kind(self):
        target = self.target
        if self.index == 0:
            target = {"agent": "leader", "node": "leader's node"}.get(target, target)
        return f"{self.action} {target}{' a while' if self.lasts else ''}"

    @property
    def brief(self):
        return self.lasts is not None and self.lasts <= BRIEF


@dataclass(frozen=True)
class Plan:
    seed: int
    command: str
    program: str
    ssh: bool
    nodes: int
    ranks: int
    restarts: int  # --max-restarts
    tcp: bool  # collectives use no shared memory
    stubborn: bool  # ranks of `run` outlast SIGTERM
    width: int  # of a line of output
    crash: tuple[int, int] | None  # this rank fails by itself at this step of the first attempt
    restart_at: int | None  # the first driver calls restart() after this many rounds
    faults: tuple[Fault, ...]
    in_place: bool  # ranks work in a recoverable function, and drivers repair their pool
    warm: bool
    overlap: bool  # every other task is an `async def`
    spare: bool  # the last node is one
    split: int  # unless 0, role a has the ranks below this one, and role b the others

    @property
    def scenario(self):
        return f"{self.command} {self.program}"

    @property
    def features(self):
        names = "ssh", "restarts", "in_place", "warm", "overlap", "spare"
        return [name for name in names if getattr(self, name)] + ["roles"] * bool(self.split) + ["bridge"] * self.bridge

    @property
    def bridge(self):
        """Whether the first ranks of the two roles meet on one at each step."""
        return bool(self.split) and (self.command, self.program) == ("run", "python")

    def role_of(self, who):
        """Of a rank, or of the pool that a driver uses. The harness numbers the ranks through both roles."""
        if not self.split:
            return ""
        return "b" if who == "d1" or (who != "d0" and int(who) >= self.split) else "a"

    def ranks_of(self, role):
        return [rank for rank in range(self.ranks) if self.role_of(rank) == role]

    def renumber(self, text, role=""):
        """Puts the harness's numbers into a line of muster's, which is about this role unless it names another."""
        if about := re.match(r"(?:the pool is broken[^:]*: )?(role ([ab]): )", text):
            role, text = about[2], text.replace(about[1], "", 1)

        def ranks(found):
            first = self.split if (found[3] or role) == "b" else 0
            return found[1] + re.sub(r"\d+", lambda number: str(first + int(number[0])), found[2])

        return re.sub(r"(?<!words of )(ranks? )(\d[\d,-]*)(?: of role ([ab]))?", ranks, text)

    @property
    def hosts(self):
        return [f"n{node + 1}" for node in range(self.nodes)]

    @property
    def driver_hosts(self):
        """Of a served pool: one that has no agent, and one that has."""
        return ["ctl" if self.nodes == 3 else "n3", "n2"] if self.command == "serve" else []

    def host_of(self, rank):
        each, extra = divmod(self.ranks, self.nodes - self.spare)
        return [host for node, host in enumerate(self.hosts) for _ in range(each + (node < extra))][rank]

    @property
    def timeouts(self):
        """A stopped rank is not dead, so only --hang-timeout ends the wait for it."""
        stuck = any(fault.kind == "freeze rank" for fault in self.faults)
        return TIMEOUTS | ({"hang-timeout": HANG_TIMEOUT} if stuck else {})


def make(seed):
    r = random.Random(seed)
    command, program = r.choices(list(SCENARIOS), list(SCENARIOS.values()))[0].split()
    ssh = r.random() < 0.15
    nodes = 2 if command == "serve" and r.random() < 0.3 else 3
    ranks = r.choice([3, 4] if program == "python" else [4, 5])
    stubborn = command == "run" and r.random() < 0.4
    warm = program == "python" and r.random() < 0.6
    spare = nodes == 3 and r.random() < 0.3

    def fault(moments):
        targets = {"rank": 4, "keeper": 2, "agent": 4, "node": 4, "reader": 0.5}
        targets |= {"driver": 3} if command != "run" else {}
        targets |= {"launcher": 3, "ssh": 1} if ssh else {}
        targets |= {"parent": 3} if warm else {}
        targets |= {"agent": 8, "node": 12} if spare else {}
        [target] = r.choices(list(targets), list(targets.values()))
        action = r.choice(ACTIONS[target])
        index = r.randrange({"rank": ranks, "driver": 1 + (command == "serve"), "launcher": 1}.get(target, nodes))
        if (target, action) == ("rank", "term") and stubborn:
            action = "kill"
        if (target, index, nodes) == ("driver", 0, 2) and r.random() < 0.5:
            action = "cut"
        lasts = None
        if action == "stall" or (action in ("freeze", "cut") and r.random() < 0.5):
            lasts = round(r.choice([r.uniform(0.02, BRIEF), r.uniform(0.8, 1.5) * TIMEOUTS["node-timeout"]]), 3)
        moment = r.choice(moments)
        longest = {"start": 0.3 if ssh else 0.1, "end": 0.05}.get(moment, 0.03)
        delay = round(longest * (r.random() if moment == "end" else 0.01 ** r.random()), 4)
        return Fault(action, target, index, moment, r.randint(1, 5) * (moment == "work"), delay, lasts)

    crash = (r.randrange(ranks), r.randrange(4)) if r.random() < 0.2 else None
    faults = [fault(["reaction"] if crash else ["start", "work", "work", "end"])] if r.random() < 0.97 else []
    if faults and r.random() < 0.35:
        no_later_moment = faults[0].moment == "end" or faults[0].kind == "freeze driver"
        faults.append(fault(["start"] if no_later_moment else ["start", "reaction", "reaction", "end"]))
        if (faults[0].action, faults[0].index) == (faults[1].action, faults[1].index):
            faults[1] = replace(faults[1], lasts=faults[0].lasts)  # or the end of one would undo the other
    if any(f.kind == "freeze driver" for f in faults):
        # muster rightly waits for a driver that is stopped, until its user loses patience.
        faults.append(Fault("term", "launcher" if ssh else "agent", 0, "start", delay=0.5))
    plan = Plan(
        seed=seed,
        command=command,
        program=program,
        ssh=ssh,
        nodes=nodes,
        ranks=ranks,
        restarts=r.choice([0, 0, 1, 2]) if command == "run" else 0,
        tcp=r.random() < 0.3,
        stubborn=stubborn,
        width=r.choice([10, 3000, 30000]),
        crash=crash,
        restart_at=r.randint(1, 5) if command != "run" and r.random() < 0.25 else None,
        faults=tuple(faults),
        in_place=program != "shell" and r.random() < 0.6,
        warm=warm,
        overlap=command != "run" and program == "python" and r.random() < 0.6,
        spare=spare,
        split=r.randrange(1, ranks) if command != "drive" and r.random() < 0.4 else 0,
    )
    return replace(plan, restarts=r.choice([1, 2, 3])) if (plan.in_place or spare) and command == "run" else plan
