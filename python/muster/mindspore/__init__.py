"""MindSpore beside PyTorch in one process, with or without a launcher."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from muster._errors import Error
from muster.mindspore import _exit_order, _scheduler
from muster.mindspore._rendezvous import rendezvous

__all__ = ["init"]

_HOST_KEY = "muster/mindspore/host"
_PORT_KEY = "muster/mindspore/port"


def init(rank: int, size: int, local_rank: int, address: str, groups: Mapping[str, Any] | None = None) -> None:
    """Make this process a worker of a MindSpore cluster, on device `local_rank`. Every rank calls it.

    `address` is "tcp://host:port" on rank 0's machine, and may be the one that torch was initialised with. Unless a
    launcher has set MS_ROLE, rank 0 starts the scheduler, which ends when rank 0 does. So at an ordinary exit,
    rank 0 gives the others up to 30 seconds to go first.

    Each of torch's process `groups` gets a twin of that name in MindSpore. On Ascend the twin adopts torch's
    communicator.
    """
    if not 0 <= rank < size:
        raise ValueError(f"there is no rank {rank} in a world of {size}")
    host = _host_of(address)
    members = {name: _members(name, group) for name, group in (groups or {}).items()}
    if not os.environ.get("MS_ROLE"):
        _form_cluster(rank, size, local_rank, host, address)
    elif os.environ["MS_ROLE"] == "MS_WORKER":
        _check_launcher(rank, size)

    import mindspore
    from mindspore import communication

    target = mindspore.get_current_device().device_target
    mindspore.set_device(target, 0 if target == "CPU" else local_rank)
    communication.init()
    for name, group in (groups or {}).items():
        communication.create_group(name, members[name], _adopt_hccl(group, local_rank) if target == "Ascend" else None)


def _host_of(address: str) -> str:
    try:
        parts = urlsplit(address if "://" in address else f"tcp://{address}")
        if parts.scheme == "tcp" and parts.hostname and parts.port:
            return parts.hostname
    except ValueError:
        pass
    raise ValueError(f"the address must have the form tcp://host:port, not {address!r}")


def _members(name: str, group: Any) -> list[int]:
    import torch.distributed

    if not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(f"groups[{name!r}] must be a torch process group that this rank is in, not {group!r}")
    return list(torch.distributed.get_process_group_ranks(group))


def _check_launcher(rank: int, size: int) -> None:
    """A cluster of another shape would wait half an hour for workers that never come."""
    for name, value in (("MS_WORKER_NUM", size), ("MS_NODE_ID", rank)):
        if (given := os.environ.get(name, "")).isdigit() and int(given) != value:
            raise Error(f"this is rank {rank} of {size}, but the launcher that set MS_ROLE also set {name}={given}")


def _form_cluster(rank: int, size: int, local_rank: int, host: str, address: str) -> None:
    """Have rank 0 start the scheduler, and set the variables that lead to it."""
    with rendezvous(rank, size, address) as store:
        # MindSpore wants a number. On its own machine, a host's name often stands for a loopback address.
        if rank == size - 1:
            store.set(_HOST_KEY, _resolve(host))
        host = store.get(_HOST_KEY).decode()
        cluster = {"MS_SCHED_HOST": host, "MS_WORKER_NUM": str(size), "RANK_SIZE": str(size)}
        if rank == 0:
            try:
                store.set(_PORT_KEY, str(_scheduler.start(host, cluster)))
            except Error as error:
                store.set(_PORT_KEY, str(error))
        port = store.get(_PORT_KEY).decode()
        if port.isdigit():  # a worker that outlives the scheduler kills itself, even on its way out
            _exit_order.arrange(store, rank, size, host, _scheduler.family(host))
    if not port.isdigit():
        raise Error(port)
    os.environ.update(cluster, MS_SCHED_PORT=port, MS_ROLE="MS_WORKER")
    os.environ.update(MS_NODE_ID=str(rank), RANK_ID=str(rank), DEVICE_ID=str(local_rank))
    os.environ.setdefault("MS_WORKER_IP", _own_address(host, int(port)))


def _resolve(host: str) -> str:
    try:
        found = socket.getaddrinfo(host, None)
    except OSError as error:
        raise Error(f"cannot find the host {host!r}: {error.strerror}") from None
    ip = str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])  # only Ascend can use IPv6
    return "127.0.0.1" if ip in ("0.0.0.0", "::") else ip


def _own_address(host: str, port: int) -> str:
    with socket.socket(_scheduler.family(host), socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))  # it chooses a route, and sends nothing
        return str(probe.getsockname()[0])


def _adopt_hccl(group: Any, device: int) -> Any:
    """Options for a group that shares torch's communicator. A second one would take device memory."""
    import torch
    from mindspore._c_expression import GroupOptions

    options = GroupOptions()
    options.hccl_config = {"hccl_comm": group._get_backend(torch.device("npu")).get_hccl_comm(device)}
    return options
