"""An open checkpoint: its manifest, its files and its stores, all from one save."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from embank.checkpoint.folder import StrPath, opened, was_replaced
from embank.checkpoint.manifest import Checkpoint, Manifest
from embank.checkpoint.stores import DenseColumn, SavedColumn, SavedStore
from embank.checkpoint.tensors import Stored, TensorFile
from embank.checkpoint.values import decode
from embank.errors import CheckpointError, StoreError


@dataclass(eq=False)
class Contents:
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

    def weights(self, key: str) -> DenseColumn | SavedColumn:
        """A read-only view of the table that has this `key`. It gives verified rows, by slice or by ids."""
        if all(table["key"] != key for table in self.tables) or key not in self.checkpoint["model"]:
            raise CheckpointError(f"no table has the key {key!r}; there are {[t['key'] for t in self.tables]}")
        weights = self.lazy(self.checkpoint["model"][key], "model")
        if isinstance(weights, Stored):
            weights.file.verify([weights])
            return DenseColumn(weights)
        return weights

    def lazy(self, tree: Any, role: str) -> Any:
        """A value of the manifest, with its tensors and columns unread."""
        return decode(tree, self.files[role], lazy=True, stores=self.stores)

    def verify(self) -> None:
        for file in self.files.values():
            file.verify()
        for store in self.stores:
            store.verify()


def open_tables(path: StrPath) -> contextlib.AbstractContextManager[Contents]:
    """A context in which the checkpoint's `tables` and their `weights(key)` can be read without a model."""
    return contents_of(path, "checkpoint", ["model"])


@contextlib.contextmanager
def contents_of(
    path: StrPath, kind: str | None = None, roles: Collection[str] | None = None, keep_stores: bool = False
) -> Iterator[Contents]:
    """With `keep_stores`, those can still be read after the context."""
    while True:
        with opened(path, kind, roles) as (manifest, files):
            try:
                stores = [SavedStore(Path(path), saved) for saved in manifest.get("stores", [])]
            except StoreError:
                if was_replaced(Path(path), manifest):
                    continue
                raise
            try:
                yield Contents(manifest, files, stores)
            finally:
                for store in () if keep_stores else stores:
                    store.shelf.records.close()
            return
