"""N ranks equal one process, for every plan and form of batch."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from embank import Batch, EmbeddingBags, Table, optim
from embank.distributed import ShardedBags
from embank.errors import BatchError, ConfigError, IdError, UsageError
from embank.ids import Dynamic, Hashed, Pruned
from embank.init import Normal
from embank.kernels import BACKENDS
from embank.serving import quantize
from tests.support.ranks import on_ranks
from tests.support.reference import Reference, assert_near, assert_same_bits, random_batch, tensors_of, weights_of
from tests.support.sharding import assert_same_rows, compare_steps, of_every_pooling, plans, tables, train_both, twins


@on_ranks(1, 2, 3)
@pytest.mark.parametrize("unpooled", [False, True])
def test_any_batches_train_as_in_one_process(group, unpooled):
    declared = tables()
    if unpooled:
        declared[1] = replace(declared[1], features={"b": "mean", "c": None, "e": None})
    for plan in plans(group):
        compare_steps(group, declared, plan, steps=12)


@on_ranks(3)
def test_large_batches_of_coprime_dims_are_dealt_by_several_threads(group):
    declared = [Table("a", 5000, 7, features={"a": "sum", "b": "mean"}), Table("c", 99, 3, pooling=None)]
    sharded, single = twins(group, declared, {"a": range(3), "c": (0, 2)}, out_of_range="skip")
    batches = [random_batch(single, 9000 * rank, longest=3) for rank in range(3)]
    batches[2].ids[::7] = -1
    train_both(group, sharded, single, [optim.SGD(bags, lr=0.01) for bags in (sharded, single)], batches)
    assert_same_rows(sharded, single)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off, and test_gpu.py runs instead")
@on_ranks(2)
def test_the_gpu_kernels_put_the_output_together(group):
    from embank.kernels.gpu import GpuBackend

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BACKENDS, "cpu", GpuBackend)
        compare_steps(group, of_every_pooling(), {"b": (0, 1), "d": 1, "e": (0, 1)}, steps=2)


@on_ranks(3)
def test_the_output_matches_float64_formulas(group):
    bags = ShardedBags(tables(), group=group, plan=plans(group)[1])
    reference, batch = Reference(bags), [random_batch(bags, 6, 9, weighted=True) for _ in range(3)][group.rank()]
    assert_near(bags(batch), reference.output(batch)[0])
    for name, part in bags.split(bags(batch), batch).items():
        assert_near(part, reference(batch)[name])


@on_ranks(2)
def test_vectors_can_travel_as_bf16(group):
    compare_steps(group, tables(), plans(group)[2], 3, torch.bfloat16, wire_dtype=torch.bfloat16)
    sharded, single = twins(group, tables(), plans(group)[0], wire_dtype=torch.bfloat16)
    batch = Batch.from_dict({name: [[3]] for name in single.features})
    assert_same_bits(sharded(batch), single(batch).bfloat16().float())


@on_ranks(3)
def test_rounding_noise_follows_the_id_and_not_the_rank(group):
    sharded, single = twins(group, [Table("a", 50, 16, dtype=torch.float16)], {"a": range(3)})
    for bags in (sharded, single):
        optimizer, ids = optim.SGD(bags, lr=1e-3), torch.arange(50)
        out = bags(Batch.from_dict({"a": ids[group.rank() :: 3] if bags is sharded else ids}))
        out.backward(torch.full_like(out, 0.3))
        optimizer.step()
    assert_same_bits(weights_of(sharded), weights_of(single))


@on_ranks(2, 3)
def test_id_maps_work_in_every_shard(group):
    declared = [
        Table("raw", 300, 16, ids=Dynamic(), init=Normal()),
        Table("hashed", 11, 16, ids=Hashed(), pooling="mean"),
        Table("pruned", 31, 16, ids=Pruned(40, counting=lambda step: False), pooling="mean"),
    ]
    raw = torch.tensor([-2, -1, 0, 2**63 - 1, -(2**63), *range(10**12, 10**12 + 35)])
    for shard_ranks in (range(group.size()), 1):
        sharded, single = twins(group, declared, dict.fromkeys(["raw", "hashed", "pruned"], shard_ranks))
        optimizers = [optim.RowwiseAdagrad(bags, lr=0.1) for bags in (sharded, single)]
        for _ in range(4):
            picks = torch.randint(40, (group.size(), 5, 2))
            batches = [Batch.from_dict({"raw": raw[own], "hashed": raw[own], "pruned": own}) for own in picks]
            train_both(group, sharded, single, optimizers, batches)
        for name, ids in {"raw": raw, "hashed": raw, "pruned": torch.arange(40)}.items():
            assert_near(sharded.read(name, ids), single.read(name, ids))
            assert torch.equal(sharded.rows_of(name, ids) < 0, single.rows_of(name, ids) < 0)
        for name in ("raw", "pruned"):
            owned = sharded._sharding.communicator.gather(sharded.ids_of(name).tolist())
            assert sorted(id for own in owned for id in own) == sorted(single.ids_of(name).tolist())


@on_ranks(3)
def test_each_shard_prunes_for_its_own_ids(group):
    sharded, _ = twins(group, [Table("a", 6, 16, ids=Pruned(60, interval=1))], {"a": range(3)})
    optimizer, hot = optim.SGD(sharded, lr=0), [30, 31, 32, 57, 58, 59]
    sharded(Batch.from_dict({"a": [hot[group.rank() :: 3]]})).sum().backward()
    optimizer.step()
    assert_same_bits(sharded.read("a", hot), EmbeddingBags([Table("a", 60, 16)], seed=0).read("a", hot))
    assert not sharded.read("a", range(6)).any()


@on_ranks(3)
def test_a_bad_batch_on_one_rank_raises_on_all_and_changes_nothing(group):
    sharded, single = twins(group, tables(), plans(group)[2])
    optimizers = [optim.SGD(bags, lr=0.1) for bags in (sharded, single)]
    good = {name: [[1], [2, 3]] for name in single.features}
    short = Batch.from_dict(good)
    short.weights = torch.ones(3)
    faults = [
        (short, BatchError, "weights has shape"),
        (Batch.from_dict({**good, "d": [[1], [101]]}), IdError, "feature 'd': id 101 at position 10 .* 101 rows"),
        (Batch.from_dict({**good, "a": [[-1], []]}), IdError, "feature 'a': id -1"),
        (Batch(torch.tensor([1]), torch.tensor([0, 1, 0, 1, 1])), BatchError, "offset 0 at position 2"),
        (Batch(torch.tensor([1]), torch.tensor([0, 1, 1, 1, 1]), inverse=[[0], [0], [1], [0]]), BatchError, "inverse"),
        (Batch.from_dict({"a": [[1]]}), BatchError, "lacks the features"),
        ("text", BatchError, "expected an embank.Batch"),
    ]
    for bad, error, message in faults:
        batch = bad if group.rank() == 1 else Batch.from_dict(good)
        sharded.prefetch(batch)
        with pytest.raises(error, match=("" if group.rank() == 1 else "on rank 1: .*") + message):
            sharded(batch)
        train_both(group, sharded, single, optimizers, [random_batch(single) for _ in range(3)])
    with pytest.raises(IdError, match="id 7"):
        sharded.read("a", [7 * (group.rank() == 2)])
    assert_same_rows(sharded, single)


@on_ranks(2)
def test_skipped_ids_are_dropped_and_counted_by_the_rank_that_had_them(group):
    for plan in plans(group):
        sharded, single = twins(group, tables(), plan, out_of_range="skip")
        optimizers, batches = [optim.SGD(bags, lr=0.1) for bags in (sharded, single)], []
        for _ in range(2):
            batches.append(random_batch(single, 20))
            batches[-1].ids[torch.rand(len(batches[-1].ids)) < 0.3] = 200
        train_both(group, sharded, single, optimizers, batches)
        assert_same_rows(sharded, single)
        alone = EmbeddingBags(tables(), out_of_range="skip")
        alone(batches[group.rank()])
        assert sharded.skipped_ids() == alone.skipped_ids()


@on_ranks(3)
def test_rows_and_gradients_go_by_the_whole_tables_ids(group):
    sharded, single = twins(group, tables(), plans(group)[2])
    ids, values = torch.randint(30, (3, 12)), torch.randn(3, 12, 10)
    sharded.write("b", ids[group.rank()], values[group.rank()])
    single.write("b", ids.flatten(), values.flatten(0, 1))
    assert_same_bits(
        sharded.read("b", ids[group.rank(), : group.rank()]), single.read("b", ids[group.rank(), : group.rank()])
    )
    assert_same_bits(weights_of(sharded), weights_of(single))
    batches = [random_batch(single) for _ in range(3)]
    train_both(group, sharded, single, [], batches)
    for name, gradient in single.gradients().items():
        assert_near(
            sharded._sharding.communicator.stack(sharded.gradients()[name].to_dense()).sum(0), gradient.to_dense()
        )
    with pytest.raises(UsageError, match="same table"):
        sharded.read("ad"[group.rank() % 2], [1])


@on_ranks(2)
def test_it_converts_compiles_and_takes_torchs_modules(group):
    modules = {"x": nn.EmbeddingBag(9, 16), "y": nn.Embedding(5, 16)}
    bags = ShardedBags.from_torch(modules, group=group, plan={"x": (0, 1), "y": 1})
    ids = torch.randint(5, (2, 4, 3))[group.rank()]
    batch, expected = Batch.from_dict({"x": ids, "y": ids}), [modules["x"](ids), modules["y"](ids.flatten())]
    for module in (bags, torch.compile(bags, backend="eager")):
        for out, wanted in zip(tensors_of(module(batch)), expected, strict=True):
            assert_near(out, wanted)
    with torch.inference_mode():
        assert_near(bags.half()(batch)[0], expected[0], torch.float16)
    assert [table.dtype for table in bags.tables] == [torch.float16] * 2
    late = ShardedBags(tables(), group=group, device="meta", seed=0).to_empty(device="cpu")
    assert_same_bits(weights_of(late), weights_of(EmbeddingBags(tables(), seed=0)))


@on_ranks(2)
def test_declarations_that_cannot_work_are_refused_on_all_ranks(group):
    rank = group.rank()
    refused = [
        (dict(seed=rank), "same seed"),
        (dict(plan={"a": rank}), "same plan"),
        (dict(plan={"a": 2 * rank}), "ranks from 0 to 1"),
        (dict(plan={"z": 0}), r"names \['z'\]"),
        (dict(wire_dtype=torch.float16), "wire_dtype"),
        (dict(average_gradients=bool(rank)), "same average_gradients"),
        (dict(out_of_range="clamp" if rank else "raise"), "out_of_range"),
    ]
    for options, message in refused:
        with pytest.raises(ConfigError, match=message):
            ShardedBags(tables(), group=group, **options)
    with pytest.raises(ConfigError, match="same tables"):
        ShardedBags([Table("a", 5 + rank, 4)], group=group)
    with pytest.raises(UsageError, match="only a part"):
        quantize(ShardedBags(tables(), group=group), "int8")


def test_it_needs_a_process_group():
    with pytest.raises(ConfigError, match="init_process_group"):
        ShardedBags(tables())
