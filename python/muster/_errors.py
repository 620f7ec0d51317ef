"""The errors that muster raises. Each can be pickled, since tasks raise them too."""

from __future__ import annotations

from collections.abc import Iterable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType
    from typing import Any

_MAX_TRACEBACK = 64 << 10


class Error(Exception):
    """The base of all of muster's errors."""

    __module__ = "muster"
    _kind = ""  # the protocol's, if it tells only of another rank's trouble


class TaskError(Error):
    """A task raised on `rank`. The text has its traceback, and `__cause__` is the exception itself."""

    __module__ = "muster"

    def __init__(self, message: str, rank: int = -1) -> None:
        super().__init__(message)
        self.rank: int = rank


class RankDied(Error):
    """A call needed `rank`, which has died or left. `exit_code` is as a shell shows it: 137 for SIGKILL."""

    __module__ = "muster"
    _kind = "rank_died"

    def __init__(self, message: str, rank: int = -1, exit_code: int = 0) -> None:
        super().__init__(message)
        self.rank: int = rank
        self.exit_code: int = exit_code


class Timeout(Error, TimeoutError):
    """Time ran out while `ranks` were still busy or missing."""

    __module__ = "muster"

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: list[int] = list(ranks)


def from_reply(fields: dict[str, Any]) -> Error:
    """The exception for an Error message of the protocol."""
    if fields["Kind"] == "rank_died":
        return RankDied(fields["Message"], fields["Rank"], fields["ExitCode"])
    if fields["Kind"] == "timeout":
        return Timeout(fields["Message"], fields.get("Ranks") or ())
    error = Error(fields["Message"])
    if fields["Kind"] == "aborted":
        error._kind = "aborted"
    return error


def secondary_kind(error: BaseException) -> str:
    """The protocol's kind for an error that only tells of another rank's death or failure, and else nothing."""
    return error._kind if isinstance(error, Error) else ""


def describe(error: BaseException, frames: TracebackType | None) -> str:
    """The traceback as Python prints it, cut to a size that fits a message."""
    import traceback

    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    if len(text) <= _MAX_TRACEBACK:
        return text
    first_line = traceback.format_exception_only(type(error), error)[0][:200].partition("\n")[0]
    at = max(0, text.rfind(first_line))
    return _abridge(text[:at]) + _abridge(text[at:])


def _abridge(half: str) -> str:
    kept = _MAX_TRACEBACK // 4
    return half if len(half) <= 2 * kept else f"{half[:kept]}\n...\n{half[-kept:]}"
