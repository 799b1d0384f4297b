"""What a store knows of each table: how its records are laid out, and how its unwritten rows start."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from embank.errors import RangeError, StoreError
from embank.init import Constant, Init, Normal, Uniform
from embank.kernels import rng
from embank.kernels.arrays import ID_BITS, TABLE, prefix_sums
from embank.kernels.precisions import PRECISIONS, row_bytes
from embank.kernels.rules import Program, initializer
from embank.table import DTYPES, MAX_DIM, MAX_STORED_ROWS, Table

WEIGHT = "weight"
TAG = 4  # bytes before a record's fields: the index of its layout
MAP_RECORD = 1024  # bytes in each record of an id map
_INITS: dict[str, type[Init]] = {"Uniform": Uniform, "Normal": Normal, "Constant": Constant}
_CHUNK_BYTES = 16 << 20


class InitSpec(NamedTuple):
    """All that decides the first weights of a table's rows."""

    key: int
    init: str
    values: tuple[float, ...]
    dim: int
    dtype: int  # an index into DTYPES
    first_id: int = 0  # as in `Table.numbering`
    id_step: int = 1

    @classmethod
    def of(cls, table: Table, seed: int) -> "InitSpec":
        assert table.init
        kind = next(name for name, kind in _INITS.items() if isinstance(table.init, kind))
        values = tuple(map(float, astuple(table.init)))
        return cls(
            rng.table_key(seed, table.name), kind, values, table.dim, DTYPES.index(table.dtype), *table.numbering
        )

    @classmethod
    def zeros(cls, dim: int) -> "InitSpec":
        return cls(0, "Constant", (0.0,), dim, 0)

    def encode(self) -> list[Any]:
        """Its stored form, a JSON list. Only a shard's has the last two fields."""
        numbering = [] if (self.first_id, self.id_step) == (0, 1) else [self.first_id, self.id_step]
        return [self.key, self.init, self.values, self.dim, self.dtype, *numbering]

    @classmethod
    def decode(cls, listed: Any) -> "InitSpec":
        """The inverse of `encode`. It raises ValueError, TypeError, LookupError or OverflowError for nonsense."""
        key, name, values, dim, dtype, *numbering = listed
        spec = cls(key, name, tuple(map(float, values)), dim, dtype, *numbering)
        _require(_within(key, -(2**63), 2**63 - 1) and _within(dim, 1, MAX_DIM) and _within(dtype, 0, 2), "recipe")
        _require(_within(spec.first_id, 0, MAX_STORED_ROWS) and _within(spec.id_step, 1, MAX_STORED_ROWS), "recipe")
        _require(astuple(spec.initializer()) == spec.values, "recipe")
        return spec

    def weights(self, ids: np.ndarray) -> np.ndarray:
        """The initial weights of these int64 ids, as a uint8 matrix with a row for each."""
        if not len(ids):
            return np.empty((0, self.dim * DTYPES[self.dtype].itemsize), np.uint8)
        ids = np.ascontiguousarray(ids, np.int64)
        return _initializer_of(self, repr(self.values)).weights(np.zeros_like(ids), ids)

    def quantized(self, ids: np.ndarray, precision: str) -> np.ndarray:
        """`weights`, quantized to `precision`."""
        return quantize_weights(self.weights(ids), self, precision)

    def initializer(self) -> Init:
        return _INITS[self.init](*self.values)


class Field(NamedTuple):
    """One column's bytes in a record. State that a record lacks reads as `initial`. A dropped column has no name."""

    name: str | None
    size: int
    initial: float = 0.0


class QuantizedSpec(NamedTuple):
    """What is particular to a table of quantized rows.

    Attributes:
        complete: Whether every row has a record, so that the recipe means nothing.
        content: Equal for tables that have the same rows, and None once they have been changed.
    """

    precision: str
    complete: bool
    content: str | None = None


def new_revision() -> str:
    return os.urandom(8).hex()


@dataclass(eq=False)
class StoredTable:
    """One table in a store.

    Attributes:
        number: The high bits of its keys.
        layouts: Every list of fields that it has had, the current one last. A record starts with its layout's index,
            so columns come and go without any record being rewritten.
        optimizer: The rule that its state and `step` belong to.
        ids: The description of its id map. In the entry that holds a map, the sizes of that map's arrays.
        mark: Random text that is replaced whenever a commit changes its rows. Older notes have none.
    """

    number: int
    rows: int
    init: InitSpec
    layouts: list[tuple[Field, ...]]
    optimizer: str | None = None
    step: int = 0
    quantized: QuantizedSpec | None = None
    ids: dict | None = None
    revision: str | None = dataclasses.field(default_factory=new_revision)

    @property
    def first_key(self) -> int:
        return self.number << ID_BITS

    @property
    def fields(self) -> tuple[Field, ...]:
        return self.layouts[-1]

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal for tables whose rows can be read together."""
        return self.fields, self.init.dim, self.init.dtype, self.quantized and self.quantized[:2]

    def lay_out(self, fields: tuple[Field, ...], afresh: frozenset[str] = frozenset()) -> None:
        """Makes `fields` current. What was written to other columns, or to those named in `afresh`, is dropped."""
        if fields != self.fields or any(field.name in afresh for field in fields):
            kept = {field[:2] for field in fields if field.name not in afresh}
            old = [tuple(f if f[:2] in kept else f._replace(name=None) for f in layout) for layout in self.layouts]
            self.layouts = [*old, fields]


def map_name(table: str) -> str:
    """The name of the entry that holds a table's id map."""
    return f"{table}\0ids"


def spans(fields: tuple[Field, ...]) -> dict[str, slice]:
    """Where each named field lies in a row."""
    result, start = {}, 0
    for field in fields:
        if field.name:
            result[field.name] = slice(start, start + field.size)
        start += field.size
    return result


def width_of(fields: tuple[Field, ...]) -> int:
    return sum(field.size for field in fields)


def fresh_state(fields: tuple[Field, ...]) -> np.ndarray:
    """The bytes that follow the weights in a new row."""
    state = fields[1:]
    return np.array([one.initial for one in state], np.float32).repeat([one.size // 4 for one in state]).view(np.uint8)


def packed(entry: StoredTable, ids: np.ndarray, columns: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Keys and records, from the bytes of rows in the table's first layout."""
    records = np.empty((len(ids), TAG + width_of(entry.layouts[0])), np.uint8)
    records[:, :TAG] = 0
    np.concatenate(columns, axis=1, out=records[:, TAG:])
    return ids + entry.first_key, records


def chunks(count: int, width: int) -> Iterator[slice]:
    """Cuts `count` rows of `width` bytes into pieces that bound the memory in flight."""
    size = max(1, _CHUNK_BYTES // max(width, 64))
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


class RowInitializer:
    """Makes first weights on the CPU, for any device: every back end gives them the same bits."""

    def __init__(self, recipes: Sequence[InitSpec]) -> None:
        self._tables, self._options = np.zeros(len(recipes), TABLE), np.zeros((len(recipes), 2))
        self._programs: list[Program] = []
        for number, (recipe, table) in enumerate(zip(recipes, self._tables, strict=True)):
            rule, self._options[number] = initializer(recipe.initializer())
            self._programs.append(rule.program(recipe.dtype))
            table["dim"], table["dtype"], table["key"] = recipe.dim, recipe.dtype, recipe.key
            table["first_id"], table["id_gap"] = recipe.first_id, recipe.id_step - 1
            table["options"] = self._options[number].ctypes.data
            table["strides"][0] = recipe.dim * DTYPES[recipe.dtype].itemsize

    def weights(self, numbers: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """The bytes of row `ids[i]` of recipe `numbers[i]`. The numbers do not fall, and their rows have one size."""
        from embank.kernels.cpu.update import fill  # which imports Numba

        counts = np.bincount(numbers)
        used = np.flatnonzero(counts)
        tables, starts = self._tables[used], prefix_sums(counts[used])[:-1]
        weights = np.empty((len(ids), tables["strides"][0, 0]), np.uint8)
        tables["rows"], tables["ids"] = counts[used], ids.ctypes.data + 8 * starts
        tables["columns"][:, 0] = weights.ctypes.data + starts * weights.shape[1]
        fill(tables, [self._programs[number] for number in used.tolist()])
        return weights


@lru_cache(1024)
def _initializer_of(spec: InitSpec, values: str) -> RowInitializer:
    """`values` tells -0.0 from 0.0, which compare equal."""
    return RowInitializer([spec])


def quantize_weights(weights: np.ndarray, recipe: InitSpec, precision: str) -> np.ndarray:
    """The quantized form of rows that `RowInitializer.weights` gave."""
    from embank.kernels.cpu.quantized import encode_rows  # which imports Numba

    code = PRECISIONS.index(precision)
    rows = np.empty((len(weights), row_bytes(recipe.dim, code)), np.uint8)
    if encode_rows(torch.from_numpy(weights).view(DTYPES[recipe.dtype]), code, torch.from_numpy(rows)):
        raise RangeError(f"{precision} cannot hold the rows that {recipe.initializer()} gives")
    return rows


def holders(parts: Mapping[str, Any]) -> list[int]:
    """The ranks that have a part."""
    return sorted({rank for ranks, _ in parts["tables"].values() for rank in ranks})


def part(store: Any, parts: Mapping[str, Any], rank: int) -> Any:
    return store.part(f"{parts['name']}-{rank}")


VERSION = 1
PARTS = "parts"  # in the note of a store whose rows are in parts, one for each rank
_MAX_STEP, _MAX_RANK = 2**62, 2**31
_OPTIONAL_TEXT = str, type(None)


def decode(note: bytes | None, store: object) -> dict[str, StoredTable]:
    if note is None:
        return {}
    try:
        contents = json.loads(note)
        if contents["version"] > VERSION or contents["noise"] > rng.VERSION:
            raise StoreError(f"{store} was written by a newer embank: upgrade it")
        marks = contents.get("marks", {})
        entries = {name: _entry(name, marks.get(name), **fields) for name, fields in contents["tables"].items()}
        _require(sorted(entry.number for entry in entries.values()) == list(range(len(entries))), "numbering")
        if PARTS in contents:
            _check_parts(**contents[PARTS])
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise StoreError(f"{store} does not hold embank's tables, or its note is damaged ({error!r})") from error
    return entries


def _entry(
    name: str,
    mark: Any,
    /,
    number: Any,
    rows: Any,
    recipe: Any,
    layouts: Any,
    optimizer: Any,
    step: Any,
    served: Any = None,
    ids: Any = None,
) -> StoredTable:
    served, layouts = None if served is None else QuantizedSpec(*served), [tuple(map(_field, one)) for one in layouts]
    entry = StoredTable(number, rows, InitSpec.decode(recipe), layouts, optimizer, step, served, ids, mark)
    _require(type(number) is int and _within(rows, 0, MAX_STORED_ROWS) and _within(step, 0, _MAX_STEP), "count")
    _require(isinstance(optimizer, _OPTIONAL_TEXT) and isinstance(mark, _OPTIONAL_TEXT), "name")
    _require(not served or (type(served.complete) is bool and isinstance(served.content, _OPTIONAL_TEXT)), "content")
    _check_layouts(entry)
    if name.endswith(map_name("")):
        sound = entry.init == InitSpec.zeros(MAP_RECORD // 4) and len(entry.fields) == 1 and not served
        _require(sound and all(_within(size, 0, rows * MAP_RECORD) for size in ids.values()), "id map")
    else:
        _require(ids is None or isinstance(ids["kind"], str), "id map")
    return entry


def _field(listed: Any) -> Field:
    name, size, initial = listed
    sound = isinstance(name, _OPTIONAL_TEXT) and _within(size, 1, 4 * MAX_DIM) and isinstance(initial, int | float)
    _require(sound, "field")
    return Field(name, size, float(initial))


def _check_layouts(entry: StoredTable) -> None:
    """The weights come first, state has a float32 for each row or element, and earlier layouts name no other field."""
    dim, (weight, *state) = entry.init.dim, entry.fields
    precision = PRECISIONS.index(entry.quantized.precision) if entry.quantized else entry.init.dtype
    _require(weight[:2] == (WEIGHT, row_bytes(dim, precision)) and not (entry.quantized and state), "layout")
    sizes = {field.name: field.size for field in entry.fields if field.name}
    _require(len(sizes) == len(entry.fields) and all(field.size in (4, 4 * dim) for field in state), "layout")
    _require(all(f.name is None or sizes[f.name] == f.size for layout in entry.layouts for f in layout), "layout")


def _check_parts(name: Any, tables: Any) -> None:
    """Their name and ranks become paths."""
    ranks = [rank for holders, _ in tables.values() for rank in holders]
    _require(name.isalnum() and all(_within(rank, 0, _MAX_RANK) for rank in ranks), "part")


def _within(value: Any, least: int, most: int) -> bool:
    return type(value) is int and least <= value <= most


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"an impossible {what}")


def encode(entries: dict[str, StoredTable]) -> bytes:
    tables = {
        name: {
            "number": entry.number,
            "rows": entry.rows,
            "recipe": entry.init.encode(),
            "layouts": [[[field.name, field.size, field.initial] for field in fields] for fields in entry.layouts],
            "optimizer": entry.optimizer,
            "step": entry.step,
            "served": entry.quantized
            and [entry.quantized.precision, entry.quantized.complete, entry.quantized.content],
            "ids": entry.ids,
        }
        for name, entry in entries.items()
    }
    marks = {name: entry.revision for name, entry in entries.items()}  # apart, where older releases pass over them
    return json.dumps({"version": VERSION, "noise": rng.VERSION, "tables": tables, "marks": marks}).encode()
