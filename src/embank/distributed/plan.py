"""`Plan`: which ranks have the shards of which tables."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Final, Literal

import numpy as np

from embank._util.communicator import MAX_RANKS
from embank.errors import ConfigError
from embank.ids import Hashed
from embank.table import Table
from embank.tables.storage import has_external_store

_FAIR = 1.15  # the most that a rank may have of memory, storage or load, against the mean
_NEGLIGIBLE = 64 << 20  # bytes on a rank that are not worth dividing a table for

REPLICATED: Final = "replicated"

ShardRanks = int | Iterable[int] | Literal["replicated"]
Place = tuple[int, ...] | Literal["replicated"]


class Plan(Mapping[str, Place]):
    """Each table's ranks, by name. One rank holds a table whole, and several share its rows. Print it to see why.

    It balances memory, stored bytes and lookup load, and divides a table only where whole ones cannot do that.

    Args:
        ranks: How many there are.
        fixed: The rank, or ranks, of the tables that you place yourself. The others are fitted around them.
            `"replicated"` gives every rank a copy of a table, so that its ids and vectors need not travel.
        lengths: The usual number of ids per sample, for features where that is not 1.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        ranks: int,
        fixed: Mapping[str, ShardRanks] | None = None,
        *,
        lengths: Mapping[str, float] | None = None,
    ) -> None:
        self._tables, self.ranks, fixed, lengths = list(tables), ranks, fixed or {}, lengths or {}
        if type(ranks) is not int or not 1 <= ranks <= MAX_RANKS:
            raise ConfigError(f"ranks must be an integer from 1 to {MAX_RANKS:,}, not {ranks!r}")
        _check_names("the plan", fixed, [table.name for table in self._tables])
        _check_names("lengths", lengths, [feature for table in self._tables for feature in table.poolings])
        if not all(isinstance(length, int | float) and 0 <= length < math.inf for length in lengths.values()):
            raise ConfigError(f"lengths must be numbers from 0, not {dict(lengths)}")
        self._costs = np.array([_costs(table, lengths) for table in self._tables], float).reshape(-1, 3)
        given = {n: self._checked(t, fixed[t.name]) for n, t in enumerate(self._tables) if t.name in fixed}
        self._replicated = {name for name, place in fixed.items() if isinstance(place, str)}
        self._costs[[table.name in self._replicated for table in self._tables], 0] *= ranks
        self._shard_ranks = {self._tables[n].name: ranks for n, ranks in sorted(self._balance(given).items())}

    def __getitem__(self, name: str) -> Place:
        return REPLICATED if name in self._replicated else self._shard_ranks[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._shard_ranks)

    def __len__(self) -> int:
        return len(self._shard_ranks)

    def __repr__(self) -> str:
        return f"Plan({dict(self)})"

    def __str__(self) -> str:
        totals, tables = np.zeros((self.ranks, 3)), [("table", "rows", "dim", "ranks")]
        for table, costs in zip(self._tables, self._costs, strict=True):
            shard_ranks = self._shard_ranks[table.name]
            totals[list(shard_ranks)] += costs / len(shard_ranks)
            where = "all" if len(shard_ranks) == self.ranks > 2 else ", ".join(map(str, shard_ranks))
            tables.append(
                (table.name, f"{table.rows:,}", str(table.dim), REPLICATED if table.name in self._replicated else where)
            )
        ranks = [("rank", "memory", "stored", "load")]
        for rank, (memory, stored, load) in enumerate(totals):
            sizes = (f"{size / 2**20:,.1f} MiB" for size in (memory, stored))
            ranks.append((str(rank), *sizes, f"{load / totals[:, 2].sum():.0%}"))  # type: ignore[arg-type]
        return f"{_columns(tables)}\n\n{_columns(ranks)}"

    def _checked(self, table: Table, given: ShardRanks) -> tuple[int, ...]:
        if isinstance(given, str) and given == REPLICATED:
            if table.storage is not None or not isinstance(table.ids, Hashed | None):
                raise ConfigError(f"table {table.name!r} cannot be replicated: it has a storage, or a map that learns")
            return tuple(range(self.ranks))
        shard_ranks = list(given) if isinstance(given, Iterable) else [given]
        if not shard_ranks or any(type(rank) is not int or not 0 <= rank < self.ranks for rank in shard_ranks):
            raise ConfigError(
                f"table {table.name!r} needs {REPLICATED!r} or ranks from 0 to {self.ranks - 1}, not {given!r}"
            )
        if len(set(shard_ranks)) < len(shard_ranks):
            raise ConfigError(f"table {table.name!r} has a rank twice: {given!r}")
        if len(shard_ranks) > _most_shards(table):
            raise ConfigError(f"table {table.name!r} has too few rows or ids for {len(shard_ranks)} ranks")
        return tuple(sorted(shard_ranks))

    def _balance(self, given: dict[int, tuple[int, ...]]) -> dict[int, tuple[int, ...]]:
        """Divides the table that weighs most on each overloaded rank again and again, and keeps the best plan."""
        fair = self._costs.sum(0) / self.ranks + [_NEGLIGIBLE, _NEGLIGIBLE, 0]
        shares = self._costs / fair
        limits = [min(self.ranks, _most_shards(table)) for table in self._tables]
        counts = {n: min(limits[n], math.ceil(shares[n].max() / _FAIR)) for n in range(len(limits)) if n not in given}
        best: tuple[float, dict[int, tuple[int, ...]]] = math.inf, given
        while True:
            placed, totals = self._place(shares, given, counts)
            if totals.max() < best[0] - 0.02:
                best = totals.max(), placed
            kinds, overloaded = totals.argmax(1), totals.max(1) > _FAIR
            heaviest: dict[int, tuple[float, int]] = {}  # a weight and its table, by rank
            for table in (n for n in counts if counts[n] < limits[n]):
                for rank in placed[table]:
                    if overloaded[rank] and (weight := shares[table, kinds[rank]] / counts[table]):
                        heaviest[rank] = max(heaviest.get(rank, (0, 0)), (weight, table))
            if totals.max(1).argmax() not in heaviest:
                return best[1]
            for table in {table for _, table in heaviest.values()}:
                counts[table] = min(limits[table], 2 * counts[table])

    def _place(
        self, shares: np.ndarray, given: dict[int, tuple[int, ...]], counts: dict[int, int]
    ) -> tuple[dict[int, tuple[int, ...]], np.ndarray]:
        """The largest shards go first, each to the rank that has least of what it needs."""
        placed, totals = dict(given), np.zeros((self.ranks, 3))
        for table in [*given, *sorted(counts, key=lambda n: -shares[n].max() / counts[n])]:
            if table not in given:
                emptiest = (totals @ shares[table]).argsort(kind="stable")
                placed[table] = tuple(sorted(emptiest[: counts[table]].tolist()))
            totals[list(placed[table])] += shares[table] / len(placed[table])
        return placed, totals


def _costs(table: Table, lengths: Mapping[str, float]) -> tuple[float, float, float]:
    """Bytes in memory, bytes in a store, and the elements that a sample reads and sends."""
    size, stored = table.rows * table.dim * table.dtype.itemsize, has_external_store(table)
    load = table.dim * sum(lengths.get(feature, 1) + 1 for feature in table.poolings)
    return size * (not stored), size * stored, load


def _most_shards(table: Table) -> int:
    return min(table.rows, table.id_limit or table.rows)


def _check_names(what: str, given: object, names: Sequence[str]) -> None:
    if not isinstance(given, Mapping):
        raise ConfigError(f"{what} must be a dict by name, not {type(given).__name__}")
    if unknown := sorted(given.keys() - set(names), key=str):
        raise ConfigError(f"{what} names {unknown}, but there are only {list(names)}")


def _columns(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines)
