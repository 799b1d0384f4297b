"""Reading a saved folder without a model: its values and tables, a summary of it, and its checksums."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from embank._util.files import local_path
from embank.checkpoint.shards import FileRows, shards_of
from embank.checkpoint.stores import SavedStore
from embank.checkpoint.values import MALFORMED, rebuild
from embank.errors import CheckpointError, StoreError
from embank.formats.folder import StrPath, opened, was_replaced
from embank.formats.manifest import (
    NAME,
    Checkpoint,
    DamagedError,
    Manifest,
    OptimizerEntry,
    Quantized,
    TableEntry,
    map_keys,
    table_of,
    writer_of,
)
from embank.formats.tensor_file import FileTensor, TensorFile
from embank.ids.state import SavedMap, maps_in, served_arrays, served_index
from embank.kernels.arrays import NO_ROW
from embank.stores.metadata import WEIGHT, InitSpec, width_of
from embank.table import DTYPES, IdMap, Table
from embank.tables.inputs import checked_ids
from embank.tables.items import SavedItems, not_pretrained
from embank.tables.padding import padding_as_no_row
from embank.tables.placement import backend_of
from embank.tables.row_source import RowSource, StoreRows
from embank.tables.sharding import ShardSpec


@dataclass(eq=False)
class SavedFolder:
    """An open checkpoint or folder of quantized tables. Its manifest, files and stores are all from one save."""

    folder: Path
    manifest: Manifest
    files: dict[str, TensorFile]
    stores: list[SavedStore]

    @property
    def checkpoint(self) -> Checkpoint:
        return cast(Checkpoint, self.manifest)

    @property
    def tables(self) -> list[dict[str, Any]]:
        """What the manifest says of each table, with the path of its `module`."""
        modules = self.checkpoint["modules"]
        return [{"module": name, **table} for name, module in modules.items() for table in module["tables"]]

    def weights(self, key: str) -> "RowSource | MappedWeights":
        """A read-only view of the table that has this `key`. It gives verified rows, by slice or by ids."""
        rows, entry = self.rows(key), cast(TableEntry, next(one for one in self.tables if one["key"] == key))
        return MappedWeights(rows, entry, *self.id_map(entry)) if self.id_map_arrays(key) else rows

    def items(self, name: str, *, changed: bool = False) -> SavedItems:
        """Verified chunks `(ids, rows)` of the table that has this name or key, as a module's `items` gives them."""
        _, entry = self.find(name)
        rows = self.rows(entry["key"])
        with self._saved_map(entry) as (saved, spec):
            ids, row_ids = saved.declared, saved.id_reader(spec.whole_ids, _verified_rows)
        init = self._pretrained_start(entry, rows) if changed else None
        return SavedItems(replace(table_of(entry, ids), dtype=rows.dtype), rows, row_ids, init)

    def _pretrained_start(self, entry: TableEntry, rows: RowSource) -> InitSpec:
        if isinstance(rows.start, InitSpec) and rows.start.file:
            return rows.start
        if "pretrained" not in entry:
            raise not_pretrained(entry["name"])
        try:
            init = InitSpec.decode(entry["pretrained"])
            if (init.dim, DTYPES[init.dtype]) != (entry["dim"], rows.dtype):
                raise ValueError("of another dim or dtype")
        except MALFORMED as error:
            raise DamagedError(self.folder / NAME, f"a table's first rows are malformed ({error!r})") from error
        return init

    @cached_property
    def by_name(self) -> dict[str, TableEntry]:
        """`tables` by name. If two modules use one name, all have their module's path in front."""
        tables = cast(list[TableEntry], self.tables)
        named = {table["name"]: table for table in tables}
        return named if len(named) == len(tables) else {t["key"].removesuffix(f".{WEIGHT}"): t for t in tables}

    def find(self, name: str) -> tuple[str, TableEntry]:
        """The item of `by_name` that a name or a key stands for."""
        if name in self.by_name:
            return name, self.by_name[name]
        found = [(label, table) for label, table in self.by_name.items() if name in (table["name"], table["key"])]
        if len(found) != 1:
            problem = "several tables have" if found else "no table has"
            raise CheckpointError(f"{problem} the name {name!r}; there are {list(self.by_name)}")
        return found[0]

    def rows(self, key: str) -> RowSource:
        """The same view, indexed by row even if the table has an id map."""
        shapes = {table["key"]: (table["rows"], table["dim"]) for table in self.tables}
        if key not in shapes or key not in self.checkpoint["model"]:
            raise CheckpointError(f"no table has the key {key!r}; there are {list(shapes)}")
        weights = self.lazy(self.checkpoint["model"][key], "model")
        for shard in shards_of(weights):
            if isinstance(shard, FileTensor):
                shard.file.verify([shard])
        if isinstance(weights, FileTensor):
            weights = FileRows(weights)
        if not isinstance(weights, RowSource):
            raise DamagedError(self.folder / NAME, f"{key!r} is no tensor")
        if tuple(weights.shape) != shapes[key]:
            raise DamagedError(self.folder / NAME, f"{key!r} has shape {tuple(weights.shape)}, not {shapes[key]}")
        return weights

    def id_map(self, table: TableEntry) -> tuple[IdMap | None, tuple[Tensor, Tensor] | None]:
        """A table's id map and, if its rows have ids of their own, what `IdIndex.row_ids` would give."""
        with self._saved_map(table) as (saved, spec):
            return saved.declared, saved.row_ids(spec.whole_ids)

    @contextlib.contextmanager
    def _saved_map(self, table: TableEntry) -> Iterator[tuple[SavedMap, ShardSpec]]:
        """A context for reading a table's id map, in which any flaw raises `CheckpointError`."""
        found = self.id_map_arrays(table["key"])
        arrays = {label: {name: shards_of(array) for name, array in one.items()} for label, one in found.items()}
        count = len(shards_of(self.lazy(self.checkpoint["model"].get(table["key"]), "model")))
        try:
            saved = SavedMap(arrays, table["rows"])
            yield saved, ShardSpec(Table(table["name"], table["rows"], table["dim"], ids=saved.declared), count)
        except ValueError as error:
            raise CheckpointError(f"the id map of table {table['name']!r} {error}") from None

    def id_map_arrays(self, key: str) -> dict[str, dict[str, Any]]:
        """What `maps_in` finds for the table that has this `key`, unread."""
        prefix = key.removesuffix(WEIGHT)
        found = maps_in(self._by_table.get(prefix[:-1], {}), prefix)
        return {label: {name: self.lazy(tree, "model") for name, tree in one.items()} for label, one in found.items()}

    def extra(self, rank: int = 0, ranks: int = 1) -> Any:
        """The rank's own `extra` if as many ranks saved it, and otherwise the first one's."""
        extras = [self.checkpoint["extra"], *self.checkpoint.get("extras", [])]
        return self.value(extras[rank if len(extras) == ranks else 0], "extra")

    def lazy(self, tree: Any, role: str) -> Any:
        """As `value`, but with tensors left unread as `FileTensor`, and columns as `RowSource`."""
        return self.value(tree, role, lazy=True)

    def value(self, tree: Any, role: str, lazy: bool = False) -> Any:
        """Decodes a value of the manifest, whose tensors are in the files of `role`."""

        def tensor(name: str, unread: bool) -> Any:
            return self.tensors[role][name] if unread else self.tensors[role][name].read()

        try:
            return rebuild(tree, tensor, lazy, self.stores if lazy else ())
        except CheckpointError:
            raise
        except (*MALFORMED, AttributeError) as error:
            raise DamagedError(self.folder / NAME, f"it holds a malformed value ({error!r})") from error

    @cached_property
    def _by_table(self) -> dict[str, dict[str, Any]]:
        """The model's state, grouped so that finding every table's id map takes one pass."""
        groups: dict[str, dict[str, Any]] = {}
        for key, tree in self.checkpoint["model"].items():
            groups.setdefault(".".join(key.split(".")[:-2]), {})[key] = tree
        return groups

    @cached_property
    def tensors(self) -> dict[str, dict[str, FileTensor]]:
        """Those of all ranks, by role and name."""
        tensors: dict[str, dict[str, FileTensor]] = {}
        for key, file in self.files.items():
            tensors.setdefault(writer_of(key)[0], {}).update(file.tensors)
        return tensors

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Checks every checksum, or one rank's share of them."""
        for key, file in self.files.items():
            if writer_of(key)[1] % ranks == rank:
                file.verify()
        for store in self.stores[rank::ranks]:
            store.verify()


def _verified_rows(tensor: FileTensor) -> FileRows:
    tensor.file.verify([tensor])
    return FileRows(tensor)


class MappedWeights:
    """A saved table with an id map. Ids give their rows, or zeros if they have none. A slice counts rows."""

    def __init__(
        self, rows: RowSource, entry: TableEntry, ids: IdMap | None, row_ids: tuple[Tensor, Tensor] | None
    ) -> None:
        self._rows, self.shape, self.dtype = rows, rows.shape, rows.dtype
        self._table = table = table_of(entry, ids)
        arrays = served_arrays(table.id_limit, *row_ids) if row_ids else {}
        self._index = served_index(table, len(rows), arrays, rows.device, backend_of([table], rows.device))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, ids: Any) -> Tensor:
        if isinstance(ids, slice):
            return self._rows[ids]
        assert self._index
        ids = ids if isinstance(ids, Tensor) else np.asarray(ids)
        flat = checked_ids(self._table, ids.flatten(), self._rows.device, True)
        rows = padding_as_no_row(self._table, flat, self._index.find(flat))
        values = torch.zeros((len(rows), *self.shape[1:]), dtype=self.dtype, device="cpu")
        values[rows != NO_ROW] = self._rows[rows[rows != NO_ROW]]
        return values.view(*ids.shape, *self.shape[1:])


def open_tables(path: StrPath) -> contextlib.AbstractContextManager[SavedFolder]:
    """A context in which the checkpoint's `tables`, `weights(key)` and `items(name)` can be read without a model."""
    return open_folder(path, "checkpoint", ["model"])


@contextlib.contextmanager
def open_folder(
    path: StrPath,
    kind: str | None = None,
    roles: Collection[str] | None = None,
    *,
    keep_stores: bool = False,
    open_stores_later: bool = False,
) -> Iterator[SavedFolder]:
    """A context with the files of `roles` open, or all. With `keep_stores`, the stores can still be read after it."""
    path = local_path(path)
    while True:
        with opened(path, kind, roles) as (manifest, files):
            listed = manifest.get("stores", []) if roles is None or "model" in roles else []
            try:
                stores = [SavedStore(path, saved, open_stores_later) for saved in listed]
            except StoreError:
                if was_replaced(path, manifest):
                    continue
                raise
            try:
                yield SavedFolder(path, manifest, files, stores)
            finally:
                if not keep_stores:
                    for store in stores:
                        store.records.close()
            return


def read_extra(path: StrPath) -> Any:
    """The `extra` of the checkpoint at `path`. It needs no model, so it can say how to build one."""
    with open_folder(path, "checkpoint", ["extra"]) as contents:
        return contents.extra()


def describe(path: StrPath) -> dict[str, Any]:
    """A summary that is ready for JSON. It checks the manifest and each file's size and header, but not the rows."""
    with open_folder(path) as contents:
        manifest, sizes = contents.manifest, {file.path.name: file.size for file in contents.files.values()}
        sizes |= {segment["name"]: segment["size"] for store in contents.stores for segment in store.segments}
        details = (_describe_checkpoint if manifest["kind"] == "checkpoint" else _describe_quantized)(contents)
    general = {"path": str(contents.folder), "kind": manifest["kind"], "version": manifest["version"]}
    return {**general, "bytes": sum(sizes.values()), "files": sizes, **details}


def verify(path: StrPath) -> None:
    """Reads every byte, and raises `CheckpointError` if any differs from what was saved."""
    with open_folder(path) as contents:
        contents.verify()


def _describe_checkpoint(contents: SavedFolder) -> dict[str, Any]:
    saved, tables, counts = contents.checkpoint, contents.tables, {store: store.counts() for store in contents.stores}
    for table in tables:
        for label in contents.id_map_arrays(table["key"]):
            table["map"] = label.rpartition("_v")[0]
        shards = shards_of(contents.lazy(saved["model"].get(table["key"]), "model"))
        if len(shards) > 1:
            table["shards"] = len(shards)
        if all(isinstance(column, StoreRows) for column in shards):
            rows, column = sum(counts[column.store][column.stored.number] for column in shards), shards[0]
            table["stored"] = {"type": column.store.type, "rows": rows, "bytes": rows * width_of(column.stored.fields)}
    prefixes = tuple(table["key"].removesuffix(WEIGHT) for table in tables)  # of weights, and of id maps
    dense = [stored for name, stored in contents.tensors["model"].items() if not name.startswith(prefixes)]
    extra = contents.lazy(saved["extra"], "extra")
    return {
        **({"ranks": 1 + len(saved["extras"])} if "extras" in saved else {}),
        "tables": tables,
        "dense": {
            "tensors": len(dense),
            "elements": sum(stored.nbytes // stored.dtype.itemsize for stored in dense),
            "bytes": sum(stored.nbytes for stored in dense),
        },
        "optimizers": [{"type": one["type"], "steps": _steps(one, contents)} for one in saved["optimizers"]],
        "extra": [str(key) for key in extra] if isinstance(extra, dict) else None if extra is None else [],
    }


def _steps(optimizer: OptimizerEntry, contents: SavedFolder) -> int | None:
    """The most steps that any of its parameters has had, if it counts them."""
    state = contents.lazy(optimizer["state"], "optimizer")
    counts = [part.get("step") for part in state.values() if isinstance(part, dict)] if isinstance(state, dict) else []
    counts = [count.read().item() if isinstance(count, FileTensor) and not count.shape else count for count in counts]
    return max((int(count) for count in counts if isinstance(count, int | float) and count % 1 == 0), default=None)


def _describe_quantized(contents: SavedFolder) -> dict[str, Any]:
    saved, files, tables = cast(Quantized, contents.manifest), contents.files, []
    counts = {store: store.counts() for store in contents.stores}
    for table in saved["tables"]:
        rows, keys = files["rows"].tensors.get(table["key"]), map_keys(table).values()
        map_bytes = sum(array.nbytes for key, array in files["remaps"].tensors.items() if key in keys)
        kind = ids.get("kind") if isinstance(ids := table.get("ids"), dict) else "pruned" if table["remap"] else None
        if store := next((store for store in contents.stores if table["name"] in store.tables), None):
            stored = store.tables[table["name"]]
            count, width = counts[store][stored.number], width_of(stored.fields)
        elif rows is None or len(rows.shape) != 2:
            raise DamagedError(files["rows"].path.with_name(NAME), f"table {table['name']!r} has no rows")
        else:
            count, width = rows.shape
        tables.append({**table, "stored_rows": count, "bytes": count * width + map_bytes, "map": kind})
    return {"tables": tables, "output_dtype": saved["output_dtype"]}
