"""Brings a plan's faults upon a running job, each at its moment, and undoes those that last only a while."""

import signal

from harness import process_state

from .history import Hit
from .processes import send

SIGNALS = {"kill": signal.SIGKILL, "term": signal.SIGTERM, "freeze": signal.SIGSTOP}
POLL = 0.01
# A target that has not come to exist this long after its moment is given up, as the earlier fault may have ended it.
TARGET_TIME = 3


def inflict(trial):
    """A generator, which yields what it waits for: a number of seconds, or a condition."""
    history = trial.history
    for fault in trial.plan.faults:
        yield _moment(trial, fault)
        give_up = trial.now() + TARGET_TIME
        while not (targets := _targets(trial, fault)) and trial.now() < give_up:
            yield POLL
        if fault.moment == "end":  # which is over too soon to look for the target then
            yield lambda: history.started("stop") if trial.plan.command == "serve" else history.noted("done")
        yield fault.delay
        if fault.target == "node":
            targets = _targets(trial, fault)
        if targets and process_state(targets[0].pid):
            trial.read_journal()
            first = targets[0]
            attempt = int(first.env["MUSTER_ATTEMPT"]) if fault.target == "rank" else None
            early = not history.noted("step")
            login = trial.plan.ssh and (fault.action, fault.target) == ("kill", "node")
            login = login and not any(p.role == "keeper" for p in targets)
            spared = trial.plan.spare and (trial.plan.command == "run" or first.host != "n1" or fault.target == "ssh")
            hit = Hit(trial.now(), fault, first.host, first.pid, attempt, early, trial.finishing, login, spared)
            history.hits.append(hit)
            undo = _strike(trial, fault, targets)
            if fault.lasts:
                trial.passing += 1
                trial.begin(_undo_later(trial, fault.lasts, undo))
            elif undo:
                trial.undo_at_last.append(undo)
                trial.frozen += targets if fault.action == "freeze" else []
    trial.faults_over = True


def _moment(trial, fault):
    noted, ranks = trial.history.noted, trial.plan.ranks
    steps, reactions = len(noted("step")), len(noted("term", "error"))
    if fault.moment == "start":
        return lambda: noted("start")
    if fault.moment == "work":
        return lambda: len(noted("step")) >= fault.steps * ranks or trial.idle
    if fault.moment == "reaction":
        return lambda: len(noted("term", "error")) > reactions or len(noted("step")) > steps + 4 * ranks or trial.idle
    trial.faults_over = True
    return lambda: trial.finishing


def _targets(trial, fault):
    """The processes that the fault would strike now. An agent comes first, so that it cannot tell of the others."""
    plan, everyone = trial.plan, trial.scan()
    if fault.target == "rank":
        return [p for p in everyone if p.role == "rank" and _number(plan, p) == fault.index]
    if fault.target == "ssh":
        return [p for p in everyone if p.role == "ssh" and plan.hosts[fault.index] in p.argv]
    if fault.target == "driver":
        host = (plan.driver_hosts or plan.hosts)[fault.index]
    else:
        host = "ctl" if plan.ssh and fault.target in ("launcher", "reader") else plan.hosts[fault.index]
    here = sorted((p for p in everyone if p.host == host), key=lambda p: p.role != "agent")
    if fault.target == "node":
        return here
    roles = ["agent", "launcher"] if fault.target == "reader" else [fault.target]
    return [p for p in here if p.role in roles][-1:]


def _number(plan, rank):
    return int(rank.env["MUSTER_RANK"]) + plan.split * (rank.env.get("MUSTER_ROLE") == "b")


def _strike(trial, fault, targets):
    """Returns what undoes the fault, if anything can."""
    net, first = trial.site.net, targets[0]
    if fault.target == "ssh":
        trial.history.hits[-1].host = trial.plan.hosts[fault.index]
    if fault.action == "cut":
        net.cut(first.host)
        return lambda: net.heal(first.host)
    if fault.action == "stall":
        return trial.stop_reading(first.pid)
    for process in targets:
        send(process.pid, SIGNALS[fault.action])
    while (fault.action, fault.target) == ("kill", "node") and (born := _targets(trial, fault)):
        for process in born:
            send(process.pid, signal.SIGKILL)
    if fault.action == "freeze":
        return lambda: [send(process.pid, signal.SIGCONT) for process in targets]
    return None


def _undo_later(trial, seconds, undo):
    yield seconds
    undo()
    trial.passing -= 1
