"""The sum of sparse tensors: each member gathers the entries of all, and adds them up in rank order."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from muster._group.request import Verb
from muster.torch._call import Call


def all_reduce_sparse(call: Call, tensor: Tensor, kind: Any) -> None:
    """It waits for the other members, as only they know how much room their entries need."""
    if kind != dist.ReduceOp.SUM:
        raise ValueError(f"sparse tensors can only be summed, not reduced with {kind.name}")
    own, size = tensor.detach().coalesce(), call.group.size
    outline = torch.tensor([own._nnz(), own.sparse_dim(), *own.shape])
    call.add(Verb.ALL_GATHER, outlines := outline.new_empty((size, len(outline))), outline)
    call.flush()
    if not outlines[:, 1:].eq(outline[1:]).all():
        raise ValueError(f"the members' sparse dimensions or shapes differ: {outlines[:, 1:].tolist()}")
    counts = outlines[:, 0].tolist()

    def gathered(rows: Tensor) -> list[Tensor]:
        padded = rows.new_zeros((max(counts), *rows.shape[1:]))
        padded[: len(rows)] = rows
        call.add(Verb.ALL_GATHER, every := rows.new_empty((size, *padded.shape)), padded)
        return [theirs[:count] for theirs, count in zip(every, counts, strict=True)]

    indices, values = gathered(own.indices().T), gathered(own.values())

    def add_up() -> None:
        total = torch.sparse_coo_tensor(torch.cat(indices).T, torch.cat(values), own.shape, check_invariants=False)
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(total.coalesce())

    call.afterwards(add_up)
