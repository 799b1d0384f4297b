"""`embank.save`."""

from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from embank._util.communicator import together
from embank.checkpoint.names import Names, parts_of, type_of
from embank.checkpoint.stores import save_stores
from embank.checkpoint.values import Encoder
from embank.engine.trainer import Trainer
from embank.formats.folder import StrPath, commit
from embank.formats.manifest import KINDS, Checkpoint, ModuleEntry, OptimizerEntry, StoreEntry, TableEntry
from embank.formats.tensor_file import dtype_name
from embank.kernels import rng

_KIND = KINDS["checkpoint"]


def save(path: StrPath, model: nn.Module, optimizer: Optimizer | None = None, extra: Any = None) -> None:
    """Saves to the folder `path`. Its previous checkpoint stays whole until this one is safely on disk.

    Args:
        model: Any module. Its tables and the rest of its `state_dict()` are saved together. Its stores are
            committed. If it has a `ShardedBags`, all ranks call this, with a folder that they share.
        optimizer: One of embank's or of torch's, or several joined by `embank.optim.Combined`.
        extra: What else resuming needs, such as a scheduler's `state_dict()`: plain containers of numbers, text,
            bytes, tensors and NumPy arrays. `load` returns it.

    Raises:
        CheckpointError: A value cannot be saved, or the files cannot be written.
    """
    names, parts = Names(model), parts_of(optimizer)
    ranks, stored = (
        names.ranks,
        [trainer.tables for trainer in names.trainers.values() if trainer.tables.stores_in_use()],
    )
    stores: list[object] = [store for tables in stored for store in tables.stores_in_use()]
    if ranks:  # stores are numbered through all ranks
        stores = [None] * sum(ranks.gather(len(stores))[: ranks.rank]) + stores
    for trainer in names.trainers.values():
        if trainer.tables.sharding:
            trainer.tables.sharding.share_steps(trainer.tables.steps)
    rank = ranks.rank if ranks else None
    encoders = {role: Encoder(role, () if role == "extra" else stores, rank) for role in _KIND.roles}
    with together(ranks):
        for trainer in names.trainers.values():
            trainer.tables.check_usable()
        state = {names.bare(key): value for key, value in model.state_dict().items()}
        state = {key: encoders["model"].encode(value, key) for key, value in state.items()}
        manifest: Checkpoint = {
            "kind": "checkpoint",
            "version": 3 if ranks else 2 if stored else 1,  # the oldest that can hold it
            "modules": {name: _module(e, names.table_keys[name], parts) for name, e in names.trainers.items()},
            "model": state,
            "optimizers": [_optimizer(part, index, names, encoders["optimizer"]) for index, part in enumerate(parts)],
            "extra": encoders["extra"].encode(extra),
            "files": {},
        }

    def add_stores(folder: Path) -> list[StoreEntry]:
        return [entry for tables in stored for entry in save_stores(tables, folder)]

    if ranks:
        from embank.checkpoint import collective  # torch.distributed.checkpoint takes a second to import

        collective.commit(Path(path), manifest, encoders, add_stores, ranks)
    else:
        commit(path, manifest, {role: e.tensors for role, e in encoders.items()}, add_stores if stored else None)


def _module(trainer: Trainer, keys: list[str], optimizers: list[Optimizer]) -> ModuleEntry:
    own, tables = trainer.tables, list[TableEntry]()
    for index, (table, key, steps) in enumerate(zip(own.whole_tables, keys, own.steps.tolist(), strict=True)):
        update = trainer.update_of(index)
        owner = next((optimizer for optimizer in optimizers if update and update.optimizer() is optimizer), None)
        tables.append(
            {
                "name": table.name,
                "key": key,
                "rows": table.rows,
                "dim": table.dim,
                "dtype": dtype_name(table.dtype),
                "features": {**table.poolings},
                "optimizer": type_of(owner) if owner else None,
                "steps": steps if owner else None,
            }
        )
    return {"seed": own.seed, "noise": rng.VERSION, "tables": tables}


def _optimizer(optimizer: Optimizer, index: int, names: Names, encoder: Encoder) -> OptimizerEntry:
    options = dict(optimizer.state_dict())
    return {
        "type": type_of(optimizer),
        "parameters": names.parameters(optimizer),
        "state": encoder.encode(options.pop("state", {}), index, "state"),
        "options": encoder.encode(options, index),
    }
