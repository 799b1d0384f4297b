"""A dynamic map in training. Kernels give free rows to new ids, and passes at intervals free more."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from embank.errors import UsageError
from embank.ids.finders import MAX_INT32, KeyFinder
from embank.ids.learner import Learner, Progress
from embank.ids.ranking import decayed, smallest
from embank.kernels import Backend

if TYPE_CHECKING:
    from embank.ids.declarations import Device, Dynamic

_INTERVAL = 16  # by default
_TINY = 64  # rows. A pass frees so few of a smaller table that by default it has one in every step
_LEAST_COUNTERS = 1 << 16
_FULLEST_SKETCH = 1 / 4  # then a new id meets two used counters once in 16 times


class Admitter(Learner, KeyFinder):
    """The map of a `Dynamic` table. Its free rows are listed in rising order, so the list need not be saved."""

    admits, optional = True, frozenset(["uses", "sightings"])

    def __init__(
        self, options: "Dynamic", description: dict[str, Any], device: "Device", backend: Backend | None
    ) -> None:
        super().__init__(description, device, backend)
        self._options, self._stamps = options, self._new(self.rows, torch.int32)
        self._is_tiny = options.interval is None and self.rows < _TINY
        self._uses = self._new(self.rows, torch.int32) if options.evict == "lfu" else None
        counters = (options.sightings or max(2 * self.rows, _LEAST_COUNTERS)) if options.admit_after > 1 else 0
        self._sightings = self._new(counters, torch.int32) if counters else None
        fields = {"owners": "row_ids", "sightings": "sketch"}
        self._set(**{fields.get(name, name): array.data_ptr() for name, array in self._saved().items()})
        self._set(counters=counters, admit_after=options.admit_after)
        self.reset()

    def admit(self, ids: Tensor, table: str) -> None:
        """Gives rows to `ids`, which have none, however rarely they were seen. It is all of them or none."""
        distinct, firsts = np.unique(ids.cpu().numpy(), return_index=True)
        ids = torch.from_numpy(distinct[firsts.argsort()]).to(self.device)
        taken, room = self._get("taken", "room")
        if len(ids) > room - taken:
            raise UsageError(f"table {table!r} has {room - taken} free rows, too few for {len(ids)} new ids")
        rows = self._listed[taken : taken + len(ids)].long()
        self._give(rows, ids)
        self._stamps[rows] = self.progress.steps + 1
        self._set(taken=taken + len(ids))
        self.version += 1

    def flaw_in(self, state: Mapping[str, Tensor]) -> str | None:
        negative = [name for name in self._saved() if name != "owners" and state[name].min() < 0]
        if negative:
            return f"it has negative {negative[0]}"
        if state["counters"][0] >= MAX_INT32:
            return "it has more steps than its stamps can hold"
        owners = state["owners"][state["stamps"] != 0].cpu().numpy()
        owners.sort()
        return "an id owns two rows" if (owners[1:] == owners[:-1]).any() else super().flaw_in(state)

    def _saved(self) -> dict[str, Tensor]:
        arrays = {"owners": self._owners, "stamps": self._stamps, "uses": self._uses, "sightings": self._sightings}
        return {name: array for name, array in arrays.items() if array is not None}

    def _begin(self, progress: Progress, traffic: list[int]) -> None:
        super()._begin(progress, traffic)
        if self._backend:
            self._forget()
            rows = self._stamps.nonzero()[:, 0]
            self._give(rows, self._owners[rows])
            self._set(clock=progress.steps + 1)
            self._list_free()

    def _list_free(self) -> None:
        self._list((self._stamps == 0).nonzero()[:, 0], taken=0)

    def _used(self) -> int:
        taken, room = self._get("taken", "room")
        return self.rows - room + taken

    def _has_pass(self, step: int) -> bool:
        return step % (1 if self._is_tiny else self._options.interval or _INTERVAL) == 0

    def _rearrange(self) -> Tensor:
        options, stamps, sightings = self._options, self._stamps, self._sightings
        if sightings is not None and int(torch.count_nonzero(sightings)) > _FULLEST_SKETCH * len(sightings):
            sightings >>= 1
        rows = self._listed.new_empty(0, dtype=torch.int64)
        free, spare = self.rows - self._used(), math.ceil(options.spare * self.rows)
        if options.max_age and self.progress.steps > options.max_age:
            rows = self._evict(((stamps > 0) & (stamps <= self.progress.steps - options.max_age)).nonzero()[:, 0])
        # Waiting until half of the spare rows are gone spreads the cost of a pass over many new ids.
        if 2 * (free := free + len(rows)) < spare and self._get("refused")[0]:
            ranks = (stamps if self._uses is None else self._uses).masked_fill(stamps == 0, MAX_INT32)
            losers = smallest([ranks], spare - free)[0]
            if self._is_tiny:  # or else an id could lose its row in every step that trains it
                losers = losers[stamps[losers] < self.progress.steps]
            rows = torch.cat([rows, self._evict(losers)])
            if self._uses is not None:  # so that old favourites leave too, as the table turns over
                self._uses.copy_(decayed(self._uses, 1 - options.spare))
        if len(rows):
            self._list_free()
        return rows

    def _evict(self, rows: Tensor) -> Tensor:
        self._free(rows)
        self._stamps[rows] = 0
        if self._uses is not None:
            self._uses[rows] = 0
        return rows
