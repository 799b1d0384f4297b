"""What a handle's `.grad` is: a stand-in that passes PyTorch's usual calls on to the table's real gradient."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from embank.errors import UsageError

if TYPE_CHECKING:
    from embank.engine.pending import Pending


class PendingGradient(Tensor):
    """It passes norms, scaling and clearing on to the table's real gradient, and refuses all other operations."""

    _pending: weakref.ref["Pending"]
    table: int

    @classmethod
    def of(cls, pending: "Pending", table: int) -> "PendingGradient":
        marker = torch.zeros_like(pending.handles[table]).as_subclass(cls)
        marker._pending, marker.table = weakref.ref(pending), table
        return marker

    def is_current(self) -> bool:
        pending = self._pending()
        return pending is not None and self.table in pending.tables

    @property
    def pending(self) -> "Pending":
        pending = self._pending()
        if pending is None or not self.is_current():
            raise UsageError("this gradient is gone: optimizer.step() and zero_grad() consume it")
        return pending

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"PendingGradient(table {self.table})"

    def __deepcopy__(self, memo: Any) -> None:
        return None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = func.__name__
        if name == "__get__":
            name = func.__self__.__name__
        with torch._C.DisableTorchFunctionSubclass():
            if name in _OPERATIONS:
                return _OPERATIONS[name](*args, **(kwargs or {}))
            result = func(*args, **(kwargs or {})) if name.startswith(_DESCRIPTIONS) else NotImplemented
        if result is NotImplemented:
            raise UsageError(
                f"{name} cannot act on the gradient of an embank table. Read it with bags.gradients(), clip values "
                "with the optimizer's clip_value=, or leave tables out with embank.optim.dense_parameters(model)"
            )
        return result


def by_module(tensors: Iterable[Any]) -> tuple[dict["Pending", list[int]], list[Any]]:
    """Sorts `.grad` values into ordinary tensors and, by module, the tables that the others stand for."""
    tables, others = defaultdict(list), []
    for tensor in tensors:
        if type(tensor) is PendingGradient:
            tables[tensor.pending].append(tensor.table)
        else:
            others.append(tensor)
    return tables, others


def _norm(gradient: Tensor, ord: Any = 2, *_: Any, p: Any = None, dtype: Any = None, **__: Any) -> Tensor:
    order = ord if p is None else p
    if not isinstance(gradient, PendingGradient):
        return torch.linalg.vector_norm(gradient, order, dtype=dtype)
    return gradient.pending.norms([gradient.table], 2.0 if order == "fro" else float(order))[0].to(dtype)


def _multiply(gradient: Tensor, other: Any) -> Tensor:
    if isinstance(other, PendingGradient) or (isinstance(other, Tensor) and other.numel() > 1):
        raise UsageError("the gradient of an embank table can only be multiplied by one number")
    if not isinstance(gradient, PendingGradient):
        return gradient.mul_(other)
    gradient.pending.scale([gradient.table], other)
    return gradient


def _zero(gradient: Tensor) -> Tensor:
    if not isinstance(gradient, PendingGradient):
        return gradient.zero_()
    if (pending := gradient._pending()) is not None:
        pending.clear(frozenset([gradient.table]))
    return gradient


def _unscale(gradients: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    modules, others = by_module(gradients)
    if others:
        torch._amp_foreach_non_finite_check_and_unscale_(others, found_inf, inverse_scale)
    for pending, tables in modules.items():
        pending.unscale(tables, inverse_scale)
        found_inf.masked_fill_(~(pending.norms(tables).max() < math.inf), 1)


def _each(operation: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    return lambda gradients, *args, **kwargs: [operation(gradient, *args, **kwargs) for gradient in gradients]


def _divide(gradient: Tensor, other: Any) -> Tensor:
    return _multiply(gradient, 1 / other) if isinstance(gradient, PendingGradient) else gradient.div_(other)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["data", "detach", "detach_", "requires_grad_"], lambda gradient, *_: gradient),
    **dict.fromkeys(["norm", "linalg_norm", "linalg_vector_norm"], _norm),
    **dict.fromkeys(["mul_", "__imul__"], _multiply),
    **dict.fromkeys(["div_", "__itruediv__", "__idiv__"], _divide),
    "isfinite": lambda gradient: _norm(gradient).isfinite().reshape(1),
    "isnan": lambda gradient: _norm(gradient).isnan().reshape(1),
    "isinf": lambda gradient: _norm(gradient).isinf().reshape(1),
    "zero_": _zero,
    "_foreach_norm": _each(_norm),
    "_foreach_mul_": _each(_multiply),
    "_foreach_div_": _each(_divide),
    "_foreach_zero_": _each(_zero),
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
}
# Calls that only describe the tensor, by the start of their names.
_DESCRIPTIONS = (
    *("dtype", "device", "layout", "shape", "size", "stride", "dim", "ndim", "numel", "element_size", "names"),
    *("requires_grad", "grad", "is_", "_is_", "_base", "_version", "storage_offset", "untyped_storage", "__len__"),
)
