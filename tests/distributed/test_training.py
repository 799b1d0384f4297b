"""Sharded tables in a whole training loop: beside DDP or FSDP, over stores, and with prefetching."""

import copy
import inspect
import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import embank
from embank import Batch, Cache, EmbeddingBags, optim
from embank.cache.lease import MAX_DEPTH
from embank.distributed import ShardedBags
from embank.optim import TableOptimizer
from embank.stores import Disk, Host, Redis
from embank.tables.sharding import is_spread
from tests.support.ranks import on_ranks, run
from tests.support.reference import assert_near, assert_same_bits, random_batch, train, weights_of
from tests.support.sharding import assert_same_rows, plans, tables, train_both, twins


class Model(nn.Module):
    def __init__(self, bags):
        super().__init__()
        torch.manual_seed(1)
        self.bags, self.head = bags, nn.Sequential(nn.Linear(52, 7), nn.Tanh(), nn.Linear(7, 1))

    def forward(self, ids):
        return self.head(self.bags(Batch.from_dict(dict.fromkeys(self.bags.features, ids)))).sub(1).square().sum()


def wrapped(group, how):
    if group is None:
        return Model(EmbeddingBags(tables(), seed=0))
    model = Model(ShardedBags(tables(), group=group, plan=plans(group)[2], seed=0))
    if how == "ddp":
        return nn.parallel.DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)
    return fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))


def fit(group, how, steps, path=None, saves=False):
    """Ranks have unequal shares of each batch of 12, the first one none at times. Step 2 overflows on one rank."""
    model, (rank, size) = wrapped(group, how), (group.rank(), group.size()) if group else (0, 1)
    optimizer = optim.Combined(optim.Adam(model, lr=0.05), torch.optim.Adam(model.parameters(), lr=0.01))
    scaler, norms = torch.amp.GradScaler("cpu", growth_interval=3), []
    if path and not saves:
        scaler.load_state_dict(embank.load(path, model, optimizer))
    for step in steps:
        for ids in torch.randint(7, (2, 12, 3), generator=torch.Generator().manual_seed(step)):
            own = ids.tensor_split([step % 3, 7][: size - 1])[rank]
            scaler.scale(model(own) * size / 24).backward()
        if step == 2:
            bags = getattr(model, "module", model).bags
            bags(random_batch(bags)).sum().mul(torch.inf if rank == size - 1 else 0).backward()
        scaler.unscale_(optimizer)
        norms.append(optim.clip_grad_norm_(model, 0.5))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    if saves:
        embank.save(path, model, optimizer, scaler.state_dict())
    inner = getattr(model, "module", model)
    dense = [p.full_tensor() if is_spread(p) else p for p in inner.head.parameters()]
    finite = torch.stack(norms).nan_to_num(-1, -1)
    return [*weights_of(inner.bags).values(), *(p.detach() for p in dense), torch.tensor(scaler.get_scale())], finite


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
@pytest.mark.parametrize("size", [2, 3])
def test_ranks_equal_one_process_with_accumulation_clipping_and_loss_scaling(size, how):
    expected, norms = fit(None, how, range(7))
    assert norms[2] == -1 and norms[0] > 0.5
    for found, found_norms in run(size, fit, how=how, steps=range(7)):
        for one, wanted in zip([*found, found_norms], [*expected, norms], strict=True):
            assert_near(one, wanted)


@pytest.mark.parametrize(("first", "second"), [("fsdp", "fsdp"), ("ddp", "fsdp"), ("fsdp", "ddp"), ("fsdp", None)])
def test_dense_state_is_dealt_out_again_too(tmp_path, first, second):
    run(3, fit, how=first, steps=range(4), path=tmp_path, saves=True)
    options = dict(how=second, steps=range(4, 7), path=tmp_path)
    found, _ = run(2, fit, **options)[0] if second else fit(None, **options)
    for one, wanted in zip(found, fit(None, None, range(7))[0], strict=True):
        assert_near(one, wanted)


@on_ranks(2)
def test_every_optimizer_groups_and_freezing_work_on_shards(group):
    kinds = [kind for kind in vars(optim).values() if inspect.isclass(kind) and kind.__bases__ != (object,)]
    kinds = [kind for kind in kinds if issubclass(kind, TableOptimizer) and kind is not TableOptimizer]
    assert len(kinds) >= 10
    for kind in kinds:
        sharded, single = twins(group, tables()[::2], {"a": 1, "d": (0, 1)})
        groups = [{"tables": ["a"], "lr": 0.02}, {"tables": ["d"]}]
        optimizers = [kind(bags, lr=0.01, tables=copy.deepcopy(groups)) for bags in (sharded, single)]
        for step in range(4):
            for bags in (sharded, single):
                bags.freeze("a") if step == 1 else bags.unfreeze("a")
            train_both(group, sharded, single, optimizers, [random_batch(single, 3 * (step != 2)) for _ in range(2)])
        assert_same_rows(sharded, single)


@on_ranks(3)
def test_torchs_own_clipping_sees_the_whole_tables(group):
    for order in (2, 1, torch.inf):
        sharded, single = twins(group, tables(), plans(group)[2])
        train_both(group, sharded, single, [], [random_batch(single) for _ in range(3)])
        assert_near(*(nn.utils.clip_grad_norm_(bags.parameters(), 0.1, order) for bags in (sharded, single)))
        sharded.zero_grad()
        assert not sharded.gradients()


def over_stores(group, storage):
    results = []
    for own in (None, storage):
        bags = ShardedBags(tables(storage=own), group=group, plan=plans(group)[2], cache=own and Cache("4KiB"))
        optimizer = optim.Adam(bags, lr=0.1)
        torch.manual_seed(group.rank())
        batches = [random_batch(bags, 4 * group.rank(), weighted=step % 3 == 0) for step in range(9)]
        for batch in embank.prefetching(batches, bags) if own else batches:
            train(bags, optimizer, batch)
        results.append(weights_of(bags))
    assert_same_bits(*results)
    stats = bags.cache_stats().total
    bags.close()
    return stats


@pytest.mark.parametrize("kind", ["host", "disk", "redis"])
def test_stores_caches_and_prefetching_change_no_bit(tmp_path, request, kind):
    storage = Redis(request.getfixturevalue("redis_server").url) if kind == "redis" else Host()
    first, idle, last = run(3, over_stores, storage=Disk(tmp_path) if kind == "disk" else storage)
    assert (first.calls, idle.calls, last.calls) == (9, 0, 9)


@on_ranks(2)
def test_a_prefetch_sends_the_ids_ahead_and_is_only_a_hint(group):
    sharded, single = twins(group, tables(storage=Host()), plans(group)[1], Cache("64KiB"))
    optimizers, rank = [optim.SGD(bags, lr=0.1) for bags in (sharded, single)], group.rank()
    steps = [[random_batch(single) for _ in range(2)] for _ in range(8)]
    for step in steps[:2]:
        sharded.prefetch(step[rank])
    with torch.no_grad():
        sharded(steps[7][rank])
    assert sharded.cache_stats().total.calls == 2  # that lookup's, and the first prefetch's
    sharded.prefetch(steps[2][rank])
    with pytest.MonkeyPatch.context() as patch:
        calls, real = [], dist.all_to_all_single
        patch.setattr(dist, "all_to_all_single", lambda *a, **k: calls.append(a[1].dtype) or real(*a, **k))
        sharded._exchange._advance()
        calls.clear()
        train_both(group, sharded, single, optimizers, steps[0])
    assert calls == [torch.int64, torch.float32, torch.float32]  # a header, vectors and gradients, but no ids

    steps[1][1].ids.zero_()  # changed on one rank
    train_both(group, sharded, single, optimizers, steps[1])
    for step in steps[3:6]:
        sharded.prefetch(step[rank])
    for step in (steps[4], steps[3], [steps[5][0], steps[2][1]], steps[5], steps[5]):
        train_both(group, sharded, single, optimizers, step)
    assert_same_rows(sharded, single)
    assert not sharded._exchange._prefetches.waiting


@on_ranks(2)
def test_ranks_drop_the_same_prefetches_though_only_one_keeps_its_batches(group):
    sharded, single = twins(group, tables(), plans(group)[1])
    steps = [[random_batch(single) for _ in range(2)] for _ in range(MAX_DEPTH + 3)]
    for step in steps[:-2]:
        sharded.prefetch(step[0] if group.rank() == 0 else copy.deepcopy(step[1]))
    for step in steps[-2:]:
        sharded.prefetch(step[group.rank()])
    assert len(sharded._exchange._prefetches.waiting) == MAX_DEPTH
    train_both(group, sharded, single, [], steps[-2])
    assert len(sharded._exchange._prefetches.waiting) == 1


def until_a_rank_dies(group):
    bags = ShardedBags(tables(), group=group, plan=plans(group)[1])
    optimizer = optim.SGD(bags, lr=0.1)
    with pytest.raises(RuntimeError):
        for step, batch in enumerate(embank.prefetching([random_batch(bags) for _ in range(9)], bags)):
            if (step, group.rank()) == (3, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            train(bags, optimizer, batch)
    return step


def test_a_killed_rank_makes_the_other_raise():
    step, killed = run(2, until_a_rank_dies)
    assert step in (2, 3) and isinstance(killed, EOFError)
