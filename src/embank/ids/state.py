"""An id map at rest: in a state dict, in its table's store, and as the arrays of a served table."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank._util.threads import signals_deferred
from embank.batch import INDEX_DTYPES
from embank.errors import ConfigError, StoreError
from embank.ids.declarations import Dynamic, Hashed, Pruned
from embank.ids.index import HashIndex, IdIndex, KeyIndex, RemapIndex, State, label_of
from embank.ids.trainable import TrainableIdIndex
from embank.kernels import Backend
from embank.kernels.arrays import FREE, NO_ROW, USED
from embank.stores.metadata import MAP_RECORD, InitSpec, StoredTable, chunks, map_name
from embank.stores.record_store import RecordStore
from embank.table import IdMap, Table

IdReader = Callable[[slice], tuple[Tensor, Tensor]]  # `IdIndex.row_ids` of a saved table

# In a state dict. A key names the kind of map and its version, as in `item.dynamic_v1.owners`.

_KEY = re.compile(r"([a-z]+_v\d+)\.\w+")


def state_dict_of(index: IdIndex | None, prefix: str) -> dict[str, Tensor]:
    """An index's entries in a state dict. `prefix` ends in the table's name and a dot."""
    return {f"{prefix}{index.label}.{name}": array for name, array in index.state().items()} if index else {}


def maps_in(state_dict: Mapping[str, Any], prefix: str) -> dict[str, dict[str, Any]]:
    """The maps that a table has in `state_dict`: their arrays by name, under each map's label."""
    found: dict[str, dict[str, Any]] = {}
    for key, value in state_dict.items():
        if key.startswith(prefix) and (match := _KEY.fullmatch(key, len(prefix))):
            found.setdefault(match[1], {})[key.rpartition(".")[2]] = value
    return found


def may_be_absent(key: str) -> bool:
    """Whether a load can do without this entry: a table that was saved with `evict="lru"` starts to count uses."""
    return key.endswith(".dynamic_v1.uses")


def misfit(index: IdIndex | None, found: Mapping[str, Mapping[str, Any]], has_weights: bool) -> str | None:
    """Why a table cannot load the maps that `maps_in` has found for it, or None if it can."""
    if not (found or has_weights):
        return None
    if list(found) != ([index.label] if index else []):
        own = index.label if index else "none"
        return f"its id map is {own}, and that of the state dict is {' and '.join(found) or 'none'}"
    if not index:
        return None
    if not has_weights:
        return "its id map cannot be loaded without its weights"
    state = found[index.label]
    wanted, given = ({name: _type_of(array) for name, array in one.items()} for one in (index.state(), state))
    wanted = {
        name: kind for name, kind in wanted.items() if name in given or not may_be_absent(f".{index.label}.{name}")
    }
    if wanted != given:
        return f"its id map needs {wanted}, and got {given}"
    flaw = None if any(array.is_meta for array in state.values()) else index.flaw_in(state)
    return flaw and f"the id map in the state dict is damaged: {flaw}"


def _type_of(array: Any) -> str:
    return f"{array.dtype}{list(array.shape)}" if isinstance(array, Tensor) else type(array).__name__


class SavedMap:
    """A table's id map in a checkpoint, read without its module. A damaged one raises ValueError.

    Args:
        found: What `maps_in` has found, where each array is a list with a file's tensor for each shard.

    Attributes:
        declared: The map, with the default options for training. None for a plain table.
    """

    def __init__(self, found: Mapping[str, Mapping[str, Sequence[Any]]], rows: int) -> None:
        label, self._rows = " and ".join(found), rows
        self._arrays = found.get(label, {})
        self.declared: IdMap | None = None
        if label == label_of(Hashed().describe(rows)):
            self.declared = Hashed()
        elif label == label_of(Dynamic().describe(rows)):
            self.declared = Dynamic()
        elif label == label_of(Pruned(1).describe(rows)):
            self.declared = Pruned(sum(array.shape[0] for array in self._shards("entries")))
        elif found:
            raise ValueError(f"is {label}, which this embank does not know: upgrade it")

    def row_ids(self, whole_ids: Callable[[int, Tensor], Tensor]) -> tuple[Tensor, Tensor] | None:
        """What `IdIndex.row_ids` would give for the whole table, unless its rows have no ids of their own.

        `whole_ids(shard, ids)` turns the ids of one shard into the table's.
        """
        if (read := self.id_reader(whole_ids, lambda array: array.read())) is None:
            return None
        ids, used = read(slice(0, self._rows))
        if isinstance(self.declared, Pruned) and ids.max() >= self.declared.id_space:
            raise ValueError(f"is damaged: id {int(ids.max())} is outside its {self.declared.id_space} ids")
        if not np.diff(np.sort(ids.numpy()[used.numpy()])).all():  # NumPy sorts with vector instructions
            raise ValueError("is damaged: an id owns two rows")
        return ids, used

    def id_reader(self, whole_ids: Callable[[int, Tensor], Tensor], view: Callable[[Any], Any]) -> IdReader | None:
        """`row_ids` for one slice of rows at a time, unchecked. `view` makes a file's tensor one that can be sliced."""
        if not isinstance(self.declared, Pruned | Dynamic):
            return None
        owners = list(map(view, self._by_row("owners")))
        stamps = list(map(view, self._by_row("stamps"))) if isinstance(self.declared, Dynamic) else []
        if stamps and list(map(len, stamps)) != list(map(len, owners)):
            raise ValueError("is damaged: its arrays are not divided alike")

        def read(rows: slice) -> tuple[Tensor, Tensor]:
            ids, used, first = [], [], 0
            for shard, array in enumerate(owners):
                part, first = slice(max(rows.start - first, 0), max(rows.stop - first, 0)), first + len(array)
                ids.append(whole_ids(shard, own := array[part].long()))
                used.append(stamps[shard][part] != 0 if stamps else own >= 0)
            return torch.cat(ids), torch.cat(used)

        return read

    def states(self) -> Iterator[State]:
        """Reads one shard's state after another, for `TrainableIdIndex.reshard`."""
        arrays = {name: shards for name, shards in self._arrays.items() if name != "sightings"}  # those start afresh
        for shard in range(len(self._shards("owners"))):
            yield {name: shards[shard].read() for name, shards in arrays.items()}

    def _shards(self, name: str) -> Sequence[Any]:
        shards = self._arrays.get(name, [None])
        if not all(len(getattr(one, "shape", ())) == 1 and one.dtype in INDEX_DTYPES for one in shards):
            raise ValueError(f"is damaged: it has no {name}")
        return shards

    def _by_row(self, name: str) -> Sequence[Any]:
        if (count := sum(one.shape[0] for one in self._shards(name))) != self._rows:
            raise ValueError(f"is damaged: it has {count} {name} for {self._rows} rows")
        return self._shards(name)


# In its table's store, so that one commit covers the rows and their ids. The store holds it as one more table, whose
# records are the bytes of its arrays. Each array starts a new record, and that table's `ids` lists their sizes.


def write_to_stores(indexes: Iterable[tuple[TrainableIdIndex, RecordStore, str]]) -> None:
    """Writes the records that differ from the store's, for each index, store and table. They last from a commit."""
    # Every table is added before any is read, since a store indexes all its tables again after each addition.
    work = [
        (store, _stored_map(store, table, arrays := index.state()), arrays)
        for index, store, table in indexes
        if not (index.is_orphaned or store.poisoned)
    ]
    for store, stored, arrays in work:
        for keys, piece in _pieces(stored, arrays):
            with signals_deferred():
                records, rows = store.blank(len(keys), MAP_RECORD)
                rows[:] = np.pad(piece.cpu().numpy(), (0, rows.size - len(piece))).reshape(rows.shape)
                if (differ := (rows != store.read(keys)).any(axis=1)).any():
                    store.write(keys[differ], records[differ])


def _stored_map(store: RecordStore, table: str, arrays: State) -> StoredTable:
    name = map_name(table)
    stored = store.tables.get(name) or store.add(name, 0, InitSpec.zeros(MAP_RECORD // 4), MAP_RECORD)
    if stored.ids != (sizes := {key: array.nbytes for key, array in arrays.items()}):
        stored.ids, stored.rows = sizes, max(stored.rows, sum(map(_records_in, sizes.values())))
        store.changed = True
    return stored


def read_from_store(index: TrainableIdIndex, store: RecordStore, table: str) -> str | None:
    """Loads a new index from the store. Returns the reason if it could not.

    Counts that the store lacks, as after a change from "lru" to "lfu", start at zero.
    """
    if (stored := store.tables.get(map_name(table))) is None:
        return "the store does not have it"
    arrays, sizes = index.state(), stored.ids or {}
    if lacking := [name for name in arrays.keys() - index.optional if sizes.get(name) != arrays[name].nbytes]:
        return f"the store does not have its {min(lacking)}"
    try:
        for keys, piece in _pieces(stored, arrays):
            piece.copy_(torch.from_numpy(store.read(keys).flatten()[: len(piece)]))
        problem = index.flaw_in(arrays)
    except StoreError as error:  # the module must come to be, since `embank.load` repairs its store
        problem = str(error)
    if problem:
        index.reset()
    else:
        index.load(arrays)
    return problem


def _pieces(stored: StoredTable, arrays: State) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Keys, and a view of the bytes that their records hold."""
    first = stored.first_key
    for name, size in (stored.ids or {}).items():
        if name in arrays and arrays[name].nbytes == size:
            for span in chunks(_records_in(size), MAP_RECORD):
                piece = arrays[name].view(torch.uint8)[span.start * MAP_RECORD : span.stop * MAP_RECORD]
                yield first + np.arange(span.start, span.stop), piece
        first += _records_in(size)


def _records_in(size: int) -> int:
    return -(-size // MAP_RECORD)


# As the arrays of a served table. A pruned one has "remap", and a dynamic one "owners" and "used".

SERVED_DTYPES = {"remap": torch.int32, "owners": torch.int64, "used": torch.uint8}


def served_arrays(id_space: int | None, ids: Tensor, used: Tensor) -> dict[str, Tensor]:
    """The arrays for rows with these ids, as `IdIndex.row_ids` gives them. Only a dynamic table has no id space."""
    ids, used = ids.cpu(), used.cpu()
    if id_space is None:
        return {"owners": ids * used, "used": used.byte() * USED}
    remap = torch.full((id_space,), NO_ROW, dtype=torch.int32, device="cpu")
    remap[ids[used]] = used.nonzero()[:, 0].int()
    return {"remap": remap}


def clear_served(arrays: State) -> None:
    """Leaves no id with a row."""
    for name, array in arrays.items():
        array.fill_(NO_ROW if name == "remap" else 0)


def flaw_in_served(arrays: State, rows: int) -> str | None:
    """Why a table of `rows` rows cannot be served with these values. `served_index` finds an id that has two rows."""
    if "used" in arrays and ((arrays["used"] != FREE) & (arrays["used"] != USED)).any():
        return "its `used` must be 0 or 1 for each row"
    for row in map(int, arrays["remap"].aminmax()) if "remap" in arrays else ():
        if not NO_ROW <= row < rows:
            return f"its remap names row {row}, but it stores {rows} rows"
    return None


def served_index(
    table: Table, rows: int, arrays: State, device: torch.device, backend: Backend | None
) -> IdIndex | None:
    """An index that only looks up, over `arrays` in place. None for a table without a map."""
    if "remap" in arrays:
        return RemapIndex(Pruned(len(arrays["remap"])).describe(rows), device, backend, arrays["remap"])
    if table.ids is None:
        return None
    if not arrays:
        return HashIndex(table.ids.describe(rows), device, backend)
    row_ids, used = arrays["owners"], arrays["used"]
    index = KeyIndex(table.ids.describe(rows), device, backend, (row_ids, used))
    if backend:
        own = used.nonzero()[:, 0]
        if len(twice := own[index.find(row_ids[own]) != own]):
            raise ConfigError(f"table {table.name!r}: id {int(row_ids[twice[0]])} owns two rows")
    return index
