"""`muster run` when all goes well: variables, the store, placement and flags."""

import os
import resource
import socket
import sys

import pytest

import beds
from harness import reserved_port


def variables(muster, *args, **options):
    """Each rank's environment, in rank order."""
    muster.run("run", *args, "sh", "-c", 'env -0 > "env.$RANK"', **options)
    dumps = sorted(muster.folder.glob("env.*"), key=lambda path: int(path.suffix[1:]))
    return [dict(entry.split("=", 1) for entry in path.read_text().split("\0")[:-1]) for path in dumps]


def test_ranks_get_torchruns_variables_and_success_is_silent(muster):
    assert muster.run("run", "-n", 3, "true").stderr == ""
    ranks = variables(muster, "-n", 3, env={"MUSTER_SECRET": "hush", "RANK": "9", "OMPI_COMM_WORLD_NODE_RANK": "1"})
    for rank, env in enumerate(ranks):
        assert env["RANK"] == env["LOCAL_RANK"] == env["ROLE_RANK"] == env["PMI_RANK"] == str(rank)
        assert env["WORLD_SIZE"] == env["LOCAL_WORLD_SIZE"] == "3"
        assert (env["GROUP_RANK"], env["GROUP_WORLD_SIZE"], env["MUSTER_ATTEMPT"]) == ("0", "1", "0")
        assert (env["MASTER_ADDR"], env["MASTER_PORT"]) == ("127.0.0.1", ranks[0]["MASTER_PORT"])
        assert (env["PYTHONUNBUFFERED"], env["TORCHELASTIC_USE_AGENT_STORE"]) == ("1", "True")
        assert not {"MUSTER_SECRET", "OMPI_COMM_WORLD_NODE_RANK"} & env.keys()


def test_the_users_own_settings_stand(muster):
    with reserved_port() as port:
        [env] = variables(muster, env={"OMP_NUM_THREADS": 7, "PYTHONUNBUFFERED": "", "MASTER_PORT": port})
    assert (env["OMP_NUM_THREADS"], env["PYTHONUNBUFFERED"], env["MASTER_PORT"]) == ("7", "", str(port))


def test_a_taken_master_port_is_named(muster):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        [line] = muster.run("run", "true", env={"MASTER_PORT": port}, status=125).said
    assert f"MASTER_PORT={port}" in line


def test_arguments_are_any_bytes_and_flags_end_at_the_program(muster):
    odd = os.fsdecode(b"a \xff\n'b")
    assert muster.run("run", "printf", "%s|", odd, "-n", "", "--grace").stdout == f"{odd}|-n||--grace|"


def test_descriptors_that_the_user_passed_down_stay(muster):
    muster.spawn("sh", "-c", "muster run sh -c 'echo three >&3; echo seven >&7; test $PMI_FD = 4' 3>a 7>b").wait()
    assert (muster.folder / "a").read_text() + (muster.folder / "b").read_text() == "three\nseven\n"


def test_a_python_script_needs_no_interpreter(muster):
    assert muster.run("run", "-n", 2, muster.script("import sys; print(sys.argv[1:])"), "x").lines == ["['x']"] * 2


def test_shell_ranks_share_a_store_and_a_barrier(muster):
    script = """
        test $RANK = 2 && printf 'two\\nlines' | muster kv set text && muster kv set dash -n
        muster kv wait text dash
        muster kv add count 5 >/dev/null
        muster barrier
        echo $(muster kv get text) $(muster kv get count) $(muster kv get dash) $(muster kv add own$RANK -3)
    """
    assert muster.run("run", "-n", 3, "sh", "-c", script).lines == ["two lines 15 -n -3"] * 3


@pytest.mark.parametrize(
    ("command", "status", "says"),
    [
        ("muster kv get --timeout 50ms k", 124, 'nobody has set the key "k"'),
        ("muster kv set k x; muster kv add k", 125, "not a"),
        ("muster kv add k x", 2, "not a whole number"),
        ("head -c 9000000 /dev/zero | muster kv set k", 125, "at most 8388608 bytes"),
        ("test $RANK = 1 && exec sleep 600; muster barrier --timeout 50ms", 124, "rank 1 has not reached the barrier"),
    ],
)
def test_store_commands_say_what_went_wrong(muster, command, status, says):
    assert says in muster.run("run", "-n", 2, "sh", "-c", command, status=status).stderr


def test_store_commands_need_a_job(muster):
    assert "not part of a muster job" in muster.run("barrier", status=2).stderr


def test_pythons_barrier_holds_every_rank_and_survives_fork(muster):
    script = muster.script("""
        import os, pathlib, muster
        for step in range(20):
            pathlib.Path(f"{step}.{muster.rank()}").touch()
            muster.barrier()
            assert len(list(pathlib.Path().glob(f"{step}.*"))) == muster.world_size() == 3
        if os.fork() == 0:
            muster.barrier()
            os._exit(0)
        assert os.wait()[1] == 0
        muster.barrier()
    """)
    muster.run("run", "-n", 3, sys.executable, script)


def test_a_job_inside_a_rank_is_a_new_job(muster):
    inner = "muster run -n 2 sh -c 'muster barrier; echo $RANK/$WORLD_SIZE $MUSTER_JOB'"
    lines = muster.run("run", "-n", 3, "sh", "-c", inner).lines
    assert [line.split()[0] for line in lines] == ["0/2"] * 3 + ["1/2"] * 3
    assert len({line.split()[1] for line in lines}) == 3


def test_fifty_jobs_at_once_do_not_meet(muster):
    with socket.socket() as usual:
        try:
            usual.bind(("127.0.0.1", 29500))
            usual.listen()
        except OSError:  # taken already, which is as good
            pass
        script = (
            "muster kv add n >/dev/null; muster barrier; echo $(muster kv get n) $MASTER_PORT; read _; muster barrier"
        )
        reader, writer = os.pipe()
        jobs = [muster.start("run", "-n", 2, "sh", "-c", script, stdin=reader) for _ in range(50)]
        seen = [set(job.expect(r"^(\d+) (\d+)$", 2)) for job in jobs]
        os.close(writer)
        os.close(reader)
        for job in jobs:
            job.wait()
    assert {count for answers in seen for count, _ in answers} == {"2"}
    assert len(set().union(*seen)) == 50


def test_a_thousand_ranks_start_under_a_low_limit_on_files(muster):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 8192:
        pytest.skip("the hard limit on open files is below 8192")
    job = muster.spawn("sh", "-c", "ulimit -Sn 1024; exec muster run -n 1000 sh -c 'echo $RANK $(ulimit -n)'").wait()
    assert job.lines == sorted(f"{rank} 1024" for rank in range(1000))


def test_too_few_files_is_said_once(muster):
    job = muster.spawn("sh", "-c", "ulimit -n 64; exec muster run -n 100 sleep 600").wait(125)
    assert len(job.said) == 1 and "open files" in job.said[0]


def test_a_read_only_home_does_no_harm(muster):
    env = {"MUSTER_DIR": f"/proc/nowhere{muster.folder}"}
    job = muster.start("run", "-n", 2, "sh", "-c", "echo up; exec sleep 600", env=env)
    job.expect("up")
    muster.run("stop", env=env)
    assert job.wait(143).said == ["stopped by SIGTERM"]


@pytest.fixture
def two_cpus():
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        pytest.skip("this needs two CPUs")
    return cpus[:2]


PLACEMENT = "import os; print(sorted(os.sched_getaffinity(0)), os.environ['OMP_NUM_THREADS'])"


def test_bound_ranks_get_disjoint_cpus_inside_the_mask(muster, two_cpus):
    first, second = two_cpus
    under = [beds.program("taskset"), "-c", f"{first},{second}"]

    def placed(*flags):
        return muster.run("run", *flags, sys.executable, "-c", PLACEMENT, under=under).lines

    assert placed("-n", 2, "--bind", "cores") == sorted([f"[{first}] 1", f"[{second}] 1"])
    assert placed("-n", 1, "--bind", "cores") == [f"{two_cpus} 2"]
    assert placed("-n", 2) == [f"{two_cpus} 1"] * 2
    assert len(placed("--per-node", "cpu")) == 2
    under[-1] = str(second)
    assert placed("--per-node", "cpu", "--bind", "numa") == [f"[{second}] 1"]


def test_per_node_gpu_follows_the_visible_devices(muster):
    assert len(variables(muster, "--per-node", "gpu", env={"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b,GPU-c"})) == 3
    [line] = muster.run("run", "--per-node", "gpu", "true", env={"CUDA_VISIBLE_DEVICES": ""}, status=2).said
    assert "CUDA_VISIBLE_DEVICES" in line


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("-n 0", "from 1 to"),
        ("-n 100000000", "from 1 to"),
        ("-n 5000", "at most 4096"),
        ("-n two", "from 1 to"),
        ("--grace soon", "duration"),
        ("--grace -1s", "at least"),
        ("-n 4 --stdin 4", "last rank is 3"),
        ("--stdin 1", "last rank is 0"),
        ("-n 4 --show 1,2-9", "last rank is 3"),
        ("--show 3-1", "range"),
        ("-n 2 --per-node 2", "together"),
        ("--per-node many", "gpu, cpu"),
        ("--label maybe", "auto, always, never"),
        ("--bind tight", "none, cores, numa"),
        ("--max-restarts -1", "from 0 to"),
        ("--framework caffe", "paddle"),
        ("--report /proc/nowhere/report.json", "--report"),
        ("--nodes 2 --node-rank 2 --leader 127.0.0.1:1", "the last is 1"),
        ("--port-range 9-1", "rising"),
        ("--no-such-flag", "unknown flag"),
    ],
)
def test_a_bad_flag_gets_one_line_before_anything_starts(muster, flags, says):
    job = muster.run("run", *flags.split(), "touch", "started", status=2)
    assert len(job.stderr.splitlines()) == 1 and says in job.said[0]
    assert not (muster.folder / "started").exists()


def test_version_is_a_flag_too(muster):
    assert muster.run("--version").stdout == muster.run("version").stdout != muster.run().stdout


def test_no_package_does_much_work_when_muster_starts(muster):
    """A job pays for that twice, in the agent and in its keeper. One small pattern takes about 80 allocations."""
    trace = muster.run("version", env={"GODEBUG": "inittrace=1"}).stderr
    ours = [line.split() for line in trace.splitlines() if "/muster" in line or line.startswith("init main")]
    assert ours
    assert [words[1] for words in ours if int(words[-2]) > 70] == []
