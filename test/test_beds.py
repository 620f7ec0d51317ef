"""What is only half installed makes a test skip, not fail."""

import sys

import pytest

import beds


def test_an_environment_that_lacks_a_module(tmp_path, monkeypatch):
    monkeypatch.setattr(beds, "ROOT", tmp_path)
    (tmp_path / "torch/bin").mkdir(parents=True)
    (tmp_path / "torch/bin/python").symlink_to(sys.executable)
    with pytest.raises(pytest.skip.Exception, match=r"'torch' is incomplete \(no module "):
        beds.python("torch")


def test_a_compiler_that_lacks_a_header():
    assert beds.compiler("cc", "stdio.h")
    with pytest.raises(pytest.skip.Exception, match=r"cannot build a program with not_installed\.h"):
        beds.compiler("cc", "not_installed.h")
