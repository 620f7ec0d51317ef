"""The C library that holds the collectives, loaded on first use. cmd/libmuster is its source."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import sys
import threading

from muster._errors import Error, from_reply
from muster._limits import check_library

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

PATH = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "libmuster.so")


class Library:
    def __init__(self) -> None:
        if not os.path.exists(PATH):
            raise Error(
                f"collectives need {PATH}, and this muster was built without it: "
                "install it again where there is a C compiler (cc) and glibc"
            )
        check_library()
        # Go's threads inherit this mask, and so take no signal that the program blocks in order to wait for it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._c = ctypes.CDLL(PATH)
        except OSError as error:
            raise Error(f"collectives need a library that cannot be loaded here: {error}") from None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._c.muster_control.argtypes, self._c.muster_control.restype = [ctypes.c_char_p], ctypes.c_void_p
        self._c.muster_task.argtypes, self._c.muster_task.restype = [ctypes.c_uint64], None
        self._free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", ctypes.CDLL(None)))
        make_run = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_ulong)(("muster_python", self._c))
        self.run: Callable[..., bytes | None] = make_run(threading.main_thread().ident)
        self.forked = False
        os.register_at_fork(after_in_child=self._forked)
        if hook := sys.modules.get("_muster_hook"):  # which then tells `muster status` where this rank waits
            with contextlib.suppress(Exception):
                hook.part("watcher").follow_muster()

    def _forked(self) -> None:
        """Go's threads are not in the child, so any call might wait for them for ever."""
        self.forked, self.run = True, _refuse

    def control(self, do: str, **fields: object) -> list[dict[str, Any]]:
        """Make a request, and return the groups of its reply."""
        if self.forked:
            _refuse()
        text = self._c.muster_control(json.dumps({"Do": do, **fields}).encode())
        reply = json.loads(ctypes.string_at(text))
        self._free(text)
        if "Error" in reply:
            raise from_reply(reply["Error"])
        return list(reply.get("Groups", ()))

    def announce(self, task: int) -> None:
        if not self.forked:
            self._c.muster_task(task)


def _refuse(*_: object) -> None:
    raise Error(
        "collectives do not work in a process that was forked after its parent had used them: "
        "fork earlier, or use multiprocessing's spawn or forkserver"
    )
