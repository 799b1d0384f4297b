"""What the indexes that change in training share: eviction sweeps, the list of rows for new ids, and saved state."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank.errors import UsageError
from embank.ids.index import IdIndex, State
from embank.kernels.arrays import MOST_USES

NEW_ROW, UNUSED_ROW = -1, -2  # from `reshard`, in place of a saved row: one that starts afresh, and one without an id

# For a saved shard's number and some of its ids: which of them belong to the new shard, and their ids there.
Localize = Callable[[int, Tensor], tuple[Tensor, Tensor]]

_MAX_OVERDUE = 8  # steps that a sweep waits for a backward pass, which may never come
_TRAFFIC = ("seen", "found", "refused")
_DIGIT = 1 << 16


@dataclass(frozen=True)
class IdStats:
    """The size of one id map, and its totals since training began.

    Attributes:
        used: Rows that an id has.
        moved: How often a row was taken from an id, by pruning or eviction.
        seen: Occurrences of ids that training has counted.
        found: Those of them that had a row.
        refused: Those that were due a row, but found all rows in use by their own step.
        bytes: The map's own memory.
    """

    rows: int
    used: int
    moved: int
    seen: int
    found: int
    refused: int
    bytes: int

    @property
    def coverage(self) -> float:
        """The share of traffic that had a row."""
        return self.found / self.seen if self.seen else 1.0


@dataclass
class Progress:
    """The counters that the host keeps for an index, to schedule its sweeps.

    Attributes:
        steps: Those that followed a training forward pass.
        observed: 1 if there was such a forward pass since the last step.
        awaited: Training forward passes whose backward pass has not come.
        overdue: For how many steps a sweep has been due, the latest included.
        evicted: How often a row was taken from an id. Kernels add theirs to the `MAP` record instead.
        orphaned: 1 if the rows are in a store that could not give their index back.
    """

    steps: int = 0
    observed: int = 0
    awaited: int = 0
    overdue: int = 0
    evicted: int = 0
    orphaned: int = 0

    def encode(self, traffic: Sequence[int]) -> list[int]:
        """The saved array "counters". The totals of `_TRAFFIC` come last."""
        return [self.steps, self.observed, self.awaited, self.overdue, self.evicted, self.orphaned, *traffic]

    @classmethod
    def decode(cls, counters: Tensor) -> tuple["Progress", list[int]]:
        steps, observed, awaited, overdue, evicted, orphaned, *traffic = counters.tolist()
        progress = cls(
            steps=steps, observed=observed, awaited=awaited, overdue=overdue, evicted=evicted, orphaned=orphaned
        )
        return progress, traffic


class TrainableIdIndex(IdIndex):
    """An index that counts the ids of training batches, and at intervals evicts cold ones in a sweep.

    Rows that get a new id are listed, so that the table can give them that id's first values.

    Attributes:
        admits: Whether a forward pass gives rows to new ids. If not, only sweeps do.
        optional: The arrays of its state that only some options need.
    """

    admits, optional = False, frozenset[str]()
    _progress: Progress
    _listed: Tensor

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._listed.nbytes

    @property
    def is_orphaned(self) -> bool:
        """Whether it stands in for an index that a store has lost, so that its table's rows cannot be used."""
        return bool(self._progress.orphaned)

    @property
    def has_observed(self) -> bool:
        """Whether there was a training forward pass since the last step."""
        return bool(self._progress.observed)

    def orphan(self) -> None:
        self._progress.orphaned = 1

    def is_counting(self) -> bool:
        """Whether the ids of the coming step are counted."""
        return True

    def on_forward(self, ids: int) -> None:
        """Precedes a training forward pass of at most this many ids."""
        self._progress.observed = 1
        self._progress.awaited += 1

    def may_evict(self, ids: int) -> bool:
        """False if that forward pass is sure to take no row from an id. It does not wait for a GPU."""
        return False

    def on_backward(self) -> None:
        self._progress.awaited = max(0, self._progress.awaited - 1)

    def on_step(self) -> bool:
        """Counts a step, and returns whether to `sweep` now."""
        progress = self._progress
        progress.steps += progress.observed
        if progress.overdue or (progress.observed and self._sweeps_after(progress.steps)):
            progress.overdue += 1
        progress.observed = 0
        if progress.overdue > _MAX_OVERDUE:
            progress.awaited = 0
        return progress.overdue > 0 and not progress.awaited

    def sweep(self) -> Tensor:
        """Evicts cold ids, and returns the rows that they had. Every listed row must have been initialized."""
        rows = self._sweep()
        self._progress.overdue = 0
        self._progress.evicted += len(rows)
        return rows

    def admit(self, ids: Tensor, table: str) -> None:
        """If it `admits`: gives rows to `ids`, which have none, however rarely they were seen. It is all or none."""
        raise NotImplementedError

    def delete(self, ids: Tensor) -> None:
        """Takes the rows and counts of distinct `ids`. Every listed row must have been initialized and stepped."""
        raise NotImplementedError

    def uninitialized_rows(self) -> Tensor:
        """The rows that have a new id, but not yet its first values. It waits for a GPU."""
        return self._listed_between("initialized", "taken")

    def unstepped_rows(self) -> Tensor:
        """The rows that were given or taken since the last step. It waits for a GPU."""
        return self._listed_between("stepped", "taken", "freed")

    def mark_initialized(self) -> None:
        self._set(initialized=self._get("taken")[0])

    def end_sweep(self) -> None:
        """Call it once the rows that a sweep has listed have their first values."""

    def stats(self) -> IdStats:
        seen, found, refused = self._get(*_TRAFFIC)
        return IdStats(self.rows, self._used(), self._evicted(), seen, found, refused, self.nbytes)

    def assign(self, rows: Any, ids: Any, used: Any) -> None:
        raise UsageError("an id map that is trained chooses the id of each row itself")

    def state(self) -> dict[str, Tensor]:
        counters = replace(self._progress, evicted=self._evicted()).encode(self._get(*_TRAFFIC))
        return {**self._saved(), "counters": torch.tensor(counters, device=self.device)}

    def flaw_in(self, state: State) -> str | None:
        least, most = state["counters"].aminmax()
        return "it has a negative or impossible counter" if least < 0 or most >= 2**62 else None

    def load(self, state: State) -> None:
        if not self._backend:
            return
        for name, array in self._saved().items():
            array.copy_(state[name]) if name in state else array.zero_()
        self._begin(*Progress.decode(state["counters"]))

    def reset(self) -> None:
        for array in self._saved().values():
            array.zero_()
        self._assign_first_rows()
        self._begin(Progress(), [0] * len(_TRAFFIC))

    def reshard(
        self, saved: Iterable[State], localize: Localize, share: Callable[[int], int]
    ) -> tuple[np.ndarray, State, np.ndarray]:
        """Makes this shard's state from those of a table that was saved in another number of shards.

        Rows go with their ids. If more ids come than it has rows, the coldest are left out, so `load` resizes it first.

        Args:
            share: Gives this shard's part of a total.

        Returns:
            For each of its rows the saved one to take, counted through all saved shards; the state to `load`; and
            each row's id.
        """
        counters: list[Tensor] = []

        def numbered() -> Iterator[tuple[int, State]]:  # one saved shard at a time is in memory
            for shard, state in enumerate(saved):
                counters.append(state["counters"])
                yield shard, state

        state = {name: torch.zeros_like(array, device="cpu") for name, array in self._saved().items()}
        kept = self._reshard(numbered(), localize, state)
        sources = np.full(self.rows, UNUSED_ROW)
        sources[: len(kept)] = kept.numpy()
        progress, _ = Progress.decode(counters[0])
        totals, traffic = Progress.decode(torch.stack(counters).sum(0))
        progress.evicted = share(totals.evicted)
        state["counters"] = torch.tensor(progress.encode([share(total) for total in traffic]), device="cpu")
        return sources, state, state["owners"].long().numpy()

    def _begin(self, progress: Progress, traffic: list[int]) -> None:
        """Resets all that follows from the saved arrays, after those were replaced."""
        self._progress = progress
        self._set(evicted=0, **dict(zip(_TRAFFIC, traffic, strict=True)))
        self._list(torch.empty(0, device=self.device), taken=0)

    def _list(self, rows: Tensor, taken: int) -> None:
        with torch.inference_mode(False):
            self._listed = rows.int()
        self._set(listed=self._listed.data_ptr(), room=len(rows), taken=taken, initialized=0, stepped=0)

    def _listed_between(self, *fields: str) -> Tensor:
        first, *ends = self._get(*fields)
        return self._listed[first : max(ends)].long()

    def _evicted(self) -> int:
        return self._progress.evicted + self._get("evicted")[0]

    def _assign_first_rows(self) -> None:
        """Gives rows to the ids that have one in a new index. Its arrays are zeros."""

    def _saved(self) -> dict[str, Tensor]:
        """Its arrays by their stored names."""
        raise NotImplementedError

    def _used(self) -> int:
        raise NotImplementedError

    def _sweeps_after(self, step: int) -> bool:
        raise NotImplementedError

    def _sweep(self) -> Tensor:
        raise NotImplementedError

    def _reshard(self, saved: Iterable[tuple[int, State]], localize: Localize, state: State) -> Tensor:
        """Fills `state`, and returns the saved row, or `NEW_ROW`, for each of its first rows."""
        raise NotImplementedError


def highest(ranks: Tensor, count: int) -> Tensor:
    """The rising positions of the `count` highest values."""
    return ranks.topk(min(count, len(ranks)), sorted=False).indices.sort().values


def pieces(array: Tensor) -> Iterator[Tensor]:
    """Parts of an array that fit a processor's cache."""
    return iter(array.split(1 << 20 if array.is_cpu else 1 << 24))


def positions_below(values: Tensor, limit: int) -> Tensor:
    if values.is_cpu:  # NumPy takes a fifth of the time
        return torch.from_numpy(np.flatnonzero(values.numpy() < limit))
    return (values < limit).nonzero()[:, 0]


def smallest(arrays: Sequence[Tensor], count: int) -> list[Tensor]:
    """For each array, the rising positions of its part of the `count` smallest values. The earlier of equals wins.

    It is a radix selection over int32 values, in linear time. No value may be near the least int32.
    """
    high, _ = _digit(arrays, count, _DIGIT, lambda piece: (piece >> 16).add_(_DIGIT // 2))
    base = (high - _DIGIT // 2) * _DIGIT - 1  # values with other high digits go to the bins at both ends
    top = min(base + _DIGIT + 1, torch.iinfo(torch.int32).max)
    low, ties = _digit(arrays, count, _DIGIT + 2, lambda piece: piece.clamp(base, top).sub_(base))
    limit, result = base + low, []
    for array in arrays:
        parts, start = [], 0
        for piece in pieces(array):
            positions = positions_below(piece, limit + bool(ties))
            if ties:
                equal = piece[positions] == limit
                positions, ties = positions[~equal | (equal.cumsum(0) <= ties)], max(0, ties - int(equal.sum()))
            parts.append(positions + start)
            start += len(piece)
        result.append(torch.cat(parts))
    return result


def _digit(arrays: Sequence[Tensor], count: int, bins: int, digit_of: Callable[[Tensor], Tensor]) -> tuple[int, int]:
    """The digit of the `count`th smallest value, and its rank among those that have this digit."""
    sizes = torch.zeros(bins, dtype=torch.int64, device=arrays[0].device)
    for array in arrays:
        for piece in pieces(array):
            sizes += torch.bincount(digit_of(piece), minlength=bins)
    ends = sizes.cumsum(0)
    digit = int(torch.searchsorted(ends, count))
    return digit, count - int(ends[digit] - sizes[digit])


def decayed(counts: Tensor, factor: float) -> Tensor:
    """Counts times `factor`, rounded in the same way on every device."""
    return counts.float().mul_(factor).int().clamp_(max=MOST_USES)
