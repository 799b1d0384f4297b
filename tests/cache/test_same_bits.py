"""A table trains to the same bits wherever it lives, under any cache."""

import copy
import io

import pytest
import torch

import embank
from embank import Batch, Cache, EmbeddingBags, Embeddings, Table, optim
from embank.errors import BatchError, IdError
from embank.init import Constant, Normal, Uniform
from embank.stores import Disk, Host, Redis
from tests.support.reference import assert_same_bits, random_batch, weights_of
from tests.support.stores import DictStore
from tests.support.twins import TABLES, Twins, state_of

TINY, SMALL, WHOLE = Cache(300), Cache(3000), Cache("1MiB")
RULES = [optim.SGD, optim.Adagrad, optim.RowwiseAdagrad, optim.Adam, optim.AdamW, optim.RowwiseAdam]
RULES += [optim.Lamb, optim.RowwiseLamb, optim.Lars, optim.Ftrl]
ONE = [Table("t", 80, 8, init=Normal())]


@pytest.fixture(params=["host", "own"])
def store(request):
    """On a GPU these take different caches."""
    return Host() if request.param == "host" else DictStore()


def batches(twins, count, **options):
    return [random_batch(twins.plain, **options) for _ in range(count)]


def train_then_prefetch(twins, batches):
    """Trains on half of the batches as they come, and on the rest with prefetching. Returns the cache's counters."""
    half = len(batches) // 2
    twins.train(*batches[:half])
    for batch in embank.prefetching(batches[half:], twins.cached, depth=1):
        twins.train(batch)
    return twins.cached.cache_stats().total


@pytest.mark.parametrize("cache", [Cache(0), TINY, Cache(3000, "lfu"), WHOLE], ids=["none", "tiny", "lfu", "whole"])
@pytest.mark.long_in_interpreter
def test_any_cache_size(device, interpreted, store, cache):
    twins = Twins(store, cache, device).optimize(optim.Adam)
    total = train_then_prefetch(twins, batches(twins, 4 if interpreted else 12))
    twins.check()
    if cache is WHOLE:
        assert total.hit_rate
    elif cache.size:
        assert total.evictions and total.conflict_misses and total.bytes_written
    else:
        assert total.conflict_misses and not total.evictions


@pytest.mark.long_in_interpreter
@pytest.mark.parametrize("kind", RULES)
def test_every_optimizer(device, interpreted, store, kind):
    count, size = (3, 400) if interpreted else (8, 2000)
    twins = Twins(store, Cache(size), device, ONE).optimize(kind)
    some = batches(twins, count, sizes=8)
    total = train_then_prefetch(twins, [*some, some[0]])  # the last reads state that was written back
    twins.check()
    assert total.bytes_written
    if interpreted:
        assert total.evictions and total.conflict_misses


@pytest.mark.parametrize(("dim", "dtype"), [(132, torch.float32), (67, torch.float32), (67, torch.float16)])
def test_wide_rows_on_16_4_or_2_bytes_are_moved_whole(device, dim, dtype):
    tables = [Table(name, 3, dim, dtype=dtype, init=Normal()) for name in "ab"]
    twins = Twins(Host(), Cache(2 * (dim * dtype.itemsize + 4)), device, tables).optimize(optim.RowwiseAdagrad)
    twins.train(*(Batch.from_dict({"a": [[a]], "b": [[b]]}).to(device) for a, b in [(1, 2), (2, 0), (1, 2)]))
    assert twins.cached.cache_stats().total.evictions == 4
    twins.check()


def test_tables_with_different_storage_mix(device, tmp_path):
    twins = Twins([Host(), None, Disk(tmp_path)], Cache(700), device).optimize(optim.RowwiseAdagrad)
    for batch in embank.prefetching(batches(twins, 4, sizes=[[1, 3], [0, 0], [4, 2], [2, 2]]), twins.cached):
        twins.train(batch)
    twins.check()
    assert twins.cached.cache_stats().total.bytes_written


@pytest.mark.parametrize("depth", [0, 1, 2, 5])
def test_disk_and_redis_at_any_depth(tmp_path, redis_server, depth):
    twins = Twins([Disk(tmp_path), Redis(redis_server.url), Disk(tmp_path)], TINY).optimize(optim.Adam)
    for batch in embank.prefetching(batches(twins, 20), twins.cached, depth):
        twins.train(batch)
    twins.check()
    twins.cached.close()


def test_host_tables_need_no_cache(device, interpreted):
    twins = Twins(Host(), None, device).optimize(optim.Adam)
    twins.train(*batches(twins, 1 if interpreted else 3))
    twins.check()


@pytest.mark.parametrize("init", [Uniform(-3, 7), Normal(1, 3), Constant(0.3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.native
def test_unwritten_rows_are_those_of_a_table_in_memory(device, init, dtype):
    Twins(DictStore(), None, device, [Table("t", 20_000, 19, init=init, dtype=dtype)], seed=5).check()


@pytest.mark.long_in_interpreter
def test_prefetch_under_accumulation(device, store):
    twins = Twins(store, Cache(1024), device, ONE).optimize(optim.Adagrad)
    for number, batch in enumerate(embank.prefetching(batches(twins, 9, sizes=8), twins.cached)):
        twins.backward(batch)
        if number % 3 == 2:
            twins.step()
    twins.check()
    assert twins.cached.cache_stats().total.conflict_misses


@pytest.mark.native
def test_long_accumulation_is_folded(device, store):
    twins = Twins(store, TINY, device).optimize(optim.SGD)
    for batch in batches(twins, 70):
        twins.backward(batch)
    twins.step()
    twins.check()


def test_weights_get_their_gradient(device, store):
    twins = Twins(store, Cache(600), device, ONE).optimize(optim.SGD)
    twins.train(*batches(twins, 2, sizes=8))
    batch = random_batch(twins.plain, 8, weighted=True)
    batch.weights.requires_grad_()
    gradients = [torch.autograd.grad(bags(batch).square().sum(), batch.weights) for bags in twins.both]
    assert_same_bits(*gradients)


@pytest.mark.native
def test_gradients_and_clipping(device, store):
    twins = Twins(store, TINY, device).optimize(optim.SGD)
    for first, second in zip(batches(twins, 5), batches(twins, 5, weighted=True), strict=True):
        twins.backward(first)
        twins.backward(second)
        ours, theirs = (bags.gradients() for bags in twins.both)
        for name in theirs:
            assert_same_bits(
                (ours[name].indices(), ours[name].values()), (theirs[name].indices(), theirs[name].values())
            )
        assert_same_bits(*(optim.clip_grad_norm_(bags, 0.5) for bags in twins.both))
        twins.step()
    twins.check()


@pytest.mark.native
def test_inverse_and_unread_features(device, store):
    twins = Twins(store, TINY, device).optimize(optim.SGD)
    names, inverse = ["c", "other", "history", "b", "a"], torch.randint(2, (5, 6))
    twins.train(*batches(twins, 3, sizes=[2, 3, 4, 2, 5], names=names, inverse=inverse))
    twins.check()


@pytest.mark.native
def test_large_batches_in_several_threads(device, store, threads):
    threads(3)
    tables = [Table(name, 40_000, 8) for name in "abc"]
    twins = Twins(Host(), Cache(20_000 * 64), device, tables).optimize(optim.Adagrad)
    for batch in batches(twins, 4, sizes=1500, longest=8):
        batch.ids[::3] %= 5
        twins.train(Batch(batch.ids.int(), batch.offsets.int()))
    twins.check()


@pytest.mark.native
def test_optimizers_may_come_late_and_change(device, store):
    twins = Twins(store, SMALL, device)
    twins.backward(random_batch(twins.plain))
    outputs = twins.forward(random_batch(twins.plain))
    twins.optimize(optim.SGD)
    twins.backward(outputs=outputs)
    twins.step()
    for optimizer in twins.optimizers:
        optimizer.param_groups[0]["momentum"] = 0.9
    twins.train(*batches(twins, 3))
    twins.check()
    for _ in range(2):  # the second Adam must not find the first one's moments
        twins.optimize(optim.Adam).train(*batches(twins, 3))
        twins.check()
    for optimizer in twins.optimizers:
        optimizer.close()
    twins.optimize(optim.Adagrad, initial_accumulator_value=0.5).train(*batches(twins, 3))
    twins.check()


@pytest.mark.native
def test_tables_in_one_store_may_have_different_optimizers(device, store):
    twins = Twins(store, SMALL, device)
    twins.optimizers = [
        optim.Combined(optim.Adam(bags, tables=["a"]), optim.RowwiseAdagrad(bags, tables=["b", "c"]))
        for bags in twins.both
    ]
    twins.train(*batches(twins, 6))
    assert_same_bits(*map(weights_of, twins.both))


def test_writes_reach_cached_and_prefetched_rows(device, store):
    twins = Twins(store, Cache(1024), device, ONE).optimize(optim.Adagrad)
    first, second = batches(twins, 2, sizes=8)
    twins.train(first)
    twins.cached.prefetch(second)
    ids, values = torch.randint(80, (120,)), torch.randn(120, 8)
    for bags in twins.both:
        bags.write("t", ids, values)
    twins.train(second, first)
    twins.check()


@pytest.mark.native
def test_state_dicts_go_both_ways(device, store):
    twins, other = (Twins(s, SMALL, device, seed=n).optimize(optim.Adam) for n, s in enumerate([store, DictStore()]))
    other.train(*batches(twins, 4))
    for source in (0, 1):
        twins.train(*batches(twins, 2))
        twins.cached.prefetch(batch := random_batch(twins.plain))
        for bags, optimizer in zip(twins.both, twins.optimizers, strict=True):
            bags.load_state_dict(other.both[source].state_dict())
            optimizer.load_state_dict(other.optimizers[source].state_dict())
        assert_same_bits(weights_of(twins.cached), weights_of(other.plain))
        assert_same_bits(state_of(twins.optimizers[0]), state_of(other.optimizers[1]))
        twins.train(batch)
        twins.check()


@pytest.mark.native
def test_a_copy_of_a_state_dict_is_a_snapshot(device, store):
    twins = Twins(store, SMALL, device).optimize(optim.SGD)
    twins.train(*batches(twins, 2))
    before, copied = weights_of(twins.plain), copy.deepcopy(twins.cached.state_dict())
    torch.save(twins.cached.state_dict(), file := io.BytesIO())
    twins.train(*batches(twins, 2))
    for state in (copied, torch.load(io.BytesIO(file.getvalue()))):
        assert_same_bits({key.removesuffix(".weight"): rows for key, rows in state.items()}, before)


@pytest.mark.native
def test_host_tables_can_be_copied_converted_and_reset(device):
    twins = Twins(Host(), SMALL, device).optimize(optim.Adam)
    twins.train(*batches(twins, 3))
    assert_same_bits(weights_of(copy.deepcopy(twins.cached)), weights_of(twins.plain))
    for change in (EmbeddingBags.bfloat16, EmbeddingBags.reset_parameters):
        for bags in twins.both:
            change(bags)
        twins.train(*batches(twins, 3))
        twins.check()


@pytest.mark.cuda
def test_tables_move_between_devices(store):
    twins = Twins(store, SMALL).optimize(optim.Adam)
    for device in ("cuda", "cpu", "cuda"):
        twins.train(*batches(twins, 3))
        for bags in twins.both:
            bags.to(device)
        twins.check()


@pytest.mark.native
def test_compiled_lookups_use_the_prefetch(device, store):
    tables = [Table(name, 50, 8, storage=store) for name in "ab"]
    cached, plain = (
        Embeddings(tables, cache=TINY, device=device, seed=0),
        Embeddings([Table(n, 50, 8) for n in "ab"], device=device, seed=0),
    )
    optimizers, compiled = (
        [optim.SGD(bags) for bags in (cached, plain)],
        torch.compile(cached, backend="aot_eager", fullgraph=True),
    )
    for batch in embank.prefetching([random_batch(plain) for _ in range(5)], cached):
        for bags, optimizer in zip((compiled, plain), optimizers, strict=True):
            bags(batch).square().sum().backward()
            optimizer.step()
    assert_same_bits(weights_of(cached), weights_of(plain))
    assert cached.cache_stats().total.calls == 5


@pytest.mark.parametrize("bad", [-1, 80, 2**47 + 3, -(2**63)])
@pytest.mark.native
def test_bad_ids_are_named_or_skipped(device, store, bad):
    tables = [Table("t", 80, 8, pooling="mean")]
    batch = Batch.from_dict({"t": [[1, bad], [2]]}).to(device)
    lenient = Twins(store, TINY, device, tables, out_of_range="skip").optimize(optim.SGD)
    lenient.train(batch)
    lenient.check()
    assert lenient.cached.skipped_ids() == {"t": 1}
    strict = Twins(type(store)(), TINY, device, tables).cached
    strict.prefetch(batch)
    with pytest.raises(IdError, match=f"id {bad} at position 1 is outside table 't', which has 80 rows"):
        strict(batch), strict.check()


def test_bad_offsets_are_named(device, store):
    bags = Twins(store, TINY, device, TABLES[1:2]).cached
    with pytest.raises(BatchError, match="offset 900 at position 1"):
        bags(Batch(torch.arange(3), torch.tensor([0, 900, 3])).to(device)), bags.check()
