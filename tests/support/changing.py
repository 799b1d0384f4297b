"""Tables as dicts of rows by id, for the tests of tables that change."""

import torch

from embank import Batch, Cache, EmbeddingBags, Table, optim
from embank.ids import Dynamic, Pruned
from embank.init import Normal
from tests.support.id_maps import step

MAPS = {"plain": None, "lru": Dynamic(evict="lru"), "lfu": Dynamic(admit_after=2, evict="lfu"), "pruned": Pruned(60)}


def build(rows, ids, storage=None, device="cpu", seed=0, kind=EmbeddingBags, **options):
    """A table "t" of this size, and a table "u" that stays as it is."""
    tables = [Table(name, size, 4, ids=ids, init=Normal(), storage=storage) for name, size in [("t", rows), ("u", 50)]]
    bags = kind(tables, device=device, cache=Cache(600) if storage else None, seed=seed, **options)
    return bags, optim.Adagrad(bags, lr=0.1, initial_accumulator_value=0.5)


def train(bags, optimizer, *steps):
    """Each step is a list of ids, which every feature looks up."""
    for ids in steps:
        step(bags, optimizer, Batch.from_dict({name: list(ids) for name in bags.features}))


def by_id(bags, optimizer, name):
    """For each id that has a row, in rising order: its weights, and then its optimizer state."""
    number = [table.name for table in bags.tables].index(name)
    table = bags.tables[number]
    ids = bags.ids_of(name).sort().values if isinstance(table.ids, Dynamic | Pruned) else torch.arange(table.rows)
    state, rows = optimizer.state[bags.trainer.handles[number]] if optimizer else {}, bags.rows_of(name, ids).cpu()
    columns = [bags.read(name, ids).cpu(), *(column[:].cpu()[rows] for key, column in state.items() if key != "step")]
    return {key: [column[at] for column in columns] for at, key in enumerate(ids.tolist())}
