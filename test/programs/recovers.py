"""A recoverable loop without torch. Each argument is RANK.ATTEMPT.PLACE=ACTION, and befalls that rank there.

The attempt is the one in which the rank comes to the place: start, enter, copy, a step's number, or end.
"""

import array
import os
import signal
import sys
import time
from pathlib import Path

import muster

RANK, STEPS = muster.rank(), 6
FAULTS = dict(argument.split("=") for argument in sys.argv[1:])


def await_file(name):
    while not os.path.exists(name):
        time.sleep(0.005)


def reach(place):
    name = f"{RANK}.{os.environ['MUSTER_ATTEMPT']}.{place}"
    Path(name).touch()
    for action in FAULTS.get(name, "").split(","):
        if action == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif action == "raise":
            raise ValueError("loss is NaN")
        elif action == "exit":
            sys.exit(7)
        elif action == "sleep":
            print("asleep", flush=True)
            time.sleep(600)
        elif action:
            await_file(action)


class Fuse:
    """Its state is asked for half way through a copy, on the rank that is behind, and before it on the source."""

    def state_dict(self):
        reach("copy")
        return {}

    def load_state_dict(self, state):
        pass


first, second, step = array.array("q", [0]), array.array("q", [0] * 1_000_000), 0


@muster.recoverable
def train():
    global step
    reach("enter")
    step = muster.catch_up(step, first, Fuse(), second)
    while step < STEPS:
        reach(step)
        muster.world().all_reduce(term := array.array("q", [(RANK + 1) * 10**step]))
        first[0] += term[0]
        second[-1] += term[0]
        step += 1
    reach("end")
    return first[0], second[-1]


born = os.environ["MUSTER_ATTEMPT"]
reach("start")
print(RANK, "born", born, "has", *train())
