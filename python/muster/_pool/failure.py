"""What a worker does with a task's exception: it reports it, and keeps its frames for `Pool.debug`."""

from __future__ import annotations

import os
from types import FunctionType

from muster import _job
from muster._errors import describe, secondary_kind
from muster._pool import payload
from muster._wire import Body, message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType

_FOLDER = os.path.dirname(__file__)
_WORKER = os.path.join(os.path.dirname(_FOLDER), "worker.py")

kept: list[object] = []  # the last exception and its frames, and then their debugger, until the next task begins


class Interrupted(KeyboardInterrupt):
    """Raised in a task that its driver has given up. `except Exception` does not swallow it."""


def report(error: BaseException, keep: bool = True) -> tuple[bytes, Body]:
    """Note that the task has failed, and return the header and body of its result."""
    for callback in _job.on_task_failure:
        callback()
    frames = _own_frames(error.__traceback__)
    if keep:
        kept[:] = error, frames
    try:
        body = payload.pack(error)
    except Exception:  # the text will have to do
        body = b""
    return message("Result", Error=describe(error, frames), Kind=secondary_kind(error)), body


def is_debugger(function: object) -> bool:
    return type(function) is FunctionType and function.__module__ == "muster._pool.postmortem"


def _own_frames(frames: TracebackType | None) -> TracebackType | None:
    """Without the worker's, which come first."""
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith((_WORKER, _FOLDER + os.sep)):
        frames = frames.tb_next
    return frames
