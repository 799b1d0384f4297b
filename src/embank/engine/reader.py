"""The way from a batch to its output, which training and serving share."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from embank import origins
from embank.engine.faults import explain
from embank.engine.inputs import Arrays, checked_batch, private_copies
from embank.engine.memory import Memory
from embank.engine.plans import Expansion, Plans
from embank.engine.schema import Form, Schema
from embank.kernels import Kernels
from embank.kernels.arrays import Layout


class Kept(NamedTuple):
    """What a forward pass leaves for its backward pass."""

    kernels: Kernels
    batch: Any
    layout: Layout
    id_count: int
    expansion: Expansion | None
    inverse: Any
    claim: Any
    source: Any = None


class Reader:
    """Looks batches up, in any number of threads at once. `strict` makes a bad id an error."""

    # None without id maps. With them, a number that changes whenever an id's row may have, and `_rows_of` checks ids.
    mapping: int | None = None

    def __init__(self, schema: Schema, rows: Memory, strict: bool, output_dtype: torch.dtype) -> None:
        self.schema, self.rows, self.strict = schema, rows, strict
        self._bind(output_dtype)

    def _bind(self, output_dtype: torch.dtype) -> None:
        self.output_dtype = output_dtype
        self._plans = Plans(self.schema, self.rows, output_dtype, self.strict)

    def forward(
        self,
        form: Form,
        ids: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        inverse: Tensor | None,
        keep: bool,
        mapped: Arrays | None = None,
    ) -> tuple[Tensor, Kept | None]:
        """The output buffer and, with `keep`, what the backward pass needs.

        `inverse` is the tensor from `Schema.expand`. `mapped` is the batch with rows in place of ids, if the caller has
        worked those out already.
        """
        backend, (layout, expansion) = self.rows.backend, self._plans.route(form)
        given, (ids, offsets, weights) = (ids, offsets), mapped or self._mapped(layout, ids, offsets, weights)
        dtype, shape = torch.float32 if expansion else self._plans.output_dtype, layout.shape
        out = backend.empty(shape if shape[0] >= 0 else (ids.shape[0], shape[1]), dtype)
        caches, source = self.rows.caches, None
        if keep and (mapped or (caches and caches.stored)):  # such a batch may have to be kept anew
            source = ids, offsets, weights = ids if mapped else ids.clone(), *private_copies(offsets, weights)
        if caches:
            kernels, batch, claim = self._through_cache(
                form, layout, given, ids, offsets, weights, out, keep, source is not None
            )
        else:
            kernels, claim = self._plans.kernels(dtype), None
            batch = kernels.lookup(layout, ids, offsets, weights, out, keep, private=source is not None)
        self.check()
        second = None
        if expansion:
            bags, out = out, backend.empty(expansion.layout.shape, self.output_dtype)
            if len(expansion.layout.segments) < len(self.schema.names):
                out.zero_()  # a feature without bags
            arrays = self._checked(expansion.layout, inverse, expansion.offsets, None)
            second = expansion.kernels.lookup(expansion.layout, *arrays, out, keep, bags.data_ptr())
            self.check()
        return out, Kept(kernels, batch, layout, ids.numel(), expansion, second, claim, source) if keep else None

    def prefetch(self, form: Form, ids: Tensor, offsets: Tensor) -> None:
        """Starts to bring a batch's rows into the caches. The batch may be on the CPU still."""
        if self.rows.caches:
            layout = self._plans.route(form)[0]
            arrays = partial(self._checked, layout, ids, offsets, None, ids.device if ids.is_cpu else None)
            origin, snapshot = origins.remember(ids, offsets, self.rows.device.type == "cuda", arrays)
            self._start_prefetch(form, layout, snapshot, origin)

    def _start_prefetch(self, form: Form, layout: Layout, snapshot: origins.Snapshot, origin: origins.Origin) -> None:
        if caches := self.rows.caches:
            ids, offsets, mapping = snapshot.ids, snapshot.offsets, self.mapping
            if mapping is not None:
                ids, offsets = (array.to(self.rows.device, non_blocking=True) for array in (ids, offsets))
            rows = self._rows_ahead(layout, ids, offsets)
            caches.prefetch((form[:4], mapping), layout, rows, offsets, origin, self.strict and mapping is None)

    def _through_cache(
        self,
        form: Form,
        layout: Layout,
        given: tuple[Tensor, Tensor],
        ids: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        out: Tensor,
        keep: bool,
        private: bool,
    ) -> tuple[Kernels, Any, Any]:
        """Looks a batch up. Returns the kernels, what they kept, and the claim that pins its rows."""
        while True:
            caches, mapping = self.rows.caches, self.mapping
            assert caches
            origin = origins.origin_of(*given) if caches.expects_a_batch else None
            claim = caches.claim((form[:4], mapping), layout, ids, offsets, origin, self.strict and mapping is None)
            version, kernels = self.rows.version, self._plans.kernels(out.dtype)
            if self.rows.caches is caches:  # or else another thread has changed the columns meanwhile
                break
        if claim.pins and claim.pins.fault:
            raise explain(claim.pins.fault, self.schema, self.rows, is_late=False)
        places = claim.ticket.places if claim.ticket else None
        batch = kernels.lookup(layout, claim.slots(ids), offsets, weights, out, keep, 0, places, private)
        caches.looked_up(claim)
        if keep:
            claim.remember(version, layout, ids, offsets, weights)
        return kernels, batch, claim

    def check(self, wait: bool = False) -> None:
        """Raises if a batch had a fault. A GPU reports one late, unless `wait` is set."""
        if fault := self.rows.backend.take_bad_input(wait):
            self._on_fault()
            raise explain(fault, self.schema, self.rows, is_late=self.rows.device.type != "cpu")

    def settle(self) -> None:
        """Waits for any fault to surface, before rows are read or replaced."""
        if self.rows.device.type != "meta":
            self.check(wait=True)

    def _on_fault(self) -> None:
        """For a subclass to drop what a faulty batch may have spoiled."""

    def _mapped(self, layout: Layout, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Arrays:
        """A batch's checked arrays, with rows in place of ids."""
        ids, offsets, weights = self._checked(layout, ids, offsets, weights)
        return self._rows_of(layout, ids, offsets), offsets, weights

    def _rows_of(self, layout: Layout, ids: Tensor, offsets: Tensor) -> Tensor:
        """Each id's row. Without an id map, that is the id."""
        return ids

    def _rows_ahead(self, layout: Layout, ids: Tensor, offsets: Tensor) -> Tensor:
        """`_rows_of` for a prefetch, which leaves a batch's faults for its forward pass to report."""
        return self._rows_of(layout, ids, offsets)

    def _checked(
        self, layout: Layout, ids: Any, offsets: Tensor, weights: Any, device: torch.device | None = None
    ) -> Arrays:
        return checked_batch(layout, ids, offsets, weights, device or self.rows.device)
