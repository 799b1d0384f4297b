"""The index of a `Dynamic` table in training. Kernels give rows to new ids, and sweeps free some ahead of need."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from embank.errors import UsageError
from embank.ids.index import MAX_INT32, Device, HashIndex, KeyIndex, State
from embank.ids.trainable import Localize, Progress, TrainableIdIndex, decayed, highest, pieces, smallest
from embank.kernels import Backend
from embank.kernels.arrays import IDLE_STEPS, NO_RANK, NO_ROW, SECOND_HASH

if TYPE_CHECKING:
    from embank.ids.declarations import Dynamic

_INTERVAL = 16  # by default
_TINY = 64  # rows. By default, a smaller table has a sweep in every step
_LEAST_COUNTERS = 1 << 16
_FULLEST_SKETCH = 1 / 4  # then a new id meets two used counters once in 16 times


def counters_of(options: "Dynamic", rows: int) -> int:
    """The size of a table's sketch."""
    return (options.sightings or max(2 * rows, _LEAST_COUNTERS)) if options.admit_after > 1 else 0


class DynamicIndex(TrainableIdIndex, KeyIndex):
    """A hash table that admits new ids, and evicts by last use, frequency or age.

    Its free rows are listed in rising order, so the list need not be saved. A batch that needs more has its kernel
    evict and extend the list. On a GPU one program does that, so sweeps, which have the whole device, spare it the work
    in a large table.
    """

    admits, optional = True, frozenset(["uses", "sightings"])

    def __init__(
        self, options: "Dynamic", description: dict[str, Any], device: Device, backend: Backend | None
    ) -> None:
        super().__init__(description, device, backend)
        self._options, self._stamps = options, self._new(self.rows, torch.int32)
        self._interval = options.interval or (1 if self.rows < _TINY else _INTERVAL)
        self._spare = math.ceil(options.spare * self.rows)
        with torch.inference_mode(False):
            self._listed = torch.empty_like(self._stamps)
        self._least_free = 0  # rows, as far as the host knows without asking a GPU
        self._uses = self._new(self.rows, torch.int32) if options.evict == "lfu" else None
        counters = counters_of(options, self.rows)
        self._sketch = self._new(counters, torch.int32) if counters else None
        arrays = {"stamps": self._stamps, "uses": self._uses, "sketch": self._sketch}
        self._set(**{field: array.data_ptr() for field, array in arrays.items() if array is not None})
        self._set(counters=counters, admit_after=options.admit_after, spare=self._spare)
        self.reset()

    def on_forward(self, ids: int) -> None:
        super().on_forward(ids)
        self._least_free -= ids

    def may_evict(self, ids: int) -> bool:
        return self.rows - self._used() < ids if self.device.type == "cpu" else self._least_free < 0

    def admit(self, ids: Tensor, table: str) -> None:
        distinct, firsts = np.unique(ids.cpu().numpy(), return_index=True)
        ids = torch.from_numpy(distinct[firsts.argsort()]).to(self.device)
        taken, room = self._get("taken", "room")
        if len(ids) > room - taken:
            raise UsageError(f"table {table!r} has {room - taken} free rows, too few for {len(ids)} new ids")
        rows = self._listed[taken : taken + len(ids)].long()
        self._give(rows, ids)
        self._stamps[rows] = self._progress.steps + 1
        self._set(taken=taken + len(ids))
        self._least_free = room - taken - len(ids)

    def delete(self, ids: Tensor) -> None:
        if (sketch := self._sketch) is not None:
            counter_of = HashIndex({"rows": len(sketch), "id_space": None}, self.device, self._backend).find
            counters = torch.cat([counter_of(ids), counter_of(ids ^ SECOND_HASH)])
            seen = sketch[counters].view(2, -1).amin(0).long().repeat(2)
            counters, which = counters.unique(return_inverse=True)
            sketch[counters] = sketch[counters].long().index_add_(0, which, -seen).clamp_(min=0).int()
        rows = self.find(ids)
        if len(rows := rows[rows != NO_ROW]):
            self._list_more(self._evict(rows))

    def flaw_in(self, state: State) -> str | None:
        negative = [name for name in self._saved() if name != "owners" and name in state and state[name].min() < 0]
        if negative:
            return f"it has negative {negative[0]}"
        if Progress.decode(state["counters"])[0].steps >= MAX_INT32:
            return "it has more steps than its stamps can hold"
        ids = state["owners"][state["stamps"] != 0].cpu().numpy()
        ids.sort()
        return "an id owns two rows" if (ids[1:] == ids[:-1]).any() else super().flaw_in(state)

    def _saved(self) -> dict[str, Tensor]:
        arrays = {"owners": self._row_ids, "stamps": self._stamps, "uses": self._uses, "sightings": self._sketch}
        return {name: array for name, array in arrays.items() if array is not None}

    def _begin(self, progress: Progress, traffic: list[int]) -> None:
        super()._begin(progress, traffic)
        if self._backend:
            self._states.zero_()
            self._hash_table.clear()
            first = 0
            for piece in pieces(self._stamps):
                rows = piece.nonzero()[:, 0].add_(first)
                self._give(rows, self._row_ids[rows])
                first += len(piece)
            self._set(clock=progress.steps + 1)
            self._list_free()

    def _list(self, rows: Tensor, taken: int) -> None:
        self._listed[: len(rows)], self._least_free = rows, len(rows)
        self._set(listed=self._listed.data_ptr(), room=len(rows), taken=taken, initialized=0, stepped=0, freed=0)

    def _list_free(self) -> None:
        self._list((self._stamps == 0).nonzero()[:, 0], taken=0)

    def _list_more(self, rows: Tensor) -> None:
        """Merges freed rows into the list. They go in front of it, so that only the lower free rows have to move."""
        listed, (taken, room) = self._listed, self._get("taken", "room")
        if taken < len(rows):  # at most once after each pass over the whole map
            listed[self.rows - room + taken :] = listed[taken:room].clone()
            taken, room = self.rows - room + taken, self.rows
        first, end = taken - len(rows), taken + int(torch.searchsorted(listed[taken:room], rows.max().int()))
        listed[first:taken] = rows
        if listed.is_cpu:
            listed.numpy()[first:end].sort(kind="stable")  # which copies sorted runs whole
        else:
            listed[first:end] = listed[first:end].sort().values
        self._set(room=room, taken=first, initialized=first, stepped=first)

    def _used(self) -> int:
        taken, room = self._get("taken", "room")
        return self.rows - room + taken

    def _sweeps_after(self, step: int) -> bool:
        return step % self._interval == 0

    def _sweep(self) -> Tensor:
        options, stamps, sketch, steps = self._options, self._stamps, self._sketch, self._progress.steps
        if sketch is not None and int(torch.count_nonzero(sketch)) > _FULLEST_SKETCH * len(sketch):
            sketch >>= 1
        rows = self._listed.new_empty(0, dtype=torch.int64)
        free = self._least_free = self.rows - self._used()
        if options.max_age and steps > options.max_age:
            rows = self._evict(((stamps > 0) & (stamps <= steps - options.max_age)).nonzero()[:, 0])
        # Without an age limit, an eviction shows that the ids do not all fit.
        # Waiting until half of the spare rows are gone spreads the cost of a sweep over many new ids.
        elif not options.max_age and 2 * free < self._spare and self._evicted():
            idle = int(torch.count_nonzero(stamps <= steps - IDLE_STEPS)) - free
            if (count := min(self._spare - free, idle)) > 0:
                kept = (stamps == 0) | (stamps == steps)
                ranks = (stamps if self._uses is None else self._uses).masked_fill(kept, NO_RANK)
                rows = self._evict(smallest([ranks], count)[0])
            if self._uses is not None:  # so that once-hot ids leave too, and soon if they have fallen silent
                self._uses.copy_(decayed(self._uses, 1 - options.spare))
                self._uses[smallest([stamps], (self.rows + 1) // 2)[0]] >>= 1
        if len(rows):
            self._list_free()
        return rows

    def _evict(self, rows: Tensor) -> Tensor:
        self._free(rows)
        self._stamps[rows] = 0
        if self._uses is not None:
            self._uses[rows] = 0
        return rows

    def _reshard(self, saved: Iterable[tuple[int, State]], localize: Localize, state: State) -> Tensor:
        names = [name for name in ("owners", "stamps", "uses") if name in state]  # the last one ranks the ids
        found, first = [], 0
        for shard, arrays in saved:
            ids = arrays["owners"]
            rows = ((arrays["stamps"] > 0) & localize(shard, ids)[0]).nonzero()[:, 0]
            found.append([rows + first, *(arrays.get(name, arrays["stamps"])[rows] for name in names)])
            first += len(ids)
        rows, *columns = map(torch.cat, zip(*found, strict=True))
        kept = highest(columns[-1], self.rows)
        for name, column in zip(names, columns, strict=True):
            state[name][: len(kept)] = column[kept]
        return rows[kept]
