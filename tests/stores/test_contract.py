"""What every store promises, checked against a dict."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from embank import stores
from embank.stores.joint import outlasts_module
from tests.support.stores import Checked, DictStore, ids

# Each makes a new, empty store. `fixture` gives a fixture by its name.
PASSING = {
    "dict": lambda fixture: DictStore(),
    "host": lambda fixture: stores.Host(),
    "redis": lambda fixture: stores.Redis(fixture("redis_server").url),
}
LASTING = {
    "disk": lambda fixture: stores.Disk(fixture("tmp_path")),
    "named redis": lambda fixture: stores.Redis(fixture("redis_server").url, namespace="rows"),
}
STORES = PASSING | LASTING


@pytest.fixture(params=STORES)
def store(request):
    return STORES[request.param](request.getfixturevalue)


@pytest.fixture
def opened(store):
    with closing(store.open()) as records:
        yield Checked(records)


def sparse_keys(count, seed=0):
    rng = np.random.default_rng(seed)
    return rng.integers(0, 4, count) << 47 | rng.choice(10**10, count, replace=False)


def test_a_new_store_is_empty(store, opened):
    assert isinstance(store, stores.Store)
    assert opened.records.note() is None
    opened.check([0, 1, 2**40], 8)
    opened.check_all()


def test_missing_keys_leave_their_rows_alone(opened):
    opened.write([5, 3, 900], 264)
    opened.check([4, 900, 0, 3, 5, 6], 264)


def test_the_least_and_greatest_keys(opened):
    keys = [0, 1, 0x0A0D, 2**31, 2**32, 2**47, 2**53, 2**53 + 1, 2**63 - 2, 2**63 - 1]
    opened.write(keys[::2], 12)
    opened.check(keys, 12)
    opened.write(keys[1::2], 12)
    opened.check_all()


def test_a_record_of_zeros_is_a_record(opened):
    opened.records.write(ids(0), np.zeros((1, 8), np.uint8))
    opened.model[0] = bytes(8)
    opened.check_all()


def test_empty_calls(opened):
    for keys in ([], [7], []):
        opened.write(keys, 16)
        opened.check([], 16)
        opened.check_all()


@pytest.mark.parametrize("out", [1, 4, 99, 100, 101, 300])
def test_as_much_as_fits_is_copied(opened, out):
    opened.write(range(50), 100)
    opened.check(range(60), out)


def test_widths_change(opened):
    for keys, width in [(range(90), 20), (range(30, 60), 264), (range(50, 120), 5), (range(0, 200, 3), 20)]:
        opened.write(keys, width)
        opened.check(range(210), 24)
        opened.check_all()


def test_wide_records(opened):
    opened.write(range(100), 5)
    opened.write(range(20, 70), 400_004)
    opened.write(range(65, 105), 400_004)
    opened.check(range(110), 8)
    opened.check_all()


def test_large_batches(opened):
    keys = sparse_keys(150_000)
    opened.write(keys[:70_000], 132)
    opened.write(keys[50_000:140_000], 132)
    opened.check(keys[::-1], 132)
    opened.check_all()


def test_rows_can_be_read_while_keys_are_listed(opened):
    opened.write(sparse_keys(20_000), 9)
    listed = []
    for keys in opened.records.keys():  # noqa: SIM118
        assert keys.dtype == np.int64
        opened.check(keys, 9)
        listed += keys.tolist()
    assert sorted(listed) == sorted(opened.model)


def test_clear(opened):
    opened.write(range(100), 8)
    opened.records.commit(b"before")
    opened.write(range(90, 110), 16)
    opened.clear()
    opened.check(range(110), 16)
    opened.check_all()
    assert opened.records.note() == b"before"
    opened.write([3, 200], 8)
    opened.check_all()


def test_the_note_is_that_of_the_last_commit(opened):
    for note in (b"one", b"", bytes(range(256)) * 400):
        opened.records.commit(note)
        opened.write([len(note)], 8)
        assert opened.records.note() == note
    opened.check_all()


def test_calls_from_other_threads(opened):
    for step in range(3):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(opened.write, range(step, 50), 8).result()
            opened.check_all()
            thread.submit(opened.records.commit, b"note").result()
            opened.write([step], 12)
            thread.submit(opened.check_all).result()


@pytest.mark.parametrize("seed", range(3))
def test_random_calls(opened, seed):
    rng, pool = np.random.default_rng(seed), np.append(sparse_keys(1500, seed), np.arange(1500))
    for step in range(120):
        keys = rng.choice(pool, int(2 ** rng.uniform(0, 11)), replace=False)
        width, chance = int(rng.choice([5, 12, 264, 1000])), rng.random()
        if chance < 0.5:
            opened.write(keys, width)
        elif chance < 0.9:
            opened.check(keys, width)
        elif chance < 0.98:
            opened.records.commit(b"%d" % step)
        else:
            opened.clear()
    opened.check_all()


@pytest.mark.parametrize("store", LASTING, indirect=True)
def test_a_store_that_lasts_reopens_at_its_commit(store):
    model, note = {}, None
    for step, width in enumerate([20, 264, 20, 8]):
        with closing(store.open()) as records:
            opened = Checked(records, model)
            assert records.note() == note
            opened.check_all()
            if step == 2:
                opened.clear()
            opened.write(range(100 * step, 100 * step + 150), width)
            model, note = opened.model, b"step %d" % step
            records.commit(note)


def test_hosts_are_equal_and_each_opens_empty():
    assert len({stores.Host(), stores.Host()}) == 1
    store = stores.Host()
    Checked(store.open()).write([1], 8)
    Checked(store.open()).check([1], 8)


@pytest.mark.parametrize("count", [0, 2500, 3000])
def test_a_purge_removes_its_keys_and_no_others(store, count):
    keys = sparse_keys(3000)
    with closing(store.open()) as records:
        opened = Checked(records)
        for some, width in (keys, 12), (keys[::2], 20), (keys[::3], 12):
            opened.write(some, width)
            records.commit(b"note")
        records.purge(keys[:count].copy())
        opened.model = {key: opened.model[key] for key in keys[count:].tolist()}
        opened.check(keys, 20)
        opened.write(keys[:5], 12)
        records.commit(b"later")
        opened.check_all()
    if outlasts_module(store):
        with closing(store.open()) as records:
            Checked(records, opened.model).check_all()
