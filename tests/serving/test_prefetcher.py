"""Quantized tables that are served from a store."""

import copy
import re
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import embank
from embank import Batch, Cache, EmbeddingBags, Prefetcher, QuantizedBags, Table, optim, quantize
from embank.errors import CheckpointError, ConfigError, IdError, StoreError, UsageError
from embank.serving.quantizing import quantize_checkpoint
from embank.stores import Disk, Host, Redis
from tests.support.reference import assert_same_bits, random_batch, run_python, tensors_of
from tests.support.serving import MIXED, PRECISIONS, float_bags, holding, served
from tests.support.stores import DictStore, Watched

SMALL = Cache(200)


def check_same(bags, plain, count=3):
    for number in range(count):
        batch = random_batch(plain, weighted=number == 1)
        if number:
            bags.prefetch(batch)
        assert_same_bits(tensors_of(bags(batch)), tensors_of(plain(batch)))
    for table in plain.tables:
        assert_same_bits(*(module.read(table.name, range(table.rows)) for module in (bags, plain)))


@pytest.mark.parametrize("pruned", [False, True])
def test_outputs_are_the_same_after_registering(device, pruned):
    bags, plain = served(device, pruned), served(device, pruned)
    bags.register_prefetcher(Prefetcher(DictStore(), SMALL), ["item", "tag"])
    check_same(bags, plain, 2)
    assert (bags.offloaded, bags.cache_stats().total.calls) == (("item", "tag"), 2)
    with pytest.raises(IdError, match=r"id 7 .* table 'item', which has 7 (rows|ids)"):
        bags(Batch.from_dict({name: [7 if name == "item" else 0] for name in bags.features}).to(device)), bags.check()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_precision_in_our_stores(precision, tmp_path, redis_server):
    bags, plain = quantize(float_bags(), precision), quantize(float_bags(), precision)
    for store in (Disk(tmp_path), Redis(redis_server.url), Host()):  # each takes over from the last
        bags.register_prefetcher(Prefetcher(store, SMALL))
        check_same(bags, plain)
    Disk(tmp_path).open().close()


def test_prefetcher_and_tables_come_in_any_order(tmp_path):
    plain = served()
    plain.save(tmp_path)
    makers = [served, lambda **options: QuantizedBags.open(tmp_path, **options)]
    for make in [*makers, lambda **options: QuantizedBags(plain.stored().values(), **options)]:
        first, second, third, fourth = (Prefetcher(DictStore(), SMALL) for _ in range(4))
        modules = [
            make(prefetcher=first, offload=["item", "tag"]),
            make(prefetcher=second),
            make(offload=["tag"]),
            make(),
        ]
        assert [len(bags.offloaded) for bags in modules] == [2, 3, 0, 0]
        modules[1].offload(["item", "tag"])
        modules[2].register_prefetcher(third, ["item"])
        modules[3].offload(["item"])
        modules[3].register_prefetcher(fourth)
        modules[3].offload(["tag"])
        for bags in modules:
            assert bags.offloaded == ("item", "tag")
            check_same(bags, plain)


def test_a_store_is_adopted_only_if_it_has_the_same_rows(tmp_path):
    store, source = Watched(), holding(torch.randn(30_000, 64))
    plain = quantize(source, "int8")
    plain.save(tmp_path)
    quantize(source, "int8", prefetcher=Prefetcher(store)).close()
    bags = copy.deepcopy(plain)
    bags.register_prefetcher(Prefetcher(store))
    bags.close()
    bags = QuantizedBags.open(tmp_path, prefetcher=Prefetcher(store, Cache(0)))
    assert store.rows_written == 30_000
    bags.write("t", [5], torch.zeros(1, 64))
    bags(Batch.from_dict({"t": [1]}))  # which sends the new row to the store
    bags.close()
    for loss in (lambda: None, store.rows.clear):
        loss()
        check_same(bags := QuantizedBags.open(tmp_path, prefetcher=Prefetcher(store)), plain)
        bags.close()
    assert store.rows_written == 90_001
    check_same(
        quantize(other := holding(torch.randn(9, 5)), "int4", prefetcher=Prefetcher(store)), quantize(other, "int4")
    )


def test_a_damaged_copy_is_replaced_when_the_module_is_opened_again(tmp_path):
    (whole := quantize(EmbeddingBags([Table("t", 1000, 16)]), "int8")).save(tmp_path / "model")

    def opened():
        return closing(QuantizedBags.open(tmp_path / "model", prefetcher=Prefetcher(Disk(tmp_path / "store"))))

    with opened():
        (segment,) = (tmp_path / "store").rglob("*.rows")
    content = bytearray(segment.read_bytes())
    content[5000] ^= 1
    segment.write_bytes(content)
    with opened() as bags, pytest.raises(StoreError, match="damaged"):
        bags.read("t", range(1000))
    with opened() as bags:
        assert_same_bits(bags.read("t", range(1000)), whole.read("t", range(1000)))


@pytest.mark.long
def test_offloaded_tables_take_no_memory(tmp_path):
    code = """
        import re, sys, torch, embank
        from pathlib import Path
        from embank.stores import Disk

        def used():
            return int(re.search(r"RssAnon:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) >> 10

        def prefetcher(name):
            return embank.Prefetcher(Disk(Path(sys.argv[1], name)), embank.Cache("1MiB"))

        tables = embank.EmbeddingBags([embank.Table("large", 60_000, 1024), embank.Table("small", 9, 1024)])
        embank.quantize(tables, "fp32", prefetcher=prefetcher("warm-up")).close()
        start, direct = used(), embank.quantize(tables, "fp32", prefetcher=prefetcher("direct"))
        built, later = used(), embank.quantize(tables, "fp32")
        resident = used()
        later.register_prefetcher(prefetcher("later"), ["large"])
        print(built - start, resident - built, used() - built)
    """
    if not Path("/proc/self/status").exists():
        pytest.skip("needs Linux")
    direct, resident, later = map(int, run_python(code, tmp_path).split())
    assert resident > 200 and max(direct, later) < 80


def test_a_failed_registration_changes_nothing(tmp_path):
    bags, plain, store = served(), served(), Watched()
    store.failing.add("write")
    EmbeddingBags([Table("user", 5, 4, storage=Disk(tmp_path))]).close()
    cases = {
        "the store is full": (Prefetcher(store),),
        "holds the training table 'user'": (Prefetcher(Disk(tmp_path)),),
        "cannot offload": (Prefetcher(DictStore()), ["nothing"]),
        "a list of names": (Prefetcher(DictStore()), "user"),
        "expected an embank.Prefetcher": (DictStore(),),
    }
    for offloaded in ((), ("tag",)):
        for message, arguments in cases.items():
            with pytest.raises((OSError, ConfigError), match=message):
                bags.register_prefetcher(*arguments)
            assert bags.offloaded == offloaded
            check_same(bags, plain, 1)
        bags.register_prefetcher(Prefetcher(DictStore(), SMALL), ["tag"])


def test_a_store_that_is_down_is_not_taken_for_a_broken_one():
    plain, store = served(), Watched()
    first = served(prefetcher=Prefetcher(store, Cache(0)))
    store.failing.add("read")
    with pytest.raises(OSError, match="is down"):
        served().register_prefetcher(Prefetcher(store), ["tag"])
    store.failing.clear()
    check_same(first, plain)


def test_damage_in_an_opened_file_does_not_reach_a_store(tmp_path):
    quantize(holding(torch.randn(50, 8)), "fp32").save(tmp_path)
    (file,) = tmp_path.glob("*-rows.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(CheckpointError, match="damaged"):
        QuantizedBags.open(tmp_path, prefetcher=Prefetcher(DictStore()))


def test_lookups_are_right_during_switches_and_from_many_threads(tmp_path):
    bags, plain, stop, results = served(pruned=True), served(pruned=True), threading.Event(), []
    cases = [(batch, tensors_of(plain(batch))) for batch in (random_batch(plain, size) for size in range(1, 25))]

    def look(own):
        try:
            while not stop.is_set():
                for number, (batch, expected) in enumerate(own):
                    if number % 2:
                        bags.prefetch(batch)
                    results.append(all(map(torch.equal, tensors_of(bags(batch)), expected)))
        except BaseException as error:
            results.append(error)

    threads = [threading.Thread(target=look, args=(cases[n::3],)) for n in range(3)]
    for thread in threads:
        thread.start()
    try:
        for number in range(12):
            bags.register_prefetcher(Prefetcher(Disk(tmp_path / str(number // 2)), Cache(50 * number)), ["item"])
            bags.offload(["tag", "user"][: number // 4])
            bags.load_state_dict(plain.state_dict())
            time.sleep(0.02)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert set(results) == {True}


def test_serving_recovers_when_its_server_returns(redis_server):
    store, plain = Redis(redis_server.url, namespace="served", timeout=0.2, retries=0), served()
    bags, batch = served(prefetcher=Prefetcher(store, Cache(0))), random_batch(plain)
    second = served()
    second.register_prefetcher(Prefetcher(store, SMALL))  # it adopts the rows, and needs no lease for that
    with redis_server.paused():
        bags.prefetch(batch)
        for _ in range(2):
            with pytest.raises(StoreError, match=re.escape("127.0.0.1")):
                bags(batch)
    check_same(bags, plain)
    check_same(second, plain)


@pytest.mark.native
def test_a_write_is_whole_or_absent(device):
    store, plain = Watched(), served(device)
    bags = served(device, prefetcher=Prefetcher(store, Cache(120)))
    for ids in (torch.arange(300), torch.tensor([3, 299, 3])):
        values = torch.randn(len(ids), 3)
        for module in (bags, plain):
            module.write("tag", ids, values)
    store.failing.add("write")
    with pytest.raises(OSError, match="full"):
        bags.write("tag", range(100, 200), torch.zeros(100, 3))
    store.failing.clear()
    check_same(bags, plain)
    bags.offload(["tag"])
    check_same(bags, plain)


@pytest.mark.native
def test_an_offloaded_module_saves_loads_and_compiles(device, tmp_path):
    bags, plain = served(device, True, prefetcher=Prefetcher(Disk(tmp_path / "store"), SMALL)), served(device, True)
    bags.save(tmp_path / "saved")
    check_same(QuantizedBags.open(tmp_path / "saved", device=device), plain)
    for seed in (1, 2, 3):
        other = quantize(float_bags(seed=seed), MIXED, keep={"item": [seed], "tag": [4, 5]}, device=device)
        bags.load_state_dict(other.state_dict())
        check_same(bags, other)
    plain.load_state_dict(copy.deepcopy(bags.state_dict()))
    batch = random_batch(plain)
    assert_same_bits(torch.compile(bags, backend="aot_eager")(batch), plain(batch))
    with pytest.raises(UsageError, match="use save and open"):
        copy.deepcopy(bags)
    check_same(bags.cpu(), plain.cpu())


def test_a_huge_table_is_served_from_its_written_rows(tmp_path):
    table = Table("t", 10**12, 16, init=embank.init.Normal())
    source, ids = EmbeddingBags([replace(table, storage=Disk(tmp_path / "training"))], seed=4), [3, 10**12 - 1, 2**33]
    optimizer, batch = optim.Adam(source, lr=0.5), Batch.from_dict({"t": [*ids, 77, 2**35]})
    source(Batch.from_dict({"t": ids})).sum().backward()
    optimizer.step()
    expected = quantize(holding(source.read("t", batch.ids)), "int4")(Batch.from_dict({"t": range(5)}))
    with pytest.raises(MemoryError, match="give a prefetcher"):
        quantize(source, "int4")
    bags = quantize(source, "int4", prefetcher=Prefetcher(store := Watched()))
    bags.save(tmp_path / "saved")
    embank.save(tmp_path / "checkpoint", source)
    (report,) = quantize_checkpoint(tmp_path / "checkpoint", tmp_path / "converted", "int4", {}, None)
    opened = [QuantizedBags.open(tmp_path / name) for name in ("saved", "converted")]
    for module in (bags, *opened, QuantizedBags.open(tmp_path / "saved", prefetcher=Prefetcher(store))):
        assert_same_bits(module(batch), expected)
    assert (store.rows_written, report.bytes) == (3, 3 * 12)
    assert embank.checkpoint.describe(tmp_path / "saved")["tables"][0]["stored_rows"] == 3
    with pytest.raises(UsageError, match="needs a prefetcher"):
        opened[0].write("t", [1], torch.zeros(1, 16))
    opened[0].register_prefetcher(Prefetcher(Host()))
    opened[0].write("t", [1], torch.zeros(1, 16))
    assert_same_bits(opened[0](batch), expected)
