"""The worker's end of `Pool.map`: tasks that each call a function on a batch of items."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import Any

from muster._pool import failure, payload

# A batch that takes longer is cut short, so that other ranks can share the rest.
_MAX_SECONDS = 0.05

# The results, the seconds that they took, and the header and body that report the next item's exception.
Outcome = tuple[list[Any], float, tuple[bytes, bytes] | None]


def run(function: Callable[[Any], Any], items: list[Any]) -> Outcome:
    results: list[Any] = []
    append, clock = results.append, time.monotonic
    began = clock()
    deadline = began + _MAX_SECONDS
    try:
        for item in items:
            append(function(item))
            if clock() > deadline:
                break
    except Exception as error:
        if not results:
            raise
        header, body = failure.report(error)
        return results, clock() - began, (header, bytes(payload.read(body)))
    return results, clock() - began, None


async def run_async(function: Callable[[Any], Awaitable[Any]], items: list[Any]) -> Outcome:
    """It claims to be slow, so that each batch is one item and they all overlap."""
    return [await function(item) for item in items], float("inf"), None
