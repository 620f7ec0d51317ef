"""Several gangs in one job."""

import json
import os
import re
import signal
import subprocess
import sys
import urllib.request

import pytest

import beds
from beds.network import Network
from gangs import MPI_SUM, TORCH_SUM, agents, await_agents, finish, roles, sums
from harness import eventually, reserved_port

# Says its role, attempt, rank and pid, and stays until there is a file `end`.
UNTIL_TOLD = ["sh", "-c", "echo up $MUSTER_ROLE $MUSTER_ATTEMPT $RANK $$; until [ -e end ]; do sleep 0.05; done"]


def pid_of(job, role, attempt, rank):
    return int(job.expect(rf"^up {role} {attempt} {rank} (\d+)")[0])


def test_each_role_counts_its_own_ranks(muster):
    show = "echo $MUSTER_ROLE $ROLE_NAME $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE"
    job = muster.run("run", *roles("a=2", "b=1"), "sh", "-c", show)
    assert job.lines == ["a a 0 2 0 2", "a a 1 2 1 2", "b b 0 1 0 1"]


def test_a_command_is_split_as_a_shell_would_but_none_runs_it(muster):
    job = muster.run("run", "--role", """ a=1  printf '%s\\n' "two words" it\\'s $HOME; * '' """)
    assert job.stdout.splitlines() == ["two words", "it's", "$HOME;", "*", ""]


def test_unmodified_torch_and_mpi_programs_run_side_by_side(muster):
    python = beds.python("torch")
    described = f"a=2 {python} {TORCH_SUM}", f"b=3 {python} {MPI_SUM}", f"c=2 {python} {MPI_SUM}", "d=1"
    with reserved_port() as port:
        job = muster.run("run", *roles(*described), python, TORCH_SUM, env={"MASTER_PORT": port})
    assert job.lines == sorted(sums(2) + sums(3) + sums(2) + sums(1))


def test_roles_have_their_own_store_and_barrier_and_reach_the_others(muster):
    first = "sh -c 'muster kv add n >/dev/null; muster barrier; muster kv set ranks $(muster kv get n)'"
    second = "sh -c 'muster kv set n own; echo $(muster kv --role a get ranks) $(muster kv get n)'"
    assert muster.run("run", *roles(f"a=3 {first}", f"b=1 {second}")).lines == ["3 own"]


def test_a_wait_in_the_store_of_a_role_that_has_finished_fails(muster):
    job = muster.run("run", *roles("a=1 true", "b=1 muster kv --role a get never"), status=None)
    assert job.returncode != 0 and 'role a has finished, and nobody has set the key "never"' in job.stderr
    job = muster.run("run", *roles("a=1 muster kv --role c get key"), status=None)
    assert job.returncode != 0 and 'the job has no role "c": it has a' in job.stderr


def test_a_rank_that_ends_early_fails_a_wait_only_once_no_other_role_can_set_the_key(muster):
    waiter = "sh -c '[ $RANK = 1 ] || muster kv get key 2>&1 || true'"
    setter = "sh -c 'until [ -e go ]; do sleep 0.05; done; muster kv --role a set key value'"
    job = muster.start("run", *roles(f"a=2 {waiter}", f"b=1 {setter}"))
    eventually(lambda: 'the key "key"' in muster.run("status", status=None).stdout, pause=0.1)
    assert "lost rank 1" in muster.run("run", *roles(f"a=2 {waiter}", "b=1 true")).stdout
    (muster.folder / "go").touch()
    assert job.wait().lines == ["value"]


def test_pythons_store(muster):
    script = muster.script("""
        import muster, threading
        own = muster.store()
        if muster.role() == "a":
            waiter = threading.Thread(target=own.wait, args=["x", "é"])
            waiter.start()
            own.set("x", "text")
            own.set("é", bytes(8 << 20))
            waiter.join()
            print(own.get("reply"), own.add("n", 0))
        else:
            other = muster.store("a")
            print(other.get("x"), len(other.get("é")), other.add("n"), other.add("n", -3))
            other.set("reply", bytearray(b"\\xff"))
            try:
                own.get("x", timeout=0.05)
            except muster.Timeout as error:
                print(error)
    """)
    job = muster.run("run", *roles("a=1", "b=1"), sys.executable, script)
    assert job.lines == ["b'\\xff' -2", "b'text' 8388608 1 -2", 'nobody has set the key "x"']


def test_a_role_restarts_alone_within_its_own_budget(muster):
    flags = "--max-restarts", 1, "--report", "report.json", "--log-dir", "logs"
    job = muster.start("run", *flags, *roles("a=2", "b=2"), *UNTIL_TOLD)
    job.expect("^up", 4)
    os.kill(pid_of(job, "b", 0, 1), signal.SIGKILL)
    job.expect("^up b 1", 2)
    assert not re.search("^up a 1", job.stdout, re.MULTILINE)
    os.kill(pid_of(job, "a", 0, 0), signal.SIGKILL)
    job.expect("^up a 1", 2)
    os.kill(pid_of(job, "b", 1, 0), signal.SIGKILL)
    job.wait(137)
    assert [line for line in job.said if "restarting" in line] == [f"role {r}: restarting (1 of 1)" for r in "ba"]
    report = muster.report()
    assert (report["culprit"]["role"], report["culprit"]["rank"]) == ("b", 0)
    assert sorted((each["role"], each["rank"]) for each in report["ranks"]) == [(r, n) for r in "ab" for n in (0, 1)]
    [logs] = (muster.folder / "logs").iterdir()
    assert (logs / "verdict.txt").read_text().startswith("role b: rank 0 (")
    assert (logs / "a/attempt-0/verdict.txt").read_text().startswith("role a: rank 0 (")
    assert (logs / "b/attempt-1/rank-1.log").read_text().startswith("up b 1 1")


def test_a_role_recovers_in_place_while_another_runs_on(muster):
    script = muster.script("""
        import os, muster
        calls = 0

        @muster.recoverable
        def work():
            global calls
            calls += 1
            muster.barrier()
            if os.environ["MUSTER_ATTEMPT"] == "0" and muster.rank() == 1:
                os.kill(os.getpid(), 9)
            muster.world().barrier()

        work()
        muster.store().set(f"calls/{muster.rank()}", str(calls))
    """)
    watcher = "sh -c 'echo $MUSTER_ATTEMPT $(muster kv --role a get calls/0) $(muster kv --role a get calls/1)'"
    job = muster.run("run", "--max-restarts", 1, *roles(f"w=1 {watcher}", f"a=2 {sys.executable} {script}"))
    assert job.lines == ["0 2 1"]


def test_until_ends_the_job_with_that_roles_status(muster):
    assert muster.run("run", *roles("a=1 sleep 600", "b=2 true"), "--until", "b").stderr == ""
    job = muster.run("run", *roles("a=1 sleep 600", "b=1 sh -c 'exit 7'"), "--until", "b", status=7)
    assert job.said[0].startswith("role b: rank 0 (")
    job = muster.run("run", *roles("a=1 sh -c 'exit 5'", "b=1 sleep 600"), "--until", "b", status=5)
    assert job.said[0].startswith("role a: rank 0 (")


def test_without_until_the_job_waits_for_every_role(muster):
    late = "sh -c 'muster kv --role a get never 2>/dev/null; echo outlived'"
    assert muster.run("run", *roles("a=1 true", f"b=1 {late}")).lines == ["outlived"]


def test_labels_show_and_stdin(muster):
    both = roles("a=2", "b=2")
    assert muster.run("run", "--label", "always", *both, "echo", "hi").lines == [
        f"[{role}:{rank}] hi" for role in "ab" for rank in (0, 1)
    ]
    for show, lines in [("b:0,1", ["b0", "b1"]), ("1", ["a1", "b1"]), ("a:0,b:1", ["a0", "b1"])]:
        assert muster.run("run", "--show", show, *both, "sh", "-c", "echo $MUSTER_ROLE$RANK").lines == lines
    for flags, reader in [([], "a:0"), (["--stdin", "b:1"], "b:1")]:
        with open(muster.script("text\n", "input")) as stdin:
            assert muster.run("run", "--label", "always", *flags, *both, "cat", stdin=stdin).lines == [
                f"[{reader}] text"
            ]


@pytest.mark.parametrize(
    ("variable", "visible", "slices", "shared"),
    [
        ("CUDA_VISIBLE_DEVICES", "4,5,6", ["4,5", "6"], False),
        ("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7", ["0,1,2,3", "4,5"], False),
        ("ASCEND_RT_VISIBLE_DEVICES", "1,2,3", ["1,2", "3"], False),
        ("CUDA_VISIBLE_DEVICES", "GPU-a,GPU-b", ["GPU-a,GPU-b", "GPU-a"], True),
    ],
)
def test_roles_get_slices_of_the_gpus(muster, variable, visible, slices, shared):
    job = muster.run("run", *roles("a=2", "b=1"), "sh", "-c", f"echo $MUSTER_ROLE ${variable}", env={variable: visible})
    assert job.lines == [f"a {slices[0]}"] * 2 + [f"b {slices[1]}"]
    assert len(job.said) == shared and all("so its roles share them" in line for line in job.said)


def test_roles_get_slices_of_the_cpus_where_there_are_enough(muster):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    show = [sys.executable, "-c", "import os; print(*sorted(os.sched_getaffinity(0)))"]
    under = ["taskset", "-c", ",".join(map(str, cpus))]
    assert muster.run("run", *roles("a=1", "b=1"), *show, under=under).lines == sorted(map(str, (cpus * 2)[:2]))
    assert muster.run("run", *roles("a=2", "b=1"), *show, under=under).lines == [" ".join(map(str, cpus))] * 3


def test_warm_roles_each_have_their_own_parent(muster):
    script = muster.script("""
        import os, muster
        print(muster.role(), muster.rank(), os.environ["CUDA_VISIBLE_DEVICES"], muster.world().size)
    """)
    job = muster.run(
        "run", "--warm", *roles("a=2", "b=1"), sys.executable, script, env={"CUDA_VISIBLE_DEVICES": "0,1,2"}
    )
    assert job.lines == ["a 0 0,1 2", "a 1 0,1 2", "b 0 2 1"] and job.said == []


def test_each_pool_has_its_own_order_restart_and_repair(muster):
    driver = muster.script("""
        import os, muster
        a, b = muster.Pool(role="a"), muster.Pool(role="b")
        print(a.submit_sync(lambda: (muster.role(), muster.world_size())), b.submit_sync(muster.role))
        waiting = a.submit(lambda: muster.store("b").get("go"))
        b.submit_sync(lambda: muster.store().set("go", "on"))
        print([future.result() for future in waiting], muster.store("c").get("up"))
        pids = a.submit_sync(os.getpid)
        try:
            b.submit_sync(os._exit, 3)
        except muster.RankDied as error:
            print(error.rank, error.exit_code)
        b.restart()
        print(a.submit_sync(os.getpid) == pids, b.size)
        kept = b.submit_sync(os.getpid)
        try:
            a.options(ranks=[1]).submit_sync(os._exit, 3)
        except muster.RankDied:
            print(a.repair(), a.submit_sync(os.getpid)[0] == pids[0], b.submit_sync(os.getpid) == kept)
        for role in None, "c", "d":
            try:
                muster.Pool(role=role)
            except muster.Error as error:
                print(error)
    """)
    program = "c=1 sh -c 'muster kv set up yes; exec sleep 600'"
    job = muster.run("drive", *roles("a=2", "b=1", program), sys.executable, driver)
    assert job.stdout.splitlines() == [
        "[('a', 2), ('a', 2)] ['b']",
        "[b'on', b'on'] b'yes'",
        "0 3",
        "True 1",
        "[1] True True",
        "the job has several pools, so name the role of one: a, b",
        "role c is no pool, as it has a command of its own",
        'the job has no role "d": it has a, b, c',
    ]


def test_a_served_pool_takes_tasks_from_a_rank_and_from_outside(muster):
    inner = muster.script("import muster; print(muster.Pool(role='a').submit_sync(muster.rank))")
    job = muster.start("serve", "--name", "both", *roles("a=2", "b=1", f"c=1 {sys.executable} {inner}"))
    job.expect(r"^\[0, 1\]")
    outer = muster.script(
        "import muster; print(muster.Pool(job='both', role='b').submit_sync(muster.role))", "outer.py"
    )
    assert muster.spawn(sys.executable, outer).wait().lines == ["['b']"]
    muster.run("stop", "both")
    job.wait()


def test_status_stacks_metrics_and_the_trace_show_roles(muster):
    script = muster.script("""
        import muster
        print("up")
        muster.store("a").wait("end") if muster.role() == "b" else breakpoint() if muster.rank() else None
        muster.barrier()
        muster.store().set("end", "")
    """)
    with reserved_port() as port:
        flags = "--http", f"127.0.0.1:{port}", "--trace", "trace.json"
        job = muster.start("run", *flags, *roles("a=2", "b=1"), sys.executable, script)
        job.expect(r"muster debug \w+ a:1")

        def waits():
            seen = json.loads(muster.run("status", "--json").stdout)
            return sum(bool(rank.get("wait")) for rank in seen["ranks"]) == 2 and seen

        seen = eventually(waits)
        metrics = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=60).read().decode()
    assert [(role["name"], role["size"]) for role in seen["roles"]] == [("a", 2), ("b", 1)] and seen["size"] == 3
    assert [(rank["role"], rank["rank"]) for rank in seen["ranks"]] == [("a", 0), ("a", 1), ("b", 0)]
    assert re.search(r'b:0 .*the key "end" of role a', muster.run("status").stdout)
    assert re.search(r'^muster_rank_\w+\{.*role="b"', metrics, re.MULTILINE)
    assert "role b" in muster.run("stacks").stdout
    with open(muster.script("p muster.role(), muster.rank()\nc\n", "input")) as stdin:
        assert "('a', 1)" in muster.run("debug", "a:1", stdin=stdin).stdout
    job.wait()
    assert "b:0" in (muster.folder / "trace.json").read_text()


def test_ps_shows_the_command_of_each_role(muster):
    described = roles("a=2 sleep 600", "b=1 sh -c 'echo up; sleep 600'")
    muster.start("run", *described).expect("up")
    assert [job["command"] for job in json.loads(muster.run("ps", "--json").stdout)] == [list(described)]


def test_a_hang_is_blamed_on_the_role_that_the_other_waits_for(muster):
    described = "waiter=1 muster kv --role sleeper get key", "sleeper=1 sleep 600"
    muster.run("run", "--hang-timeout", 1, "--report", "report.json", *roles(*described), status=124)
    assert muster.report()["message"][0].startswith("role sleeper: ")


def test_of_roles_that_wait_for_each_other_a_hang_is_blamed_on_the_one_with_a_rank_that_does_not(muster):
    described = "a=1 muster kv --role b get x", "b=2 sh -c '[ $RANK = 0 ] || sleep 600; muster kv --role a get y'"
    muster.run("run", "--hang-timeout", 1, "--report", "report.json", *roles(*described), status=124)
    assert muster.report()["message"][0].startswith("role b: ")


def test_a_lost_node_restarts_only_the_roles_that_it_had(muster):
    with Network() as net:
        flags = "--spares", 1, "--max-restarts", 1, *roles("a=1", "b=1")
        running = agents(muster, net, "run", *flags, *UNTIL_TOLD, nodes=3)
        running[0].expect("^up a 0")
        running[1].expect("^up b 0")
        await_agents(muster, net, 3)
        running[1].signal(signal.SIGKILL)
        running[2].expect("^up b 1")
        (muster.folder / "end").touch()
        assert [line.split()[1:3] for line in finish(running[::2])] == [["a", "0"], ["b", "1"]]


def test_a_new_leader_restarts_no_finished_role_and_says_that_its_store_is_lost(muster):
    reader = "sh -c 'muster kv --role a get never 2>&1; until [ -e end ]; do sleep 0.05; done'"
    with Network() as net:
        flags = "--spares", 1, "--max-restarts", 1, *roles("a=1 echo once", f"b=1 {reader}")
        running = agents(muster, net, "run", *flags, nodes=3)
        running[1].expect("nobody has set")
        await_agents(muster, net, 3)
        running[0].signal(signal.SIGKILL)
        running[2].expect("role a has finished, and its store was lost with the leader")
        (muster.folder / "end").touch()
        assert "once" not in finish(running[1:])


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["run", *roles("a=1", "a=2"), "true"], "there is a role a already"),
        (["run", *roles("a"), "true"], "give NAME=COUNT"),
        (["run", *roles("a/b=1"), "true"], '"a/b" cannot name a role'),
        (["run", *roles("=1"), "true"], '"" cannot name a role'),
        (["run", *roles("default=1"), "true"], "choose another name"),
        (["drive", *roles("driver=1"), "true"], "choose another name"),
        (["run", *roles("a=0"), "true"], "the count of role a is a number from 1"),
        (["run", *roles("a=1 echo 'open")], "the command of role a has an unterminated single-quoted string"),
        (["run", *roles("a=1"), "-n", 2, "true"], "--role and -n cannot be used together"),
        (["run", *roles("a=1"), "--until", "b", "true"], '--until: the job has no role "b": it has a'),
        (["run", "--until", "b", "true"], "--until needs --role"),
        (["drive", *roles("a=1"), "--until", "a", "true"], "role a is a pool"),
        (["drive", "--max-restarts", 1, "true"], "--max-restarts is for a role with a command"),
        (["run", *roles("a=1 true", "b=1")], "role b has no command of its own"),
        (["run", *roles("a=1 true"), "false"], 'nothing would run "false"'),
        (["run", *roles("a=2", "b=1"), "--per-node", 2, "true"], "--per-node makes room for 2"),
        (["run", *roles("a=2", "b=1"), "--show", "b:1", "true"], "--show b:1: that role's last rank is 0"),
        (["run", "--stdin", "b:0", "-n", 1, "true"], "it was started without --role"),
    ],
)
def test_bad_flags_get_one_line(muster, args, words):
    job = muster.run(*args, status=2, stdout=subprocess.DEVNULL)
    assert len(job.said) == 1 and words in job.said[0]


def test_the_doctor_and_a_manifest_count_the_ranks_of_all_roles(muster):
    both = roles("a=3", "b=2 true")
    assert "the roles have 5 ranks, but" in muster.run("doctor", *both, "--per-node", 4, status=1).stdout
    assert re.search(r"completions\W+3", muster.run("manifest", "--image", "i", "--gpus", 2, "run", *both, "x").stdout)
