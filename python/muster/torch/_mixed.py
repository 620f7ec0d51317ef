"""The backend beside another in one process group, as with "cpu:muster,cuda:nccl"."""

from __future__ import annotations

import types
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native
from torch.distributed import distributed_c10d as c10d

from muster._group.group import Group
from muster.torch._collectives import Collectives
from muster.torch._process_group import ProcessGroup

# Where Backend cannot be subclassed, it has only the stand-in for a constructor that pybind gives every class.
BACKENDS_IN_PYTHON = not isinstance(native.Backend.__init__, types.WrapperDescriptorType)


class Backend(Collectives, native.Backend):
    """Where torch takes a backend in Python, it keeps its own group, and muster sees no other device's calls."""

    supports_splitting = True

    def __init__(self, group: Group, timeout: timedelta, on_shutdown: Callable[[], None] | None) -> None:
        native.Backend.__init__(self, group.rank, group.size)
        self._adopt(group, timeout, on_shutdown)

    @property
    def options(self) -> Any:
        return native.Backend.Options("muster", timedelta(seconds=self._timeout))

    def split(self, store: dist.Store, ranks: list[int], options: Any) -> Backend:
        """DeviceMesh makes its groups this way, where the parent is bound to a GPU."""
        part = self.group.subgroup(f"torch:{options.group_name}", ranks)
        if not part:  # torch has no way for a backend in Python to decline
            raise ValueError("with the muster backend, split_group must put every rank in a group: use new_group")
        return Backend(part, options._timeout, part.close)


class ForwardingGroup(ProcessGroup):
    """An older torch takes a group in Python only in place of its own, so this passes on the other devices' calls."""

    def add_devices(self, backends: dict[str, str], options: Any, given: object, device_id: Any) -> None:
        name = options.group_id
        self._others, _ = c10d._new_process_group_helper(
            options.group_size,
            options.group_rank,
            options.global_ranks_in_group,
            ",".join(f"{device}:{backend}" for device, backend in backends.items()),
            options.store,
            name,
            given,
            options.timeout,
            device_id=device_id,
        )
        self._devices = [torch.device(device) for device in backends]
        if device_id:
            self.bound_device_id = device_id
        # Torch is to know only this group, under the same name.
        world = c10d._world
        for table in world.pg_map, world.pg_names, world.pg_backend_config:
            del table[self._others]
        for tag in "", world.pg_to_tag.pop(self._others):
            world.tags_to_pg[tag].remove(self._others)
        c10d._unregister_process_group(name)

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), *self._devices]

    def _get_backend(self, device: torch.device) -> Any:
        return self if device.type == "cpu" else self._others._get_backend(device)

    get_backend = _get_backend

    def _start_coalescing(self, device: torch.device) -> None:
        self._others._start_coalescing(device)

    def _end_coalescing(self, device: torch.device) -> Any:
        return self._others._end_coalescing(device)

    def barrier(self, *args: Any, **named: Any) -> Any:
        device = getattr(args[0] if args else named.get("opts"), "device", None)
        barrier = self._others.barrier if device and device.type != "cpu" else super().barrier
        return barrier(*args, **named)

    def abort(self) -> None:
        self._others.abort()

    def shutdown(self) -> None:
        self._others.shutdown()
        super().shutdown()


def _device(arguments: Any) -> torch.device | None:
    """That of the first tensor, however deep in lists."""
    if isinstance(arguments, list | tuple):
        return next(filter(None, map(_device, arguments)), None)
    return arguments.device if isinstance(arguments, torch.Tensor) else None


def _by_device(name: str) -> Callable[..., Any]:
    def method(self: ForwardingGroup, *args: Any, **named: Any) -> Any:
        device = _device([*args, *named.values()])
        if device and device.type != "cpu":
            return getattr(self._others, name)(*args, **named)
        return getattr(Collectives, name)(self, *args, **named)

    return method


for _name in vars(Collectives):
    if _name.lstrip("_").startswith(("all", "broadcast", "gather", "recv", "reduce", "scatter", "send")):
        setattr(ForwardingGroup, _name, _by_device(_name))
