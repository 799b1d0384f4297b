"""In-training pruning: the most used ids have the rows."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from embank._util.threads import signals_deferred
from embank.errors import ConfigError
from embank.ids.finders import ArrayFinder, check_inside
from embank.ids.learner import Learner
from embank.ids.ranking import decayed, pieces, positions_below, smallest
from embank.kernels import Backend
from embank.kernels.arrays import NO_ROW

if TYPE_CHECKING:
    from embank.ids.declarations import Device, Pruned

_COUNTED = 128  # steps of an interval, by default


class Pruner(Learner, ArrayFinder):
    """The map of a `Pruned` table.

    An id with a row has its count in `_uses`. One without has it, inverted, in its entry, so an id takes 4 bytes.
    """

    def __init__(
        self, options: "Pruned", description: dict[str, Any], device: "Device", backend: Backend | None
    ) -> None:
        super().__init__(description, device, backend)
        self._options, self._kept = options, min(self.rows, self.id_space)
        self._uses = self._new(self._kept, torch.int32)
        self._set(uses=self._uses.data_ptr(), rows=self._kept)
        self.reset()

    def counts(self) -> bool:
        counting, interval, step = self._options.counting, self._options.interval, self.progress.steps
        if counting is None:
            counting = 1 if step < interval else max(1, interval // _COUNTED)
        return bool(counting(step)) if callable(counting) else step % counting == 0

    def prune(self) -> tuple[Tensor, Tensor]:
        """For a map without a module: makes a pass. Returns the rows to start afresh, and their new owners."""
        with signals_deferred():
            rows = self._swap(decay=True)
            self.progress.moved += len(rows)
        return rows, self._owners[rows].long()

    def drop_list(self) -> None:
        self._list(self._listed.new_empty(0), taken=0)

    def flaw_in(self, state: Mapping[str, Tensor]) -> str | None:
        owners, entries = state["owners"][: self._kept], state["entries"]
        sound = bool(owners.min() >= 0 and owners.max() < len(entries) and (state["owners"][self._kept :] < 0).all())
        sound = sound and sum(int(torch.count_nonzero(piece >= 0)) for piece in pieces(entries)) == self._kept
        sound = sound and bool((entries[owners] == torch.arange(self._kept, device=entries.device)).all())
        if not sound or state["uses"].min() < 0:
            return "its entries, owners and uses do not agree"
        return super().flaw_in(state)

    def _saved(self) -> dict[str, Tensor]:
        return {"entries": self.entries, "owners": self._owners, "uses": self._uses}

    def _first_owners(self) -> None:
        """The first ids have the rows of their own numbers, which start with their values."""
        self.clear()
        self.entries[: self._kept] = self._owners[: self._kept] = torch.arange(self._kept, device=self.device)

    def _used(self) -> int:
        return self._kept

    def _has_pass(self, step: int) -> bool:
        interval = self._options.interval
        return self._kept < self.id_space and (step % interval == 0 or (step < interval and step.bit_count() == 1))

    def _rearrange(self) -> Tensor:
        rows = self._swap(decay=self.progress.steps >= self._options.interval)
        self._list(rows, taken=len(rows))
        return rows

    def _swap(self, decay: bool) -> Tensor:
        """Gives the rows of cold ids to ids with higher counts, and returns those rows."""
        entries, owners, uses = self.entries, self._owners, self._uses
        factor = self._options.decay if decay else 1
        ids, inverted = self._contenders(int(uses.min()), factor)
        # Only as many of the weakest owners can lose. Of equals, the last row does.
        weakest = self._kept - 1 - smallest([uses.flip(0)], len(ids))[0].flip(0) if 0 < len(ids) < self._kept else None
        weakest = torch.arange(min(len(ids), self._kept), device=self.device) if weakest is None else weakest
        staying, winners = smallest([~uses[weakest], inverted], len(weakest)) if len(ids) else (ids, ids)
        rows = weakest[torch.ones_like(weakest, dtype=torch.bool).index_fill_(0, staying, False)]
        entries[owners[rows]] = ~(decayed(uses[rows], factor) if factor < 1 else uses[rows])
        uses[rows] = ~inverted[winners]
        self._give(rows, ids[winners])
        for piece in pieces(uses) if factor < 1 else ():
            piece.copy_(decayed(piece, factor))
        return rows

    def _contenders(self, weakest: int, factor: float) -> tuple[Tensor, Tensor]:
        """The ids without a row whose counts are above `weakest`, and their entries. It also decays entries."""
        found, start = [], 0
        for piece in pieces(self.entries):
            counted = positions_below(piece, NO_ROW)  # in a large id space, most were never seen
            inverted = piece[counted]
            strong = positions_below(inverted, ~weakest)
            found.append((counted[strong] + start, inverted[strong]))
            if factor < 1:
                piece[counted] = ~decayed(~inverted, factor)
            start += len(piece)
        ids, entries = zip(*found, strict=True)
        return torch.cat(ids), torch.cat(entries)

    @cached_property
    def _chosen(self) -> Tensor:
        return self.backend.upload(np.ones(1, np.int64))


def remap(ids: Any, pruner: Pruner, update_util: bool = False) -> Tensor:
    """The row of each id as int64, or -1 if it has none. With `update_util`, the ids are counted too.

    It never waits for a GPU. So there an id outside the id space gives -2 and is not counted, where a CPU raises.

    Args:
        pruner: From `Pruned(...).build(rows, device)`. Call its `prune` at intervals.
    """
    if not isinstance(pruner, Pruner):
        raise ConfigError(f"expected a map from Pruned(...).build(rows), not {type(pruner).__name__}")
    batch = pruner._as_batch(ids)
    if pruner.device.type == "cpu":
        check_inside(batch[1], pruner.id_space, "the id space")
    rows = pruner._kernels.rows_of(*batch, check=False)
    if update_util:
        pruner._kernels.observe(*batch, rows, None, pruner._chosen, admits=False)
    return rows
