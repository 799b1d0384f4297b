"""Sharded tables beside the same tables in one process. Every rank makes every rank's batches, from one seed."""

import random
from dataclasses import replace

import torch

from embank import Batch, EmbeddingBags, Table, optim
from embank.distributed import ShardedBags
from embank.ids import Pruned
from embank.init import Normal
from tests.support.reference import assert_near, assert_same_bits, random_batch, tensors_of, weights_of


def tables(**options):
    return [
        Table("a", 7, 16, init=Normal(), **options),
        Table("b", 30, 10, features={"b": "mean", "c": "sum"}, init=Normal(), **options),
        Table("d", 101, 16, pooling="mean", **options),
    ]


def plans(group):
    """Whole tables with a rank left idle, divided ones, and a mixture."""
    everyone, last = range(group.size()), group.size() - 1
    return [
        {"a": last, "b": last, "d": last},
        {"a": everyone, "b": everyone, "d": everyone},
        {"a": 0, "b": {0, last}, "d": last},
    ]


def twins(group, declared, plan=None, cache=None, **options):
    """The gradients of all ranks add up, as they do in one process that looks up each rank's batch."""
    options.setdefault("seed", 0)
    sharded = ShardedBags(declared, group=group, plan=plan, average_gradients=False, cache=cache, **options)
    options.pop("wire_dtype", None)
    return sharded, EmbeddingBags([replace(table, storage=None) for table in declared], **options)


def train_both(group, sharded, single, optimizers, batches, dtype=torch.float32):
    """One step. It compares this rank's output, and the gradient of its weights."""
    own = batches[group.rank()]
    mine = _learnable(own) if own.weights is not None and own.weights.requires_grad else own
    outputs = tensors_of(sharded(mine))
    _loss(outputs).backward()
    for batch in batches:
        expected = tensors_of(single(batch.to(single.device)))
        _loss(expected).backward()
        for out, wanted in zip(outputs, expected, strict=True) if batch is own else ():
            assert (out.dtype, out.shape) == (wanted.dtype, wanted.shape)
            assert_near(out, wanted, dtype)
    if mine is not own:
        assert_near(mine.weights.grad, own.weights.grad, dtype)
    for optimizer in optimizers:
        optimizer.step()


def assert_same_rows(sharded, single, ids=None, dtype=torch.float32):
    for table in single.tables:
        own = torch.arange(table.rows) if ids is None else ids
        assert_near(sharded.read(table.name, own), single.read(table.name, own), dtype)


def _learnable(batch):
    options = dict(features=batch.features, batch_sizes=batch.batch_sizes, inverse=batch.inverse)
    return Batch(batch.ids, batch.offsets, batch.weights.detach().requires_grad_(), **options)


def _loss(outputs):
    return sum((out.float() - 1).square().sum() for out in outputs) / 8


def any_batch(bags, dice):
    names = dice.sample([*bags.features, "other"], len(bags.features) + 1) if dice.random() < 0.5 else None
    count, options = len(names or bags.features), {}
    sizes = dice.choice(
        [
            dice.choice([0, 1, 9, 40]),
            [dice.randrange(6) for _ in range(count)],
            [[dice.randrange(4), dice.randrange(4)] for _ in range(count)],
        ]
    )
    if isinstance(sizes, list) and isinstance(sizes[0], int) and dice.random() < 0.7:
        options["inverse"] = torch.stack([torch.randint(max(size, 1), (7,)) for size in sizes])
    batch = random_batch(bags, sizes, dice.choice([1, 1, 6]), dice.random() < 0.4, names, **options)
    if batch.weights is not None:
        batch.weights.requires_grad_(dice.random() < 0.5)
    if dice.random() < 0.5:
        batch.ids, batch.offsets = batch.ids.int(), batch.offsets.int()
    return batch


def compare_steps(group, declared, plan, steps, dtype=torch.float32, **options):
    sharded, single = twins(group, declared, plan, **options)
    assert_same_bits(weights_of(sharded), weights_of(single))
    optimizers, dice = [optim.SGD(bags, lr=0.1) for bags in (sharded, single)], random.Random(0)
    for _ in range(steps):
        train_both(group, sharded, single, optimizers, [any_batch(single, dice) for _ in range(group.size())], dtype)
    assert_same_rows(sharded, single, dtype=dtype)


def of_every_pooling():
    return [*tables()[1:], Table("e", 9, 16, pooling=None, ids=Pruned(9))]
