"""One module's tables at work: lookups, kept gradients and steps."""

import contextlib
import copy
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from embank.cache.settings import Cache
from embank.engine import claims
from embank.engine.anchors import Anchors
from embank.engine.inputs import in_memory
from embank.engine.pending import NO_TABLES, Pending
from embank.engine.placement import outlasts_module
from embank.engine.reader import Kept, Reader
from embank.engine.rows import Rows
from embank.engine.schema import Form, Schema
from embank.engine.sharding import Sharding
from embank.errors import UsageError
from embank.kernels.arrays import Gradient
from embank.table import Table

_FOLD_FROM = 32  # backward passes that are kept as they came
_WARN_AFTER = 256  # backward passes without a step


class Engine(Reader):
    """A `Reader` whose rows are trained. With a `sharding`, its tables are one rank's shards."""

    rows: Rows
    anchors_kind = Anchors
    rows_kind = Rows  # a subclass may lay the memory out in its own way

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
        cache: Cache | None = None,
        sharding: Sharding | None = None,
    ) -> None:
        schema, self.sharding = Schema(tables, joined, by_rank=bool(sharding)), sharding
        self.rows = self.rows_kind(tables, device, seed, weights, cache)
        self.handles = handles or [self._new_handle() for _ in tables]
        self.anchors = self.anchors_kind(self.handles)
        self.in_backward = NO_TABLES  # tables that step after each backward pass
        self.lock = threading.RLock()
        self._passes, self._stepped = 0, NO_TABLES  # backward passes so far, and the tables that were ever stepped
        self._held, self._unannounced = 0, False  # open `one_step` contexts, and whether `_announce` has a step due
        self._pickled: list[Tensor] = []  # see `__reduce__`
        super().__init__(schema, self.rows, strict, output_dtype)

    def _new_handle(self, requires_grad: bool = True) -> Parameter:
        with torch.inference_mode(False):
            return Parameter(torch.zeros(1, dtype=torch.float32, device=self.rows.device), requires_grad)

    def _bind(self, output_dtype: torch.dtype) -> None:
        super()._bind(self.sharding.wire_dtype if self.sharding else output_dtype)
        self.output_dtype, self.pending = output_dtype, Pending(self.rows, self._plans, self.handles, self.sharding)

    @property
    def whole_tables(self) -> tuple[Table, ...]:
        """The tables as the user declared them, and not this rank's shards."""
        return self.sharding.tables if self.sharding else self.rows.tables

    def check_rows(self) -> None:
        """Raises if a store's rows cannot be used until a checkpoint is loaded."""
        self.rows.check_maps()
        if self.sharding:
            self.sharding.check_stores()

    def keep(self, form: Form, ids: Tensor, offsets: Tensor, weights: Tensor | None, inverse: Tensor | None) -> Kept:
        """What `forward` would have kept of a batch that it accepted."""
        layout, expansion = self._plans.route(form)
        second = None
        if expansion:
            arrays = self._checked(expansion.layout, inverse, expansion.offsets, None)
            second = expansion.kernels.save(expansion.layout, *arrays)
        batch, claim = claims.keep(self._plans, layout, *self._checked(layout, ids, offsets, weights))
        return Kept(self._plans.kernels(), batch, layout, ids.numel(), expansion, second, claim)

    def backward(self, kept: Kept, values: Tensor, tables: frozenset[int], for_weights: bool) -> Tensor | None:
        """Keeps the output's gradient for `tables`. Returns that of the per-sample weights, if asked."""
        if kept.kernels.backend is not self.rows.backend:
            raise UsageError("the tables were moved between the forward pass and its backward pass")
        values = in_memory(values)
        # A slice of a wider matrix, as `torch.cat` hands back, is read where it lies.
        if not values.is_contiguous() and (values.ndim != 2 or values.stride(1) != 1 or not values.stride(0)):
            values = values.contiguous()
        if kept.expansion:
            features, expanded = len(self.schema.names), values
            values = self.rows.backend.empty(kept.layout.shape, torch.float32).zero_()
            gradient = Gradient(kept.inverse, expanded, frozenset(range(features)))
            kept.expansion.sum_copies([gradient], None, values.data_ptr())
        gradient, result = Gradient(kept.batch, values, tables, None, values._version, kept.id_count, kept.claim), None
        if for_weights:
            with claims.steady(self._plans, [gradient]):
                result = self._plans.kernels().weight_gradient(gradient.batch, values)
        if tables:
            with self.lock:
                if (trainable := self.pending.trainable()) is not tables:
                    gradient.tables &= trainable
                if gradient.tables:
                    self.pending.add(gradient)
        return result

    def end_backward(self) -> None:
        """Runs at the end of each backward pass that reached the tables."""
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
                self.anchors.selective |= not pending.trainable().isdisjoint(tables - pending.tables - self.in_backward)
                tables = tables & pending.tables
            if not tables:
                return
            self.check()
            gradients = pending.of(tables)
            self.rows.will_change()
            if self.rows.caches:
                self._update_cached(gradients, tables, skip)
            else:
                self._plans.updater(tables, self.rows.program_of)(gradients, skip)
            pending.drop(tables)
            self._pickled = []
            if self._stepped is not tables:
                self._stepped = tables if self._stepped <= tables else self._stepped | tables
            self._end_step(tables)
            if self.rows.changes:
                self._unannounced = True
                self._announce()

    def _end_step(self, tables: frozenset[int]) -> None:
        """For subclasses. It runs after `tables` were updated, when none of them has a gradient."""

    def settle_owners(self) -> None:
        """For engines with id maps: records the rows that ids were given since the last step as changed."""

    @contextlib.contextmanager
    def one_step(self) -> Iterator[None]:
        """A context whose steps, those of dense optimizers too, reach the followers of changes as one."""
        self._held += 1
        try:
            yield
        finally:
            self._held -= 1
        self._announce()

    def _announce(self) -> None:
        """Tells the followers of changes that a step is done, once no optimizer has a gradient left to apply."""
        pending = self.pending
        if self._unannounced and not self._held and not any(map(pending.has_optimizer, pending.tables)):
            self._unannounced = False
            for cursor in self.rows.changes.cursors if self.rows.changes else ():
                cursor.after_step()

    def _update_cached(self, gradients: list[Gradient], tables: frozenset[int], skip: Tensor | None) -> None:
        with claims.steady(self._plans, gradients, changing=True):
            for gradient in gradients:
                if gradient.saved.pins and (skip is None or not skip.is_cpu or not skip.item()):
                    gradient.saved.pins.trained.append(gradient.tables & tables)
            self._plans.updater(tables, self.rows.program_of)(gradients, skip)

    def _on_fault(self) -> None:
        if self.rows.device.type != "cpu":
            with self.lock:
                self.pending.drop(self.pending.all)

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
                        # torch.utils.swap_tensors would refuse a handle that torch.compile has seen.
                        torch._C._swap_tensor_impl(handle, self._new_handle(handle.requires_grad))
                    else:
                        handle.grad, handle.data = None, self._new_handle().data
            self._bind(dtypes[self.output_dtype])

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
        batch, claim = claims.keep(self._plans, layout, ids, self.rows.backend.upload(offsets), None)
        pending.gradients = [Gradient(batch, values, pending.tables, id_count=len(ids), saved=claim)]

    def __reduce__(self) -> tuple[Any, ...]:
        self.settle()
        rows, settings = self.rows, (self.rows.seed, self.strict, self.output_dtype, self.schema.joined)
        if lasting := [table.name for table in rows.tables if outlasts_module(table)]:
            raise UsageError(f"table {lasting[0]!r} is in a store, so its module cannot be copied: use embank.save")
        weights = [rows.weight(table) for table in range(len(self.handles))]
        # torch.multiprocessing moves these to shared memory, which must last until the other process has it.
        self._pickled = [weight if isinstance(weight, Tensor) else copy.deepcopy(weight) for weight in weights]
        maps = {table: {key: array.clone() for key, array in one.state().items()} for table, one in rows.maps.items()}
        weights, self._pickled = self._pickled, [*self._pickled, *(a for one in maps.values() for a in one.values())]
        return _restore, (rows.tables, settings, self.handles, weights, rows.cache, type(self), maps)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Engine":
        tables, settings, handles, *rest = self.__reduce__()[1]
        return _restore(tables, settings, copy.deepcopy(handles, memo), *rest)


def _restore(
    tables: Sequence[Table],
    settings: tuple[int, bool, torch.dtype, bool],
    handles: list[Parameter],
    weights: list[Tensor],
    cache: Cache | None = None,
    kind: type[Engine] = Engine,
    maps: Mapping[int, Mapping[str, Tensor]] | None = None,
) -> Engine:
    """Builds a copy from the weights and id maps. As in PyTorch, an optimizer's state goes with the optimizer."""
    engine = kind(tables, handles[0].device, *settings, handles, cache=cache)
    for table, weight in enumerate(weights):
        engine.rows.weight(table).copy_(weight)
    for table, state in (maps or {}).items():
        engine.rows.maps[table].load(state)
    return engine
