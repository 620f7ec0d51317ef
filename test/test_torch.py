"""Unmodified PyTorch programs, as ranks and in pools."""

import os
import sys
from pathlib import Path

import pytest

import beds
import readme
from beds.network import Network
from gangs import TORCH_SUM, sums
from harness import BIN, EXAMPLES, REPOSITORY


def test_ddp_reaches_the_same_loss_as_under_torchrun(muster):
    script, env = EXAMPLES / "ddp_digits.py", {"OMP_NUM_THREADS": 1}
    path = f"{BIN}:{os.path.dirname(beds.python('torch'))}:{os.environ['PATH']}"
    ours = muster.spawn("sh", "-c", f"exec {readme.DDP}", cwd=REPOSITORY, env=env | {"PATH": path}).wait()
    assert readme.steady(ours.lines) == readme.steady(readme.RECIPES[readme.DDP])
    torchrun = [beds.program("torchrun", "torch"), "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4"]
    theirs = muster.spawn(*torchrun, script, env=env).wait()
    assert ours.stdout == theirs.stdout
    assert float(ours.expect(r"accuracy ([\d.]+)%")[0]) > 85


@pytest.mark.parametrize(("bed", "host"), [("torch-old", "agent"), ("torch", "rank0")])
def test_either_side_may_host_the_store(muster, bed, host):
    job = muster.run("run", "-n", 2, "--torch-store", host, beds.python(bed), TORCH_SUM)
    assert set(sums(2)) <= set(job.lines)


def test_the_store_of_one_machine_is_at_both_loopback_addresses(muster):
    script = muster.script("""
        import os, socket, struct

        for address in "127.0.0.1", "::1":
            with socket.create_connection((address, os.environ["MASTER_PORT"])) as store:
                store.sendall(struct.pack("<BIB4s", 0, 0x3C85F7CE, 13, b"ping"))  # VALIDATE and PING
                assert store.recv(4) == b"ping"
    """)
    with Network() as net:  # whose machines have IPv6, as this one may not
        muster.run("run", sys.executable, script, under=net.enter("n1"))


@pytest.mark.parametrize(
    ("name", "text", "ours"), [("PSK", "key", "False"), ("PSK", "", "True"), ("REQUIRE", 0, "True")]
)
def test_clients_that_speak_tls_get_torchs_own_store(muster, name, text, ours):
    rank, env = ["printenv", "TORCHELASTIC_USE_AGENT_STORE"], {f"TORCH_TCPSTORE_TLS_{name}": text}
    assert (
        muster.run("run", *rank, env=env).lines == muster.run("torchrun", "--no-python", *rank, env=env).lines == [ours]
    )


def test_ranks_that_require_tls_make_a_group(muster):
    env = {"TORCH_TCPSTORE_TLS_PSK": "k" * 32, "TORCH_TCPSTORE_TLS_REQUIRE": 1}
    assert muster.run("run", "-n", 2, beds.python("newest"), TORCH_SUM, env=env).lines == sums(2)


def test_each_driver_can_make_a_process_group_in_the_same_workers(muster):
    script = muster.script("""
        import muster, time

        def total(late):
            import torch, torch.distributed as dist
            time.sleep(0.2 * (muster.rank() == late))  # the others would find its old address
            dist.init_process_group("gloo")
            total = torch.tensor([dist.get_rank() + 1])
            dist.all_reduce(total)
            dist.destroy_process_group()
            return total.item()

        with muster.Pool() as pool:
            print([pool.submit_sync(total, late) for late in range(2)])
    """)
    twice = f"{beds.python('torch')} {script} && {beds.python('torch')} {script}"
    assert muster.run("drive", "-n", 2, "sh", "-c", twice).stdout.count("[[3, 3], [3, 3]]") == 2


def test_a_pool_with_torch_in_it(muster):
    """One driver checks several things, since each import of torch takes seconds."""
    script = muster.script("""
        import os, time, torch, torch.distributed as dist, muster

        def raises(kind, call, *args):
            try:
                call(*args)
            except kind as error:
                return error
            raise AssertionError(f"no {kind}")

        def loader():
            data = torch.utils.data.DataLoader(range(8), batch_size=4, num_workers=2, multiprocessing_context="fork")
            return [int(batch.sum()) for batch in data]

        def deserted_barrier(how):
            if muster.rank() == 1:
                how()
            dist.barrier()

        pool = muster.Pool()
        for tensor in torch.rand(300, 400), torch.rand(300, 400).to(torch.bfloat16).T, torch.arange(6).view(2, 3):
            for doubled in pool.submit_sync(lambda t: t.mul_(2), tensor):
                assert torch.equal(doubled, tensor * 2) and doubled.dtype == tensor.dtype
                doubled.zero_()
        assert pool.submit_sync(loader) == [loader()] * 2 == [[6, 22]] * 2

        pool.submit_sync(dist.init_process_group, "gloo")
        error = raises(muster.TaskError, pool.submit_sync, deserted_barrier, lambda: 1 / 0)
        assert error.rank == 1 and isinstance(error.__cause__, ZeroDivisionError)
        error = raises(muster.Timeout, pool.submit_sync, int)
        assert error.ranks == [0] and "rank 0 is stuck in task deserted_barrier" in str(error), error

        pool.restart()
        pool.submit_sync(dist.init_process_group, "gloo")
        error = raises(muster.RankDied, pool.submit_sync, deserted_barrier, lambda: (time.sleep(0.2), os._exit(3)))
        assert (error.rank, error.exit_code) == (1, 3)
    """)
    muster.run("drive", "-n", 2, "--fail-grace", "1s", beds.python("torch"), script)


# torch is imported once, and each job's ranks are forked from that process, or fifty jobs would take minutes. A rank
# is a stub that hands its variables and streams to its fork, and exits as that does.
FORK_SERVER = """
    import atexit, json, os, socket, sys, time, torch, torch.distributed as dist

    def rank():
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() != 2:
            return dist.barrier()
        # As in any large program, its sockets close some time before it has exited.
        atexit.register(lambda: (dist.destroy_process_group(), time.sleep(0.02 * (int(os.environ["RUN"]) % 10))))
        raise ValueError("loss is NaN")

    server = socket.create_server("ranks.sock", family=socket.AF_UNIX)
    print("ready", flush=True)
    while True:
        stub, _ = server.accept()
        if os.fork() == 0:
            env, (out, err), _, _ = socket.recv_fds(stub, 1 << 16, 2)
            if (pid := os.fork()) == 0:
                os.dup2(out, 1), os.dup2(err, 2), os.environ.update(json.loads(env)), stub.close()
                break
            stub.send(bytes([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) % 256]))
            os._exit(0)
        stub.close()
    atexit.register(os._exit, 1)
    rank()
"""
STUB = """
    import json, os, socket, sys
    server = socket.socket(socket.AF_UNIX)
    server.connect("ranks.sock")
    socket.send_fds(server, [json.dumps(dict(os.environ)).encode()], [1, 2])
    sys.exit(server.recv(1)[0])
"""


def test_the_rank_that_raised_is_blamed_fifty_times_of_fifty(muster):
    python = beds.python("torch")
    muster.spawn(python, muster.script(FORK_SERVER, "server.py")).expect("ready")
    for run in range(50):
        stub = python, "-S", muster.script(STUB)
        job = muster.run("run", "-n", 4, "--report", "report.json", *stub, env={"RUN": run}, status=1)
        assert job.said[0].startswith("rank 2 ") and "ValueError: loss is NaN" in job.said, job.stderr
        assert muster.report()["culprit"]["rank"] == 2
    assert "by peer" in job.stderr  # the others did fail on the broken link


@pytest.mark.parametrize(
    ("leave", "headline", "last_words"),
    [
        ("raise ValueError('loss is NaN')", "exited with status 1", "ValueError: loss is NaN"),
        ("raise SystemExit(0)", "left early, with status 0", None),
    ],
)
def test_the_first_cause_is_found_among_real_gloo_ranks(muster, leave, headline, last_words):
    script = muster.script(f"""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 2:
            {leave}
        dist.barrier()
    """)
    job = muster.run("run", "-n", 3, beds.python("torch"), script, status=1)
    assert job.said[0].startswith("rank 2 ") and headline in job.said[0], job.stderr
    assert last_words in [*job.said, None] and len(job.said) <= 12


def test_a_rank_that_leaves_before_torchs_rendezvous_is_no_hang(muster):
    script = muster.script("""
        import os
        if os.environ["RANK"] == "0":
            import torch.distributed as dist
            dist.init_process_group("gloo")
    """)
    job = muster.run("run", "-n", 2, beds.python("torch"), script, status=1)
    assert any(line.startswith("rank 1 ") and "left early" in line for line in job.said)


def test_torchs_error_file_speaks_for_a_silent_rank(muster):
    script = muster.script("""
        import os
        from torch.distributed.elastic.multiprocessing.errors import record
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        record(lambda: {}["weights"])()
    """)
    assert "KeyError: 'weights'" in muster.run("run", beds.python("torch"), script, status=1).said


def test_a_killed_rank_leaves_nothing_of_openmps_in_shared_memory(muster):
    program = "import glob, os, torch; print(*glob.glob(f'/dev/shm/*_{os.getpid()}_*')); os.kill(os.getpid(), 9)"
    job = muster.run("run", beds.python("torch"), "-c", program, status=137)
    assert not any(Path(mark).exists() for mark in job.expect(r"/dev/shm/\S+"))
