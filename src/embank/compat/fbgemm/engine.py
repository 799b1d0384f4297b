"""The engine with two of FBGEMM's habits: tables lie back to back, and a lookup's backward is also its update."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from embank.cache.settings import Cache
from embank.compat.fbgemm.tables import Spec, buffer_of
from embank.engine.anchors import Anchors
from embank.engine.columns import Array
from embank.engine.engine import Engine
from embank.engine.reader import Kept
from embank.engine.rows import Rows
from embank.errors import UsageError
from embank.init import Constant
from embank.kernels import Shape, allocate
from embank.kernels.precisions import FP32
from embank.kernels.rules import Program
from embank.modules.bags import EmbeddingBags
from embank.modules.base import TableModule
from embank.table import DTYPES


def _back_to_back(flat: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    sizes = list(map(prod, shapes))
    with torch.inference_mode(False):
        return [part.view(shape) for part, shape in zip(flat[: sum(sizes)].split(sizes), shapes, strict=True)]


class FlatRows(Rows):
    """The columns that share one of FBGEMM's buffers are views of one tensor, after every move too."""

    tables: tuple[Spec, ...]
    stochastic_rounding = True

    def _allocate(self, wanted: list[tuple[int, str, Shape]]) -> list[Array]:
        columns: dict[int, Array] = {}
        buffers = defaultdict(list)
        for number, (table, name, (shape, dtype)) in enumerate(wanted):
            if table in self.stored:
                columns[number] = super()._allocate([wanted[number]])[0]
            else:
                place = buffer_of(self.tables[table].state_location(per_row=len(shape) == 1))
                buffers[table in self.pinned, dtype, name, place].append((number, shape))
        for (on_host, dtype, _, _), members in buffers.items():
            numbers, shapes = zip(*members, strict=True)
            (flat,) = allocate(self._backend, [((max(sum(map(prod, shapes)), 1),), dtype)], on_host)
            columns.update(zip(numbers, _back_to_back(flat, shapes), strict=True))
        return [columns[number] for number in range(len(wanted))]

    def adopt(self, flat: Tensor) -> None:
        """Makes a caller's memory the weights of all tables."""
        shapes = [(table.rows, table.dim) for table in self.tables]
        for columns, weight in zip(self.columns, _back_to_back(flat, shapes), strict=True):
            columns.weight = weight
        self._version += 1

    def initialize(self, stored_too: bool = False) -> None:
        if self.stored or any(table.init != Constant() for table in self.tables):
            super().initialize(stored_too)
        else:  # no kernel has to be compiled for zeros
            self.will_change(range(len(self.tables)))
            for table in range(len(self.tables)):
                self.weight(table).zero_()

    def program_of(self, table: int) -> Program | None:
        if self.stochastic_rounding or (update := self.update_of(table)) is None:
            return super().program_of(table)
        # An fp32 program has no rounding, so a narrower store takes the nearest value.
        return update.rule.program(FP32)._replace(dtype=DTYPES.index(self.tables[table].dtype))


class _OneAnchor(Anchors):
    """An adapter shows one handle, which speaks for all tables."""

    def of(self, tables: frozenset[int]) -> list[Parameter]:
        return [self._handles[min(tables)]]

    def meant(self, listed: frozenset[int]) -> frozenset[int]:
        return frozenset(range(len(self._handles))) if 0 in listed else listed


class FusedEngine(Engine):
    """Each lookup's gradient is clamped to ±`max_gradient` and applied as soon as it arrives."""

    rows: FlatRows
    anchors_kind, rows_kind = _OneAnchor, FlatRows
    max_gradient: float | None = None
    _as_looked_up: Tensor | None = None  # the optimizer's options at the latest lookup, if they have changed since

    def forward(self, *args: Any, **options: Any) -> tuple[Tensor, Kept | None]:
        self._as_looked_up = None
        return super().forward(*args, **options)

    def will_change_options(self) -> None:
        """As in FBGEMM, a new learning rate is for the next lookup, and not for a backward pass that is still due."""
        if self._as_looked_up is None:
            self._as_looked_up = self._options().clone()

    def backward(self, kept: Kept, values: Tensor, tables: frozenset[int], for_weights: bool) -> Tensor | None:
        if self.max_gradient is not None:
            values = values.clamp(-self.max_gradient, self.max_gradient)
        result = super().backward(kept, values, tables, for_weights)
        if self.in_backward:
            try:
                if self._as_looked_up is None:
                    self.step(self.in_backward)
                else:
                    self._step_with(self._as_looked_up)
            except BaseException:
                self.pending.drop(self.pending.all)  # or else it would join the next batch's
                raise
        return result

    def _step_with(self, options: Tensor) -> None:
        with self.lock:
            latest = self._options().clone()
            self._options().copy_(options)
            try:
                self.step(self.in_backward)
            finally:
                self._options().copy_(latest)

    def _options(self) -> Tensor:
        update = self.rows.update_of(0)
        assert update
        return update.options

    def end_backward(self) -> None:
        if self.pending.tables:  # the user has given `bags` an optimizer of their own
            super().end_backward()
        elif self.handles[0].grad is not None:  # compiled code leaves zeros, which a dense optimizer would step
            for handle in self.handles:
                handle.grad = None


class FusedBags(EmbeddingBags):
    """`EmbeddingBags` on a `FusedEngine`."""

    engine: FusedEngine

    def __init__(
        self,
        tables: Sequence[Spec],
        device: torch.device,
        cache: Cache | None,
        seed: int,
        strict: bool,
        output_dtype: torch.dtype,
    ) -> None:
        joined = tables[0].pooling is None
        TableModule.__init__(self, FusedEngine(tables, device, seed, strict, output_dtype, joined, cache=cache))
        self.engine.rows.initialize()

    def freeze(self, name: str) -> None:
        if name == self.tables[0].name and len(self.tables) > 1:
            raise UsageError(
                f"table {name!r} cannot be frozen alone, as it stands for all tables in the adapter's parameters(): "
                "put another table first, or freeze all with requires_grad_(False)"
            )
        super().freeze(name)
