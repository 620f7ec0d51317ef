"""Python's public surface is as api/python.txt lists it. It is read from the source, so torch need not be installed."""

import ast
import os
import re
from collections.abc import Iterator

import muster
from harness import REPOSITORY

PACKAGE = REPOSITORY / "python/muster"
LIST = REPOSITORY / "api/python.txt"
MADE_BY_MUSTER = {"Group", "Store", "Stream"}  # so their constructors are private


def statements(module):
    """The top level of a module, with what it has for type checkers only."""
    path = PACKAGE / module.replace(".", "/")
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    for node in ast.parse(path.read_text()).body:
        yield from node.body if isinstance(node, ast.If) else [node]


def name_of(node):
    match node:
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            return name
        case ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]):
            return name


def define(module, name):
    """The lines for a name, wherever the module has it from."""
    for node in statements(module):
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            return define(node.module.removeprefix("muster."), name)
        if name_of(node) == name:
            return [spell_out_choices(module, line) for line in describe(node)]
    raise AssertionError(f"{module} does not define {name}")


def spell_out_choices(module, line):
    for node in statements(module):
        if isinstance(node, ast.Assign) and (value := ast.unparse(node.value)).startswith("Literal["):
            line = re.sub(rf"\b{name_of(node)}\b", value, line)
    return line


def describe(node):
    if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) and not node.name.startswith("_"):
        assert ast.get_docstring(node), f"{node.name} is public, so it needs a docstring"
    if isinstance(node, ast.AnnAssign):
        return [f"{name_of(node)}: {ast.unparse(node.annotation)}"]
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        signature = "" if node.decorator_list else f"({ast.unparse(node.args)})"
        decorators = "".join(f" @{ast.unparse(decorator)}" for decorator in node.decorator_list)
        decorators += " async" * isinstance(node, ast.AsyncFunctionDef)
        return [f"{node.name}{signature} -> {ast.unparse(node.returns)}{decorators}"]
    lines = [f"{node.name}: class({', '.join(map(ast.unparse, node.bases))})"]
    dunders = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__aiter__", "__anext__"}
    dunders |= set() if node.name in MADE_BY_MUSTER else {"__init__"}
    for member in node.body:
        if (name := name_of(member)) and (not name.startswith("_") or name in dunders):
            lines.append(f"{node.name}.{describe(member)[0]}")
    for inner in ast.walk(node):
        for target in [inner.target] if isinstance(inner, ast.AnnAssign) else getattr(inner, "targets", []):
            if attribute := re.fullmatch(r"self\.([a-z]\w*)", ast.unparse(target)):
                lines.append(f"{node.name}.{attribute[1]}: {ast.unparse(inner.annotation)}")
    return lines


def surface():
    for module in "__init__", *(path.stem for path in PACKAGE.glob("[a-z]*") if path.suffix in ("", ".py")):
        [names] = [ast.literal_eval(node.value) for node in statements(module) if name_of(node) == "__all__"]
        prefix = "muster" if module == "__init__" else f"muster.{module}"
        yield f"{prefix}: module"
        yield from (f"{prefix}.{line}" for name in names for line in define(module, name))


def test_the_api_is_as_listed():
    lines = list(surface())
    # A Stream is an Iterator, so what returns one still has the signature that promised that.
    assert issubclass(muster.Stream, Iterator)
    lines += [line.replace("-> Stream[T]", "-> Iterator[tuple[int, T]]") for line in lines if ".Pool.stream(" in line]
    # Nor do more keywords with defaults change what the first release's signature promised.
    lines += [re.sub(r"(, \w+: [^=]+=\w+){2}\)", ")", line) for line in lines if ".Pool.__init__(" in line]
    lines.sort()
    if os.environ.get("UPDATE_API"):
        LIST.write_text("\n".join(lines) + "\n")
    listed = LIST.read_text().splitlines()
    assert not set(listed) - set(lines), "gone or changed, which breaks its users"
    assert not set(lines) - set(listed), "new; if it is to be kept for good, run `make api`"


def parameters(signature):
    """The names and defaults, without what the reference leaves out."""
    args = ast.parse(f"def f{signature}: pass").body[0].args
    for arg in ast.walk(args):
        if isinstance(arg, ast.arg):
            arg.annotation = None
    return [word for word in ast.unparse(args).split(", ") if word not in ("", "self", "/", "*", "timeout=None")]


def test_the_reference_has_every_name_with_its_parameters():
    page = (REPOSITORY / "docs/python.md").read_text()
    shown = dict(re.findall(r"`(?:python -m )?(?:muster\.|(?=[A-Z]\w+\.))([\w.]+)(\(.*?\))?`", page))
    public = {}
    for line in surface():
        if found := re.match(r"muster\.([\w.]+)(?:(\(.*\)) -> )?", line):
            public[found[1]] = found[2]
    names = {name for name in public if "__" not in name}
    assert set(shown) | {"mindspore"} == names, "docs/python.md must list the public names, and no others"
    for name in sorted(names):
        if real := public[name] or (shown.get(name) and public[f"{name}.__init__"]):
            assert parameters(shown[name] or "()") == parameters(real), f"docs/python.md is wrong about {name}"
