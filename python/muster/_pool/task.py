"""A task as the body of a frame.

The body's prefix has the driver's working folder and sys.path. If the function is self-contained, the prefix has its
pickle too, and both ends remember it: pickling and unpickling code is otherwise most of the cost of a small task.
"""

from __future__ import annotations

import marshal
import os
import pickle
import sys
from types import CodeType, FunctionType, ModuleType

from muster._pool import payload
from muster._wire import Body

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_REMEMBERED = 256


def runtime() -> str:
    """Pickled functions are bytecode, and name modules, so they cross only between equal ones of these."""
    return f"Python {sys.version_info.major}.{sys.version_info.minor} at {os.path.realpath(sys.prefix)}"


class Packer:
    """The driver's end."""

    def __init__(self) -> None:
        self._setting: tuple[str, list[str]] = ("", [])
        self._token = os.urandom(8)  # so that a worker goes back to this driver's folder after another's tasks
        self._bare = b""  # the prefix without a function
        self._known: dict[int, _Known] = {}

    def pack(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], streams: bool = False) -> Body:
        try:
            folder = os.getcwd()
        except OSError:
            folder = ""
        if (folder, sys.path) != self._setting:
            self._setting = folder, list(sys.path)
            self._bare, self._known = self._prefix(None), {}
        prefix = self._remembered(function) if type(function) is FunctionType else None
        if prefix is None:
            return payload.pack((function, args, kwargs, streams), self._bare)
        plain = not kwargs and payload.PLAIN.issuperset(map(type, args))
        return payload.pack((None, args, kwargs, streams), prefix, plain)

    def _prefix(self, function: bytes | None) -> bytes:
        folder, path = self._setting
        return marshal.dumps((self._token, folder, [str(entry) for entry in path], function))

    def _remembered(self, function: FunctionType) -> bytes | None:
        if function.__closure__ or function.__defaults__ or function.__kwdefaults__ or function.__dict__:
            return None
        known = self._known.get(id(function.__code__))
        if known is None or known.scope is not function.__globals__ or not known.is_current():
            if len(self._known) >= _MOST_REMEMBERED:
                self._known = {}
            known = _Known(function)
            if known.self_contained:
                import cloudpickle

                pickled = cloudpickle.dumps(function)
                if function.__code__.co_code in pickled:  # else it goes by name, which a reload may rebind
                    known.prefix = self._prefix(pickled)
            self._known[id(function.__code__)] = known
        return known.prefix


class _Known:
    """What a function's code takes from its globals. If that is only modules, a copy of it has no state of its own,
    so using one copy for many tasks cannot be told from making a new one for each."""

    def __init__(self, function: FunctionType) -> None:
        import dis

        import cloudpickle

        self.code = function.__code__  # keeps its id taken
        self.scope = function.__globals__
        self.prefix: bytes | None = None
        reads, writes, codes = set(), False, [self.code]
        for code in codes:
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            for instruction in dis.get_instructions(code):
                if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                    reads.add(instruction.argval)
                writes |= instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")
        by_value = cloudpickle.list_registry_pickle_by_value()
        taken = {name: self.scope[name] for name in reads if name in self.scope}
        self.self_contained = not (writes or reads & {"globals", "exec", "eval"}) and all(
            isinstance(value, ModuleType)
            and sys.modules.get(value.__name__) is value
            and value.__name__.partition(".")[0] not in by_value
            for value in taken.values()
        )
        self._bound = [(name, taken.get(name, self)) for name in reads] if self.self_contained else []

    def is_current(self) -> bool:
        for name, value in self._bound:
            if self.scope.get(name, self) is not value:
                return False
        return True


class Unpacker:
    """The worker's end."""

    def __init__(self) -> None:
        self._prefix = b""
        self._setting: object = None
        self._folders: list[str] = []
        self._set_aside: dict[str, dict[str, ModuleType]] = {}  # by the file of their top module
        self._function: Any = None
        self._functions: dict[bytes, Any] = {}

    def unpack(self, body: Body) -> tuple[Any, tuple[Any, ...], dict[str, Any], bool]:
        """Take on the driver's setting, and return the function, its arguments, and whether it streams."""
        prefix, pickled, *buffers = payload.split(body)
        if prefix != self._prefix:
            self._adopt(prefix)
        function, args, kwargs, streams = pickle.loads(pickled, buffers=buffers)
        return self._function or function, args, kwargs, streams

    def _adopt(self, prefix: bytes) -> None:
        *setting, pickled = marshal.loads(prefix)
        self._prefix = b""  # in case the function cannot be loaded
        if setting != self._setting:
            self._setting = setting
            self._move(*setting[1:])
        if pickled and pickled not in self._functions:
            if len(self._functions) >= _MOST_REMEMBERED:
                self._functions.clear()
            self._functions[pickled] = pickle.loads(pickled)
        self._prefix, self._function = prefix, self._functions.get(pickled)

    def _move(self, folder: str, path: list[str]) -> None:
        try:
            os.chdir(folder)
        except OSError:  # this machine lacks it
            pass
        sys.path[:] = path
        folders = [os.path.abspath(entry) for entry in path]
        if folders != self._folders:
            sys.path_importer_cache.clear()
            self._functions.clear()
            if dropped := set(self._folders) - set(folders):
                self._swap_modules(dropped, folders)
            self._folders = folders

    def _swap_modules(self, dropped: set[str], folders: list[str]) -> None:
        """Two drivers may each have a `model.py`. Each gets its own, and finds it again as it left it."""
        from importlib.machinery import PathFinder

        for name, module in list(sys.modules.items()):
            spec = None if "." in name else getattr(module, "__spec__", None)
            if spec is None or spec.name != name or not spec.has_location:
                continue
            found_in = os.path.dirname(spec.origin)
            if spec.submodule_search_locations is not None:
                found_in = os.path.dirname(found_in)
            wanted = PathFinder.find_spec(name, folders) if found_in in dropped else None
            if wanted and wanted.origin and os.path.realpath(wanted.origin) != os.path.realpath(spec.origin):
                family = [member for member in sys.modules if member.partition(".")[0] == name]
                self._set_aside[spec.origin] = {member: sys.modules.pop(member) for member in family}
                sys.modules.update(self._set_aside.pop(wanted.origin, {}))
