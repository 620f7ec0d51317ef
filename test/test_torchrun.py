"""`muster torchrun`, beside the real torchrun."""

import json
import re
import signal
import sys
from pathlib import Path

import pytest

import beds
from beds.network import Network
from gangs import PLACE, TORCH_SUM, finish, places, sums
from harness import REPOSITORY, reserved_port

ENVIRONMENT = """
import json, os, sys
os.write(1, json.dumps({**os.environ, "arguments": sys.argv[1:]}).encode() + b"\\n")
"""
MUSTERS_OWN = ("MUSTER_", "PMI_", "PMIX_", "OMPI_MCA_", "MPIR_CVAR_", "PYTHONUNBUFFERED", "GLOO_SOCKET_IFNAME")
# Both set these, each in its own way.
UNEQUAL = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE")
BOTH_STREAMS = ["--no-python", "sh", "-c", "echo out$RANK; echo err$RANK >&2"]
STAY = ["--no-python", "sh", "-c", "echo $TORCHELASTIC_RESTART_COUNT $RANK $WORLD_SIZE $(hostname); exec sleep 600"]


@pytest.fixture
def net():
    with Network() as net:
        yield net


def c10d(nodes, endpoint="n1"):
    return ["--nnodes", nodes, "--rdzv-backend", "c10d", "--rdzv-endpoint", endpoint, "--rdzv-id", "7"]


def environments(running):
    """What the ranks were given, in rank order, less what the launchers need not agree on."""
    ranks = sorted(map(json.loads, finish(running)), key=lambda env: int(env["RANK"]))
    assert all(env[name] for env in ranks for name in UNEQUAL)
    return [{name: env[name] for name in env if not name.startswith(MUSTERS_OWN + UNEQUAL)} for env in ranks]


def compare(ours, theirs):
    # torchrun's own process gains variables as it imports torch, and hands them down.
    launch = ("TORCH", "LOCAL_", "GROUP_", "ROLE_", "RANK", "WORLD_", "OMP_", "arguments")
    theirs = [
        {name: env[name] for name in env if name in our or name.startswith(launch)}
        for our, env in zip(ours, theirs, strict=True)
    ]
    assert ours == theirs


@pytest.mark.parametrize("devices, threads", [("GPU-a", 0), ("GPU-a,GPU-b", 1)])
def test_only_ranks_that_share_a_node_get_one_thread(muster, devices, threads):
    rank = ["--no-python", "sh", "-c", "echo $OMP_NUM_THREADS"]
    [share] = muster.run("run", *rank[1:]).lines
    job = muster.run("torchrun", "--nproc-per-node", "auto", *rank, env={"CUDA_VISIBLE_DEVICES": devices})
    assert set(job.lines) == {str(threads or share)}


def test_ranks_get_what_torchrun_gives_them(muster, net):
    script = muster.script(ENVIRONMENT)
    args = ["--nproc_per_node=2", "--master_port", 7000, "--role", "trainer", "--rdzv_id", "7", script]
    args += ["--gpu=${local_rank}", "-m"]
    options = {"under": net.enter("n1"), "env": {"PET_MAX_RESTARTS": 3, "PYTHON_EXEC": sys.executable}}
    ours = environments([muster.start("torchrun", *args, **options)])
    real = muster.spawn(*options["under"], beds.program("torchrun", "newest"), *args, env=options["env"])
    compare(ours, environments([real]))
    assert [env["arguments"] for env in ours] == [["--gpu=0", "-m"], ["--gpu=1", "-m"]]


def test_ranks_on_two_machines_get_what_torchrun_gives_them(muster, net):
    script = muster.script(ENVIRONMENT)

    def run(*command):
        args = [*c10d(2, "n2"), "--nproc-per-node"]
        env = {"PYTHON_EXEC": sys.executable}
        return [muster.spawn(*net.enter(n), *command, *args, k, script, env=env) for n, k in [("n1", 2), ("n2", 3)]]

    ours = environments(run(muster.path, "torchrun"))
    compare(ours, environments(run(beds.program("torchrun", "torch"))))
    assert len(ours) == 5


def test_torch_under_a_link_of_that_name(muster):
    Path("torchrun").symlink_to(muster.path)
    env = {"PYTHON_EXEC": beds.python("torch")}
    assert muster.spawn("./torchrun", "--standalone", "--nproc-per-node", 2, TORCH_SUM, env=env).wait().lines == sums(2)


def test_torch_where_rank_0_is_not_on_the_leader(muster, net):
    env = {"PYTHON_EXEC": beds.python("torch")}
    running = [muster.start("torchrun", *c10d(2, "n2"), TORCH_SUM, under=net.enter(n), env=env) for n in ("n1", "n2")]
    assert [one.wait().lines for one in running] == [["0 2 1"], ["1 2 1"]]


def test_static_ranks_from_flags_or_variables(muster, net):
    flags = ["--nnode=2", "--node_rank=0", "--master_addr=n1", "--master_port=7000", "--nproc=2"]
    env = {"PET_NNODES": 2, "PET_NODE_RANK": 1, "PET_MASTER_ADDR": "n1", "PET_MASTER_PORT": 7000, "PET_NO_PYTHON": 1}
    running = [
        muster.start("torchrun", *flags, "--no_python", *PLACE, under=net.enter("n1"), env={"MASTER_PORT": 7000}),
        muster.start(
            "torchrun", "--nproc-per-node=1", *PLACE, under=net.enter("n2"), env=env | {"PET_NPROC_PER_NODE": 8}
        ),
    ]
    assert finish(running) == places(2, 1)


def test_nodes_that_share_a_machine(muster):
    with reserved_port() as port:
        args = [*c10d(3, f"localhost:{port}"), "--nproc-per-node", 2, "--no-python", "sh", "-c"]
        running = [muster.start("torchrun", *args, "echo $RANK $LOCAL_RANK $GROUP_RANK") for _ in range(3)]
        assert finish(running) == [f"{rank} {rank % 2} {rank // 2}" for rank in range(6)]


def test_ranks_follow_the_natural_order_of_names(muster, net):
    running = []
    for node, name in [("n1", "gpu10"), ("n2", "gpu9"), ("n3", "gpu1")]:
        under = [*net.enter(node), "unshare", "--uts", "sh", "-c", f'hostname {name} && exec "$@"', "sh"]
        running.append(muster.start("torchrun", *c10d(3), "--no-python", "printenv", "RANK", under=under))
    assert [one.wait().lines for one in running] == [["2"], ["1"], ["0"]]


def test_another_id_is_another_job(muster, net):
    args = ["--no-python", "hostname"]
    leader = muster.start("torchrun", *c10d(2), *args, under=net.enter("n1"))
    muster.start("torchrun", *c10d(2), "--rdzv-id", "8", *args, under=net.enter("n2")).expect("it leads another job")
    assert finish([leader, muster.start("torchrun", *c10d(2), *args, under=net.enter("n3"))]) == ["n1", "n3"]


def test_the_least_number_of_nodes_starts_after_the_last_call(muster, net):
    args = [*c10d("2:3"), "--rdzv-conf", "last_call_timeout=0.2", "--no-python", *PLACE]
    assert finish([muster.start("torchrun", *args, under=net.enter(node)) for node in ("n1", "n2")]) == places(1, 1)


def test_a_restart_goes_on_with_the_survivors(muster, net):
    args = [*c10d("2:3", "n3"), "--rdzv-conf", "last_call_timeout=600", "--max-restarts", 5, *STAY]
    n1, n2, n3 = (muster.start("torchrun", *args, under=net.enter(node)) for node in net.nodes)
    for rank, one in enumerate([n1, n2, n3]):
        one.expect(f"^0 {rank} 3 n{rank + 1}")
    net.signal("n1", signal.SIGKILL)
    n2.expect("^1 0 2 n2")
    n3.expect("^1 1 2 n3")
    net.signal("n2", signal.SIGKILL)
    assert "(n2), with rank 0" in n3.wait(125).said[-1]


def test_a_job_grows_when_a_node_joins(muster, net):
    args = [*c10d("1:2"), "--rdzv-conf", "last_call_timeout=0.2", *STAY]
    n1 = muster.start("torchrun", *args, under=net.enter("n1"))
    n1.expect("^0 0 1 n1")
    n2 = muster.start("torchrun", *args, under=net.enter("n2"))
    n1.expect("^1 0 2 n1")  # although --max-restarts is 0
    n2.expect("^1 1 2 n2")


def test_the_survivors_go_on_without_the_endpoints_machine(muster, net):
    args = [*c10d("2:3"), "--rdzv-conf", "last_call_timeout=600", "--max-restarts", 1, *STAY]
    running = [muster.start("torchrun", *args, under=net.enter(node)) for node in net.nodes]
    for one in running:
        one.expect("^0")
    net.signal("n1", signal.SIGKILL)
    assert sorted(one.expect(r"^1 (\d) 2")[0] for one in running[1:]) == ["0", "1"]


def test_a_recorded_error_is_in_the_verdict(muster):
    script = muster.script("""
        import os, sys
        from torch.distributed.elastic.multiprocessing.errors import record

        @record
        def main():
            sys.stderr = open(os.devnull, "w")
            raise ValueError("loss is NaN")

        main()
    """)
    job = muster.run("torchrun", script, env={"PYTHON_EXEC": beds.python("torch")}, status=1)
    assert "ValueError: loss is NaN" in job.said


def test_a_module_and_a_script_of_any_name(muster):
    muster.script("import sys; print(__name__, *sys.argv[1:])", "train.py")
    Path("train").write_text(Path("train.py").read_text())
    for args in [["-m", "train"], ["train"], ["--run-path", "--no-python", "train"]]:
        assert muster.run("torchrun", *args, "--tee", 3).stdout == "__main__ --tee 3\n"
    muster.run("torchrun", "missing.py", status=127)


@pytest.mark.parametrize(
    ("flags", "stdout", "stderr"),
    [
        ([], ["out0", "out1"], ["err0", "err1"]),
        (["-r", "3"], [], []),
        (["--redirects", "0:1,1:2"], ["out1"], ["err0"]),
        (["-r3", "--tee", "1"], ["[0] out0", "[1] out1"], []),
        (["-t", "3", "--local_ranks_filter", "1"], ["[1] out1"], ["[1] err1"]),
    ],
)
def test_what_is_shown_and_logged(muster, flags, stdout, stderr):
    job = muster.run("torchrun", "--nproc-per-node", 2, "--log-dir", "logs", *flags, *BOTH_STREAMS)
    assert (job.lines, sorted(job.stderr.splitlines())) == (stdout, stderr)
    [log] = Path("logs").glob("*/attempt-0/rank-1.log")
    assert sorted(log.read_text().split()) == ["err1", "out1"]


def test_redirected_output_is_kept_without_a_log_folder(muster):
    [line] = muster.run("torchrun", "-r", 3, *BOTH_STREAMS, env={"TMPDIR": muster.folder}).said
    [log] = Path(line.removeprefix("the logs are in ")).rglob("rank-0.log")
    assert "out0" in log.read_text()


@pytest.mark.parametrize(
    "flag",
    [
        "--rdzv-backend=etcd",
        "--rdzv-conf=store_type=file",
        "--rdzv-conf=protocol=https",
        "--virtual-local-rank",
        "--numa-binding=nodes",
        "--logs-specs=mine",
        "--duplicate-stdout-filters=loss",
        "--signals-to-handle=SIGALRM",
        "--nproc-per-node=xpu",
        "--nnodes=3:2",
        "--node-rank=1",
        "--tee=4",
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(muster, flag):
    [line] = muster.run("torchrun", flag, "--no-python", "true", status=2).said
    assert flag.partition("=")[0] in line


def test_a_bad_variable_is_refused_by_name(muster):
    job = muster.run("torchrun", "--no-python", "true", env={"PET_NNODES": "two"}, status=2)
    assert job.said[0].startswith("PET_NNODES=two: ")


PARSER = """
import json
from torch.distributed.run import get_args_parser
for action in get_args_parser()._actions:
    kind = type(action).__name__
    value = action.nargs not in (0, "?") and kind != "check_env"
    print(json.dumps([action.option_strings, value, kind in ("env", "check_env"), list(action.choices or [])]))
"""


@pytest.mark.parametrize("bed", ["torch-old", "torch", "newest"])
def test_every_flag_of_torchrun_is_known(muster, bed):
    """So are its spellings, its choices and its variable, and it takes a value where torchrun's does."""
    actions = [json.loads(line) for line in muster.spawn(beds.python(bed), "-c", PARSER).wait().lines]
    assert any("--nproc_per_node" in flags for flags, *_ in actions)
    ours = re.findall(r"^muster torchrun (--[\w-]+)", (REPOSITORY / "api/commands.txt").read_text(), re.M)

    def complaint(*args, env=None):
        return muster.run("torchrun", *args, env=env, status=None).stderr

    for flags, takes_value, has_variable, choices in actions:
        if not flags or "--help" in flags:
            continue
        name = next(flag for flag in flags if flag.startswith("--")).replace("_", "-")
        assert name in ours  # and not only as the beginning of another
        for flag in flags:
            said = complaint(flag)
            assert "unknown" not in said and ("needs an argument" in said) == takes_value, said
        for choice in choices:
            assert re.search("name a script|cannot honour", complaint(f"{name}={choice}"))
        if "invalid argument" in complaint(f"{name}=?"):
            variable = "PET_" + name[2:].upper().replace("-", "_")
            assert (variable in complaint(env={variable: "?"})) == has_variable, variable


def test_the_prefix_of_lines_is_torchruns(muster):
    template = "${role_name}/$rank/${local_rank}@$hostname $$rank $ranks ${other} 5%d$|"
    args = [
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node",
        2,
        "--role",
        "r",
        "--log-dir",
        "logs",
        "-t",
        1,
    ]
    theirs = muster.spawn(
        beds.program("torchrun", "newest"), *args, "--log-line-prefix-template", template, *BOTH_STREAMS
    )
    ours = muster.run("torchrun", *args, "--log-line-prefix-template", template, *BOTH_STREAMS)
    assert ours.lines == theirs.wait().lines and ours.lines[1].startswith("r/1/1@")
    assert sorted(ours.stderr.split()) == ["err0", "err1"]
    env = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": template}
    assert muster.run("torchrun", *args, *BOTH_STREAMS, env=env).lines == ours.lines


@pytest.mark.parametrize(
    ("flags", "env"),
    [([], {}), ([], {"PET_SHUTDOWN_TIMEOUT": 0, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": 600}),
     (["--shutdown-timeout=0"], {"PET_SHUTDOWN_TIMEOUT": 600})],
)  # fmt: skip
def test_the_shutdown_timeout_falls_back_on_its_variables(muster, flags, env):
    rank = ["--no-python", "sh", "-c", "trap 'sleep 10; echo saved' TERM; echo up; sleep 600 & wait"]
    job = muster.start("torchrun", *flags, *rank, env={"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": 0} | env)
    job.expect("up")
    job.signal(signal.SIGTERM)
    assert job.wait(None).lines == ["up"]
