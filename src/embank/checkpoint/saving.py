"""`embank.save`."""

from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from embank.checkpoint.names import Names, parts_of, type_of
from embank.checkpoint.stores import save_stores
from embank.checkpoint.values import Encoder
from embank.engine.engine import Engine
from embank.engine.ranks import together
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
    ranks, stored = names.ranks, [engine.rows for engine in names.engines.values() if engine.rows.stored]
    shelves: list[object] = [shelf for rows in stored if rows.storage for shelf in rows.storage.shelves]
    if ranks:  # stores are numbered through all ranks
        shelves = [None] * sum(ranks.gather(len(shelves))[: ranks.rank]) + shelves
    for engine in names.engines.values():
        if engine.sharding:
            engine.sharding.share_steps(engine.rows.steps)
    rank = ranks.rank if ranks else None
    encoders = {role: Encoder(role, () if role == "extra" else shelves, rank) for role in _KIND.roles}
    with together(ranks):
        for engine in names.engines.values():
            engine.check_rows()
        state = {names.bare(key): value for key, value in model.state_dict().items()}
        state = {key: encoders["model"].encode(value, key) for key, value in state.items()}
        manifest: Checkpoint = {
            "kind": "checkpoint",
            "version": 3 if ranks else 2 if stored else 1,  # the oldest that can hold it
            "modules": {name: _module(e, names.table_keys[name], parts) for name, e in names.engines.items()},
            "model": state,
            "optimizers": [_optimizer(part, index, names, encoders["optimizer"]) for index, part in enumerate(parts)],
            "extra": encoders["extra"].encode(extra),
            "files": {},
        }

    def add_stores(folder: Path) -> list[StoreEntry]:
        return [entry for rows in stored for entry in save_stores(rows, folder)]

    if ranks:
        from embank.checkpoint import collective  # torch.distributed.checkpoint takes a second to import

        collective.commit(Path(path), manifest, encoders, add_stores, ranks)
    else:
        commit(path, manifest, {role: e.tensors for role, e in encoders.items()}, add_stores if stored else None)


def _module(engine: Engine, keys: list[str], optimizers: list[Optimizer]) -> ModuleEntry:
    rows, tables = engine.rows, list[TableEntry]()
    for index, (table, key, steps) in enumerate(zip(engine.whole_tables, keys, rows.steps.tolist(), strict=True)):
        update = rows.update_of(index)
        owner = next((optimizer for optimizer in optimizers if update and update.owner() is optimizer), None)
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
    return {"seed": rows.seed, "noise": rng.VERSION, "tables": tables}


def _optimizer(optimizer: Optimizer, index: int, names: Names, encoder: Encoder) -> OptimizerEntry:
    options = dict(optimizer.state_dict())
    return {
        "type": type_of(optimizer),
        "parameters": names.parameters(optimizer),
        "state": encoder.encode(options.pop("state", {}), index, "state"),
        "options": encoder.encode(options, index),
    }
