"""Reads torch's flight recorders, through names that are private and may be missing.

A recorder keeps counters for each group, which are cheap to read, and the latest calls, which are not. It knows a
group by a number that is never used again, and forgets none. Names are used again, after destroy_process_group.
"""

from __future__ import annotations

import contextlib
import json
import pickle
import re
import sys
import time
from functools import partial
from typing import Any

_COUNTERS = re.compile(rb'"(\d+)":\{"last_completed_collective":"(-?\d+)","last_enqueued_collective":"(-?\d+)"')
_PEER = re.compile(r"\d+(?:->|<-)(\d+)")


class Group:
    def __init__(self, backend: str, name: str, key: int) -> None:
        self.backend, self.name, self.key = backend, name, key  # key is the id() of the torch object
        self.members: list[int] = []
        self.enqueued = self.completed = 0
        self.moved = time.monotonic()
        self.read_at = (0, 0)  # the counters when `call` was read
        self.reported_at = (0, 0)  # the same, if that was for a report
        self.call: dict[str, Any] = {}  # the oldest that is unfinished, or else the last
        self.last: dict[str, Any] = {}

    @property
    def label(self) -> str:
        """The same on all members. Groups that split_group makes together may share a name."""
        return f"{self.backend}:{self.name}:{self.members[0]}"

    @property
    def busy(self) -> bool:
        """gloo finishes calls out of order, so this may be true of an idle group until its calls are read."""
        known_idle = self.read_at == (self.enqueued, self.completed) and _finished(self.call)
        return self.enqueued != self.completed and not known_idle

    @property
    def entered(self) -> int:
        """The number of its latest collective. The counters take in sends and receives, so they only bridge a gap."""
        return int(self.last.get("collective_seq_id", 0)) + max(0, self.enqueued - self.read_at[0])


class Recorder:
    def __init__(self, backend: str, as_json: Any, as_pickle: Any, first: int = 1) -> None:
        self.backend, self._json, self._pickle = backend, as_json, as_pickle
        self._shift = 1 - first  # from the number of a group's first call; -1 stands for none
        self.groups: dict[int, Group] = {}
        self._known: set[int] = set()  # those too that have no name that is ours to use

    def is_on(self) -> bool:
        return bool(json.loads(self._json(False, False)).get("pg_config"))

    def _counters(self) -> dict[int, tuple[int, int]]:
        text = self._json(False, False)
        found = _COUNTERS.findall(text, text.rfind(b'"pg_status"'))
        return {int(number): (self._count(enqueued), self._count(completed)) for number, completed, enqueued in found}

    def _count(self, latest: bytes) -> int:
        return max(0, int(latest) + self._shift)

    def forget(self, name: str, live: dict[int, Any]) -> None:
        """Drops the records of destroyed groups, now that a group of this name has been made. The caller has polled."""
        self.groups = {n: group for n, group in self.groups.items() if group.name != name and group.key in live}

    def poll(self, keys: dict[str, int], live: dict[int, Any]) -> None:
        counters = self._counters()
        if counters.keys() - self._known:
            entries = json.loads(self._json(True, False)).get("entries", [])
            for entry in entries:
                number, name = entry["pg_id"], entry["process_group"][0]
                if number not in self._known and number not in self.groups and keys.get(name) in live:
                    self.groups[number] = group = Group(self.backend, name, keys[name])
                    group.members = list(live[group.key])
            self._known.update(counters, self.groups)
            self._take(entries, counters)
        for number, group in self.groups.items():
            enqueued, completed = counters.get(number, (0, 0))
            if completed != group.completed or (enqueued != group.enqueued and not group.busy):
                group.moved = time.monotonic()
            group.enqueued, group.completed = enqueued, completed

    def read(self, still_for: float) -> None:
        """Reads the calls, if a group has changed since they were read, and has then stood still."""
        groups, now = self.groups.values(), time.monotonic()
        if any(g.reported_at != (g.enqueued, g.completed) and now - g.moved >= still_for for g in groups):
            counters = self._counters()
            # To give call sites torch imports torch._inductor, which takes seconds, and may deadlock with the program.
            if "_inductor" in vars(sys.modules["torch"]):
                dump = pickle.loads(self._pickle(True, True, False))
            else:
                dump = json.loads(self._json(True, False))
            self._take(dump.get("entries", []), counters)
            for number, group in self.groups.items():
                group.reported_at = counters.get(number, (0, 0))

    def _take(self, entries: list[dict[str, Any]], counters: dict[int, tuple[int, int]]) -> None:
        calls: dict[int, list[dict[str, Any]]] = {}
        for entry in entries:
            calls.setdefault(entry["pg_id"], []).append(entry)
        for number, group in self.groups.items():
            if own := calls.get(number):
                group.last, group.read_at = own[-1], counters.get(number, (0, 0))
                if self.backend == "nccl":  # which finishes in order, and never retires the parts of a batch
                    own = own[max((i for i, call in enumerate(own) if _has_run(call)), default=0) :]
                group.call = next((call for call in own if not _finished(call)), own[-1])


def _finished(call: dict[str, Any]) -> bool:
    return bool(call.get("retired", True)) or call.get("state") == "completed"


def _has_run(call: dict[str, Any]) -> bool:
    """Torch's hook retires the parts of a batch as they are queued, perhaps behind a call that hangs."""
    return _finished(call) if call.get("profiling_name", "").startswith("nccl:") else call.get("state") == "completed"


def describe(group: Group) -> dict[str, Any]:
    """A group's call, for the agent."""
    call, current = group.call, group.read_at[1] == group.completed
    peer = _PEER.search(call.get("profiling_name", ""))
    return {
        "Group": group.label,
        "Members": _runs(group.members),
        "Entered": group.entered,
        "Seq": call.get("collective_seq_id", 0),
        "Name": call.get("profiling_name", ""),
        "Inputs": {"Sizes": call.get("input_sizes"), "Types": call.get("input_dtypes")},
        "Outputs": {"Sizes": call.get("output_sizes"), "Types": call.get("output_dtypes")},
        "Peer": group.members[int(peer[1])] if peer and int(peer[1]) < len(group.members) else None,
        "Frames": [f"{frame['filename']}:{frame['line']}" for frame in call.get("frames", [])],
        "Age": time.time() - call.get("time_created_ns", 0) / 1e9,
        "Pending": current and not _finished(call),
    }


def _runs(ranks: list[int]) -> list[list[int]]:
    """Folds ranks into runs of first, last and step."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and (runs[-1][0] == runs[-1][1] or rank - runs[-1][1] == runs[-1][2]):
            runs[-1][1:] = rank, rank - runs[-1][1]
        else:
            runs.append([rank, rank, 1])
    return runs


def find(native: Any) -> list[Recorder]:
    names = ("gloo", "_dump_fr_trace"), ("nccl", "_dump_nccl_trace")
    found = [
        Recorder(backend, getattr(native, name + "_json"), getattr(native, name))
        for backend, name in names
        if hasattr(native, name + "_json") and hasattr(native, name)
    ]
    # From 2.16 "nccl" is this backend, which a hook of torch's records. The recorder above stays empty then.
    for name in ("nccl2", "nccl-lazy") if hasattr(native, "FlightRecorderHook") else ():
        as_json = partial(native._dump_fr_trace_json, backend=name)
        with contextlib.suppress(TypeError):  # the hook is older than its recorders for each backend
            as_json(False, False)
            found.append(Recorder("nccl", as_json, partial(native._dump_fr_trace, backend=name), first=0))
    return found
