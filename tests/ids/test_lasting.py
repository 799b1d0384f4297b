"""A map lasts as its rows do: through a close, a rollback and Ctrl-C."""

import contextlib
import itertools
import signal
import sys
from dataclasses import replace

import pytest
import torch

import embank
from embank import Batch, EmbeddingBags, Table, optim
from embank.errors import ConfigError, UsageError
from embank.ids import Dynamic, Pruned
from embank.stores import Disk, Redis
from embank.stores.metadata import map_name
from embank.stores.record_store import open_store
from tests.support.id_maps import Run, everything, step
from tests.support.reference import assert_same_bits


@pytest.fixture(params=["disk", "redis"])
def store(request, tmp_path):
    return (
        Disk(tmp_path / "rows")
        if request.param == "disk"
        else Redis(request.getfixturevalue("redis_server").url, namespace="t")
    )


def batch_of(ids):
    return Batch.from_dict({"t": [list(ids)]})


def test_a_closed_table_goes_on_where_it_was(store):
    twin, run = Run(), Run(storage=store)
    assert_same_bits(run.train(0, 4), twin.train(0, 4))
    run.bags.close()
    with pytest.raises(ConfigError, match=r"holds it under .*dynamic"):
        EmbeddingBags([replace(run.bags.tables[0], ids=None)])
    run = Run(storage=store)
    assert_same_bits(run.train(4, 8), twin.train(4, 8))
    run.bags.close()
    run.bags.to_empty(device="cpu")
    assert_same_bits(run.train(8, 10), twin.train(8, 10))
    run.bags.reset_parameters()
    run.bags.close()
    assert not len(Run(storage=store).bags.ids_of("lru"))


@pytest.mark.parametrize("from_memory", [False, True])
def test_a_save_commits_the_map_that_a_load_has_rolled_back_to(store, from_memory, tmp_path):
    twin, run = Run(), Run(storage=store)
    twin.train(0, 4), run.train(0, 4)
    saved = twin if from_memory else run
    embank.save(tmp_path / "saved", saved.bags, saved.optimizer)
    run.train(4, 9)
    embank.save(tmp_path / "later", run.bags, run.optimizer)
    embank.load(tmp_path / "saved", run.bags, run.optimizer)
    embank.save(tmp_path / "later", run.bags, run.optimizer)
    run.bags.close(commit=False)
    assert_same_bits(Run(storage=store).train(4, 8), twin.train(4, 8))


def test_a_load_keeps_the_maps_of_undeclared_tables(store, tmp_path):
    twin, run = Run(), Run(storage=store)
    twin.train(0, 4), run.train(0, 4)
    run.bags.close()
    part = EmbeddingBags(run.bags.tables[:1])
    embank.save(tmp_path / "saved", part)
    embank.load(tmp_path / "saved", part)
    part.close()
    assert_same_bits(everything(Run(storage=store).bags), everything(twin.bags))


def test_a_store_that_cannot_give_its_map_back_needs_a_load(redis_server, tmp_path):
    run = Run(storage=(store := Redis(redis_server.url, namespace="t")))
    _, expected = run.train(0, 4)
    embank.save(tmp_path, run.bags, run.optimizer)
    run.bags.close()
    with contextlib.closing(open_store(store)) as damaged:
        damaged.tables[map_name("lru")].ids = {}
        damaged.commit()
    run = Run(storage=store)
    for use in (lambda: run.train(4, 5), lambda: run.bags.read("lru", [0]), lambda: embank.save(tmp_path, run.bags)):
        with pytest.raises(UsageError, match="'lru' was reopened without its id map"):
            use()
    embank.load(tmp_path, run.bags, run.optimizer)
    assert_same_bits(everything(run.bags, run.optimizer), expected)


def test_a_map_of_many_records_is_reopened_under_other_options(tmp_path):
    ids, values = torch.arange(900) << 40, torch.rand(900, 4)
    for number, options in enumerate([Dynamic(), Dynamic(evict="lfu", admit_after=2), Dynamic()]):
        bags = EmbeddingBags([Table("t", 1000, 4, ids=options, storage=Disk(tmp_path))])
        assert torch.equal(bags.read("t", ids[: 300 * number]), values[: 300 * number])
        bags.write("t", ids.split(300)[number], values.split(300)[number])
        bags.close()


def test_a_tiny_table_takes_new_ids_within_a_few_steps():
    bags = EmbeddingBags([Table("t", 4, 4, ids=Dynamic())])
    optimizer = optim.SGD(bags, lr=0.1)
    for _ in range(20):
        step(bags, optimizer, batch_of(range(6)))
    assert (bags.ids_of("t").tolist(), bags.id_stats()["t"].moved) == ([0, 1, 2, 3], 0)
    for _ in range(3):
        step(bags, optimizer, batch_of([10, 11]))
    assert {10, 11} <= {*bags.ids_of("t").tolist()}


@pytest.mark.parametrize("ids", [Pruned(20, interval=1), Dynamic(interval=1, spare=0.5)], ids=["pruned", "dynamic"])
def test_ctrl_c_at_any_line_of_a_step_leaves_a_sound_map(ids):
    first = EmbeddingBags([Table("t", 20, 4)], seed=0).read("t", range(20))
    for line in itertools.count():
        bags, copy = (EmbeddingBags([Table("t", 4, 4, ids=ids)], seed=0) for _ in range(2))
        optimizer, lines, tracer = optim.SGD(bags, lr=0), itertools.count(), sys.gettrace()

        def trace(frame, event, _, line=line, lines=lines):
            if event == "line" and next(lines) == line:
                signal.raise_signal(signal.SIGINT)
            name = frame.f_globals.get("__name__", "")
            return trace if name.endswith(("id_map_trainer", "ids.pruned", "ids.dynamic", "ids.trainable")) else None

        step(bags, optimizer, batch_of([3, 9]))
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            sys.settrace(trace)
            step(bags, optimizer, batch_of([3, 2, 1, 0, 7, 7, 8, 8]))
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
            assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
        copy.load_state_dict(bags.state_dict())
        owners = bags.ids_of("t")
        assert torch.equal(bags.rows_of("t", range(20)), copy.rows_of("t", range(20)))
        assert bags.id_stats()["t"].used == len(owners)
        assert torch.equal(bags.read("t", owners), first[owners])
    assert line > 80 and bags.id_stats()["t"].moved
