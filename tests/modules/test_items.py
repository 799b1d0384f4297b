"""`items` and `topk`, against a plain dict of rows and float64 products."""

import numpy as np
import pytest
import torch

import embank
from embank import Batch, Cache, EmbeddingBags, Prefetcher, Publisher, QuantizedBags, Replica, Table, optim
from embank.checkpoint import open_tables
from embank.errors import BatchError, CheckpointError, ConfigError, UsageError
from embank.hashing.mixing import ids_hashed_to
from embank.ids import Dynamic, Hashed, Pruned
from embank.init import Normal
from embank.serving import QuantizedTable
from embank.stores import Disk, Host, Redis
from tests.support.items import assert_topk, joined, small_chunks  # noqa: F401
from tests.support.reference import assert_same_bits
from tests.support.serving import flip, holding, values_of
from tests.support.stores import DictStore

MAPS = {"plain": None, "hashed": Hashed(), "pruned": Pruned(400), "dynamic": Dynamic()}

pytestmark = pytest.mark.usefixtures("small_chunks")


def trained(kind, device="cpu", storage=None, steps=3):
    """A module that is in the middle of a step, and the ids that have rows. A `Hashed` one cannot know them."""
    table = Table("t", 150, 16, ids=MAPS[kind], storage=storage, init=Normal())
    bags = EmbeddingBags([table], device=device, cache=storage and Cache(64 * 132))
    optimizer, seen = optim.Adagrad(bags, lr=0.5), set()
    for step in range(steps + 1):
        ids = torch.randint(table.id_limit, (30,)) if table.id_limit else torch.randint(-(2**63), 2**63 - 1, (30,))
        out = bags(Batch.from_dict({"t": ids}).to(device))
        seen.update(ids.tolist())
        if step < steps:
            out.square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    if kind == "pruned":
        seen = (bags.rows_of("t", range(400)) >= 0).nonzero()[:, 0].tolist()
    return bags, {"plain": list(range(150)), "hashed": None}.get(kind, sorted(seen))


def check(module, expected_ids):
    ids, rows = joined(module.items("t"))
    assert_same_bits(rows, module.read("t", ids).cpu())
    if expected_ids is None:
        assert Hashed().build(150).find(ids).tolist() == list(range(150))
        with pytest.raises(UsageError, match="Dynamic"):
            module.topk("t", torch.ones(16), 1)
    else:
        assert sorted(ids.tolist()) == expected_ids
        assert_topk(module, "t", ids, rows, torch.randn(3, 16), 7)
    return ids, rows


@pytest.mark.long_in_interpreter
@pytest.mark.parametrize("storage", [None, Host()], ids=["memory", "host"])
@pytest.mark.parametrize("kind", MAPS)
def test_every_id_map_on_every_device(device, kind, storage, interpreted):
    check(*trained(kind, device, storage, steps=1 if interpreted else 3))


@pytest.mark.parametrize("store", ["memory", "disk", "own"])
@pytest.mark.parametrize("kind", MAPS)
def test_a_table_is_the_same_trained_saved_and_served(kind, store, tmp_path):
    bags, expected = trained(kind, storage={"disk": Disk(tmp_path / "rows"), "own": DictStore()}.get(store))
    ids, rows = check(bags, expected)
    embank.save(tmp_path / "run", bags)
    with open_tables(tmp_path / "run") as saved:
        assert_same_bits(joined(saved.items("t")), (ids, rows))
        assert saved.items("t.weight").count() == len(ids)
    served = embank.quantize(bags, "int8")
    served.save(tmp_path / "served")
    offloaded = embank.quantize(bags, "int8", prefetcher=Prefetcher(Disk(tmp_path / "offloaded")))
    for module in served, QuantizedBags.open(tmp_path / "served"), offloaded:
        assert (check(module, expected)[1] - rows).abs().max() < 0.03
        module.close()
    bags.close()


def test_redis(redis_server):
    bags, expected = trained("dynamic", storage=Redis(redis_server.url))
    check(bags, expected)
    bags.close()


@pytest.mark.parametrize("size", [1, 3, 2**31 + 1, 2**32 - 1, 2**32, 2**32 + 1, 10**12 + 39, 2**47 - 1, 2**47])
def test_each_row_of_a_hashed_table_has_an_id(size):
    rows = np.concatenate([[0, size - 1], np.random.default_rng(0).integers(size, size=2000)])
    assert np.array_equal(Hashed().build(size).find(ids_hashed_to(rows, size)), rows)


def test_chunks_are_bounded_copies_and_the_table_may_be_written_meanwhile():
    values = torch.randn(150, 16).bfloat16()
    bags, sizes = holding(values), []
    for _, rows in bags.items("t"):
        rows.zero_()
    for ids, rows in bags.items("t"):
        bags.write("t", ids, -rows)
        sizes.append(len(ids))
    assert sizes == [64, 64, 22]
    assert_same_bits(bags.read("t", range(150)), -values)
    next(chunks := bags.items("t"))
    bags.close()
    with pytest.raises(UsageError, match="meta"):
        next(chunks)


@pytest.mark.parametrize("kind", ["plain", "pruned", "dynamic"])
def test_padding_and_deleted_ids_are_never_found(kind, tmp_path):
    bags = EmbeddingBags([Table("t", 150, 16, ids=MAPS[kind], padding_id=0)])
    bags.write("t", range(1, 150), -torch.rand(149, 16) - 1)  # so that zeros would be the best row
    bags.delete("t", [70] * (kind != "plain"))
    embank.save(tmp_path, bags)
    expected = [id for id in range(1, 150) if id != 70 or kind == "plain"]
    for module in bags, embank.quantize(bags, "int8"):
        check(module, expected)
        assert sorted(module.topk("t", torch.ones(16), 200)[1].tolist()) == expected
    with open_tables(tmp_path) as saved:
        assert joined(items := saved.items("t"))[0].tolist() == expected and items.count() == len(expected)
    next(chunks := bags.items("t"))
    bags.resize("t", 200)
    with pytest.raises(UsageError, match="resized"):
        next(chunks)


def test_a_served_remap_may_leave_rows_out_and_share_them():
    stored = embank.quantize(holding(torch.randn(5, 16)), "int8").stored()["t"]
    for remap in [4, -1, 0, -1, 2], [4, -1, 4, 0, *[-1] * 100, 4], [-1, -1]:
        table = QuantizedTable(Table("t", len(remap), 16), "int8", stored.rows, torch.tensor(remap, dtype=torch.int32))
        ids, rows = check(QuantizedBags([table]), [at for at, row in enumerate(remap) if row >= 0])
        assert torch.allclose(rows.double(), values_of(table)[ids], atol=1e-6)


def test_a_replica_gives_one_version(tmp_path):
    bags, expected = trained("dynamic")
    with Publisher(bags, tmp_path, precision="fp32") as publisher, Replica(tmp_path) as replica:
        ids, rows = check(replica, expected)
        first = next(chunks := replica.items("t"))
        bags.write("t", ids, rows + 1)
        publisher.flush()
        assert replica.poll() == 0
        assert_same_bits(joined([first, *chunks]), (ids, rows))
        next(replica.items("t"))  # an iterator that is dropped holds nothing back
        assert replica.poll() == 1
        with replica.pinned() as served:
            assert_same_bits(check(served, expected)[1], rows + 1)
        with pytest.raises(ConfigError, match="no table 'u'"):
            replica.items("u")


@pytest.mark.parametrize("ids", [Pruned(400, interval=2), Dynamic(interval=1)], ids=["pruned", "dynamic"])
def test_a_replica_follows_ids_that_change_rows(ids, tmp_path):
    bags = EmbeddingBags([Table("t", 20, 16, ids=ids)])
    optimizer = optim.Adagrad(bags, lr=0.5)
    with Publisher(bags, tmp_path, precision="fp32") as publisher, Replica(tmp_path) as replica:
        for step in range(12):
            bags(Batch.from_dict({"t": torch.randint(9, (40,)) + step * 7 % 45})).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            publisher.flush()
            replica.poll()
            assert_same_bits(check(replica, sorted(bags.ids_of("t").tolist())), joined(bags.items("t")))
    assert bags.id_stats()["t"].moved > 20


@pytest.mark.parametrize("ids", [Pruned(10**6), Dynamic()], ids=["pruned", "dynamic"])
def test_a_saved_id_map_is_read_in_chunks(ids, tmp_path):
    bags = EmbeddingBags([Table("t", 300_000, 16, ids=ids)])
    bags.write("t", torch.randperm(280_000), torch.rand(280_000, 16))
    embank.save(tmp_path, bags)
    with open_tables(tmp_path) as saved:
        first, second = items = saved.items("t")
        assert_same_bits(both := joined([first, second]), joined(bags.items("t")))
        assert items.count() == len(both[0]) >= 280_000


def test_damage_is_never_given_out(tmp_path):
    embank.save(tmp_path / "run", bags := holding(torch.randn(9, 16)))
    embank.quantize(bags, "int8").save(tmp_path / "served")
    for path in [*tmp_path.glob("run/*model*"), *tmp_path.glob("served/*rows*")]:
        flip(path, 70)
    with open_tables(tmp_path / "run") as saved, pytest.raises(CheckpointError, match="checksum"):
        saved.items("t")
    with pytest.raises(CheckpointError, match="damaged"):
        QuantizedBags.open(tmp_path / "served").topk("t", torch.ones(16), 1)


@pytest.mark.parametrize("k", [1, 10, 70, 1001, 2000])
@pytest.mark.parametrize("order", ["random", "rising", "tied"])
def test_topk_is_exact(order, k, small_chunks):  # noqa: F811
    small_chunks(1 << 17)
    values, queries = torch.randn(1001, 16), torch.randn(2, 150, 16)
    if order == "rising":
        values, queries = values.abs().sort(0).values, queries.abs()
    bags = holding(values.sign().relu() if order == "tied" else values)
    with torch.autocast("cpu", torch.bfloat16):
        assert_topk(bags, "t", torch.arange(1001), bags.read("t", range(1001)), queries.requires_grad_(), k)


def test_topk_of_odd_values_and_shapes():
    values = torch.randn(300, 16)
    values[200, 0], values[250, 0], values[:100, 0] = torch.nan, torch.inf, -torch.inf
    bags, query = holding(values), torch.ones(16)
    assert bags.topk("t", query, 2)[1].tolist() == [200, 250]
    assert sorted(bags.topk("t", query.tolist(), 300)[1].tolist()) == list(range(300))
    assert [part.shape for part in bags.topk("t", torch.ones(0, 16), 5)] == [(0, 5)] * 2
    empty = EmbeddingBags([Table("t", 9, 16, ids=Dynamic())])
    assert not list(empty.items("t")) and empty.topk("t", torch.ones(2, 16), 5)[1].shape == (2, 0)
    for queries in torch.ones(2, 15), torch.tensor(1.0), "text", None, torch.ones(16, dtype=torch.cfloat):
        with pytest.raises(BatchError, match="queries"):
            bags.topk("t", queries, 1)
    for k in 0, 1.5, True:
        with pytest.raises(ConfigError, match="k must be"):
            bags.topk("t", query, k)
