"""`reload`, `debug` and `repr`, and a pool in a real Jupyter kernel."""

import importlib
import io
import os
import sys
import weakref
from pathlib import Path

import pytest

import beds
import muster as m
from harness import REPOSITORY


@pytest.fixture
def pool(muster, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    pool = m.Pool(2)
    yield pool
    pool.abort()


def test_reload_takes_edited_modules_and_those_that_import_from_them(pool):
    def look():
        return importlib.import_module("a_model").SIZE, importlib.import_module("untouched").calls.pop()

    Path("settings.py").write_text("SIZE = 1")
    Path("a_model.py").write_text("from settings import SIZE")
    Path("untouched.py").write_text("calls = [3, 2, 1]")
    pool.submit_sync(lambda: m.state.update(kept=True))
    assert pool.submit_sync(look) == [(1, 1)] * 2 and pool.reload() == []

    before = os.stat("settings.py").st_mtime_ns
    Path("settings.py").write_text("SIZE = 2")
    os.utime("settings.py", ns=(before, before + 1))  # which Python's cached bytecode does not notice
    assert pool.reload() == ["a_model", "settings"] and pool.submit_sync(look) == [(2, 2)] * 2

    Path("settings.py").write_text("SIZE = = 3")
    with pytest.raises(m.TaskError, match="SyntaxError"):
        pool.reload()
    Path("settings.py").write_text("SIZE = 3")
    assert pool.reload() == ["a_model", "settings"] and pool.submit_sync(look) == [(3, 3)] * 2
    assert pool.submit_sync(lambda: m.state["kept"]) == [True, True]


def test_debug_has_the_frames_until_the_next_task(pool, monkeypatch, capsys):
    def outer(depth):
        def inner(local):
            m.state["local"] = weakref.ref(local)
            return 1 / (1 - m.rank())

        return inner({"rank", m.rank()})

    with pytest.raises(m.Error, match="no task has raised"):
        pool.debug()
    with pytest.raises(m.TaskError):
        pool.submit_sync(outer, 41)
    for commands, shown in ("p 1 in local\nq\n", "True"), ("up\nprint(depth + 1)\nnonsense(\n", "42"):
        monkeypatch.setattr(sys, "stdin", io.StringIO(commands))
        pool.debug()
        out = capsys.readouterr().out
        assert "ZeroDivisionError" in out and f"(Pdb rank 1) {shown}\n" in out
    assert pool.submit_sync(lambda: m.state["local"]() is None) == [True, True]
    with pytest.raises(m.Error, match="rank 1 has begun another task"):
        pool.debug()


def test_repr(pool):
    assert repr(pool).startswith("<muster.Pool of 2 workers, idle, job ")
    assert "idle, ranks=[1], timeout=2, job" in repr(pool.options(ranks=[1], timeout=2))
    pool.shutdown()
    assert "shut down" in repr(pool)


def test_in_a_jupyter_kernel(muster):
    program = REPOSITORY / "test/programs/notebook.py"
    assert muster.spawn(beds.python("torch"), program).wait().stdout == "all cells ran\n"
