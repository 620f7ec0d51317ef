"""A task as the body of a frame.

The body's prefix has the driver's working folder and sys.path. If the function is self-contained, the prefix has its
pickle too, and both ends cache it: pickling and unpickling code is otherwise most of the cost of a small task.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import pickle
import sys
from types import CodeType, FunctionType, ModuleType

from muster._pool import payload

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from muster._job import Ranks

_MAX_CACHED = 256


def runtime() -> str:
    """Pickled functions are bytecode, and name modules, so they cross only between equal ones of these."""
    return f"Python {sys.version_info.major}.{sys.version_info.minor} at {os.path.realpath(sys.prefix)}"


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return ""


class Packer:
    """The driver's end."""

    def __init__(self) -> None:
        self._place: tuple[str, list[str]] = ("", [])  # the working folder and sys.path
        self._bare = b""  # the prefix without a function
        self._cache: dict[int, _CachedFunction] = {}

    def dump(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ranks: Ranks, streams: bool = False
    ) -> payload.Pickled:
        folder = _working_folder()
        if (folder, sys.path) != self._place:
            place = folder, list(sys.path)
            self._place, self._bare, self._cache = place, _prefix(place, None), {}
        prefix = self._cached_prefix(function) if type(function) is FunctionType else None
        if prefix is None:
            return payload.dump((function, args, kwargs, ranks, streams), self._bare)
        plain = not kwargs and payload.PLAIN.issuperset(map(type, args))
        return payload.dump((None, args, kwargs, ranks, streams), prefix, plain)

    def _cached_prefix(self, function: FunctionType) -> bytes | None:
        if function.__closure__ or function.__defaults__ or function.__kwdefaults__ or function.__dict__:
            return None
        cached = self._cache.get(id(function.__code__))
        if cached is None or cached.scope is not function.__globals__ or not cached.is_current():
            if len(self._cache) >= _MAX_CACHED:
                self._cache = {}
            cached = _CachedFunction(function)
            if cached.self_contained:
                from muster._pool.pickler import dump

                pickled = b"".join(dump(function, [], to_worker=True))
                if function.__code__.co_code in pickled:  # else it goes by name, which a reload may rebind
                    cached.prefix = _prefix(self._place, pickled)
            self._cache[id(function.__code__)] = cached
        return cached.prefix


def _prefix(place: tuple[str, list[str]], function: bytes | None) -> bytes:
    folder, path = place
    return marshal.dumps((folder, [str(entry) for entry in path], function))


class _CachedFunction:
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
        self._prefix = b""  # of the last task; the next three are its parts
        self._folder = ""
        self._path: list[str] = []
        self._pickled_function: bytes | None = None
        self._own_folder = _working_folder()
        self._followed: object = None  # the folder and path for which the next was worked out
        self._import_folders: list[str] = []
        self._set_aside: dict[str, dict[str, ModuleType]] = {}  # by the file of their top module
        self._functions: dict[bytes, Any] = {}

    def enter(self, prefix: bytes) -> None:
        """Take on the driver's folder and sys.path, whatever the last task has done to them."""
        changed = prefix != self._prefix
        if changed:
            self._folder, self._path, self._pickled_function = marshal.loads(prefix)
        try:
            os.chdir(self._folder)
        except OSError:  # this machine lacks it
            with contextlib.suppress(OSError):
                os.chdir(self._own_folder)
        if changed or sys.path != self._path:
            sys.path[:] = self._path
            self._follow_path()
        self._prefix = prefix

    def load(self, pickled: bytes, buffers: list[Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any], Ranks, bool]:
        """The function of the task that was entered, its arguments, its ranks, and whether it streams."""
        function, args, kwargs, ranks, streams = pickle.loads(pickled, buffers=buffers)
        if code := self._pickled_function:
            function = self._functions.get(code)
            if function is None:
                if len(self._functions) >= _MAX_CACHED:
                    self._functions.clear()
                function = self._functions[code] = pickle.loads(code)
        return function, args, kwargs, ranks, streams

    def _follow_path(self) -> None:
        if (self._folder, self._path) == self._followed:
            return
        folders = [os.path.abspath(entry) for entry in self._path]
        if folders != self._import_folders:
            sys.path_importer_cache.clear()
            self._functions.clear()
            if dropped := set(self._import_folders) - set(folders):
                self._swap_modules(dropped, folders)
        self._followed, self._import_folders = (self._folder, self._path), folders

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
                modules = [member for member in sys.modules if member.partition(".")[0] == name]
                self._set_aside[spec.origin] = {member: sys.modules.pop(member) for member in modules}
                sys.modules.update(self._set_aside.pop(wanted.origin, {}))
