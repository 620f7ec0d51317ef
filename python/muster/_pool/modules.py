"""The user's modules in a worker, and importing those again whose files have changed."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

_MUSTER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep

_stamps: dict[str, tuple[int, ...] | None] = {}  # of each file, when it was first seen to be imported
_count = 0  # of sys.modules then


def _stamp(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def _users() -> dict[str, tuple[ModuleType, str]]:
    """The modules that are not Python's, muster's or installed, with their files."""
    found = {}
    for name, module in sys.modules.copy().items():
        try:
            spec = object.__getattribute__(module, "__spec__")  # a plain look would make a lazy module load
            path = spec.origin
            if spec.name != name or not path.endswith(".py") or path.startswith((_STANDARD, _MUSTER)):
                continue
        except AttributeError:
            continue
        if "/site-packages/" not in path and "/dist-packages/" not in path:
            found[name] = module, path
    return found


def note_imports() -> None:
    """Call it before each result, so that the driver's next edit is seen as one."""
    global _count
    if len(sys.modules) != _count:
        _count = len(sys.modules)
        for _, path in _users().values():
            if path not in _stamps:
                _stamps[path] = _stamp(path)


def reload() -> list[str]:
    """A task: reload the changed modules, and then those that took names from them. Returns them all."""
    import importlib

    importlib.invalidate_caches()
    users = _users()
    stamps = {name: stamp for name, (_, path) in users.items() if (stamp := _stamp(path))}
    changed = {name for name, stamp in stamps.items() if _stamps.setdefault(users[name][1], stamp) != stamp}
    order = _with_dependents(changed, {name: _sources(*users[name]) for name in stamps}) if changed else []
    for name in order:
        _stamps[users[name][1]] = None  # so that after an error, the next reload does the rest
    for name in order:
        module, path = users[name]
        _drop_bytecode(path)
        importlib.reload(module)
        _stamps[path] = stamps[name]
    return sorted(order)


def _drop_bytecode(path: str) -> None:
    """Python would trust it after an edit that keeps the size and comes within the same second."""
    import contextlib
    import importlib.util

    with contextlib.suppress(OSError):
        os.unlink(importlib.util.cache_from_source(path))


def _sources(module: ModuleType, path: str) -> set[str]:
    """The modules that one may hold stale names of: by `from … import`, or as the home of a base class."""
    import ast
    import importlib.util

    with open(path, "rb") as file:
        tree = ast.parse(file.read(), path)
    classes = [value for value in vars(module).values() if issubclass(type(value), type)]
    sources = {base.__module__ for cls in classes if cls.__module__ == module.__name__ for base in cls.__bases__}
    nodes: list[ast.AST] = [tree]
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and (module.__package__ or not node.level):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__)
            if any(f"{source}.{alias.name}" not in sys.modules for alias in node.names):
                sources.add(source)
        elif not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.expr)):
            nodes += ast.iter_child_nodes(node)
    return sources


def _with_dependents(changed: set[str], sources: dict[str, set[str]]) -> list[str]:
    """Each after its sources, as far as cycles allow."""
    stale = set(changed)
    while more := {name for name in sources.keys() - stale if sources[name] & stale}:
        stale |= more
    order: list[str] = []

    def visit(name: str) -> None:
        if name in stale:
            stale.remove(name)
            for source in sorted(sources[name]):
                visit(source)
            order.append(name)

    for name in sorted(stale):
        visit(name)
    return order
