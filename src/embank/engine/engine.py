"""One module's tables at work: lookups, kept gradients and steps."""

import copy
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from embank.batch import INDEX_DTYPES
from embank.engine.faults import explain
from embank.engine.pending import NO_TABLES, Pending
from embank.engine.plans import Expansion, Plans
from embank.engine.rows import Rows
from embank.engine.schema import Form, Schema
from embank.errors import BatchError, UsageError
from embank.kernels import Tables
from embank.kernels.arrays import MAX_IDS, Gradient, Layout
from embank.table import Table

_FOLD_FROM = 32  # backward passes that are kept as they came
_WARN_AFTER = 256  # backward passes without a step


class Kept(NamedTuple):
    """What a forward pass leaves for its backward pass."""

    kernels: Tables
    batch: Any
    layout: Layout
    id_count: int
    expansion: Expansion | None
    inverse: Any


class Engine:
    """Lookups may run in many threads at once. `strict` makes a bad id an error."""

    def __init__(
        self,
        tables: Sequence[Table],
        device: torch.device,
        seed: int,
        strict: bool,
        output_dtype: torch.dtype,
        joined: bool,
        handles: list[Parameter] | None = None,
        weights: list[Tensor] | None = None,
    ) -> None:
        self.schema, self.strict = Schema(tables, joined), strict
        self.rows = Rows(tables, device, seed, weights)
        self.handles = handles or [self._new_handle() for _ in tables]
        self.in_backward = NO_TABLES  # tables that step after each backward pass
        self.lock = threading.RLock()
        self._passes, self._stepped = 0, NO_TABLES
        self._pickled: list[Tensor] = []
        self._bind(output_dtype)

    def _new_handle(self, requires_grad: bool = True) -> Parameter:
        with torch.inference_mode(False):
            return Parameter(torch.zeros(1, dtype=torch.float32, device=self.rows.device), requires_grad)

    def _bind(self, output_dtype: torch.dtype) -> None:
        self.output_dtype = output_dtype
        self._plans = Plans(self.schema, self.rows, output_dtype, self.strict)
        self.pending = Pending(self._plans, self.handles)

    def forward(
        self, form: Form, ids: Tensor, offsets: Tensor, weights: Tensor | None, inverse: Tensor | None, keep: bool
    ) -> tuple[Tensor, Kept | None]:
        """The output buffer. `inverse` is the tensor from `Schema.expand`."""
        backend, (layout, expansion) = self.rows.backend, self._plans.route(form)
        ids, offsets, weights = self._checked(layout, ids, offsets, weights)
        dtype = torch.float32 if expansion else self.output_dtype
        kernels, shape = self._plans.kernels(dtype), layout.shape
        out = backend.empty(shape if shape[0] >= 0 else (ids.shape[0], shape[1]), dtype)
        batch, second = kernels.lookup(layout, ids, offsets, weights, out, keep), None
        self.check()
        if expansion:
            bags, out = out, backend.empty(expansion.layout.shape, self.output_dtype)
            if len(expansion.layout.segments) < len(self.schema.names):
                out.zero_()  # a feature without bags
            arrays = self._checked(expansion.layout, inverse, expansion.offsets, None)
            second = expansion.kernels.lookup(expansion.layout, *arrays, out, keep, bags.data_ptr())
            self.check()
        return out, Kept(kernels, batch, layout, ids.numel(), expansion, second) if keep else None

    def keep(self, form: Form, ids: Tensor, offsets: Tensor, weights: Tensor | None, inverse: Tensor | None) -> Kept:
        """What `forward` would have kept of a batch that it accepted."""
        layout, expansion = self._plans.route(form)
        kernels, second = self._plans.kernels(), None
        if expansion:
            arrays = self._checked(expansion.layout, inverse, expansion.offsets, None)
            second = expansion.kernels.keep(expansion.layout, *arrays)
        batch = kernels.keep(layout, *self._checked(layout, ids, offsets, weights))
        return Kept(kernels, batch, layout, ids.numel(), expansion, second)

    def backward(self, kept: Kept, values: Tensor, tables: frozenset[int], for_weights: bool) -> Tensor | None:
        """Keeps the output's gradient for `tables`. Returns that of the per-sample weights, if asked."""
        if kept.kernels.backend is not self.rows.backend:
            raise UsageError("the tables were moved between the forward pass and its backward pass")
        values = _in_memory(values)
        # A slice of a wider matrix, as `torch.cat` hands back, is read where it lies.
        if not values.is_contiguous() and (values.ndim != 2 or values.stride(1) != 1 or not values.stride(0)):
            values = values.contiguous()
        if kept.expansion:
            features, expanded = len(self.schema.names), values
            values = self.rows.backend.empty(kept.layout.shape, torch.float32).zero_()
            gradient = Gradient(kept.inverse, expanded, frozenset(range(features)))
            kept.expansion.sum_copies([gradient], None, values.data_ptr())
        result = kept.kernels.weight_gradient(kept.batch, values) if for_weights else None
        if tables:
            with self.lock:
                if (trainable := self.pending.trainable()) is not tables:
                    tables &= trainable
                if tables:
                    self.pending.add(Gradient(kept.batch, values, tables, None, values._version, kept.id_count))
        return result

    def end_backward(self) -> None:
        """Follows each backward pass that reached the tables, once the whole graph is done."""
        with self.lock:
            if self.in_backward:
                for update in {self.rows.update_of(table) for table in self.in_backward}:
                    if update and update.in_backward:
                        update.in_backward()
                self.step(self.in_backward)
            self.pending.secure()
            self._bound_memory()
            self._warn_if_never_stepped()

    def step(self, tables: frozenset[int], skip: Tensor | None = None) -> None:
        """Updates those of `tables` that have a gradient, unless `skip` is non-zero, and consumes it."""
        with self.lock:
            pending = self.pending
            pending.refresh()
            if pending.lost and (lost := pending.lost & tables):
                pending.lost -= tables
                raise UsageError(
                    f"the gradient of table {pending.names[min(lost)]!r} was cleared by a dense optimizer's "
                    "zero_grad() before this step. Step both optimizers first, join them with "
                    "embank.optim.Combined, or give the dense one embank.optim.dense_parameters(model)"
                )
            if tables is not pending.tables:
                tables = tables & pending.tables
            if not tables:
                return
            self.check()
            self._plans.updater(tables)(pending.of(tables), skip)
            pending.drop(tables)
            self._pickled = []
            if self._stepped is not tables:
                self._stepped = tables if self._stepped <= tables else self._stepped | tables

    def check(self, wait: bool = False) -> None:
        """Raises if a batch had a fault. A GPU reports one late, unless `wait` is set."""
        if fault := self.rows.backend.take_fault(wait):
            if self.rows.device.type != "cpu":
                with self.lock:
                    self.pending.drop(self.pending.all)
            raise explain(fault, self.schema, self.rows)

    def move(self, device: torch.device, dtypes: Mapping[torch.dtype, torch.dtype], keep_values: bool) -> None:
        """Moves the tables to `device`, and converts weights and output by `dtypes`."""
        with self.lock:
            self.settle()
            self.pending.refresh()
            if self.pending.tables:
                raise UsageError("tables cannot move while they have a gradient: call step() or zero_grad() first")
            self.rows.move(device, dtypes, keep_values)
            self._pickled = []
            for handle in self.handles:
                # Optimizers hold the handles, so each must stay the same object.
                if handle.device != self.rows.device:
                    if "meta" in (handle.device.type, device.type):
                        torch.utils.swap_tensors(handle, self._new_handle(handle.requires_grad))
                    else:
                        handle.grad, handle.data = None, self._new_handle().data
            self._bind(dtypes[self.output_dtype])

    def settle(self) -> None:
        """Waits for any fault to surface, before rows are read or replaced."""
        if self.rows.device.type != "meta":
            self.check(wait=True)

    def _checked(self, layout: Layout, ids: Any, offsets: Tensor, weights: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        """The arrays as kernels may read them."""
        device = self.rows.device
        for array in (ids, offsets) if weights is None else (ids, offsets, weights):
            if array.device != device:
                raise BatchError(f"the batch is on {array.device}, but the tables are on {device}: use batch.to(...)")
        if ids.numel() > MAX_IDS or layout.bags > MAX_IDS:
            raise BatchError(f"a batch can have at most {MAX_IDS:,} ids and as many bags")
        sized = offsets.numel() == layout.bags + 1 and (weights is None or weights.numel() == ids.numel())
        if not sized or ids.dtype not in INDEX_DTYPES or offsets.dtype not in INDEX_DTYPES:
            raise BatchError("the batch's tensors changed their size or dtype after it was made")
        weights = None if weights is None else _in_memory(weights).float().contiguous()
        return _in_memory(ids).contiguous(), _in_memory(offsets).contiguous(), weights

    def _bound_memory(self) -> None:
        gradients = self.pending.gradients
        # Folding only once the newer gradients outweigh the first keeps the total work linear.
        if len(gradients) >= _FOLD_FROM and sum(g.values.numel() for g in gradients) >= 2 * gradients[0].values.numel():
            self._fold()

    def _warn_if_never_stepped(self) -> None:
        self._passes += 1
        if self._passes == _WARN_AFTER and (idle := self.pending.tables - self._stepped):
            warnings.warn(
                f"tables {[self.pending.names[table] for table in sorted(idle)]} have had no update in "
                f"{_WARN_AFTER} backward passes. Step an optimizer from embank.optim on them, or freeze them",
                stacklevel=2,
            )

    def _fold(self) -> None:
        """Replaces the kept gradients by their sums, so that they never take much more memory than the tables."""
        pending = self.pending
        sums = pending.sums(pending.tables)
        layout, offsets = self.schema.rows_layout({table: len(rows) for table, (rows, _) in sums.items()})
        ids, values = (torch.cat([sums[table][part].flatten() for table in sorted(sums)]) for part in (0, 1))
        batch = self._plans.kernels().keep(layout, ids, self.rows.backend.upload(offsets), None)
        pending.gradients = [Gradient(batch, values, pending.tables, id_count=len(ids))]

    def __reduce__(self) -> tuple[Any, ...]:
        self.settle()
        settings = self.rows.seed, self.strict, self.output_dtype, self.schema.joined
        # torch.multiprocessing moves these to shared memory, which must last until the other process has it.
        self._pickled = [self.rows.weight(table) for table in range(len(self.handles))]
        return _restore, (self.rows.tables, settings, self.handles, self._pickled)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Engine":
        tables, settings, handles, weights = self.__reduce__()[1]
        return _restore(tables, settings, copy.deepcopy(handles, memo), weights)


def _in_memory(tensor: Tensor) -> Tensor:
    """`tensor` with its values at its address. Autograd's lazy zeros and tensor subclasses have none there."""
    if type(tensor) is Tensor and tensor.layout is torch.strided and tensor.data_ptr() and not tensor.is_neg():
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach().to_dense())


def _restore(
    tables: Sequence[Table],
    settings: tuple[int, bool, torch.dtype, bool],
    handles: list[Parameter],
    weights: list[Tensor],
) -> Engine:
    """A copy has the weights alone. As in PyTorch, an optimizer's state goes with the optimizer."""
    engine = Engine(tables, weights[0].device, *settings, handles)
    for table, weight in enumerate(weights):
        engine.rows.weight(table).copy_(weight)
    return engine
