"""Makes it harmless to give `model.parameters()`, handles and all, to one of torch's optimizers."""

import weakref
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from embank.engine.handles import PendingGradient
from embank.errors import UsageError

_hidden: weakref.WeakKeyDictionary[Any, list[tuple[Any, Any]]] = weakref.WeakKeyDictionary()


@cache
def watch() -> None:
    """Hooks all optimizers, so that a dense one sees no gradient on a handle and passes it over."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_show_handles)


def is_watched(optimizer: Any) -> bool:
    """Whether a profiler, or a hook other than the two here, waits for this optimizer's steps."""
    hooks = len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks)
    hooks += len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)
    return hooks > 2 or torch.autograd._profiler_enabled()


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or getattr(optimizer, "trains_tables", False):
        return None
    _hide_handles(optimizer)
    closure = kwargs.get("closure", args[1] if len(args) == 2 else None)
    if not callable(closure):
        return None

    def with_handles() -> Any:
        _show_handles(optimizer)
        loss = closure()
        _hide_handles(optimizer)
        return loss

    return (args, {**kwargs, "closure": with_handles}) if "closure" in kwargs else ((args[0], with_handles), kwargs)


def _hide_handles(optimizer: Any) -> None:
    groups = optimizer.param_groups
    found = [(p, p.grad) for group in groups for p in group["params"] if type(p.grad) is PendingGradient]
    for _, gradient in found:
        pending = gradient.pending
        if not pending.has_optimizer(gradient.table):
            raise UsageError(
                f"{type(optimizer).__name__} cannot train table {pending.names[gradient.table]!r}. Add an optimizer "
                "from embank.optim, such as embank.optim.RowwiseAdagrad(model, lr=0.05), or freeze the table"
            )
    for handle, gradient in found:
        gradient.pending.passed_over |= {gradient.table}
        handle.grad = None
    if found:
        _hidden[optimizer] = found


def _show_handles(optimizer: Any, *_: Any) -> None:
    if not torch.compiler.is_compiling() and _hidden:
        for handle, gradient in _hidden.pop(optimizer, ()):
            if gradient.is_current():
                handle.grad = gradient
