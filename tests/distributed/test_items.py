"""`items` and `topk` of sharded tables."""

import pytest
import torch
import torch.distributed as dist

import embank
from embank import Cache, Table
from embank.checkpoint import open_tables
from embank.distributed import ShardedBags
from embank.errors import BatchError, UsageError
from embank.ids import Dynamic, Hashed, Pruned
from embank.init import Normal
from embank.modules import base
from embank.stores import Host
from tests.support.items import assert_topk, joined
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_bits


@on_ranks(3)
def test_the_ranks_give_the_whole_table_between_them(group, tmp_path):
    tables = [
        Table("plain", 193, 16, init=Normal()),
        Table("whole", 70, 16, init=Normal(), storage=Host()),
        Table("hashed", 100, 16, ids=Hashed()),
        Table("pruned", 20, 16, ids=Pruned(99), init=Normal()),
        Table("dynamic", 300, 16, ids=Dynamic()),
    ]
    rank, plan = group.rank(), {table.name: range(3) for table in tables} | {"whole": 1}
    bags, other = (ShardedBags(tables, group=group, plan=plan, seed=seed, cache=Cache("64KiB")) for seed in (0, 1))
    bags.write("dynamic", raw := torch.arange(5) * -(10**15) + rank, torch.randn(5, 16) + rank)
    embank.save(tmp_path, bags)
    for table, count in zip(tables, [193, 70, 100, 20, 15], strict=True):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(base, "CHUNK", 64 * 64)
            chunks = list(bags.items(name := table.name))
        for ids, rows in chunks:  # collective, so every rank needs as many chunks
            other.write(name, ids, rows)
        dist.all_gather_object(parts := [None] * 3, joined(chunks), group)
        ids, rows = joined(parts)
        assert len(ids.unique()) == len(ids) == count
        asked = raw if name in ("hashed", "dynamic") else torch.arange(table.id_limit)
        assert_same_bits([bags.read(name, ids), other.read(name, asked)], [rows, bags.read(name, asked)])
        with open_tables(tmp_path) as saved:
            assert_same_bits(joined(saved.items(name)), (ids, rows))
        for k in (3, 40) if name != "hashed" else ():
            assert_topk(bags, name, ids, rows, torch.randn(2 * rank, 16) + rank, k)
    assert bags.topk("plain", torch.ones(0, 16), 3)[1].shape == (0, 3)
    with pytest.raises(UsageError, match="same table and k"):
        bags.topk("plain", torch.ones(16), 1 + rank)
    with pytest.raises(BatchError, match="shape"):
        bags.topk("plain", torch.ones(16 + (rank == 1)), 1)
    with pytest.raises(UsageError, match="Hashed"):
        bags.topk("hashed", torch.ones(16), 1)
