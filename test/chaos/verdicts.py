"""Which verdicts a history justifies."""

import re
from dataclasses import dataclass


@dataclass
class Cause:
    time: float
    status: int
    headline: str  # a pattern

    def explains(self, status, headline):
        return status in (None, self.status) and re.match(self.headline, headline)


def causes(history):
    """Everything that the leader, or the launcher, might rightly blame."""
    plan = history.plan
    for crash in history.noted("crash") if plan.command == "run" else []:
        who = rf"rank {crash.who} \({crash.host}, pid {crash.text}\)"
        yield Cause(crash.time, 7, f"{who} exited with status 7 ")
    for hit in history.hits:
        if not hit.fault.brief:
            yield from (Cause(hit.time, *verdict) for verdict in _verdicts(plan, hit))


def _verdicts(plan, hit):
    action, target, index = hit.fault.action, hit.fault.target, hit.fault.index
    if (target, plan.command) in (("rank", "run"), ("driver", "drive")):
        who = rf"{f'rank {index}' if target == 'rank' else 'the driver'} \({hit.host}, pid {hit.pid}\)"
        if action == "kill":
            yield 137, f"{who} was killed by SIGKILL "
        if action == "term":
            yield 143, f"{who} (was killed by SIGTERM|exited with status 143) "
    if "hang-timeout" in plan.timeouts and action in ("freeze", "cut", "stall"):
        culprit = rf"ranks? [\d,-]*{index}" if target == "rank" else ""
        yield 124, f"no progress for .*{culprit}"
    if target == "keeper" and action != "freeze":  # SIGTERM kills one that has only just begun
        yield 125, f"muster's process {hit.pid}, which guards the ranks, was killed by SIG{action.upper()}"
    if target in ("agent", "launcher") and action == "term":
        yield 143, "stopped by SIGTERM"
    if target == "launcher" and hit.isolates:
        yield 125, r"node \d \(n\d\) lost the muster that started it|lost node \d"
        yield 124, "gave up after"
    elif hit.isolates or (target == "agent" and hit.early):
        number = r"\d" if plan.spare else index  # a new leader is node 0
        node = rf"node {number} \({hit.host}\)"
        yield 125, f"lost {node}|{node} lost the muster that started it|cannot start an agent on {hit.host}"
        if index == 0:
            yield 125, r"lost node .*: it hung up after node 0 \(n1\), the leader, had stood still"
        if action == "cut" and (index == 0 or plan.spare):  # a leader may still tell those that hear it again
            yield 125, r"lost node .*: silent for"
        if hit.early:
            absent = rf"nodes? \S*{index}\S* of . ha(s|ve) not joined|no agent has started on .*{hit.host}"
            yield 124, rf"gave up after \S+ ({absent if index else ''})"


def settled_at(history):
    """When a rank's SIGTERM proved that the leader had a cause to end the job for, or else None."""
    plan = history.plan
    if plan.command != "run" or history.isolated("n1"):
        return None
    sent = {str(hit.fault.index) for hit in history.struck("term", "rank")}
    if sent and history.struck("term", "agent launcher"):
        return None  # muster takes the two for an engine's one signal to all
    for note in history.noted("term"):
        if note.attempt == plan.restarts and note.who not in sent and not history.isolated(note.host):
            return note.time
    return None


def is_own(history, command):
    """Whether an agent's verdict is one that it rightly came to without the others."""
    report, headline = command.report, "".join(command.report["message"][:1])
    headline = history.plan.renumber(headline)
    if command.role != "agent":
        return False
    if not report["job"]:  # it never joined
        signalled = any(hit.host == command.host for hit in history.struck("term", "agent"))
        if headline == "stopped by SIGTERM":
            return signalled
        return bool(re.match("gave up after .* the leader", headline)) and any(hit.early for hit in history.hits)
    if history.plan.spare and (lost := re.match(r"lost node 0 \((n\d)\), the leader", headline)):
        return report["exit_code"] == 125 and (history.isolated(lost[1]) or history.isolated(command.host))
    if history.plan.spare and history.isolated("n1") and history.isolated(command.host):  # it may have led since
        return headline.startswith("lost node ")
    if command.host == "n1":
        return history.isolated("n1") and bool(re.match(r"lost node [12] |gave up after", headline))
    parted = history.isolated("n1") or history.isolated(command.host)
    return parted and report["exit_code"] == 125 and headline.startswith("lost node 0 (n1), the leader")
