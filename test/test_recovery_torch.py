"""Recovery in place, with torch's groups."""

import os
import random
import signal

import pytest

import beds
from harness import EXAMPLES, PROGRAMS

PROGRAM = PROGRAMS / "recovers_torch.py"
RUN = "run", "--warm", "--grace", "60s"  # which no survivor may need


@pytest.mark.parametrize("backend", ["gloo", "muster"])
def test_ddp_ends_with_the_same_bits_after_kills_at_random_moments(muster, backend):
    size, kills, chance = 3, 3, random.Random(backend)
    example = beds.python("torch"), EXAMPLES / "ddp_recover.py", "--backend", backend, "--steps=200", "--log-every=1"
    job = muster.start(*RUN, "-n", size, "--max-restarts", kills, *example)
    for attempt in range(kills):
        begun = job.expect(r"^rank (\d), pid (\d+), begins at step (\d+)", size * (attempt + 1))[-size:]
        job.expect(rf"^step {int(begun[0][2]) + chance.randint(2, 10)}:")
        os.kill(int(chance.choice(begun)[1]), signal.SIGKILL)
    weights = job.wait().expect(r"^weights \w+", size)
    assert sum(line.startswith("recovering") for line in job.said) == kills and "again too" not in job.stderr
    assert weights == muster.run(*RUN, "-n", size, *example).expect(r"^weights \w+", size)


def test_hsdp_takes_a_shard_from_its_replica(muster):
    job = muster.run(*RUN, "-n", 4, "--max-restarts", 1, beds.python("torch"), PROGRAM, "hsdp")
    assert job.lines == ["equal in attempt 1"] * 4 and job.said[-1].startswith("recovering")


@pytest.mark.parametrize("bed", ["torch", "torch-old"])
def test_survivors_are_woken_wherever_gloo_waits(muster, bed):
    job = muster.run(*RUN, "-n", 4, "--max-restarts", 3, beds.python(bed), PROGRAM, "waits")
    assert sorted(job.expect(r"^\d born .*")) == [f"{rank} born {3 * (rank == 1)} sums 4.0" for rank in range(4)]


def test_a_survivor_keeps_nothing_of_its_old_groups(muster):
    job = muster.run(*RUN, "-n", 2, "--max-restarts", 20, beds.python("torch"), PROGRAM, "repeats")
    files, threads, pages, later_files, later_threads, later_pages = map(int, job.stdout.split())
    assert later_files <= files and later_threads <= threads + 4 and later_pages <= pages + 2000  # Go pools threads


def test_shards_without_a_replica_restart_whole(muster):
    job = muster.run(*RUN, "-n", 2, "--max-restarts", 2, beds.python("torch"), PROGRAM, "fsdp")
    assert job.lines == ["born 2"] * 2 and "rank 1 needs another shard than rank 0 holds" in job.stderr


def test_under_torchrun_the_function_is_just_called(muster):
    script = muster.script("""
        import os, muster
        rank = int(os.environ["RANK"])
        step = muster.recoverable(muster.catch_up)(rank, state := {"from": rank})
        os.write(1, f"{step} {state}\\n".encode())
    """)
    torchrun = beds.program("torchrun", "torch"), "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    assert muster.spawn(*torchrun, script).wait().lines == ["1 {'from': 1}"] * 2


def test_a_pools_survivors_are_woken_from_gloo_and_get_fresh_groups(muster):
    script = muster.script("""
        import os, muster

        def join():
            import torch.distributed as dist
            dist.init_process_group("gloo")

        def wait():
            import torch, torch.distributed as dist
            muster.barrier()
            muster.rank() == 2 and os._exit(1)
            dist.recv(torch.ones(1), 1 - muster.rank())

        def add():
            import torch, torch.distributed as dist
            dist.all_reduce(total := torch.ones(1))
            return total.item(), muster.state.get("kept")

        with muster.Pool(3) as pool:
            pool.submit_sync(lambda: (join(), muster.state.update(kept=True)))
            assert all(isinstance(future.exception(), muster.Error) for future in pool.submit(wait))
            print(pool.repair())
            pool.submit_sync(join)
            print(pool.submit_sync(add))
    """)
    assert muster.spawn(beds.python("torch"), script).wait().stdout == "[2]\n[(3.0, True), (3.0, True), (3.0, None)]\n"
