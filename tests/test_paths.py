"""Wherever a path is taken, `~` is the home folder and a URL is refused."""

import os
from pathlib import Path

import pytest

import embank
from embank import EmbeddingBags, Table, checkpoint
from embank.errors import ConfigError
from embank.stores import Disk


def bags(**options):
    return EmbeddingBags([Table("t", 9, 4, **options)])


# For each kind of folder: what writes it, and all that reads it.
KINDS = {
    "checkpoint": (
        lambda path: embank.save(path, bags()),
        lambda path: embank.load(path, bags()),
        checkpoint.verify,
        checkpoint.describe,
        checkpoint.read_extra,
    ),
    "quantized": (lambda path: embank.quantize(bags(), "int8").save(path), embank.QuantizedBags.open),
    "store": (lambda path: bags(storage=Disk(path)).close(),),
    "log": (lambda path: embank.Publisher(bags(), path).close(), lambda path: embank.Replica(path).close()),
}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.mark.parametrize("path", ["~/run", Path("~/run")])
@pytest.mark.parametrize("kind", KINDS)
def test_a_tilde_is_the_home_folder(kind, path, home):
    for call in KINDS[kind]:
        call(path)
    assert os.listdir(home / "run") and not os.listdir()


@pytest.mark.parametrize("path", ["s3://key:secret@bucket/run", Path("gs://bucket/run")])
@pytest.mark.parametrize("kind", KINDS)
def test_a_url_is_refused(kind, path):
    for call in KINDS[kind]:
        with pytest.raises(ConfigError, match=r"URL|redis://") as caught:
            call(path)
        assert "secret" not in str(caught.value) and not os.listdir()


@pytest.mark.parametrize("kind", KINDS)
def test_what_lies_in_a_folder_named_tilde_is_not_passed_over(kind, home):
    KINDS[kind][0](Path.cwd() / "~/run")
    for call in KINDS[kind]:
        with pytest.raises(ConfigError, match="give the full path"):
            call("~/run")
        call(Path.cwd() / "~/run")
    assert not home.exists()
