"""Searches files and a Redis server for the bytes of ids and of their rows."""

import torch

from embank import Batch, Table
from embank.ids import Dynamic, Hashed, Pruned
from embank.init import Normal
from tests.support.id_maps import step

ID_SPACE = 90_000
# By table: two ids to delete, and two that stay. Their bytes are unlikely to occur by chance.
GONE = {
    "plain": [0x1A2B, 0x1C3D],
    "hashed": [0x1122334455667788, -0x1234567890ABCDEF],
    "pruned": [0x13579, 0x14680],
    "dynamic": [0x7A6B5C4D3E2F1011, -0x0123456789ABCDEF],
}
KEPT = {name: [key - 0x111 for key in keys] for name, keys in GONE.items()}


def declared(storage=None):
    """The plain table is the first in its store, so that its keys there are its ids."""
    options = dict(dim=4, init=Normal(), storage=storage)
    return [
        Table("plain", 8000, **options),
        Table("hashed", 1000, ids=Hashed(), **options),
        Table("pruned", 12, ids=Pruned(ID_SPACE, interval=1), **options),
        Table("dynamic", 12, ids=Dynamic(), **options),
    ]


def train(bags, optimizer, *chosen):
    step(bags, optimizer, Batch.from_dict({name: [key for ids in chosen for key in ids[name]] for name in GONE}))


def delete(bags, ids=GONE):
    for name, own in ids.items():
        bags.delete(name, own)


def rows(bags, ids):
    return {name: bags.read(name, own).cpu() for name, own in ids.items()}


def traces(bags, ids, optimizer=None):
    """The bytes of the ids as int64, of their rows, and of the Adagrad `optimizer`'s sums for them."""
    found = [torch.tensor(key) for name in ("plain", "dynamic") for key in ids[name]]
    found += [row for own in rows(bags, ids).values() for row in own]
    for name, state in zip(ids, optimizer.state.values(), strict=True) if optimizer else ():
        found += state["sum"][bags.rows_of(name, ids[name]).cpu()].cpu()
    return {one.numpy().tobytes() for one in found if not one.ndim or one.std() > 0}  # not zeros, or a fresh state


def in_files(folder):
    return [path.read_bytes() for path in folder.rglob("*") if path.is_file()]


def in_redis(server):
    """The server's own dump of all that it holds, which includes what a stream has only marked as deleted."""
    server.call("CONFIG", "SET", "rdbcompression", "no")
    server.call("SAVE")
    return [(server.folder / "dump.rdb").read_bytes()]


def among(wanted, contents):
    return {one for one in wanted if any(one in content for content in contents)}
