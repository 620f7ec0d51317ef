"""Holds the torch backend against gloo, in one job: each scenario must give the same tensors on both."""

import copy
import datetime

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

import muster
import muster.torch

dist.init_process_group("muster")
rank, size = dist.get_rank(), dist.get_world_size()
gloo = dist.new_group(backend="gloo")


def own(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).view(shape) % 7 + rank + 1


def collectives(group, async_op):
    results, works = [], []

    def call(collective, result, *args, **kwargs):
        results.append(result)
        works.append(collective(*args, **kwargs, group=group, async_op=async_op))

    for op in (dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MIN, dist.ReduceOp.MAX):
        for dtype in (torch.float32, torch.bfloat16, torch.int64):
            call(dist.all_reduce, x := (own(5) % 3 + 1).to(dtype), x, op)
        call(dist.all_reduce, x := torch.tensor([True, False, rank == 1]), x, op)
    for op in (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR):
        call(dist.all_reduce, x := own(5).int(), x, op)
    call(dist.all_reduce, x := own(3) * 1j, x)
    call(dist.broadcast, x := own(300_000), x, 1)
    call(dist.reduce, [x := own(4)][rank:], x, 0)
    call(dist.all_gather, parts := [torch.empty(2, 3) for _ in range(size)], parts, own(2, 3))
    call(dist.all_gather_into_tensor, x := torch.empty(2 * size), x, own(2))
    call(dist.gather, parts := [torch.empty(2) for _ in range(size * (rank == 1))], own(2), parts or None, 1)
    call(dist.scatter, x := torch.empty(2), x, list(own(size, 2)) if rank == 1 else None, 1)
    call(dist.reduce_scatter_tensor, x := torch.empty(2), x, own(2 * size))
    call(dist.reduce_scatter, x := torch.empty(2), x, list(own(size, 2)))
    rows = [to + 1 for to in range(size)]
    call(dist.all_to_all_single, x := torch.empty(size * (rank + 1), 2), x, own(sum(rows), 2), [rank + 1] * size, rows)
    call(dist.barrier, [])
    for work in works if async_op else ():
        work.wait()

    group.allreduce(bare := own(2)).wait()
    group.broadcast(bare[0], 1).wait()
    dist.all_gather_object(objects := [None] * size, {"rank": rank}, group)
    ring = torch.empty(300_000)
    swap = [
        dist.P2POp(dist.isend, own(300_000), (rank + 1) % size, group),
        dist.P2POp(dist.irecv, ring, (rank - 1) % size, group),
    ]
    for work in dist.batch_isend_irecv(swap):
        work.wait()
    return [results, bare, objects, ring, functional.all_reduce(own(3), "sum", group) + 0]


def train(wrap):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 3))
    start = copy.deepcopy(model.state_dict())
    wrapped = wrap(model)
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1, momentum=0.9)
    torch.manual_seed(1 + rank)
    for _ in range(5):
        optimizer.zero_grad()
        nn.functional.mse_loss(wrapped(torch.randn(16, 8)), torch.randn(16, 3)).backward()
        optimizer.step()
    weights = {name: getattr(w, "full_tensor", w.clone)() for name, w in model.state_dict().items()}
    assert not any(torch.equal(weights[name], start[name]) for name in start)
    return weights


def ddp(group):
    return train(lambda model: nn.parallel.DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.002))


def fsdp(group):
    mesh = DeviceMesh.from_group(group, "cpu")

    def shard(model):
        fully_shard(model[2], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    return train(shard)


for scenario in (lambda g: collectives(g, False), lambda g: collectives(g, True), ddp, fsdp):
    torch.testing.assert_close(scenario(dist.group.WORLD), scenario(gloo))

# What gloo lacks, or gets wrong.
total = size * (size - 1) // 2
dist.all_reduce(x := torch.full((4,), 3e38, dtype=torch.bfloat16), dist.ReduceOp.AVG)
assert x.equal(torch.full_like(x, 3e38))
dist.all_reduce((x := torch.full((4, 2), float(rank)))[:, 1], dist.ReduceOp.AVG)
assert x.tolist() == [[rank, total / size]] * 4
dist.all_gather(parts := [torch.empty(n + 1) for n in range(size)], torch.full((rank + 1,), float(rank)))
assert [part.tolist() for part in parts] == [[n] * (n + 1) for n in range(size)]
dist.reduce_scatter(x := torch.empty(rank + 1), parts)
assert x.tolist() == [rank * size] * (rank + 1)
dist.all_to_all(parts := list(torch.empty(size, 1)), list(torch.full((size, 1), float(rank))))
assert torch.cat(parts).tolist() == list(range(size))
if hasattr(dist, "gather_single"):
    dist.gather_single(torch.tensor([rank]), x := torch.full((size,), -1) if rank == 0 else None)
    assert rank or x.tolist() == list(range(size))

# One communicator, from either side.
world = muster.world()
assert muster.torch.group_of() is world and muster.torch.process_group(world) is dist.group.WORLD
work = dist.all_reduce(x := torch.ones(1 << 20), async_op=True)
world.all_reduce(x)
assert work.is_completed() and work.get_future().wait()[0] is x and x.eq(size * size).all()

# As DDP's communication hooks do: a callback that waits for a collective of its own.
again = lambda _: dist.all_reduce(x, async_op=True).get_future().wait()  # noqa: E731
dist.all_reduce(x, async_op=True).get_future().then(again).wait()
assert x.eq(size**4).all()

mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "tp"))
tp = muster.torch.group_of(mesh["tp"].get_group())
assert tp.ranks == (rank & ~1, rank | 1) and muster.torch.process_group(tp) is mesh["tp"].get_group()
assert functional.all_gather_tensor(torch.tensor([rank]), 0, mesh["tp"]).tolist() == list(tp.ranks)

backwards = world.subgroup("backwards", reversed(range(size)))
group = muster.torch.process_group(backwards)
dist.all_gather_into_tensor(x := torch.empty(size, dtype=torch.int64), torch.tensor([rank]), group)
assert x.tolist() == dist.get_process_group_ranks(group) == list(backwards.ranks)
assert muster.torch.group_of(group) is backwards and dist.get_backend(group) == "muster"

# Errors reach a work handle, and its future.
work = dist.all_reduce(torch.ones(1 + rank), group=group, async_op=True)
for wait, kind in ((work.wait, muster.Error), (work.get_future().wait, RuntimeError)):
    try:
        wait()
    except kind as error:
        assert "do not match" in str(error), error
    else:
        raise AssertionError("calls that differ succeeded")

hasty = dist.new_group([0, 1], timeout=datetime.timedelta(seconds=0.2))
try:
    if rank == 0:
        dist.barrier(hasty)
        raise AssertionError("a barrier of one in two succeeded")
except muster.Timeout as error:
    assert error.ranks == [1]

dist.barrier()
dist.destroy_process_group()
print("ok")
