"""Threads, caches, stores, prefetching, copies and checkpoints change no result."""

import copy
import pickle

import pytest
import torch

import embank
from embank import Batch, Cache, EmbeddingBags, Table, optim
from embank.errors import CheckpointError
from embank.ids import Dynamic, Hashed, Pruned
from embank.stores import Disk, Host, Redis
from tests.support.id_maps import Run, draw, everything, mixed_tables, step
from tests.support.reference import assert_same_bits


@pytest.mark.native
@pytest.mark.parametrize(
    ("place", "size", "depth"), [("host", 99, 1), ("host", 9999, 3), ("disk", 400, 2), ("redis", 400, 5)]
)
def test_stores_caches_and_prefetching(device, place, size, depth, tmp_path, request):
    store = (
        Redis(request.getfixturevalue("redis_server").url)
        if place == "redis"
        else Disk(tmp_path)
        if place == "disk"
        else Host()
    )
    stored = Run(device, Cache(size), storage=store, dtype=torch.float16)
    assert_same_bits(stored.train(0, 25, depth), Run(device, dtype=torch.float16).train(0, 25))
    stored.bags.close()


def test_a_prefetch_stays_useful_while_ids_are_admitted():
    bags = EmbeddingBags([Table("t", 900, 4, ids=Dynamic(), storage=Host())], cache=Cache(16 * 150))
    bags.write("t", range(800), torch.ones(800, 4))
    optimizer = optim.SGD(bags, lr=0.1)
    batches = [Batch.from_dict({"t": [[*range(40 * n, 40 * n + 40), -n - 1]]}) for n in range(12)]
    for batch in embank.prefetching(batches, bags, depth=2):
        before = bags.cache_stats().total.unique_misses
        step(bags, optimizer, batch)
    assert bags.cache_stats().total.unique_misses - before == 1  # the last step fetched only its new id's row
    assert bags.cache_stats().total.unique_misses == 12 * 41


def large_run(device):
    """Batches that many threads or programs share, with hot ids, strided ids and too little room."""
    lfu = Dynamic(interval=2, evict="lfu", admit_after=2, spare=0.3, sightings=50_000)
    maps = [Dynamic(interval=1, spare=0.2), lfu, Pruned(2**21 + 5, interval=2), Hashed()]
    tables = [Table(f"t{n}", 20_000, 4, ids=ids, features=[f"a{n}", f"b{n}"]) for n, ids in enumerate(maps)]
    bags, generator = EmbeddingBags(tables, device=device, seed=0), torch.Generator().manual_seed(0)
    optimizer = optim.Adagrad(bags, lr=0.1, initial_accumulator_value=1)
    for number in range(6):
        ids = (torch.rand(8, 60_000, generator=generator) ** 6 * 2**21).long() + number
        ids[:2] = (ids[:2] - 1) << 33
        inverse = torch.randint(20_000, (8, 30_000), generator=generator) if number == 3 else None
        step(bags, optimizer, Batch(ids.flatten(), torch.arange(0, 480_001, 3), inverse=inverse))
    assert all(one.moved > 1000 for one in bags.id_stats().values())
    return everything(bags)


def test_any_number_of_threads(threads):
    results = [(threads(count), large_run("cpu"))[1] for count in (1, 5)]
    assert_same_bits(*results)


@pytest.mark.cuda
def test_a_gpu_chooses_as_a_cpu_does():
    expected, first, second = map(large_run, ["cpu", "cuda", "cuda"])
    assert_same_bits(first, second)
    torch.testing.assert_close(first, expected, rtol=1e-3, atol=1e-3)
    assert_same_bits(*({k: v for k, v in state.items() if "weight" not in k} for state in (first, expected)))


@pytest.mark.cuda
@pytest.mark.parametrize("cached", [False, True])
def test_an_ordinary_step_never_waits_for_the_gpu(cached):
    maps = {"lru": Dynamic(interval=99), "lfu": Dynamic(interval=99, evict="lfu", admit_after=2), "pruned": Pruned(40)}
    storage = Host() if cached else None
    tables = [Table(name, 9, 4, ids=ids, storage=storage) for name, ids in {**maps, "hashed": Hashed()}.items()]
    bags = EmbeddingBags(tables, device="cuda", cache=Cache(999) if cached else None, seed=0)
    optimizer = optim.Adagrad(bags, lr=0.1)
    batches = [draw(bags, number, deduplicated=number % 2 == 0).to("cuda") for number in range(15)]
    try:
        for number, batch in enumerate(embank.prefetching(batches, bags)):
            torch.cuda.set_sync_debug_mode("error" if number >= 8 else "default")  # pruning follows steps 8 and 16
            bags(batch).sum().backward()
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert bags.id_stats()["lru"].used == 9


@pytest.mark.native
@pytest.mark.parametrize(("saved_from", "loaded_into"), [(None, None), ("a", "b"), ("a", None), (None, "b")])
def test_save_and_load(device, saved_from, loaded_into, tmp_path):
    first = Run(device, storage=saved_from and Disk(tmp_path / saved_from))
    first.train(0, 7)
    embank.save(tmp_path / "saved", first.bags, first.optimizer)
    second = Run(device, seed=5, storage=loaded_into and Disk(tmp_path / loaded_into))
    second.train(20, 23)
    embank.load(tmp_path / "saved", second.bags, second.optimizer)
    assert_same_bits(second.train(7, 14), first.train(7, 14))
    assert embank.checkpoint.describe(tmp_path / "saved")["dense"]["tensors"] == 0


@pytest.mark.long_in_interpreter
def test_a_loaded_map_finds_its_ids(device):
    source, target = (EmbeddingBags(mixed_tables()[:1], device=device) for _ in range(2))
    source(draw(source, 0).to(device))
    target(draw(source, 9).to(device))
    target.load_state_dict(source.state_dict())
    assert_same_bits(*(bags(draw(source, 1).to(device)) for bags in (target, source)))


@pytest.mark.native
@pytest.mark.parametrize("how", ["deepcopy", "pickle", "move", "meta", "reset"])
def test_copies_and_moves(device, how):
    run, twin = Run(device), Run(device)
    for one in run, twin:
        one.train(0, 5)
    if how == "deepcopy":
        run = copy.deepcopy(run)
    elif how == "pickle":
        run = pickle.loads(pickle.dumps(run))
    elif how == "move":
        for one in run, twin:
            one.bags.half()
        run.bags.cpu().to(device)
        assert run.bags.id_stats()["lru"].moved
    elif how == "meta":
        run.bags = copy.deepcopy(EmbeddingBags(mixed_tables(), device="meta", seed=0))
        run.bags.load_state_dict(twin.bags.state_dict(), assign=True)
        run.optimizer, twin.optimizer = (optim.Adagrad(one.bags, lr=0.1) for one in (run, twin))
    else:
        run.bags.reset_parameters()
        run.optimizer, twin = optim.Adagrad(run.bags, lr=0.1), Run(device)
    assert_same_bits(run.train(5, 10), twin.train(5, 10))
    assert not list(run.bags.buffers())
    assert all(parameter.numel() == 1 for parameter in run.bags.parameters())


@pytest.mark.parametrize(
    ("saved", "own", "named"),
    [
        (Dynamic(), Hashed(), "dynamic_v1"),
        (None, Pruned(9), "pruned_v1"),
        (Hashed(), None, "hashed_v1"),
        (Pruned(8), Pruned(9), "entries"),
    ],
    ids=str,
)
def test_another_kind_of_map_is_refused(saved, own, named, tmp_path):
    source, target = (EmbeddingBags([Table("t", 4, 4, ids=ids)], seed=seed) for seed, ids in enumerate([saved, own]))
    before = everything(target)
    with pytest.raises(RuntimeError, match=f"table 't'.*{named}"):
        target.load_state_dict(source.state_dict(), strict=False)
    embank.save(tmp_path, source)
    with pytest.raises(CheckpointError, match=named):
        embank.load(tmp_path, target)
    assert_same_bits(everything(target), before)


def test_a_map_that_names_missing_rows_is_refused():
    bags = EmbeddingBags([Table("t", 4, 4, ids=Pruned(9))])
    state = everything(bags)
    state["t.pruned_v1.entries"][7] = 99
    with pytest.raises(RuntimeError, match="damaged"):
        bags.load_state_dict(state)
