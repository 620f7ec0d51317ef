"""Torch's collectives, in terms of those of a muster group."""

from __future__ import annotations

import array
import collections
import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from muster._errors import Error, RankDied, Timeout
from muster._group.group import Group
from muster._group.request import Verb
from muster.torch._call import Call, dense, in_progress
from muster.torch._errors import for_torch
from muster.torch._options import options
from muster.torch._sparse import all_reduce_sparse
from muster.torch._work import Work

_Kind = dist.ReduceOp.RedOpType
_OPS = {_Kind.SUM: "sum", _Kind.PRODUCT: "product", _Kind.MIN: "min", _Kind.MAX: "max", _Kind.AVG: "average"}
_LOGICAL_OPS = {_Kind.SUM: "max", _Kind.PRODUCT: "min"}
_BITWISE_OPS = {_Kind.BAND: torch.bitwise_and, _Kind.BOR: torch.bitwise_or, _Kind.BXOR: torch.bitwise_xor}

_DONE = Work(None, [])  # for calls that torch only waits for
_NO_TIME = 1e-9  # a timeout of 0, which the library does not take


def _op(kind: Any, tensor: Tensor) -> str:
    if name := (tensor.dtype is torch.bool and _LOGICAL_OPS.get(kind)) or _OPS.get(kind):
        return name
    raise ValueError(f"the muster backend has no reduction {kind.name}")


def _only(items: Any) -> Any:
    if isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise ValueError(f"the muster backend takes one tensor for each process, not {len(items)}")
    return items[0]


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _are_even(parts: list[Tensor]) -> bool:
    return len({part.numel() for part in parts}) == 1


def _folded(call: Call, kind: Any, result: Tensor) -> Tensor:
    """Room for every member's input to a bitwise reduction, which the library lacks."""
    if result.is_floating_point() or result.is_complex():
        raise TypeError(f"there is no {kind.name} of elements of type {result.dtype}")
    every = result.new_empty((call.group.size, *result.shape))
    call.afterwards(lambda: result.data.copy_(functools.reduce(_BITWISE_OPS[kind], every)))
    return every


def _reduce(call: Call, tensor: Tensor, kind: Any, root: int) -> None:
    is_root = root == call.group.rank
    if kind in _BITWISE_OPS:
        call.add(Verb.GATHER, _folded(call, kind, tensor) if is_root else None, dense(tensor), peer=root)
    else:
        call.add(Verb.REDUCE, call.output(tensor) if is_root else dense(tensor), op=_op(kind, tensor), peer=root)


def _reduce_scatter(call: Call, output: Tensor, input: Tensor, kind: Any) -> None:
    if kind in _BITWISE_OPS:
        call.add(Verb.ALL_TO_ALL, _folded(call, kind, output), dense(input))
    else:
        call.add(Verb.REDUCE_SCATTER, call.output(output), dense(input), _op(kind, output))


def _all_gather(call: Call, parts: list[Tensor], own: Tensor) -> None:
    if _are_even(parts):
        return call.add(Verb.ALL_GATHER, call.outputs(parts), dense(own))
    parts[call.group.rank].data.copy_(own.detach())
    for root, part in enumerate(parts):
        call.add(Verb.BROADCAST, call.output(part), peer=root)


class Collectives:
    """The names and arguments of the methods are torch's. Where its releases differ, both names are here."""

    supports_coalescing = False

    def _adopt(self, group: Group, timeout: timedelta, on_shutdown: Callable[[], None] | None) -> None:
        self.group, self._on_shutdown, self._sequence = group, on_shutdown, 0
        self.set_timeout(timeout)
        self._scalars: collections.deque[Work] = collections.deque(maxlen=256)
        group._settle = functools.partial(in_progress.settle, group)

    def _begin(self, name: str, inputs: list[Tensor], opts: Any) -> Call:
        self._sequence += 1
        asked = opts.timeout.total_seconds()
        return Call(self.group, name, inputs, asked if asked > 0 else self._timeout)

    def _finish(self, call: Call, result: list[Tensor], opts: Any) -> Work:
        if not opts.asyncOp:
            call.run()
            return _DONE
        call.start()
        return Work(call, result)

    def _each(self, items: Any) -> list[Tensor]:
        """A tensor for each member, from such a list or from a list that holds one."""
        parts: list[Tensor] = items if items and isinstance(items[0], Tensor) else _only(items)
        if len(parts) != self.group.size:
            raise ValueError(f"a group of {self.group.size} needs a list of as many tensors, not of {len(parts)}")
        return parts

    def barrier(self, *args: Any, **named: Any) -> Work:
        call = self._begin("barrier", [], opts := options(args, named))
        call.add(Verb.BARRIER)
        return self._finish(call, [], opts)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """As with gloo, only rank 0 keeps the time, and programs know the errors by these words."""
        me, asked = self.group.rank, options((timeout,), {}).timeout.total_seconds()
        seconds = max(asked, _NO_TIME) if me == 0 and asked >= 0 else self._timeout
        self._sequence += 1
        call = Call(self.group, "monitored_barrier", [], seconds)
        call.add(Verb.BARRIER)
        try:
            call.run()
        except Error as error:
            blamed = error.ranks if isinstance(error, Timeout) else [error.rank] if isinstance(error, RankDied) else []
            late = [str(member) for member, rank in enumerate(self.group.ranks) if rank in blamed]
            if me != 0:
                what = f"Rank {me} successfully reached monitoredBarrier, but received errors while waiting for "
                what += "send/recv from rank 0"
            elif asked == 0 or (isinstance(error, Timeout) and not late):
                what = f"Rank 0 timed out in monitoredBarrier after {seconds * 1000:.0f} ms"
            elif late:
                who = f"Ranks {', '.join(late)}" if wait_all_ranks else f"Rank {late[0]}"
                what = f"[Rank 0]: {who} failed to pass monitoredBarrier in {seconds * 1000:.0f} ms"
            else:
                raise
            raise for_torch(error, f"{what}: {error}") from None

    def allreduce(self, tensors: Any, *args: Any, **named: Any) -> Work:
        tensor = _only(tensors)
        work = self.allreduce_coalesced([tensor], *args, **named)
        # DDP's join hands its count of the ranks to C++, whose reference does not keep a Python object alive.
        if work is not _DONE and tensor.numel() == 1:
            self._scalars.append(work)
        return work

    def allreduce_coalesced(self, tensors: list[Tensor], *args: Any, **named: Any) -> Work:
        call = self._begin("all_reduce", tensors, opts := options(args, named))
        kind = opts.reduceOp.op
        for tensor in tensors:
            if tensor.is_sparse:
                all_reduce_sparse(call, tensor, kind)
            elif kind in _BITWISE_OPS:
                call.add(Verb.ALL_GATHER, _folded(call, kind, tensor), dense(tensor))
            else:
                call.add(Verb.ALL_REDUCE, call.output(tensor), None, _op(kind, tensor))
        return self._finish(call, tensors, opts)

    def reduce(self, tensors: Any, *args: Any, **named: Any) -> Work:
        call = self._begin("reduce", [tensor := _only(tensors)], opts := options(args, named))
        _reduce(call, tensor, opts.reduceOp.op, opts.rootRank)
        return self._finish(call, [tensor], opts)

    def broadcast(self, tensors: Any, *args: Any, **named: Any) -> Work:
        call = self._begin("broadcast", [tensor := _only(tensors)], opts := options(args, named))
        root = opts.rootRank
        call.add(Verb.BROADCAST, dense(tensor) if root == self.group.rank else call.output(tensor), peer=root)
        return self._finish(call, [tensor], opts)

    def allgather(self, outputs: Any, inputs: Any, *args: Any, **named: Any) -> Work:
        call = self._begin("all_gather", [own := _only(inputs)], opts := options(args, named))
        _all_gather(call, parts := self._each(outputs), own)
        return self._finish(call, parts, opts)

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], *args: Any, **named: Any) -> Work:
        call = self._begin("all_gather", inputs, opts := options(args, named))
        if len(outputs) != self.group.size or any(len(theirs) != len(inputs) for theirs in outputs):
            raise ValueError(f"the outputs must be {self.group.size} lists, each as long as the list of inputs")
        for own, *parts in zip(inputs, *outputs, strict=True):
            _all_gather(call, parts, own)
        return self._finish(call, [part for theirs in outputs for part in theirs], opts)

    def all_gather_single(self, output: Tensor, input: Tensor, *args: Any, **named: Any) -> Work:
        return self.all_gather_single_coalesced([output], [input], *args, **named)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], *args: Any, **named: Any
    ) -> Work:
        call = self._begin("all_gather", inputs, opts := options(args, named))
        for output, input in zip(outputs, inputs, strict=True):
            call.add(Verb.ALL_GATHER, call.output(output), dense(input))
        return self._finish(call, outputs, opts)

    def gather(self, outputs: Any, inputs: Any, *args: Any, **named: Any) -> Work:
        call = self._begin("gather", [own := _only(inputs)], opts := options(args, named))
        parts = self._each(outputs) if opts.rootRank == self.group.rank else []
        call.add(Verb.GATHER, call.outputs(parts) if parts else None, dense(own), peer=opts.rootRank)
        return self._finish(call, parts, opts)

    def gather_single(self, output: Tensor, input: Tensor, *args: Any, **named: Any) -> Work:
        call = self._begin("gather", [input], opts := options(args, named))
        is_root = opts.rootRank == self.group.rank
        call.add(Verb.GATHER, call.output(output) if is_root else None, dense(input), peer=opts.rootRank)
        return self._finish(call, [output], opts)

    def scatter(self, outputs: Any, inputs: Any, *args: Any, **named: Any) -> Work:
        own, opts = _only(outputs), options(args, named)
        parts = self._each(inputs) if opts.rootRank == self.group.rank else []
        call = self._begin("scatter", parts, opts)
        call.add(Verb.SCATTER, call.output(own), _joined(parts) if parts else None, peer=opts.rootRank)
        return self._finish(call, [own], opts)

    def reduce_scatter(self, outputs: Any, inputs: Any, *args: Any, **named: Any) -> Work:
        call = self._begin("reduce_scatter", parts := self._each(inputs), opts := options(args, named))
        own, kind = _only(outputs), opts.reduceOp.op
        if _are_even(parts):
            _reduce_scatter(call, own, _joined(parts), kind)
        else:
            own.data.copy_(parts[self.group.rank].detach())
            for root, part in enumerate(parts):
                _reduce(call, own if root == self.group.rank else part, kind, root)
        return self._finish(call, [own], opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, *args: Any, **named: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], *args, **named)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], *args: Any, **named: Any
    ) -> Work:
        call = self._begin("reduce_scatter", inputs, opts := options(args, named))
        for output, input in zip(outputs, inputs, strict=True):
            _reduce_scatter(call, output, input, opts.reduceOp.op)
        return self._finish(call, outputs, opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], *args: Any, **named: Any) -> Work:
        call = self._begin("all_to_all", inputs, opts := options(args, named))
        counts = [[tensor.numel() for tensor in self._each(side)] for side in (outputs, inputs)]
        call.add(Verb.ALL_TO_ALL, call.outputs(outputs), _joined(inputs), counts=counts)
        return self._finish(call, outputs, opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], *args: Any, **named: Any
    ) -> Work:
        call = self._begin("all_to_all", [input], opts := options(args, named))
        counts = [[n * t.shape[1:].numel() for n in rows] for t, rows in ((output, output_rows), (input, input_rows))]
        call.add(Verb.ALL_TO_ALL, call.output(output), dense(input), counts=counts)
        return self._finish(call, [output], opts)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def send(self, tensors: list[Tensor], dstRank: int, tag: int = 0) -> Work:
        call = self._message("send", tensors)
        call.add(Verb.SEND, dense(_only(tensors)), peer=dstRank, tag=tag)
        call.start()
        return Work(call, tensors)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int = 0) -> Work:
        call = self._message("recv", tensors)
        call.add(Verb.RECV, call.output(_only(tensors)), peer=srcRank, tag=tag)
        call.start()
        return Work(call, tensors, [srcRank])

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        call, sender = self._message("recvAnySource", tensors), array.array("q", [-1])
        call.add(Verb.RECV_ANY, call.output(_only(tensors)), sender, tag=tag)
        call.start()
        return Work(call, tensors, sender)

    recvAnysource = recv_anysource

    def _message(self, name: str, tensors: list[Tensor]) -> Call:
        self._sequence += 1
        return Call(self.group, name, tensors, self._timeout)

    def _get_sequence_number_for_group(self) -> int:
        return self._sequence

    def _set_sequence_number_for_group(self) -> None:
        """Every member counts from 0, so there is nothing to agree on."""

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = max(timeout.total_seconds(), _NO_TIME)

    _set_default_timeout = set_timeout

    def shutdown(self) -> None:
        in_progress.settle(self.group)
        if self._on_shutdown:
            self._on_shutdown()

    def getBackendName(self) -> str:
        return "muster"
