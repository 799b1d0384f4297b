"""A bad id or offset is named, and changes nothing."""

import pytest
import torch

from embank import Batch, EmbeddingBags, Embeddings, Table, optim, quantize
from embank.errors import BatchError, IdError, UsageError
from embank.init import Normal
from tests.support.reference import assert_same_bits, check_step, train, weights_of


def module(device, pooling="mean", **options):
    tables = [Table("a", 6, 16, init=Normal()), Table("items", 4, 16, features=["b"], pooling=pooling, init=Normal())]
    return EmbeddingBags(tables, device=device, **options)


def assert_refused(bags, batch, error, message):
    optimizer, before, batch = optim.Adam(bags), weights_of(bags), batch.to(bags.device)
    given = batch.ids.clone(), batch.offsets.clone()
    with pytest.raises(error, match=message):
        train(bags, optimizer, batch)
        bags.check()  # a GPU reports late
    assert_same_bits((batch.ids, batch.offsets), given)
    optimizer.step()
    assert_same_bits(weights_of(bags), before)
    assert [int(state["step"]) for state in optimizer.state.values()] == [0, 0]
    train(bags, optimizer, Batch([0, 1], [0, 1, 2]).to(bags.device))
    assert [int(state["step"]) for state in optimizer.state.values()] == [1, 1]


@pytest.mark.parametrize("pooling", ["mean", None])
@pytest.mark.parametrize("bad", [-1, 4, 2**32, 2**63 - 1, -(2**63)])
def test_bad_id(device, bad, pooling):
    message = f"feature 'b': id {bad} at position 3 is outside table 'items', which has 4 rows"
    assert_refused(module(device, pooling), Batch([5, 0, 1, bad], [0, 2, 4]), IdError, message)


@pytest.mark.parametrize("pooling", ["mean", None])
@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([1, 1, 2, 3, 4], "feature 'a': offset 1 at position 0"),
        ([0, 1, 2, 3, 3], "feature 'b': offset 3 at position 4"),
        ([0, 1, 2, 3, 9], "feature 'b': offset 9 at position 4"),
        ([0, 1, 3, 2, 4], "feature 'b': offset 2 at position 3"),
        ([0, -(2**40), 2, 3, 4], "feature 'a': offset -1099511627776 at position 1"),
        ([0, 1, 2**40, 3, 4], "feature 'a': offset 1099511627776 at position 2"),
    ],
)
def test_bad_offsets_raise_even_when_ids_are_skipped(device, offsets, message, pooling):
    assert_refused(module(device, pooling, out_of_range="skip"), Batch([0, 1, 2, 3], offsets), BatchError, message)


@pytest.mark.parametrize("pooling", ["mean", None])
@pytest.mark.parametrize("bad", [-1, 1])
def test_bad_inverse(device, bad, pooling):
    batch = Batch([0, 1, 2], [0, 1, 2, 3], batch_sizes=[2, 1], inverse=[[1, 0], [0, bad]])
    assert_refused(module(device, pooling, out_of_range="skip"), batch, BatchError, "feature 'b': inverse")


def test_wrong_id_counts(device):
    assert_refused(module(device, None), Batch([0, 1, 2], [0, 1, 3], id_counts=[2, 1]), BatchError, "id_counts")


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (Batch([0], [0, 1]), "2 features need"),
        (Batch([], []), "offsets has 0 entries"),
        (Batch([0], [0, 1], batch_sizes=[1]), "1 entries for 2 features"),
        (Batch([0], [0, 1], batch_sizes=[1, 1]), r"needs 2 \+ 1"),
        (Batch([0], [0, 1, 1], features=["a", "B"]), r"lacks the features \['b'\]"),
        (Batch([0], [0, 1, 1, 1], features=["a", "b", "a"]), "names a feature twice"),
        (Batch([0], [0, 1, 1], inverse=[[0]]), "needs 2 features x samples"),
        (Batch([0], [0, 1, 1]).to("meta"), "the batch is on meta"),
        ({"a": [[0]]}, "Batch.from_dict"),
    ],
)
def test_batch_that_does_not_fit(batch, message):
    with pytest.raises(BatchError, match=message):
        module("cpu")(batch)


@pytest.mark.parametrize("pooling", ["mean", None])
def test_skip_drops_and_counts(device, pooling):
    bags = module(device, pooling, out_of_range="skip")
    batch = Batch([6, 1, -1, 2, 4, 3, 2**32], [0, 2, 3, 6, 7], torch.randn(7))
    first_rows = bags.read("a", [0]), bags.read("items", [0])
    check_step(bags, batch)
    assert bags.skipped_ids() == {"a": 2, "b": 2}
    assert batch.ids.tolist() == [6, 1, -1, 2, 4, 3, 2**32]
    assert_same_bits((bags.read("a", [0]), bags.read("items", [0])), first_rows)


def test_an_offset_that_overflows_32_bits(device):
    batch = Batch(torch.zeros(256, dtype=torch.long), [2**31 + 128, 256]).to(device)
    bags = Embeddings([Table("t", 10, 16)], device=device)
    with pytest.raises(BatchError, match="offset 2147483776"):
        bags(batch)
        bags.check()


def test_a_batch_that_was_changed_after_it_was_made():
    batch = Batch([0, 1], [0, 1, 2])
    batch.ids = batch.ids.short()
    with pytest.raises(BatchError, match="dtype"):
        module("cpu")(batch)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("kind", ["training", "no gradient", "quantized"])
def test_jit_trace_is_refused(kind):
    bags = quantize(module("cpu"), "int8") if kind == "quantized" else module("cpu")
    with torch.set_grad_enabled(kind == "training"), pytest.raises(UsageError, match=r"use torch\.export"):
        torch.jit.trace(
            lambda *arrays: bags(Batch(*arrays)), (torch.tensor([0, 1]), torch.arange(3)), check_trace=False
        )
