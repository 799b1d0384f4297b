"""`embank.warm_start`: loads the parts of a checkpoint that a changed model still has."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from embank._util.communicator import together
from embank._util.threads import between_calls
from embank.checkpoint.loading import (
    StateLoad,
    as_partial_load,
    check_same_checkpoint,
    check_whole,
    dense_state,
    is_tied_to_resized,
)
from embank.checkpoint.matching import Entry, checked_names, match
from embank.checkpoint.reading import SavedFolder, open_folder
from embank.checkpoint.resharding import Resharder
from embank.checkpoint.saving import ModelNames, class_name, optimizers_in
from embank.checkpoint.shards import ChunkedTensor, Mismatch, shards_of
from embank.checkpoint.stores import SavedStore
from embank.engine.trainer import Trainer, between_steps
from embank.engine.weight import Weight
from embank.errors import CheckpointError
from embank.formats.folder import StrPath
from embank.formats.tensor_file import FileTensor, TensorFile, identity
from embank.ids import Hashed
from embank.ids.index import label_of
from embank.ids.state import maps_in
from embank.modules.base import escape
from embank.optim import TableOptimizer
from embank.stores.metadata import WEIGHT
from embank.table import DTYPES
from embank.tables.resizing import refill
from embank.tables.row_source import RowSource, StoreRows
from embank.tables.sharding import is_spread

_ADDING_STATE = "amsgrad", "centered", "momentum"  # options with which torch's optimizers expect more entries


@dataclass(frozen=True)
class WarmStart:
    """What `warm_start` has done. A table is named after its module's path, and a dense tensor by its state-dict key.

    Attributes:
        loaded: The model's names that have taken the checkpoint's values.
        missing: The model's other names, which keep the values that they had.
        unused: The checkpoint's names that were not loaded.
        dropped: For each table that has no row for some saved ids, how many those are.
        without_state: Those of `loaded` that the given optimizer trains, but for which it has taken no state.
    """

    loaded: list[str]
    missing: list[str]
    unused: list[str]
    dropped: dict[str, int]
    without_state: list[str]


@between_calls
def warm_start(
    path: StrPath,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    only: str | Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
) -> WarmStart:
    """Loads the tables and dense layers of the checkpoint at `path` that `model` has too, by name.

    A table may have another size, storage, dtype, id map or number of shards. Each id gets its saved row, and the other
    ids start afresh. A store keeps that from its next commit. If the model has a `ShardedBags`, all ranks call this.

    Args:
        optimizer: It takes the saved state of what is loaded, if that is of the same kind. Its options stay.
        only: The model's names to load: tables, keys, paths of modules, or patterns such as `"user_*"`. One that starts
            with `!` leaves names out.
        rename: From saved names to the model's.

    Raises:
        CheckpointError: A name given in full is absent, a shape differs, nothing matches, or the checkpoint is missing
            or damaged. This is found before anything changes.

    Example:
        >>> embank.save("run/old", embank.EmbeddingBags([embank.Table("user", 500, 4)]))
        >>> bags = embank.EmbeddingBags([embank.Table("who", 800, 4), embank.Table("item", 100, 4)])
        >>> report = embank.warm_start("run/old", bags, rename={"user": "who"})
        >>> report.loaded, report.missing, report.unused
        (['who'], ['item'], [])
    """
    patterns, names, optimizers = checked_names(only, rename), ModelNames(model), optimizers_in(optimizer)
    ranks, roles = names.ranks, ["model", "optimizer"] if optimizers else ["model"]
    with contextlib.ExitStack() as stack, between_steps(names.trainers.values()):
        with together(ranks):
            saved = stack.enter_context(open_folder(path, "checkpoint", roles, open_stores_later=bool(ranks)))
            try:
                plan = _Plan(saved, names, optimizers, patterns, rename or {})
            except Mismatch as mismatch:
                raise CheckpointError(f"cannot warm-start from {path}: {mismatch}") from None
            plan.verify(*((ranks.rank, ranks.size) if ranks else (0, 1)))
        check_same_checkpoint(path, saved, ranks)
        with as_partial_load(path):
            dropped = {name: count for name, table in plan.tables.items() if (count := table.apply())}
            with together(ranks):
                plan.apply_dense()
    return replace(plan.report, dropped=dropped)


class _Plan:
    """What is to be loaded. Making one changes nothing, and may raise `Mismatch`."""

    def __init__(
        self,
        saved: SavedFolder,
        names: ModelNames,
        optimizers: list[Optimizer],
        only: list[str] | None,
        rename: Mapping[str, str],
    ) -> None:
        self._saved, self._names, self._encoded = saved, names, saved.checkpoint["model"]
        if optimizers and not saved.checkpoint["optimizers"]:
            raise Mismatch("it was saved without an optimizer, so load it without one")
        state = names.state_dict()
        keys = {names.unwrapped(key): key for key in state}
        live = {
            Entry.of_table(path, table.name, key): (trainer, number)
            for path, trainer in names.trainers.items()
            for number, (table, key) in enumerate(zip(trainer.tables.declared, names.table_keys[path], strict=True))
            if key in keys
        }
        theirs = {Entry.of_table(one["module"], one["name"], one["key"]): one for one in saved.tables}
        every_key = {key for own in names.table_keys.values() for key in own}
        aliases = every_key - {entry.key for entry in live}  # of modules that have several paths
        own_entries = [*live, *_dense_entries(keys, every_key)]
        saved_entries = [entry for entry in theirs if entry.key in self._encoded]
        saved_entries += _dense_entries(self._encoded, aliases | {entry.key for entry in theirs})
        pairs = match(saved_entries, own_entries, only, rename)

        self._read: list[Any] = []  # the saved values that are used
        self._without_state: list[str] = []
        self._states = self._saved_states() if optimizers else {}
        self.tables: dict[str, _TableStart] = {}
        self._model, self._optimizers = StateLoad(names.model, saved.files["model"], state), list[StateLoad]()
        first_names = {one: names.unwrapped(key) for key, one in names.model.named_parameters()}
        self._weights: list[tuple[Any, Any]] = []  # of the tables that are loaded: the saved and the live ones
        for entry, source in pairs.items():
            if source in theirs:
                check_whole(source.key, saved.lazy(self._encoded[source.key], "model"), theirs[source]["rows"])
            if entry in live:
                handle = f"{theirs[source]['module']}.{escape(theirs[source]['name'])}" if source in theirs else ""
                found = self._states.get(f"{handle.removeprefix('.')}_handle") or self._states.get(source.key)
                trainer, number = live[entry]
                if (tied := first_names.get(trainer.handles[number], "")) in keys and tied != entry.key:
                    found = found or self._states.get(tied)  # a tied layer that comes first has given it its name
                self._match_table(entry, source, trainer, number, found, optimizers)
            else:
                self._match_dense(entry, source, keys[entry.key])
        dense = {keys[entry.key]: (entry, source) for entry, source in pairs.items() if entry not in live}
        for key in state.keys() - dense.keys():
            del state[key]
        parameters = {one: dense[key] for key, one in names.model.named_parameters() if key in dense}
        for optimizer in optimizers:
            if not isinstance(optimizer, TableOptimizer):
                self._match_optimizer(optimizer, parameters)
        used = set(pairs.values())
        missing = [entry.name for entry in own_entries if entry not in pairs]
        unused = [entry.name for entry in saved_entries if entry not in used]
        self.report = WarmStart([entry.name for entry in pairs], missing, unused, {}, self._without_state)

    def verify(self, rank: int, ranks: int) -> None:
        """Checks one rank's share of the checksums of all that is used, by any rank."""
        pieces = [one for value in self._read for one in _pieces_of(value)]
        files: dict[TensorFile, list[FileTensor]] = {}
        for tensor in [*dict.fromkeys(one for one in pieces if isinstance(one, FileTensor))][rank::ranks]:
            files.setdefault(tensor.file, []).append(tensor)
        for file, tensors in files.items():
            if unverified := [tensor for tensor in tensors if not tensor.verified]:
                file.verify(unverified)
        for store in [*dict.fromkeys(one.store for one in pieces if isinstance(one, StoreRows))][rank::ranks]:
            assert isinstance(store, SavedStore)
            store.verify()

    def apply_dense(self) -> None:
        if self._model.state_dict:
            self._model.fill()
            self._names.model.load_state_dict(self._model.state_dict, strict=False)
        for state_load in self._optimizers:
            state_load.apply()

    def _saved_states(self) -> dict[str, tuple[str, dict[str, Any], dict[str, Any]]]:
        """By the name of each parameter that has state: its optimizer's class, its group, and that state, unread."""
        found = {}
        for one in self._saved.checkpoint["optimizers"]:
            state, options = (self._saved.lazy(one[part], "optimizer") for part in ("state", "options"))
            numbered = [(number, group) for group in options.get("param_groups", []) for number in group["params"]]
            for parameter, (number, group) in zip(one["parameters"], numbered, strict=False):
                if number in state:
                    found[parameter.rpartition(" [")[0]] = one["type"], group, state[number]
        return found

    def _match_table(
        self, entry: Entry, source: Entry, trainer: Trainer, table: int, found: Any, optimizers: list[Optimizer]
    ) -> None:
        tables, weights = trainer.tables, self._saved.lazy(self._encoded[source.key], "model")
        declared, storage = tables.whole_tables[table], tables.storage(table)
        shape, id_map = tuple(getattr(weights, "shape", ())), self._saved.id_map_arrays(source.key)
        if tables.device.type == "meta":
            raise Mismatch(f"{entry.name!r} is on the meta device. Call model.to_empty(device=...) first")
        if not isinstance(weights, FileTensor | RowSource) or weights.dtype not in DTYPES or len(shape) != 2:
            raise Mismatch(f"its {source.name!r} is no table")
        if shape[1] != declared.dim:
            raise _differs(entry, f"has dim {shape[1]} in the checkpoint, and {declared.dim} in the model")
        hashed = label_of(Hashed().describe(1)) in id_map, isinstance(declared.ids, Hashed)
        if any(hashed) and not (all(hashed) and shape[0] == declared.rows):
            raise _differs(entry, "must be Hashed onto as many rows in both or in neither, as hashing keeps no ids")
        tables.check_usable()
        for store in tables.stores_in_use():
            store.check()

        columns, step, update = {WEIGHT: weights}, 0, storage.update
        if update and (owner := next((one for one in optimizers if one is update.optimizer()), None)):
            if found and found[0] == class_name(owner):
                shapes = {name: (shape[0], *column.shape[1:]) for name, column in storage.state.items()}
                columns |= {n: one for n, one in found[2].items() if tuple(one.shape) == shapes.get(n)}
                step = int(found[2]["step"].read())
            else:
                self._without_state.append(entry.name)
        self._read += columns.values()
        self._weights.append((weights, storage.weight))
        self.tables[entry.name] = _TableStart(trainer, table, columns, id_map, step)

    def _match_dense(self, entry: Entry, source: Entry, key: str) -> None:
        load, tree = self._model, self._encoded[source.key]
        live, saved = load.state_dict[key], self._saved.lazy(tree, "model")
        if self._saved.id_map_arrays(source.key):
            raise _differs(entry, "is a table with an id map in the checkpoint, and a plain tensor in the model")
        if not isinstance(live, Tensor) or is_lazy(live) or key.rpartition(".")[2] == "_extra_state":
            load.state_dict[key] = self._saved.value(tree, "model")
            return
        if live.is_meta:
            raise Mismatch(f"{entry.name!r} is on the meta device. Call model.to_empty(device=...) first")
        if is_tied_to_resized(saved, live, self._weights):
            return
        if (shape := tuple(getattr(saved, "shape", ()))) != live.shape or not hasattr(saved, "dtype"):
            raise _differs(entry, f"has shape {shape} in the checkpoint, and {tuple(live.shape)} in the model")
        self._read.append(saved)
        if isinstance(saved, RowSource):
            load.state_dict[key] = saved.to_tensor()
        elif isinstance(saved, ChunkedTensor) or is_spread(live):
            load.in_chunks.append((saved, live))
        elif (tied := load.in_place.setdefault(identity(live), (saved, live))[0]).checksum != saved.checksum:
            raise _differs(entry, f"is tied to {tied.name!r}, but they were saved with different values")

    def _match_optimizer(self, optimizer: Optimizer, loaded: Mapping[nn.Parameter, tuple[Entry, Entry]]) -> None:
        """A dense optimizer gets its own state dict back, with the saved state of the `loaded` parameters in it."""
        own = optimizer.state_dict()
        load = StateLoad(optimizer, self._saved.files["optimizer"], {**own, "state": dict(own["state"])})
        for group, numbered in zip(optimizer.param_groups, own["param_groups"], strict=True):
            for parameter, number in zip(group["params"], numbered["params"], strict=True):
                if parameter not in loaded:
                    continue
                entry, source = loaded[parameter]
                kind, options, state = self._states.get(source.key, (None, {}, {}))
                if kind != class_name(optimizer) or any(group.get(n) and not options.get(n) for n in _ADDING_STATE):
                    self._without_state.append(entry.name)
                    continue
                self._read += state.values()
                load.state_dict["state"][number] = {n: dense_state(load, parameter, one) for n, one in state.items()}
        self._optimizers.append(load)


class _TableStart:
    """One table's warm start, from its saved `columns` and `id_map`, unread. Making one changes nothing."""

    def __init__(self, trainer: Trainer, table: int, columns: dict[str, Any], id_map: Any, step: int) -> None:
        self._trainer, self._table, self._columns, self._id_map, self._step = trainer, table, columns, id_map, step
        self._sharding = trainer.tables.sharding
        self._resharder = self._new_resharder()
        self._division = self._resharder and self._resharder.other_division()
        self._sources = {} if self._division else self._own_columns()

    def apply(self) -> int:
        """Returns how many saved ids have found no row. If the table is sharded, it is collective."""
        trainer, table, sharding = self._trainer, self._table, self._sharding
        ranks = sharding.communicator if sharding else None
        trainer.zero_grad()
        if sharding:
            trainer.before_sharded_edit()
            wanted = sharding.communicator.gather(self._division.sizes if self._division else None)
            if (sizes := wanted[sharding.shard_ranks[table][0]]) is not None:
                trainer.resize(table, replace(sharding.specs[table], sizes=sizes))
                self._resharder = self._new_resharder()
        with together(ranks):
            sources, fitted = self._sources or self._own_columns(), self._resharder and self._resharder.fitted
            with self._keeping_added_rows():
                refill(trainer.tables, table, sources, (fitted and fitted.state) or None, self._step)
            if len(sources) == 1:
                trainer.follow_write(table, sources[WEIGHT].written())
        dropped = fitted.dropped if fitted and not (sharding and table in sharding.copies) else 0
        self._resharder, self._sources = None, {}
        return sum(ranks.gather(dropped)) if ranks else dropped

    @contextlib.contextmanager
    def _keeping_added_rows(self) -> Iterator[None]:
        """A model gives a `Weight` its first values itself, so the table's initializer would give only zeros."""
        if not isinstance(self._trainer.handles[self._table], Weight) or self._id_map:
            yield
            return
        added = self._trainer.tables.column(self._table)[self._columns[WEIGHT].shape[0] :]
        values = added.clone()
        yield
        added.copy_(values)

    def _new_resharder(self) -> Resharder | None:
        tables, table = self._trainer.tables, self._table
        if self._sharding and table not in self._sharding.shards:
            return None
        return Resharder(tables, table, self._columns[WEIGHT], self._id_map, tables.storage(table).init, by_id=True)

    def _own_columns(self) -> dict[str, RowSource]:
        resharder = self._resharder
        return {name: resharder.column(name, saved) for name, saved in self._columns.items()} if resharder else {}


def _dense_entries(keys: Iterable[str], table_keys: set[str]) -> list[Entry]:
    def is_tables(key: str) -> bool:
        prefix = "".join(f"{part}." for part in key.split(".")[:-2])
        return key in table_keys or (prefix + WEIGHT in table_keys and bool(maps_in({key: None}, prefix)))

    return [Entry(key, key) for key in keys if not is_tables(key)]


def _pieces_of(value: Any) -> Iterable[Any]:
    return value.chunks.values() if isinstance(value, ChunkedTensor) else shards_of(value)


def _differs(entry: Entry, problem: str) -> Mismatch:
    return Mismatch(f"{entry.name!r} {problem}. To leave it out, give only={[f'!{entry.name}']}")
