"""The one-element Parameter that stands for a table in `parameters()` and in autograd, and its `.grad`."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from embank._util.threads import new_lock
from embank._util.torch_internals import (
    eager,
    intercept_backward_inputs,
    is_called_by,
    keep_hook,
    subclasses_off,
    unscale_and_check,
    untraced,
)
from embank.errors import UsageError
from embank.tables.watched import WatchedTensor, Watcher, watch, writes_in_place

if TYPE_CHECKING:
    from embank.engine.gradients import PendingGradients

OWN_HOOKS = 2  # that `install_hooks` registers with all optimizers
VALUE = 2.0**-30  # of every handle: too small to show in a norm, but a penalty on it has a gradient
WRITTEN = (
    "a write through parameters() cannot reach the rows of a table. To initialize, use Table(init=...) and "
    "embank.optim.dense_parameters(model). To average, as AveragedModel does, use the tensors in state_dict()"
)

dense_step_hooks: list[Callable[[Any], object]] = []  # each is called with a dense optimizer that has just stepped

_listing = new_lock()  # held by the backward pass that `PendingGradients.listed` is about


class Handle(nn.Parameter):
    """A table's proxy parameter.

    Its value means nothing, so writing to it and training it are refused. Its `requires_grad` freezes the table, and
    its `.grad` is a `HandleGradient` for as long as the table has a gradient.

    Each handle in an autograd graph would cost a step 2 µs, so a lookup has one anchor there for them all, and
    `_with_anchors` adds that to any backward pass that lists a handle in its `inputs`.
    """

    _pending: "Callable[[], PendingGradients | None]" = staticmethod(lambda: None)
    _frozen_original: "Callable[[], Handle | None]" = staticmethod(lambda: None)
    _gradient: "HandleGradient | None" = None
    table = 0

    @staticmethod
    def of(parameter: nn.Parameter, pending: "PendingGradients", table: int) -> "Handle":
        """Turns `parameter` into a table's handle in place, since a copied optimizer may hold it already."""
        parameter.__class__ = Handle
        assert isinstance(parameter, Handle)
        parameter._pending, parameter.table, parameter._gradient = weakref.ref(pending), table, None
        if not pending.is_adapters:
            keep_hook(parameter, partial(_refuse_penalty, pending.names[table]))
        return parameter

    def belongs_to(self, pending: "PendingGradients") -> bool:
        return self._pending() is pending

    def detach(self) -> Tensor:
        if torch.compiler.is_compiling() or is_called_by("torch._", 2):  # the compiler takes no subclass
            return Tensor.detach(self)
        # A copy, so that DDP's broadcast is no write to the handle.
        return watch(Tensor.detach(self).clone(), Watcher(self._before_use, is_copy=True))

    def _before_use(self, writes: bool) -> None:
        if writes:
            self.check_write()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, WatchedTensor) and value._watcher.before == self._before_use:
            return  # its own, as in `p.data = p.data.contiguous()`
        is_flattened = value.untyped_storage().nbytes() > value.nbytes  # as by `vector_to_parameters`
        if value.device != self.device or not (is_flattened and (value == VALUE).all()):
            self.check_write()

    def check_write(self) -> None:
        """Raises, unless it is right that a write to this handle leaves the rows as they are."""
        if (pending := self._pending()) is None or pending.is_adapters or self.table in pending.assigned:
            return
        # An average of frozen rows is those rows, which a copy has already.
        if (original := self._frozen_original()) is None or original.requires_grad or self.requires_grad:
            raise UsageError(WRITTEN)

    def __deepcopy__(self, memo: Any) -> Any:
        with torch.inference_mode(False):  # or it would have no version
            copied = super().__deepcopy__(memo)
        if not self.requires_grad:
            copied._frozen_original = weakref.ref(self)
        return copied

    @property
    @untraced
    def grad(self) -> Tensor | None:
        if (pending := self._pending()) is None:
            return None
        if self.table not in pending.tables or self.table in pending.hidden:
            return pending.assigned.get(self.table)
        if self._gradient is None:
            self._gradient = HandleGradient.of(pending, self.table)
        return self._gradient

    @grad.setter
    @untraced
    def grad(self, value: Tensor | None) -> None:
        if (pending := self._pending()) is None:
            return
        if value is None:
            if pending.assigned.pop(self.table, None) is not None:
                pending.note_version()  # a dense optimizer may have stepped the handle
            if self.table in pending.tables:
                pending.hidden.add(self.table)
        elif isinstance(value, HandleGradient) and (value.pending, value.table) == (pending, self.table):
            pending.hidden.discard(self.table)
        elif self.table in pending.refresh():
            raise UsageError(
                f"the .grad of table {pending.names[self.table]!r} cannot be replaced. It only stands for the table's "
                "gradient: scale it in place, or read bags.gradients()"
            )
        else:  # as torch.distributed.checkpoint does, to have an optimizer make its state
            pending.assigned[self.table] = value

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad  # torch's other name for it

    def register_hook(self, hook: Any) -> Any:
        self._join_graphs()
        return super().register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        self._join_graphs()
        return super().register_post_accumulate_grad_hook(hook)

    def _join_graphs(self) -> None:
        if pending := self._pending():
            pending.has_hooks = True

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = nn.Parameter(Tensor.detach(self), self.requires_grad)  # which `torch.load` accepts
        vars(plain).update({name: value for name, value in vars(self).items() if name not in vars(Handle)})
        return plain.__reduce_ex__(protocol)


def _checked_write(handle: Handle, *_: Any, **__: Any) -> Handle:
    handle.check_write()
    return handle


# With `__torch_function__` in their place, every read of a handle's `requires_grad` would cost a microsecond.
for _name in dir(Tensor):
    if writes_in_place(_name, {}):
        setattr(Handle, _name, _checked_write)


def _refuse_penalty(name: str, gradient: Tensor | None) -> None:
    """Lookups give a handle no gradient, so one that is not zero comes from arithmetic on it."""
    if gradient is not None and not (gradient.is_cuda and torch.cuda.is_current_stream_capturing()) and gradient.any():
        raise UsageError(
            f"a loss that is computed from parameters() cannot reach the rows of table {name!r}. Sum a penalty over "
            "embank.optim.dense_parameters(model), and give the tables' optimizer weight_decay="
        )


@untraced
def _with_anchors(run: Callable[[Any], Any], inputs: tuple[Any, ...], accumulates: bool) -> Any:
    """Runs a backward pass so that it reaches the lookups of the handles in `inputs`, and notes which those are."""
    listed: dict[PendingGradients, set[int]] = defaultdict(set)
    for one in inputs:
        leaf = getattr(one.node, "variable", None) if isinstance(one, GradientEdge) else one
        if isinstance(leaf, Handle) and leaf.requires_grad and (pending := leaf._pending()):
            listed[pending].add(leaf.table)
    if not listed:
        return run(inputs)
    anchors = [pending.anchor for pending in listed]
    if not accumulates:  # `torch.autograd.grad`, which a lookup refuses if it is reached
        return run((*anchors, *inputs))[len(anchors) :]
    with _listing:
        try:
            for pending, tables in listed.items():
                pending.listed = frozenset(tables)
            return run((*inputs, *anchors))
        finally:
            for pending in listed:
                pending.listed = frozenset()


class HandleGradient(Tensor):
    """A handle's `.grad`. It passes norms, scaling and clearing on to the real gradient, and refuses the rest."""

    _pending: weakref.ref["PendingGradients"]
    table: int

    @classmethod
    def of(cls, pending: "PendingGradients", table: int) -> "HandleGradient":
        with torch.inference_mode(False):
            gradient = torch.zeros_like(pending.anchor).as_subclass(cls)
        gradient._pending, gradient.table = weakref.ref(pending), table
        return gradient

    def is_current(self) -> bool:
        pending = self._pending()
        return pending is not None and self.table in pending.tables

    @property
    def pending(self) -> "PendingGradients":
        pending = self._pending()
        if pending is None or not self.is_current():
            raise UsageError("this gradient is gone: optimizer.step() and zero_grad() consume it")
        return pending

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"HandleGradient(table {self.table})"

    def __deepcopy__(self, memo: Any) -> None:
        return None

    @classmethod
    @untraced
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = func.__name__
        if name == "__get__":
            name = func.__self__.__name__
        with subclasses_off():
            if name in _OPERATIONS:
                return _OPERATIONS[name](*args, **(kwargs or {}))
            result = func(*args, **(kwargs or {})) if name.startswith(_DESCRIPTIONS) else NotImplemented
        if result is NotImplemented:
            raise UsageError(
                f"{name} cannot act on the gradient of an embank table. Read it with bags.gradients(), clip values "
                "with the optimizer's clip_value=, or leave tables out with embank.optim.dense_parameters(model)"
            )
        return result


def by_module(tensors: Iterable[Any]) -> tuple[dict["PendingGradients", list[int]], list[Any]]:
    """Sorts `.grad` values into ordinary tensors and, by module, the tables that the others stand for."""
    tables, others = defaultdict(list), []
    for tensor in tensors:
        if type(tensor) is HandleGradient:
            tables[tensor.pending].append(tensor.table)
        else:
            others.append(tensor)
    return tables, others


def _norm(gradient: Tensor, ord: Any = 2, *_: Any, p: Any = None, dtype: Any = None, **__: Any) -> Tensor:
    order = ord if p is None else p
    if not isinstance(gradient, HandleGradient):
        return torch.linalg.vector_norm(gradient, order, dtype=dtype)
    return gradient.pending.norms([gradient.table], 2.0 if order == "fro" else float(order))[0].to(dtype)


def _multiply(gradient: Tensor, other: Any) -> Tensor:
    if isinstance(other, HandleGradient) or (isinstance(other, Tensor) and other.numel() > 1):
        raise UsageError("the gradient of an embank table can only be multiplied by one number")
    if not isinstance(gradient, HandleGradient):
        return gradient.mul_(other)
    gradient.pending.scale([gradient.table], other)
    return gradient


def _zero(gradient: Tensor) -> Tensor:
    if not isinstance(gradient, HandleGradient):
        return gradient.zero_()
    if (pending := gradient._pending()) is not None:
        pending.clear(frozenset([gradient.table]))
    return gradient


@eager
def _unscale(gradients: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    modules, others = by_module(gradients)
    if others:
        unscale_and_check(others, found_inf, inverse_scale)
    for pending, tables in modules.items():
        pending.unscale(tables, inverse_scale)
        found_inf.masked_fill_(~(pending.norms(tables).max() < math.inf), 1)


def _each(operation: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    return lambda gradients, *args, **kwargs: [operation(gradient, *args, **kwargs) for gradient in gradients]


def _divide(gradient: Tensor, other: Any) -> Tensor:
    return _multiply(gradient, 1 / other) if isinstance(gradient, HandleGradient) else gradient.div_(other)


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


@cache
def install_hooks() -> None:
    """Makes handles work in `backward(inputs=...)`, and hides their gradients from torch's optimizers."""
    intercept_backward_inputs(_with_anchors)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


_hidden: weakref.WeakKeyDictionary[Any, dict["PendingGradients", list[int]]] = weakref.WeakKeyDictionary()


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or getattr(optimizer, "trains_tables", False):
        return None
    _hide_gradients(optimizer)
    closure = kwargs.get("closure", args[1] if len(args) == 2 else None)
    if not callable(closure):
        return None

    def with_gradients() -> Any:
        _show_gradients(optimizer)
        loss = closure()
        _hide_gradients(optimizer)
        return loss

    if "closure" in kwargs:
        return args, {**kwargs, "closure": with_gradients}
    return (args[0], with_gradients), kwargs


def _after_step(optimizer: Any, *_: Any) -> None:
    _show_gradients(optimizer)
    if dense_step_hooks and not getattr(optimizer, "trains_tables", False):
        _run_dense_step_hooks(optimizer)


@eager
def _run_dense_step_hooks(optimizer: Any) -> None:
    for hook in dense_step_hooks[:]:
        hook(optimizer)


def _hide_gradients(optimizer: Any) -> None:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    modules, _ = by_module(parameter.grad for parameter in parameters if issubclass(type(parameter), Handle))
    for pending, tables in modules.items():
        if untrained := [table for table in tables if not pending.has_optimizer(table)]:
            raise UsageError(
                f"{type(optimizer).__name__} cannot train table {pending.names[untrained[0]]!r}. Freeze it, or add "
                f"an optimizer from embank.optim: optimizer = embank.optim.Combined(optimizer, {_like(optimizer)})"
            )
    for pending, tables in modules.items():
        pending.hidden.update(tables)
        pending.passed_over = pending.passed_over.union(tables)
    if modules:
        _hidden[optimizer] = modules


def _like(optimizer: Any) -> str:
    """The code for an optimizer of tables that is like one of torch's."""
    kind, options = type(optimizer).__name__.removeprefix("Sparse"), getattr(optimizer, "defaults", {})
    if kind not in ("SGD", "Adagrad", "Adam", "AdamW"):
        return "embank.optim.RowwiseAdagrad(model, lr=0.05)"
    names = [name for name in ("lr", "momentum", "betas", "eps", "weight_decay") if name in options]
    return f"embank.optim.{kind}(model{''.join(f', {name}={options[name]}' for name in names)})"


def _show_gradients(optimizer: Any) -> None:
    if not torch.compiler.is_compiling() and _hidden:
        for pending, tables in _hidden.pop(optimizer, {}).items():
            pending.hidden.difference_update(tables)
