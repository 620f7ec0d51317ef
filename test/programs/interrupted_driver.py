"""A driver whose calls a timer interrupts, after seeded delays. It checks that nothing is corrupted or left over."""

import gc
import os
import random
import signal
import zlib

import muster


class Interrupt(BaseException):
    pass


def interrupt(*_):
    if armed:
        raise Interrupt


def check(data, checksum):
    if zlib.crc32(data) != checksum:
        muster.state["corrupt"] = True
    return data


def call(way, data):
    args = data, zlib.crc32(data)
    if way == 0:
        return pool.submit_sync(check, *args)
    if way == 1:
        return [future.result() for future in pool.submit(check, *args)]
    if way == 2:
        return pool.scatter(check, [data] * 2, args[1])
    return [item for _, item in pool.stream(lambda: [check(*args)])]


def descriptors():
    gc.collect()
    return len(os.listdir("/proc/self/fd"))


r, armed, interrupts = random.Random(0), False, 0
samples = [r.randbytes(size) for size in (0, 50, 60_000, 300_000, 1_100_000)]
signal.signal(signal.SIGALRM, interrupt)
with muster.Pool(2) as pool:
    call(0, samples[-1])  # imports what large data needs
    before = descriptors()
    for _ in range(1500):
        way, data = r.randrange(4), r.choice(samples)
        try:
            signal.setitimer(signal.ITIMER_REAL, r.uniform(1e-6, 1e-3))
            armed = True
            results = call(way, data)
            armed = False
            assert results == [data] * 2
        except (Interrupt, RuntimeError) as error:  # threading.Condition may replace the first with the second
            armed, interrupts = False, interrupts + 1
            assert isinstance(error, Interrupt) or isinstance(error.__context__, Interrupt), error
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert pool.submit_sync(lambda: muster.state.get("corrupt")) == [None] * 2
    assert interrupts > 100 and descriptors() <= before
