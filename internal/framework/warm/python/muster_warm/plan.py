"""Reads the user's files, without running them, for what the program would import first.

The plan ends at the first statement that could change what a later import does. So a rank that has come that far is
in the state that it would have reached cold.
"""

from __future__ import annotations

import ast
import functools
import itertools
import os
import re
import site
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import NamedTuple


class Import(NamedTuple):
    module: str
    names: tuple[str, ...] = ()  # as in `from module import names`
    optional: bool = False  # the program goes on if it fails
    lazy: bool = False  # the program does not ask for it, but a package soon would


class Assign(NamedTuple):
    variable: str
    value: str
    overwrite: bool = True


Step = Import | Assign

# What a package imports only in the first training step, where it takes as long as the package itself.
LAZY = {"torch": "torch._dynamo"}

# Calls that leave nothing behind which an import could notice.
_HARMLESS = re.compile(
    r"print|int|float|str|bool|len|max|min|range|list|dict|set|frozenset|tuple|sorted|(os\.)?(getenv|environ\.get)"
    r"|os\.(getpid|getcwd|path\.\w+)|(logging\.)?get_?[lL]ogger|(pathlib\.)?Path(\(.*\)\.resolve)?|re\.compile"
    r"|(typing\.)?(TypeVar|ParamSpec|NewType)|(collections\.)?namedtuple|(dataclasses\.)?(field|dataclass)"
    r"|(enum\.)?auto|time\.(time|monotonic|perf_counter)"
)
_SITES = (*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.__file__))
_parse = functools.lru_cache(maxsize=1024)(ast.parse)


def is_installed(spec: ModuleSpec) -> bool:
    """Whether a module is none of the user's own. Editable installs and what is on PYTHONPATH are the user's."""
    places = [spec.origin or ""] if spec.has_location else list(spec.submodule_search_locations or ())
    return spec.name.partition(".")[0] == "muster" or all(
        place.startswith(tuple(folder + "/" for folder in _SITES)) or re.search("/(site|dist)-packages/", place)
        for place in places
    )


class _End(Exception):
    """The plan ends here."""


class Plan:
    def __init__(self, path: list[str]) -> None:
        self.path = path
        self.steps: list[Step] = []
        self.sources: dict[str, bytes] = {}  # of the user's files that were read
        self.note = ""  # where the plan ends, if that leaves packages out

    def add_program(self, kind: str, name: str, hook: str) -> None:
        try:
            for module in "sitecustomize", "usercustomize":
                spec = PathFinder.find_spec(module, [folder for folder in self.path[1:] if folder != hook])
                if spec and spec.origin and os.path.dirname(spec.origin) != _SITES[-1]:
                    self._read(spec.origin, "", module)
            if kind == "-c":
                self._scan_source("<string>", os.fsencode(name), "", "__main__")
            elif kind == "-m":
                self._run_module(name)
            else:
                self._read(os.path.join(name, "__main__.py") if os.path.isdir(name) else name, "", "__main__")
        except _End:
            pass

    def add_modules(self, modules: list[str]) -> None:
        """Add what a pool's driver has imported."""
        packages: dict[str, list[str]] = {}
        for module in modules:
            packages.setdefault(module.partition(".")[0], []).append(module)
        for package, members in packages.items():
            if package not in sys.stdlib_module_names and (spec := self._find(package)) and is_installed(spec):
                self.steps += [Import(module, optional=True) for module in members]

    def _find(self, module: str) -> ModuleSpec | None:
        package, _, _ = module.rpartition(".")
        if package:
            above = self._find(package)
            folders = above and above.submodule_search_locations
            # By its last name, since a nested namespace package would look for its parent in sys.modules.
            return PathFinder.find_spec(module.rpartition(".")[2], list(folders)) if folders else None
        specs = (finder.find_spec(module, self.path if finder is PathFinder else None) for finder in sys.meta_path)
        return next(filter(None, specs), None)

    def _run_module(self, module: str) -> None:
        spec = self._find(module)
        if spec and spec.submodule_search_locations:
            module += ".__main__"
            spec = self._find(module)
        package = module.rpartition(".")[0]
        if package:
            self._import(Import(package))
        if spec and spec.origin:
            self._read(spec.origin, package, "__main__")

    def _import(self, step: Import) -> None:
        parts = step.module.split(".")
        top = self._find(parts[0])
        if not top or is_installed(top):
            self.steps.append(step)
            return
        above = itertools.accumulate(parts, lambda package, name: f"{package}.{name}")
        for module in *above, *(f"{step.module}.{name}" for name in step.names):
            spec = self._find(module)
            if spec and spec.origin and spec.origin not in self.sources:
                self._read(
                    spec.origin, module if spec.submodule_search_locations else module.rpartition(".")[0], module
                )

    def _read(self, file: str, package: str, module: str) -> None:
        if not os.path.isfile(file):  # a pipe could be read only once
            raise _End
        try:
            with open(file, "rb") as stream:
                source = stream.read()
        except OSError:
            raise _End from None
        self._scan_source(file, source, package, module)

    def _scan_source(self, file: str, source: bytes, package: str, module: str) -> None:
        self.sources[file] = source
        try:
            body = _parse(source).body
        except (SyntaxError, ValueError):  # the ranks will say so
            raise _End from None
        for at, statement in enumerate(body):
            try:
                self._scan(statement, package, module, optional=False)
            except _End as end:
                where = end.args[0] if end.args else f"line {statement.lineno} of {os.path.basename(file)}"
                if not self.note and (
                    left := self._first_left_out(body[at:] if module == "__main__" else body[at + 1 :])
                ):
                    self.note = f"each rank imports {left} cold, as {where} runs first and could change that import"
                raise _End(where) from None

    def _first_left_out(self, statements: list[ast.stmt]) -> str | None:
        planned = {step.module.partition(".")[0] for step in self.steps if isinstance(step, Import)}
        if planned - sys.stdlib_module_names:  # then an import inside a function is not worth a line
            nodes: list[ast.AST] = list(statements)
        else:
            nodes = [node for statement in statements for node in ast.walk(statement)]
        for node in nodes:
            for step in _imports(node, "", optional=False):
                package = step.module.partition(".")[0]
                if package and package not in planned and package not in sys.stdlib_module_names:
                    if (spec := self._find(package)) and is_installed(spec):
                        return package
        return None

    def _scan(self, statement: ast.stmt, package: str, module: str, optional: bool) -> None:
        inner: list[ast.stmt] = []
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for step in _imports(statement, package, optional):
                self._import(step)
        elif assignment := _assignment(statement):
            self.steps.append(assignment)
        elif isinstance(statement, ast.If) and (holds := _holds(statement.test, module)) is not None:
            inner = statement.body if holds else statement.orelse
        elif isinstance(statement, ast.Try) and len(statement.body) == 1 and _imports(statement.body[0], "", True):
            self._scan(statement.body[0], package, module, optional=True)
            if not all(map(_is_inert, [*statement.handlers, *statement.orelse, *statement.finalbody])):
                raise _End
        elif not _is_inert(statement):
            raise _End
        for each in inner:
            self._scan(each, package, module, optional)


def _imports(node: ast.AST, package: str, optional: bool) -> list[Import]:
    if isinstance(node, ast.Import):
        return [Import(alias.name, (), optional) for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        base = package.rsplit(".", node.level - 1)[0] if node.level else ""
        module = ".".join(filter(None, [base, node.module]))
        return [Import(module, tuple(alias.name for alias in node.names), optional)]
    return []


def _assignment(statement: ast.stmt) -> Assign | None:
    """Recognises a constant that is put into os.environ."""
    match statement:
        case ast.Assign([ast.Subscript(target, ast.Constant(str(variable)))], ast.Constant(str(value))):
            step = Assign(variable, value)
        case ast.Expr(
            ast.Call(ast.Attribute(target, "setdefault"), [ast.Constant(str(variable)), ast.Constant(str(value))])
        ):
            step = Assign(variable, value, overwrite=False)
        case _:
            return None
    return step if ast.unparse(target) == "os.environ" else None


def _holds(test: ast.expr, module: str) -> bool | None:
    known = {"TYPE_CHECKING": False, "typing.TYPE_CHECKING": False, "__name__ == '__main__'": module == "__main__"}
    return known.get(ast.unparse(test))


def _is_inert(node: ast.AST) -> bool:
    match node:
        case ast.Import() | ast.ImportFrom() | ast.Raise() | ast.With() | ast.While():
            return False
        case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()) | ast.AugAssign():
            return False
        case ast.Call(function) if not _HARMLESS.fullmatch(ast.unparse(function)):
            return False
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
            return _is_inert(node.args)
    return all(map(_is_inert, ast.iter_child_nodes(node)))
