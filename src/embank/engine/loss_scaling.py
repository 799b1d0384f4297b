"""Tells whether the running backward pass is of a loss that a `GradScaler` has scaled.

A scaler first meets an optimizer after that pass, which is too late for one that steps during it.
"""

import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor
from torch.amp import GradScaler

from embank._util.torch_internals import after_backward, eager, tree_leaves

SCALED = "in_backward=True would apply gradients while they are still scaled: drop it or GradScaler"

_passes: weakref.WeakSet[Any] = weakref.WeakSet()  # a last callback of each, which also goes if the pass fails


def is_loss_scaled() -> bool:
    return bool(_passes)


def watch_scalers(kind: Any = GradScaler) -> None:
    """Has `scale` mark its results from now on, in subclasses too."""
    if "scale" in vars(kind) and not hasattr(kind.scale, "marks"):
        kind.scale = _marking(kind.scale)
    for subclass in kind.__subclasses__():
        watch_scalers(subclass)


def _marking(scale: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(scale)
    def marking(scaler: GradScaler, *args: Any, **options: Any) -> Any:
        scaled = scale(scaler, *args, **options)
        if scaler.is_enabled():
            _mark(scaled)
        return scaled

    marking.marks = True  # type: ignore[attr-defined]
    return marking


@eager
def _mark(losses: Any) -> None:
    for loss in tree_leaves(losses):
        if isinstance(loss, Tensor) and loss.requires_grad:
            loss.register_hook(_begin_pass)


def _begin_pass(_: Tensor) -> None:
    def end() -> None:
        """The pass holds this until it is over."""

    _passes.add(end)
    after_backward(end)
