"""A store's metadata: its tables, the layout of their records, and the initial values of rows never written.

A record is one row's bytes: a tag, then the weights, then the optimizer's state. Its key has the table's number in the
high bits and the row's id in the low ones. The metadata is JSON, and is committed with the records as their "note".
"""

import copy
import dataclasses
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from embank.errors import RangeError, StoreError
from embank.init import Constant, FromFile, Init, Normal, Uniform
from embank.kernels import cpu, rng
from embank.kernels.arrays import ID_BITS, TABLE
from embank.kernels.precisions import PRECISIONS, row_bytes
from embank.kernels.rules import Program, initializer
from embank.stores.pretrained import PretrainedFile, pinned
from embank.table import DTYPES, MAX_DIM, MAX_STORED_ROWS, Table

VERSION = 2  # the newest that is read. It adds pretrained files, and only a note that names one has it
PARTS = "parts"  # a key in the metadata of a store whose rows are in parts, one for each rank
WEIGHT = "weight"
TAG = 4  # bytes before a record's fields: the index of its layout
MAP_RECORD = 1024  # bytes in each record of an id map
_INITS: dict[str, type[Init]] = {"Uniform": Uniform, "Normal": Normal, "Constant": Constant}
_CHUNK_BYTES = 16 << 20
_MAX_STEP, _MAX_RANK = 2**62, 2**31
_OPTIONAL_TEXT = str, type(None)
_TABLE_KEYS = {"number", "rows", "recipe", "layouts", "optimizer", "step", "served", "ids"}


class InitSpec(NamedTuple):
    """A table's initializer and random key. They give any row's initial weights, so only written rows are stored."""

    key: int  # of the counter-based random numbers
    init: str  # the name of a class in `embank.init`
    values: tuple[float, ...]
    dim: int
    dtype: int  # an index into DTYPES
    first_id: int = 0  # as in `Table.numbering`
    id_step: int = 1
    file: PretrainedFile | None = None  # gives the rows that it has, and `init` the others

    @classmethod
    def of(cls, table: Table, seed: int, key: int | None = None) -> "InitSpec":
        init, file = pinned(table).init, None
        if isinstance(init, FromFile):
            file, init = copy.copy(init.file), init.others  # so that a declaration keeps no file open
        assert init
        kind = next(name for name, kind in _INITS.items() if isinstance(init, kind))
        values = tuple(map(float, init.values))
        key = rng.table_key(seed, table.name) if key is None else key
        return cls(key, kind, values, table.dim, DTYPES.index(table.dtype), *table.numbering, file)

    @classmethod
    def zeros(cls, dim: int) -> "InitSpec":
        return cls(0, "Constant", (0.0,), dim, 0)

    def encode(self) -> list[Any]:
        """Its stored form, a JSON list. It ends with the numbering only for a shard or a file, and then with that."""
        more: list[Any] = [self.first_id, self.id_step, *([self.file.encode()] if self.file else [])]
        return [self.key, self.init, self.values, self.dim, self.dtype, *([] if more == [0, 1] else more)]

    @classmethod
    def decode(cls, listed: Any) -> "InitSpec":
        """The inverse of `encode`. It raises ValueError, TypeError, LookupError or OverflowError for nonsense."""
        key, name, values, dim, dtype, *more = listed
        spec = cls(key, name, tuple(map(float, values)), dim, dtype, *more)
        spec = spec._replace(file=PretrainedFile.decode(more[2])) if more[2:] else spec
        _require(_within(key, -(2**63), 2**63 - 1) and _within(dim, 1, MAX_DIM) and _within(dtype, 0, 2), "recipe")
        _require(_within(spec.first_id, 0, MAX_STORED_ROWS) and _within(spec.id_step, 1, MAX_STORED_ROWS), "recipe")
        _require(spec.initializer().values == spec.values, "recipe")
        return spec

    def weights(self, ids: np.ndarray) -> np.ndarray:
        """The initial weights of these int64 ids, as a uint8 matrix with a row for each."""
        if not len(ids):
            return np.empty((0, self.dim * DTYPES[self.dtype].itemsize), np.uint8)
        ids = np.ascontiguousarray(ids, np.int64)
        initializer = RowInitializer([self]) if self.file else _initializer_of(self, repr(self.values))
        return initializer.weights(np.zeros_like(ids), ids)

    def quantized(self, ids: np.ndarray, precision: str) -> np.ndarray:
        """`weights`, quantized to `precision`."""
        return quantize_weights(self.weights(ids), self, precision)

    def initializer(self) -> Init:
        return _INITS[self.init](*self.values)

    def other_file(self, held: "InitSpec") -> str | None:
        """If it has a file, and `held` does not take its rows from the same one: why not."""
        if self.file and not held.file:
            return f"it did not start from {self.file.path}"
        if self.file and held.file and (difference := held.file.difference(self.file)):
            return f"it started from {held.file.path}, and {difference}"
        return None


class Field(NamedTuple):
    """One column's bytes in a record. State that a record lacks reads as `initial`. A dropped column has no name."""

    name: str | None
    size: int
    initial: float = 0.0


class QuantizedSpec(NamedTuple):
    """How a stored table is quantized.

    Attributes:
        complete: Whether every row has a record, so that its `InitSpec` is not used.
        content: A fingerprint. It is equal for tables that have the same rows, and None once they have been changed.
    """

    precision: str
    complete: bool
    content: str | None = None


class Joint(NamedTuple):
    """A commit's place among those of a model's other stores.

    Attributes:
        stamp: Text that tells the commit from all others.
        awaited: The stamps from which other stores had yet to commit.
    """

    stamp: str
    awaited: list[str]


def new_revision() -> str:
    return os.urandom(8).hex()


@dataclass(eq=False)
class StoredTable:
    """One table's metadata in a store.

    Attributes:
        number: The high bits of its keys.
        layouts: Every list of fields that it has had, the current one last. A record starts with its layout's index,
            so columns come and go without any record being rewritten.
        optimizer: The rule that its state and `step` belong to.
        ids: The description of its id map. For the table that holds a map, the sizes of that map's arrays.
        revision: Random text that is replaced whenever a commit changes its rows. Older stores have none.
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
    """The name of the stored table that holds a table's id map."""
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
    """The initial optimizer state of one row, as the bytes that follow its weights."""
    state = fields[1:]
    return np.array([one.initial for one in state], np.float32).repeat([one.size // 4 for one in state]).view(np.uint8)


def chunks(count: int, width: int) -> Iterator[slice]:
    """Cuts `count` rows of `width` bytes into pieces that bound the memory in flight."""
    size = max(1, _CHUNK_BYTES // max(width, 64))
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


class RowInitializer:
    """Computes initial weights for several tables in one kernel. It runs on the CPU, and a GPU gives the same bits."""

    def __init__(self, specs: Sequence[InitSpec]) -> None:
        self._tables, self._options = np.zeros(len(specs), TABLE), np.zeros((len(specs), 2))
        self._programs: list[Program] = []
        self._with_files = {number: spec for number, spec in enumerate(specs) if spec.file}
        for number, (spec, table) in enumerate(zip(specs, self._tables, strict=True)):
            rule, self._options[number] = initializer(spec.initializer())
            self._programs.append(rule.program(spec.dtype))
            table["dim"], table["dtype"], table["key"] = spec.dim, spec.dtype, spec.key
            table["first_id"], table["id_gap"] = spec.first_id, spec.id_step - 1
            table["options"] = self._options[number].ctypes.data
            table["strides"][0] = spec.dim * DTYPES[spec.dtype].itemsize

    def weights(self, numbers: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """The bytes of row `ids[i]` of spec `numbers[i]`. `numbers` is sorted, and its rows have one size."""
        pieces = []  # positions, and the rows that a file has for them
        for number, spec in self._with_files.items():
            first, end = numbers.searchsorted([number, number + 1]).tolist()
            if spec.file and first < end:
                rows = spec.first_id + spec.id_step * ids[first:end]
                if len(at := np.flatnonzero((rows >= 0) & (rows < spec.file.open().rows))):
                    pieces.append((first + at, spec.file.weights(rows[at], spec.dim, spec.dtype)))
        if pieces and len(pieces[0][0]) == len(ids):
            return pieces[0][1]
        weights = self._drawn(numbers, ids)
        for at, values in pieces:
            cpu.copy_rows(weights, at, values, None)
        return weights

    def _drawn(self, numbers: np.ndarray, ids: np.ndarray) -> np.ndarray:
        counts = np.bincount(numbers)
        used = np.flatnonzero(counts)
        tables, starts = self._tables[used], np.searchsorted(numbers, used)
        weights = np.empty((len(ids), tables["strides"][0, 0]), np.uint8)
        tables["rows"], tables["ids"] = counts[used], ids.ctypes.data + 8 * starts
        tables["columns"][:, 0] = weights.ctypes.data + starts * weights.shape[1]
        cpu.fill(tables, [self._programs[number] for number in used.tolist()])
        return weights


@lru_cache(1024)
def _initializer_of(spec: InitSpec, values: str) -> RowInitializer:
    """`values` tells -0.0 from 0.0, which compare equal."""
    return RowInitializer([spec])


def quantize_weights(weights: np.ndarray, spec: InitSpec, precision: str) -> np.ndarray:
    """Quantizes the rows that `RowInitializer.weights` gave."""
    code = PRECISIONS.index(precision)
    rows = np.empty((len(weights), row_bytes(spec.dim, code)), np.uint8)
    if cpu.encode_rows(torch.from_numpy(weights).view(DTYPES[spec.dtype]), code, torch.from_numpy(rows)):
        source = spec.file.path if spec.file else spec.initializer()
        raise RangeError(f"{precision} cannot hold the rows that {source} gives")
    return rows


def ranks_with_parts(parts: Mapping[str, Any]) -> list[int]:
    """The ranks that have a part of a sharded store. `parts` is the value of `PARTS` in its metadata."""
    return sorted({rank for ranks, _ in parts["tables"].values() for rank in ranks})


def part(store: Any, parts: Mapping[str, Any], rank: int) -> Any:
    """The store that is one rank's part of `store`."""
    return store.part(f"{parts['name']}-{rank}")


def encode(tables: Mapping[str, StoredTable], joint: Joint | None = None) -> bytes:
    """The metadata to commit with a store's records."""
    contents: dict[str, Any] = {
        "version": 2 if any(table.init.file for table in tables.values()) else 1,
        "noise": rng.VERSION,
        "tables": {name: _encode_table(table) for name, table in tables.items()},
        "marks": {name: table.revision for name, table in tables.items()},  # apart, so that older releases skip them
    }
    if joint:
        contents["joint"] = {"stamp": joint.stamp, "awaited": joint.awaited}
    return json.dumps(contents).encode()


def joint_of(note: bytes | None, names: Iterable[str]) -> Joint:
    """That of a note which `decode` accepts, or of a new store for the tables `names`."""
    contents = json.loads(note or encode({}))
    if "joint" in contents:
        return Joint(contents["joint"]["stamp"], contents["joint"]["awaited"])
    return Joint(xxhash.xxh3_64_hexdigest(note if note and contents["tables"] else ascii(sorted(names)).encode()), [])


def decode(text: bytes | None, store: object) -> dict[str, StoredTable]:
    """The inverse of `encode`. It checks every field, since kernels address memory by them. Errors name `store`."""
    if text is None:
        return {}
    try:
        contents = json.loads(text)
        if contents["version"] > VERSION or contents["noise"] > rng.VERSION:
            raise StoreError(f"{store} was written by a newer embank: upgrade it")
        revisions = contents.get("marks", {})
        tables = {name: _decode_table(name, one, revisions.get(name)) for name, one in contents["tables"].items()}
        _require(sorted(table.number for table in tables.values()) == list(range(len(tables))), "numbering")
        if PARTS in contents:
            _check_parts(contents[PARTS])
        if "joint" in contents:
            stamps = [contents["joint"]["stamp"]] + contents["joint"]["awaited"]
            _require(all(isinstance(stamp, str) for stamp in stamps), "stamp")
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise StoreError(f"{store} does not hold embank's tables, or its note is damaged ({error!r})") from error
    return tables


def _encode_table(table: StoredTable) -> dict[str, Any]:
    quantized = table.quantized
    return {
        "number": table.number,
        "rows": table.rows,
        "recipe": table.init.encode(),
        "layouts": [[[field.name, field.size, field.initial] for field in layout] for layout in table.layouts],
        "optimizer": table.optimizer,
        "step": table.step,
        "served": quantized and [quantized.precision, quantized.complete, quantized.content],
        "ids": table.ids,
    }


def _decode_table(name: str, stored: Any, revision: Any) -> StoredTable:
    _require(stored.keys() <= _TABLE_KEYS, "key")
    table = StoredTable(
        number=stored["number"],
        rows=stored["rows"],
        init=InitSpec.decode(stored["recipe"]),
        layouts=[tuple(map(_decode_field, layout)) for layout in stored["layouts"]],
        optimizer=stored["optimizer"],
        step=stored["step"],
        quantized=None if stored.get("served") is None else _decode_quantized(*stored["served"]),
        ids=stored.get("ids"),
        revision=revision,
    )
    _require(type(table.number) is int and _within(table.rows, 0, MAX_STORED_ROWS), "count")
    _require(_within(table.step, 0, _MAX_STEP), "count")
    _require(isinstance(table.optimizer, _OPTIONAL_TEXT) and isinstance(revision, _OPTIONAL_TEXT), "name")
    _check_layouts(table)
    if name.endswith(map_name("")):
        plain = table.init == InitSpec.zeros(MAP_RECORD // 4) and len(table.fields) == 1 and not table.quantized
        _require(plain and all(_within(size, 0, table.rows * MAP_RECORD) for size in stored["ids"].values()), "id map")
    else:
        _require(table.ids is None or isinstance(table.ids["kind"], str), "id map")
    return table


def _decode_quantized(precision: Any, complete: Any, content: Any = None) -> QuantizedSpec:
    _require(type(complete) is bool and isinstance(content, _OPTIONAL_TEXT), "content")
    return QuantizedSpec(precision, complete, content)


def _decode_field(listed: Any) -> Field:
    name, size, initial = listed
    valid = isinstance(name, _OPTIONAL_TEXT) and _within(size, 1, 4 * MAX_DIM) and isinstance(initial, int | float)
    _require(valid, "field")
    return Field(name, size, float(initial))


def _check_layouts(table: StoredTable) -> None:
    """The weights come first, state has a float32 for each row or element, and earlier layouts name no other field."""
    dim, (weight, *state) = table.init.dim, table.fields
    precision = PRECISIONS.index(table.quantized.precision) if table.quantized else table.init.dtype
    _require(weight[:2] == (WEIGHT, row_bytes(dim, precision)) and not (table.quantized and state), "layout")
    sizes = {field.name: field.size for field in table.fields if field.name}
    _require(len(sizes) == len(table.fields) and all(field.size in (4, 4 * dim) for field in state), "layout")
    _require(all(f.name is None or sizes[f.name] == f.size for layout in table.layouts for f in layout), "layout")


def _check_parts(parts: Any) -> None:
    """Their name and ranks become paths."""
    _require(parts.keys() == {"name", "tables"} and parts["name"].isalnum(), "part")
    _require(all(_within(rank, 0, _MAX_RANK) for ranks, _ in parts["tables"].values() for rank in ranks), "part")


def _within(value: Any, least: int, most: int) -> bool:
    return type(value) is int and least <= value <= most


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"an impossible {what}")
