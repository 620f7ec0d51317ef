"""Importing this registers the torch.distributed backend "muster", for CPU tensors."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import muster
from muster import _job
from muster.torch._collectives import Collectives
from muster.torch._mixed import BACKENDS_IN_PYTHON, Backend, ForwardingGroup
from muster.torch._process_group import ProcessGroup

__all__ = ["group_of", "process_group"]


def group_of(process_group: dist.ProcessGroup | None = None) -> muster.Group:
    """The muster group behind a process group of this backend, or behind the default one."""
    chosen = c10d._get_default_group() if process_group is None else process_group
    if group := _behind(chosen):
        return group
    raise TypeError(f"this rank is not in that process group, or its backend is not muster: {chosen!r}")


def _behind(process_group: Any) -> muster.Group | None:
    cpu = torch.device("cpu")
    backend = process_group._get_backend(cpu) if cpu in getattr(process_group, "_device_types", ()) else None
    backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    return backend.group if isinstance(backend, Collectives) else None


def process_group(group: muster.Group) -> dist.ProcessGroup:
    """The process group of a muster group. It waits for no other rank.

    If torch has no default process group yet, the world becomes that.
    """
    if not dist.is_initialized():
        dist.init_process_group("muster", store=dist.HashStore(), rank=muster.rank(), world_size=muster.world_size())
    for known in c10d._world.pg_map:
        if _behind(known) is group:
            return known
    name = f"muster:{group.name}:{','.join(map(str, group.ranks))}"
    while name in c10d._world.pg_names.values():  # that of a group which has been closed
        name += "+"
    # dist.new_group would sort the ranks, and must be called by those outside the group too. The helper only looks for
    # this rank in the list, whose number in the group's own world may be another.
    made, _ = c10d._new_process_group_helper(
        group.size, group.rank, [dist.get_rank()], "muster", dist.HashStore(), name, group, dist.default_pg_timeout
    )
    c10d._world.pg_group_ranks[made] = {rank: position for position, rank in enumerate(group.ranks)}
    return made


def _create(options: Any, given: object) -> Collectives:
    # Torch does not tell a backend what else the group is to have, but its caller's variables do.
    caller = sys._getframe(1).f_locals
    backends = caller["backend_config"].get_device_backend_map() if "backend_config" in caller else {}
    others = {device: backend for device, backend in backends.items() if backend != "muster"}
    group, on_shutdown = (given, None) if isinstance(given, muster.Group) else _find_group(options)
    if not others:
        return ProcessGroup(group, options.store, options.timeout, on_shutdown)
    if BACKENDS_IN_PYTHON:
        return Backend(group, options.timeout, on_shutdown)
    made = ForwardingGroup(group, options.store, options.timeout, on_shutdown)
    made.add_devices(others, options, given, caller.get("device_id"))
    return made


def _find_group(options: Any) -> tuple[muster.Group, Callable[[], None] | None]:
    """The group that torch asks for, and what undoes its making."""
    if ranks := options.global_ranks_in_group:
        _check_place(dist.get_rank(), dist.get_world_size())
        group = muster.world().subgroup(f"torch:{options.group_id}", ranks)
        assert group  # torch asks members only
        return group, group.close
    rank, size = options.group_rank, options.group_size
    member = _job.find_membership()
    # The children of a job's only rank inherit its place, though they may form a world of their own.
    if member and not (member.inherited and member.size == 1 < size):
        _check_place(rank, size)
        return muster.world(), None
    _join(options.store, rank, size, options.timeout.total_seconds())
    return muster.world(), muster.release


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


def _register() -> None:
    """Also the package's entry point, by which a torch that knows of those finds the backend without an import."""
    dist.Backend.register_backend("muster", _create, extended_api=True, devices=["cpu"])


_register()
