"""muster's hook, which Python runs at its start. It stays in sys.modules as _muster_hook.

Every rank compiles this file, in any version of Python 3, so it is short and imports only what is loaded already.
The rest is in parts/, and is loaded when it is needed. Nothing here may print or raise.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FOLDER = os.path.dirname(__file__)


def part(name: str) -> "Any":
    """Returns the module parts/NAME.py."""
    key = "_muster_hook_" + name
    if key not in sys.modules:
        from importlib.machinery import SourceFileLoader

        module = type(sys)(key)
        SourceFileLoader(key, os.path.join(FOLDER, "parts", name + ".py")).exec_module(module)
        sys.modules[key] = module
    return sys.modules[key]


class _Breakpoint:
    # A property, so that the hook is called from C, and takes the program's frame for its caller.
    __call__ = property(lambda _: part("debugger").choose_hook())


def _catch_breakpoints() -> None:
    if sys.breakpointhook is sys.__breakpointhook__:
        sys.breakpointhook = _Breakpoint()


def enter_rank() -> None:
    """Sets up this process as a rank. A rank that is forked from a warm parent calls it after the fork."""
    for step in (_catch_breakpoints,):
        try:
            step()
        except Exception:
            pass


def _leave_path() -> None:
    entries = os.environ.get("PYTHONPATH", "").split(":")
    at = sys.path.index(FOLDER)
    del sys.path[at]
    sys.path_importer_cache.pop(FOLDER, None)
    if entries == [FOLDER + "/"]:
        del os.environ["PYTHONPATH"]
        return
    # There was no path, and a script has written $PYTHONPATH:more. The empty entry would have meant this folder.
    if FOLDER + "/" in entries and os.getcwd() not in sys.path[:at]:
        sys.path[at:] = [os.getcwd()] + [entry for entry in sys.path[at:] if entry != os.getcwd()]
    os.environ["PYTHONPATH"] = ":".join("" if e == FOLDER + "/" else e for e in entries if e != FOLDER)


sys.modules["_muster_hook"] = sys.modules.pop(__name__)
try:
    _leave_path()
except (OSError, ValueError):
    pass
if "MUSTER_RANK" in os.environ:  # a warm parent has none
    enter_rank()
# The user's own. If there is none, Python takes the ImportError to mean just that.
__import__("sitecustomize")
