"""What ranks print, and who reads stdin."""

import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import eventually
from terminal import Terminal

BOTH = "sh", "-c", "echo out$RANK; echo err$RANK >&2"


@pytest.mark.parametrize(
    ("flags", "stdout", "stderr"),
    [
        ("-n 1", ["out0"], ["err0"]),
        ("-n 2", ["out0", "out1"], ["[0] err0", "[1] err1"]),
        ("-n 1 --label always", ["[0] out0"], ["[0] err0"]),
        ("-n 2 --label never", ["out0", "out1"], ["err0", "err1"]),
        ("-n 4 --show 1,3", ["out1", "out3"], ["[1] err1", "[3] err3"]),
    ],
)
def test_labels_and_whose_output_is_shown(muster, flags, stdout, stderr):
    job = muster.run("run", *flags.split(), *BOTH)
    assert (job.lines, sorted(job.stderr.splitlines())) == (stdout, stderr)


@pytest.mark.parametrize(("length", "lines", "pause"), [(9000, 200, 0), (9000, 3, 0.04), (3_000_000, 2, 0)])
def test_lines_written_in_fragments_are_never_torn(muster, length, lines, pause):
    script = muster.script(f"""
        import os, time
        line = os.environ["RANK"].encode() * {length} + b"\\n"
        for number in range({lines}):
            for at in range(0, len(line), {length // 3}):
                with open(1 + number % 2, "wb", closefd=False) as stream:
                    stream.write(line[at : at + {length // 3}])
                time.sleep({pause})
    """)
    job = muster.run("run", "-n", 8, "--label", "always", sys.executable, script, stderr=subprocess.STDOUT)
    whole = sorted(f"[{rank}] " + str(rank) * length for rank in range(8) for _ in range(lines))
    assert (job.lines == whole) is True  # a diff of these would take minutes


def test_one_ranks_bytes_pass_unchanged(muster):
    data = random.Random(1).randbytes(1 << 20)
    Path("data").write_bytes(data)
    assert os.fsencode(muster.run("run", "cat", "data").stdout) == data


def test_unfinished_last_lines_do_not_run_together(muster):
    assert muster.run("run", "-n", 3, "sh", "-c", "printf end$RANK").lines == ["end0", "end1", "end2"]


def test_progress_bars_and_prompts_show_before_their_line_ends(muster):
    script = r"printf '\r10%%'; read _; printf '\r20%%'; read _; printf '\nname? '; read name; echo hello $name"
    job = muster.start("run", "sh", "-c", script, stdin=subprocess.PIPE)
    for shown in "\r10%", "\r10%\r20%", "\r10%\r20%\nname? ":
        eventually(lambda shown=shown: job.stdout == shown, repr(shown))
        os.write(job.process.stdin.fileno(), b"you\n")
    assert job.wait().stdout.endswith("name? hello you\n")


def test_a_prompt_does_not_hold_other_ranks_up_for_ever(muster):
    script = "if [ $RANK = 0 ]; then printf 'name? '; muster kv get go; else read _; echo other; fi"
    job = muster.start("run", "-n", 2, "--stdin", 1, "sh", "-c", script, stdin=subprocess.PIPE)
    job.expect(r"name\? ")
    job.process.stdin.close()
    job.expect(r"name\? \nother$")


def test_a_slow_reader_slows_the_ranks_and_loses_nothing(muster):
    reader, writer = os.pipe()
    script = "echo $$ >&2; exec head -c 50000000 /dev/zero"
    job = muster.start("run", "sh", "-c", script, stdout=writer)
    os.close(writer)
    [rank] = job.expect(r"^\d+$")
    eventually(lambda: "pipe_write" in Path(f"/proc/{rank}/wchan").read_text(), "the rank to be held up")
    with open(reader, "rb") as pipe:
        assert len(pipe.read()) == 50_000_000
    job.wait()


def test_logs_have_everything_of_each_rank_and_attempt(muster):
    script = (
        "echo out $MUSTER_ATTEMPT; muster barrier; echo err $RANK >&2; muster barrier; exit $((1 - MUSTER_ATTEMPT))"
    )
    muster.run("run", "-n", 2, "--show", 0, "--max-restarts", 1, "--log-dir", "logs", "sh", "-c", script)
    [job] = Path("logs").iterdir()
    logs = {str(path.relative_to(job)): sorted(path.read_text().splitlines()) for path in job.glob("*/*.log")}
    for attempt in range(2):
        for rank in range(2):
            assert {f"err {rank}", f"out {attempt}"} <= set(logs.pop(f"attempt-{attempt}/rank-{rank}.log"))
    assert not logs


def test_a_log_folder_that_cannot_be_made(muster):
    [line] = muster.run("run", "-n", 2, "--log-dir", "/proc/nowhere", "touch", "started", status=125).said
    assert "/proc/nowhere" in line and not Path("started").exists()


def test_a_full_disk_is_reported_and_the_job_runs_to_its_end(muster):
    with open("/dev/full", "w") as full:
        job = muster.run("run", "-n", 2, "sh", "-c", "seq 100000; touch done$RANK", stdout=full, status=125)
    assert "no space left on device" in job.said[-1] and len(list(Path().glob("done*"))) == 2


def test_a_log_that_cannot_grow_is_reported(muster):
    job = muster.spawn("sh", "-c", "trap '' XFSZ; ulimit -f 8; exec muster run --log-dir logs seq 100000").wait(125)
    assert "cannot write the log of rank 0" in job.said[0] and len(job.lines) == 100000


@pytest.mark.parametrize("program", ["sleep 600", "yes"])
def test_a_log_that_blocks_holds_up_neither_other_ranks_nor_a_signal(muster, program):
    script = f"""
        case $MUSTER_ATTEMPT$RANK in
        00) mkdir logs/$MUSTER_JOB/attempt-1; mkfifo logs/$MUSTER_JOB/attempt-1/rank-0.log; exit 1;;
        10) touch begun; exec {program};;
        11) until [ -e begun ]; do sleep 0.01; done; seq 100000; echo through; exec sleep 600;;
        esac
    """
    job = muster.start("run", "-n", 2, "--log-dir", "logs", "--max-restarts", 1, "--grace", 1, "sh", "-c", script)
    job.expect("through")
    job.signal(signal.SIGTERM)
    job.wait(143)


def test_a_closed_pipe_ends_the_job(muster):
    job = muster.spawn("bash", "-c", "muster run -n 2 yes | head -1; exit ${PIPESTATUS[0]}").wait(141)
    assert job.stdout == "y\n" and "closed its pipe" in job.said[0]


@pytest.mark.parametrize(("flags", "reader"), [([], "0"), (["--stdin", 2], "2"), (["--stdin", "none"], None)])
def test_only_one_rank_reads_stdin(muster, flags, reader):
    Path("input").write_text("keys")
    with open("input") as stdin:
        job = muster.run("run", "-n", 3, *flags, "sh", "-c", 'echo "$RANK:$(cat)"', stdin=stdin)
    assert job.lines == [f"{rank}:{'keys' * (rank == reader)}" for rank in "012"]


def test_pdb_works_on_one_rank(muster):
    script = muster.script("""
        import sys, muster
        secret = 1000 + muster.rank()
        breakpoint() if muster.rank() == 1 else print("read", repr(sys.stdin.read()))
        muster.barrier()
    """)
    terminal = Terminal(muster, {"NO_COLOR": "1"})
    terminal.type(f"muster run -n 2 --stdin 1 {sys.executable} {script}\n")
    terminal.expect(r"\[1\] \(Pdb\) ")
    terminal.type("p secret\n")
    terminal.expect(r"1001[\s\S]*\(Pdb\) ")
    terminal.type("continue\n")
    assert terminal.status() == 0
    assert "[0] read ''" in terminal.text and "\x1b[" not in terminal.text


def test_a_terminal_gets_coloured_labels_that_survive_a_progress_bar(muster):
    terminal = Terminal(muster)
    terminal.type(r"muster run -n 2 printf '1%%\r2%%\n'" + "\n")
    assert terminal.status() == 0
    for label in "\x1b[36m[0]\x1b[0m ", "\x1b[33m[1]\x1b[0m ":
        assert f"{label}1%\r{label}2%\r\n" in terminal.text


def test_output_through_a_ranks_own_filter_is_not_lost(muster):
    job = muster.run("run", "bash", "-c", 'exec > >(while read line; do /bin/echo "$line"; done); seq 20')
    assert job.stdout.split() == [str(number) for number in range(1, 21)]


def test_a_stdout_that_turns_non_blocking_loses_nothing(muster):
    reader, writer = os.pipe()
    job = muster.start("run", "sh", "-c", "echo $$ >&2; read _; exec seq 200000", stdin=subprocess.PIPE, stdout=writer)
    [rank] = job.expect(r"^\d+$")
    os.set_blocking(writer, False)
    os.close(writer)
    job.process.stdin.close()
    eventually(lambda: "pipe_write" in Path(f"/proc/{rank}/wchan").read_text(), "the rank to be held up")
    with open(reader) as pipe:
        assert len(pipe.readlines()) == 200000
    job.wait()
