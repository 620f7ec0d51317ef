"""The torch.distributed backend, on three releases of torch."""

import fnmatch
import os

import pytest

import beds
from harness import PATIENCE, PROGRAMS, REPOSITORY, reserved_port

BEDS = "torch", "torch-old"

# Of torch's own suite: what asks more of a backend than the plain collectives, which are held against gloo's here.
SUITE_PART = [
    "test_accumulate_gradients_*",
    "test_all_gather_coalesced_*",
    "test_barrier_timeout_*",
    "test_batch_isend_irecv_gloo*",
    "test_monitored_barrier_*",
    "test_send_recv_any_source*",
    "test_sparse_all_reduce_sum",
    "test_DistributedDataParallel*",
    "test_irecv",
    "test_isend*",
]
GLOO_BY_NAME = {f"test_monitored_barrier_{end}" for end in ("gloo", "gloo_subgroup", "failure_order", "wait_all_ranks")}


@pytest.mark.parametrize(("bed", "size"), [("torch", 4), ("torch-old", 2), ("newest", 2)])
def test_collectives_ddp_and_fsdp2_agree_with_gloo(muster, bed, size):
    job = muster.run("run", "-n", size, beds.python(bed), PROGRAMS / "torch_backend.py")
    assert job.lines.count("ok") == size


def test_forked_children_meet_through_torchs_store(muster):
    script = muster.script("""
        import sys, torch, torch.distributed as dist, torch.multiprocessing, muster.torch

        def main(rank):
            for method in sys.argv[1:]:
                dist.init_process_group("muster", method, rank=rank, world_size=2)
                dist.all_reduce(x := torch.ones(1))
                sys.stdout.write(f"{x.item()}\\n")  # in one piece, as no muster keeps the lines whole
                dist.destroy_process_group()

        torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
    """)
    with reserved_port() as port:
        methods = f"tcp://127.0.0.1:{port}", f"file://{muster.folder}/store"
        run = muster.spawn(beds.python("torch"), script, *methods, env={"MASTER_ADDR": "127.0.0.1"}).wait()
    assert run.lines == ["2.0"] * 4


def test_tensors_in_a_pools_groups(muster):
    script = muster.script("""
        import muster

        def step():
            import torch, torch.distributed as dist, muster.torch
            world = muster.world()
            world.all_reduce(x := torch.ones(2, dtype=torch.bfloat16, requires_grad=True))
            dist.all_reduce(x, group=muster.torch.process_group(muster.mesh(tp=2)["tp"]))

            freed, grid = torch.ones(4), torch.ones(2, 2)
            freed.untyped_storage().resize_(0)
            unfit = [grid.T, grid.to_sparse(), grid.to_sparse_csr(), grid.to("meta"), (grid * 1j).conj(), freed]
            refused = 0
            for tensor in unfit:
                try:
                    world.all_reduce(tensor)
                except ValueError:
                    refused += 1
            dist.irecv(grid, 1 - world.rank)  # never sent, which must not keep the worker from ending
            return x.tolist(), len(unfit) - refused

        with muster.Pool(2) as pool:
            print(pool.submit_sync(step), pool.submit_sync(step))
    """)
    results = [([4.0, 4.0], 0)] * 2
    assert muster.spawn(beds.python("torch"), script).wait().stdout == f"{results} {results}\n"


@pytest.mark.parametrize("bed", [*BEDS, "newest"])
def test_a_group_can_have_another_backend_for_another_device(muster, bed):
    job = muster.run("run", "-n", 2, beds.python(bed), PROGRAMS / "torch_mixed.py", muster.folder)
    assert job.lines.count("ok") == 2


def test_torch_finds_the_backend_by_its_entry_point_and_a_lost_rank_is_its_kind_of_error(muster):
    declared = (REPOSITORY / "pyproject.toml").read_text().partition('[project.entry-points."')[2].partition("\n\n")[0]
    installed = muster.folder / "muster-0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: muster\n")
    (installed / "entry_points.txt").write_text("[" + declared.replace('"', ""))
    script = muster.script("""
        import sys, torch, torch.distributed as dist

        assert "muster" not in sys.modules
        dist.init_process_group("muster")
        dist.barrier()
        if dist.get_rank() == 0:
            try:
                dist.recv(torch.ones(1))
            except dist.DistNetworkError as error:
                print(isinstance(error, sys.modules["muster"].RankDied), error.rank)
    """)
    assert muster.run("run", "-n", 2, beds.python("torch"), script).lines == ["True 1"]


def test_a_started_call_advances_while_python_cannot_and_ctrl_c_ends_a_wait(muster):
    script = muster.script("""
        import ctypes, os, signal, torch, torch.distributed as dist, muster, muster.torch

        dist.init_process_group("muster")
        rank, libc = dist.get_rank(), ctypes.PyDLL(None)  # whose functions keep the GIL
        rank or os.mkfifo("done")
        dist.barrier()
        pipe = os.open("done", os.O_RDWR)
        works = [dist.all_reduce(x := torch.ones(1 << 20), async_op=True) for _ in range(3)]
        rank or libc.read(pipe, ctypes.create_string_buffer(1), 1)
        works[-1].wait()
        rank and os.write(pipe, b".")

        if rank == 0:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            pending = dist.all_reduce(torch.ones(1), async_op=True)
            for wait in pending.wait, dist.irecv(x, 1, dist.new_group()).wait:
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.1)
                    wait()
                except KeyboardInterrupt:
                    print("interrupted", x[-1].item())
        muster.barrier()
    """)
    assert muster.run("run", "-n", 2, beds.python("torch"), script).lines == ["interrupted 2.0"] * 2


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("bed", BEDS)
def test_torchs_own_suite(muster, bed):
    whole = os.environ.get("TORCH_SUITE") == "all"
    run = muster.spawn(beds.python(bed), PROGRAMS / "torch_suite.py", "muster", *([] if whole else SUITE_PART))
    run.wait(timeout=PATIENCE * (25 if whole else 2))
    results = dict(line.split()[1:] for line in run.lines if line.startswith("result: "))
    failed = {name for name, result in results.items() if result == "failed"}
    assert failed == (GLOO_BY_NAME if bed == "torch-old" else set()), run.stderr[-10_000:]
    assert run.stderr.count("\nValueError: monitored_barrier is only implemented for GLOO") >= len(failed)
    ran = [name for name, result in results.items() if result != "skipped"]
    assert [pattern for pattern in SUITE_PART if not fnmatch.filter(ran, pattern)] == []
