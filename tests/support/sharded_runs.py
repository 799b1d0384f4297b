"""One run of training with every id map, on any number of ranks or in one plain process."""

import torch

from embank import Batch, Cache, EmbeddingBags, Table, optim
from embank.distributed import ShardedBags
from embank.ids import Dynamic, Hashed, Pruned
from tests.support.ranks import run
from tests.support.reference import train

IDS = torch.arange(60)


def declared(storage):
    return [
        Table("plain", 60, 16, storage=storage),
        Table("whole", 60, 10, pooling="mean", storage=storage),
        Table("hashed", 23, 16, ids=Hashed(), storage=storage),
        Table("raw", 200, 16, ids=Dynamic(evict="lfu"), storage=storage),
        Table("pruned", 90, 16, ids=Pruned(200, interval=2), storage=storage),
    ]


def built(group, storage=None, seed=0):
    """Without a group, in one plain process."""
    options = dict(seed=seed, cache=Cache("8KiB") if storage else None)
    if group is None:
        bags = EmbeddingBags(declared(storage), **options)
    else:
        plan = dict.fromkeys(["plain", "hashed", "raw", "pruned"], range(group.size())) | {"whole": group.size() - 1}
        bags = ShardedBags(declared(storage), group=group, plan=plan, average_gradients=False, **options)
    return bags, optim.Adam(bags, lr=0.05)


def steps(group, bags, optimizer, seeds):
    rank, size = (group.rank(), group.size()) if group else (0, 1)
    for seed in seeds:
        ids = torch.randint(60, (12, 3), generator=torch.Generator().manual_seed(seed))[rank::size]
        train(bags, optimizer, Batch.from_dict(dict.fromkeys(bags.features, ids)))


def rows(bags):
    return {table.name: bags.read(table.name, IDS) for table in bags.tables}


def on(size, function, **arguments):
    return run(size, function, **arguments) if size else [function(None, **arguments)]
