"""MPI programs that spawn, connect and publish."""

import json
import os
import re
import signal
import subprocess
import textwrap

import pytest

from beds.mpi import DEBIAN_OPEN_MPI, MPICH, MPIS, OPEN_MPI_5
from beds.network import Network
from gangs import agents, fault, finish
from harness import eventually

every_mpi = pytest.mark.parametrize("mpi", [*MPIS, DEBIAN_OPEN_MPI], ids=str)
each_protocol = pytest.mark.parametrize("mpi", [MPICH, OPEN_MPI_5], ids=str)

PRELUDE = """
import os, sys, time
from mpi4py import MPI
world, parent = MPI.COMM_WORLD, MPI.Comm.Get_parent()
def info(**keys):
    made = MPI.Info.Create()
    made.update(keys)
    return made
def spawn(ranks, *args, **keys):
    return world.Spawn(sys.executable, [os.path.abspath(__file__), *args], ranks, info(**keys))
"""


def program(muster, mpi, text):
    return mpi.python, muster.script(PRELUDE + textwrap.dedent(text))


def start(muster, mpi, text, *flags, ranks=1, **options):
    return muster.start("run", "-n", ranks, *flags, *program(muster, mpi, text), env=mpi.env, **options)


def status(muster):
    return json.loads(muster.run("status", "--json", status=None).stdout or "{}")


@every_mpi
def test_an_executor_starts_its_workers(muster, mpi):
    script = muster.script("""
        from mpi4py.futures import MPIPoolExecutor
        if __name__ == "__main__":
            with MPIPoolExecutor(2) as executor:
                print(list(executor.map(pow, range(4), [2] * 4)))
    """)
    job = muster.run("run", "-n", 1, mpi.python, script, env=mpi.env)
    assert (job.stdout, job.said) == ("[0, 1, 4, 9]\n", [])


@every_mpi
def test_several_programs_form_one_world(muster, mpi):
    text = """
        if parent == MPI.COMM_NULL:
            arguments = [[__file__, "a b"], [__file__, "x=1\\ny"]]
            other = world.Spawn_multiple([sys.executable] * 2, arguments, [1, 2], [info(), info(wdir="/")])
        else:
            other = parent
            print(world.rank, os.environ["WORLD_SIZE"], world.Get_attr(MPI.APPNUM), os.getcwd() == "/", sys.argv[1:])
        both = other.Merge()
        assert both.allreduce(1) == 5
        both.Free()
        other.Disconnect()
    """
    assert start(muster, mpi, text, "--label", "always", ranks=2).wait().lines == [
        "[spawn-1:0] 0 3 0 False ['a b']",
        "[spawn-1:1] 1 3 1 True ['x=1\\ny']",
        "[spawn-1:2] 2 3 1 True ['x=1\\ny']",
    ]


@every_mpi
def test_roles_connect_by_a_published_name(muster, mpi):
    text = """
        import muster
        if muster.role() == "server":
            port = MPI.Open_port()
            MPI.Publish_name("adder", port)
            muster.store().set("up", b"")
            client = world.Accept(port)
            client.send(sum(client.recv(source=0)), 0)
            MPI.Unpublish_name("adder", port)
            client.Barrier()
            client.Disconnect()
        else:
            muster.store("server").get("up")
            server = world.Connect(MPI.Lookup_name("adder"))
            server.send([1, 2], 0)
            print(server.recv(source=0))
            server.Barrier()
            server.Disconnect()
            try:
                MPI.Lookup_name("adder")
            except MPI.Exception as error:
                print(error.error_class == MPI.ERR_NAME)
    """
    job = muster.run("run", "--role", "server=1", "--role", "client=1", *program(muster, mpi, text), env=mpi.env)
    assert job.stdout == "3\nTrue\n"


@each_protocol
def test_status_shows_a_spawned_gang_while_it_lasts(muster, mpi):
    text = """
        if parent == MPI.COMM_NULL:
            children = spawn(2)
            input()
            children.Barrier()
            children.Disconnect()
            input()
        else:
            parent.Barrier()
            parent.Disconnect()
    """
    job = start(muster, mpi, text, stdin=subprocess.PIPE)
    shown = eventually(lambda: (now := status(muster)).get("size") == 3 and now, pause=0.2)
    assert [(role["name"], role["size"]) for role in shown["roles"]] == [("default", 1), ("spawn-1", 2)]
    assert "spawn-1:1" in muster.run("status").stdout
    os.write(job.process.stdin.fileno(), b"\n")
    eventually(lambda: status(muster)["size"] == 1, pause=0.2)
    os.write(job.process.stdin.fileno(), b"\n")
    job.wait().process.stdin.close()


@each_protocol
def test_the_job_waits_for_what_its_spawned_ranks_spawn(muster, mpi):
    text = """
        depth = len(sys.argv) - 1
        depth and parent.Disconnect()
        if depth < 2:
            spawn(1, *sys.argv).Disconnect()
        else:
            print(os.environ["MUSTER_ROLE"])
    """
    assert start(muster, mpi, text).wait().lines == ["spawn-2"]


WAIT_FOR_CHILD = """
    if parent == MPI.COMM_NULL:
        print(spawn(2).recv(source=1))
    elif world.rank == 1 and os.path.exists("once"):
        parent.send("again", 0)
    elif world.rank == 1:
        open("once", "x")
        {}
"""


@every_mpi
@pytest.mark.parametrize(
    ("end", "code", "how"),
    [("world.Abort(9)", 9, "called MPI_Abort"), ("os._exit(0)", 1, "left early, with status 0 and without calling")],
    ids=["abort", "no MPI_Finalize"],
)
def test_a_spawned_rank_is_the_first_cause(muster, mpi, end, code, how):
    job = start(muster, mpi, WAIT_FOR_CHILD.format(end), "--report", "report.json").wait(None)
    assert re.match(rf"role spawn-1: rank 1 .* {how}", job.said[0]) and code in (1, job.returncode) and job.returncode
    assert {"role": "spawn-1", "rank": 1}.items() <= muster.report()["culprit"].items()


@each_protocol
def test_its_failure_restarts_its_parent(muster, mpi):
    job = start(muster, mpi, WAIT_FOR_CHILD.format("os.kill(os.getpid(), 9)"), "--max-restarts", 1).wait()
    assert job.lines == ["again"] and re.match("role spawn-1: rank 1 .* SIGKILL", job.said[0])


@each_protocol
@pytest.mark.parametrize(("command", "code", "says"), [("true", 1, "without calling"), ("absent", 127, "not found")])
def test_a_program_that_never_joins_is_no_hang(muster, mpi, command, code, says):
    job = start(muster, mpi, f"world.Spawn({command!r})").wait(code)
    assert job.said[0].startswith("role spawn-1: rank 0 ") and says in "\n".join(job.said)


@each_protocol
@pytest.mark.parametrize(
    ("call", "says"),
    [
        ("spawn(4096)", "4097 ranks on .*: one agent runs at most 4096"),
        ("spawn(1, host='elsewhere')", '"elsewhere" is not among the hosts'),
        ("spawn(1, hostfile='hosts')", 'the info key "hostfile" is not supported'),
    ],
    ids=["size", "host", "hostfile"],
)
def test_a_refusal_is_an_error_with_its_reason(muster, mpi, call, says):
    job = start(muster, mpi, f"try: {call}\nexcept MPI.Exception: print('refused')").wait()
    assert job.lines == ["refused"] and re.match(f"rank 0: .*{says}", job.said[0])


@each_protocol
def test_a_signal_reaches_spawned_ranks(muster, mpi):
    text = """
        import signal
        signal.signal(signal.SIGTERM, lambda *_: (print("saved"), os._exit(0)))
        parent == MPI.COMM_NULL and spawn(1)
        print("up")
        time.sleep(600)
    """
    job = start(muster, mpi, text)
    job.expect("^up$", 2)
    job.signal(signal.SIGTERM)
    assert job.wait(143).lines == ["saved", "saved", "up", "up"]


def test_the_hang_timeout_counts_the_progress_of_spawned_ranks(muster):
    text = """
        import muster
        if parent == MPI.COMM_NULL:
            spawn(1).recv()
        for _ in range(60):
            muster.heartbeat()
            time.sleep(0.1)
        print("done")
        time.sleep(600)
    """
    assert start(muster, OPEN_MPI_5, text, "--hang-timeout", 4).wait(124).lines == ["done"]


@each_protocol
def test_a_worker_of_a_pool_may_spawn(muster, mpi):
    script = muster.script("""
        import muster
        def run(call):
            from mpi4py.futures import MPIPoolExecutor
            with MPIPoolExecutor(1, main=False) as executor:
                return executor.submit(eval, call).result()
        with muster.Pool(1) as pool:
            print(pool.submit_sync(run, "6 * 7"))
            try:
                pool.submit_sync(run, "__import__('os')._exit(3)")
            except muster.Error as error:
                print(error)
            pool.restart()
            print(pool.submit_sync(run, "1"))
    """)
    first, error, *_, last = muster.spawn(mpi.python, script, env=mpi.env).wait().stdout.splitlines()
    assert (first, last) == ("[42]", "[1]") and re.search("role spawn-2: rank 0 .* exited with status 3", error)


ON_HOSTS = """
    other = spawn(3, host="n2,n1") if parent == MPI.COMM_NULL else parent
    both = other.Merge(parent != MPI.COMM_NULL)
    hosts = both.gather(os.uname().nodename)
    both.rank or print(*hosts)
    time.sleep(int(os.environ.get("STAY", 0)))
    both.Free()
    other.Disconnect()
"""


@pytest.fixture
def net():
    with Network() as net:
        yield net


@every_mpi
def test_spawning_on_other_machines(muster, net, mpi):
    env = mpi.on_nodes | {"UCX_TLS": "self,tcp"}  # UCX takes the machines for one, as they share a kernel
    running = agents(muster, net, "run", "-n", 1, *program(muster, mpi, ON_HOSTS), env=env)
    assert "n1 n2 n2 n1" in finish(running)


def test_open_mpi_5_needs_no_setting_to_spawn_on_one_machine(muster, net):
    command = program(muster, OPEN_MPI_5, "(spawn(1) if parent == MPI.COMM_NULL else parent).Disconnect()")
    assert muster.run("run", *command, under=net.enter("n1")).stderr == ""


def test_losing_a_machine_that_has_only_spawned_ranks(muster, net):
    command = program(muster, OPEN_MPI_5, ON_HOSTS)
    env = OPEN_MPI_5.on_nodes | {"STAY": 600, "OMPI_MCA_btl": "self,tcp"}  # nobody would remove its shared memory
    leader, _ = agents(muster, net, "run", "-n", 1, *command, env=env)
    leader.expect("n1 n2")
    with fault("killed", net, "n2"):
        assert leader.wait(125).said[0].startswith("lost node 1 (n2)")
