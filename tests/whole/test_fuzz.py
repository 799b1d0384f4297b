"""Nonsense under a right checksum, in every stored format: wrong types, huge sizes and missing fields.

A reader must raise one of embank's errors or else give the right rows, and soon, and in little memory. Only a value
that could be true may be believed. `EMBANK_EXAMPLES=100000 pytest tests/whole/test_fuzz.py` tries every case.
"""

import contextlib
import itertools
import os
import random
import re
import resource
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch

import embank
from embank import Batch, Cache, EmbeddingBags, Prefetcher, Publisher, QuantizedBags, Replica, Table, checkpoint, optim
from embank.errors import EmbankError
from embank.ids import Dynamic, Hashed, Pruned
from embank.serving import files
from embank.stores import Disk, Host, Redis
from tests.support.reference import train
from tests.whole import damage
from tests.whole.damage import DELETE, INTEGERS, NONSENSE, change, places

pytestmark = pytest.mark.filterwarnings("ignore:the checkpoint used version")

CASES = int(os.environ.get("EMBANK_EXAMPLES", 20))
MAPS = {"plain": None, "hashed": Hashed(), "pruned": Pruned(12, interval=2), "dynamic": Dynamic(evict="lfu")}
IDS = torch.arange(12)
ALL = Batch.from_dict(dict.fromkeys(MAPS, IDS))
PLAIN, KEPT_MAP = ("note", "tables", "plain"), ("note", "tables", "dynamic\0ids")
NOTES = [((*PLAIN, "number"), 2**62), ((*PLAIN, "recipe", 3), "x"), ((*PLAIN, "layouts", 1, 0, 1), 2**40)]
NOTES += [((*PLAIN, "layouts", 1, 1, 0), None), ((*PLAIN, "optimizer"), []), ((*PLAIN, "step"), 2**70)]
NOTES += [((*KEPT_MAP, "ids", "owners"), 1.5), ((*KEPT_MAP, "layouts", 0, 0, 1), 3)]


def module(store):
    tables = [Table(name, 8 if ids else 12, 8, ids=ids, storage=store) for name, ids in MAPS.items()]
    return (bags := EmbeddingBags(tables, cache=store and Cache(500))), optim.Adagrad(bags, lr=0.1)


def trained(store):
    bags, optimizer = module(store)
    for step in range(3):
        train(bags, optimizer, Batch.from_dict(dict.fromkeys(MAPS, IDS[3 * step :][:5])))
    return bags, optimizer


def used(store, saved=None):
    """All rows, before and after a step. Then it commits them."""
    bags, optimizer = module(store)
    try:
        if saved:
            embank.load(saved, bags, optimizer)
        before = bags.eval()(ALL).detach()
        train(bags.train(), optimizer, ALL)
        after = bags.eval()(ALL).detach()
        for name in bags.id_stats():
            rows = bags.rows_of(name, bags.ids_of(name))
            assert (rows >= 0).all() and (rows.diff() > 0).all(), "an unsound map"
        embank.quantize(bags, "fp32", prefetcher=Prefetcher(Host())).close()  # which lists the written rows
        bags.close()
        return torch.cat([before, after])
    finally:
        bags.close(commit=False)


@contextlib.contextmanager
def bounded():
    """On Linux, more than 1 GiB of new memory is refused. The time allows for compiling a kernel."""
    start, before = time.thread_time(), resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux":
        size = int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (size + (1 << 30), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
    assert time.thread_time() - start < 10


def could_be_true(path, old, new):
    """An optimizer's options are the user's own. A module, a table, counts or a list's item may be absent."""
    if new is DELETE:
        return isinstance(path[-1], int) or path[-1].partition("\0")[0] in ("", *MAPS, "uses")
    numbers = isinstance(old, int | float) and isinstance(new, int | float)
    return numbers or None in (old, new) or type(old) is type(new) or "options" in path


def fuzz(documents, uses, restore, known=(), values=NONSENSE):
    """`uses` give rows, and `restore` undoes what they and the damage changed. `known` cases were once mishandled."""
    paths = {one: list(places(one.read())) for one in documents}
    cases = [(one, path, value) for one in documents for path in paths[one] for value in values]
    cases = random.Random(0).sample(cases, min(CASES, len(cases)))
    cases += [(next(one for one in documents if path in paths[one]), path, value) for path, value in known]
    expected, refused, faults = {}, 0, []
    for use in uses:
        restore()
        expected[use] = use()
    for (document, path, value), use in itertools.product(cases, uses):
        restore()
        old = change(tree := document.read(), path, value)
        document.write(tree)
        try:
            with bounded():
                found = use()
            assert could_be_true(path, old, value) or torch.equal(found, expected[use]), "wrong rows"
        except EmbankError:
            refused += 1
        except Exception as error:
            if path[-1] == "rows" and "GiB for embedding tables" in str(error):  # a real table can be so large
                continue
            faults.append(f"{use.__name__}: {path} = {'nothing' if value is DELETE else repr(value)}: {error!r}")
    assert refused and not faults, "\n".join(faults)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "folder"


def restorer(folder):
    original = shutil.copytree(folder, folder.with_name("original"))

    def restore():
        shutil.rmtree(folder)
        shutil.copytree(original, folder)

    return restore


@pytest.mark.parametrize("stored", [False, True])
def test_a_checkpoint(folder, stored):
    embank.save(saved := folder / "saved", *trained(Host() if stored else None), extra={"a": (1, b"2", IDS)})

    def into_memory():
        return used(None, saved)

    def into_a_store():
        return used(Disk(folder / "store"), saved)

    def without_a_model():
        checkpoint.describe(saved), checkpoint.verify(saved), checkpoint.read_extra(saved)
        with checkpoint.open_tables(saved) as opened:
            return torch.cat([IDS[:0], *(opened.weights(table["key"])[:8].flatten() for table in opened.tables)])

    known = [(("model", "plain.weight"), 1.5)] + [(("stores", 0, *path), value) for path, value in NOTES[:2] * stored]
    known += [(("optimizers", 0, "options", "dict", 0, 1, 0, "dict", 5, 1), None)]  # the accumulator's first value
    uses = [into_memory, into_a_store, without_a_model]
    fuzz([damage.Manifest(saved / "embank.json")], uses, restorer(folder), known)


@pytest.mark.parametrize("part", ["manifest", "segment"])
def test_a_disk_store(folder, part):
    trained(Disk(folder))[0].close()

    def reopened():
        return used(Disk(folder))

    if part == "segment":
        fuzz([damage.Segment(folder)], [reopened], restorer(folder))
    else:
        known = [*NOTES, (("note",), 3), (("segments",), -1), (("segments", 0), {})]
        fuzz([damage.DiskManifest(folder / "embank-store.json")], [reopened], restorer(folder), known)


@pytest.mark.parametrize("part", ["state", "rows"])
def test_a_redis_store(redis_server, part):
    trained(store := Redis(redis_server.url, namespace="t"))[0].close()
    dumps = {key: redis_server.call("DUMP", key) for key in redis_server.call("KEYS", "*")}

    def restore():
        for key, dump in dumps.items():
            redis_server.call("RESTORE", key, 0, dump, "REPLACE")

    def reopened():
        return used(store)

    if part == "state":
        fuzz([damage.RedisState(redis_server, "t")], [reopened], restore, [(("widest",), 1.5), (("note",), DELETE)])
    else:
        known = [((0, 0), 2**31 - 1), ((0, 0), "x")]
        fuzz([damage.RedisRows(redis_server, "t")], [reopened], restore, known, INTEGERS)


@pytest.mark.parametrize("stored", [False, True])
def test_id_maps(folder, stored):
    bags, optimizer = trained(Disk(folder.with_name("trained")) if stored else None)

    def keep():
        shutil.rmtree(folder, ignore_errors=True)
        embank.save(folder / "saved", bags, optimizer)
        if stored:
            shutil.copytree(folder.with_name("trained"), folder / "store")

    def loaded():
        return used(Disk(folder / "store")) if stored else used(None, folder / "saved")

    keep()
    known = [((3, "owners", 7), 3), ((3, "counters", 0), 2**70), ((2, "counters", 4), 2**70), ((3, "stamps"), DELETE)]
    values = [*INTEGERS, DELETE] if stored else NONSENSE  # a store has only the arrays' bytes
    fuzz([damage.Maps(bags, keep)], [loaded], lambda: None, known, values)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_quantized_folder(folder, monkeypatch, sparse):
    monkeypatch.setattr(files, "_is_sparse", lambda rows: sparse and bool(getattr(rows, "recipe", None)))
    embank.quantize(trained(Host())[0], "int8", prefetcher=Prefetcher(Host())).save(folder)

    def opened():
        return QuantizedBags.open(folder)(ALL)

    fuzz([damage.Manifest(folder / "embank.json")], [opened], restorer(folder))


@pytest.mark.parametrize("stored", [False, True])
def test_a_log(folder, stored):
    bags, optimizer = trained(Host() if stored else None)
    with Publisher(bags, folder, precision="int8", extra=lambda: {"a": (1, b"2", IDS)}):
        train(bags, optimizer, Batch.from_dict(dict.fromkeys(MAPS, IDS[:4])))

    def served(**options):
        with Replica(folder, timeout=0, **options) as replica:
            if replica.error:
                raise replica.error
            return replica(ALL)

    def offloaded():
        return served(prefetcher=Prefetcher(Host(), Cache(500)))

    paths = [folder / "embank-log.head", *sorted(folder.glob("*/*"), key=lambda path: path.parts[-2][40:] + path.name)]
    known = [(("note", "tables", 0, "start"), DELETE), (("note", "tables", 0, "rows"), 2**40)]
    values = [value for value in NONSENSE if value != 2**31 - 1]  # a real table can have so many ids
    fuzz(list(map(damage.Message, paths)), [served, offloaded], restorer(folder), known, values)
