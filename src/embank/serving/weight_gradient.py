"""Has a backward pass raise if it asks quantized tables for the gradient of per-sample weights, which they lack.

The lookup itself cannot refuse, as inference that omits `no_grad` looks the same.
"""

from typing import Any

import torch
from torch import Tensor

from embank.errors import UsageError


class RefusingGradient(torch.autograd.Function):
    """A copy of a lookup's output that depends on its per-sample weights in the autograd graph."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, weights: Tensor) -> Tensor:
        ctx.count = weights.shape[0]
        return out.clone()

    @staticmethod
    def backward(ctx: Any, values: Tensor) -> tuple[None, Tensor]:
        return None, _refuse(values, ctx.count)


@torch.library.custom_op("embank::refuse_weight_gradient", mutates_args=())
def _refuse(values: Tensor, count: int) -> Tensor:
    """An operator, since the compiler traces a backward pass that may never run."""
    raise UsageError("quantized tables give per-sample weights no gradient: detach them, or use a frozen EmbeddingBags")


_refuse.register_fake(lambda values, count: values.new_empty(count))
