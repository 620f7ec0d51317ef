"""Waking a rank from the groups of an attempt that is over, and dropping them. Torch is used only if it is loaded."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import traceback

from muster import _job
from muster._recovery import gloo

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

WAKE_SECONDS = 0.1  # between calls of `wake`, since one can miss a connection that is just being made


def _c10d() -> Any:
    module = sys.modules.get("torch.distributed.distributed_c10d")
    return module if hasattr(module, "destroy_process_group") else None  # another thread may be importing it


def wake() -> None:
    """Fail the calls of torch's groups, from any thread. muster's own groups hear from the agent."""
    if c10d := _c10d():
        gloo.shut_down_connections()
        if _is_making_a_group():
            gloo.stop_accepting(_job.world_size())
        if any("nccl" in str(backend) for backend in list(c10d._world.pg_backend_config.values())):
            with contextlib.suppress(Exception):  # the rank may be destroying them itself
                c10d._abort_process_group()


def _is_making_a_group() -> bool:
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    return any(frame.f_code.co_name == "_new_process_group_helper" for frame in frames)


def is_from_waking(error: BaseException) -> bool:
    """Whether `wake` can have caused this error."""
    signs = "gloo", "nccl", "process group"
    return isinstance(error, RuntimeError | ValueError) and any(sign in str(error).lower() for sign in signs)


def drop() -> None:
    """Leave the process as if it had never made a group."""
    if c10d := _c10d():
        wake()
        _unhook_ddp()
        if c10d.is_initialized():
            c10d.destroy_process_group()
        c10d._world.group_count = 0  # which names the groups, and which a failed start leaves raised
        _unwrap_excepthook()
    for callback in _job.on_release:
        callback()
    if c10d:
        gc.collect()  # a group's threads and sockets last as long as anything refers to it


def _unhook_ddp() -> None:
    """A DistributedDataParallel that is still referred to would take part in its successor's backward pass."""
    if ddp := getattr(sys.modules.get("torch.nn.parallel"), "DistributedDataParallel", None):
        kinds = [ddp]
        for kind in kinds:
            kinds += kind.__subclasses__()
        for model in gc.get_referrers(*kinds):
            if type(model) in kinds and "reducer" in vars(model):
                model._remove_autograd_hooks()


def _unwrap_excepthook() -> None:
    """Each init_process_group wraps the hook in one that adds a prefix to every line."""
    hook: Any = sys.excepthook
    if getattr(hook, "__name__", "") == "_distributed_excepthook":
        if cell := dict(zip(hook.__code__.co_freevars, hook.__closure__, strict=True)).get("old_hook"):
            sys.excepthook = cell.cell_contents


def begin_attempt(number: int) -> None:
    _job.membership().attempt = number
    os.environ["MUSTER_ATTEMPT"] = os.environ["TORCHELASTIC_RESTART_COUNT"] = str(number)
