"""Sharded tables among PyTorch's other features, where ranks could come to make different calls."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import embank
from embank import Batch, EmbeddingBags, Table, optim
from embank.distributed import ShardedBags
from embank.errors import UsageError
from embank.ids import Hashed
from tests.support.ranks import on_ranks
from tests.support.reference import assert_near, assert_same_bits, random_batch, weights_of
from tests.support.sharding import assert_same_rows, plans, tables, train_both, twins


class Towers(nn.Module):
    """Two modules that may be sharded, a plain one that is frozen, and a layer that some batches leave out."""

    def __init__(self, group, recompute=None, optional=False, device=None):
        super().__init__()
        torch.manual_seed(1)
        kind, options = (ShardedBags, dict(group=group)) if group else (EmbeddingBags, {})
        self.left, self.right = (
            kind(tables()[:1], device=device, **options),
            kind(tables()[2:], device=device, **options),
        )
        self.plain = EmbeddingBags([Table("p", 7, 16)]).requires_grad_(False)
        self.bottom, self.top = nn.Linear(3, 48), nn.Linear(48, 1)
        self._recompute, self._optional = recompute, optional

    def forward(self, batch):
        ids = batch.ids[: len(batch.ids) // 3].view(-1, 3)
        dense = self.bottom(ids.to(self.top.weight.dtype) / 7) if len(ids) or not self._optional else 0

        def rest(dense):
            pooled = torch.cat([bags(batch) for bags in (self.left, self.right, self.plain)], 1)
            return self.top((pooled.to(self.top.weight.dtype) + dense).tanh()).float().sub(1).square().sum()

        return rest(dense) if self._recompute is None else checkpoint(rest, dense, use_reentrant=self._recompute)


def trained(model, group, in_backward=False, context=contextlib.nullcontext, no_sync=contextlib.nullcontext):
    """Steps of two batches, of which the first rank has none at times, with an evaluation after each."""
    rank, size = (group.rank(), group.size()) if group else (0, 1)
    inner, all_ids = getattr(model, "module", model), torch.randint(7, (6, 6, 3), generator=torch.manual_seed(2))
    own = [ids.tensor_split([(n + 1) % 3][: size - 1])[rank] for n, ids in enumerate(all_ids)]
    batches = [Batch.from_dict(dict.fromkeys("adp", ids)) for ids in own]
    dense = torch.optim.SGD(optim.dense_parameters(model), lr=0.01)
    optimizer = optim.Combined(optim.SGD(model, lr=0.1, in_backward=in_backward), dense)
    for number, batch in enumerate(embank.prefetching(batches, model)):
        with contextlib.nullcontext() if number % 2 else no_sync():
            with context():
                loss = model(batch)
            (loss * size / 12).backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                model.eval()(batches[0])
            model.train()
    return [*weights_of(inner.left).values(), *weights_of(inner.right).values()]


def autocast():
    return torch.autocast("cpu", torch.bfloat16)


@on_ranks(2)
@pytest.mark.parametrize(
    ("of_model", "of_ddp", "of_loop"),
    [
        ({}, {}, dict(no_sync=True)),
        ({}, {}, dict(in_backward=True)),
        ({}, {}, dict(context=autocast)),
        (dict(recompute=False), {}, {}),
        (dict(recompute=True), dict(static_graph=True), {}),
        (dict(optional=True), dict(find_unused_parameters=True), {}),
    ],
    ids=["no_sync", "in_backward", "autocast", "recomputed", "static_graph", "unused"],
)
def test_ddps_options_give_what_one_process_does(group, of_model, of_ddp, of_loop):
    model = DistributedDataParallel(Towers(group, **of_model), process_group=group, **of_ddp)
    syncing = dict(no_sync=model.no_sync) if of_loop.pop("no_sync", False) else {}
    found, expected = trained(model, group, **of_loop, **syncing), trained(Towers(None, **of_model), None, **of_loop)
    for pair in zip(found, expected, strict=True):
        assert_near(*pair, torch.bfloat16 if "context" in of_loop else torch.float32)


@on_ranks(2)
def test_fsdp_takes_tables_from_the_meta_device_and_mixed_precision(group):
    model, options = Towers(group, device="meta"), dict(mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    del model.plain
    fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"), **options)
    model.plain, _ = Towers(None).plain, [bags.to_empty(device="cpu") for bags in (model.left, model.right)]
    for pair in zip(trained(model, group), trained(Towers(None), None), strict=True):
        assert_near(*pair, torch.bfloat16)


@on_ranks(2)
def test_torch_can_get_and_set_the_models_state_dict(group):
    declared = [*tables(), Table("training", 9, 16, ids=Hashed())]  # which is also an attribute of a module
    for kind, options in ((ShardedBags, dict(group=group)), (EmbeddingBags, {})):
        first, second = (nn.Sequential(kind(declared, seed=seed, **options), nn.Linear(68, 2)) for seed in (0, 1))
        set_model_state_dict(second, get_model_state_dict(first))
        assert_same_bits(weights_of(second[0]), weights_of(first[0]))


@on_ranks(3)
def test_ranks_that_come_to_different_calls_are_told(group):
    bags, rank = ShardedBags(tables(), group=dist.new_group()), group.rank()  # which is of no use afterwards
    with torch.set_grad_enabled(rank == 0), pytest.raises(UsageError, match="rank 1 to a lookup without gradients"):
        bags(random_batch(bags))
    loader = [random_batch(bags)] * (4 if rank else 2)
    with pytest.raises(UsageError, match="rank 1 to a prefetch"):
        for batch in embank.prefetching(loader, bags):
            bags(batch)


@on_ranks(2)
def test_weights_that_one_rank_trains_are_recomputed_by_none(group):
    sharded, single = twins(group, tables(), plans(group)[1])
    batches = [random_batch(single, weighted=weighted) for weighted in (False, True)]
    batches[1].weights.requires_grad_()
    real = sharded.forward
    sharded.forward = lambda batch: checkpoint(real, batch, use_reentrant=False)
    train_both(group, sharded, single, [optim.SGD(bags, lr=0.1) for bags in (sharded, single)], batches)
    assert_same_rows(sharded, single)


def plain_model(**options):
    return nn.Sequential(EmbeddingBags([Table("p", 7, 16)], **options), nn.Linear(16, 1))


def wrapped(how, model, group):
    if how == "ddp":
        return DistributedDataParallel(model, process_group=group)
    if how.startswith("fsdp1"):
        options = dict(ignored_modules=[model[0]] if "ignored" in how else None, use_orig_params=True)
        return FullyShardedDataParallel(model, group, device_id=torch.device("cpu"), **options)
    ignored = set(model[0].parameters()) if "ignored" in how else None
    return fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"), ignored_params=ignored)


WRAPPERS = ["ddp", "fsdp1", "fsdp1 ignored", "fsdp2", "fsdp2 ignored"]


@on_ranks(2)
@pytest.mark.parametrize("how", WRAPPERS)
@pytest.mark.parametrize("rows", ["drawn alike", "drawn apart", "loaded"])
def test_frozen_plain_tables_must_start_alike_on_all_ranks(group, how, rows):
    torch.manual_seed(0 if rows == "drawn alike" else group.rank())
    model, refused = plain_model(), torch.zeros(())
    model[0].freeze("p")
    if rows == "loaded":
        model[0].state_dict()["p.weight"].fill_(1)
    outer, refusals = wrapped(how, model, group), []
    model[0].forward = catching(model[0].forward, refusals)  # so that both ranks go on to the wrapper's calls
    outer(Batch.from_dict({"p": [1, 2]})).sum().backward()
    dist.all_reduce(refused.add_(len(refusals)), group=group)
    assert refused == (rows == "drawn apart" and how != "ddp")  # which copies the first rank's
    assert all("seed=" in str(error) for error in refusals)


def catching(forward, errors):
    def call(batch):
        try:
            return forward(batch)
        except UsageError as error:
            errors.append(error)
            return torch.zeros(2, 16)

    return call
