"""muster's hook, which Python runs at its start. It stays in sys.modules as _muster_hook.

Every rank compiles this file, in any version of Python 3, and that is most of what the hook costs. So whatever can wait
is in parts/, and is loaded when it is needed. Nothing here may print or raise.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FOLDER = __file__.rpartition("/")[0]
DUMP_STACKS = 60  # a real-time signal that nothing else is known to use
pid = role = rank = None  # of the rank, which a forked child is not


def part(name: str) -> "Any":
    """Returns the module parts/NAME.py."""
    key = "_muster_hook_" + name
    if key not in sys.modules:
        from importlib.machinery import SourceFileLoader

        module = type(sys)(key)
        SourceFileLoader(key, f"{FOLDER}/parts/{name}.py").exec_module(module)
        sys.modules[key] = module
    return sys.modules[key]


class _Trigger:
    """Stands in for sys.breakpointhook, and for a finder of modules, until there is something to do."""

    # A property, so that the hook is called from C, and takes the program's frame for its caller.
    __call__ = property(lambda _: part("debugger").choose_hook())

    def find_spec(self, *_: object) -> None:
        """Finds no module, but sees the first import after torch.distributed's."""
        c10d = sys.modules.get("torch.distributed.distributed_c10d")
        if c10d and hasattr(c10d, "new_group"):
            sys.meta_path = sys.meta_path[:]  # the import is reading the old
            try:
                sys.meta_path.remove(self)
                part("watcher").follow_torch(c10d)
            except Exception:
                pass


def enter_rank() -> None:
    """Sets up this process as a rank. A rank that is forked from a warm parent calls it after the fork."""
    global pid, role, rank
    pid, role, rank, trigger = os.getpid(), os.getenv("MUSTER_ROLE"), os.getenv("MUSTER_RANK"), _Trigger()
    try:
        if sys.breakpointhook is sys.__breakpointhook__:
            sys.breakpointhook = trigger
        sys.meta_path.insert(0, trigger)
        trigger.find_spec()

        # On a signal, faulthandler writes all stacks, without the GIL, to a file that the agent opens through /proc.
        import faulthandler

        path = f"{FOLDER}/stacks.{pid}"
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.unlink(path)
        signal = __import__("_signal")
        signal.signal(DUMP_STACKS, signal.SIG_IGN)  # for when the handler is gone, after exec or at exit
        faulthandler.register(DUMP_STACKS, file)
        os.register_at_fork(after_in_child=lambda: faulthandler.unregister(DUMP_STACKS))
    except Exception:
        pass


sys.modules["_muster_hook"] = sys.modules.pop(__name__)
try:
    _path = os.environ.pop("PYTHONPATH")
    if _path.startswith(FOLDER + ":"):
        os.environ["PYTHONPATH"] = _path.partition(":")[2]
    elif _path != FOLDER + "/":  # which says that there was none
        part("path").restore(_path, FOLDER)
except Exception:
    pass
if FOLDER in sys.path:
    sys.path.remove(FOLDER)
if "MUSTER_RANK" in os.environ:  # a warm parent has none
    enter_rank()
# The user's own. If there is none, Python takes the ImportError to mean just that.
__import__("sitecustomize")
