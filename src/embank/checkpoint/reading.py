"""An open checkpoint: its manifest, its files and its stores, all from one save."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from embank.checkpoint.shards import shards_of
from embank.checkpoint.stores import FileRows, SavedStore
from embank.checkpoint.values import decode
from embank.errors import CheckpointError, StoreError
from embank.formats.folder import StrPath, opened, was_replaced
from embank.formats.manifest import NAME, Checkpoint, DamagedError, Manifest, TableEntry, writer_of
from embank.formats.tensor_file import FileTensor, TensorFile
from embank.ids.state import SavedMap, maps_in
from embank.stores.metadata import WEIGHT
from embank.table import IdMap, Table
from embank.tables.row_source import RowSource
from embank.tables.sharding import ShardSpec


@dataclass(eq=False)
class Contents:
    folder: Path
    manifest: Manifest
    files: dict[str, TensorFile]
    stores: list[SavedStore]

    @property
    def checkpoint(self) -> Checkpoint:
        return cast(Checkpoint, self.manifest)

    @property
    def tables(self) -> list[dict[str, Any]]:
        """The manifest's entry of each table, with the path of its `module`."""
        modules = self.checkpoint["modules"]
        return [{"module": name, **table} for name, module in modules.items() for table in module["tables"]]

    def weights(self, key: str) -> RowSource:
        """A read-only view of the table that has this `key`. It gives verified rows, by slice or by ids."""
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
        found = maps_in(self.checkpoint["model"], table["key"].removesuffix(WEIGHT))
        arrays = {
            label: {name: shards_of(self.lazy(tree, "model")) for name, tree in trees.items()}
            for label, trees in found.items()
        }
        count = len(shards_of(self.lazy(self.checkpoint["model"].get(table["key"]), "model")))
        try:
            saved = SavedMap(arrays, table["rows"])
            spec = ShardSpec(Table(table["name"], table["rows"], table["dim"], ids=saved.declared), count)
            return saved.declared, saved.row_ids(spec.whole_ids)
        except ValueError as error:
            raise CheckpointError(f"the id map of table {table['name']!r} {error}") from None

    def lazy(self, tree: Any, role: str) -> Any:
        """A value of the manifest, with its tensors and columns unread."""
        return decode(tree, self.tensors[role], self.folder, lazy=True, stores=self.stores)

    def value(self, tree: Any, role: str) -> Any:
        return decode(tree, self.tensors[role], self.folder)

    @cached_property
    def tensors(self) -> dict[str, dict[str, FileTensor]]:
        """Those of all ranks, by role and name."""
        tensors: dict[str, dict[str, FileTensor]] = {}
        for key, file in self.files.items():
            tensors.setdefault(writer_of(key)[0], {}).update(file.tensors)
        return tensors

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """All of it, or one rank's share."""
        for key, file in self.files.items():
            if writer_of(key)[1] % ranks == rank:
                file.verify()
        for store in self.stores[rank::ranks]:
            store.verify()


def open_tables(path: StrPath) -> contextlib.AbstractContextManager[Contents]:
    """A context in which the checkpoint's `tables` and their `weights(key)` can be read without a model."""
    return contents_of(path, "checkpoint", ["model"])


@contextlib.contextmanager
def contents_of(
    path: StrPath,
    kind: str | None = None,
    roles: Collection[str] | None = None,
    keep_stores: bool = False,
    later: bool = False,
) -> Iterator[Contents]:
    """With `keep_stores`, those can still be read after the context. With `later`, each awaits its `open`."""
    while True:
        with opened(path, kind, roles) as (manifest, files):
            try:
                stores = [SavedStore(Path(path), saved, later) for saved in manifest.get("stores", [])]
            except StoreError:
                if was_replaced(Path(path), manifest):
                    continue
                raise
            try:
                yield Contents(Path(path), manifest, files, stores)
            finally:
                for store in () if keep_stores else stores:
                    store.records.close()
            return
