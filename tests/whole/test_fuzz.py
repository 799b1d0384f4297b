"""Nonsense under a right checksum, in every stored format: wrong types, huge sizes and missing fields.

`EMBANK_EXAMPLES=100000 pytest tests.support.fuzzing.py` tries every case.
"""

import contextlib
import shutil

import pytest
import torch

import embank
from embank import Batch, Cache, EmbeddingBags, Prefetcher, Publisher, QuantizedBags, Replica, Table, checkpoint, optim
from embank.ids import Dynamic, Hashed, Pruned
from embank.stores import Disk, Host, Redis
from tests.support import damage
from tests.support.damage import DELETE, INTEGERS, NONSENSE
from tests.support.fuzzing import fuzz, restorer
from tests.support.reference import train

pytestmark = pytest.mark.filterwarnings("ignore:the checkpoint used version")

MAPS = {"plain": None, "hashed": Hashed(), "pruned": Pruned(12, interval=2), "dynamic": Dynamic(evict="lfu")}
IDS = torch.arange(12)
ALL = Batch.from_dict(dict.fromkeys(MAPS, IDS))
PLAIN, KEPT_MAP = ("note", "tables", "plain"), ("note", "tables", "dynamic\0ids")
NOTES = [((*PLAIN, "number"), 2**62), ((*PLAIN, "recipe", 3), "x"), ((*PLAIN, "layouts", 1, 0, 1), 2**40)]
NOTES += [((*PLAIN, "layouts", 1, 1, 0), None), ((*PLAIN, "optimizer"), []), ((*PLAIN, "step"), 2**70)]
NOTES += [((*PLAIN, "number"), 1), ((*PLAIN, "recipe", 4), 1)]  # another table's records, and another dtype
NOTES += [((*KEPT_MAP, "ids", "owners"), 1.5), ((*KEPT_MAP, "layouts", 0, 0, 1), 3)]


def module(store, plain_rows=12):
    tables = [Table(name, 8 if ids else plain_rows, 8, ids=ids, storage=store) for name, ids in MAPS.items()]
    return (bags := EmbeddingBags(tables, cache=store and Cache(500), seed=0)), optim.Adagrad(bags, lr=0.1)


def trained(store, plain_rows=12):
    bags, optimizer = module(store, plain_rows)
    for step in range(3):
        train(bags, optimizer, Batch.from_dict(dict.fromkeys(MAPS, IDS[3 * step :][:5])))
    return bags, optimizer


def rows_of(bags, when="stored"):
    with torch.no_grad():
        return {(name, when): rows for name, rows in bags.split(bags(ALL), ALL).items()}


def before_and_after_a_step(bags, optimizer):
    before = rows_of(bags.eval())
    train(bags.train(), optimizer, ALL)
    return before | rows_of(bags.eval(), "trained")


def true_rows():
    """From a module that was never stored, so that a reader is not its own judge."""
    return before_and_after_a_step(*trained(None))


def used(store, saved=None):
    """All rows, before and after a step. Then it commits them."""
    bags, optimizer = module(store)
    try:
        if saved:
            embank.load(saved, bags, optimizer)
        found = before_and_after_a_step(bags, optimizer)
        for name in bags.id_stats():
            rows = bags.rows_of(name, bags.ids_of(name))
            assert (rows >= 0).all() and (rows.diff() > 0).all(), "an unsound map"
        embank.quantize(bags, "fp32", prefetcher=Prefetcher(Host())).close()  # which lists the written rows
        bags.close()
        return found
    finally:
        bags.close(commit=False)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "folder"


@pytest.mark.parametrize("stored", [False, True])
def test_a_checkpoint(folder, stored):
    bags, optimizer = trained(Host() if stored else None)
    embank.save(saved := folder / "saved", bags, optimizer, extra={"a": (1, b"2", IDS)})
    weights = {(name, "stored"): bags.state_dict()[f"{name}.weight"][:8] for name in MAPS}

    def into_memory():
        return used(None, saved)

    def into_a_store():
        return used(Disk(folder / "store"), saved)

    def without_a_model():
        checkpoint.describe(saved), checkpoint.verify(saved), checkpoint.read_extra(saved)
        with checkpoint.open_tables(saved) as opened:
            keys = [table["key"] for table in opened.tables]
            return {(key.removesuffix(".weight"), "stored"): opened.weights(key)[:8] for key in keys}

    known = [(("model", "plain.weight"), 1.5)] + [(("stores", 0, *path), value) for path, value in NOTES[:2] * stored]
    known += [(("optimizers", 0, "options", "dict", 0, 1, 0, "dict", 5, 1), None)]  # the accumulator's first value
    uses = {into_memory: true_rows(), into_a_store: true_rows(), without_a_model: weights}
    fuzz([damage.Manifest(saved / "embank.json")], uses, restorer(folder), known)


@pytest.mark.parametrize("part", ["manifest", "segment"])
def test_a_disk_store(folder, part):
    trained(Disk(folder))[0].close()

    def reopened():
        return used(Disk(folder))

    if part == "segment":
        fuzz([damage.Segment(folder)], {reopened: true_rows()}, restorer(folder))
    else:
        known = [*NOTES, (("note",), 3), (("segments",), -1), (("segments", 0), {})]
        fuzz([damage.DiskManifest(folder / "embank-store.json")], {reopened: true_rows()}, restorer(folder), known)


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
        known = [*NOTES, (("widest",), 1.5), (("note",), DELETE)]
        fuzz([damage.RedisState(redis_server, "t")], {reopened: true_rows()}, restore, known)
    else:
        known = [((0, 0), 2**31 - 1), ((0, 0), "x")]
        fuzz([damage.RedisRows(redis_server, "t")], {reopened: true_rows()}, restore, known, INTEGERS)


@pytest.mark.parametrize("stored", [False, True])
def test_id_maps(folder, stored):
    bags, optimizer = trained(None)
    if stored:
        trained(Disk(folder.with_name("trained")))[0].close()

    def keep(maps):
        shutil.rmtree(folder, ignore_errors=True)
        if stored:
            with contextlib.closing(Disk(shutil.copytree(folder.with_name("trained"), folder)).open()) as records:
                damage.put_in_store(records, maps)
        else:
            with bags.register_state_dict_post_hook(lambda _, state, *__: damage.put_in_state_dict(state, maps)):
                embank.save(folder, bags, optimizer)

    def loaded():
        return used(Disk(folder)) if stored else used(None, folder)

    (maps := damage.Maps(bags, keep)).write(maps.read())
    known = [(("dynamic", "owners", 7), 3), (("dynamic", "stamps"), DELETE)]
    known += [(("dynamic", "counters", 0), 2**70), (("pruned", "counters", 4), 2**70)]
    values = [*INTEGERS, DELETE] if stored else NONSENSE  # a store has only the arrays' bytes
    fuzz([maps], {loaded: true_rows()}, lambda: None, known, values)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_quantized_folder(folder, sparse):
    bags, _ = trained(Host(), plain_rows=2**30 if sparse else 12)
    embank.quantize(bags, "int8", prefetcher=Prefetcher(Host())).save(folder)
    manifest = damage.Manifest(folder / "embank.json")
    assert ("stores" in manifest.read()) == sparse

    def opened():
        with contextlib.closing(QuantizedBags.open(folder)) as served:
            return rows_of(served)

    uses = {opened: rows_of(embank.quantize(trained(None)[0], "int8"))}
    fuzz([manifest], uses, restorer(folder), gibibytes=3 if sparse else 1)  # for its cache


@pytest.mark.parametrize("stored", [False, True])
def test_a_log(folder, stored):
    bags, optimizer = trained(Host() if stored else None)
    with Publisher(bags, folder, precision="int8", extra=lambda: {"a": (1, b"2", IDS)}):
        train(bags, optimizer, Batch.from_dict(dict.fromkeys(MAPS, IDS[:4])))

    def served(**options):
        with Replica(folder, timeout=0, **options) as replica:
            if replica.error:
                raise replica.error
            return rows_of(replica)

    def offloaded():
        return served(prefetcher=Prefetcher(Host(), Cache(500)))

    paths = [folder / "embank-log.head", *sorted(folder.glob("*/*"), key=lambda path: path.parts[-2][40:] + path.name)]
    known = [(("note", "tables", 0, "start"), DELETE), (("note", "tables", 0, "rows"), 2**40)]
    values = [value for value in NONSENSE if value != 2**31 - 1]  # a real table can have so many ids
    uses = dict.fromkeys([served, offloaded], rows_of(embank.quantize(bags, "int8")))
    fuzz(list(map(damage.Message, paths)), uses, restorer(folder), known, values)
