"""Nonsense under a right checksum, in every stored format: wrong types, huge sizes and missing fields.

A reader must raise one of embank's errors or else give the trainer's rows, and soon, and in little memory. Only a field
that defines rows may change any, and then only those that it defines: `BELIEVED` lists these.
`EMBANK_EXAMPLES=100000 pytest tests/whole/test_fuzz.py` tries every case.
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
from embank.stores import Disk, Host, Redis
from tests.support.reference import train
from tests.whole import damage
from tests.whole.damage import DELETE, INTEGERS, NONSENSE, change, lookalikes, places, value_at

pytestmark = pytest.mark.filterwarnings("ignore:the checkpoint used version")

CASES = int(os.environ.get("EMBANK_EXAMPLES", 20))
MAPS = {"plain": None, "hashed": Hashed(), "pruned": Pruned(12, interval=2), "dynamic": Dynamic(evict="lfu")}
IDS = torch.arange(12)
ALL = Batch.from_dict(dict.fromkeys(MAPS, IDS))
PLAIN, KEPT_MAP = ("note", "tables", "plain"), ("note", "tables", "dynamic\0ids")
NOTES = [((*PLAIN, "number"), 2**62), ((*PLAIN, "recipe", 3), "x"), ((*PLAIN, "layouts", 1, 0, 1), 2**40)]
NOTES += [((*PLAIN, "layouts", 1, 1, 0), None), ((*PLAIN, "optimizer"), []), ((*PLAIN, "step"), 2**70)]
NOTES += [((*PLAIN, "number"), 1), ((*PLAIN, "recipe", 4), 1)]  # another table's records, and another dtype
NOTES += [((*KEPT_MAP, "ids", "owners"), 1.5), ((*KEPT_MAP, "layouts", 0, 0, 1), 3)]

# The fields that no reader can check, as patterns of their paths, and the rows that each decides. A table's own
# field decides only that table's.
ALL_ROWS, AFTER_A_STEP = ("stored", "trained"), ("trained",)
BELIEVED = {
    r".*/(recipe|start)(/[02](/\d)?)?": ALL_ROWS,  # the random key and the init's values
    r".*/start/4": ALL_ROWS,  # the trainer's dtype, which a log has nowhere else
    r"(stores/0/)?segments(/\d)?|note(/tables)?": ALL_ROWS,  # what is not listed was never written
    r"\d/0": ALL_ROWS,  # the key of a record in Redis, as docs/redis.md says
    r"modules(/(/tables)?)?|(modules//)?tables/\d": ALL_ROWS,  # a table that is not listed
    r"\w+/(owners|stamps|entries)(/\d+)?": ALL_ROWS,  # which id has which row
    r"header/blocks(/\d(/[15])?)?": ALL_ROWS,  # counts of rows, which padding leaves open
    r"header/servable/3": ALL_ROWS,  # the newest version
    r"\w+/(uses|counters)(/\d+)?": AFTER_A_STEP,
    r"modules//seed": AFTER_A_STEP,  # for the rows that a map gives to new ids
    r"optimizers/0/options/.*": AFTER_A_STEP,
    r".*note/tables/\w+/(optimizer|layouts/\d/1(/[02])?)": AFTER_A_STEP,  # the state's class, name and first value
}


def module(store, plain_rows=12):
    tables = [Table(name, 8 if ids else plain_rows, 8, ids=ids, storage=store) for name, ids in MAPS.items()]
    return (bags := EmbeddingBags(tables, cache=store and Cache(500))), optim.Adagrad(bags, lr=0.1)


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


@contextlib.contextmanager
def bounded(gibibytes):
    """On Linux, more new memory than that is refused. The time allows for compiling a kernel."""
    start, before = time.thread_time(), resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux":
        size = int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (size + (gibibytes << 30), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
    assert time.thread_time() - start < 10


def could_be_true(path, old, new):
    """Whether `new` has a type that the field can have.

    An optimizer's options are the user's own. A module, a table, counts or a list's item may be absent.
    """
    if new is DELETE:
        return isinstance(path[-1], int) or path[-1].partition("\0")[0] in ("", *MAPS, "uses")
    numbers = isinstance(old, int | float) and isinstance(new, int | float)
    return numbers or None in (old, new) or type(old) is type(new) or "options" in path


def tables_at(tree, path):
    """The table that a field belongs to, or else all."""
    if path[:2] == ("header", "blocks") and len(path) > 2:
        return [list(MAPS)[value_at(tree, path[:3])[0]]]
    if isinstance(tree, list):  # of Redis's keys and layouts
        return [list(MAPS)[tree[path[0]][0] >> 47]]
    for key in path:
        tree = tree[key]
        name = tree.get("name", key) if isinstance(tree, dict) else key
        if name in MAPS:
            return [name]
    return MAPS


def may_differ(tree, path, new):
    if could_be_true(path, value_at(tree, path), new):
        for pattern, times in BELIEVED.items():
            if re.fullmatch(pattern, "/".join(map(str, path))):
                return set(itertools.product(tables_at(tree, path), times))
    return set()


def wrong_rows(found, expected):
    return {key for key in expected if key not in found or not torch.equal(found[key], expected[key])}


def fuzz(documents, uses, restore, known=(), values=NONSENSE, gibibytes=1):
    """`uses` maps each reader to the rows that it must give, and `restore` undoes what it and the damage changed.

    The `known` cases are always tried: they were once mishandled, or would give wrong rows but for one check.
    """
    trees = {one: one.read() for one in documents}
    spots = [(one, path) for one in documents for path in places(trees[one])]
    nonsense = [(one, path, value) for one, path in spots for value in values]
    subtle = [(one, path, value) for one, path in spots for value in lookalikes(value_at(trees[one], path))]
    cases = [case for kind in (nonsense, subtle) for case in random.Random(0).sample(kind, min(CASES, len(kind)))]
    cases += [(next(one for one in documents if (one, path) in spots), path, value) for path, value in known]
    for use, expected in uses.items():
        restore()
        assert not wrong_rows(use(), expected), f"{use.__name__}: wrong rows without any damage"
    refused, faults = 0, []
    for (document, path, value), use in itertools.product(cases, uses):
        restore()
        change(tree := document.read(), path, value)
        document.write(tree)
        try:
            with bounded(gibibytes):
                found = use()
            wrong = wrong_rows(found, uses[use]) - may_differ(trees[document], path, value)
            assert not wrong, f"wrong rows: {sorted(wrong)}"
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
