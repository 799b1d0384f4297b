"""One gradient norm over the dense and the table parts of a model."""

from typing import Any

import torch
from torch import Tensor, nn

from embank._util.torch_internals import eager
from embank.engine.handles import by_module
from embank.engine.parts import is_spread
from embank.errors import ConfigError, UsageError
from embank.modules.base import dense_parameters, engines_of


@eager
@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Scales dense and table gradients so that their joint norm is at most `max_norm`. Returns the norm before.

    The gradients of an id that repeats are summed first, as in a dense table.
    """
    if any(engine.in_backward for engine in engines_of(model).values()):
        raise UsageError("with in_backward=True rows are updated before they can be clipped: use clip_value=")
    if not max_norm >= 0:
        raise ConfigError(f"max_norm must not be negative, but it is {max_norm}")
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
    if error_if_nonfinite and not total.isfinite():
        raise UsageError(f"the gradient norm is {float(total)}, so it cannot be clipped")
    factor = (max_norm / (total + 1e-6)).clamp(max=1)
    for pending, tables in modules.items():
        pending.scale(tables, factor.to(pending.handles[0].device))
    parameters = dense_parameters(model)
    for spread in (False, True):
        nn.utils.clip_grads_with_norm_([p for p in parameters if is_spread(p) == spread], max_norm, total)
    return total
