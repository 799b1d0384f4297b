"""Checkpoints of tables in stores, against the same training in memory."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import embank
from embank import Batch, Cache, EmbeddingBags, Table, checkpoint, optim
from embank.cli.app import app
from embank.errors import CheckpointError
from embank.formats.folder import SEGMENTS
from embank.kernels import BACKENDS
from embank.stores import Disk, Host, Redis
from tests.support.checkpoints import rewrite_manifest
from tests.support.reference import assert_same_bits, train, weights_of
from tests.support.stored_runs import Run, flip, segments_in
from tests.support.stores import DictStore
from tests.support.twins import TABLES

PLACES = ["memory", "host", "disk", "redis", "own", "mixed", "regrouped"]

CPU_BACKEND = BACKENDS["cpu"]  # the `device` fixture may replace it


@pytest.fixture
def place(request, tmp_path):
    def stores(kind, name):
        disk, other = Disk(tmp_path / name), Disk(tmp_path / f"{name}-2")
        if kind == "redis":
            return Redis(request.getfixturevalue("redis_server").url, namespace=name)
        known = {"memory": None, "host": Host(), "disk": disk, "own": DictStore()}
        return {**known, "mixed": [Host(), None, disk], "regrouped": [disk, other, disk]}[kind]

    return stores


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "saved"


@pytest.mark.parametrize("source", PLACES)
def test_from_anywhere_to_anywhere(place, saved, source):
    embank.save(saved, *Run(place(source, "source")).train(0, 4).both)
    expected = Run().train(0, 8)
    for target in PLACES:
        run = Run(place(target, target), cache=Cache(700, "lfu"), seed=1).train(20, 22)
        embank.load(saved, *run.both)
        run.train(4, 8).check(expected)
        run.bags.close()


@pytest.mark.parametrize("kind", ["host", "disk", "redis"])
def test_a_save_holds_the_dirty_rows_and_a_load_drops_the_cached_ones(place, saved, kind):
    run = Run(place(kind, "store"), cache=Cache("1MiB")).train(0, 3)
    embank.save(saved, *run.both)
    for _ in range(2):
        run.train(10, 13)
        embank.save(saved.with_name("later"), *run.both)
        ahead = [run.batch(number) for number in (3, 4)]
        run.train(13, 14)
        for batch in ahead:
            run.bags.prefetch(batch)
        embank.load(saved, *run.both)
        for batch in ahead:
            train(*run.both, batch)
        run.check(Run().train(0, 5))


def test_host_tables_move_between_a_gpu_and_a_cpu(device, saved, monkeypatch):
    run = Run(Host(), optim.RowwiseAdagrad, device=device, tables=TABLES[1:2]).train(0, 2)
    embank.save(saved, *run.both)
    assert checkpoint.describe(saved)["version"] == (2 if run.bags.engine.tables.stores else 1)
    with monkeypatch.context() as patch:
        patch.setitem(BACKENDS, "cpu", CPU_BACKEND)
        on_cpu = Run(Host(), optim.RowwiseAdagrad, tables=TABLES[1:2], seed=1)
    embank.load(saved, *on_cpu.both)
    on_cpu.check(run)
    embank.save(saved, *on_cpu.train(2, 4).both)
    embank.load(saved, *run.train(9, 10).both)
    run.check(on_cpu)


def test_one_load_drops_the_caches_over_host_memory_and_over_a_store(device, place, saved):
    options = {"kind": optim.Adagrad, "device": device, "tables": TABLES[1:]}
    run = Run([Host(), place("disk", "store")], **options).train(0, 1)
    embank.save(saved, *run.both)
    run.train(9, 10).bags.prefetch(batch := run.batch(1))
    embank.load(saved, *run.both)
    train(*run.both, batch)
    run.check(Run(**options).train(0, 2))


@pytest.mark.parametrize("source", ["memory", "disk"])
@pytest.mark.parametrize("target", ["disk", "own"])
def test_saved_options_bring_their_own_columns(place, saved, source, target):
    options = {"kind": optim.SGD, "momentum": 0.9}
    embank.save(saved, *Run(place(source, "source"), **options).train(0, 3).both)
    run = Run(place(target, "target"), optim.SGD).train(20, 21)
    embank.load(saved, *run.both)
    run.train(3, 6).check(Run(**options).train(0, 6))


@pytest.mark.parametrize("when", ["before", "after", "after reopening"])
@pytest.mark.parametrize("target", ["disk", "own"])
def test_without_an_optimizer_only_the_weights_load(place, saved, target, when):
    embank.save(saved, *Run(place("disk", "source"), optim.Adagrad).train(0, 3).both)
    store, options = place(target, "target"), {"kind": optim.Adagrad, "initial_accumulator_value": 0.5}
    run = Run(store, **options).train(20, 22) if when == "before" else Run(store, None)
    expected = Run(**options)
    for each in (run, expected):
        embank.load(saved, each.bags)
    if when == "after":
        run.optimizer = optim.Adagrad(run.bags, lr=0.05, initial_accumulator_value=0.5)
    elif when == "after reopening":
        run.bags.close()
        run = Run(store, **options)
    run.check(expected)
    run.train(3, 6).check(expected.train(3, 6))


def test_a_model_with_several_modules_and_optimizers(place, saved):
    def build(first, second):
        torch.manual_seed(0)
        runs = [Run(first, None), Run(second, None, seed=3)]
        model = nn.ModuleList([runs[0].bags, runs[1].bags, nn.Linear(2, 2), runs[0].bags])
        parts = optim.Adam(model, tables=["c", "0.a"]), optim.SGD(model, lr=0.1, tables=["1.b"])
        return runs, model, optim.Combined(*parts, torch.optim.Adam(model[2].parameters()))

    def go_on(runs, model, optimizer, steps):
        for number in steps:
            for run in runs:
                train(run.bags, optimizer, run.batch(number))
                model.zero_grad()
        return [weights_of(run.bags) for run in runs]

    source, target = build(place("disk", "a"), place("mixed", "b")), build(place("mixed", "c"), place("own", "d"))
    go_on(*source, range(3))
    embank.save(saved, *source[1:])
    embank.load(saved, *target[1:])
    assert_same_bits(go_on(*target, range(3, 6)), go_on(*build(None, None), range(6)))


def test_a_save_links_only_what_is_new_and_sweeps_what_is_old(tmp_path, saved):
    run = Run(Disk(tmp_path / "store"))
    run.bags.write("a", range(60), torch.ones(60, 8))
    embank.save(saved, *run.both)
    before = segments_in(saved)
    run.bags.write("b", [3], torch.ones(1, 8))
    embank.save(saved, *run.both)
    [new] = segments_in(saved) - before
    assert new.stat().st_size < 200 and before < segments_in(saved)
    assert all(path.samefile(tmp_path / "store" / SEGMENTS / path.name) for path in segments_in(saved))
    run.bags.write("a", range(60), torch.zeros(60, 8))
    embank.save(saved, *run.both)
    assert not before & segments_in(saved)
    embank.save(saved, *Run().both)
    assert not segments_in(saved)


@pytest.mark.parametrize("far", [False, True])
def test_a_checkpoint_stands_alone(tmp_path, saved, request, far):
    home = tmp_path / "store"
    if far:
        if not os.access("/dev/shm", os.W_OK) or os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
            pytest.skip("needs a second file system")
        home = Path("/dev/shm") / f"embank-test-{os.getpid()}"
        request.addfinalizer(lambda: shutil.rmtree(home, ignore_errors=True))
    run = Run(Disk(home)).train(0, 3)
    embank.save(saved, *run.both)
    run.train(3, 9).bags.close()
    shutil.rmtree(home)
    shutil.copytree(saved, tmp_path / "copy")
    shutil.rmtree(saved)
    embank.load(tmp_path / "copy", *(run := Run(Disk(home), seed=1)).both)
    assert {path.name for path in segments_in(home / SEGMENTS)} == {p.name for p in segments_in(tmp_path / "copy")}
    shutil.rmtree(tmp_path / "copy")
    run.train(3, 5).check(Run().train(0, 5))


@pytest.mark.parametrize(("source", "target"), [("disk", "redis"), ("redis", "disk"), ("disk", "disk")])
def test_only_written_rows_move(place, saved, source, target):
    tables, ids = [Table("t", 10**10, 8, storage=Host())], torch.tensor([5, 2**32 + 1, 10**10 - 1])
    first, second = Run(place(source, "a"), tables=tables), Run(place(target, "b"), tables=tables, seed=1)
    train(*first.both, Batch(ids, torch.arange(4)))
    embank.save(saved, *first.both)
    embank.load(saved, *second.both)
    assert_same_bits(*(run.bags.read("t", torch.cat([ids, ids - 1])) for run in (first, second)))
    summary = checkpoint.describe(saved)
    assert summary["tables"][0]["stored"] == {"type": source.title(), "rows": 3, "bytes": 3 * (3 * 8 + 2) * 4}
    assert summary["optimizers"][0]["steps"] == 1 and summary["bytes"] < 2000
    shown = CliRunner().invoke(app, ["inspect", str(saved), "--verify"]).output
    assert ["t", source.title(), "3", "312", "bytes"] in [line.split() for line in shown.splitlines()]


@pytest.mark.parametrize("kind", ["memory", "disk"])
def test_weights_can_be_read_without_a_model(place, saved, kind):
    run = Run(place(kind, "store"))
    run.bags.write("c", [4, 20], torch.ones(2, 5))
    embank.save(saved, *run.both)
    with checkpoint.open_tables(saved) as contents:
        shutil.rmtree(saved)
        for table, expected in zip(contents.tables, weights_of(run.bags).values(), strict=True):
            weights = contents.weights(table["key"])
            assert_same_bits([weights[:], weights[[9, 4, 9]]], [expected, expected[[9, 4, 9]]])
        if kind == "disk":
            assert sorted(torch.cat(list(weights.written())).tolist()) == [4, 20]
            assert weights.start.initializer() == TABLES[2].init
        with pytest.raises(CheckpointError, match="no table has the key 'd'"):
            contents.weights("d")


@pytest.mark.parametrize("damage", [flip, lambda path: flip(path, -40), os.unlink, lambda path: os.truncate(path, 64)])
def test_damage_is_refused_before_anything_changes(place, saved, damage):
    embank.save(saved, *Run(place("own", "source")).train(0, 3).both)
    damage(segment := min(segments_in(saved)))
    run = Run(place("disk", "target")).train(20, 22)
    for call in (lambda: embank.load(saved, *run.both), lambda: checkpoint.verify(saved)):
        with pytest.raises(CheckpointError, match=segment.name):
            call()
    run.check(Run().train(20, 22))


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields["stores"][0].update(note="{}"),
        lambda fields: fields["stores"][0]["segments"][0].update(name="../rows"),
        lambda fields: fields["stores"][0].pop("segments"),
        lambda fields: fields.pop("stores"),
        lambda fields: fields["model"].update({"a.weight": {"column": [0, "c", "weight", [60, 8]]}}),
    ],
)
def test_a_malformed_manifest_is_refused(place, saved, change):
    embank.save(saved, *(run := Run(place("disk", "store")).train(0, 1)).both)
    rewrite_manifest(saved, change)
    with pytest.raises(CheckpointError, match="damaged"):
        embank.load(saved, *run.both)


@pytest.mark.parametrize("kind", ["disk", "own"])
def test_a_table_that_the_module_does_not_declare_is_never_lost(place, saved, kind):
    store = place(kind, "store")
    embank.save(saved.with_name("early"), *Run(tables=TABLES[:1]).both)
    Run(store, tables=TABLES[1:]).train(0, 2).bags.close()
    run = Run(store, tables=TABLES[:1]).train(0, 2)
    with pytest.raises(CheckpointError, match="also holds table 'b'"):
        embank.load(saved.with_name("early"), *run.both)
    embank.save(saved, *run.both)
    embank.load(saved, *run.both)
    run.bags.close()
    Run(store, tables=TABLES[1:]).train(2, 3).bags.close()
    with pytest.raises(CheckpointError, match="also holds table 'b'"):
        embank.load(saved, *(run := Run(store, tables=TABLES[:1])).both)
    run.bags.close()
    Run(store, tables=TABLES[1:]).check(Run(tables=TABLES[1:]).train(0, 3))


@pytest.mark.parametrize("kind", ["disk", "redis"])
@pytest.mark.parametrize("change", ["write", "reset", "load"])
def test_an_undeclared_table_that_changed_without_a_step_is_not_rolled_back(place, saved, kind, change):
    a, b = (Table(name, 9, 8, storage=place(kind, "store")) for name in "ab")
    (other := EmbeddingBags([b])).write("b", [3], torch.ones(1, 8))
    other.close()
    embank.save(saved, bags := EmbeddingBags([a]))
    bags.close()

    (other := EmbeddingBags([a, b]))(Batch.from_dict({"a": [[1]], "b": [[2]]}))
    other.write("a", [1], torch.ones(1, 8))
    other.close()
    embank.load(saved, bags := EmbeddingBags([a]))  # b was only read
    bags.close()

    other = EmbeddingBags([b])
    if change == "write":
        other.write("b", [3], torch.zeros(1, 8))
    elif change == "reset":
        other.reset_parameters()
    else:
        other.load_state_dict(EmbeddingBags([Table("b", 9, 8)]).state_dict())
    expected = other.read("b", range(9))
    other.close()
    with pytest.raises(CheckpointError, match="also holds table 'b'"):
        embank.load(saved, bags := EmbeddingBags([a]))
    bags.close()
    assert_same_bits(EmbeddingBags([b]).read("b", range(9)), expected)


def test_a_table_can_leave_its_store(place, saved):
    store = place("disk", "store")
    embank.save(saved, *(run := Run(store).train(0, 3)).both)
    run.bags.close()
    embank.load(saved, *(run := Run([None, store, store])).both)
    embank.save(saved, *run.both)
    assert [*json.loads(json.loads((saved / "embank.json").read_text())["stores"][0]["note"])["tables"]] == ["b", "c"]
    run.train(3, 5).check(Run().train(0, 5))


def test_a_checkpoint_can_share_a_stores_folder_but_not_its_segments(tmp_path):
    run = Run(Disk(tmp_path)).train(0, 2)
    embank.save(tmp_path, *run.both)
    (tmp_path / "link").symlink_to(SEGMENTS)
    with pytest.raises(CheckpointError, match="a disk store keeps its rows"):
        embank.save(tmp_path / "link", nn.Linear(1, 1))
    run.train(2, 9).bags.close()
    embank.load(tmp_path, *(run := Run(Disk(tmp_path))).both)
    run.check(Run().train(0, 2))


def test_no_password_is_saved(redis_server, saved):
    redis_server.call("CONFIG", "SET", "requirepass", "hunter2")
    run = Run(Redis(redis_server.url.replace("//", "//:hunter2@"))).train(0, 1)
    embank.save(saved, *run.both)
    assert not any(b"hunter2" in path.read_bytes() for path in saved.iterdir())


def test_a_stored_column_is_no_extra(saved):
    bags = EmbeddingBags([Table("t", 9, 2, storage=DictStore())])
    with pytest.raises(CheckpointError, match=r"extra\['t.weight'\]: a table in a store"):
        embank.save(saved, bags, extra=dict(bags.state_dict()))


@pytest.mark.parametrize("kind", ["memory", "disk"])
def test_version_2_still_opens(place, kind):
    run = Run(place(kind, "store"), optim.RowwiseAdagrad, seed=1)
    assert embank.load(Path(__file__).parent / "version_2", *run.both) == "rows 3 and 4 were written"
    expected = Run(kind=optim.RowwiseAdagrad)
    for table in TABLES:
        expected.bags.write(table.name, [3, 4], torch.arange(2.0 * table.dim).view(2, -1))
    run.check(expected)
