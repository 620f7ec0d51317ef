"""What a call is given besides its tensors."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch.distributed as dist


class Options:
    """Torch's own groups take an object of options or, for short, a root, an op and a timeout."""

    def __init__(self, *short: Any, **named: Any) -> None:
        self.rootRank, self.reduceOp, self.timeout = 0, dist.ReduceOp(dist.ReduceOp.SUM), timedelta(seconds=-1)
        self.asyncOp = True
        for value in (*short, *named.values()):
            if isinstance(value, int):
                self.rootRank = value
            elif isinstance(value, timedelta):
                self.timeout = value
            elif isinstance(value, dist.ReduceOp.RedOpType):
                self.reduceOp = dist.ReduceOp(value)
            elif type(value) is dist.ReduceOp:
                self.reduceOp = value
            elif value is not None:
                raise TypeError(f"expected options, a root, an op or a timeout, not {type(value).__name__}")


def options(given: tuple[Any, ...], named: dict[str, Any]) -> Any:
    first = given[0] if given else named.get("opts")
    return first if hasattr(first, "asyncOp") else Options(*given, **named)
