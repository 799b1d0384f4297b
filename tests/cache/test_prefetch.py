"""Prefetching, the counters, and what happens when either goes wrong."""

import gc
import os
import signal
import threading
from dataclasses import astuple, dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import embank
from embank import Batch, Cache, EmbeddingBags, Table, optim
from embank.errors import ConfigError, StoreError, UsageError
from embank.stores import Disk, Host
from tests.support.reference import assert_same_bits, random_batch
from tests.support.stores import DictStore, Watched
from tests.support.twins import Twins

ROW = 32  # bytes
ONE = [Table("t", 1000, 8)]


@pytest.fixture(params=["host", "own"])
def store(request):
    return Host() if request.param == "host" else DictStore()


def batch_of(ids, device="cpu"):
    return Batch.from_dict({"t": torch.tensor(list(ids))}).to(device)


def six(counters):
    return astuple(counters)[:6]


def misses(bags, ids):
    with torch.no_grad():
        bags(batch_of(ids, bags.device))
    return bags.cache_stats().last.unique_misses


def test_the_counters(device, store):
    twins = Twins(store, Cache(4 * ROW), device, ONE).optimize(optim.SGD)
    bags = twins.cached
    twins.train(batch_of([1, 2, 2, 3], device))
    assert six(bags.cache_stats().last) == (1, 4, 3, 3, 0, 0)
    batch = batch_of([1, 1, 2, *[5, 6, 7, 8, 9] * 2], device)
    bags.prefetch(batch)
    assert six(bags.cache_stats().last) == (1, 13, 7, 5, 3, 6)
    twins.train(batch)
    last, total = bags.cache_stats()
    assert (six(last), six(total)) == ((1, 13, 7, 5, 3, 6), (2, 17, 10, 8, 3, 6))
    assert (last.evictions, last.bytes_written, total.hit_rate) == (1, ROW, pytest.approx(0.2))
    assert last.bytes_read in (2 * ROW, 5 * ROW)  # a GPU uses scratch rows in place
    bags.reset_cache_stats()
    assert set(astuple(bags.cache_stats().last)) == set(astuple(bags.cache_stats().total)) == {0}
    twins.check()


def test_counters_agree_with_sets(device, interpreted, store):
    tables = [Table("a", 300, 8, features=["a", "b"]), Table("c", 300, 4), Table("d", 300, 4)]
    bags, seen = Twins([store, store, None], Cache("1MiB"), device, tables).cached, set()
    count, size = (3, 8) if interpreted else (5, 40)
    for _ in range(count):
        batch = random_batch(bags, size)
        bags(batch)
        bounds, ids, last = batch.offsets[::size].tolist(), batch.ids.tolist(), bags.cache_stats().last
        keys = {("a", id) for id in ids[: bounds[2]]} | {("c", id) for id in ids[bounds[2] : bounds[3]]}
        assert six(last)[:3] == (1, len(ids), len(keys))
        assert (
            0
            <= last.unique_misses - len(keys - seen)
            <= (bags.cache_stats().total.conflict_unique_misses + bags.cache_stats().total.evictions)
        )
        seen |= keys


def test_lru_keeps_recent_rows_and_lfu_frequent_ones(device, store):
    for policy, kept in (("lru", [2, 3, 4, 5]), ("lfu", [1, 3, 4, 5])):
        bags = Twins(type(store)(), Cache(4 * ROW, policy), device, ONE).cached
        assert [misses(bags, [id]) for id in (1, 1, 1, 2, 3, 4, 5)] == [1, 0, 0, 1, 1, 1, 1]
        assert misses(bags, kept) == 0


@pytest.mark.long_in_interpreter
def test_by_default_a_scan_leaves_hot_rows_cached_and_rows_that_were_once_hot_leave(device):
    def after_scan(cache, length):
        bags = Twins(Host(), cache, device, ONE).cached
        for id in [0] * 3 + list(range(1, length)):
            misses(bags, [id])
        return misses(bags, [0])

    assert [after_scan(cache, 10) for cache in (Cache(4 * ROW), Cache(4 * ROW, "lru"))] == [0, 1]
    assert after_scan(Cache(4 * ROW), 40) == 1


@pytest.mark.parametrize("policy", ["lrfu", "lru", "lfu"])
@pytest.mark.native
def test_a_large_cache_is_nearly_as_good_as_exact_lru(device, policy):
    rng, slots, exact, exact_misses = np.random.default_rng(0), 20_000, {}, 0
    bags = EmbeddingBags([Table("t", 10**6, 8, storage=Host())], cache=Cache(slots * ROW, policy), device=device)
    for _ in range(150):
        ids = np.unique(rng.zipf(1.1, 2000) % 10**6).tolist()
        misses(bags, ids)
        exact_misses += sum(exact.pop(id, True) for id in ids)
        exact.update(dict.fromkeys(ids, False))
        exact = dict(list(exact.items())[-slots:])
    assert bags.cache_stats().total.unique_misses < 1.02 * exact_misses


def test_only_trained_rows_are_written_back():
    store, tables = Watched(), [*ONE, Table("frozen", 1000, 8)]
    twins = Twins(store, Cache(8 * ROW), "cpu", tables).optimize(optim.SGD)
    for bags in twins.both:
        bags.freeze("frozen")
    for first in range(0, 40, 4):
        batch = Batch.from_dict({name: torch.arange(first, first + 4) for name in ("t", "frozen")})
        twins.backward(batch)
        if first < 12:
            twins.step()
        for optimizer in twins.optimizers:
            optimizer.zero_grad()
    assert store.rows_written == 12 == twins.cached.cache_stats().total.bytes_written // ROW
    twins.check()


def test_a_step_runs_while_the_next_batch_is_fetched():
    twins = Twins(store := Watched(), Cache(20 * ROW), "cpu", ONE).optimize(optim.SGD)
    first, second = batch_of(range(8)), batch_of(range(4, 12))
    twins.cached.prefetch(first)
    twins.cached.cache_stats()
    store.go.clear()
    twins.cached.prefetch(second)
    twins.train(first)
    assert store.rows_read == 8
    store.go.set()
    twins.train(second)
    assert (store.rows_read, twins.cached.cache_stats().total.calls) == (12, 2)
    twins.check()


@pytest.mark.long_in_interpreter
def test_skipped_reordered_and_evaluated_batches_leak_nothing(device, interpreted, store):
    twins = Twins(store, Cache(16 * ROW), device, ONE).optimize(optim.Adagrad)
    bags, rng, held = twins.cached, np.random.default_rng(0), []
    for _ in range(3 if interpreted else 40):
        ahead = [batch_of(rng.integers(0, 40, 6), device) for _ in range(3)]
        for batch in ahead:
            bags.prefetch(batch)
        held.append(ahead[1])  # never used, and never collected
        twins.train(ahead[2])
        with torch.no_grad():
            twins.forward(ahead[0])
        twins.forward(ahead[2])  # with a graph, and no backward pass
    twins.check()
    twins.train(*[batch_of([0], device)] * 12)
    assert misses(bags, range(100, 108)) == 8
    assert bags.cache_stats().last.conflict_misses == 0


def test_a_batch_that_changed_is_fetched_again(device, store):
    twins = Twins(store, Cache(16 * ROW), device, ONE)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            twins.cached.prefetch(batch := batch_of([1, 2, 3], device))
            batch.ids += 5
            twins.forward(batch)
    twins.cached.prefetch(batch := batch_of([1, 2, 3]))
    batch.ids.numpy()[0] = 77
    twins.forward(batch.to(device))


@pytest.mark.cuda
def test_a_prefetch_survives_pinning_and_moving(store):
    twins = Twins(store, Cache(16 * ROW), "cuda", ONE).optimize(optim.SGD)
    for batch in embank.prefetching([batch_of(range(n, n + 5)) for n in range(9)], twins.cached):
        twins.train(batch.pin_memory().to("cuda", non_blocking=True))
    assert twins.cached.cache_stats().total.calls == 9
    twins.check()


@pytest.mark.cuda
@pytest.mark.parametrize("cache", [Cache("3MiB"), Cache("40MiB", "lfu")])
def test_a_cache_over_host_memory_never_waits_for_the_device(cache):
    tables = [Table("a", 200_000, 64), Table("b", 50_000, 64, pooling="mean"), Table("c", 90_000, 7, dtype=torch.half)]
    twins = Twins(Host(), cache, "cuda", tables).optimize(optim.Adam)
    batches = [random_batch(twins.plain, 4000, 12) for _ in range(30)]
    for batch in batches:
        batch.ids.copy_((batch.ids.double() ** 2 / 200_000).long() % 50_000)
    gradient = torch.randn(4000, 135, device="cuda")
    for bags, optimizer in zip(twins.both, twins.optimizers, strict=True):
        try:
            for number, batch in enumerate(embank.prefetching(batches, bags)):
                (bags(batch) - gradient).square().sum().backward()
                optimizer.step()
                torch.cuda.set_sync_debug_mode("error" if number else "default")
        finally:
            torch.cuda.set_sync_debug_mode("default")
    twins.check()
    with pytest.raises(UsageError, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        twins.cached(batches[0])


@pytest.mark.parametrize("failing", ["read", "write"])
def test_a_background_error_reaches_the_caller_and_loses_nothing(failing):
    twins = Twins(store := Watched(), Cache(8 * ROW), "cpu", ONE).optimize(optim.SGD)
    twins.train(batch_of(range(8)))
    store.failing.add(failing)
    twins.cached.prefetch(batch := batch_of(range(6, 12)))
    with pytest.raises(OSError, match="the store is") as kept:
        twins.cached(batch)
    store.failing.clear()
    twins.train(batch_of(range(20, 28)), batch)
    assert kept.value and twins.cached.cache_stats().total.conflict_misses == 0
    twins.check()


def test_hits_do_not_wait_for_a_store_and_misses_share_its_failure():
    bags = Twins(store := Watched(), Cache(8 * ROW), "cpu", ONE).cached
    misses(bags, range(4))
    store.go.clear()
    store.failing.add("read")
    for batch in (batches := [batch_of([10]), batch_of([11])]):
        bags.prefetch(batch)
    bags(batch_of(range(4)))
    store.go.set()
    for batch, message in zip(batches, ["^the store is down", "waited for it: the store is down"], strict=True):
        with pytest.raises(OSError, match=message):
            bags(batch)


def test_scratch_rows_are_freed():
    twins = Twins(DictStore(), Cache(8 * ROW), "cpu", ONE).optimize(optim.Adagrad)
    twins.train(batch_of(range(1000)))
    (pool,) = twins.cached.engine.tables.caches.over_stores._pools
    assert pool.memory.slots >= 1000
    twins.train(*[batch_of([5])] * 70)
    assert pool.memory.slots == 4
    twins.check()


def test_ctrl_c_at_any_instant_of_a_lookup_harms_no_row(tmp_path):
    twins = Twins(Disk(tmp_path), Cache(3000 * ROW), "cpu", [Table("t", 20_000, 8)]).optimize(optim.SGD)
    rng, interrupted = np.random.default_rng(0), 0
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(150):
            twins.train(batch_of(rng.integers(0, 20_000, 1500)))
            batch = batch_of(rng.integers(0, 20_000, 2000))
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 6e-4))
                twins.cached(batch)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupted += 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert interrupted > 10
    twins.check()


@pytest.mark.parametrize("kernel", ["admit", "select"])
def test_ctrl_c_between_a_gpu_caches_directory_and_its_rows_harms_none(device, monkeypatch, kernel):
    twins = Twins(Host(), Cache(4 * ROW), device, [Table("t", 8, 8)]).optimize(optim.SGD)
    if twins.cached.engine.tables.stores:
        pytest.skip("Numba's cache has no such kernels")
    from embank.kernels.gpu import cache

    twins.train(batch_of(range(4), device))
    launch, later = getattr(cache, kernel), batch_of(range(4, 8), device)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache, kernel, lambda *args, **kw: (launch(*args, **kw), signal.raise_signal(signal.SIGINT)))
        twins.cached(later) if kernel == "admit" else twins.cached.read("t", range(4))
    twins.train(later)
    twins.check()


def test_a_failed_load_keeps_the_stored_rows(tmp_path):
    tables = [Table("t", 9, 8, storage=Disk(tmp_path))]
    (bags := EmbeddingBags(tables)).write("t", [1], torch.ones(1, 8))
    stale = bags.state_dict()
    bags.close()
    (other := EmbeddingBags([Table("t", 9, 8, storage=(store := Watched()))])).write("t", [2], torch.ones(1, 8))
    store.failing.add("read")
    for state in (stale, other.state_dict()):
        bags = EmbeddingBags(tables)
        with pytest.raises((UsageError, OSError), match=r"take a new state_dict|is down"):
            bags.load_state_dict(state)
        bags.close()
    column = EmbeddingBags(tables).state_dict()["t.weight"]
    assert column[1].tolist() == [1] * 8
    with pytest.raises(IndexError, match="rows alone"):
        column[1, 2] = 9.0


def test_lookups_from_many_threads(store):
    twins = Twins(store, Cache(30 * ROW), "cpu", ONE)
    rows, wrong = twins.plain.read("t", range(1000)), []

    def look(seed):
        for size in range(1, 60):
            ids = np.random.default_rng([seed, size]).integers(0, 1000, size)
            batch = batch_of(ids)
            if size % 2:
                twins.cached.prefetch(batch)
            with torch.inference_mode():
                wrong.append(not torch.equal(twins.cached(batch), rows[ids]))

    workers = [threading.Thread(target=look, args=(seed,)) for seed in range(4)]
    for worker in workers:
        worker.start()
    for kind in (optim.Adam, optim.SGD, optim.Adagrad):  # each starts a new cache under the lookups
        kind(twins.cached).close()
    for worker in workers:
        worker.join()
    assert wrong == [False] * 4 * 59


def test_prefetching_finds_batches_anywhere_and_keeps_order():
    @dataclass(slots=True)
    class Sample:
        sparse: object

    bags, log = EmbeddingBags([Table("t", 99, 8, storage=DictStore())]), []

    def loader():
        wrappers = [lambda b: (1, {"x": [b]}), Sample, lambda b: SimpleNamespace(x=b, y=Batch.from_dict({"z": [1]}))]
        for number, wrap in enumerate(wrappers):
            log.append(number)
            yield wrap(batch_of([number]))
        raise KeyError("the loader broke")

    with pytest.raises(KeyError, match="the loader broke"):
        for _ in embank.prefetching(loader(), torch.nn.ModuleList([bags]), depth=1):
            log.append("item")
    assert (log, bags.cache_stats().total.calls) == ([0, 1, "item", 2, "item", "item"], 3)
    epochs = embank.prefetching([batch_of([1]), batch_of([2])], bags)
    assert len(epochs) == len(list(epochs)) == len(list(epochs)) == 2
    with pytest.raises(ConfigError, match="holds no embank"):
        list(embank.prefetching([torch.ones(3)], bags))


def test_a_torchrec_batch_is_prefetched():
    jagged = pytest.importorskip("torchrec").KeyedJaggedTensor
    twins = Twins(DictStore(), None, "cpu", ONE)
    for batch in embank.prefetching([jagged(["t"], torch.arange(3), lengths=torch.tensor([1, 2]))], twins.cached):
        twins.forward(batch)
    assert twins.cached.cache_stats().total.calls == 1


def test_a_huge_table_opens_at_once_and_keeps_its_rows(tmp_path):
    tables, ids = [Table("t", 10**10, 8, storage=Disk(tmp_path))], [0, 2**32, 10**10 - 1]
    bags = EmbeddingBags(tables, seed=3)
    before, optimizer = bags.read("t", [*ids, 5]), optim.SGD(bags, lr=1.0)
    bags(batch_of(ids)).sum().backward()
    assert bags.gradients()["t"].indices().tolist() == [ids]
    optimizer.step()
    with pytest.raises(StoreError, match=tmp_path.name):
        EmbeddingBags(tables)
    bags.close()
    assert len(before.unique(dim=0)) == 4
    assert_same_bits(EmbeddingBags(tables).read("t", [*ids, 5]), before - torch.tensor([[1], [1], [1], [0]]))


def test_a_dropped_module_leaves_no_thread_or_lock(tmp_path):
    gc.collect()
    before, tables = set(threading.enumerate()), [Table("t", 99, 8, storage=Disk(tmp_path))]
    for _ in range(2):
        bags = EmbeddingBags(tables)
        bags.prefetch(batch_of([1]))
        bags.cache_stats()
        del bags
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_may_not_use_a_store():
    bags = EmbeddingBags([Table("t", 99, 8, storage=DictStore())])
    bags(batch_of([1]))
    if not (child := os.fork()):
        try:
            bags(batch_of([1]))
        except UsageError:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("text", "size"), [("2GiB", 2**31), ("1.5 kb", 1500), (" 64 MiB", 2**26), ("12", 12), ("7B", 7), (np.int64(9), 9)]
)
def test_sizes(text, size):
    assert Cache(text).size == size


@pytest.mark.parametrize("size", ["2G", "GiB", "-1MB", "0.5", 0.2, -1, True, None])
def test_bad_sizes(size):
    with pytest.raises(ConfigError, match="size must be"):
        Cache(size)


def test_what_cannot_be_honoured_is_refused(tmp_path):
    on_disk = EmbeddingBags([Table("t", 9, 8, storage=Disk(tmp_path))])
    cases = {
        "for tables with a storage": lambda: EmbeddingBags(ONE, cache=Cache(9)),
        "embank.Cache": lambda: EmbeddingBags(ONE, cache="1GiB"),
        "policy": lambda: Cache(9, "fifo"),
        "storage must be": lambda: Table("t", 9, 8, storage=tmp_path),
        "whole in memory": lambda: EmbeddingBags([Table("t", 10**10, 8, storage=Host())]),
        "dtype cannot change": on_disk.half,
        "use embank.save": lambda: torch.save(on_disk, tmp_path / "module"),
        "cannot be exported": lambda: torch.export.export(Exported(on_disk), (torch.arange(2),)),
    }
    for message, call in cases.items():
        with pytest.raises((ConfigError, UsageError), match=message):
            call()
    on_disk.close()
    with pytest.raises(ConfigError, match="holds it as 9 x 8"):
        EmbeddingBags([Table("t", 9, 4, storage=Disk(tmp_path))])
    EmbeddingBags([Table("t", 12, 8, storage=Disk(tmp_path))])


class Exported(torch.nn.Sequential):
    def forward(self, ids):
        return self[0](Batch.from_dict({"t": ids}))


def test_a_lookup_over_host_memory_takes_its_own_ids_and_not_its_prefetchs(device, monkeypatch):
    """A prefetch may have copied them on the host."""
    bags, seen = EmbeddingBags([Table("t", 64, 8, storage=Host())], cache=Cache("1KiB"), device=device), []
    if bags.engine.tables.stores:
        pytest.skip("on a CPU, the kernels take slots")
    kind = type(bags.engine.tables.kernels.default)
    monkeypatch.setattr(kind, "lookup", lambda *given, lookup=kind.lookup: seen.append(given[2]) or lookup(*given))
    bags.prefetch(batch := batch_of([1, 2, 3]))
    bags(batch := batch.to(device))
    assert seen[0].data_ptr() == batch.ids.data_ptr() and bags.cache_stats().total.calls == 1


def refilling(what, buffers):
    """A loader of five items, numbered 0 to 4, that takes turns with `buffers` of them and refills one part."""
    ring = [{"batch": batch_of([0] * 3000), "labels": torch.zeros(4)} for _ in range(buffers)]
    for number in range(5):
        item, fresh = ring[number % buffers], {"batch": batch_of([number] * 3000), "labels": torch.zeros(4) + number}
        if what == "dict":
            item.update(fresh)
        elif what == "labels":
            item = {**fresh, "labels": item["labels"].fill_(number)}
        else:
            (item["batch"].ids.numpy() if what == "numpy" else item["batch"].ids)[:] = number
            item = {**fresh, "batch": item["batch"]}
        yield item


@pytest.mark.parametrize("what", ["ids", "numpy", "labels", "dict"])
def test_a_loader_that_refills_a_waiting_item_is_refused(what):
    bags = EmbeddingBags(ONE)
    for buffers in (1, 2):
        with pytest.raises(UsageError, match="clone those that it refills"):
            next(iter(embank.prefetching(refilling(what, buffers), bags, depth=2)))
    for buffers, depth in (3, 2), (1, 0):
        items = embank.prefetching(refilling(what, buffers), bags, depth)
        assert [(int(one["batch"].ids[0]), int(one["labels"][0])) for one in items] == [(n, n) for n in range(5)]


def test_a_loader_may_change_later_slices_of_one_tensor():
    ids = torch.arange(1000, 1010)
    loader = (Batch(ids[n : n + 2].remainder_(1000), [0, 2]) for n in range(0, 10, 2))
    assert [int(batch.ids[0]) for batch in embank.prefetching(loader, EmbeddingBags(ONE))] == [0, 2, 4, 6, 8]


def test_a_loader_may_repeat_an_item_that_the_loop_changes():
    item = batch_of([1]), torch.zeros(2)
    for _, labels in embank.prefetching([item] * 5, EmbeddingBags(ONE)):
        labels += 1
    assert item[1].resize_(3)[0] == 5
