"""Waiting for another thread, in a way that Ctrl-C always ends."""

from __future__ import annotations

import queue
from typing import TypeVar

from muster._wire import WAKE_SECONDS

T = TypeVar("T")


def next_from(events: queue.SimpleQueue[T]) -> T:
    while True:
        try:
            return events.get(timeout=WAKE_SECONDS)
        except queue.Empty:
            pass
