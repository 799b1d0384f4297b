"""What a sharded lookup leaves out of a batch: padding, and the features that were not asked for."""

import pytest
import torch

from embank import Table, optim
from embank.errors import IdError
from embank.ids import Dynamic, Hashed, Pruned
from embank.init import Normal
from tests.support.ranks import on_ranks
from tests.support.reference import assert_near, random_batch, tensors_of
from tests.support.sharding import assert_same_rows, train_both, twins
from tests.support.tables import mixed_tables


@on_ranks(2)
def test_padded_tables_train_as_in_one_process(group):
    maps = {"whole": None, "divided": None, "hashed": Hashed(), "pruned": Pruned(9), "raw": Dynamic()}
    declared = [
        Table(name, 40, 16, features={name: "mean", f"{name}s": None}, init=Normal(), ids=ids, padding_id=1)
        for name, ids in maps.items()
    ]
    sharded, single = twins(group, declared, dict.fromkeys(maps, (0, 1)) | {"whole": 1})
    optimizers = [optim.SGD(bags, lr=0.1) for bags in (sharded, single)]
    for weighted in (False, True):
        batches = [random_batch(single, 6, weighted=weighted) for _ in range(2)]
        for batch in batches:
            batch.ids %= 4
            batch.weights = batch.weights.requires_grad_() if weighted else None
        train_both(group, sharded, single, optimizers, batches)
    assert_same_rows(sharded, single, torch.arange(4))
    for name in maps:
        assert (sharded.rows_of(name, [2, 1]) < 0).tolist() == [False, True]
        with pytest.raises(IdError, match="padding id"):
            sharded.write(name, [1], torch.ones(1, 16))
    assert 1 not in sharded.ids_of("pruned") and 1 not in sharded.ids_of("raw")


@on_ranks(2)
def test_each_rank_looks_up_features_of_its_own_choice(group):
    sharded, single = twins(group, mixed_tables(), {"user": 0, "item": (0, 1), "tag": 1})
    optimizers, chosen = (
        [optim.SGD(bags, lr=0.1) for bags in (sharded, single)],
        [["likes", "item"], ["tag", "history"]],
    )
    for options in ({}, {"sizes": [[2, 1]] * 5}, {"sizes": [2] * 5, "inverse": torch.randint(2, (5, 4))}):
        batches = [random_batch(single, names=single.features[::-1], **options) for _ in chosen]
        sharded.prefetch(batches[group.rank()], features=chosen[group.rank()])
        own = tensors_of(sharded(batches[group.rank()], features=chosen[group.rank()]))
        outputs = [tensors_of(single(batch, features=names)) for batch, names in zip(batches, chosen, strict=True)]
        for out, wanted in zip(own, outputs[group.rank()], strict=True):
            assert_near(out, wanted)
        for tensors in (own, *outputs):
            sum(out.square().sum() for out in tensors).backward()
        assert list(sharded.gradients()) == ["item", "tag"]
        for optimizer in optimizers:
            optimizer.step()
    assert_same_rows(sharded, single)
