"""Lookups that pin nothing, from many threads at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import embank
from embank import Batch, Cache, EmbeddingBags, Prefetcher, Table
from embank.cache.stored import StoreCache
from embank.kernels.cpu.backend import CpuKernels
from embank.stores import Disk
from embank.stores.disk.log import SegmentLog

ROWS, ROW = 3000, 32


@pytest.fixture
def served(tmp_path):
    """A table on disk behind a cache of 100 rows, and its values."""
    plain = EmbeddingBags([Table("t", ROWS, 8)])
    bags = embank.quantize(plain, "fp32")
    bags.register_prefetcher(Prefetcher(Disk(tmp_path), Cache(100 * ROW)))
    yield bags, plain.read("t", range(ROWS))
    bags.close()


def look_up(bags, ids):
    return bags(Batch.from_dict({"t": torch.as_tensor(ids)}))


def pause_first_call(monkeypatch, kind, name):
    """Returns an event that says the call has come, and one that lets it go on."""
    original, arrived, go = getattr(kind, name), threading.Event(), threading.Event()

    def paused(*args):
        if not arrived.is_set():
            arrived.set()
            assert go.wait(30)
        return original(*args)

    monkeypatch.setattr(kind, name, paused)
    return arrived, go


@pytest.mark.parametrize("place", [(CpuKernels, "lookup"), (SegmentLog, "read")], ids=["in_lookup", "in_read"])
def test_a_slow_request_keeps_its_rows_and_holds_no_other_up(served, monkeypatch, place):
    bags, rows = served
    look_up(bags, range(20))
    arrived, go = pause_first_call(monkeypatch, *place)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(look_up, bags, range(40))
        assert arrived.wait(30)
        for first in range(30, 630, 60):  # they would evict every row, and bring some that the slow one lacks
            assert torch.equal(look_up(bags, range(first, first + 60)), rows[first : first + 60])
        assert not slow.done()
        go.set()
        assert torch.equal(slow.result(), rows[:40])
    look_up(bags, range(1000, 1090))
    assert bags.cache_stats().last.conflict_unique_misses == 0


def test_a_failed_request_that_is_kept_holds_no_rows(served):
    bags, _ = served
    with pytest.raises(IndexError) as kept:
        look_up(bags, [1, ROWS])
    for first in range(0, 600, 60):
        look_up(bags, range(first, first + 60))
    assert bags.cache_stats().total.conflict_unique_misses == 0 and kept.traceback


@pytest.mark.parametrize("place", [(StoreCache, "fetch"), (CpuKernels, "lookup")], ids=["after_fetch", "after_lookup"])
def test_an_interrupted_request_that_is_kept_lets_the_cache_evict(served, monkeypatch, place):
    bags, original = served[0], getattr(*place)

    def interrupted(*args):
        original(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as kept:
        patch.setattr(*place, interrupted)
        look_up(bags, [1])
    for first in range(0, 600, 60):
        look_up(bags, range(first, first + 60))
    assert bags.cache_stats().total.conflict_unique_misses == 0 and kept.traceback


def test_clients_get_their_rows_while_others_evict_and_write(served):
    bags, rows = served

    def client(seed):
        rng = np.random.default_rng(seed)
        for number in range(300):
            ids = rng.zipf(1.3, rng.integers(1, 10 if number % 3 else 150)) % ROWS
            if not seed and number % 10 == 0:  # the same values, so that dirty rows are written back beside reads
                bags.write("t", ids, rows[ids])
            assert torch.equal(look_up(bags, ids), rows[ids])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(client, range(4)))
    total = bags.cache_stats().total
    assert total.bytes_written and total.evictions > ROWS and 0 < total.hit_rate < 1
