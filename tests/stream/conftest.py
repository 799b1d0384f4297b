import threading

import pytest
import torch

from embank.stream import message
from tests.support.streams import FolderInside, RedisInside, Trainer


@pytest.fixture(params=["folder", "redis"])
def inside(request, tmp_path):
    """A log of each kind."""
    if request.param == "redis":
        return RedisInside(request.getfixturevalue("redis_server"))
    return FolderInside(tmp_path / "log")


@pytest.fixture
def log(inside):
    return inside.location


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(message, "PART_BYTES", 600)


@pytest.fixture
def start():
    """Makes trainers, and sees that no thread of a stream outlives the test."""
    torch.manual_seed(0)
    trainers = []

    def make(*arguments, **options):
        trainers.append(Trainer(*arguments, **options))
        return trainers[-1]

    yield make
    for trainer in trainers:
        trainer.publisher.__exit__(Exception)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith(("embank-pub", "embank-fol"))]
