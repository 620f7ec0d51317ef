"""pdb in the frames of a task that has raised.

Each command is a task, and the driver reads them with `input`. So it works wherever that does, in a notebook too,
and the pool serves on while the prompt waits.
"""

from __future__ import annotations

import contextlib
import io
import pdb
import sys
from collections.abc import Callable
from typing import Any

from muster._pool import failure


def converse(rank: int, ask: Callable[[str | None], tuple[str, bool]]) -> None:
    """The driver's end. `ask` runs `command` on the rank."""
    text, over = ask(None)
    print(text, end="")
    while not over:
        try:
            text, over = ask(input(f"(Pdb rank {rank}) "))
        except EOFError:
            text, over = "\n", True
        print(text, end="")


def command(line: str | None) -> tuple[str, bool] | None:
    """A task: what pdb says to a line, or at first to None, and whether it is done. None if the frames are gone."""
    if not failure.kept:
        return None
    if line is None:
        failure.kept[2:] = [_Debugger(*failure.kept[:2])]
    debugger = failure.kept[-1]
    return debugger.execute(line) if isinstance(debugger, _Debugger) else None


class _Debugger(pdb.Pdb):
    def __init__(self, error: Any, frames: Any) -> None:
        self._text = io.StringIO()
        super().__init__(stdin=io.StringIO(), stdout=self._text, nosigint=True, readrc=False)
        self.reset()
        self.setup(None, frames)
        self.message(f"{type(error).__name__}: {error}")
        self.print_stack_entry(self.stack[self.curindex])

    def execute(self, line: str | None) -> tuple[str, bool]:
        over, tracer = False, sys.gettrace()
        try:
            if line is not None:
                self.cmdqueue.append(line)
            with contextlib.redirect_stdout(self._text):
                while self.cmdqueue and not over:
                    over = bool(self.onecmd(self.precmd(self.cmdqueue.pop(0))))
        except pdb.Restart:
            self.error("a task that has ended cannot be run again")
        finally:
            sys.settrace(tracer)
        text = self._text.getvalue()
        self._text.seek(0)
        self._text.truncate()
        return text, over
