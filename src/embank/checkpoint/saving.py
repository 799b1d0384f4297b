"""`embank.save`, and the names that a checkpoint gives to the parts of a model and of its optimizer."""

from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from embank._util.communicator import together
from embank._util.files import local_path
from embank._util.threads import between_calls, check_ranks_in_step
from embank.checkpoint.stores import save_stores
from embank.checkpoint.values import Encoder
from embank.engine.data_parallel import ranks_of_fully_sharded
from embank.engine.handles import Handle
from embank.engine.trainer import Trainer, between_steps, link
from embank.errors import ConfigError
from embank.formats.folder import StrPath, commit
from embank.formats.manifest import (
    KINDS,
    Checkpoint,
    ModuleEntry,
    OptimizerEntry,
    StoreEntry,
    TableEntry,
    padding_entry,
)
from embank.formats.tensor_file import dtype_name
from embank.init import FromFile
from embank.kernels import rng
from embank.modules.bags import INIT_KEY, EmbeddingBags, trainers_of
from embank.optim import Combined, TableOptimizer
from embank.stores.metadata import InitSpec
from embank.tables import commits
from embank.tables.sharding import Part
from embank.tables.stored_column import StoredColumn


@between_calls
def save(path: StrPath, model: nn.Module, optimizer: Optimizer | None = None, extra: Any = None) -> None:
    """Saves a checkpoint to the folder `path`. The previous one there stays whole until this one is safely on disk.

    In other threads, backward passes, steps and lookups in `Dynamic` or `Pruned` tables wait for it.

    Args:
        model: Any module. Its tables and the rest of its `state_dict()` are saved together. Its stores are
            committed first, so a failed save can leave them newer than the checkpoint. If it has a `ShardedBags`
            or is under `fully_shard`, all ranks call this, with a folder that they share.
        optimizer: One of embank's or of torch's, or several joined by `embank.optim.Combined`.
        extra: What else resuming needs, such as a scheduler's `state_dict()`: plain containers of numbers, text,
            bytes, tensors and NumPy arrays. `load` returns it.

    Raises:
        CheckpointError: A value cannot be saved, or the files cannot be written.

    Example:
        >>> bags = embank.EmbeddingBags([embank.Table("item", 500, 4)])
        >>> optimizer = embank.optim.Adagrad(bags, lr=0.05)
        >>> embank.save("run/latest", bags, optimizer, extra={"epoch": 3})
    """
    names = ModelNames(model)
    with between_steps(names.trainers.values()):
        _save(local_path(path), names, optimizers_in(optimizer), extra)


def _save(path: Path, names: "ModelNames", optimizers: list[Optimizer], extra: Any) -> None:
    ranks, table_sets = names.ranks, [trainer.tables for trainer in names.trainers.values()]
    with_stores = [tables for tables in table_sets if tables.stores_in_use()]
    stores: list[object] = [store for tables in with_stores for store in tables.stores_in_use()]
    if ranks:  # stores are numbered through all ranks
        stores = [None] * sum(ranks.gather(len(stores))[: ranks.rank]) + stores
    for tables in table_sets:
        if tables.sharding:
            tables.sharding.share_steps(tables.steps)
    rank, roles = ranks.rank if ranks else None, KINDS["checkpoint"].roles
    encoders = {role: Encoder(role, () if role == "extra" else stores, rank) for role in roles}
    with together(ranks):
        for tables in table_sets:
            tables.check_usable()
        state = {names.unwrapped(key): value for key, value in names.state_dict().items()}
        state = {key: encoders["model"].encode(value, key) for key, value in state.items()}
        is_padded = any(padding_entry(table) for tables in table_sets for table in tables.whole_tables)
        manifest: Checkpoint = {
            "kind": "checkpoint",
            "version": 4 if is_padded else 3 if ranks else 2 if stores else 1,  # the oldest that can hold it
            "modules": {name: _module(one, names.table_keys[name], optimizers) for name, one in names.trainers.items()},
            "model": state,
            "optimizers": [_optimizer(one, n, names, encoders["optimizer"]) for n, one in enumerate(optimizers)],
            "extra": encoders["extra"].encode(extra),
            "files": {},
        }

    def add_stores(folder: Path) -> list[StoreEntry]:
        with together(ranks):
            for tables in with_stores:
                for store in tables.stores_in_use():
                    store.check()
        commits.commit(*table_sets, ranks=ranks, with_load=True)
        with together(ranks):
            return [saved for tables in with_stores for saved in save_stores(tables, folder)]

    if ranks:
        from embank.checkpoint import collective  # torch.distributed.checkpoint takes a second to import

        collective.commit(path, manifest, encoders, add_stores, ranks)
    else:
        commit(path, manifest, {role: e.tensors for role, e in encoders.items()}, add_stores if stores else None)


class ModelNames:
    """A model's paths, as they would be without the wrappers of torch.compile and DistributedDataParallel.

    Attributes:
        trainers: That of each embank module, by the module's path. A module that has several paths is under its first.
        table_keys: The state-dict key of each table's weights, by every path of its module.
    """

    def __init__(self, model: nn.Module) -> None:
        trainers, self.model = trainers_of(model), model
        link(trainers.values())
        modules = list(model.named_modules(remove_duplicate=False))
        self._wrapped = {
            (*filter(None, path.split(".")), child)
            for path, module in modules
            for child in module._modules
            if child == "_orig_mod"
            or (child == "module" and isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel))
        }
        self.trainers = {self.unwrapped(path): trainer for path, trainer in trainers.items()}
        self.table_keys = {
            self.unwrapped(path): [self.unwrapped(key) for key in module.state_keys(f"{path}." if path else "")]
            for path, module in modules
            if isinstance(module, EmbeddingBags)
        }
        self.shardings = [trainer.tables.sharding for trainer in trainers.values() if trainer.tables.sharding]
        if len({id(sharding.communicator.group) for sharding in self.shardings}) > 1:
            raise ConfigError("the sharded modules of one checkpoint need the same process group")
        self.ranks = self.shardings[0].communicator if self.shardings else ranks_of_fully_sharded(model)
        check_ranks_in_step(self.ranks.size if self.ranks else 1)

    def unwrapped(self, path: str) -> str:
        parts = tuple(path.split("."))
        return ".".join(part for end, part in enumerate(parts, 1) if parts[:end] not in self._wrapped)

    def state_dict(self) -> dict[str, Any]:
        """The model's, without the tables' `init_key`s, which the manifest has."""
        state = self.model.state_dict()
        own = {key.removesuffix("weight") + INIT_KEY for keys in self.table_keys.values() for key in keys}
        for key in [key for key in state if key.endswith(INIT_KEY) and self.unwrapped(key) in own]:
            del state[key]
        return state

    def parameters(self, optimizer: Optimizer) -> list[str]:
        """The name and shape of each parameter. An optimizer's own state dict knows them only by position."""
        names = {parameter: self.unwrapped(path) for path, parameter in self.model.named_parameters()}
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        return [
            f"{names.get(one, '(not in the model)')} {[1] if isinstance(one, Handle) else list(one.shape)}"
            for one in parameters
        ]


def optimizers_in(optimizer: Optimizer | None, unwrap: bool = True) -> list[Optimizer]:
    """The optimizer itself, or the members of a `Combined`. `unwrap` looks through wrappers such as Accelerate's."""
    if isinstance(optimizer, Combined):
        return [one for member in optimizer.optimizers for one in optimizers_in(member, unwrap)]
    if unwrap and _only_wraps(optimizer):
        return optimizers_in(optimizer.optimizer)  # type: ignore[union-attr]
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise ConfigError(
            f"expected one optimizer, not {type(optimizer).__name__}: join several with embank.optim.Combined, "
            "and pass other state as extra="
        )
    return [] if optimizer is None else [optimizer]


def _only_wraps(wrapper: Any) -> bool:
    """Whether it has another optimizer as `optimizer`, and no state of its own."""
    if not isinstance(inner := getattr(wrapper, "optimizer", None), Optimizer) or "state" in vars(wrapper):
        return False
    return wrapper.state_dict().keys() == inner.state_dict().keys()


def class_name(optimizer: Optimizer) -> str:
    """A name that tells embank's Adam from torch's, and does not change when a user's class moves to another file."""
    kind = type(optimizer)
    package = kind.__module__.partition(".")[0]
    return f"{package}.optim.{kind.__name__}" if package in ("embank", "torch") else kind.__name__


def _module(trainer: Trainer, keys: list[str], optimizers: list[Optimizer]) -> ModuleEntry:
    own, tables = trainer.tables, list[TableEntry]()
    for number, (table, key, steps) in enumerate(zip(own.whole_tables, keys, own.steps.tolist(), strict=True)):
        update = trainer.update_of(number)
        optimizer = next((one for one in optimizers if update and update.optimizer() is one), None)
        tables.append(
            {
                "name": table.name,
                "key": key,
                "rows": table.rows,
                "dim": table.dim,
                "dtype": dtype_name(table.dtype),
                "features": {**table.poolings},
                "optimizer": class_name(optimizer) if optimizer else None,
                "steps": steps if optimizer else None,
                **padding_entry(table),
            }
        )
    for entry, table, init_key in zip(tables, own.whole_tables, own.init_keys, strict=True):
        if isinstance(table.init, FromFile):
            entry["pretrained"] = InitSpec.of(table, own.seed, init_key).encode()
        if init_key is not None:
            entry["init_key"] = init_key
    return {"seed": own.seed, "noise": rng.VERSION, "tables": tables}


def _optimizer(optimizer: Optimizer, index: int, names: ModelNames, encoder: Encoder) -> OptimizerEntry:
    options = dict(optimizer.state_dict())
    if not isinstance(optimizer, TableOptimizer) and _has_columns(options):
        raise ConfigError(
            f"a load could not give {type(optimizer).__name__} the state of stored or sharded tables. Pass the "
            "optimizer that it wraps, and its own state as extra="
        )
    return {
        "type": class_name(optimizer),
        "parameters": names.parameters(optimizer),
        "state": encoder.encode(options.pop("state", {}), index, "state"),
        "options": encoder.encode(options, index),
    }


def _has_columns(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_columns, value.values() if isinstance(value, dict) else value))
    return isinstance(value, StoredColumn | Part)
