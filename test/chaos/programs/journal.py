"""What the Python programs share. The harness's history.py describes their journal."""

import os
import sys
import time


def note(kind, who, attempt, text=""):
    with open("journal", "w") as journal:
        journal.write(f"{kind} {who} {attempt} {os.uname().nodename} {' '.join(str(text).split())[:1000]}\n")


def whoami():
    first = int(os.environ["CHAOS_SPLIT"]) if os.environ["MUSTER_ROLE"] == "b" else 0
    return first + int(os.environ["RANK"]), int(os.environ["MUSTER_ATTEMPT"])


def take_step(step):
    """Prints a rank's numbered line, unless the rank is to crash here."""
    rank, attempt = whoami()
    name = f"{rank}.{attempt}.{step}"
    if step == 0:
        note("begin", rank, attempt, os.getpid())
        silent = [(os.POSIX_SPAWN_CLOSE, 1), (os.POSIX_SPAWN_CLOSE, 2)]
        os.posix_spawnp("sleep", ["sleep", "600"], os.environ, setsid=True, file_actions=silent)
    if name == os.environ["CHAOS_CRASH"]:
        note("crash", rank, attempt, os.getpid())
        print("last words of rank", rank, file=sys.stderr)
        os._exit(7)
    os.write(1, f"{name} {os.environ['CHAOS_FILL']}".encode())
    if step == 2:
        time.sleep(0.04)  # muster shows the start of a line after 30 ms
    os.write(1, f" {name}\n".encode())
    note("step", rank, attempt, step)
