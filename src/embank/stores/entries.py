"""What a store knows of each table: how its records are laid out, and how its unwritten rows start."""

import dataclasses
import os
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np

from embank.init import Constant, Init, Normal, Uniform
from embank.kernels import noise
from embank.kernels.arrays import ID_BITS
from embank.table import DTYPES, Table

WEIGHT = "weight"
TAG = 4  # bytes before a record's fields: the index of its layout
MAP_RECORD = 1024  # bytes in each record of an id map
_INITS: dict[str, type[Init]] = {"Uniform": Uniform, "Normal": Normal, "Constant": Constant}
_CHUNK_BYTES = 16 << 20


class Recipe(NamedTuple):
    """All that decides the first weights of a table's rows."""

    key: int
    init: str
    values: tuple[float, ...]
    dim: int
    dtype: int  # an index into DTYPES
    first_id: int = 0  # as in `Table.numbering`
    id_step: int = 1

    @classmethod
    def of(cls, table: Table, seed: int) -> "Recipe":
        assert table.init
        kind = next(name for name, kind in _INITS.items() if isinstance(table.init, kind))
        values = tuple(map(float, astuple(table.init)))
        return cls(
            noise.table_key(seed, table.name), kind, values, table.dim, DTYPES.index(table.dtype), *table.numbering
        )

    @classmethod
    def zeros(cls, dim: int) -> "Recipe":
        return cls(0, "Constant", (0.0,), dim, 0)

    def listed(self) -> list:
        """The recipe as it is stored. Only a shard's has the last two fields."""
        return list(self[:-2] if self[-2:] == (0, 1) else self)

    def initializer(self) -> Init:
        return _INITS[self.init](*self.values)


class Field(NamedTuple):
    """One column's bytes in a record. State that a record lacks reads as `initial`. A dropped column has no name."""

    name: str | None
    size: int
    initial: float = 0.0


class Served(NamedTuple):
    """What is particular to a table of quantized rows.

    Attributes:
        complete: Whether every row has a record, so that the recipe means nothing.
        content: Equal for tables that have the same rows, and None once they have been changed.
    """

    precision: str
    complete: bool
    content: str | None = None


def new_mark() -> str:
    return os.urandom(8).hex()


@dataclass(eq=False)
class Entry:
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
    recipe: Recipe
    layouts: list[tuple[Field, ...]]
    optimizer: str | None = None
    step: int = 0
    served: Served | None = None
    ids: dict | None = None
    mark: str | None = dataclasses.field(default_factory=new_mark)

    @property
    def first_key(self) -> int:
        return self.number << ID_BITS

    @property
    def fields(self) -> tuple[Field, ...]:
        return self.layouts[-1]

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal for tables whose rows can be read together."""
        return self.fields, self.recipe.dim, self.recipe.dtype, self.served and self.served[:2]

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


def packed(entry: Entry, ids: np.ndarray, columns: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Keys and records, from the bytes of rows in the table's first layout."""
    records = np.empty((len(ids), TAG + width_of(entry.layouts[0])), np.uint8)
    records[:, :TAG] = 0
    np.concatenate(columns, axis=1, out=records[:, TAG:])
    return ids + entry.first_key, records


def chunks(count: int, width: int) -> Iterator[slice]:
    """Cuts `count` rows of `width` bytes into pieces that bound the memory in flight."""
    size = max(1, _CHUNK_BYTES // max(width, 64))
    return (slice(start, min(start + size, count)) for start in range(0, count, size))
