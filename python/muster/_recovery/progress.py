"""Whether this rank's state can be trusted. Its step cannot tell: a replacement has one too, and so has a rank whose
source died half way through a copy."""

from __future__ import annotations

import math

from muster import _job
from muster._errors import Error


class StateLost(Error):
    """The ranks cannot be brought to one step, so only a whole restart helps."""


class Progress:
    """A program may spread its state over several calls of `catch_up`, which are told apart by their order."""

    def __init__(self) -> None:
        self.recovered = False  # the present attempt began with a recovery
        self._entered = False
        self._task = 0
        self._call = -1  # the present one, from 0 in each attempt or task
        self._held = math.inf  # this rank holds the state of so many calls
        self._copied_at: int | None = None  # the step of the last copy, unless that is incomplete

    def enter(self, recovered: bool) -> None:
        if recovered and not self._entered:  # this process is a replacement
            self._held = 0
        self._entered, self.recovered, self._call = True, recovered, -1

    def begin(self, step: int) -> bool:
        """Begin a call, and return whether this rank holds its state as of `step`."""
        new_task, self._task = self._task != _job.task, _job.task
        self._call = 0 if new_task else self._call + 1
        if self._copied_at is not None:
            if new_task or step > self._copied_at:  # it has worked on since
                self._held, self._copied_at = math.inf, None
            elif step < self._copied_at:
                return False
        return self._call < self._held

    def copying(self) -> None:
        self._held, self._copied_at = min(self._held, self._call), None

    def copied(self, step: int) -> None:
        self._held, self._copied_at = self._call + 1, step


progress = Progress()
