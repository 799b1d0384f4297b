"""`embank.load`: first everything that can refuse a checkpoint, then everything that changes the model."""

import contextlib
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from embank._util.communicator import Communicator, together
from embank._util.threads import between_calls
from embank.checkpoint.reading import SavedFolder, open_folder
from embank.checkpoint.resharding import Resharder
from embank.checkpoint.saving import ModelNames, class_name, optimizers_in
from embank.checkpoint.shards import ChunkedTensor, Mismatch, shards_of
from embank.checkpoint.stores import RecordRows, Rollback, restored_table
from embank.engine.trainer import Trainer
from embank.errors import CheckpointError
from embank.formats.folder import StrPath
from embank.formats.manifest import ModuleEntry, OptimizerEntry, TableEntry
from embank.formats.tensor_file import FileTensor, TensorFile, identity
from embank.ids.state import may_be_absent
from embank.kernels import rng
from embank.optim import TableOptimizer
from embank.optim.combined import check_state_dict
from embank.stores.metadata import WEIGHT, InitSpec
from embank.stores.record_store import RecordStore
from embank.table import Table
from embank.tables.commits import commit, provisionally, rolling_back
from embank.tables.row_source import RowSource, StoreRows
from embank.tables.sharding import Part, ShardSpec, is_spread
from embank.tables.storage import Location, TableStorage
from embank.tables.stored_column import StoredColumn
from embank.tables.table_set import TableSet
from embank.tables.watched import unwatched

_REMEDY = ". For a model that has changed, embank.warm_start loads what still fits"


@between_calls
def load(path: StrPath, model: nn.Module, optimizer: Optimizer | None = None) -> Any:
    """Restores `model` and `optimizer` in place from the folder `path`, and returns the `extra` saved with them.

    Each store is rolled back to the checkpoint, but keeps its last commit unless the model then trains, writes or is
    saved. Without `optimizer`, the optimizer state in a store starts afresh. A table that is not `Hashed` may have more
    rows than it was saved with. For any other change to the model, see `warm_start`.
    If the model has a `ShardedBags`, all ranks call this. It may have been saved by any number of them.

    Raises:
        CheckpointError: The checkpoint is missing, damaged or of another model. This is found before anything changes.

    Example:
        >>> tables = [embank.Table("item", 500, 4)]
        >>> embank.save("run/latest", embank.EmbeddingBags(tables), extra={"epoch": 3})
        >>> bags = embank.EmbeddingBags(tables)
        >>> embank.load("run/latest", bags)
        {'epoch': 3}
    """
    names = ModelNames(model)
    roles = ["model", "extra", "optimizer"] if optimizers_in(optimizer, unwrap=False) else ["model", "extra"]
    ranks = names.ranks
    rank, size = (ranks.rank, ranks.size) if ranks else (0, 1)
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as maps:
        for trainer in names.trainers.values():
            maps.enter_context(trainer.tables.awaiting_load())
        with together(ranks):
            saved = stack.enter_context(open_folder(path, "checkpoint", roles, open_stores_later=bool(ranks)))
            try:
                plan = LoadPlan(saved, names, optimizer)
            except Mismatch as mismatch:
                raise CheckpointError(f"cannot load {path}: {mismatch}") from None
            extra = saved.extra(rank, size)
            saved.verify(rank, size)
            table_sets = [trainer.tables for trainer in names.trainers.values()]
            has_commit = any(store.has_commit() for tables in table_sets for store in tables.stores_in_use())
        check_same_checkpoint(path, saved, ranks)
        if ranks and ranks.any(bool(divisions := plan.divisions)):
            del plan, table_sets  # so that each old shard is freed at once
            with together(ranks), as_partial_load(path):
                for trainer, table, spec in divisions:
                    trainer.divide(table, spec)
                plan = LoadPlan(saved, names, optimizer)
            table_sets = [trainer.tables for trainer in names.trainers.values()]
        if plan.reads_later:
            weakref.finalize(saved, stack.pop_all().close).atexit = False
        with together(ranks), as_partial_load(path), provisionally(table_sets):
            plan.apply()
    has_new_parts = any(sharding.store_problem for sharding in names.shardings)
    for sharding in names.shardings:
        sharding.has_new_parts, sharding.stamps.is_due = has_new_parts, True
    if not has_new_parts and not (ranks.any(has_commit) if ranks else has_commit):
        with as_partial_load(path):
            commit(*table_sets, ranks=ranks, with_load=True)
    return extra


def check_whole(key: str, weights: Any, rows: int | None) -> None:
    """A table that has lost a shard must not pass for a smaller one. `rows` is what the manifest says of it."""
    if rows is not None and (found := tuple(getattr(weights, "shape", ()))[:1]) != (rows,):
        raise Mismatch(f"it is damaged: {key!r} was saved with {rows} rows, and has {sum(found)}")


def is_tied_to_resized(saved: Any, live: Any, tables: Iterable[tuple[Any, Any]]) -> bool:
    """Whether a value is filled by the load of a table that has another size now. `tables` are such pairs too."""
    if not (isinstance(saved, FileTensor) and isinstance(live, Tensor)) or saved.shape == live.shape:
        return False
    ties = ((one, own) for one, own in tables if isinstance(one, FileTensor) and isinstance(own, Tensor))
    return any(one.checksum == saved.checksum and identity(own) == identity(live) for one, own in ties)


def check_same_checkpoint(path: StrPath, saved: SavedFolder, ranks: Communicator | None) -> None:
    if ranks and len(set(ranks.gather(saved.manifest["files"]["model"]["name"]))) > 1:
        raise CheckpointError(f"cannot load {path}: the ranks have found different checkpoints there")


@contextlib.contextmanager
def as_partial_load(path: StrPath) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # such as from the model's own hooks
        raise CheckpointError(f"{path} was only partly loaded, so do not use the model: {error!r}") from error


@dataclass
class StateLoad:
    """What a model or an optimizer is to load.

    Live tensors are filled straight from the files. `load_state_dict` then does the rest, and runs the hooks.
    """

    target: nn.Module | Optimizer
    file: TensorFile
    state_dict: dict[str, Any]
    in_place: dict[Any, tuple[FileTensor, Tensor]] = field(default_factory=dict)  # by the live tensor's identity
    in_chunks: list[tuple[FileTensor | ChunkedTensor, Tensor]] = field(default_factory=list)  # from or to a DTensor

    def apply(self) -> None:
        self.fill()
        self.target.load_state_dict(self.state_dict)

    def fill(self) -> None:
        self.file.fill(list(self.in_place.values()))
        if self.in_chunks:
            from embank.checkpoint import collective  # torch.distributed.checkpoint takes a second to import

            collective.fill(self.in_chunks)


class LoadPlan:
    """Pairs each saved value with the live one that takes it. Making one changes nothing, and may raise `Mismatch`.

    A value in memory is filled by a `StateLoad`. A column in a store is filled by that store's `Rollback`, which
    comes first, so a state dict has only the live column itself there.

    Attributes:
        divisions: The shards that need another size to keep all ids. Resize them, and then apply a new plan.
    """

    def __init__(self, saved: SavedFolder, names: ModelNames, optimizer: Optimizer | None) -> None:
        self._saved, self._names, self._modules = saved, names, saved.checkpoint["modules"]
        self._resharders: dict[TableStorage, Resharder] = {}  # for each table of which this process has rows
        self._for_stores: dict[TableStorage, dict[str, Any]] = {}  # the saved columns of each table in a store
        self.divisions: list[tuple[Trainer, int, ShardSpec]] = []
        self._init_keys: dict[TableStorage, int | None] = {}
        self._loads = [self._match_model()]
        _check_same("embank module", self._modules, names.trainers)
        for path, trainer in names.trainers.items():
            _check_same_output(self._modules[path]["tables"], trainer.tables.whole_tables)
        if others := {module["noise"] for module in self._modules.values()} - {rng.VERSION}:
            warnings.warn(
                f"the checkpoint used version {min(others)} of embank's random numbers, and this is {rng.VERSION}: "
                "its values load exactly, but fp16 and bf16 updates will round differently from here on",
                stacklevel=5,  # the caller of `load`, past its two wrappers
            )
        if optimizer is not None:
            self._loads += self._match_optimizers(optimizer)
        self._rollbacks = {
            trainer.tables: self._match_stores(trainer.tables)
            for trainer in names.trainers.values()
            if trainer.tables.stores_in_use()
        }
        self.reads_later = any(one.reads_later for rollbacks in self._rollbacks.values() for one in rollbacks)

    def apply(self) -> None:
        for path, trainer in self._names.trainers.items():
            with trainer.lock:
                trainer.zero_grad()
                init_keys = [self._init_keys[trainer.tables.storage(n)] for n in range(len(trainer.handles))]
                trainer.tables.reseed(self._modules[path]["seed"], init_keys)
        for tables, rollbacks in self._rollbacks.items():
            with rolling_back(tables):
                for rollback in rollbacks:
                    rollback.apply(self._saved)
        for state_load in self._loads:
            state_load.apply()

    def _match_model(self) -> StateLoad:
        model, encoded = self._names.model, self._saved.checkpoint["model"]
        state = self._names.state_dict()
        keys = {self._names.unwrapped(key): key for key in state}
        for name in filter(may_be_absent, keys.keys() - encoded.keys()):
            del state[keys.pop(name)]
        _check_same("state", encoded, keys)
        result, of_tables = StateLoad(model, self._saved.files["model"], state), self._match_tables()
        weights = {key for own in self._names.table_keys.values() for key in own}
        tables = [(self._saved.lazy(encoded[n], "model"), state[keys[n]]) for n in weights & of_tables.keys()]
        for name, key in keys.items():
            live = _local(state[key])
            if live is None and isinstance(state[key], Part):
                continue  # another rank has the table
            has_values = isinstance(live, StoredColumn) or (isinstance(live, Tensor) and not is_lazy(live))
            if not has_values or name.rpartition(".")[2] == "_extra_state":
                state[key] = self._saved.value(encoded[name], "model")
                continue
            saved = of_tables[name] if name in of_tables else self._saved.lazy(encoded[name], "model")
            if name not in of_tables and is_tied_to_resized(saved, live, tables):
                continue
            other_kind = RowSource if name in weights else Tensor if name in of_tables else ChunkedTensor
            _check_fits(name, saved, live, other_kind)
            if isinstance(live, StoredColumn):
                self._for_stores[live.tables.storage(live.number)] = {WEIGHT: saved}
                continue
            if isinstance(saved, ChunkedTensor) or is_spread(live):
                result.in_chunks.append((saved, live))
                continue
            if isinstance(saved, FileTensor):
                tied, _ = result.in_place.setdefault(identity(live), (saved, live))
                if tied.checksum != saved.checksum:
                    raise Mismatch(f"{name!r} is tied to {tied.name!r}, but they were saved with different values")
            # torch skips copying a parameter onto itself. A table skips a `FileTensor` that has filled it already.
            if name in weights or not isinstance(saved, FileTensor):
                state[key] = state[key].holding(saved) if isinstance(state[key], Part) else saved
        return result

    def _match_tables(self) -> dict[str, Any]:
        """This process's share of each table's saved weights and id map, by state-dict key."""
        encoded, values = self._saved.checkpoint["model"], dict[str, Any]()
        for path, trainer in self._names.trainers.items():
            tables = trainer.tables
            module = self._modules.get(path) or ModuleEntry(seed=0, noise=0, tables=[])
            init_keys = {one["name"]: one.get("init_key") for one in module["tables"]}
            sizes = {one["name"]: one["rows"] for one in module["tables"]}
            for table, key in enumerate(self._names.table_keys[path]):
                storage = tables.storage(table)
                self._init_keys[storage] = init_keys.get(storage.table.name)
                if key in encoded and (not tables.sharding or table in tables.sharding.shards):
                    weights = self._saved.lazy(encoded[key], "model")
                    check_whole(key, weights, sizes.get(storage.table.name))
                    start = getattr(shards_of(weights)[0], "start", None)
                    if self._init_keys[storage] is not None and isinstance(start, InitSpec):
                        self._init_keys[storage] = start.key  # the manifest's writer may not have had that store
                    init = InitSpec.of(storage.table, module["seed"], self._init_keys[storage])
                    resharder = Resharder(tables, table, weights, self._saved.id_map_arrays(key), init)
                    self._resharders[storage] = resharder
                    values[key] = resharder.column(WEIGHT, weights)
                    values |= resharder.id_map(prefix=key.removesuffix(WEIGHT))
                    if spec := resharder.other_division():
                        self.divisions.append((trainer, table, spec))
        return values

    def _match_optimizers(self, optimizer: Optimizer) -> list[StateLoad]:
        if not (saved := self._saved.checkpoint["optimizers"]):
            raise Mismatch("it was saved without an optimizer, so load it without one")
        optimizers, wrappers = optimizers_in(optimizer), optimizers_in(optimizer, unwrap=False)
        found, own = [one["type"] for one in saved], list(map(class_name, optimizers))
        # Earlier releases saved a wrapper's name.
        if found not in (own, list(map(class_name, wrappers))) or len(found) != len(own):
            raise Mismatch(f"its optimizer is {' + '.join(found)}, and this one is {' + '.join(own)}")
        return list(map(self._match_optimizer, optimizers, saved))

    def _match_optimizer(self, optimizer: Optimizer, saved: OptimizerEntry) -> StateLoad:
        for found, own in zip_longest(saved["parameters"], self._names.parameters(optimizer), fillvalue="nothing"):
            if found != own:
                raise Mismatch(f"its {saved['type']} trains {found} where this one trains {own}")
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        # torch's optimizers make their state only at their first step, so they have no live tensors to fill.
        lazy = isinstance(optimizer, TableOptimizer) or any(map(is_spread, parameters))
        state = (self._saved.lazy if lazy else self._saved.value)(saved["state"], "optimizer")
        options = self._saved.value(saved["options"], "optimizer")
        try:
            result = StateLoad(optimizer, self._saved.files["optimizer"], {"state": state, **options})
            if isinstance(optimizer, TableOptimizer):  # first, as it gives the columns of a smaller table their size
                trainers = self._names.trainers.values()
                tables = {id(handle): (one.tables, n) for one in trainers for n, handle in enumerate(one.handles)}
                for number, live in optimizer.state_dict()["state"].items():
                    self._match_table_state(result, *tables[id(parameters[number])], state[number], live)
            check_state_dict(optimizer, result.state_dict)
            _keep_devices(options["param_groups"], optimizer.param_groups)
            if lazy and not isinstance(optimizer, TableOptimizer):
                for number, values in state.items():
                    values.update({name: dense_state(result, parameters[number], one) for name, one in values.items()})
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise Mismatch(f"the state of its {saved['type']} does not fit: {error}") from error
        return result

    def _match_table_state(
        self, result: StateLoad, tables: TableSet, table: int, state: dict[str, Any], live: dict[str, Any]
    ) -> None:
        """Changes one table's saved `state`, in place, to what its optimizer is to load."""
        storage = tables.storage(table)
        for name, saved in state.items():
            is_column = name != "step"
            if is_column and storage in self._resharders:  # or else another rank has the table
                saved = self._resharders[storage].column(name, saved)
            if storage.location is Location.STORE:
                self._for_stores[storage][name] = saved
                if is_column:
                    rows = StoreRows(storage.in_store.store, storage.in_store.table, name, saved.shape, saved.dtype)
                    saved = StoredColumn(tables, table, rows)
            if isinstance(saved, FileTensor) and isinstance(own := _local(live.get(name)), Tensor):
                result.in_place[storage, name] = saved, own
            state[name] = tables.sharding.part(table, saved) if tables.sharding and is_column else saved

    def _match_stores(self, tables: TableSet) -> list[Rollback]:
        by_store: dict[RecordStore, dict[str, RecordRows]] = {store: {} for store in tables.stores_in_use()}
        for storage in map(tables.storage, range(len(tables.declared))):
            if storage.location is Location.STORE:
                name = storage.table.name
                if storage not in self._for_stores:
                    raise Mismatch(f"table {name!r} is in a store, but not in the model's state dict")
                init = self._resharders[storage].init
                by_store[storage.in_store.store][name] = restored_table(storage, self._for_stores[storage], init)
        declared = {table.name for table in tables.declared}
        return [Rollback(store, restored, declared) for store, restored in by_store.items()]


def _check_same(what: str, saved: Iterable[str], own: Iterable[str]) -> None:
    problems = []
    for side, keys in ("checkpoint", sorted({*own} - {*saved})), ("model", sorted({*saved} - {*own})):
        if keys:
            more = f" and {len(keys) - 5} more" if len(keys) > 5 else ""
            problems.append(f"the {side} lacks the {what} {', '.join(map(repr, keys[:5]))}{more}")
    if problems:
        raise Mismatch("; ".join(problems) + _REMEDY)


def _check_same_output(saved: Sequence[TableEntry], tables: Sequence[Table]) -> None:
    """The dense layers were trained on the features in one order, each from one table and with one pooling."""
    found = {feature: (one["name"], pooling) for one in saved for feature, pooling in one["features"].items()}
    own = {feature: (table.name, pooling) for table in tables for feature, pooling in table.poolings.items()}
    for what, before, now in (
        ("tables", [one["name"] for one in saved], [table.name for table in tables]),
        ("features", [name for name in found if name in own], [name for name in own if name in found]),
    ):
        if swapped := next(((one, other) for one, other in zip(before, now, strict=False) if one != other), None):
            raise Mismatch(f"its {what} are in another order: it has {swapped[0]!r} where the model has {swapped[1]!r}")
    for entry, table in zip(saved, tables, strict=False):
        if (padding_id := entry.get("padding_id")) != table.padding_id:
            own_id = f"{table.padding_id} in the model"
            raise Mismatch(f"table {table.name!r} has padding_id={padding_id} in the checkpoint, and {own_id}")
    for feature in own:
        if found.get(feature, own[feature]) != own[feature]:
            was, is_now = ("table {!r} with pooling {!r}".format(*one[feature]) for one in (found, own))
            raise Mismatch(f"feature {feature!r} reads {was} in the checkpoint, and {is_now} in the model")


def _check_fits(name: str, saved: Any, live: Tensor | StoredColumn, other_kind: Any) -> None:
    """`saved` must be a `FileTensor` or of `other_kind`."""
    if live.device.type == "meta":
        raise Mismatch(f"{name!r} is on the meta device. Call model.to_empty(device=...) first")
    plain = isinstance(live, StoredColumn) or (type(live) in (Tensor, nn.Parameter) and live.layout == torch.strided)
    if not (plain or is_spread(live)) or not issubclass(type(saved), FileTensor | other_kind):
        raise Mismatch(f"{name!r} must be a plain tensor, both in the checkpoint and in the model")
    if (found := tuple(saved.shape)) != live.shape:
        raise Mismatch(f"{name!r} has shape {found} in the checkpoint, and {tuple(live.shape)} in the model{_REMEDY}")
    if saved.dtype != live.dtype:
        raise Mismatch(f"{name!r} is {saved.dtype} in the checkpoint, and {live.dtype} in the model{_REMEDY}")


def _local(value: Any) -> Any:
    return unwatched(value.local if isinstance(value, Part) else value)


def dense_state(result: StateLoad, parameter: Tensor, saved: Any) -> Any:
    """A value for a dense optimizer. One that has the shape of a DTensor parameter is sharded as that is."""
    if not isinstance(saved, FileTensor | ChunkedTensor):
        return saved
    if not (is_spread(parameter) and saved.shape == parameter.shape):
        return saved.read()
    live = torch.empty_like(parameter, dtype=saved.dtype, requires_grad=False)
    result.in_chunks.append((saved, live))
    return live


def _keep_devices(saved_groups: list[dict[str, Any]], groups: list[dict[str, Any]]) -> None:
    """An option that is a tensor, as a capturable optimizer's learning rate is, must stay on its device."""
    for saved, group in zip(saved_groups, groups, strict=True):
        for name, value in saved.items():
            if isinstance(value, Tensor) and isinstance(group.get(name), Tensor):
                saved[name] = value.to(group[name].device)
