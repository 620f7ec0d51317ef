"""The backend as a whole process group, which torch's Python code calls directly."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from muster._group.group import Group
from muster.torch._collectives import Collectives


class ProcessGroup(Collectives, dist.ProcessGroup):
    def __init__(
        self, group: Group, store: dist.Store, timeout: timedelta, on_shutdown: Callable[[], None] | None
    ) -> None:
        dist.ProcessGroup.__init__(self, group.rank, group.size)
        self._adopt(group, timeout, on_shutdown)
        self._store, self._name, self._description = store, "", ""

    # Torch's own group leaves what follows to its backends, and this one is its own.

    @property
    def _device_types(self) -> list[torch.device]:
        # While it makes a group, torch takes any device as a sign of a backend in C++, for its flight recorder.
        return [torch.device("cpu")] if self in c10d._world.pg_names else []

    def _get_backend(self, device: torch.device) -> ProcessGroup:
        return self

    get_backend = _get_backend

    def get_group_store(self) -> dist.Store:
        return self._store

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
