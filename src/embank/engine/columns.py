"""One table's memory: named columns of equal length, and the update that trains them."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from embank.engine.stored_column import StoredColumn
from embank.kernels.rules import Rule
from embank.stores.metadata import WEIGHT

Array = Tensor | StoredColumn


@dataclass(eq=False)
class Update:
    """How some tables of one module are trained.

    Attributes:
        options: The rule's options as float64, on the tables' device, where a CUDA graph can follow them.
        owner: The optimizer.
        kind: The name of its class.
        in_backward: If each backward pass ends in a step: a call that first brings the options up to date.
        retired: The state of tables that a newer optimizer took over. It lasts as long as the older one.
    """

    rule: Rule
    options: Tensor
    owner: weakref.ref[Any]
    kind: str
    in_backward: Callable[[], None] | None = None
    retired: dict[int, dict[str, Any]] = field(default_factory=dict)


@dataclass(eq=False)
class Columns:
    """One table's weights, and its optimizer's state by name."""

    weight: Array
    state: dict[str, Array] = field(default_factory=dict)
    initials: dict[str, float] = field(default_factory=dict)  # the first value of each state
    update: Update | None = None

    def used(self) -> dict[str, Array]:
        """The weights and the state that the current rule uses, in the order that kernels expect."""
        names = [column.name for column in self.update.rule.columns[1:]] if self.update else []
        return {WEIGHT: self.weight, **{name: self.state[name] for name in names}}


def load_column(column: Array, source: Any) -> None:
    """Copies in a value of a state dict: a tensor, or an object with `shape` that streams itself by `copy_into`."""
    if isinstance(column, StoredColumn):
        column.copy_(source)
    elif isinstance(source, Tensor):
        column.copy_(source.detach())
    else:
        source.copy_into(column)


def view_of(column: Array) -> Array:
    return column if isinstance(column, StoredColumn) else alias(column)


def alias(tensor: Tensor) -> Tensor:
    """The same memory under a storage of its own, so that nothing a caller does can move the original."""
    return tensor if tensor.is_meta else torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor))
