"""The index of a `Pruned` table in training: the most used ids have the rows."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from embank._util.threads import signals_deferred
from embank.errors import ConfigError
from embank.ids.index import Device, IdIndex, RemapIndex, State, check_inside
from embank.ids.trainable import (
    NEW_ROW,
    Localize,
    Progress,
    TrainableIdIndex,
    decayed,
    highest,
    pieces,
    positions_below,
    smallest,
)
from embank.kernels import Backend
from embank.kernels.arrays import NO_ROW, ONE_USE

if TYPE_CHECKING:
    from embank.ids.declarations import Pruned

_INTERVAL = 1000  # by default
_COUNTED = 128  # steps of an interval, by default
_QUICK = 250  # steps between quick sweeps, within a default interval
_LEAD = 2 * ONE_USE  # that an id must pass in a quick sweep. Closer ids would mostly trade rows by chance


class PrunedIndex(TrainableIdIndex, RemapIndex):
    """A remap whose sweeps hand the rows of cold ids to hotter ones.

    An id with a row has its count in `_uses`. One without has it, inverted, in the remap, so an id takes 4 bytes.
    The row of a deleted id is free until a sweep finds an id for it.
    """

    def __init__(self, options: "Pruned", description: dict[str, Any], device: Device, backend: Backend | None) -> None:
        super().__init__(description, device, backend)
        self._options, self._kept = options, min(self.rows, self.id_space)
        self._interval = options.interval or _INTERVAL
        self._row_ids, self._uses = self._new(self.rows, torch.int32), self._new(self._kept, torch.int32)
        self._set(row_ids=self._row_ids.data_ptr(), uses=self._uses.data_ptr(), rows=self._kept)
        self.reset()

    def describe(self, record: np.void) -> None:
        RemapIndex.describe(self, record)
        IdIndex.describe(self, record)  # kernels count through the `MAP` record

    def is_counting(self) -> bool:
        counting, interval, step = self._options.counting, self._interval, self._progress.steps
        if counting is None:
            counting = 1 if step < interval else max(1, interval // _COUNTED)
        return bool(counting(step)) if callable(counting) else step % counting == 0

    def prune(self) -> tuple[Tensor, Tensor]:
        """Makes a sweep, for an index without a module. Returns the rows to start afresh, and their new ids."""
        with signals_deferred():
            rows = self._swap(decay=True)
            self._progress.evicted += len(rows)
        return rows, self._row_ids[rows].long()

    def end_sweep(self) -> None:
        self._list(self._listed.new_empty(0), taken=0)

    def delete(self, ids: Tensor) -> None:
        rows = self._remap[ids]
        rows = rows[rows >= 0]
        self._remap[ids], self._row_ids[rows], self._uses[rows] = NO_ROW, -1, 0
        self._free_rows += len(rows)

    def flaw_in(self, state: State) -> str | None:
        ids, entries = state["owners"], state["entries"]
        rows = (ids[: self._kept] >= 0).nonzero()[:, 0]
        sound = bool(ids.max() < len(entries) and (ids[self._kept :] < 0).all())
        sound = sound and sum(int(torch.count_nonzero(piece >= 0)) for piece in pieces(entries)) == len(rows)
        sound = sound and bool((entries[ids[rows]] == rows).all())
        if not sound or state["uses"].min() < 0:
            return "its entries, owners and uses do not agree"
        return super().flaw_in(state)

    def _saved(self) -> dict[str, Tensor]:
        return {"entries": self._remap, "owners": self._row_ids, "uses": self._uses}

    def _assign_first_rows(self) -> None:
        """The first ids have the rows of their own numbers, which start with their values."""
        self._remap.fill_(NO_ROW)
        self._row_ids.fill_(-1)
        self._remap[: self._kept] = self._row_ids[: self._kept] = torch.arange(self._kept, device=self.device)

    def _begin(self, progress: Progress, traffic: list[int]) -> None:
        super()._begin(progress, traffic)
        self._free_rows = int(torch.count_nonzero(self._row_ids[: self._kept] < 0)) if self._backend else 0

    def _used(self) -> int:
        return self._kept - self._free_rows

    def _sweeps_after(self, step: int) -> bool:
        if step < self._interval:
            return self._used() < self.id_space and step.bit_count() == 1
        return self._used() < self.id_space and step % (self._options.interval or _QUICK) == 0

    def _sweep(self) -> Tensor:
        intervals, into = divmod(self._progress.steps, self._interval)  # a sweep may have been put off a few steps
        is_quick = intervals > 0 and into >= _QUICK and not self._options.interval
        rows = self._swap(decay=False, lead=_LEAD) if is_quick else self._swap(decay=intervals > 0)
        self._list(rows, taken=len(rows))
        return rows

    def _swap(self, decay: bool, lead: int = 0) -> Tensor:
        """Gives the rows of cold ids to hotter ones that are over `lead` above the coldest, and returns those rows."""
        entries, row_ids, uses = self._remap, self._row_ids, self._uses
        factor = self._options.decay if decay else 1
        ids, inverted = self._contenders(int(uses.min()) + lead, factor)
        ranks = uses.masked_fill(row_ids[: self._kept] < 0, -1) if self._free_rows else uses
        # Only as many of the weakest ids can lose. Of equals, the last row does.
        weakest = self._kept - 1 - smallest([ranks.flip(0)], len(ids))[0].flip(0) if 0 < len(ids) < self._kept else None
        weakest = torch.arange(min(len(ids), self._kept), device=self.device) if weakest is None else weakest
        staying, winners = smallest([~ranks[weakest], inverted], len(weakest)) if len(ids) else (ids, ids)
        rows = weakest[torch.ones_like(weakest, dtype=torch.bool).index_fill_(0, staying, False)]
        lost = rows[row_ids[rows] >= 0]
        entries[row_ids[lost]] = ~(decayed(uses[lost], factor) if factor < 1 else uses[lost])
        self._free_rows -= len(rows) - len(lost)
        uses[rows] = ~inverted[winners]
        self._give(rows, ids[winners])
        for piece in pieces(uses) if factor < 1 else ():
            piece.copy_(decayed(piece, factor))
        return rows

    def _contenders(self, weakest: int, factor: float) -> tuple[Tensor, Tensor]:
        """The ids without a row whose counts are above `weakest`, and their entries. It also decays entries."""
        found, start = [], 0
        for piece in pieces(self._remap):
            counted = positions_below(piece, NO_ROW if factor < 1 else ~weakest)  # most ids may never have been seen
            inverted = piece[counted]
            strong = positions_below(inverted, ~weakest)
            found.append((counted[strong] + start, inverted[strong]))
            if factor < 1:
                piece[counted] = ~decayed(~inverted, factor)
            start += len(piece)
        ids, entries = zip(*found, strict=True)
        return torch.cat(ids), torch.cat(entries)

    def _reshard(self, saved: Iterable[tuple[int, State]], localize: Localize, state: State) -> Tensor:
        """Every row needs an id, so ids that had no row fill those that are left."""
        counts, first = state["entries"], 0
        sources = torch.full_like(counts, NEW_ROW, dtype=torch.int64)
        for shard, arrays in saved:
            own, ids = localize(shard, torch.arange(len(arrays["entries"]), device="cpu"))
            entries, ids = arrays["entries"][own].long(), ids[own]
            counts[ids] = torch.where(entries < 0, ~entries, arrays["uses"][entries.clamp(min=0)]).int()
            sources[ids] = torch.where(entries < 0, NEW_ROW, entries + first)
            first += len(arrays["owners"])
        kept = highest(counts + ((sources != NEW_ROW).long() << 32), self._kept)
        rows = torch.arange(len(kept), device="cpu")
        state["uses"].copy_(counts[kept])
        state["owners"].fill_(-1)[rows] = kept.int()
        counts.bitwise_not_()[kept] = rows.int()
        return sources[kept]

    @cached_property
    def _chosen(self) -> Tensor:
        return self.backend.upload(np.ones(1, np.int64))


def remap(ids: Any, pruner: PrunedIndex, update_util: bool = False) -> Tensor:
    """The row of each id as int64, or -1 if it has none. With `update_util`, the ids are counted too.

    It never waits for a GPU. So there an id outside the id space gives -2 and is not counted, where a CPU raises.

    Args:
        pruner: From `Pruned(...).build(rows, device)`. Call its `prune` at intervals.

    Example:
        >>> pruner = embank.ids.Pruned(id_space=100).build(rows=2)
        >>> embank.ids.remap(torch.tensor([1, 70]), pruner).tolist()
        [1, -1]
    """
    if not isinstance(pruner, PrunedIndex):
        raise ConfigError(f"expected a map from Pruned(...).build(rows), not {type(pruner).__name__}")
    batch = pruner._as_batch(ids)
    if pruner.device.type == "cpu":
        check_inside(batch[1], pruner.id_space, "the id space")
    rows = pruner._kernels.rows_of(*batch, check=False)
    if update_util:
        pruner._kernels.observe(*batch, rows, None, pruner._chosen, admits=False)
    return rows
