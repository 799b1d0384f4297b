"""What the maps that change in training share: a schedule of passes, a list of rows for new owners, and state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from embank.errors import UsageError
from embank.ids.finders import Finder

_PATIENCE = 8  # steps that a pass waits for a backward pass, which may never come
_TRAFFIC = ("seen", "found", "refused")


@dataclass(frozen=True)
class IdStats:
    """One id map, and its totals since training began.

    Attributes:
        used: Rows that an id has.
        moved: How often a row was taken from an id, by pruning or eviction.
        seen: Occurrences of ids that training has counted.
        found: Those of them that had a row.
        refused: Those that were due a row, but met a full table.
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
    """What the host knows of a map. The fields are saved in this order.

    Attributes:
        steps: Those that followed a training forward pass.
        learned: Whether there was one since the last step.
        awaited: Training forward passes whose backward pass has not come.
        overdue: For how many steps a pass has been due, the latest included.
        orphaned: The rows are in a store that could not give their map back.
    """

    steps: int = 0
    learned: int = 0
    awaited: int = 0
    overdue: int = 0
    moved: int = 0
    orphaned: int = 0

    def encode(self) -> list[int]:
        return [self.steps, self.learned, self.awaited, self.overdue, self.moved, self.orphaned]


class Learner(Finder):
    """A map that changes in training. At intervals it makes a *pass*, in which ids lose their rows.

    Attributes:
        admits: Whether a forward pass gives rows to new ids.
        optional: The keys of its state that only some options need.
        epoch: Rises whenever an id may have lost its row.
    """

    admits, optional = False, frozenset[str]()
    progress: Progress
    epoch = 0
    _listed: Tensor

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._listed.nbytes

    def counts(self) -> bool:
        """Whether the ids of the coming step are counted."""
        return True

    def forward_begun(self) -> None:
        self.progress.learned, self.progress.awaited = 1, self.progress.awaited + 1
        self.version += self.admits

    def backward_done(self) -> None:
        self.progress.awaited = max(0, self.progress.awaited - 1)

    def step_done(self) -> bool:
        """Returns whether to `rearrange` now."""
        progress = self.progress
        progress.steps += progress.learned
        if progress.overdue or (progress.learned and self._has_pass(progress.steps)):
            progress.overdue += 1
        progress.learned = 0
        if progress.overdue > _PATIENCE:
            progress.awaited = 0
        return progress.overdue > 0 and not progress.awaited

    def rearrange(self) -> Tensor:
        """Makes a pass, and returns the rows that lost their owners. Every listed row must have been started."""
        rows, self.progress.overdue = self._rearrange(), 0
        if len(rows):
            self.progress.moved += len(rows)
            self.version, self.epoch = self.version + 1, self.epoch + 1
        return rows

    def listed_since(self, mark: str) -> Tensor:
        """Rows with new owners that are not yet "initialized" (reset) or "stepped" (stepped). It waits for a GPU."""
        first, end = self._get(mark, "taken")
        return self._listed[first:end].long()

    def mark_started(self) -> None:
        self._set(initialized=self._get("taken")[0])

    def drop_list(self) -> None:
        """Call it once the rows that a pass has listed have their first values."""

    def stats(self) -> IdStats:
        seen, found, refused = self._get(*_TRAFFIC)
        return IdStats(self.rows, self._used(), self.progress.moved, seen, found, refused, self.nbytes)

    def assign(self, rows: Any, ids: Any, used: Any) -> None:
        raise UsageError("a map that is trained chooses its own owners: assign to one from finder_for()")

    def state(self) -> dict[str, Tensor]:
        counters = torch.tensor([*self.progress.encode(), *self._get(*_TRAFFIC)], device=self.device)
        return {**self._saved(), "counters": counters}

    def flaw_in(self, state: Mapping[str, Tensor]) -> str | None:
        least, most = state["counters"].aminmax()
        return "it has a negative or impossible counter" if least < 0 or most >= 2**62 else None

    def load(self, state: Mapping[str, Tensor]) -> None:
        if not self._backend:
            return
        for name, array in self._saved().items():
            array.copy_(state[name])
        counters = state["counters"].tolist()
        self._begin(Progress(*counters[: -len(_TRAFFIC)]), counters[-len(_TRAFFIC) :])

    def reset(self) -> None:
        for array in self._saved().values():
            array.zero_()
        self._first_owners()
        self._begin(Progress(), [0] * len(_TRAFFIC))

    def _begin(self, progress: Progress, traffic: list[int]) -> None:
        """Resets all that follows from the saved arrays, after those were replaced."""
        self.progress, self.version, self.epoch = progress, self.version + 1, self.epoch + 1
        self._set(**dict(zip(_TRAFFIC, traffic, strict=True)))
        self._list(torch.empty(0, device=self.device), taken=0)

    def _list(self, rows: Tensor, taken: int) -> None:
        with torch.inference_mode(False):
            self._listed = rows.int()
        self._set(listed=self._listed.data_ptr(), room=len(rows), taken=taken, initialized=0, stepped=0)

    def _first_owners(self) -> None:
        """Fills in the owners that a new map has. Its arrays are zeros."""

    def _saved(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def _used(self) -> int:
        raise NotImplementedError

    def _has_pass(self, step: int) -> bool:
        raise NotImplementedError

    def _rearrange(self) -> Tensor:
        raise NotImplementedError
