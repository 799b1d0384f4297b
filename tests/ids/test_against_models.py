"""Every map, step by step, against its model in plain Python."""

import pytest

from embank import Cache, Table
from embank.ids import Dynamic, Pruned, torchrec_schedule
from embank.init import Normal
from embank.stores import Disk, Host
from tests.support.id_maps import Checked, draw, mixed_tables

SHUFFLED = ["b", "lfu", "d", "other", "a", "hashed", "c", "plain"]


@pytest.mark.long_in_interpreter
def test_mixed_tables_under_every_form_of_batch(device):
    run = Checked(mixed_tables(), device)
    for step, options in enumerate([{}, {"names": SHUFFLED, "weighted": True}, {"deduplicated": True}, {}]):
        run.train(draw(run.bags, step, **options))
        run.check()
    assert all(run.bags.id_stats()[name].moved for name in ("lru", "pruned"))


@pytest.mark.long_in_interpreter
def test_rows_start_afresh_under_a_cache(device):
    run = Checked([mixed_tables(storage=Host())[n] for n in (0, 2)], device, cache=Cache(200))
    batches = [draw(run.bags, step).to(device) for step in range(5)]
    for step in range(3):
        run.bags.prefetch(batches[step + 1])
        run.train(batches[step])
    run.check()


def test_bad_ids_are_skipped_and_ids_without_a_row_count_in_a_mean(device):
    run = Checked([Table("t", 2, 4, pooling="mean", ids=Pruned(9), init=Normal())], device, out_of_range="skip")
    batch = draw(run.bags, 0, size=6)
    batch.ids[:6] = batch.ids.new_tensor([0, -1, 5, 9, 1, -2])
    run.train(batch)
    run.check()
    assert run.bags.skipped_ids() == {"t": 3}


@pytest.mark.native
@pytest.mark.parametrize("place", ["memory", "host", "disk"])
def test_a_long_run(device, place, tmp_path):
    storage = {"memory": None, "host": Host(), "disk": Disk(tmp_path)}[place]
    run = Checked(mixed_tables(storage=storage), device, cache=storage and Cache(600))
    for step in range(40):
        run.train(draw(run.bags, step, names=SHUFFLED if step % 3 else None, deduplicated=step % 4 == 1))
        if step % 8 == 7:
            run.check()
    assert all(one.moved > 5 for one in run.bags.id_stats().values())


@pytest.mark.native
@pytest.mark.parametrize(
    ("rows", "ids"),
    [
        (1, Dynamic(interval=1)),
        (60, Dynamic(max_age=3, interval=2)),
        (12, Dynamic(max_age=5, evict="lfu", admit_after=3, interval=1, spare=1)),
        (1, Pruned(1, interval=1)),
        (1, Pruned(2, interval=2, decay=1)),
        (9, Pruned(4, interval=2)),
        (6, Pruned(50, interval=9, counting=3)),
        (6, Pruned(50, interval=5, counting=torchrec_schedule)),
    ],
)
def test_options_and_tiny_sizes(device, rows, ids):
    run = Checked([Table("t", rows, 4, ids=ids, init=Normal())], device)
    for step in range(30):
        run.train(draw(run.bags, step))
    run.check()
