"""Gradients between `backward` and `step`.

They are kept as they arrived: a batch and the output's gradient. Each table has a one-element handle Parameter,
and while the table has a gradient, the handle's `.grad` is a `PendingGradient` that stands for it. So clearing,
scaling and measuring gradients work through PyTorch's usual calls.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from embank.engine.plans import Plans
from embank.errors import UsageError
from embank.kernels.arrays import MAX_IDS, Gradient

NO_TABLES = frozenset[int]()


class Pending:
    """The gradients of one module's tables."""

    def __init__(self, plans: Plans, handles: list[Parameter]) -> None:
        self._plans, self.handles = plans, handles
        self.names = [table.name for table in plans.rows.tables]
        self.all = frozenset(range(len(handles)))
        self.tables = NO_TABLES  # those with a gradient, as of the last `refresh`
        self.passed_over = NO_TABLES  # those whose handles a dense optimizer has stepped since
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
        return self._plans.rows.update_of(table) is not None

    def add(self, gradient: Gradient) -> None:
        if self.tables:
            self.refresh()
            if sum(kept.id_count for kept in self.gradients) + gradient.id_count > MAX_IDS:
                raise UsageError(f"one step can hold at most {MAX_IDS:,} ids: step more often")
        handles, markers = self.handles, self._markers
        for table in gradient.tables - self.tables if self.tables else gradient.tables:
            handles[table].grad = markers[table]
        self.tables = self.tables | gradient.tables if self.tables else gradient.tables
        self.gradients.append(gradient)
        self._squares = None

    def refresh(self) -> frozenset[int]:
        """Forgets the gradients whose handles were cleared, as `model.zero_grad()` does. Returns their tables."""
        handles, markers = self.handles, self._markers
        cleared = [table for table in self.tables if handles[table].grad is not markers[table]]
        if not cleared:
            return NO_TABLES
        for table in cleared:
            if handles[table].grad is not None:
                raise UsageError(
                    f"the .grad of table {self.names[table]!r} was replaced. It only stands for the table's "
                    "gradient: scale it in place, or read bags.gradients()"
                )
        self.drop(tables := frozenset(cleared))
        return tables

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
        return self._plans.kernels().sums(self.of(tables), tables) if tables else {}

    def norms(self, tables: Iterable[int], order: float = 2.0) -> Tensor:
        """The norm of each table's gradient, in float32."""
        if order != 2:
            sums = self.sums(frozenset(tables := list(tables)))
            flat = [torch.nn.functional.pad(sums[table][1].flatten(), (0, 1)) for table in tables]
            return torch.stack([torch.linalg.vector_norm(values, order) for values in flat])
        if self._squares is None:
            self._squares = self._plans.kernels().squares(self.of(self.tables))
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
        """Undoes loss scaling, once, however many optimizers hold the handles. GradScaler probes with 1."""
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


class PendingGradient(Tensor):
    """A handle's `.grad`. What it can do for the table's real gradient it does, and the rest it refuses."""

    _pending: weakref.ref[Pending]
    table: int

    @classmethod
    def of(cls, pending: Pending, table: int) -> "PendingGradient":
        marker = torch.zeros_like(pending.handles[table]).as_subclass(cls)
        marker._pending, marker.table = weakref.ref(pending), table
        return marker

    def is_current(self) -> bool:
        pending = self._pending()
        return pending is not None and self.table in pending.tables

    @property
    def pending(self) -> Pending:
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


def by_module(tensors: Iterable[Any]) -> tuple[dict[Pending, list[int]], list[Any]]:
    """Splits gradients into the tables that they stand for, and ordinary tensors."""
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
        pending.drop(frozenset([gradient.table]))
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
