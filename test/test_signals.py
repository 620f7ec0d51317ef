"""Signals to muster, from other processes and from a terminal."""

import os
import signal
import sys

import pytest

from harness import children, eventually, process_state
from terminal import Terminal

SAVER = """
    import os, signal, sys, time

    def save(number, _):
        print("saving on", signal.Signals(number).name)
        time.sleep(float(sys.argv[1]))
        print("saved")
        sys.exit(0)

    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT:
        signal.signal(number, save)
    for number in signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, lambda number, _: os.write(1, f"noticed {signal.Signals(number).name}\\n".encode()))
    print(f"up {os.getpid()}")
    while True:
        time.sleep(0.05)
"""


def savers(muster, seconds, *flags, wrapper=()):
    job = muster.start("run", "-n", 2, *flags, *wrapper, sys.executable, muster.script(SAVER), seconds)
    job.expect("^up", 2)
    return job


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT])
def test_ranks_get_the_signal_and_time_to_save(muster, number):
    job = savers(muster, 0.5, "--fail-grace", "1ms", "--max-restarts", 3, "--report", "report.json")
    job.signal(number)
    job.expect(f"saving on {number.name}", 2)
    job.signal(number)  # engines repeat themselves
    job.wait(128 + number)
    assert job.stdout.count("saving") == job.stdout.count("saved") == job.stdout.count("up") == 2
    assert job.said == [f"stopped by {number.name}"] and muster.report()["reason"] == "signal"


def test_a_program_under_a_shell_that_dies_at_once_still_saves(muster):
    job = savers(muster, 0.5, wrapper=["sh", "-c", '"$@"; true', "sh"])
    job.signal(signal.SIGTERM)
    assert job.wait(143).stdout.count("saved") == 2


def test_a_rank_that_takes_too_long_dies_at_the_grace(muster):
    job = savers(muster, 600, "--grace", "200ms", "--report", "report.json")
    job.signal(signal.SIGTERM)
    job.wait(143)
    assert [rank["signal"] for rank in muster.report()["ranks"]] == [9, 9]


def test_user_signals_are_passed_on_once_and_the_job_goes_on(muster):
    job = savers(muster, 0)
    for number in signal.SIGUSR1, signal.SIGUSR2:
        job.signal(number)
        job.expect(f"noticed {number.name}", 2)
    job.signal(signal.SIGTERM)
    job.wait(143)
    assert (job.stdout.count("noticed"), job.stdout.count("saved")) == (4, 2)


def test_nohup_is_honoured(muster):
    job = muster.start("run", sys.executable, muster.script(SAVER), 0, under=["nohup"])
    job.expect("^up")
    job.signal(signal.SIGHUP)
    job.signal(signal.SIGTERM)
    job.wait(143)


def test_a_signal_ends_a_job_whose_output_nobody_reads(muster):
    reader, writer = os.pipe()
    job = muster.start("run", "--grace", "200ms", "sh", "-c", "echo up >&2; exec yes", stdout=writer)
    job.expect("up")
    job.signal(signal.SIGTERM)
    job.wait(143)
    os.close(reader)
    os.close(writer)


def test_a_second_ctrl_c_cuts_the_grace_short(muster):
    terminal = Terminal(muster)
    terminal.type(f"muster run -n 2 --grace 1h {sys.executable} {muster.script(SAVER)} 600\n")
    for _ in range(2):
        terminal.expect(r"up \d+")
    terminal.type("\x03")
    for _ in range(2):
        terminal.expect("saving on SIGINT")
    terminal.type("\x03")
    assert terminal.status() == 130


def test_ctrl_z_stops_the_ranks_and_fg_resumes_them(muster):
    terminal = Terminal(muster)
    terminal.type(f"muster run -n 2 {sys.executable} {muster.script(SAVER)} 0\n")
    pids = [terminal.expect(r"up (\d+)\r")[1] for _ in range(2)]
    terminal.type("\x1a")
    terminal.expect(r"Stopped[\s\S]*prompt\$ ")
    eventually(lambda: {process_state(pid) for pid in pids} == {"T"})
    terminal.type("fg\n")
    eventually(lambda: "T" not in {process_state(pid) for pid in pids})
    terminal.type("\x03")
    assert terminal.status() == 130
    assert terminal.text.count("saved") == 2 and "is stopped" not in terminal.text


def test_a_stopped_keeper_does_not_hold_the_job(muster):
    job = muster.start("run", "sh", "-c", "echo $$; exec sleep 600")
    [rank] = job.expect(r"^\d+$")
    os.kill(children(job.pid)[0], signal.SIGSTOP)
    os.kill(int(rank), signal.SIGKILL)
    assert job.wait(137).said[0].startswith("rank 0 ")


def test_a_driver_owns_the_terminal_and_ctrl_c(muster):
    script = muster.script("""
        import sys, time, muster
        pool = muster.Pool()
        pool.submit_sync(lambda: muster.state.update(name=7))
        try:
            pool.submit_sync(lambda: (print("busy"), time.sleep(600)))
        except KeyboardInterrupt:
            key = input(f"terminal {sys.stdout.isatty()}, key? ")
        print("state", pool.submit_sync(lambda: muster.state[key]))
    """)
    terminal = Terminal(muster)
    terminal.type(f"muster drive -n 2 {sys.executable} {script}\n")
    terminal.expect("busy")
    terminal.type("\x03")
    terminal.expect(r"terminal True, key\? ")
    terminal.type("name\n")
    terminal.expect(r"state \[7, 7\]")
    assert terminal.status() == 0


def test_ranks_never_inherit_an_ignored_sigint(muster):
    jobs = "trap '' INT; for _ in $(seq 20); do muster run grep SigIgn /proc/self/status; done"
    masks = muster.spawn("sh", "-c", jobs).wait().expect(r"SigIgn:\s+(\w+)", 20)
    assert not any(int(mask, 16) & 1 << signal.SIGINT - 1 for mask in masks)


def test_a_program_that_cannot_be_read_yet_does_not_hold_up_a_signal(muster):
    """A lease makes every open wait, as a hung mount does."""
    program = muster.script("#!/bin/sh\n", "program")
    holder = muster.script("""
        import fcntl, signal, time
        signal.signal(signal.SIGIO, lambda *_: print("opened", flush=True))
        file = open("program")
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        print("held", flush=True)
        time.sleep(600)
    """)
    lease = muster.spawn(sys.executable, holder)
    lease.expect("^held")
    job = muster.start("run", "-n", 2, "--grace", "100ms", program)
    lease.expect("^opened")
    job.signal(signal.SIGTERM)
    job.wait(143, timeout=40)  # the kernel breaks a lease after 45 seconds


def test_a_report_that_blocks_does_not_hold_up_the_verdict(muster):
    os.mkfifo("report")
    job = muster.start("run", "--report", "report", "--grace", "100ms", "sh", "-c", "exit 3")
    job.expect("^muster: rank 0 .* status 3")
    job.signal(signal.SIGTERM)
    job.wait(3)


@pytest.mark.parametrize("wait", ["muster.barrier()", "muster.store().get('k')", "muster.recoverable(int)()"])
def test_a_ranks_wait_ends_for_a_ctrl_c_that_another_thread_takes(muster, wait):
    rank = muster.script(f"""
        import muster, os, signal, sys, threading, time
        def take_ctrl_c():
            frame = None
            while frame is not (frame := sys._current_frames()[threading.main_thread().ident]):
                time.sleep(0.1)  # until the main thread stays where it is
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        if muster.rank() == 1:
            time.sleep(600)
        threading.Thread(target=take_ctrl_c).start()
        {wait}
    """)
    muster.start("run", "-n", 2, "--max-restarts", 1, sys.executable, rank).expect("KeyboardInterrupt")
