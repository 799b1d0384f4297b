"""Two of FBGEMM's habits, as options of embank's core: tables lie back to back, and backward is also the update."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, cast

import torch
from torch import Tensor

from embank.cache.settings import Cache
from embank.compat.fbgemm.tables import Spec, buffer_of
from embank.engine.trainer import Trainer
from embank.errors import UsageError
from embank.kernels import Backend, allocate
from embank.modules.bags import EmbeddingBags
from embank.table import Table
from embank.tables.placement import new_tables
from embank.tables.storage import ColumnRequest, Settings


def back_to_back(flat: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    sizes = list(map(prod, shapes))
    with torch.inference_mode(False):
        return [part.view(shape) for part, shape in zip(flat[: sum(sizes)].split(sizes), shapes, strict=True)]


def allocate_flat(backend: Backend | None, requests: Sequence[ColumnRequest]) -> list[Tensor]:
    """An `Allocator` under which the columns that share one of FBGEMM's buffers are views of one tensor."""
    columns: dict[int, Tensor] = {}
    buffers = defaultdict(list)
    for number, (table, name, shape, dtype, on_host) in enumerate(requests):
        place = buffer_of(cast(Spec, table).state_location(per_row=len(shape) == 1))
        buffers[on_host, dtype, name, place].append((number, shape))
    for (on_host, dtype, _, _), members in buffers.items():
        numbers, shapes = zip(*members, strict=True)
        (flat,) = allocate(backend, [((max(sum(map(prod, shapes)), 1),), dtype)], on_host)
        columns.update(zip(numbers, back_to_back(flat, shapes), strict=True))
    return [columns[number] for number in range(len(requests))]


@dataclass
class FusedPolicy:
    """The `StepPolicy` under which each lookup's gradient is clamped to ±`max_gradient`, and applied at once."""

    max_gradient: float | None
    stochastic_rounding: bool
    _as_looked_up: Tensor | None = None  # the optimizer's options at the latest lookup, if they have changed since

    def on_lookup(self) -> None:
        self._as_looked_up = None

    def before_options_change(self, trainer: Trainer) -> None:
        """As in FBGEMM, a new learning rate is for the next lookup, and not for a backward pass that is still due."""
        if self._as_looked_up is None:
            self._as_looked_up = _options_of(trainer).clone()

    def before_backward(self, values: Tensor) -> Tensor:
        return values if self.max_gradient is None else values.clamp(-self.max_gradient, self.max_gradient)

    def after_backward(self, trainer: Trainer) -> None:
        if not trainer.in_backward:  # the user has given `bags` an optimizer of their own
            return
        try:
            if self._as_looked_up is None:
                trainer.step(trainer.in_backward)
            else:
                _step_with(trainer, self._as_looked_up)
        except BaseException:
            trainer.zero_grad()  # or else it would join the next batch's
            raise


def _step_with(trainer: Trainer, options: Tensor) -> None:
    with trainer.lock:
        latest = _options_of(trainer).clone()
        _options_of(trainer).copy_(options)
        try:
            trainer.step(trainer.in_backward)
        finally:
            _options_of(trainer).copy_(latest)


def _options_of(trainer: Trainer) -> Tensor:
    update = trainer.update_of(0)
    assert update
    return update.options


class FusedBags(EmbeddingBags):
    """`EmbeddingBags` with `allocate_flat` and a `FusedPolicy`."""

    def __init__(
        self, tables: Sequence[Spec], policy: FusedPolicy, cache: Cache | None, strict: bool, **options: Any
    ) -> None:
        self.policy, self._sequence_output = policy, tables[0].pooling is None
        cache = cache if any(table.storage for table in tables) else None
        super().__init__(tables, cache=cache, out_of_range="raise" if strict else "skip", **options)

    @property
    def specs(self) -> tuple[Spec, ...]:
        return cast(tuple[Spec, ...], self.tables)

    def _new_trainer(self, tables: list[Table], device: torch.device, settings: Settings, **options: Any) -> Trainer:
        return Trainer(new_tables(tables, device, settings, allocator=allocate_flat, **options), self.policy)

    def freeze(self, name: str) -> None:
        if name == self.tables[0].name and len(self.tables) > 1:
            raise UsageError(
                f"table {name!r} cannot be frozen alone, as it stands for all tables in the adapter's parameters(): "
                "put another table first, or freeze all with requires_grad_(False)"
            )
        super().freeze(name)
