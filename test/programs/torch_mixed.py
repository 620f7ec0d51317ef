"""The backend for the CPU's tensors, in one process group with another backend for the GPU's. No GPU is needed."""

import sys

import torch
import torch.distributed as dist
from torch import nn

import muster
import muster.torch

cpu, cuda = torch.device("cpu"), torch.device("cuda")

for backends in "cpu:muster,cuda:gloo", "cuda:gloo,cpu:muster":
    dist.init_process_group(backends, f"file://{sys.argv[1]}/{backends}", rank=muster.rank(), world_size=2)
    rank = dist.get_rank()
    assert muster.torch.group_of() is muster.world() and muster.torch.process_group(muster.world()) is dist.group.WORLD
    groups = [dist.group.WORLD, dist.new_group([0, 1])]
    if type(groups[0]) is dist.ProcessGroup:
        groups.append(groups[0].split_group([0, 1], group_name="part"))
    for group in groups:
        assert set(group._device_types) == {cpu, cuda} and isinstance(group._get_backend(cuda), dist.ProcessGroupGloo)
        group._get_backend(cuda).allreduce([x := torch.ones(2)]).wait()
        with torch.profiler.profile() as profile:
            group.allreduce([x]).wait()
        assert x.tolist() == [4, 4] and "muster:all_reduce" in {event.name for event in profile.events()}
    dist.destroy_process_group(groups[1])

    dist.all_gather_object(objects := [None, None], rank)
    dist.group.WORLD.monitored_barrier(dist.default_pg_timeout)
    dist.barrier()
    (dist.send if rank else dist.recv)(x := torch.tensor([rank]), 1 - rank)
    assert objects == [0, 1] and x.item() == 1

    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    model(torch.tensor([2.0 * rank])).backward()
    assert model.module.weight.grad.item() == 1

    try:
        dist.all_reduce(torch.ones(1 + rank), group=dist.new_group())
        raise AssertionError("calls that differ succeeded")
    except dist.DistBackendError as error:
        assert isinstance(error, muster.Error)
    dist.destroy_process_group()

if not muster.torch._mixed.BACKENDS_IN_PYTHON:  # muster, and not torch, then picks the backend for a tensor

    class Recorder(dist.ProcessGroup):
        calls = ()

        def allgather(self, outputs, inputs, opts=None):
            Recorder.calls += (inputs[0].device.type,)

        def setGroupName(self, name):
            pass

    dist.Backend.register_backend("recorder", lambda store, rank, size, timeout: Recorder(rank, size), devices=["meta"])
    dist.init_process_group("cpu:muster,meta:recorder", store=dist.HashStore(), rank=rank, world_size=2)
    for device in "cpu", "meta":
        dist.all_gather(list(torch.ones(2, 1, device=device)), torch.ones(1, device=device))
    assert Recorder.calls == ("meta",)
    dist.destroy_process_group()
print("ok")
