"""`bags(batch, features=[...])` against float64 formulas, and against a module that has only those features."""

import pytest
import torch
from torch import nn

import embank
from embank import Batch, Cache, EmbeddingBags, Embeddings, Table, optim
from embank.errors import BatchError, IdError
from embank.stores import Host
from tests.support.reference import Reference, assert_near, assert_same_bits, random_batch, tensors_of, weights_of
from tests.support.tables import mixed_tables, pooled_tables, sequence_tables

FORMS = {
    "fixed": {},
    "variable": {"sizes": [[2, 1], [0, 3], [1, 1], [4, 0], [2, 2]]},
    "inverse": {"sizes": [2, 3, 2, 4, 2], "inverse": torch.tensor([[0, 1, 1]]).repeat(5, 1)},
}


@pytest.mark.long_in_interpreter
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("features", [["likes", "user"], ["tag", "likes", "history"]])
def test_only_the_listed_features_are_looked_up_and_trained(device, form, features):
    bags = EmbeddingBags(mixed_tables(), device=device)
    reference, optimizer = Reference(bags), optim.SGD(bags, lr=0.5)
    batch = random_batch(bags, names=["history", "user", "tag", "likes", "item"], weighted=True, **FORMS[form])
    output, wanted = bags(batch, features=features), reference(batch)
    found = bags.split(output, batch, features=features)
    assert list(found) == features and isinstance(output, tuple) == ("tag" in features)
    for name in features:
        assert_near(found[name], wanted[name])
    if features[0] == "likes" and form != "variable":
        assert_near(output, torch.cat([wanted[name] for name in features], 1))
    for outputs in (tensors_of(output), [wanted[name] for name in features]):
        sum(out.square().sum() for out in outputs).backward()
    assert set(bags.gradients()) == {name for name, weight in reference.weights.items() if weight.grad is not None}
    optimizer.step()
    for name, rows in weights_of(bags).items():
        before = reference.weights[name]
        assert_near(rows, before if before.grad is None else before - 0.5 * before.grad)


def test_served_modules_and_sequences_take_features_too(tmp_path):
    bags, batch = EmbeddingBags(pooled_tables()), Batch.from_dict({"a": [1, 2], "c": [[3, 4], [5]]})
    wanted = torch.cat([bags.read("b", [3, 5]), bags.read("a", [1, 2])], 1)
    wanted[0, :10] = bags.read("b", [3, 4]).mean(0)
    with embank.Publisher(bags, tmp_path, precision="fp32") as publisher:
        publisher.flush()
    with embank.Replica(tmp_path) as replica, replica.pinned() as pinned:
        for served in (embank.quantize(bags, "fp32"), replica, pinned):
            assert_near(served(batch, features=["c", "a"]), wanted)
    sequences = Embeddings(sequence_tables())
    assert_same_bits(sequences(batch, features=["c"]), sequences.read("b", [3, 4, 5]))


def test_bad_input_names_the_right_feature():
    batch = Batch.from_dict({"a": [99], "c": [99]})
    with pytest.raises(IdError, match="feature 'c': id 99"):
        EmbeddingBags(pooled_tables())(batch, features=["c"])
    bags = EmbeddingBags(pooled_tables(), out_of_range="skip")
    bags(batch, features=["c"])
    assert bags.skipped_ids() == {"a": 0, "b": 0, "c": 1}
    for features, problem in (
        ("a", "a list"),
        ([], "a list"),
        (["z"], "a list"),
        (["a", "a"], "twice"),
        (["b"], "lacks"),
    ):
        with pytest.raises(BatchError, match=problem):
            bags(batch, features=features)
    with pytest.raises(BatchError, match="names its own"):
        bags(Batch(batch.ids, batch.offsets), features=["a"])


def test_a_towers_batch_is_prefetched_and_never_taken_for_anothers():
    bags = EmbeddingBags([Table(name, 50, 16, storage=Host()) for name in "ab"], cache=Cache("1MiB"))
    first = Batch.from_dict({"a": [1, 2]})
    for batch in embank.prefetching([first], bags):
        other = bags(Batch(batch.ids, batch.offsets, features=["b"]), features=["b"])
        assert_same_bits([other, bags(batch, features=["a"])], [bags.read(name, [1, 2]) for name in "ba"])
    bags.reset_cache_stats()
    for batch in embank.prefetching([first], bags):
        assert bags.cache_stats().total.calls == 1
        bags(batch, features=["a"])
    assert bags.cache_stats().total.calls == 1


class Tower(nn.Module):
    def __init__(self, bags):
        super().__init__()
        self.bags = bags

    def forward(self, ids):
        return self.bags(Batch.from_dict({"b": ids, "c": ids + 1}), features=["c", "b"])


@pytest.mark.long
def test_it_compiles_and_exports():
    tower, ids = Tower(EmbeddingBags(pooled_tables())), torch.tensor([1, 5])
    wanted = torch.cat([tower.bags.read("b", ids + 1), tower.bags.read("b", ids)], 1)
    out = torch.compile(tower, fullgraph=True, backend="aot_eager")(ids)
    out.sum().backward()
    assert list(tower.bags.gradients()) == ["b"]
    exported = [
        torch.export.export(one, (ids,)).module() for one in (tower, Tower(embank.quantize(tower.bags, "fp32")))
    ]
    assert_same_bits([out, *(program(ids) for program in exported)], [wanted] * 3)
