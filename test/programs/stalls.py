"""Four ranks that go wrong in the ways that are named on the command line, one after another.

Rank 2 is the cause of each. A file with the name of the scene ends it. Tests find lines by their comments.
"""

import ctypes
import datetime
import os
import sys
import time

import torch
import torch.distributed as dist

RANK = int(os.environ["RANK"])
BACKEND = os.environ.get("BACKEND", "gloo")


def until(name):
    while not os.path.exists(name): time.sleep(0.1)  # pause  # fmt: skip  # noqa: E701


def over(name):
    flag = torch.tensor([os.path.exists(name)], dtype=torch.int32)
    dist.all_reduce(flag)
    return flag.item() > 0


def reduce(group=None, size=4):
    dist.all_reduce(torch.ones(size), group=group)  # reduce


def train(name, delay):
    layers = [torch.nn.Linear(600, 600) for _ in range(2)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), bucket_cap_mb=1)
    print("training", flush=True)
    while not over(name):
        time.sleep(0.1 + delay * (RANK == 2))
        model(torch.ones(2, 600)).sum().backward()


def even():
    train("even", 0)


def straggler():
    train("straggler", 0.5)


def skip():
    modules = set(sys.modules)
    if RANK == 2:
        until("skip")
    reduce()
    assert set(sys.modules) == modules, "being looked at has imported something"


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        if RANK == 2:
            until("loader")
        return index


def loader():
    for _ in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"):  # load
        reduce()


def gil():
    if RANK == 2:
        assert ctypes.PyDLL(None).system(b"while [ ! -e gil ]; do sleep 0.1; done") == 0  # hold
    reduce()


def chain():
    first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
    if RANK == 2:
        until("chain")
    if RANK in (1, 2):
        dist.barrier(second)  # second
    if RANK in (0, 1):
        reduce(first)
    if RANK == 3:
        until("chain")


def anew():
    """The groups have the names of the old ones, and count from 1 again."""
    dist.destroy_process_group()
    dist.init_process_group(BACKEND, store=dist.FileStore(f"store-{scene_number}", 4), rank=RANK, world_size=4)


def mismatch():
    if RANK == 2:
        dist.broadcast(torch.ones(4), 0)  # odd
    reduce()


def larger():
    reduce(size=400 if RANK == 2 else 4)
    until("never")


def timeout():
    """Only rank 0 gives up."""
    group = dist.new_group(timeout=datetime.timedelta(seconds=600 if RANK else 3))
    if RANK == 2:
        until("never")
    reduce(group)


def quiet():
    for _ in range(16):
        time.sleep(0.4)
        reduce()


if BACKEND == "muster":
    import muster.torch  # noqa: F401
dist.init_process_group(BACKEND)
for scene_number, scene in enumerate(sys.argv[1:]):
    if scene != "anew" and sys.argv[scene_number] != "anew":
        dist.barrier()
    print(scene, flush=True)
    globals()[scene]()
