"""Imports within the Python package run one way, counting those inside functions and those for type checkers."""

import ast
import graphlib

from harness import REPOSITORY

ROOT = REPOSITORY / "python"
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("muster/**/*.py")
}


def imports(module):
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in names}
    return found & MODULES.keys() - {module}


def test_there_is_no_cycle():
    graph = {module: imports(module) for module in MODULES}
    assert "muster._pool.calls" in graph["muster._pool.driver"]
    graphlib.TopologicalSorter(graph).prepare()


def test_pools_and_groups_know_nothing_of_each_other_or_of_frameworks():
    for feature in "muster._pool", "muster._group":
        for module in (module for module in MODULES if module.startswith(feature)):
            for imported in imports(module):
                shared = imported.startswith("muster._") and MODULES[imported].parent == ROOT / "muster"
                assert shared or imported.startswith(feature), f"{module} imports {imported}"
