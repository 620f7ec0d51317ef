"""A rank that prints numbered lines between allreduces. Unlike the others, it can start warm."""

import array
import itertools
import os
import signal
import sys
import time

from journal import note, take_step, whoami

import muster


def terminated(*_):
    note("term", *whoami())
    if not os.environ["CHAOS_STUBBORN"]:
        os._exit(143)


def cross():
    """Meets the other role's first rank, and goes on without it if that is lost or done."""
    try:
        if bridge := muster.bridge("chaos", a=[0], b=[0]):
            roles = bytearray(2)
            bridge.all_gather(roles, muster.role().encode())
            if roles != b"ab":
                note("wrong", *whoami(), f"the bridge gave {roles}")
    except muster.Error as error:
        note("parted", *whoami(), error)


def work():
    try:
        world = muster.world()
        for step in itertools.count():
            take_step(step)
            if os.environ["CHAOS_SPLIT"] != "0":
                cross()
            data = array.array("i", [os.path.exists("finish"), world.rank + step])
            world.all_reduce(data)
            if data[1] != sum(range(step, step + world.size)):
                note("wrong", *whoami(), f"the sum is {data[1]} at step {step}")
            if data[0]:
                return
            time.sleep(0.005 if step < 8 else 0.2)
    except muster.Error as error:
        note("error", *whoami(), error)
        raise


signal.signal(signal.SIGTERM, terminated)
try:
    (muster.recoverable(work) if os.environ["CHAOS_IN_PLACE"] else work)()
except muster.Error as error:
    print(error, file=sys.stderr)
    if os.environ["CHAOS_STUBBORN"]:
        time.sleep(5)
    sys.exit(1)
note("done", *whoami())
time.sleep(whoami()[0] % 3 * 0.03)  # so that the end lasts long enough for a fault to strike in it
