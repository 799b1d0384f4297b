"""A `Dynamic` table that has more ids than rows."""

import time

import numpy as np
import pytest
import torch

import embank
from embank import Batch, Cache, EmbeddingBags, Publisher, Replica, Table, optim
from embank.ids import Dynamic, Hashed
from embank.init import Normal
from embank.stores import Disk
from embank.stream.source import Source
from tests.support.id_maps import Checked, everything, first_values, step
from tests.support.reference import assert_near, assert_same_bits


def table(rows, ids=None, **options):
    return Table("t", rows, 4, ids=ids or Dynamic(), init=Normal(), **options)


def of(ids):
    return Batch.from_dict({"t": np.array(ids)})


def drifting(kind, rows, steps=40):
    """Batches of fewer distinct ids than `rows`."""
    rng, size = np.random.default_rng(0), max(1, rows * 9 // 10)
    for number in range(steps):
        skewed = (rng.random(size) ** 3 * rows).astype(int) + number * (rows // 20 + 1)
        new = -1 - number * rows - np.arange(size)
        yield {"drift": skewed, "new": new, "bursts": new if number % 7 == 6 else skewed[: size // 9 + 1]}[kind]


@pytest.mark.native
@pytest.mark.parametrize("evict", ["lru", "lfu"])
@pytest.mark.parametrize("rows", [2, 5000])
@pytest.mark.parametrize("kind", ["drift", "new", "bursts"])
def test_every_id_reads_its_own_row(device, kind, rows, evict):
    bags = EmbeddingBags([table(rows, Dynamic(evict=evict))], device=device, seed=0)
    optimizer = optim.SGD(bags, lr=0)
    for ids in drifting(kind, rows):
        assert_same_bits(step(bags, optimizer, of(ids))[0], first_values(bags.tables[0], ids))


@pytest.mark.native
@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_the_coldest_ids_go(device, evict):
    run = Checked([table(30, Dynamic(evict=evict, spare=0.2, interval=11))], device)
    for ids in [range(28), *([[0, 0, 9, 20]] * 9), range(26, 32), [3, 3], range(40, 47), range(5, 34), range(50, 90)]:
        run.train(of(ids))
    run.check()


def test_by_default_popular_ids_outlast_a_burst_of_rare_ones_and_leave_when_they_fall_silent():
    bags = EmbeddingBags([table(100)])
    optimizer, rare = optim.SGD(bags, lr=0), iter(range(1000, 10**6, 30))

    def train(popular, steps):
        for _ in range(steps):
            step(bags, optimizer, of([*popular, *range(first := next(rare), first + 30)]))

    train(range(40), 64)
    train([], 8)
    assert (bags.rows_of("t", range(40)) >= 0).all()
    train(range(40, 80), 160)
    assert (bags.rows_of("t", range(40)) < 0).all()


@pytest.mark.parametrize("way", ["checkpoint", "state dict"])
def test_a_table_that_was_saved_without_counts_loads_by_default(tmp_path, way):
    saved, bags = (EmbeddingBags([table(6, ids)]) for ids in (Dynamic(evict="lru"), Dynamic()))
    step(saved, optim.SGD(saved, lr=1), of([5, 7]))
    step(bags, optim.SGD(bags, lr=1), of([1, 2, 3]))
    embank.save(tmp_path, saved)
    embank.load(tmp_path, bags) if way == "checkpoint" else bags.load_state_dict(saved.state_dict())
    assert_same_bits(bags.read("t", range(9)), saved.read("t", range(9)))
    assert not bags.state_dict()["t.dynamic_v1.uses"].any()


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_a_late_backward_pass_loses_no_more_than_a_timely_one(evict):
    """An evicted id loses its row, and so the same whether or not its gradient was applied first."""
    results = []
    for is_late in False, True:
        bags = EmbeddingBags([table(5, Dynamic(evict=evict))], seed=0)
        optimizer, first = optim.SGD(bags, lr=1), bags(of([1, 2, 3])).sum()
        if not is_late:
            first.backward()
        step(bags, optimizer, of([4]))
        second = bags(of([5, 6, 7])).sum()
        (first + second if is_late else second).backward()
        optimizer.step()
        results.append(bags.read("t", range(8)))
    assert results[0].any(1).tolist() == [False] * 3 + [True] * 5
    assert_same_bits(*results)


@pytest.mark.long_in_interpreter
def test_lookups_of_one_step_keep_their_rows(device):
    bags = EmbeddingBags([table(6)], device=device, seed=0)
    optimizer = optim.SGD(bags, lr=1)
    step(bags, optimizer, of(range(100, 106)))
    for ids in [1, 2], [3, 2, 105]:
        bags(of(ids).to(device)).sum().backward()
    out = bags(of([4, 5, 6]).to(device))
    out.sum().backward()
    optimizer.step()
    assert (out.any(1).tolist(), bags.id_stats()["t"].refused) == ([True, True, False], 1)
    expected = first_values(bags.tables[0], [1, 2, 3, 4, 5]) - torch.tensor([[1], [2], [1], [1], [1]])
    assert_near(bags.read("t", [1, 2, 3, 4, 5]), expected)


@pytest.mark.parametrize("passes", [1, 70])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_gradient_of_an_earlier_step_reaches_no_other_id(compiled, passes):
    bags = EmbeddingBags([table(3), Table("h", 50, 4, ids=Hashed())], seed=0)
    optimizer, hashed = optim.SGD(bags, lr=1), bags.read("h", [7])

    def look_up(module, ids):
        return module(Batch.from_dict({"t": [ids], "h": [[7]]})).sum()

    late = look_up(torch.compile(bags, backend="aot_eager") if compiled else bags, [1, 2])
    look_up(bags, [3]).backward()
    optimizer.step()
    late.backward()
    for _ in range(passes):  # so many are folded into one
        look_up(bags, [3]).backward()
    look_up(bags, [4]).backward()
    optimizer.step()
    assert bags.ids_of("t").tolist() == [4, 2, 3]
    assert_near(bags.read("t", [4, 2]), first_values(bags.tables[0], [4, 2]) - 1)
    assert_near(bags.read("h", [7]), hashed - 3 - passes)


@pytest.mark.native
@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_a_store_prefetching_and_a_load_change_no_bits(device, evict, tmp_path):
    def train(bags, optimizer, batches, depth=0):
        return [step(bags, optimizer, batch) for batch in embank.prefetching(batches, bags, depth)]

    batches = [of(ids) for ids in drifting("bursts", 200)]
    plain = EmbeddingBags([table(200, Dynamic(evict=evict))], device=device, seed=0)
    stored = EmbeddingBags(
        [table(200, Dynamic(evict=evict), storage=Disk(tmp_path))], device=device, cache=Cache(999), seed=0
    )
    optimizers = [optim.Adagrad(bags, lr=0.1) for bags in (plain, stored)]
    train(plain, optimizers[0], batches[:17])
    embank.save(tmp_path / "saved", plain, optimizers[0])
    embank.load(tmp_path / "saved", stored, optimizers[1])
    assert_same_bits(train(stored, optimizers[1], batches[17:], 3), train(plain, optimizers[0], batches[17:]))
    assert_same_bits(everything(stored, optimizers[1]), everything(plain, optimizers[0]))
    stored.close()


@pytest.mark.native
@pytest.mark.parametrize("stored", [False, True])
def test_a_version_has_no_row_that_the_next_batch_has_taken(device, stored, tmp_path, monkeypatch):
    """A pause between a delta's ids and its values gives the next forward pass the time to evict."""
    encode = Source._encode
    monkeypatch.setattr(Source, "_encode", lambda *arguments: (time.sleep(0.02), encode(*arguments)))
    bags = EmbeddingBags([table(40, storage=Disk(tmp_path / "rows") if stored else None)], device=device)
    optimizer, everyone = optim.SGD(bags, lr=0.1), range(100)
    with Publisher(bags, tmp_path / "log") as publisher, Replica(tmp_path / "log") as replica:
        for ids in [range(40), *[[0]] * 8]:
            step(bags, optimizer, of(ids))
        for ids, following in ([50], [0]), (range(60, 95), range(35)), (range(5, 35), range(50, 90)):
            publisher.flush()
            version = publisher.version + 1
            step(bags, optimizer, of(ids))
            expected, deadline = bags.read("t", everyone).cpu(), time.monotonic() + 30
            time.sleep(0.005)
            bags(of(following).to(device)).sum().backward()
            while replica.version < version and time.monotonic() < deadline:
                replica.poll()
            assert_same_bits(replica.read("t", everyone), expected)
            optimizer.step()
    bags.close()
