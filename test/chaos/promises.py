"""Holds a history to muster's promises. Each check yields what it finds broken."""

import collections
import itertools
import re

from . import verdicts

DELAYS = "freeze", "cut", "stall"
TIMED_OUT = re.compile("silent for|gave up after|no progress|not ready within|does not answer")


class Slow(str):
    """A finding that a starved machine could bring about."""


def check(history):
    if history.hung:
        return [f"1: {process} hangs" for process in history.hung]
    promises = (
        errors_name_the_dead,
        one_true_verdict,
        nothing_is_left,
        output_is_whole,
        tasks_are_in_order,
        secret_is_kept,
        survivors_are_kept,
        a_spare_stands_in,
        roles_fail_alone,
        one_attempt_at_a_time,
    )
    return [type(found)(f"{n}: {found}") for n, promise in enumerate(promises, 1) for found in promise(history)]


def _finding(history, text):
    drawn_out = "lost node" in text and any(hit.fault.brief for hit in history.hits)  # it was undone too late
    return Slow(text) if drawn_out or TIMED_OUT.search(text) else text


def errors_name_the_dead(history):
    plan = history.plan
    for note in history.noted("wrong"):
        yield f"{note.who} got a wrong result: {note.text}"
    for note in history.noted("error"):
        if not _is_explained(history, note):
            yield _finding(history, f"nothing explains the error of {note.who}: {note.text}")
    for note in history.noted("parted"):
        ends = [*history.noted("crash", "done", "error", "term"), *(hit for hit in history.hits if not hit.fault.brief)]
        if not any(end.time <= note.time for end in ends):
            yield _finding(history, f"nothing explains that {note.who} lost the bridge: {note.text}")
    # A rank that outlasts SIGTERM would otherwise wait for the dead one until it is killed itself.
    deaths = [h.fault.index for h in history.struck("kill", "rank") if not h.late]
    deaths += [int(note.who) for note in history.noted("crash")]
    if plan.stubborn and len(deaths) == 1 == len(history.hits) + len(history.noted("crash")):
        told = {note.who for note in history.noted("error", "crash", "done")} | {str(deaths[0])}
        for rank in sorted({note.who for note in history.noted("step") if note.attempt == 0} - told):
            if plan.role_of(rank) == plan.role_of(deaths[0]):
                yield Slow(f"rank {rank} was never told that rank {deaths[0]} had died")


def _is_explained(history, error):
    plan = history.plan
    hits = [hit for hit in history.hits if hit.time <= error.time and not hit.fault.brief]
    before = [note for note in history.notes if note.time <= error.time and note is not error]
    hosts = {hit.host for hit in hits if hit.fault.target in ("keeper", "agent", "node", "ssh", "launcher")}
    ending = bool(hosts) or (bool(hits) and "hang-timeout" in plan.timeouts)
    if "restarted" in error.text and "is broken" not in error.text:
        return any(note.kind == "restart" for note in before)
    if re.search("being repaired|client has repaired", error.text):
        return any(note.kind == "repair" for note in before)
    named = re.search(r"(?:lost |^|: )(rank|node) (\d+)", error.text)
    if not named or "no progress" in error.text:
        return ending
    if named[1] == "node":
        cut_off = any(hit.host in (error.host, "n1") for hit in hits if hit.fault.action in ("cut", "freeze"))
        return bool(hosts & {f"n{int(named[2]) + 1}", "ctl"}) or cut_off
    dead = {note.who for note in before if note.kind in ("crash", "term", "error", "done")}
    dead |= {str(hit.fault.index) for hit in hits if hit.fault.target == "rank"}
    # muster's SIGTERM kills without a note a rank that is still starting, and any worker.
    stopped = (
        (ending or dead) and re.search("SIGTERM|lost rank", error.text) and not _has_worked(history, named[2], error)
    )
    return named[2] in dead or bool(hosts & {*history.hosts_of(named[2]), "n1", "ctl"} or stopped)


def _has_worked(history, rank, error):
    steps = history.noted("step")
    return history.plan.command == "run" and any((n.who, n.attempt) == (rank, error.attempt) for n in steps)


def one_true_verdict(history):
    plan, causes, shared = history.plan, list(verdicts.causes(history)), {}
    for command in history.started("agent", "launcher"):
        hits = [h for h in history.struck("kill term", "agent launcher node") if h.host == command.host]
        if any(command.status == {"kill": -9, "term": -15 if h.early else None}[h.fault.action] for h in hits):
            continue
        if not command.report or command.report["exit_code"] != command.status:
            yield f"{command} exited with {command.status}, and its report is {command.report}"
            continue
        said = map(plan.renumber, re.findall("^muster: (.*)$", command.stderr.decode(), re.MULTILINE))
        message = command.report["message"]
        if not command.stderr.decode().endswith("".join(f"muster: {line}\n" for line in message)):
            yield f"the output of {command} does not end with its verdict"
        for headline in (line for line in said if re.match(r"rank \d \(.* after ", line)):
            if plan.restarts and not any(cause.explains(None, headline) for cause in causes):
                yield _finding(history, f"{command} blames an attempt on: {headline}")
        if not verdicts.is_own(history, command):
            shared[command.status, tuple(map(plan.renumber, message))] = command
    if len(shared) > 1:
        yield _finding(
            history, f"the verdicts differ: { ({str(command): verdict for verdict, command in shared.items()}) }"
        )
    for status, message in shared:
        yield from _judge_failure(history, causes, status, message) if status else _judge_success(history)


def _judge_failure(history, causes, status, message):
    times = [cause.time for cause in causes if cause.explains(status, message[0])]
    settled = verdicts.settled_at(history)
    if not times:
        yield _finding(history, f"nothing explains the verdict {status}: {message[0]}")
    elif settled and min(times) > settled:
        yield f"the job was ending already when this befell it: {message[0]}"
    elif status == 7 and f"last words of rank {history.plan.crash[0]}" not in message:
        yield f"the verdict lacks the culprit's last words: {message}"


def _judge_success(history):
    plan = history.plan
    for hit in history.hits:
        if hit.fatal:
            yield f"the job succeeded despite the fault: {hit.fault.kind}"
    last = collections.Counter()
    for note in history.noted("step"):
        last |= {plan.role_of(note.who): note.attempt}  # which keeps the greater
    done = {
        note.who
        for note in history.noted("done")
        if plan.command != "run" or note.attempt == last[plan.role_of(note.who)]
    }
    needed = {"run": set(map(str, range(plan.ranks))), "drive": {"d0"}, "serve": set()}[plan.command]
    if needed - done:
        yield f"the job succeeded, although these were not done: {sorted(needed - done)}"


def nothing_is_left(history):
    yield from (f"{thing} is left" for thing in history.left)
    yield from (f"{thing} was not the job's, but is gone or stopped" for thing in history.harmed)
    for agent in history.started("agent"):
        if agent.status >= 0:
            yield from (f"{agent} exited before {process}" for process in agent.outlived_by)


def output_is_whole(history):
    """A line is `NAME FILL NAME`, written in two pieces, where NAME is rank.attempt.step."""
    plan, shown = history.plan, collections.Counter()
    printed = {f"{note.who}.{note.attempt}.{note.text}": note.host for note in history.noted("step")}
    # What a process holds is lost with it, and over ssh so is what a lost node has yet to send.
    lossy = {h.host for h in history.hits if h.isolates and (plan.ssh or h.fault.action == "kill")}
    lossy |= {hit.host for hit in history.struck("term", "agent") if plan.ssh and hit.early}
    relayed = plan.command != "run" and bool(
        lossy or history.struck("kill term freeze cut", "driver node agent keeper")
    )
    # After a signal, muster waits for its reader no longer than the grace.
    hurried = history.struck("term", "agent launcher")
    if "ctl" in lossy or relayed or (hurried and history.struck("stall freeze", "reader agent node launcher ssh")):
        lossy = {"ctl", "n1", "n2", "n3"}
    # A worker's lines go by way of their driver, but straight to the job's output once the pool is in trouble.
    one_route = plan.command == "run" or not (history.hits or history.noted("crash", "restart"))
    # A line is broken when its end is seconds late, but never joined to another.
    may_break = not one_route or any(not hit.fault.brief for hit in history.hits if hit.fault.action in DELAYS)
    for command in history.started("agent", "launcher", "driver"):
        latest = {}
        for line in command.stdout.decode().splitlines():
            line = re.sub(r"^\[([ab]:)?\d\] ", "", line)
            name = line.partition(" ")[0]
            whole = f"{name} {'x' * plan.width} {name}"
            if line == whole:
                shown[name] += 1
                writer, _, step = name.rpartition(".")
                if int(step) < latest.get(writer, 0) and one_route:
                    yield f"{command} shows line {name} too late"
                latest[writer] = int(step)
            elif may_break and (rest := re.fullmatch(r"x*( (\d\.\d+\.\d+))?", line)):
                shown[rest[2]] += bool(rest[2])
            elif not whole.startswith(line) or (name in printed and not lossy and not may_break):
                yield f"{command} shows a torn line: {line[:20]}...{line[-20:]}, of {len(line)} bytes"
    if not relayed:  # a line that a lost driver has not acknowledged is shown by the job too
        yield from (f"line {name} is shown {count} times" for name, count in shown.items() if count > 1)
    if lost := sorted(name for name in printed.keys() - set(shown) if printed[name] not in lossy):
        yield (Slow if hurried else str)(f"these lines are lost: {lost}")


def tasks_are_in_order(history):
    for role in "ab" if history.plan.split else [""]:
        yield from _order_in_pool(history, role)


def _order_in_pool(history, role):
    def noted(*kinds):
        return [note for note in history.noted(*kinds) if history.plan.role_of(note.who) == role]

    ran = collections.defaultdict(list)  # by attempt and rank
    for note in noted("task"):
        ran[note.attempt, note.who].append(note.text)
    succeeded = {note.text.split()[0] for note in noted("result")}
    for (one, ours), (other, theirs) in itertools.combinations(ran.items(), 2):
        # A task that has lost a rank is skipped on those that had yet to begin it.
        due = succeeded | set(ours) & set(theirs)
        if one[0] == other[0] and [task for task in ours if task in due] != [task for task in theirs if task in due]:
            yield f"in attempt {one[0]}, rank {one[1]} ran {ours}, but rank {other[1]} ran {theirs}"
        if one[0] != other[0] and (again := set(ours) & set(theirs)):
            yield f"{sorted(again)} ran in attempts {one[0]} and {other[0]}"
    for (_, rank), tasks in ran.items():
        for driver in "d0", "d1":
            numbers = [int(task[3:]) for task in tasks if task.startswith(driver)]
            if numbers != sorted(set(numbers)):
                yield f"rank {rank} ran the tasks of {driver} as {numbers}"

    workers = {}  # the attempt whose state each driver counts on
    for note in noted("result", "error", "restart"):
        if note.kind != "result":
            workers.pop(note.who, None)
            continue
        if workers.setdefault(note.who, note.attempt) != note.attempt:
            yield f"{note.who} was not told that the workers of attempt {workers.pop(note.who)} are gone"
        task, *counts = note.text.split()
        ranks = history.plan.ranks_of(role)
        runs = [ran[note.attempt, str(rank)][int(n) :][:1] for rank, n in zip(ranks, counts, strict=False)]
        if len(counts) != len(ranks) or runs != [[task]] * len(ranks):
            yield f"the results of {task}, {counts}, are not those of the workers"


def secret_is_kept(history):
    yield from (f"the secret is in {place}" for place in sorted(set(history.leaks)))
    for stranger in history.started("stranger"):
        if not re.match(b"refused:|unanswered:", stranger.stdout):
            yield f"a client with a wrong secret was not refused: {(stranger.stdout + stranger.stderr).decode()}"


def survivors_are_kept(history):
    """Where one rank's death amid the work is all that happens, no other process is replaced."""
    plan, kills = history.plan, [hit for hit in history.struck("kill", "rank") if hit.fault.moment == "work"]
    dead = [str(hit.fault.index) for hit in kills if not hit.late]
    dead += [note.who for note in history.noted("crash") if plan.crash[1] > 0]
    alone = len(dead) == 1 == len(history.hits) + len(history.noted("crash"))
    if plan.in_place and alone and not history.noted("restart"):
        processes = collections.Counter(who for who, _ in {(note.who, note.text) for note in history.noted("begin")})
        if replaced := sorted(who for who, count in processes.items() if count > 1 and who not in dead):
            yield Slow(f"ranks {replaced} were replaced, though only rank {dead[0]} died")


def a_spare_stands_in(history):
    """Where the loss of one machine amid the work is all that happens, the job succeeds on the others."""
    if len(history.hits) != 1 or history.noted("crash"):
        return
    [hit] = history.hits
    if hit.spared and hit.isolates and hit.fault.target in ("agent", "node") and hit.fault.moment == "work":
        for command in history.started("agent", "launcher"):
            if command.host != hit.host and command.status != 0:
                yield Slow(f"{command} exited with {command.status}, although a spare was free")


def roles_fail_alone(history):
    """Where only one role's ranks are killed, the other stays in its first attempt, and a restart saves the job."""
    plan, kills = history.plan, history.struck("kill", "rank")
    dead = [hit.fault.index for hit in kills] + [note.who for note in history.noted("crash")]
    if not plan.split or len(kills) != len(history.hits) or len(harmed := set(map(plan.role_of, dead))) != 1:
        return
    harmed |= {plan.role_of(note.who) for note in history.noted("restart")}
    for who in sorted({note.who for note in history.noted("step") if note.attempt > 0}):
        if plan.role_of(who) not in harmed:
            yield Slow(f"rank {who} began a new attempt for a death in the other role")
    if len(dead) <= plan.restarts and any(command.status for command in history.started("agent", "launcher")):
        yield Slow("the job failed, although the role had a restart left")


def one_attempt_at_a_time(history):
    """No rank has two processes in one attempt, and a new leader's ranks begin only when the old one's have stopped."""
    places = collections.defaultdict(set)
    for note in history.noted("step"):
        places[note.who, note.attempt].add(note.host)
    yield from (f"rank {who} ran attempt {n} on {sorted(on)}" for (who, n), on in places.items() if len(on) > 1)
    # The ranks of a machine that is parted from a leader who stays may run on for a while, as do a frozen muster's.
    if (
        all(hit.host == "n1" and hit.fault.action in ("kill", "cut") for hit in history.hits)
        and not history.plan.in_place
    ):
        latest = collections.Counter()
        for note in history.noted("step"):
            latest |= {(role := history.plan.role_of(note.who)): note.attempt}
            if note.attempt < latest[role]:
                yield Slow(f"rank {note.who} worked in attempt {note.attempt} after attempt {latest[role]} had begun")
