"""The handle that torch gets for a call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from muster.torch._call import Call
from muster.torch._errors import Timeout
from muster.torch._lanes import lanes


class Work(dist.Work):
    """The tensors are its result. Without a call, it has nothing left to do."""

    def __init__(self, call: Call | None, tensors: list[torch.Tensor], sender: Sequence[int] = ()) -> None:
        super().__init__()
        self._call, self._tensors, self._sender = call, tensors, sender

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else math.inf
        if self._call and not self._call.wait(seconds):
            raise Timeout(f"Timed out waiting for a call, which is still in progress (the timeout is {seconds:g} s)")
        self.result()
        return True

    def is_completed(self) -> bool:
        return not self._call or self._call.wait(0)

    def exception(self) -> Exception | None:
        return self._call.error if self._call and self.is_completed() else None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        if error := self.exception():
            raise error
        return self._tensors

    def get_future(self) -> Any:
        call, ended = self._call, torch.futures.Future()
        future = ended.then(lambda _: self.result())  # an error that is raised here reaches torch's C++ too
        if call and not call.wait(0):
            lanes.add(call if call.is_message else call.group, lambda: ended.set_result(call.wait()))
        else:
            ended.set_result(True)
        return future

    def _source_rank(self) -> int:
        if not self._sender:
            raise ValueError("only a receive has a source rank")
        return self._sender[0]

    source_rank = _source_rank
