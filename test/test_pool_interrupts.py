"""Exceptions that signal handlers raise, at seeded points of a driver's and a worker's sending and receiving."""

import contextlib
import itertools
import os
import random
import signal
import socket
import struct
import sys
import threading
import time
import zlib
from pathlib import Path

import cloudpickle
import pytest

import beds
import muster as m
from harness import PATIENCE, PROGRAMS, eventually
from muster._wire import Connection

cloudpickle.register_pickle_by_value(sys.modules[__name__])

SIZES = [0, 100, 50_000, 300_000, 2 << 20]  # in the frame, in shared memory, and mapped


class Interrupt(BaseException):
    pass


def interrupted(point, action, kind=Interrupt):
    """Run action, and raise in it where Python would run a signal handler for the given time: as a function begins,
    or as a call into C returns. Says whether it came that far."""
    raised = []

    def profile(frame, event, _):
        nonlocal point
        # Only in muster's code: threading, for one, does not survive every interrupt.
        if event in ("call", "c_return") and frame.f_globals["__name__"].startswith("muster"):
            point -= 1
            if point < 0:
                raised.append(kind("interrupt"))
                raise raised[0]

    try:
        sys.setprofile(profile)
        action()
    except BaseException:
        if not raised:
            raise
    finally:
        sys.setprofile(None)
    return bool(raised and raised.pop())  # its traceback would keep the frames alive


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def check(data, checksum):
    if zlib.crc32(data) != checksum:
        m.state["corrupt"] = True
    return data


def repeat(data, checksum):
    yield from [check(data, checksum)] * 3


@pytest.fixture
def pool(muster):
    pool = m.Pool(2)
    yield pool
    pool.abort()


@pytest.mark.parametrize("bed", [None, "torch", "torch-old"])  # each Python runs handlers at other points
def test_a_driver_survives_real_signals(muster, bed):
    Path("lib").mkdir()
    Path("lib/cloudpickle").symlink_to(cloudpickle.__path__[0])
    env = {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:lib"}
    muster.spawn(beds.python(bed) if bed else sys.executable, PROGRAMS / "interrupted_driver.py", env=env).wait()


def test_a_driver_may_be_interrupted_anywhere(pool):
    def echo(data, checksum):
        assert pool.submit_sync(check, data, checksum) == [data] * 2

    actions = [
        echo,
        lambda data, checksum: pool.scatter(check, [data] * 2, checksum),
        lambda *args: pool.submit(check, *args),
        lambda *args: [pool.submit(check, *args), pool.submit(check, *args)][1][0].cancel(),
        lambda *args: list(pool.stream(repeat, *args)),
        lambda *args: next(pool.stream(repeat, *args)),
    ]
    echo(b"", 0)
    before, hits = descriptors(), 0
    for seed in range(600):
        r = random.Random(seed)
        data, action = r.randbytes(r.choice(SIZES)), r.choice(actions)
        args = data, zlib.crc32(data)
        kind = r.choice([Interrupt, MemoryError, TimeoutError])
        hits += interrupted(r.randrange(90), lambda: action(*args), kind)  # noqa: B023
        if r.random() < 0.3:
            echo(*args)
    assert hits > 200
    assert pool.submit_sync(lambda: m.state.get("corrupt")) == [None] * 2
    eventually(lambda: descriptors() <= before)
    pool.shutdown()  # it would wait for ever for a task that still counted as queued


def test_a_task_may_be_interrupted_anywhere_in_its_requests(muster):
    def task():
        for point in range(80):
            interrupted(point, m.barrier)
            interrupted(point, m.heartbeat)
            m.barrier(PATIENCE)
        return descriptors()

    with m.Pool(1) as alone:
        assert alone.submit_sync(task) == alone.submit_sync(task)


def test_a_worker_may_be_interrupted_anywhere_between_two_tasks(muster):
    def arm(point, data):
        def profile(frame, event, _):
            nonlocal point
            if event in ("call", "c_return") and frame.f_globals["__name__"].startswith("muster"):
                point -= 1
                if point < 0:
                    raise TimeoutError("alarm")  # which also removes this function

        sys.setprofile(profile)
        return data

    def disarm(data):
        sys.setprofile(None)
        return data

    with m.Pool(1) as pool:
        before, failures = pool.submit_sync(descriptors), 0
        for point, size in itertools.product(range(130), (10, 300_000)):
            data = random.Random(point).randbytes(size)
            for task in (arm, point, data), (disarm, data), (disarm, data):
                try:
                    assert pool.submit_sync(*task) == [data]
                except m.TaskError as error:
                    assert "alarm" in str(error)
                    failures += 1
        assert failures > 50 and pool.submit_sync(descriptors) == before


def test_timeouts_at_any_moment_leave_the_workers_sound(pool):
    def busy(data, checksum):
        while True:
            m.barrier()
            yield check(data, checksum)

    pool.submit_sync(m.barrier)
    before = pool.submit_sync(descriptors)
    for seed in range(100):
        r = random.Random(seed)
        data = r.randbytes(r.choice(SIZES))
        with pytest.raises((m.Timeout, m.TaskError)):
            for _, item in pool.options(timeout=r.uniform(0.0001, 0.01)).stream(busy, data, zlib.crc32(data)):
                assert item == data
    assert pool.submit_sync(lambda: (m.barrier(), m.state.get("corrupt"))[1]) == [None] * 2
    assert pool.submit_sync(descriptors) == before


def test_frames_stay_whole_in_both_directions():
    ours, theirs = socket.socketpair()
    sender, receiver = Connection(ours), Connection(theirs)
    with ours, theirs:
        for point in range(40):
            body = random.Random(point).randbytes(70_000)  # takes two reads
            interrupted(point, lambda: sender.send(b"Item", 1, body))  # noqa: B023
            sender.send(b"Item", 2, body)
            sender.send(b"OK", 3)
            interrupted(point, receiver.receive)
            while (frame := receiver.receive(time.monotonic() + PATIENCE)).call != 3:
                assert (frame.name, frame.body) == (b"Item", body)


@contextlib.contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def test_a_signal_in_a_send_that_blocks_tears_no_frame():
    def interrupt(*_):
        sender.send(b"Heartbeat")  # a handler may send too
        raise Interrupt

    def signal_when_begun():
        theirs.recv(1, socket.MSG_PEEK)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    ours, theirs = socket.socketpair()
    sender, body = Connection(ours), random.Random(0).randbytes(4 << 20)
    with ours, theirs, handling(signal.SIGUSR1, interrupt):
        with pytest.raises(Interrupt):
            threading.Thread(target=signal_when_begun).start()
            sender.send(b"Item", 1, body)
        threading.Thread(target=sender.send, args=(b"OK", 2)).start()
        frames = [(b"Item", 1, body), (b"Heartbeat", 0, b""), (b"OK", 2, b"")]
        stream = b"".join(struct.pack("<IIQQI", len(n), 0, len(b), call, 0) + n + b for n, call, b in frames)
        assert theirs.recv(len(stream), socket.MSG_WAITALL) == stream


@pytest.mark.parametrize(
    "wait",
    [
        "pool.submit_sync(task)",
        "pool.submit(task)[0].result()",
        "list(pool.stream(task))",
        "list(pool.map(task, [0]))",
    ],
)
def test_a_wait_ends_for_a_ctrl_c_that_another_thread_takes(muster, wait):
    driver = muster.script(f"""
        import muster, os, signal, threading, time
        def task(*_):
            open("begun", "w").close()
            time.sleep(600)
        def take_ctrl_c():
            while not os.path.exists("begun"):
                time.sleep(0.01)
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        threading.Thread(target=take_ctrl_c).start()
        with muster.Pool(1) as pool:
            {wait}
    """)
    assert "KeyboardInterrupt" in muster.spawn(sys.executable, driver).wait(status=None).stderr
