"""Holds the torch backend against gloo, in one job: each scenario must give the same tensors on both."""

import copy
import datetime
import pickle
import time
import weakref

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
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
        call(dist.reduce, [x := own(5).int()][rank:], x, 0, op)
        call(dist.reduce_scatter_tensor, x := torch.empty(2, dtype=torch.int32), x, own(2 * size).int(), op)
    for entries in own(3, 2) * (own(3, 2) % 3 == 0), torch.eye(3) * rank:
        call(dist.all_reduce, x := entries.to_sparse(), x)
        call(dist.all_reduce, x := entries.to_sparse(1), x)
    call(dist.all_reduce, x := own(3) * 1j, x)
    call(dist.broadcast, x := own(300_000), x, 1)
    call(dist.reduce, [x := own(4)][rank:], x, 0)
    call(dist.all_gather, parts := [torch.empty(2, 3) for _ in range(size)], parts, own(2, 3))
    call(dist.all_gather_into_tensor, x := torch.empty(2 * size), x, own(2))
    lists = [[torch.empty(2), torch.empty(1, 3)] for _ in range(size)]
    call(dist.all_gather_coalesced, lists, lists, [own(2), own(1, 3)])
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
    group.reduce(short := own(2), 1, dist.ReduceOp.MAX).wait()
    group.allgather(shorts := [torch.empty(2) for _ in range(size)], own(2)).wait()
    group.monitored_barrier(datetime.timedelta(minutes=1))
    dist.all_gather_object(objects := [None] * size, {"rank": rank}, group)
    ring = torch.empty(300_000)
    swap = [
        dist.P2POp(dist.isend, own(300_000), (rank + 1) % size, group),
        dist.P2POp(dist.irecv, ring, (rank - 1) % size, group),
    ]
    for work in dist.batch_isend_irecv(swap):
        work.wait()
    heard = {}
    for _ in range(size - 1 if rank == 1 else 0):
        sender = dist.recv(x := torch.empty(2), group=group, tag=3)
        heard[sender] = x
    if rank != 1:
        dist.send(own(2), 1, group, tag=3)
    results += [bare, short * (rank == 1), shorts, heard]
    return [results, objects, ring, functional.all_reduce(own(3), "sum", group) + 0]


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


def power_sgd(group):
    """Its hook makes collectives in the callbacks of others, while the backward pass starts those of later buckets."""

    def wrap(model):
        wrapped = nn.parallel.DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.002)
        state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2, min_compression_rate=0.5)
        wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return wrapped

    return torch.cat([weight.flatten() for weight in train(wrap).values()])


def uneven_inputs(group):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.EmbeddingBag(9, 3, sparse=True), nn.Linear(3, 1))
    model = nn.parallel.DistributedDataParallel(layers, process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.join(divide_by_initial_world_size=False):
        for step in range(2 + rank):
            optimizer.zero_grad()
            model(torch.tensor([[rank, step]])).sum().backward()
            optimizer.step()
    return layers.state_dict()


def checkpoints(group):
    folder = f"checkpoint-{dist.get_backend(group)}"
    checkpoint.async_save({f"of {rank}": own(8)}, checkpoint_id=folder, process_group=group).result()
    checkpoint.load(
        state := {f"of {n}": torch.zeros(8) for n in range(size)}, checkpoint_id=folder, process_group=group
    )
    return state


def fsdp(group):
    mesh = DeviceMesh.from_group(group, "cpu")

    def shard(model):
        fully_shard(model[2], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    return train(shard)


for scenario in (
    lambda g: collectives(g, False),
    lambda g: collectives(g, True),
    ddp,
    uneven_inputs,
    checkpoints,
    fsdp,
):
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

# Those take the same place among the group's other calls on every rank, however late a callback runs.
dist.all_gather(everyones := list(torch.empty(size, len(weights := power_sgd(dist.group.WORLD)))), weights)
assert all(theirs.equal(weights) for theirs in everyones)
first, nested, second = torch.ones(1), torch.ones(2), torch.ones(3)
late = lambda _: (time.sleep(0.05 * rank), dist.all_reduce(nested))  # noqa: E731
time.sleep(0.05 * (rank == 1))
future = dist.all_reduce(first, async_op=True).get_future().then(late)
dist.all_reduce(second, async_op=True).wait()
future.wait()
assert torch.cat([first, nested, second]).eq(size).all()

# A call that nobody waits for is carried out, and its tensor is then let go.
dist.all_reduce(x := torch.ones(4, 2), async_op=True)
dist.all_reduce(x[:, 0], async_op=True)
dist.barrier()
assert x[:, 1].eq(size).all()
forgotten = weakref.ref(x)
del x
while forgotten() is not None:  # muster's hook may hold a frame of the call for a moment
    time.sleep(0.01)

dist.group.WORLD.get_group_store().set(f"of {rank}", "here")
dist.group.WORLD.get_group_store().wait(["of 0"])

before = dist.group.WORLD._get_sequence_number_for_group()
with torch.profiler.profile(record_shapes=True) as profile:
    dist.all_reduce(torch.ones(5))
    dist.broadcast(torch.ones(2, 3), 0, async_op=True).wait()
events = [(event.name, event.input_shapes) for event in profile.events() if event.name.startswith("muster:")]
assert events == [("muster:all_reduce", [[5]]), ("muster:broadcast", [[2, 3]])], events
assert dist.group.WORLD._get_sequence_number_for_group() == before + 2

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
for wait, kind in (
    (work.wait, muster.Error),
    (work.wait, dist.DistBackendError),
    (work.get_future().wait, RuntimeError),
):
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
    assert isinstance(error, dist.DistError) and pickle.loads(pickle.dumps(error)).ranks == [1]

# A wait that runs out of time leaves its call in progress.
if rank == 0:
    work = dist.irecv(x := torch.zeros(1), 1)
    try:
        work.wait(datetime.timedelta(seconds=0.01))
        raise AssertionError("a message came that was not sent")
    except muster.Timeout:
        assert not work.is_completed()
dist.barrier()
if rank == 1:
    dist.send(torch.ones(1), 0)
assert rank or (work.wait() and x.item() == 1)

watched = dist.new_group()
dist.barrier(watched)
try:
    if rank == 0:
        watched.monitored_barrier(datetime.timedelta(seconds=0.2), wait_all_ranks=True)
        raise AssertionError("a barrier of one succeeded")
except dist.DistError as error:
    assert f"Ranks {', '.join(map(str, range(1, size)))} failed to pass monitoredBarrier in 200 ms" in str(error), error

dist.barrier()
dist.destroy_process_group()
print("ok")
