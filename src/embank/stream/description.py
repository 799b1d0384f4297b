"""What a snapshot says of its run's tables."""

import json
from typing import Any, NamedTuple

import numpy as np

from embank.checkpoint.values import MALFORMED
from embank.engine.ranks import MAX_RANKS
from embank.errors import ConfigError
from embank.formats.tensor_file import TABLE_DTYPES, dtype_name
from embank.ids import Hashed
from embank.ids.declarations import declaration_of
from embank.kernels import rng
from embank.serving.codec import width_of
from embank.serving.reader import Settings
from embank.stores.metadata import InitSpec
from embank.stream.message import Block, DamagedError
from embank.table import Table


class Streamed(NamedTuple):
    """One table, as a replica needs to know it.

    Attributes:
        start: For a table in a store, the recipe for rows that were never written. A snapshot leaves those out.
        ids: Its id map's description, if it has one.
    """

    name: str
    rows: int
    dim: int
    features: dict[str, Any]
    precision: str
    start: InitSpec | None = None
    ids: dict[str, Any] | None = None

    @property
    def owned(self) -> bool:
        """Whether its rows pass from id to id, as with `Pruned` and `Dynamic`. Then each is sent with its id."""
        return self.ids is not None and self.ids.get("kind") != Hashed.kind

    @property
    def is_sent_whole(self) -> bool:
        """Whether a snapshot has every one of its rows."""
        return self.start is None and not self.owned

    @property
    def declared(self) -> Table:
        ids = None if self.ids is None else declaration_of(self.ids)
        return Table(self.name, self.rows, self.dim, features=dict(self.features), ids=ids)

    @property
    def width(self) -> int:
        return width_of(self.dim, self.precision)


class Description(NamedTuple):
    """A run's tables at their full size. A sharded trainer has `parts` logs, each with one rank's rows of them."""

    tables: list[Streamed]
    settings: Settings
    parts: int = 1

    def joined(self, other: "Description") -> "Description":
        """Adds the recipes from another rank's description. A rank knows `start` only for tables that it holds."""
        if [t._replace(start=None) for t in self.tables] != [t._replace(start=None) for t in other.tables]:
            raise DamagedError("the log's parts describe different tables")
        pairs = zip(self.tables, other.tables, strict=True)
        return self._replace(tables=[own._replace(start=own.start or its.start) for own, its in pairs])

    def render(self) -> np.ndarray:
        settings = {
            "strict": self.settings.strict,
            "output_dtype": dtype_name(self.settings.output_dtype),
            "joined": self.settings.joined,
        }
        tables = [
            {
                "name": table.name,
                "rows": table.rows,
                "dim": table.dim,
                "features": table.features,
                "precision": table.precision,
                "start": table.start and table.start.encode(),
                "ids": table.ids,
            }
            for table in self.tables
        ]
        contents = {"tables": tables, "noise": rng.VERSION, **settings}
        contents |= {"parts": self.parts} if self.parts > 1 else {}
        return np.frombuffer(json.dumps(contents).encode(), np.uint8)

    @classmethod
    def parse(cls, data: np.ndarray) -> "Description":
        try:
            contents = json.loads(data.tobytes())
            tables = [_checked(Streamed(**fields)) for fields in contents["tables"]]
            if not tables:
                raise ValueError("no tables")
            settings = Settings(
                bool(contents["strict"]), TABLE_DTYPES[contents["output_dtype"]], bool(contents["joined"])
            )
            generator, parts = contents["noise"], contents.get("parts", 1)
            if type(parts) is not int or not 1 <= parts <= MAX_RANKS:
                raise ValueError("an impossible number of parts")
        except (*MALFORMED, AttributeError, ConfigError) as error:
            raise DamagedError(f"its description is malformed ({error!r})") from error
        if generator != rng.VERSION and any(table.start for table in tables):
            raise DamagedError("its unwritten rows need another version of embank's random numbers")
        return cls(tables, settings, parts)

    def check(self, blocks: list[Block]) -> None:
        """Refuses blocks that do not fit their tables."""
        floors: dict[int, int] = {}  # by table: its rows ascend from block to block too
        for number, rows, values, owners, deletes in blocks:
            if number >= len(self.tables):
                raise DamagedError(f"it changes table {number}, and there are {len(self.tables)}")
            table, mapped, floor = self.tables[number], owners is not None, floors.get(number, 0)
            if values.shape[1] != table.width or mapped != table.owned or (len(deletes) and not mapped):
                raise DamagedError(f"its rows are not those of table {table.name!r}")
            id_space = table.ids and table.ids["id_space"]
            if id_space and owners is not None and ((owners < 0) | (owners >= id_space)).any():
                raise DamagedError(f"it gives a row to an id outside table {table.name!r}")
            if len(deletes) and np.isin(deletes, rows, assume_unique=True).any():
                raise DamagedError(f"it both changes and deletes a row of table {table.name!r}")
            for listed in filter(len, (rows, deletes)):
                if not (listed[0] >= floor and listed[-1] < table.rows and (listed[1:] > listed[:-1]).all()):
                    raise DamagedError(f"its rows are out of order, or outside table {table.name!r}")
                floors[number] = max(floors.get(number, 0), int(listed[-1]) + 1)


def _checked(table: Streamed) -> Streamed:
    ids = table.declared.ids
    if not table.width or table.ids != (ids and ids.describe(table.rows)) or (table.owned and table.start):
        raise ValueError(f"table {table.name!r} is impossible")
    if table.start is None:
        return table
    if (recipe := InitSpec.decode(table.start)).dim != table.dim:
        raise ValueError(f"table {table.name!r} has an impossible start")
    return table._replace(start=recipe)
