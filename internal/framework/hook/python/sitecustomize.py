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
DUMP_STACKS = 60  # a real-time signal that nothing else is known to use
pid, rank = 0, ""  # of the rank, which a forked child is not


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
    global pid, rank
    pid, rank = os.getpid(), os.environ.get("MUSTER_RANK", "")
    for step in (_catch_breakpoints, _offer_stacks, _await_torch):
        try:
            step()
        except Exception:
            pass


def _offer_stacks() -> None:
    """On a signal, faulthandler writes all stacks, without the GIL, to a file that the agent opens through /proc."""
    import faulthandler

    signal = __import__("_signal")
    path = FOLDER + "/stacks." + str(pid)
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.unlink(path)
    signal.signal(DUMP_STACKS, signal.SIG_IGN)  # for when the handler is gone, after exec or at exit
    faulthandler.register(DUMP_STACKS, file)
    os.register_at_fork(after_in_child=lambda: faulthandler.unregister(DUMP_STACKS))


class _await_torch:
    """Finds no module, but sees the first import after torch.distributed's."""

    def __init__(self) -> None:
        sys.meta_path.insert(0, self)
        self.find_spec()

    def find_spec(self, *_: object) -> None:
        c10d = sys.modules.get("torch.distributed.distributed_c10d")
        if c10d and hasattr(c10d, "new_group"):
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]  # the import is reading the old
            try:
                part("watcher").follow_torch(c10d)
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
