"""One optimizer over the dense and the table parts of a model."""

import contextlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from embank._util.threads import uninterrupted
from embank._util.torch_internals import eager
from embank.engine.handles import by_module
from embank.engine.trainer import Trainer, between_steps, link
from embank.errors import ConfigError, UsageError
from embank.modules.bags import dense_parameters, trainers_of
from embank.optim.base import StateView, TableOptimizer
from embank.tables.sharding import is_spread


class Combined(Optimizer):
    """Several optimizers as one, for a scheduler, a checkpoint, or a GradScaler that must skip all or none."""

    trains_tables = True

    def __init__(self, *optimizers: Optimizer) -> None:
        if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
            raise ConfigError("Combined takes one or more optimizers, each as its own argument")
        if len(set(map(id, optimizers))) < len(optimizers):
            raise ConfigError("Combined was given the same optimizer twice")
        if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers):
            raise ConfigError("LBFGS calls its closure many times in a step, which Combined cannot do")
        self.optimizers = optimizers
        link(_trainers(self))
        shared = set.intersection(*(set(optimizer.defaults) for optimizer in optimizers))
        # Unpickling sets up hooks as the constructor would, and leaves the groups to the properties below.
        super().__setstate__({"defaults": {k: v for k, v in optimizers[0].defaults.items() if k in shared}})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> dict[Tensor, Any]:  # type: ignore[override]
        return StateView(item for optimizer in self.optimizers for item in optimizer.state.items())

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return all([getattr(optimizer, "_step_supports_amp_scaling", False) for optimizer in self.optimizers])  # noqa: C419

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise UsageError("add the group to one of Combined.optimizers")

    @eager
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_all()
        return loss

    @uninterrupted
    def _step_all(self) -> None:
        scaling: dict[str, Any] = {name: vars(self)[name] for name in ("grad_scale", "found_inf") if name in vars(self)}
        with between_steps(trainers := _trainers(self)), contextlib.ExitStack() as stack:
            for trainer in trainers:
                if trainer.tables.cursors:
                    stack.enter_context(trainer.one_step())
            # Tables go first, since only their step can refuse a batch.
            for optimizer in sorted(self.optimizers, key=lambda part: not getattr(part, "trains_tables", False)):
                vars(optimizer).update(scaling)
                try:
                    optimizer.step()
                finally:
                    for name in scaling:
                        del vars(optimizer)[name]

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        check_state_dict(self, state_dict)
        for optimizer, part in zip(self.optimizers, state_dict["optimizers"], strict=True):
            optimizer.load_state_dict(part)

    def check_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        parts = state_dict.get("optimizers", [state_dict])
        if "optimizers" not in state_dict or len(parts) != len(self.optimizers):
            raise ConfigError(f"the saved optimizer is not a Combined of {len(self.optimizers)}")
        for optimizer, part in zip(self.optimizers, parts, strict=True):
            check_state_dict(optimizer, part)

    def __reduce__(self) -> tuple[Any, ...]:
        return Combined, self.optimizers

    def __repr__(self) -> str:
        return f"Combined({', '.join(map(repr, self.optimizers))})"


def _trainers(optimizer: Optimizer) -> list[Trainer]:
    if isinstance(optimizer, Combined):
        return [trainer for part in optimizer.optimizers for trainer in _trainers(part)]
    return list(optimizer.members) if isinstance(optimizer, TableOptimizer) else []


def check_state_dict(optimizer: Optimizer, state_dict: Mapping[str, Any]) -> None:
    """Raises `ConfigError` unless `state_dict` fits `optimizer`, whatever its kind. Changes nothing."""
    if hasattr(optimizer, "check_state_dict"):
        optimizer.check_state_dict(state_dict)
        return
    saved, own = (
        [len(g["params"]) for g in groups] for groups in (state_dict.get("param_groups", []), optimizer.param_groups)
    )
    if saved != own:
        raise ConfigError(f"the saved optimizer has groups of {saved} parameters, and {type(optimizer).__name__} {own}")


@eager
@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Scales dense and table gradients so that their joint norm is at most `max_norm`. Returns the norm before.

    The gradients of an id that repeats are summed first, as in a dense table.

    Example:
        >>> bags = embank.EmbeddingBags([embank.Table("item", 500, 4)])
        >>> bags(embank.Batch.from_dict({"item": [7]})).sum().backward()
        >>> float(embank.optim.clip_grad_norm_(bags, max_norm=1.0))
        2.0
    """
    if any(trainer.in_backward for trainer in trainers_of(model).values()):
        raise UsageError("with in_backward=True rows are updated before they can be clipped: use clip_value=")
    if not max_norm >= 0:
        raise ConfigError(f"max_norm must not be negative, but it is {max_norm}")
    if fsdp := sys.modules.get("torch.distributed.fsdp"):  # only it knows which gradients are shards
        if isinstance(model, fsdp.FullyShardedDataParallel):
            return _finite(model.clip_grad_norm_(max_norm, norm_type), error_if_nonfinite)
        if fsdp.FullyShardedDataParallel.fsdp_modules(model):
            raise UsageError("a model with FullyShardedDataParallel parts must be given inside its outermost one")
    modules, dense = by_module(p.grad for p in model.parameters() if p.grad is not None)
    norms = [pending.norms(tables, float(norm_type)) for pending, tables in modules.items()]
    kinds = [[gradient for gradient in dense if is_spread(gradient) == spread] for spread in (False, True)]
    for alike in filter(None, kinds):  # torch takes no list that mixes plain tensors with those of FSDP
        values = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in alike]
        norm: Any = nn.utils.get_total_norm(values, norm_type)
        norms.append((norm.full_tensor() if is_spread(norm) else norm).reshape(1))
    if not norms:
        return torch.zeros(())
    total = torch.linalg.vector_norm(torch.cat([norm.to(norms[0]) for norm in norms]), float(norm_type))
    factor = (max_norm / (_finite(total, error_if_nonfinite) + 1e-6)).clamp(max=1)
    for pending, tables in modules.items():
        pending.scale(tables, factor.to(pending.anchor.device))
    parameters = dense_parameters(model)
    for spread in (False, True):
        nn.utils.clip_grads_with_norm_([p for p in parameters if is_spread(p) == spread], max_norm, total)
    return total


def _finite(norm: Tensor, is_checked: bool) -> Tensor:
    if is_checked and not norm.isfinite():
        raise UsageError(f"the gradient norm is {float(norm)}, so it cannot be clipped")
    return norm
