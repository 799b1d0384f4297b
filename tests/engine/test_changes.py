"""The record of changed rows."""

import pytest
import torch

import embank
from embank import Batch, Cache, EmbeddingBags, Table, optim
from embank.stores import Host
from embank.tables.changes import Cursor
from tests.support.stores import DictStore


def watched(bags, log=None):
    log, rows = [] if log is None else log, bags.engine.tables
    rows.watch(cursor := Cursor(lambda: log.append("before"), lambda: log.append("after")))
    return lambda: {table: None if ids is None else ids.tolist() for table, ids in rows.take_changes(cursor).items()}


@pytest.mark.parametrize("store", [type(None), Host, DictStore])
@pytest.mark.long_in_interpreter
def test_trained_and_written_rows_are_recorded_once(device, store):
    storage = store()
    tables = [Table(name, 99, 4, storage=storage) for name in ("a", "frozen")]
    bags = EmbeddingBags(tables, cache=Cache(6 * 16) if storage else None, device=device)
    optimizer = optim.SGD(bags)
    bags.freeze("frozen")

    def run(firsts, trained):
        batches = [Batch.from_dict({t.name: [n, n + 1, n] for t in tables}).to(device) for n in firsts]
        for batch in embank.prefetching(batches, bags):
            bags(batch).sum().backward()
            optimizer.step() if trained else optimizer.zero_grad()

    run([90], trained=True)
    first = watched(bags)
    run([0, 10, 1, 20, 30], trained=True)
    second = watched(bags)
    run([40, 50], trained=False)
    bags.write("frozen", [7, 7], torch.ones(2, 4))
    assert first() == {0: [0, 1, 2, 10, 11, 20, 21, 30, 31], 1: [7]}
    run([60], trained=True)
    optimizer = optim.Adagrad(bags)  # which starts a new cache
    run([70], trained=True)
    assert (first(), second(), first()) == ({0: [60, 61, 70, 71]}, {0: [60, 61, 70, 71], 1: [7]}, {})
    bags.load_state_dict({"a.weight": torch.ones(99, 4)}, strict=False)
    assert first() == {0: None}


def test_a_step_is_announced_when_all_of_it_is_done():
    bags, head, log = EmbeddingBags([Table(name, 9, 4) for name in "ab"]), torch.nn.Linear(8, 1), []
    parts = [optim.SGD(bags, tables=["a"]), optim.SGD(bags, tables=["b"]), torch.optim.SGD(head.parameters())]
    parts[2].register_step_post_hook(lambda *_: log.append("dense"))
    watched(bags, log)
    for optimizers in (parts, [optim.Combined(*parts)]):
        head(bags(Batch.from_dict({"a": [1], "b": [2]}))).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert log == ["before", "before", "after", "dense", "before", "before", "dense", "after"]
