"""Importing this registers the torch.distributed backend "muster", for CPU tensors."""

from __future__ import annotations

import os
import socket
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import muster
from muster import _job
from muster.torch._process_group import ProcessGroup

__all__ = ["group_of", "process_group"]


def group_of(process_group: dist.ProcessGroup | None = None) -> muster.Group:
    """The muster group behind a process group of this backend, or behind the default one."""
    chosen = c10d._get_default_group() if process_group is None else process_group
    if not isinstance(chosen, ProcessGroup):
        raise TypeError(f"this rank is not in that process group, or its backend is not muster: {chosen!r}")
    return chosen.group


def process_group(group: muster.Group) -> dist.ProcessGroup:
    """The process group of a muster group. It waits for no other rank.

    If torch has no default process group yet, the world becomes that.
    """
    if not dist.is_initialized():
        dist.init_process_group("muster", store=dist.HashStore(), rank=muster.rank(), world_size=muster.world_size())
    for known in c10d._world.pg_map:
        if isinstance(known, ProcessGroup) and known.group is group:
            return known
    # dist.new_group would sort the ranks, and must be called by those outside the group too.
    ranks, name = list(group.ranks), f"muster:{group.name}:{','.join(map(str, group.ranks))}"
    made, _ = c10d._new_process_group_helper(
        group.size, group.rank, ranks, "muster", dist.HashStore(), name, group, dist.default_pg_timeout
    )
    c10d._world.pg_group_ranks[made] = {rank: position for position, rank in enumerate(ranks)}
    return made


def _create(options: Any, given: object) -> ProcessGroup:
    ranks = options.global_ranks_in_group
    if not ranks:
        return _create_default(options)
    _check_place(dist.get_rank(), dist.get_world_size())
    if isinstance(given, muster.Group):
        return ProcessGroup(given, options.timeout)
    group = muster.world().subgroup(f"torch:{options.group_id}", ranks)
    assert group  # torch asks members only
    return ProcessGroup(group, options.timeout, group.close)


def _create_default(options: Any) -> ProcessGroup:
    rank, size = options.group_rank, options.group_size
    member = _job.find_membership()
    # The children of a job's only rank inherit its place, though they may form a world of their own.
    if member and not (member.inherited and member.size == 1 < size):
        _check_place(rank, size)
        return ProcessGroup(muster.world(), options.timeout)
    _join(options.store, rank, size, options.timeout.total_seconds())
    return ProcessGroup(muster.world(), options.timeout, muster.release)


def _check_place(rank: int, size: int) -> None:
    if (rank, size) != (muster.rank(), muster.world_size()):
        raise muster.Error(
            f"torch takes this process for rank {rank} of {size}, but it is muster's rank {muster.rank()} of "
            f"{muster.world_size()}; for some of the ranks, use new_group or muster.torch.process_group"
        )


def _join(store: dist.Store, rank: int, size: int, timeout: float) -> None:
    """Form a world where muster is not the launcher. Torch's store carries the address of the meeting point."""
    # The store may outlive a process group, so each round has a key of its own.
    key = f"muster/address/{store.add(f'muster/rounds/{rank}', 1)}"
    with socket.socket() as holder:
        if rank == 0:
            holder.bind(("", 0))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # lets the agent, and only it, listen there
            store.set(key, f"{_own_host(store)}:{holder.getsockname()[1]}")
        muster.init(rank, size, store.get(key).decode(), timeout)


def _own_host(store: dist.Store) -> str:
    """Rank 0's name for the others: where they found the store, if it has a host."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    host = getattr(store, "host", None) or os.environ.get("MASTER_ADDR") or socket.gethostname()
    return f"[{host}]" if ":" in host else host


dist.Backend.register_backend("muster", _create, extended_api=True, devices=["cpu"])
