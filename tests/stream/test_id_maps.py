"""Rows that change hands."""

import numpy as np
import pytest
import torch

import embank
from embank import Batch, Cache, EmbeddingBags, Publisher, Table, optim
from embank.ids import Dynamic, Hashed, Pruned, finder_for
from embank.stores import Host
from embank.stream.feed import Feed
from embank.stream.logs import open_log
from embank.stream.owners import Owners
from tests.reference import assert_same_bits, train

IDS = torch.arange(200)
MAPS = {"pruned": Pruned(200, interval=2), "dynamic": Dynamic(interval=1, max_age=2), "hashed": Hashed()}


class Reader:
    """Follows one fp32 table's log into a matrix and a map."""

    def __init__(self, log):
        self.feed, self.deleted = Feed(open_log(log)), 0
        servable = self.feed.look().servable
        self.description, parts = self.feed.snapshot(servable.snapshot)
        (self.table,), self.version = self.description.tables, servable.first
        self.values, self.map = np.zeros((self.table.rows, self.table.width), np.uint8), finder_for(self.table.ids)
        deltas = (self.feed.delta(servable.delta(n), self.description) for n in range(servable.base, self.version + 1))
        owners = Owners.none(self.table.rows)
        for block in (block for blocks in (*parts, *(delta.blocks for delta in deltas)) for block in blocks):
            self.values[block.rows] = block.values
            if self.table.owned:
                owners.note(block)
        if self.table.owned:
            self.map.assign(*owners)

    def read(self, ids):
        servable = self.feed.look().servable
        while self.version < servable.last:
            self.version += 1
            blocks = self.feed.delta(servable.delta(self.version), self.description).blocks
            for block in blocks:
                self.values[block.rows], self.deleted = block.values, self.deleted + len(block.deletes)
            if blocks and self.table.owned:
                self.map.assign(*Owners.of(blocks))
        rows = self.map.find(ids)
        return torch.from_numpy(self.values).view(torch.float32)[rows].masked_fill(rows[:, None] < 0, 0)


@pytest.mark.parametrize(("kind", "stored"), [(kind, False) for kind in MAPS] + [("pruned", True), ("dynamic", True)])
def test_an_id_that_loses_its_row_is_dropped(tmp_path, small_parts, kind, stored):
    torch.manual_seed(0)
    table = Table("a", 40, 4, ids=MAPS[kind], storage=Host() if stored else None)
    bags = EmbeddingBags([table], cache=Cache(200) if stored else None)
    optimizer = optim.SGD(bags, lr=0.1)
    with Publisher(bags, tmp_path / "log", snapshot_after=100_000) as publisher:
        reader = Reader(tmp_path / "log")
        for step in range(20):
            ids = torch.randint(10 * step, 10 * step + 10, (30,))
            train(bags, optimizer, Batch.from_dict({"a": ids}))
            if step % 2:
                bags.write("a", ids[bags.rows_of("a", ids) >= 0][:1], torch.zeros(1, 4))
            expected = bags.read("a", IDS)
            publisher.flush()
            assert_same_bits(reader.read(IDS), expected)
            assert_same_bits(Reader(tmp_path / "log").read(IDS), expected)
            assert_same_bits(reader.map.find(IDS), bags.rows_of("a", IDS))  # so a row of zeros is no delete
            if step == 5:
                embank.save(tmp_path / "checkpoint", bags, optimizer)
        assert bool(reader.deleted) == (kind == "dynamic")
        embank.load(tmp_path / "checkpoint", bags, optimizer)
    assert_same_bits(Reader(tmp_path / "log").read(IDS), bags.read("a", IDS))
