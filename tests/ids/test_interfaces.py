"""Maps without a module, and as serving and streaming see them."""

import numpy as np
import pytest
import torch

from embank import Batch, Cache, EmbeddingBags, Table, optim
from embank.errors import ConfigError, IdError, StoreError
from embank.ids import Dynamic, Hashed, Pruned, remap, torchrec_schedule
from embank.ids.declarations import declaration_of
from embank.ids.index import KeyIndex, RemapIndex
from embank.ids.trainable import smallest
from embank.stores import Disk, Host
from embank.tables.changes import Cursor
from tests.support.id_maps import EXTREMES, draw, first_values, mixed_tables, raw_id, spread, step
from tests.support.reference import assert_same_bits


def backend_on(device):
    """The one that the `device` fixture has chosen."""
    return EmbeddingBags([Table("t", 1, 1)], device=device).engine.tables.backend


def follow(bags, steps):
    """Keeps lookup-only maps up to date from the record of changes, which it reads as late as it may."""
    rows, optimizer = bags.engine.tables, optim.Adagrad(bags, lr=0.1)
    kinds, maps = {"pruned": RemapIndex, "dynamic": KeyIndex}, rows.map_trainer.indexes
    copies = {n: kinds[one.description["kind"]](one.description, bags.device, rows.backend) for n, one in maps.items()}
    for table, index in copies.items():
        index.assign(range(index.rows), *maps[table].row_ids())
    ids, expected = [*range(40), *map(raw_id, range(40))], None

    def catch_up():
        nonlocal expected
        if expected:
            for table, changed in rows.take_changes(cursor).items():
                for part in np.array_split(changed[::-1].copy(), 2) if table in copies else ():
                    copies[table].assign(part, *maps[table].row_ids(part))
            assert_same_bits({table: index.find(ids) for table, index in copies.items()}, expected)
        expected = None

    rows.watch(cursor := Cursor(catch_up, lambda: None))
    for number in range(steps):
        bags(draw(bags, number).to(bags.device))[0].sum().backward()
        optimizer.step()
        expected = {table: one.find(ids) for table, one in maps.items()}
    assert bags.id_stats()["lru"].moved


@pytest.mark.long_in_interpreter
def test_a_copy_follows_whole_steps(device):
    follow(EmbeddingBags(mixed_tables()[:3:2], device=device), 3)


@pytest.mark.native
@pytest.mark.parametrize("stored", [False, True])
def test_a_copy_follows_a_long_run(device, stored, tmp_path):
    follow(EmbeddingBags(mixed_tables(storage=Disk(tmp_path) if stored else None), device=device), 20)


def test_an_admission_is_recorded_even_if_its_row_is_never_trained(device):
    bags = EmbeddingBags([Table("t", 4, 4, ids=Dynamic())], device=device)
    optimizer, rows, calls = optim.SGD(bags, lr=0.1), bags.engine.tables, []
    rows.watch(cursor := Cursor(lambda: calls.append("before"), lambda: calls.append("after")))
    bags(Batch.from_dict({"t": [[7, 8]]}).to(device))
    assert not calls
    assert [rows.index(0).row_ids(latest=latest)[0].tolist() for latest in (False, True)] == [[0] * 4, [7, 8, 0, 0]]
    step(bags, optimizer, Batch.from_dict({"t": [[8]]}))
    assert (calls, rows.take_changes(cursor)[0].tolist()) == (["before", "after"], [0, 1])


def test_rows_that_a_failing_store_left_unstarted_are_started_later():
    class Flaky:
        """A store of the user's own, which can be unplugged."""

        unplugged = False

        def open(self):
            self.records = Host().open()
            return self

        def __getattr__(self, name):
            if name == "write" and self.unplugged:
                raise StoreError("unplugged")
            return getattr(vars(self).get("records"), name)

    table = Table("t", 4, 4, ids=Dynamic(), storage=(store := Flaky()))
    bags, store.unplugged = EmbeddingBags([table], cache=Cache(99), seed=0), True
    with pytest.raises(StoreError, match="unplugged"):
        bags(Batch.from_dict({"t": [[77]]}))
    store.unplugged = False
    assert_same_bits(bags.read("t", [77]), first_values(table, [77]))


def test_the_hash_is_fixed(device):
    for rows in 1, 1000, 2**32 - 1, 2**32, 2**47:
        found = Hashed().build(rows, device, backend_on(device)).find(EXTREMES)
        assert found.tolist() == [spread(key, rows) for key in EXTREMES]


def test_strided_ids_spread_as_random_ones_do():
    """A dynamic map's buckets come from the same hash."""
    for stride in [1 << n for n in range(47)] + [10**n for n in range(14)] + [-1, 2**30 + 1, 2**32 + 1]:
        sizes = Hashed().build(100_000).find(torch.arange(100_000) * stride).bincount()
        assert sizes.max() <= 12, stride
        assert sizes.count_nonzero() > 62_000, stride  # 1 - 1/e of them, for random ids


def test_remap_counts_only_when_told_to(device):
    pruner, ids = Pruned(9).build(2, device, backend_on(device)), torch.tensor([7, 1, 7], device=device)
    assert remap(ids, pruner).tolist() == [-1, 1, -1]
    assert not len(pruner.prune()[0])
    remap(ids, pruner, update_util=True)
    assert [part.tolist() for part in pruner.prune()] == [[0], [7]]
    assert (remap(ids, pruner).tolist(), ids.tolist()) == ([0, 1, 0], [7, 1, 7])
    assert (pruner.stats().moved, pruner.stats().coverage) == (1, 1 / 3)
    if device.type == "cpu":
        with pytest.raises(IdError, match="9 at position 1"):
            remap([0, 9], pruner, update_util=True)


def test_counts_stop_at_their_limit(device):
    pruner = Pruned(3).build(1, device, backend_on(device))
    state = pruner.state()
    state["uses"][0], state["entries"][2] = 2**30 - 20, ~(2**30 - 20)
    remap(torch.tensor([0, 2] * 3, device=device), pruner, update_util=True)
    assert [int(state["uses"][0]), ~int(state["entries"][2])] == [2**30 - 1] * 2


def test_torchrec_schedule():
    assert [n for n in range(160) if torchrec_schedule(n)] == [*range(10), 18, 37, 38, 56, 75, 77, 94, 116, 155]


def test_a_pruned_map_takes_under_eight_bytes_for_an_id():
    assert Pruned(1_000_000).build(100_000).nbytes < 4.9 * 1_000_000


@pytest.mark.parametrize("size", [3, 70_000, 2**31])
def test_selection_is_that_of_a_stable_sort(size):
    values = torch.randint(-size // 2, size, (2**21 + 77,), generator=torch.Generator().manual_seed(0)).int()
    order = values.argsort(stable=True)
    for count in 1, 1_500_000, len(values):
        first, second = smallest([values[:50], values[50:]], count)
        assert torch.equal(torch.cat([first, second + 50]), order[:count].sort().values)


@pytest.mark.parametrize("change", [{"kind": "other"}, {"version": 2}, {"rows": 0}, {"id_space": None}])
def test_a_bad_description_is_refused(change):
    with pytest.raises(ConfigError):
        Table("t", (Pruned(9).describe(4) | change)["rows"], 4, ids=declaration_of(Pruned(9).describe(4) | change))
