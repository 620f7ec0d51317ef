"""A thread that watches a rank's collectives, and tells the agent. It starts with the rank's first group.

It looks about 20 times a second whether the rank waits, since gloo records no durations. It needs the GIL, which a
rank that waits has released. So its silence says something too: that the rank is busy elsewhere.
"""

from __future__ import annotations

import _thread
import atexit
import collections
import contextlib
import json
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

_hook = sys.modules["_muster_hook"]
_BUFFER_SIZES = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
_INTERVAL = 0.05
_MOST_CPU = 0.004  # with many groups a look takes longer, and there are fewer
_WINDOW, _PARTS = 60, 6  # seconds in which waits are added up
_BLOCKING = "/torch/distributed/", "/torch/autograd/", "/torch/nn/parallel/", "/torch/futures/"
_MUSTER = "muster"  # all of muster's own groups


class _Watcher:
    def __init__(self) -> None:
        self.main = threading.main_thread().ident
        self.lock = threading.RLock()
        self.greeted = threading.Event()
        self.agent: socket.socket | None = None
        self.started = self.has_muster = False
        self.world: Any = None
        self.found: list[Any] = []
        self.recorders: list[Any] = []  # those, while they can be read
        self.keys: dict[str, int] = {}  # the id() of each group, as a reference would keep it alive
        self.unseen = ""
        self.thread = 0
        self.samples: collections.deque[tuple[float, float, dict[str, int]]] = collections.deque()
        self.finished, self.finished_at = 0, 0.0
        self.waiting = self.last_wait = 0.0

    def start(self) -> None:
        if self.started or os.getpid() != _hook.pid:
            return
        self.started = True
        agent = socket.socket(socket.AF_UNIX)
        agent.settimeout(5)
        if agent.connect_ex(_hook.FOLDER + "/agent"):
            return agent.close()
        self.agent = agent
        os.register_at_fork(after_in_child=agent.close)
        atexit.register(self.stop)
        # The thread must take none of the program's signals.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {_hook.DUMP_STACKS})
        try:
            _thread.start_new_thread(self.run, ())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.greeted.wait(1)  # the very next call may hold the GIL, or abort

    def stop(self) -> None:
        """A thread that is inside torch when the interpreter shuts down aborts the process."""
        if os.getpid() != _hook.pid or not self.lock.acquire(timeout=2):
            return
        with contextlib.suppress(Exception):  # the lock is kept
            if hasattr(sys, "last_value") or self.last_wait > 0.5:  # it may have timed out
                self.poll()
                raised = [*traceback.walk_tb(getattr(sys, "last_traceback", None))]
                self.tell(self.report(0) | {"Final": True, "Stacks": _format(reversed(raised))})

    def run(self) -> None:
        with contextlib.suppress(BaseException), self.agent or contextlib.nullcontext():
            self.thread = _thread.get_native_id()
            self.tell(None)
            self.greeted.set()
            requests = select.poll()
            requests.register(self.agent or -1, select.POLLIN)
            told, cost, phase = 0.0, 0.0, _hook.pid * 0.618
            while True:
                phase = (phase + 0.618034) % 1  # uneven, so as not to fall into step with the program
                pause, began = max(_INTERVAL, min(1, cost / _MOST_CPU)) * (0.5 + phase), time.monotonic()
                asked = requests.poll(1000 * pause)
                slept, cpu = time.monotonic() - began, time.thread_time()
                with self.lock:
                    self.poll()
                    # A look that is late has waited for the GIL, and so the rank has not been waiting.
                    self.sample(slept if slept < pause + _INTERVAL else 0)
                    cost += (min(time.thread_time() - cpu, 0.002) - cost) / 20
                    if asked and self.agent:
                        if not (request := self.agent.recv(256)):
                            return
                        self.tell(self.report(0 if b"!" in request else 1))
                    elif began - told >= 0.5:
                        told = began
                        self.tell(None)

    def live(self) -> dict[int, Any]:
        """The ranks of each group. This is one step for other threads, and leaves no reference to a group."""
        ranks = self.world.pg_group_ranks if self.world else {}
        return dict(zip(map(id, ranks), ranks.values(), strict=True))

    def groups(self) -> list[Any]:
        return [group for recorder in self.recorders for group in recorder.groups.values()]

    def poll(self) -> None:
        try:
            for recorder in self.recorders:
                recorder.poll(self.keys, self.live())
        except Exception as error:
            self.give_up(f"this torch's records are not understood ({type(error).__name__})")

    def give_up(self, why: str) -> None:
        self.recorders, self.unseen = [], why

    def sample(self, weight: float) -> None:
        now, live, groups = time.monotonic(), self.live(), self.groups()
        busy = [group for group in groups if group.busy and group.key in live]
        frames = list(sys._current_frames().values()) if busy or self.has_muster else []
        if not any(map(_may_block, frames)):  # with NCCL it is the GPU that waits
            busy = [group for group in busy if group.backend == "nccl"]
        waits = {group.label: group.completed for group in busy}
        if any(f.f_code.co_name in ("_run", "wait") and "muster/_group/" in f.f_code.co_filename for f in frames):
            waits[_MUSTER] = 0
        self.samples.append((now, weight, waits))
        while self.samples[0][0] < now - _WINDOW:
            self.samples.popleft()
        finished = sum(group.completed for group in groups)
        self.waiting = max((now - group.moved for group in busy), default=0)
        self.last_wait = self.waiting if busy else self.last_wait
        if finished != self.finished:
            self.finished, self.finished_at = finished, now

    def tell(self, report: dict[str, Any] | None) -> None:
        news = {
            "Role": _hook.role,
            "Rank": int(_hook.rank),
            "PID": _hook.pid,
            "Thread": self.thread,
            "Waiting": self.waiting,
            "Report": report,
        }
        news["Calls"] = self.finished + sum(group.enqueued for group in self.groups())
        news["Idle"] = time.monotonic() - self.finished_at if self.finished_at else None
        if self.agent:
            self.agent.sendall(json.dumps(news).encode() + b"\n", socket.MSG_NOSIGNAL)

    def report(self, still_for: float) -> dict[str, Any]:
        calls, live = [], self.live()
        try:
            for recorder in self.recorders:
                recorder.read(still_for)
            for group in self.groups():
                calls.append(_hook.part("recorder").describe(group) | {"Destroyed": group.key not in live})
        except Exception as error:
            self.give_up(f"this torch's records are not understood ({type(error).__name__})")
        return {"Calls": calls, "Stacks": self.stacks(), "Unseen": self.unseen, "Usage": self.usage()}

    def stacks(self) -> str:
        frames = sys._current_frames()
        del frames[_thread.get_ident()]
        threads = sorted(frames, key=lambda thread: thread == self.main)
        return "".join(_format(traceback.walk_stack(frames[thread])) for thread in threads)

    def usage(self) -> dict[str, Any]:
        """The share of each part of the window that the rank has waited, in all and in each group that is in use."""
        now, live = time.monotonic(), self.live()
        began = self.samples[0][0] if self.samples else now
        span = max(now - began, 1e-3)
        labels = [group.label for group in self.groups() if group.key in live and now - group.moved < _WINDOW]
        labels += [_MUSTER] * self.has_muster
        shares = {label: [0.0] * _PARTS for label in ["", *labels]}
        begun = dict.fromkeys(shares, 0)
        before: dict[str, int] = {}
        for at, weight, waits in self.samples:
            part = min(_PARTS - 1, int((at - began) / span * _PARTS))
            for label in shares.keys() & {"", *waits} if waits else ():
                shares[label][part] += weight * _PARTS / span
                begun[label] |= (before.get(label) != waits.get(label)) << part
            before = waits
        shares = {label: [round(share, 3) for share in parts] for label, parts in shares.items()}
        groups = [{"Group": label, "Shares": shares[label], "Begun": begun[label]} for label in labels]
        return {"Seconds": round(span, 3), "Samples": len(self.samples), "Shares": shares[""], "Groups": groups}

    def add_group(self, c10d: Any, name: str, group: Any) -> None:
        backend = str(c10d._world.pg_map[group][0])
        if not self.world:
            self.world = c10d._world
            self.found = self.recorders = _hook.part("recorder").find(sys.modules["torch._C._distributed_c10d"])
        self.poll()  # what is recorded so far is not this group's, whatever the name
        self.keys[name] = id(group)
        for recorder in self.recorders:
            recorder.forget(name, self.live())
        if c10d._world.default_pg is not None:
            return
        self.samples.clear()
        self.unseen, self.recorders = "", self.found
        if [str(group.rank()), str(group.size())] != [_hook.rank, os.environ.get("MUSTER_SIZE")]:
            self.give_up("torch does not number the ranks as muster does")
        elif "muster" in backend:
            pass
        elif not any(known in backend for known in ("gloo", "nccl", "undefined")):
            self.unseen = f"the backend {backend} keeps no records that muster reads"
        elif not any(recorder.is_on() for recorder in self.recorders):
            self.unseen = "torch's flight recorder is off or missing"


def _format(calls: Iterable[tuple[FrameType, int]]) -> str:
    """A thread's stack, as faulthandler writes it."""
    lines = [f'File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}\n' for frame, line in calls]
    return "Thread (most recent call first):\n" + "".join(lines[:100])


def _may_block(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_filename.startswith(_hook.FOLDER):
        return False
    return "wait" in code.co_names or any(folder in code.co_filename for folder in _BLOCKING)


_watcher = _Watcher()


def follow_muster() -> None:
    """muster's own collectives report their waits themselves, but not where they are called, or the short ones."""
    _watcher.has_muster = True
    _watcher.start()


def follow_torch(c10d: Any) -> None:
    """Wraps two small functions, which torch calls before and after it makes a group."""
    check, register = c10d._check_valid_timeout, c10d._register_process_group

    def before(*args: Any, **options: Any) -> Any:
        if not any(name in os.environ for name in _BUFFER_SIZES):
            os.putenv(_BUFFER_SIZES[0], "2000")
        return check(*args, **options)

    def after(name: str, group: Any, *args: Any, **options: Any) -> Any:
        if _BUFFER_SIZES[0] not in os.environ:
            os.unsetenv(_BUFFER_SIZES[0])
        result = register(name, group, *args, **options)
        if os.getpid() == _hook.pid:
            with _watcher.lock:
                try:
                    _watcher.add_group(c10d, name, group)
                except Exception as error:
                    _watcher.give_up(f"this torch is not understood ({type(error).__name__})")
            with contextlib.suppress(Exception):
                _watcher.start()
        return result

    c10d._check_valid_timeout, c10d._register_process_group = before, after
