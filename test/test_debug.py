"""`breakpoint()` in ranks that have no stdin: `muster debug`, and the terminal of a pool's driver."""

import json
import re
import signal
import subprocess
import sys

import pytest

import beds
from beds.network import Network
from gangs import agents, finish
from terminal import Terminal

PROGRAM = """
    import os, time
    rank = int(os.environ["RANK"])
    def work(step):
        value = 1000 * rank + step
        if str(rank) in os.environ["STOP"]:
            breakpoint()
            value += 10
        value += 100
        return value
    print("result", rank, work(1), work(2))
"""
BARE = {"PYTHONPATH": ""}  # no muster package
PROMPT = r"\(Pdb\) "


def start(muster, stop, *flags, python=sys.executable):
    job = muster.start("run", "-n", 3, *flags, python, muster.script(PROGRAM), env=BARE | {"STOP": stop})
    [(name, _), *_] = job.expect(r"^muster: rank (?:\d) is at a breakpoint: muster debug (\w+) (\d)$", len(stop))
    return job, name


def debug(muster, commands, *args, status=0, **options):
    with open(muster.script(commands, "commands")) as stdin:
        return muster.run("debug", *args, stdin=stdin, status=status, **options)


@pytest.mark.parametrize("bed", [None, "torch", "torch-old"])  # each has another Python
def test_a_session_at_a_terminal(muster, bed):
    job, name = start(muster, "2", python=beds.python(bed) if bed else sys.executable)
    terminal = Terminal(muster)

    def enter(keys, output):
        terminal.type(keys)
        terminal.expect(rf"{output}[\s\S]*{PROMPT}")

    enter(f"muster debug {name} 2\n", r"script.py\(\d\)work")
    enter("until 8\n", r"-> value \+= 100")
    enter("p value\n", "2011")
    enter("junk\x03", "")
    terminal.type("print('sl' + 'ow'); time.sleep(600)\n")
    terminal.expect("slow")
    enter("\x03", "KeyboardInterrupt")
    terminal.type("interact\n")
    terminal.expect(">>> ")
    terminal.type("value * 2\n")
    terminal.expect(r"4022\s+>>> ")
    enter("\x04", "")
    assert "has a debugger already" in debug(muster, "", name, 2, status=125).stderr
    terminal.type("\x04")
    assert terminal.status() == 0

    enter("muster debug\n", "rank 2 is at script.py:8")
    enter("!value = 0\n", "")
    enter("break 9\n", "Breakpoint 1")
    enter("continue\n", "-> return value")
    enter("clear 1\n", "Deleted")
    enter("continue\n", r"script.py\([67]\)work")
    enter("p step * 111\n", "222")
    terminal.type("continue\n")
    assert terminal.status() == 0
    assert job.wait().lines == ["result 0 101 102", "result 1 1101 1102", "result 2 100 2112"]


def test_several_ranks_wait_and_the_hang_timeout_does_too(muster):
    job, name = start(muster, "01", "--hang-timeout", 3)
    muster.spawn("sleep", 4).wait()
    seen = json.loads(muster.run("status", "--json").stdout)
    assert seen["diagnosis"] == f"ranks 0-1 are at breakpoints: muster debug {name} 0"
    assert [rank["breakpoint"][:-1] for rank in seen["ranks"]] == ["script.py:", "script.py:", ""]
    assert "at a breakpoint (script.py:" in muster.run("status").stdout
    for args, status, words in [
        ([], 125, "ranks 0-1 are at breakpoints, so name one"),
        ([2], 125, "rank 2 is not at a breakpoint, but ranks 0-1 are"),
        ([name, 3], 125, "has no rank 3"),
        ([name, "x"], 2, "RANK is a number"),
        (["other"], 125, "no running job"),
    ]:
        assert words in debug(muster, "", *args, status=status).stderr

    killed = muster.start("debug", 1, stdin=subprocess.PIPE)
    killed.expect(PROMPT)
    assert "x" * 200_000 in debug(muster, "p 'x' * 200_000\nc\nc\n").stdout  # rank 0, as the only one left
    killed.signal(signal.SIGKILL)
    killed.process.stdin.close()
    job.expect("rank 1 is at a breakpoint", 2)
    debug(muster, "quit\n", 1)
    assert "BdbQuit" in job.wait(1).stderr and "result 0 111 112" in job.lines


def test_a_rank_fails_if_nobody_comes_but_not_while_another_is_debugged(muster):
    job, _ = start(muster, "12", "--start-timeout", 4)
    debugger = muster.start("debug", 1, stdin=subprocess.PIPE)
    debugger.expect(PROMPT)
    muster.spawn("sleep", 5).wait()
    assert "nobody came" not in job.stderr
    debugger.process.stdin.close()
    assert "BdbQuit" in job.wait(1).stderr and "breakpoint within 4s" in job.stderr


def test_breakpoints_in_a_thread_in_a_forked_child_and_under_a_step(muster):
    script = muster.script("""
        import os, threading
        def stop(place):
            breakpoint()
            breakpoint(header="again")
            print("left", place)
        thread = threading.Thread(target=stop, args=["thread"])
        thread.start()
        thread.join()
        stop("child" if os.fork() == 0 else os.wait() and "parent")
    """)
    job = muster.start("run", sys.executable, script)
    job.expect("rank 0 is at a breakpoint")
    commands = "p place + '!'\n" + "next\n" * (1 if sys.version_info < (3, 13) else 2) + "continue\n"
    seen = debug(muster, commands * 3).stdout
    assert re.findall(r"again(?=\n)|\w+(?=!')", seen) == ["thread", "again", "child", "again", "parent", "again"]
    assert job.wait().lines == ["left child", "left parent", "left thread"]


def test_the_users_own_choice_wins(muster):
    program = "import os; os.environ['PYTHONBREAKPOINT'] = 'print'; breakpoint('mine')"
    assert muster.run("run", "-n", 2, sys.executable, "-c", program).lines == ["mine"] * 2
    muster.run("run", "-n", 2, sys.executable, "-c", "breakpoint()", env={"PYTHONBREAKPOINT": "0"})


def test_a_pipe_is_a_stdin_unless_it_was_empty(muster):
    line = f"muster run {sys.executable} {muster.script(PROGRAM)}"
    typed = muster.spawn("sh", "-c", rf"printf 'p step * 111\nc\np step * 111\nc\n' | {line}", env={"STOP": 0}).wait()
    assert "111" in typed.stdout and "222" in typed.stdout and "muster debug" not in typed.stderr
    empty = muster.spawn("sh", "-c", f"true | {line}", env={"STOP": 0})
    empty.expect("rank 0 is at a breakpoint")
    debug(muster, "c\nc\n")
    empty.wait()


def test_a_rank_on_another_machine(muster):
    with Network() as net:
        running = agents(muster, net, "run", "-n", 2, sys.executable, muster.script(PROGRAM), env={"STOP": 1})
        for count, machine in enumerate(["n1", "ctl"], 1):  # the last has no agent, only the state folder
            running[0].expect("rank 1 is at a breakpoint", count)
            assert "'n2'" in debug(muster, "p os.uname().nodename\nc\n", under=net.enter(machine)).stdout
        assert finish(running) == ["result 0 101 102", "result 1 1111 1112"]


DRIVER = """
    import muster
    def task(base):
        value = base + muster.rank()
        print("be" + "fore")
        breakpoint()
        return value
    with muster.Pool(2) as pool:
        print("got", sorted(pool.submit_sync(task, 100)))
        try:
            pool.options(ranks=[1]).submit_sync(task, 200)
        except KeyboardInterrupt:
            print("then", pool.submit_sync(muster.rank), input("name? "))
"""


@pytest.mark.parametrize("under", ["", "muster drive -n 2"])
def test_a_task_prompts_on_the_drivers_terminal(muster, under):
    terminal = Terminal(muster)
    terminal.type(f"{under} {sys.executable} {muster.script(DRIVER)}\n")
    terminal.expect("before")
    for keys in "!value *= 0\ncontinue\n", "!value = 7\n" + "next\n" * (2 if sys.version_info < (3, 13) else 3):
        terminal.expect(rf"rank \d is at script.py[\s\S]*{PROMPT}")
        terminal.type(keys)
    terminal.expect(rf"got \[0, 7\][\s\S]*{PROMPT}")
    terminal.type("\x03")
    terminal.expect(r"name\? ")
    terminal.type("mine\n")
    terminal.expect(r"then \[0, 1\] mine")
    assert terminal.status() == 0 and "muster debug" not in terminal.text


@pytest.mark.parametrize("at_terminal", [False, True], ids=["without a terminal", "in the background"])
def test_a_task_whose_driver_cannot_prompt(muster, at_terminal):
    driver = muster.script("import muster; print('got', muster.Pool(1).submit_sync(lambda: breakpoint() or 7))")
    if at_terminal:
        shown = Terminal(muster)
        shown.type(f"{sys.executable} {driver} &\n")
    else:
        shown = muster.spawn(sys.executable, driver)
    shown.expect("rank 0 is at a breakpoint: muster debug")
    debug(muster, "c\n")
    shown.expect(r"got \[7\]")
