"""--framework mindspore, msrun and muster.mindspore. A real cluster takes a quarter of a minute, so few are formed."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

import gangs
from harness import PROGRAMS, REPOSITORY, eventually, process_state

SUMS = ["{'tp': ([0, 1], 3.0), 'pp': ([0], 1.0)}", "{'tp': ([0, 1], 3.0), 'pp': ([1], 2.0)}"]
WITH_PROGRAMS = {"PYTHONPATH": f"{REPOSITORY / 'python'}:{PROGRAMS}"}


def schedulers(muster):
    def is_scheduler(pid):
        try:
            return b"MS_ROLE=MS_SCHED" in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
        except OSError:
            return False

    return list(filter(is_scheduler, muster.processes()))


def test_msrun_across_machines(muster, net, python):
    script = muster.script("""
        import mindspore
        from mindspore.communication import get_group_size, get_rank, init

        init()
        total = mindspore.ops.AllReduce()(mindspore.Tensor([get_rank() + 1.0], mindspore.float32))
        print("result", get_rank(), get_group_size(), total.item())
    """)
    flags = ["--worker_num=2", "--local_worker_num=1", "--master_addr=n1", "--join", "True", "--log_dir=logs"]
    agents = [
        muster.start("msrun", *flags, f"--node_rank={i}", python, script, under=net.enter(f"n{i + 1}"))
        for i in range(2)
    ]
    assert [agent.wait(None).lines for agent in agents] == [["result 0 2 3.0"], ["result 1 2 3.0"]]
    # On a busy machine MindSpore may crash as it exits, after Python has ended. So it does without muster.
    assert [agent.returncode for agent in agents] in ([0, 0], [128 + signal.SIGSEGV] * 2), agents[0].stderr
    [log] = muster.folder.glob("logs/*/attempt-0/scheduler.log")
    assert "MetaServerNode" in log.read_text() and "MetaServerNode" not in agents[0].stderr
    assert schedulers(muster) == []


def test_a_pool_with_torch_and_mindspore(muster, net, python):
    driver = muster.script("""
        import os

        import muster

        def task():
            from mindspore_groups import sums

            return sums(muster.rank(), 2, "tcp://{MASTER_ADDR}:{MASTER_PORT}".format(**os.environ))

        with muster.Pool() as pool:
            print(*pool.submit_sync(task), sep="\\n")
    """)
    job = muster.run(
        "drive", "-n", 2, "--framework", "mindspore", python, driver, under=net.enter("n1"), env=WITH_PROGRAMS
    )
    assert job.expect(r"^\{.*\}$", 2) == SUMS
    assert schedulers(muster) == []


def test_without_a_launcher_the_scheduler_dies_with_rank_0(muster, net, python):
    script = muster.script("""
        import signal
        import sys
        from concurrent.futures import ThreadPoolExecutor

        from mindspore_groups import sums

        with ThreadPoolExecutor() as thread:  # the scheduler must outlive the thread that asked for it
            result = thread.submit(sums, int(sys.argv[1]), 2, "tcp://n1:7000").result()
        print(result, flush=True)
        signal.pause()
    """)
    # As Debian has it.
    net.hosts_file("n1").write_text("127.0.0.1 localhost\n127.0.1.1 n1\n")
    env = WITH_PROGRAMS | {"GLOO_SOCKET_IFNAME": "eth0", "MS_NODE_TIMEOUT": 3600}  # missed heartbeats must not end it
    ranks = [muster.spawn(*net.enter(f"n{i + 1}"), python, script, i, env=env) for i in range(2)]
    assert [rank.expect(r"^\{.*\}$")[0] for rank in ranks] == SUMS
    [scheduler] = schedulers(muster)
    ranks[0].signal(signal.SIGKILL)
    eventually(lambda: process_state(scheduler) is None, "the scheduler to die")


def test_a_dead_scheduler_gets_a_verdict(muster, net, python):
    idle = [python, "-c", "import time; time.sleep(300)"]
    job = muster.start("run", "-n", 2, "--framework", "mindspore", *idle, under=net.enter("n1"))
    [scheduler] = eventually(lambda: schedulers(muster))
    os.kill(scheduler, signal.SIGKILL)
    assert job.wait(125).said[0].startswith(f"the scheduler (n1, pid {scheduler}) was killed by SIGKILL")


def test_a_dead_scheduler_breaks_a_pool_until_its_restart(muster, net, python):
    driver = muster.script("""
        import time

        import muster

        with muster.Pool() as pool:
            print("up", flush=True)
            try:
                pool.submit_sync(time.sleep, 300)
            except muster.Error as error:
                print(error)
            pool.restart()
            print(pool.submit_sync(muster.rank), flush=True)
            time.sleep(300)
    """)
    job = muster.start("drive", "-n", 2, "--framework", "mindspore", python, driver, under=net.enter("n1"))
    job.expect("^up$")
    [first] = eventually(lambda: schedulers(muster))
    os.kill(first, signal.SIGKILL)
    job.expect(r"^\[0, 1\]$")
    assert f"the scheduler (n1, pid {first}) was killed by SIGKILL" in job.stdout
    [second] = schedulers(muster)
    assert second != first


def test_no_scheduler_outlives_a_killed_muster(muster, net, python):
    job = muster.start(
        "run", "--framework", "mindspore", python, "-c", "import time; time.sleep(300)", under=net.enter("n1")
    )
    [scheduler] = eventually(lambda: schedulers(muster))
    job.signal(signal.SIGKILL)
    eventually(lambda: process_state(scheduler) is None, "the scheduler to die")


def test_a_wrapper_runs_once_more_as_the_scheduler(muster):
    wrapper = (
        "echo $MS_ROLE $RANK_ID/$MS_WORKER_NUM; [ $MS_ROLE = MS_WORKER ] && exec sleep 300; echo no room >&2; exit 3"
    )
    job = muster.run("run", "-n", 2, "--framework", "mindspore", "--log-dir", "logs", "sh", "-c", wrapper, status=125)
    assert "exited with status 3" in job.said[0] and job.said[1] == "no room" and "MS_SCHED" not in job.stdout
    [log] = muster.folder.glob("logs/*/attempt-0/scheduler.log")
    assert "MS_SCHED 0/2" in log.read_text()


def test_each_role_has_a_scheduler_beside_its_rank_0(muster, net):
    script = """
        address=$MS_SCHED_HOST:$MS_SCHED_PORT
        [ $MS_ROLE = MS_SCHED ] && exec muster kv set $(hostname) $address
        muster kv get $(hostname); echo $address
    """
    flags = "--framework", "mindspore", *gangs.roles("a=1", "b=1")
    first, second = (agent.wait().lines for agent in gangs.agents(muster, net, "run", *flags, "sh", "-c", script))
    assert first[0] == first[1] and second[0] == second[1] and first[0].split(":")[0] != second[0].split(":")[0]


def test_msrun_without_node_ranks(muster, net):
    flags = ["--worker_num=4", "--local_worker_num=2", "--master_addr=n2"]
    show = ["sh", "-c", "echo $MS_NODE_ID $DEVICE_ID $MS_WORKER_IP $MS_SCHED_HOST"]
    agents = [muster.start("msrun", *flags, *show, under=net.enter(node)) for node in ("n1", "n2")]
    n1, n2 = net.ipv4("n1"), net.ipv4("n2")
    assert gangs.finish(agents) == [f"0 0 {n2} {n2}", f"1 1 {n2} {n2}", f"2 0 {n1} {n2}", f"3 1 {n1} {n2}"]


def test_msrun_under_its_own_name(muster):
    link = muster.folder / "msrun"
    link.symlink_to(muster.path)
    flags = ["--worker_num", 3, "--local_worker_num", 3, "--tail_worker_log=0,2", "--cluster_time_out=77"]
    show = "echo $MS_NODE_ID $DEVICE_ID $RANK_SIZE $MS_TOPO_TIMEOUT $RANK_TABLE_FILE $0"
    job = muster.spawn(link, *flags, "--rank_table_file=t.json", "sh", "-c", show, "--join").wait()
    assert job.lines == ["0 0 3 77 t.json --join", "2 2 3 77 t.json --join"]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--worker_num=12", "no multiple of --local_worker_num 8"),
        ("--worker_num=16 --node_rank=2", "the last is 1"),
        ("--tail_worker_log=8", "the last worker is 7"),
        ("--sim_level=0", "--sim_level"),
        ("--worker_log_name=w", "--worker_log_name"),
        ('--bind_core={"device0":["0-3"]}', "--bind_core"),
    ],
)
def test_msrun_refuses_what_it_cannot_honour(muster, flags, complaint):
    assert complaint in muster.run("msrun", *flags.split(), "true", status=2).said[0]


# What follows is about muster's side alone, so a few lines stand in for MindSpore.
STAND_IN = """
    import os, socket, sys, types

    calls = []
    get_current_device = lambda: types.SimpleNamespace(device_target=os.environ.get("TARGET", "CPU"))
    set_device = lambda *args: calls.append(args)
    create_group = lambda name, ranks, options: calls.append((name, ranks, options.hccl_config))
    GroupOptions = types.SimpleNamespace
    communication = sys.modules[__name__]
    sys.modules["mindspore.communication"] = sys.modules["mindspore._c_expression"] = communication
    __path__ = []

    def init():
        address = os.environ["MS_SCHED_HOST"], int(os.environ["MS_SCHED_PORT"])
        if os.environ["MS_ROLE"] == "MS_WORKER":
            with socket.create_connection(address) as scheduler:
                calls.append(scheduler.makefile().read())
        elif "BROKEN" in os.environ:
            sys.exit("no libfoo.so")
        else:
            server = socket.create_server(address)
            while True:
                with server.accept()[0] as worker:
                    worker.sendall(os.environ["MS_WORKER_NUM"].encode())
"""
INIT = """
    import json, os, sys
    import mindspore, muster.mindspore

    rank = int(os.environ["RANK"])
    muster.mindspore.init(rank, 2, rank, "tcp://{MASTER_ADDR}:{MASTER_PORT}".format(**os.environ))
    print(json.dumps([os.environ["MS_NODE_ID"], mindspore.calls]), flush=True)
"""


def test_the_port_is_agreed_through_the_job(muster):
    muster.script(STAND_IN, "mindspore.py")
    job = muster.run("run", "-n", 2, sys.executable, muster.script(INIT))
    assert [json.loads(line) for line in job.lines] == [[rank, [["CPU", 0], "2"]] for rank in "01"]


def test_rank_0_keeps_the_scheduler_until_the_others_have_left(muster):
    muster.script(STAND_IN, "mindspore.py")
    linger = """
    import atexit, time

    if rank == 0:
        atexit.register(muster.barrier)
    else:
        muster.barrier()  # rank 0 is exiting
        time.sleep(1)
        mindspore.init()
        print("still served:", mindspore.calls[-1])
    """
    assert "still served: 2" in muster.run("run", "-n", 2, sys.executable, muster.script(INIT + linger)).lines


def test_every_rank_hears_why_the_scheduler_did_not_start(muster, net):
    muster.script(STAND_IN, "mindspore.py")
    script, env = muster.script(INIT), {"MASTER_ADDR": "n1", "MASTER_PORT": 7000, "BROKEN": 1}
    ranks = [muster.spawn(*net.enter(f"n{i + 1}"), sys.executable, script, env=env | {"RANK": i}) for i in range(2)]
    for rank in ranks:
        assert rank.wait(1).stderr.endswith("muster.Error: MindSpore's scheduler exited with status 1\nno libfoo.so\n")


def test_a_launcher_with_other_ranks_is_refused(muster):
    env = {"RANK": 0, "MASTER_ADDR": "localhost", "MASTER_PORT": 1, "MS_ROLE": "MS_WORKER", "MS_WORKER_NUM": 1}
    muster.script(STAND_IN, "mindspore.py")
    assert "also set MS_WORKER_NUM=1" in muster.spawn(sys.executable, muster.script(INIT), env=env).wait(1).stderr


def test_on_ascend_the_communicator_is_handed_over(muster):
    muster.script(STAND_IN, "mindspore.py")
    script = muster.script("""
        import sys, types
        import mindspore, muster.mindspore

        class Group:
            def _get_backend(self, device):
                return types.SimpleNamespace(get_hccl_comm=lambda index: f"{device}:{index}")

        dist = types.SimpleNamespace(ProcessGroup=Group, get_process_group_ranks=lambda _: [0], is_initialized=bool)
        sys.modules.update({"torch": types.SimpleNamespace(distributed=dist, device=str), "torch.distributed": dist})
        muster.mindspore.init(0, 1, 5, "tcp://127.0.0.1:1", groups={"tp": Group()})
        print(mindspore.calls)
    """)
    job = muster.spawn(sys.executable, script, env={"TARGET": "Ascend"}).wait()
    assert job.stdout == "[('Ascend', 5), '1', ('tp', [0], {'hccl_comm': 'npu:5'})]\n"
