"""`Table`, `Batch` and the initializers."""

import pickle

import numpy as np
import pytest
import torch

from embank import Batch, Table, init
from embank.errors import BatchError, ConfigError


@pytest.mark.parametrize(
    "change",
    [
        *({"name": ""}, {"rows": 0}, {"rows": 2**47 + 1}, {"rows": 1e6}, {"dim": 16_385}, {"dim": True}),
        *({"features": "abc"}, {"features": []}, {"features": ["a", "a"]}, {"features": {"a": "max"}}),
        *({"pooling": "none"}, {"dtype": torch.float64}, {"init": torch.nn.init.normal_}, {"storage": "/"}, {"ids": 1}),
    ],
)
def test_bad_table(change):
    with pytest.raises(ConfigError, match=next(iter(change)) + "|pooling"):
        Table(**{"name": "t", "rows": np.int64(5), "dim": 4, **change})


@pytest.mark.parametrize(
    "make", [lambda: init.Uniform(1, 0), lambda: init.Normal(0, -1), lambda: init.Constant(np.nan)]
)
def test_bad_init(make):
    with pytest.raises(ConfigError):
        make()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    ("bags", "offsets"),
    [
        ([[1, 2], [], [3]], [0, 2, 2, 3]),
        ([np.array([1]), np.array([2, 3])], [0, 1, 3]),
        ([torch.tensor([1, 2]), torch.tensor([]), torch.tensor([3])], [0, 2, 2, 3]),
        ([1, 2, 3], [0, 1, 2, 3]),
        (list(torch.tensor([1, 2, 3])), [0, 1, 2, 3]),
        (np.array([[1, 2, 3]]), [0, 3]),
        (np.ma.masked_equal([[1, 0], [0, 0], [2, 3]], 0), [0, 1, 1, 3]),
        (np.ma.masked_equal([1, 0, 2, 3], 0), [0, 1, 1, 2, 3]),
        (list(np.ma.masked_equal([[1, 2], [0, 3]], 0)), [0, 2, 3]),
        (([1, 2], [3]), [0, 2, 3]),
        (torch.tensor([[1], [2], [3]], dtype=torch.int32), [0, 1, 2, 3]),
        (lambda: torch.nested.nested_tensor([[1], [2, 3]], layout=torch.jagged), [0, 1, 3]),
        (lambda: torch.nested.nested_tensor([[1], [2, 3]]), [0, 1, 3]),
    ],
)
def test_from_dict_takes_any_form_of_bags(bags, offsets):
    batch = Batch.from_dict({"f": bags() if callable(bags) else bags})
    assert (batch.ids.tolist(), batch.offsets.tolist(), batch.features) == ([1, 2, 3], offsets, ("f",))


def test_from_dict_with_weights_and_different_sizes():
    weights = torch.tensor([0.5], requires_grad=True)
    batch = Batch.from_dict({"a": [[1, 2], []], "b": [7], "c": [], "d": [[4]]}, {"b": weights, "d": [[3]]})
    assert batch.weights.tolist() == [1, 1, 0.5, 3] and batch.weights.requires_grad
    assert pickle.loads(pickle.dumps(Batch.from_dict({"a": [1], "b": []}))).batch_sizes == ((1,), (0,))
    assert batch.to("meta").batch_sizes == ((2,), (1,), (0,), (1,))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Batch(torch.ones(2), [0, 2]), "ids must be int32 or int64"),
        (lambda: Batch([[1]], [0, 1]), "ids must be 1-D"),
        (lambda: Batch([1], [0, 1], [1.0, 2.0]), "weights has shape"),
        (lambda: Batch([1], [0, 1], features="ab"), "list of names"),
        (lambda: Batch([1], [0, 1], batch_sizes=[1.5]), "batch_sizes"),
        (lambda: Batch(np.ma.masked_equal([1, 0], 0), [0, 2]), "masked entries"),
        (lambda: Batch(bytearray(b"ab"), [0, 2]), "not bytes"),
        (lambda: Batch.from_dict({}), "at least one"),
        (lambda: Batch.from_dict({"a": [b"ab", b"c"]}), "feature 'a' must be numbers, not text or bytes"),
        (lambda: Batch.from_dict({"a": ([5, 6, 7], [2, 1])}), "lengths or offsets"),
        (lambda: Batch.from_dict({"a": (torch.tensor([5, 6, 7]), torch.tensor([0, 2, 3]))}), "lengths or offsets"),
        (lambda: Batch.from_dict({"a": (np.array([5, 6, 7]), np.array([0, 2]))}), "lengths or offsets"),
        (lambda: Batch.from_dict({"a": [[1.5]]}), "feature 'a' must be int32"),
        (lambda: Batch.from_dict({"a": [["x"]]}), "feature 'a'"),
        (lambda: Batch.from_dict({"a": [[2**64]]}), "feature 'a'"),
        (lambda: Batch.from_dict({"a": [[1], 2]}), "feature 'a'"),
        (lambda: Batch.from_dict({"a": [[1], [2, 3]]}, {"a": [[1, 1], [1]]}), "shape of its ids"),
        (lambda: Batch.from_dict({"a": [1]}, {"b": [1]}), "no ids"),
    ],
)
def test_bad_batch(make, message):
    with pytest.raises(BatchError, match=message):
        make()
