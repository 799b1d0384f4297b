"""Plain modules under DDP and FSDP, against torch's modules in one process that sees every rank's batch."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import embank
from embank import Batch, EmbeddingBags, Table, optim
from embank.distributed import Plan, keep_local
from embank.errors import ConfigError, UsageError
from embank.ids import Dynamic, Hashed
from tests.support.ranks import on_ranks
from tests.support.reference import assert_near, assert_same_bits, random_batch, weights_of
from tests.support.sharding import assert_same_rows, tables, train_both
from tests.support.sharding import twins as sharded_twins

WRAPPERS = ["ddp", "fsdp1", "fsdp2"]


class Model(nn.Module):
    """A large table, of which ranks send the rows that they touched, and a small one, which they add up whole."""

    def __init__(self, tied=False):
        super().__init__()
        self.large, self.small = nn.EmbeddingBag(200, 16, padding_idx=0), nn.Embedding(5, 16, padding_idx=0)
        self.hidden, self.head = nn.Linear(16, 16), nn.Linear(16, 5)
        if tied:
            self.head.weight = self.small.weight

    def forward(self, ids, skips=False):
        rows = torch.ones(len(ids), 16) if skips else self.large(ids) + self.small(ids % 5).sum(1)
        return (self.head(self.hidden(rows)) - 1).square().sum() / 50


def wrapped(how, model, group, **options):
    if how == "ddp":
        return DistributedDataParallel(model, process_group=group, **options)
    if how == "fsdp1":
        return FullyShardedDataParallel(model, group, device_id=torch.device("cpu"), use_orig_params=True, **options)
    return fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"), **options)


@contextlib.contextmanager
def no_sync(model):
    if hasattr(model, "no_sync"):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def twins(group, tied=False):
    """Only the first rank's tables start as the stock model's."""
    stock = Model(tied)
    model = embank.convert(copy.deepcopy(stock), min_size=0)
    for module in (model.large, model.small) if group.rank() else ():
        nn.init.ones_(module.weight)
    return stock, model


def assert_same_on_all_ranks(group, tensors):
    dist.all_gather_object(everyones := [None] * group.size(), tensors, group)
    assert_same_bits(everyones, [tensors] * group.size())


def assert_same_tables(group, model, stock):
    rows = [module.weight.detach().clone() for module in (model.large, model.small)]
    assert_same_on_all_ranks(group, rows)
    assert_near(rows[0], stock.large.weight), assert_near(rows[1], stock.small.weight)


@on_ranks(2)
@pytest.mark.parametrize("tied", [pytest.param(False, marks=pytest.mark.long), True], ids=["apart", "tied"])
@pytest.mark.parametrize("how", WRAPPERS)
def test_accumulated_and_clipped_steps_are_torchs(group, tmp_path, how, tied):
    stock, model = twins(group, tied)
    outer = wrapped(how, model, group, **{"ignored_params": {model.small.weight}} if tied and how == "fsdp2" else {})
    optimizer = optim.Combined(optim.SGD(outer, lr=0.5), torch.optim.SGD(optim.dense_parameters(outer), lr=0.5))
    reference = torch.optim.SGD(stock.parameters(), lr=0.5)
    for step in range(3):
        for turn in range(3):
            batches = [torch.randint(200, (0 if (rank, step) == (1, 1) else 4, 3)) for rank in range(group.size())]
            with no_sync(outer) if turn == 1 else contextlib.nullcontext():
                outer(batches[group.rank()]).backward()
            assert bool(model.large.trainer.pending.unshared()) == (turn == 1)
            (sum(map(stock, batches)) / group.size()).backward()
        assert_near(model.large.gradients()["weight"].to_dense(), stock.large.weight.grad)
        assert_near(optim.clip_grad_norm_(outer, 0.5), nn.utils.clip_grad_norm_(stock.parameters(), 0.5))
        for one in optimizer, reference:
            one.step()
            one.zero_grad()
        if how == "fsdp2" and step == 1:
            embank.save(tmp_path, outer, optimizer)
            nn.init.zeros_(model.large.weight)
            embank.load(tmp_path, outer, optimizer)
        assert_same_tables(group, model, stock)


@pytest.mark.long
@on_ranks(3)
@pytest.mark.parametrize(
    "case", ["find_unused_parameters", "static_graph", "gradient_as_bucket_view", "in_backward", "recomputed"]
)
def test_ddps_options(group, case):
    stock, model = twins(group)
    if case == "recomputed":
        lookup, start = model.large.forward, torch.zeros((), requires_grad=True)
        model.large.forward = lambda ids: checkpoint(lambda zero: lookup(ids) + zero, start, use_reentrant=True)
    outer = wrapped("ddp", model, group, **{} if case in ("in_backward", "recomputed") else {case: True})
    optimizer = optim.SGD(outer, lr=0.5, in_backward=case in ("in_backward", "recomputed"))
    reference = torch.optim.SGD([stock.large.weight, stock.small.weight], lr=0.5)
    for step in range(3):  # a rank that looks nothing up still gets the others' gradient
        calls = [(torch.randint(200, (4, 3)), "unused" in case and rank == step) for rank in range(3)]
        outer(*calls[group.rank()]).backward()
        (sum(stock(*call) for call in calls) / 3).backward()
        for one in optimizer, reference:
            one.step()
            one.zero_grad()
        assert_same_tables(group, model, stock)


@on_ranks(1, 2)
def test_a_module_without_dense_layers_stays_the_same_bit_for_bit(group):
    declared = [
        Table("half", 50, 16, dtype=torch.bfloat16),
        Table("hashed", 50, 16, ids=Hashed()),
        Table("idle", 9, 16),
    ]
    bags = EmbeddingBags(declared, seed=group.rank())
    outer, optimizer = wrapped("ddp", bags, group), optim.Adagrad(bags, lr=0.1)
    assert_same_bits(weights_of(bags), weights_of(EmbeddingBags(declared, seed=0)))
    torch.manual_seed(group.rank())
    for turn in range(70):  # enough to be folded, at a different turn on each rank
        with no_sync(outer) if turn < 35 else contextlib.nullcontext():
            batch = Batch.from_dict(dict.fromkeys(["half", "hashed"], torch.randint(50, (1 + group.rank(),))))
            outer(batch, features=["half", "hashed"]).square().sum().backward()
    assert list(bags.gradients()) == ["half", "hashed"]
    optimizer.step()
    assert_same_on_all_ranks(group, weights_of(bags))


@on_ranks(2)
@pytest.mark.parametrize("how", WRAPPERS)
def test_what_would_drift_apart_is_refused(group, how):
    batch = Batch.from_dict({"t": [1 + group.rank()]})
    mapped = nn.Sequential(EmbeddingBags([Table("t", 9, 16, ids=Dynamic())]), nn.Linear(16, 1))
    with pytest.raises(UsageError, match="each rank's own batches"):
        wrapped(how, mapped, group)(batch)

    bags, dense = EmbeddingBags([Table("t", 9, 16)]), wrapped(how, nn.Linear(16, 1), group)
    bags(batch).sum().backward()  # by itself, it is no part of that model
    with pytest.raises(UsageError, match="lies outside it"):
        dense(bags(batch)).sum().backward()
    assert not bags.gradients()
    wrapped(how, nn.Linear(16, 1), group)(keep_local(bags)(batch)).sum().backward()
    assert bags.gradients()["t"].indices().tolist() == [[1 + group.rank()]]

    outer = wrapped(how, nn.Sequential(EmbeddingBags([Table("t", 9, 16)]), nn.Linear(16, 1)), group)
    with no_sync(outer):
        outer(batch).sum().backward()
    with pytest.raises(UsageError, match="outside no_sync"):
        optim.SGD(outer).step()


@on_ranks(2)
def test_other_refusals(group):
    with pytest.raises(ConfigError, match="same tables"):
        wrapped("ddp", EmbeddingBags([Table("t", 9 + group.rank(), 16)]), group)
    with pytest.raises(UsageError, match="ignored_params"):
        wrapped("fsdp2", embank.convert(Model(tied=True), min_size=0), group)
    outer = wrapped("ddp", embank.convert(Model(), min_size=0), group)
    with pytest.raises(UsageError, match="Join"), outer.join():
        outer(torch.ones(1, 1, dtype=torch.int64))


def planned(group, plan=None):
    declared = [*tables(), Table("hashed", 40, 16, ids=Hashed(), padding_id=3)]
    return sharded_twins(group, declared, plan or dict.fromkeys(["a", "d", "hashed"], "replicated"))


@on_ranks(2)
def test_a_plan_replicates_tables(group, tmp_path):
    sharded, single = planned(group)
    assert sharded.plan["a"] == "replicated" and "replicated" in str(sharded.plan)
    optimizers = [optim.Adagrad(bags, lr=0.1) for bags in (sharded, single)]
    with embank.Publisher(sharded, tmp_path / "log", precision="fp32") as publisher:
        for step in range(3):
            batches = [random_batch(single, 4 * (rank + step != 1), weighted=True) for rank in range(2)]
            train_both(group, sharded, single, [], batches)
            for order in (2, 1):
                assert_near(*(optim.clip_grad_norm_(bags, 1.0, order) for bags in (sharded, single)))
            for optimizer in optimizers:
                optimizer.step()
        sharded.write("a", [group.rank(), 5], torch.full((2, 16), 1.0 + group.rank()))
        single.write("a", [0, 1, 5], torch.tensor([[1.0], [2.0], [2.0]]).expand(3, 16))
        sharded.delete("d", [7] * group.rank())
        single.delete("d", [7])
        publisher.flush()
    assert_same_rows(sharded, single)
    assert_same_on_all_ranks(group, rows := weights_of(sharded))
    with embank.Replica(tmp_path / "log") as replica:
        assert_same_bits(weights_of(replica), rows)
    queries = torch.randn(2, 16)
    assert_same_bits(sharded.topk("d", queries, 5)[1], single.topk("d", queries, 5)[1])

    # Through a plan that divides the tables, and back.
    for plan in ({"a": (0, 1), "d": 1}, None):
        embank.save(tmp_path / "run", sharded, optimizers[0])
        sharded, _ = planned(group, plan)
        embank.load(tmp_path / "run", sharded, optimizer := optim.Adagrad(sharded, lr=0.1))
        optimizers[0] = optimizer
    assert sharded.resize("a", 9) == single.resize("a", 9)
    train_both(group, sharded, single, optimizers, batches)
    assert_same_rows(sharded, single)
    dcp.save(sharded.state_dict(), checkpoint_id=tmp_path / "dcp", process_group=group)
    (other := planned(group)[0]).resize("a", 9)
    dcp.load(other.state_dict(), checkpoint_id=tmp_path / "dcp", process_group=group)
    assert_same_bits(weights_of(other), weights_of(sharded))
    with pytest.raises(ConfigError, match="cannot be replicated"):
        Plan([Table("t", 9, 16, ids=Dynamic())], 2, {"t": "replicated"})
