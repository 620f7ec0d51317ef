"""muster's errors as torch's too, so that a handler for either kind catches them."""

from __future__ import annotations

import torch.distributed as dist

from muster import _errors


class Error(_errors.Error, dist.DistBackendError):
    pass


class RankDied(_errors.RankDied, Error, dist.DistNetworkError):
    pass


class Timeout(_errors.Timeout, Error):
    pass


def for_torch(error: _errors.Error, message: str) -> Error:
    """An error of the same kind and with the same fields."""
    kind = RankDied if isinstance(error, _errors.RankDied) else Timeout if isinstance(error, _errors.Timeout) else Error
    made = kind(message)
    made.__dict__.update(error.__dict__)
    return made
