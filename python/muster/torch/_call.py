"""One call of the torch backend: the library's requests, and the copies that go before and after them."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from muster import _job
from muster._errors import Error, Timeout
from muster._group.group import Group
from muster._group.request import Request, Verb
from muster.torch._errors import for_torch
from muster.torch._lanes import lanes


def dense(tensor: Tensor) -> Tensor:
    """The tensor itself, or a copy if its elements are not laid out plainly."""
    if tensor.layout is not torch.strided:
        raise ValueError("the muster backend takes sparse tensors only in all_reduce, and only in the COO layout")
    if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        return tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)


class Call:
    """It is put together with `add` and `afterwards`, and then either run or started."""

    def __init__(self, group: Group, name: str, inputs: list[Tensor], timeout: float) -> None:
        self.group, self.timeout, self.is_message = group, timeout, False
        self.error: Exception | None = None
        self.ended = False
        self._requests: list[Request] = []
        self._last_steps: list[Callable[[], object]] = []
        self._profile = None
        if torch.autograd._profiler_enabled():
            self._profile = torch.autograd._record_function_with_args_enter(f"muster:{name}", *inputs)

    def add(self, verb: Verb, *args: Any, **options: Any) -> None:
        self._requests.append(Request(self.group, verb, *args, **options))
        self.is_message = verb >= Verb.SEND

    def afterwards(self, step: Callable[[], object]) -> None:
        self._last_steps.append(step)

    def output(self, tensor: Tensor) -> Tensor:
        """A dense tensor with the same elements, whose new ones this gets in the end."""
        plain = dense(tensor)
        if plain is not tensor:
            self.afterwards(lambda: tensor.data.copy_(plain))
        return plain

    def outputs(self, tensors: list[Tensor]) -> Tensor:
        """One tensor whose parts these get in the end."""
        sizes = [tensor.numel() for tensor in tensors]
        whole = tensors[0].new_empty(sum(sizes))
        if any(tensor.dtype != whole.dtype for tensor in tensors):
            raise TypeError("the tensors of a list must have one type")

        def hand_out() -> None:
            for tensor, part in zip(tensors, whole.split(sizes), strict=True):
                tensor.data.copy_(part.view(tensor.shape))

        self.afterwards(hand_out)
        return whole

    def flush(self) -> None:
        """Make the requests that have been added so far, on this thread."""
        try:
            for request in self._requests:
                request.run(self.timeout)
        except Error as error:
            self._end(error)
            raise self.error or error from None
        self._requests.clear()

    def run(self) -> None:
        self.flush()
        self._end(None)
        if self.error:
            raise self.error

    def start(self) -> None:
        if not self.is_message and lanes.is_inside(self.group):  # a callback may wait for its future, behind itself
            try:
                return self.run()
            except Error:
                return  # which is in self.error
        _job.check_turn()
        self._task, self._ending = _job.task, threading.Lock()
        self._started: threading.Event | None = None
        if not self.is_message and lanes.is_busy(self.group):
            self._started = threading.Event()
            lanes.add(self.group, self._start_in_lane)
        else:
            try:
                self._start()
            except Error as error:
                return self._end(error)
        in_progress.add(self)

    def _start(self) -> None:
        for request in self._requests:
            request.start(self.timeout)

    def _start_in_lane(self) -> None:
        assert self._started
        if _job.task == self._task:
            self._start()
        else:  # it would meet the next task's calls
            self._end(Error("the task that queued this call ended before its turn"))
        self._started.set()

    def wait(self, timeout: float = math.inf) -> bool:
        """Return whether the call has ended, with or without `error`. Any thread may ask."""
        if self.ended:
            return True
        deadline = time.monotonic() + timeout
        if self._started and not self._started.wait(None if timeout == math.inf else timeout):
            return False
        requests = self._requests
        if not all(request.wait(deadline - time.monotonic()) for request in requests):
            return False
        with self._ending:
            if not self.ended:
                self._end(next((request.error for request in requests if request.error), None))
        in_progress.discard(self)
        return True

    def _end(self, error: Error | None) -> None:
        if isinstance(error, Timeout):
            self.error = for_torch(error, f"{error} (the timeout is {self.timeout:g} s)")
        elif error:
            self.error = for_torch(error, str(error))
        else:
            try:
                for step in self._last_steps:
                    step()
            except Exception as failure:
                self.error = failure
        if self._profile is not None:
            torch.autograd._record_function_with_args_exit(self._profile)
        self._requests, self._last_steps, self._profile, self.ended = [], [], None, True


class InProgress:
    """The calls that have been started. It ends those that nobody waits for, which frees their tensors."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._calls: dict[Call, None] = {}  # in the order of their starting
        self._look_at = 1

    def add(self, call: Call) -> None:
        if len(self._calls) >= self._look_at:
            for earlier in list(self._calls):
                if earlier.wait(0):
                    self.discard(earlier)
            self._look_at = 2 * len(self._calls) + 1  # so that looking costs the same for each call, on average
        self._calls[call] = None

    def discard(self, call: Call) -> None:
        self._calls.pop(call, None)
        if not self._calls:
            self._look_at = 1

    def settle(self, group: Group) -> None:
        """Wait for the group's collectives, and for their futures' callbacks."""
        if self._calls or lanes.is_busy(group):
            if lanes.is_inside(group):  # the others are behind this callback, or the library keeps their order
                return
            lanes.settle(group)
            for call in list(self._calls):
                if call.group is group and not call.is_message:
                    call.wait()
                    self.discard(call)


in_progress = InProgress()
os.register_at_fork(after_in_child=in_progress.reset)
