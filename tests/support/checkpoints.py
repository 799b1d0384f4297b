"""A small model with every kind of state, and helpers that look at it and at its checkpoints."""

import copy
import json

import pytest
import torch
from torch import nn

import embank
from embank import EmbeddingBags, Table, optim
from embank.errors import CheckpointError
from embank.formats import manifest
from embank.modules.bags import trainers_of
from tests.support.reference import assert_same_bits, random_batch


class Model(nn.Module):
    def __init__(self, seed=0, rows=50, dtype=torch.float16):
        super().__init__()
        torch.manual_seed(seed)
        self.bags = EmbeddingBags([Table("user", rows, 4), Table("../it.em", 20, 3, dtype=dtype)], seed=seed)
        self.more = EmbeddingBags([Table("user", 30, 1, dtype=torch.bfloat16)], seed=seed + 100)
        self.norm, self.first, self.second = nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight
        self.calls = 0

    def forward(self):
        self.calls += 1
        pooled = torch.cat([bags(random_batch(bags)) for bags in (self.bags, self.more)], 1)
        return self.second(self.first(self.norm(pooled))).sub(1).square().sum()

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def trained(seed=0, steps=2, device="cpu", **options):
    model = Model(seed, **options).to(device)
    optimizer = optim.Combined(optim.Adam(model, lr=0.01), torch.optim.AdamW(optim.dense_parameters(model), lr=0.01))
    train(model, optimizer, steps)
    return model, optimizer


def train(model, optimizer, steps, scheduler=None):
    for _ in range(steps):
        model().backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()


def snapshot(model, optimizer=None):
    seeds = [trainer.tables.seed for trainer in trainers_of(model).values()]
    return copy.deepcopy([dict(model.state_dict()), optimizer.state_dict() if optimizer else None, seeds])


def assert_same(actual, expected):
    """Equal in type, order and bits, at every depth, on any device."""
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert_same_bits(actual.cpu(), expected.cpu())
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif hasattr(expected, "tobytes"):
        assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    else:
        assert actual == expected if isinstance(expected, set | frozenset) else repr(actual) == repr(expected)


def assert_refused(path, model, optimizer, match):
    before = snapshot(model, optimizer)
    with pytest.raises(CheckpointError, match=match):
        embank.load(path, model, optimizer)
    assert_same(snapshot(model, optimizer), before)


def file_of(folder, role):
    [path] = folder.glob(f"*-{role}.safetensors")
    return path


def rewrite_manifest(folder, change):
    """Edits the manifest, and gives it the right checksum again."""
    fields = json.loads((folder / "embank.json").read_text())
    del fields["format"], fields["checksum"]
    change(fields)
    (folder / "embank.json").write_bytes(manifest.render(fields))
