"""Gradients between `backward` and `step`.

They are kept as they arrived: a batch and the output's gradient. Each table has a one-element handle Parameter,
and while the table has a gradient, the handle's `.grad` is a `PendingGradient` that stands for it. So clearing,
scaling and measuring gradients work through PyTorch's usual calls.
"""

from collections.abc import Iterable
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import Parameter

from embank.engine.claims import steady
from embank.engine.handles import PendingGradient
from embank.engine.plans import Plans
from embank.engine.rows import Rows
from embank.engine.sharding import Sharding
from embank.errors import UsageError
from embank.kernels.arrays import MAX_IDS, Gradient

NO_TABLES = frozenset[int]()


class Pending:
    """The gradients of one module's tables."""

    def __init__(self, rows: Rows, plans: Plans, handles: list[Parameter], sharding: Sharding | None) -> None:
        self._rows, self._plans, self.handles, self._sharding = rows, plans, handles, sharding
        self.names = [table.name for table in rows.tables]
        self.all = frozenset(range(len(handles)))
        self.tables = NO_TABLES  # those with a gradient, as of the last `refresh`
        self.passed_over = NO_TABLES  # those whose handles a dense optimizer has stepped since
        self.lost = NO_TABLES  # those that were then cleared, with no step of their own
        self.gradients: list[Gradient] = []
        self._markers = [PendingGradient.of(self, table) for table in range(len(handles))]
        self._squares: Tensor | None = None
        self._unscaled: Tensor | None = None

    def trainable(self) -> frozenset[int]:
        for handle in self.handles:
            if not handle.requires_grad:
                return frozenset(table for table in self.all if self.handles[table].requires_grad)
        return self.all

    def has_optimizer(self, table: int) -> bool:
        return self._rows.update_of(table) is not None

    def add(self, gradient: Gradient) -> None:
        if self.tables:
            self.refresh()
            if sum(kept.id_count for kept in self.gradients) + gradient.id_count > MAX_IDS:
                raise UsageError(f"one step can hold at most {MAX_IDS:,} ids: step more often")
        handles, markers = self.handles, self._markers
        for table in gradient.tables - self.tables if self.tables else gradient.tables:
            handles[table].grad = markers[table]
        self.tables = self.tables | gradient.tables if self.tables else gradient.tables
        if self._sharding and self._sharding.gradient_scale != 1:
            gradient.scales = self._ones().mul_(self._sharding.gradient_scale)
        self.gradients.append(gradient)
        self._squares = None

    def refresh(self) -> None:
        """Forgets the gradients whose handles were cleared, as `model.zero_grad()` does."""
        handles, markers = self.handles, self._markers
        cleared = [table for table in self.tables if handles[table].grad is not markers[table]]
        if not cleared:
            return
        for table in cleared:
            if handles[table].grad is not None:
                raise UsageError(
                    f"the .grad of table {self.names[table]!r} was replaced. It only stands for the table's "
                    "gradient: scale it in place, or read bags.gradients()"
                )
        self.clear(frozenset(cleared))

    def clear(self, tables: frozenset[int]) -> None:
        """Drops gradients for someone other than their optimizer, and notes those that missed their step."""
        self.lost |= tables & self.passed_over
        self.drop(tables)

    def secure(self) -> None:
        """Copies each new gradient that shares its memory. Autograd may have made it a dense parameter's `.grad`."""
        for gradient in reversed(self.gradients):
            if gradient.private:
                break
            values, gradient.private = gradient.values, True
            own_references = 2 + (values._base is not None)  # the tensor, its base, and the storage object below
            if torch._C._storage_Use_Count(values.untyped_storage()._cdata) > own_references:
                unchanged = values._version == gradient.version
                gradient.values = values.clone(memory_format=torch.contiguous_format)
                gradient.version = gradient.values._version if unchanged else -1

    def drop(self, tables: frozenset[int]) -> None:
        handles = self.handles
        if tables is self.tables or tables >= self.tables:
            for table in self.tables:
                handles[table].grad = None
            self.tables = self.passed_over = NO_TABLES
            self.gradients, self._squares, self._unscaled = [], None, None
            return
        for table in tables:
            handles[table].grad = None
        self.tables, self.passed_over, self._squares = self.tables - tables, self.passed_over - tables, None
        for gradient in self.gradients:
            gradient.tables -= tables
        self.gradients = [gradient for gradient in self.gradients if gradient.tables]
        if self._unscaled is not None:
            for span in _spans(tables):
                self._unscaled[span].fill_(1)

    def of(self, tables: frozenset[int]) -> list[Gradient]:
        """The gradients that count for any of `tables`."""
        gradients = [gradient for gradient in self.gradients if not gradient.tables.isdisjoint(tables)]
        for gradient in gradients:
            if gradient.values._version != gradient.version:
                raise UsageError(
                    "a tensor that was given to backward() was changed in place before optimizer.step(), which "
                    "reads it. Call optimizer.zero_grad(), and give backward() a clone"
                )
        return gradients

    def sums(self, tables: frozenset[int]) -> dict[int, tuple[Tensor, Tensor]]:
        """For each of `tables` that has a gradient: its distinct rows in order, and their gradients."""
        self.refresh()
        tables &= self.tables
        if not tables:
            return {}
        with steady(self._plans, gradients := self.of(tables)):
            sums, caches = self._plans.kernels().sums(gradients, tables), self._rows.caches
            return {table: caches.by_id(table, *rows) for table, rows in sums.items()} if caches else sums

    def norms(self, tables: Iterable[int], order: float = 2.0) -> Tensor:
        """The norm of each table's gradient, in float32. For sharded tables it is collective, and of the whole."""
        ranks = self._sharding.ranks if self._sharding else None
        if order != 2:
            sums = self.sums(frozenset(tables := list(tables)))
            flat = [sums[table][1] if len(sums[table][1]) else sums[table][1].new_zeros(1) for table in tables]
            norms = torch.stack([torch.linalg.vector_norm(values, order) for values in flat])
            return torch.linalg.vector_norm(ranks.stack(norms), order or 1, 0) if ranks else norms
        if self._squares is None:
            with steady(self._plans, gradients := self.of(self.tables)):
                squares = self._plans.kernels().squares(gradients)
            self._squares = ranks.stack(squares).sum(0) if ranks else squares
        return torch.cat([self._squares[span] for span in _spans(tables, keep_order=True)]).sqrt().float()

    def scale(self, tables: Iterable[int], factor: Tensor | float) -> None:
        """Multiplies the gradient so far by a number, or by one number per table."""
        for span in _spans(tables):
            part = factor[span] if isinstance(factor, Tensor) and factor.numel() > 1 else factor
            for gradient in self.gradients:
                if gradient.scales is None:
                    gradient.scales = self._ones()
                gradient.scales[span].mul_(part)
            if self._squares is not None:
                self._squares[span].mul_(part).mul_(part)

    def unscale(self, tables: Iterable[int], inverse_scale: Tensor) -> None:
        """Undoes loss scaling once, however many optimizers hold the handles. A scale of 1 is only a probe."""
        if self._unscaled is None:
            self._unscaled = self._ones()
        wanted = torch.where(inverse_scale == 1, self._unscaled, inverse_scale)
        self.scale(tables := list(tables), wanted / self._unscaled)
        for span in _spans(tables):
            self._unscaled[span] = wanted[span]

    def _ones(self) -> Tensor:
        return torch.ones(len(self.handles), dtype=torch.float32, device=self.handles[0].device)


def _spans(tables: Iterable[int], keep_order: bool = False) -> list[slice]:
    """Runs of consecutive tables. Indexing by a list would copy it to the device, and wait for that."""
    numbered = enumerate(tables if keep_order else sorted(set(tables)))
    runs = [[table for _, table in run] for _, run in groupby(numbered, lambda pair: pair[1] - pair[0])]
    return [slice(run[0], run[-1] + 1) for run in runs]
