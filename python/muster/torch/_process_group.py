"""A torch process group whose collectives are those of a muster group."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from muster._errors import Error
from muster._group.group import Group
from muster.torch._work import Work, lanes

_Kind = dist.ReduceOp.RedOpType
_OPS = {_Kind.SUM: "sum", _Kind.PRODUCT: "product", _Kind.MIN: "min", _Kind.MAX: "max", _Kind.AVG: "average"}
_LOGICAL_OPS = {_Kind.SUM: "max", _Kind.PRODUCT: "min"}
_BITWISE_OPS = {_Kind.BAND: torch.bitwise_and, _Kind.BOR: torch.bitwise_or, _Kind.BXOR: torch.bitwise_xor}

_DONE = Work(lambda: None, [], None)  # for calls that torch only waits for
_DONE.run()


def _op(kind: Any, tensor: Tensor) -> str:
    if name := (tensor.dtype is torch.bool and _LOGICAL_OPS.get(kind)) or _OPS.get(kind):
        return name
    raise ValueError(f"the muster backend has no reduction {kind.name} for this collective")


def _only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"the muster backend takes one tensor for each process, not {len(items)}")
    return items[0]


def _dense(tensor: Tensor) -> Tensor:
    """The tensor itself, or a copy if its elements are not laid out plainly."""
    if tensor.layout is not torch.strided:
        raise ValueError("the muster backend takes no sparse tensors")
    if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        return tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _fill(tensor: Tensor, collective: Callable[..., None], *args: object, timeout: float) -> None:
    dense = _dense(tensor)
    collective(dense, *args, timeout=timeout)
    if dense is not tensor:
        tensor.data.copy_(dense)


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _fill_each(tensors: list[Tensor], collective: Callable[..., None], *args: object, timeout: float) -> None:
    sizes = [tensor.numel() for tensor in tensors]
    whole = tensors[0].new_empty(sum(sizes))
    collective(whole, *args, timeout=timeout)
    for tensor, part in zip(tensors, whole.split(sizes), strict=True):
        tensor.data.copy_(part.view(tensor.shape))


def _counts(tensor: Tensor, rows: list[int]) -> list[int]:
    return [n * tensor.shape[1:].numel() for n in rows]


class ProcessGroup(dist.ProcessGroup):
    """The names and arguments of the methods are torch's. Where its releases differ, both names are here."""

    supports_coalescing = False

    def __init__(self, group: Group, timeout: timedelta, on_shutdown: Callable[[], None] | None = None) -> None:
        super().__init__(group.rank, group.size)
        self.group = group
        self._timeout, self._on_shutdown = timeout.total_seconds(), on_shutdown
        self._name = self._description = ""
        group._settle = functools.partial(lanes.settle, group)

    def _start(self, call: Callable[[], None], result: list[Tensor], opts: Any, lane: Hashable = None) -> Work:
        if opts is not None and not opts.asyncOp:
            call()
            return _DONE
        work = Work(call, result, lane or self.group)
        lanes.submit(work)
        return work

    def barrier(self, opts: Any = None) -> Work:
        asked = opts.timeout.total_seconds() if opts else 0
        return self._start(lambda: self.group.barrier(asked if asked > 0 else self._timeout), [], opts)

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Work:
        if not isinstance(opts, dist.AllreduceOptions):  # torch's own also takes a bare tensor and a bare op
            op, opts = opts or dist.ReduceOp.SUM, dist.AllreduceOptions()
            opts.reduceOp = op
        return self.allreduce_coalesced([tensors] if isinstance(tensors, Tensor) else [_only(tensors)], opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Work:
        kind = opts.reduceOp.op

        def call() -> None:
            for tensor in tensors:
                if fold := _BITWISE_OPS.get(kind):
                    every = tensor.new_empty((self.group.size, *tensor.shape))
                    self.group.all_gather(every, _dense(tensor), timeout=self._timeout)
                    tensor.data.copy_(functools.reduce(fold, every))
                else:
                    _fill(tensor, self.group.all_reduce, _op(kind, tensor), timeout=self._timeout)

        return self._start(call, tensors, opts)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        args = _only(tensors), self.group.reduce, _op(opts.reduceOp.op, tensors[0]), opts.rootRank
        return self._start(lambda: _fill(*args, timeout=self._timeout), tensors, opts)

    def broadcast(self, tensors: list[Tensor], opts: Any = 0) -> Work:
        if isinstance(opts, int):  # torch's own also takes a bare tensor and a bare root
            root, opts = opts, dist.BroadcastOptions()
            opts.rootRank, tensors = root, [tensors] if isinstance(tensors, Tensor) else tensors
        tensor, root = _only(tensors), opts.rootRank
        if root == self.group.rank:
            return self._start(lambda: self.group.broadcast(_dense(tensor), root, timeout=self._timeout), tensors, opts)
        return self._start(lambda: _fill(tensor, self.group.broadcast, root, timeout=self._timeout), tensors, opts)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        parts, own = _only(outputs), _only(inputs)

        def call() -> None:
            if len({part.numel() for part in parts}) == 1:
                return _fill_each(parts, self.group.all_gather, _dense(own), timeout=self._timeout)
            parts[self.group.rank].data.copy_(own.detach())
            for root, part in enumerate(parts):
                _fill(part, self.group.broadcast, root, timeout=self._timeout)

        return self._start(call, parts, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        def call() -> None:
            for output, input in zip(outputs, inputs, strict=True):
                _fill(output, self.group.all_gather, _dense(input), timeout=self._timeout)

        return self._start(call, outputs, opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        own, root = _only(inputs), opts.rootRank
        if root != self.group.rank:
            return self._start(lambda: self.group.gather(None, _dense(own), root, timeout=self._timeout), [], opts)
        parts = _only(outputs)
        return self._start(
            lambda: _fill_each(parts, self.group.gather, _dense(own), root, timeout=self._timeout), parts, opts
        )

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        root = opts.rootRank
        return self._start(
            lambda: _fill(output, self.group.gather, _dense(input), root, timeout=self._timeout), [output], opts
        )

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        own, root = _only(outputs), opts.rootRank

        def call() -> None:
            whole = _joined(_only(inputs)) if root == self.group.rank else None
            _fill(own, self.group.scatter, whole, root, timeout=self._timeout)

        return self._start(call, outputs, opts)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        own, parts, op = _only(outputs), _only(inputs), _op(opts.reduceOp.op, outputs[0])

        def call() -> None:
            if len({part.numel() for part in parts}) == 1:
                return _fill(own, self.group.reduce_scatter, _joined(parts), op, timeout=self._timeout)
            own.data.copy_(parts[self.group.rank].detach())
            for root, part in enumerate(parts):
                _fill(own if root == self.group.rank else part, self.group.reduce, op, root, timeout=self._timeout)

        return self._start(call, outputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work:
        ops = [_op(opts.reduceOp.op, output) for output in outputs]

        def call() -> None:
            for output, input, op in zip(outputs, inputs, ops, strict=True):
                _fill(output, self.group.reduce_scatter, _dense(input), op, timeout=self._timeout)

        return self._start(call, outputs, opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        counts = [[tensor.numel() for tensor in side] for side in (outputs, inputs)]
        return self._start(
            lambda: _fill_each(outputs, self.group.all_to_all, _joined(inputs), *counts, timeout=self._timeout),
            outputs,
            opts,
        )

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], opts: Any = None
    ) -> Work:
        counts = _counts(output, output_rows), _counts(input, input_rows)
        return self._start(
            lambda: _fill(output, self.group.all_to_all, _dense(input), *counts, timeout=self._timeout), [output], opts
        )

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def send(self, tensors: list[Tensor], to: int, tag: int = 0) -> Work:
        tensor, lane = _only(tensors), (self.group, "to", to, tag)
        return self._start(lambda: self.group.send(_dense(tensor), to, tag, timeout=self._timeout), tensors, None, lane)

    def recv(self, tensors: list[Tensor], source: int, tag: int = 0) -> Work:
        args, lane = (_only(tensors), self.group.recv, source, tag), (self.group, "from", source, tag)
        return self._start(lambda: _fill(*args, timeout=self._timeout), tensors, None, lane)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        raise Error("the muster backend cannot receive from any source: name the rank that sends")

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        lanes.settle(self.group)
        if self._on_shutdown:
            self._on_shutdown()

    # Torch's own group leaves what follows to its backend, and this one has none.

    def _get_backend(self, device: torch.device) -> ProcessGroup:
        return self

    def getBackendName(self) -> str:
        return "muster"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
