"""The examples in the docstrings run, each in an empty folder, with `embank` and `torch` imported."""

import doctest
import importlib

import pytest
import torch

import embank
from tests.support.reference import ROOT

FILES = [path.relative_to(ROOT / "src") for path in sorted((ROOT / "src").rglob("*.py")) if ">>> " in path.read_text()]


@pytest.mark.parametrize("name", [".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in FILES])
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, _ = doctest.testmod(importlib.import_module(name), globs={"embank": embank, "torch": torch})
    assert not failed
