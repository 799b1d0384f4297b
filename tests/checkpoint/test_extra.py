import random
import re
from collections import Counter, OrderedDict, defaultdict, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler as schedulers

import embank
from embank.checkpoint import read_extra
from embank.errors import CheckpointError
from tests.support.checkpoints import assert_same, train, trained


def round_trip(folder, extra):
    embank.save(folder, nn.Identity(), extra=extra)
    return read_extra(folder)


def test_every_supported_type(tmp_path):
    shared = torch.arange(6.0).view(2, 3)
    extra = {
        "numbers": [
            0,
            True,
            -0.0,
            1.0,
            1e-320,
            float("inf"),
            -float("inf"),
            float("nan"),
            2**53 + 1,
            -(7**9000 % 10**99),
        ],
        "keys": {1: "a", "1": "b", (1, b"x"): None, None: 1.5, "tensor": "not a tag"},
        "containers": [(), {1, "a"}, frozenset([2]), Counter([3, 3]), OrderedDict(b=1, a=2)],
        "text": ["", "\ud800", "é\n\0", b"", b"\xff"],
        "tensors": [shared, shared, shared.T, shared[:, 1], shared[1, 1], shared.bfloat16(), shared.shape],
        "views": [torch.tensor([1j]).conj(), torch.tensor([1j]).conj().imag, torch.ones(1).expand(3), torch.ones(0)],
        "arrays": [np.eye(2)[:, 0], np.array(3), np.zeros((0, 2), ">i2"), np.array(["ab"]), np.eye(2, 3).T],
        "scalars": [np.float64(1), np.float32("nan"), np.bool_(True), np.uint64(2**63), np.datetime64("2020-01-02")],
        "a.b": torch.zeros(1),
        "a": {"b": torch.ones(1)},
        "rng": [random.getstate(), np.random.get_state(), np.random.default_rng(1).bit_generator.state],
        "scaler": torch.amp.GradScaler("cpu").state_dict(),
    }
    assert_same(round_trip(tmp_path, extra), extra)
    assert round_trip(tmp_path, 7**9000) == 7**9000  # beyond what Python turns into decimal digits


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()


@settings(max_examples=40)
@given(st.recursive(LEAVES, lambda items: st.lists(items) | st.tuples(items) | st.dictionaries(LEAVES, items)))
def test_any_nest_of_plain_values(tmp_path, extra):
    assert_same(round_trip(tmp_path, extra), extra)


def test_every_stock_scheduler(tmp_path):
    model, optimizer = trained(steps=0)
    arguments = {
        "LambdaLR": [lambda epoch: 0.5],
        "MultiplicativeLR": [lambda epoch: 0.5],
        "StepLR": [2],
        "MultiStepLR": [[1, 3]],
        "ConstantLR": [],
        "LinearLR": [],
        "ExponentialLR": [0.9],
        "PolynomialLR": [],
        "CosineAnnealingLR": [5],
        "CosineAnnealingWarmRestarts": [3],
        "ReduceLROnPlateau": [],
        "CyclicLR": [0.01, 0.1],
        "OneCycleLR": [0.1, 10],
        "SequentialLR": [[schedulers.LinearLR(optimizer), schedulers.MultiStepLR(optimizer, [2])], [2]],
    }
    made = [getattr(schedulers, name)(optimizer, *values) for name, values in arguments.items()]
    made += [schedulers.ChainedScheduler(made[2:4]), torch.optim.swa_utils.SWALR(optimizer, 0.01)]
    train(model, optimizer, 1, made[3])
    states = [scheduler.state_dict() for scheduler in made]
    for state in states:
        state.pop("anneal_func", None)  # older versions of SWALR keep a function
    embank.save(tmp_path, model, optimizer, states)
    other, other_optimizer = trained(1)
    assert_same(embank.load(tmp_path, other, other_optimizer), states)
    assert other_optimizer.param_groups[0]["max_lr"] == 0.1


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    "value",
    [
        object(),
        print,
        defaultdict(int),
        namedtuple("Point", "x")(1),
        np.array([None]),
        np.zeros(1, "i4,i4"),
        np.ma.array([1]),
        torch.eye(2).to_sparse(),
        torch.ones(1, device="meta"),
        torch.empty(1, dtype=torch.bits8),
        {object(): 1},
        cycle(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_is_refused_by_its_key_before_writing(tmp_path, value):
    with pytest.raises(CheckpointError, match=re.escape("cannot save extra['loader'][1]")):
        round_trip(tmp_path / "new", {"loader": [0, value]})
    assert not (tmp_path / "new").exists()


def test_a_manifest_too_large_to_read_is_not_written(tmp_path):
    with pytest.raises(CheckpointError, match="as tensors or arrays"):
        round_trip(tmp_path / "new", "x" * 2**26)
    assert not (tmp_path / "new").exists()
