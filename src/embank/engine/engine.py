"""`Engine`: the way from a batch to its output, for training and serving alike. Start reading at `Engine.forward`."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from traceback import clear_frames
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank._util.threads import uninterrupted
from embank.batch import INDEX_DTYPES
from embank.engine.schema import BatchShape, Schema, check_declared
from embank.errors import BatchError, UsageError
from embank.kernels import Backend, Kernels
from embank.kernels.arrays import MAX_IDS, NO_ROW, UNPOOLED, Gradient, Layout, Problem
from embank.kernels.rules import GRADIENT
from embank.prefetch_token import token_for
from embank.tables.table_set import NO_TABLES, TableSet

# Ids, offsets, per-sample weights, and the tensor that `Schema.expand` makes of `inverse`.
BatchArrays = tuple[Tensor, Tensor, Tensor | None, Tensor | None]

NO_TRACING = "torch.jit.trace cannot record a lookup, whose output would be wrong: use torch.export.export"
_MAX_LAYOUTS = 256  # that are kept


@dataclass(eq=False, slots=True)
class SavedBatch:
    """What a forward pass leaves for its backward pass and its step.

    Attributes:
        batch: The back end's private copy of the batch, with slots for ids. `inverse` is that of the second lookup.
        generation: That of the tables when `batch` was made.
        version: That of the tables when they were looked up.
        rows: With `offsets` and `weights`, private copies to make it again. None if it cannot go out of date.
        ids: Likewise, if an id may lose its row meanwhile.
        found: What the id maps made of `ids`, if that is not `rows`.
        admissions: `IdMapTrainer.admissions` when `rows` were last known to be right.
        observed: Whether the id maps learned from it. Then its ids keep their rows until the next step.
        training: Whether the module was in training mode.
        lease: Keeps its slots.
        is_shared: Whether it has the rows of all ranks, for a gradient that is the same on each.
    """

    backend: Backend
    layout: Layout
    id_count: int
    batch: Any = None
    generation: int = -1
    version: int = -1
    lease: Any = None
    ids: Tensor | None = None
    rows: Tensor | None = None
    offsets: Any = None
    weights: Tensor | None = None
    expansion: "Expansion | None" = None
    inverse: Any = None
    found: Tensor | None = None
    admissions: int = 0
    observed: bool = False
    training: bool = True
    is_shared: bool = False


class Engine:
    """Looks batches up in a module's tables, from any number of threads at once.

    Args:
        by_rank: Says that a batch has all bags of one rank before those of the next, as after an all-to-all.

    Attributes:
        tables: `use` replaces them, so hold one of the two locks.
        lock: That of the tables, as is `lookup_lock`. Both stay the same. No lookup may be made inside the second.
    """

    def __init__(self, tables: TableSet, by_rank: bool = False) -> None:
        check_declared(tables.declared, tables.settings.sequence_output)
        self.schema = Schema.of(tables.declared, tables.settings.sequence_output, by_rank)
        self.tables, self.lock, self.lookup_lock = tables, tables.lock, tables.lookup_lock
        self._layouts: dict[BatchShape, tuple[Layout, Expansion | None]] = {}

    @uninterrupted
    def forward(
        self, shape: BatchShape, arrays: BatchArrays, save: bool = False, observe: frozenset[int] = NO_TABLES
    ) -> tuple[Tensor, SavedBatch | None, Tensor]:
        """The output buffer, what its backward pass needs if `save` is set, and each id's row.

        The id maps of the tables in `observe` learn from the batch.
        """
        if torch.jit.is_tracing():
            raise UsageError(NO_TRACING)
        ids, offsets, weights, inverse = arrays
        with self.lookup_lock:
            tables, given = self.tables, (shape, ids, offsets)
            backend = tables.backend
            layout, expansion = self._layouts.get(shape) or self._lay_out(shape)
            ids, offsets, weights = checked_batch(layout, ids, offsets, weights, tables.device)
            repeats = partial(expansion.repeats, tables, layout, ids, offsets, inverse) if expansion else None
            private = save and tables.is_indirect
            if private:  # the caller may overwrite its tensors before the backward pass
                ids = ids.clone() if tables.map_trainer or not tables.is_mapped else ids
                offsets, weights = _private_copies(offsets, weights)
            dtype, size = torch.float32 if expansion else tables.settings.output_dtype, layout.shape
            out = backend.empty(size if size[0] >= 0 else (ids.shape[0], size[1]), dtype)

            rows = tables.map_ids(layout, ids, offsets, observe, repeats)  # id -> row
            try:
                slots, lease = tables.acquire(layout, rows, offsets, given, not save)  # row -> slot
                generation, addresses = tables.generation, lease.addresses if lease else None
                batch = tables.kernels[dtype].lookup(layout, slots, offsets, weights, out, save, 0, addresses, private)
                if lease:
                    tables.looked_up(lease)
            except BaseException as error:
                # A notebook keeps the frames after Ctrl-C, and a lease in them would stop the cache from evicting.
                lease = None
                clear_frames(error.__traceback__)
                raise

            tables.check()
            saved = (
                SavedBatch(backend, layout, ids.shape[0], batch, generation, tables.version, lease) if save else None
            )
            if saved and private:
                saved.rows, saved.offsets, saved.weights = rows, offsets, weights
                if tables.map_trainer:
                    saved.ids, saved.admissions, saved.observed = ids, tables.map_trainer.admissions, bool(observe)
            if expansion:
                out = expansion.lookup(tables, out, inverse, saved)
        return out, saved, rows

    @uninterrupted
    def prefetch(self, shape: BatchShape, ids: Tensor, offsets: Tensor) -> None:
        """Starts to bring a batch's rows into the caches, if there are any. The batch may be on the CPU still."""
        with self.lookup_lock:
            if (tables := self.tables).caches:
                layout = self._layout(shape)[0]
                checked = partial(
                    checked_batch, layout, ids, offsets, None, ids.device if ids.is_cpu else tables.device
                )
                tables.prefetch(token_for(ids, offsets, tables.device.type == "cuda", checked), shape, layout)

    def save(self, shape: BatchShape, arrays: BatchArrays, rows: Tensor, version: int) -> SavedBatch:
        """What `forward` would have saved of a batch that it accepted at `version`, when mapped ids had `rows`."""
        ids, offsets, weights, inverse = arrays
        with self.lock:
            tables, (layout, expansion) = self.tables, self._layout(shape)
            ids, offsets, weights = checked_batch(layout, ids, offsets, weights, tables.device)
            rows = rows.contiguous() if tables.is_mapped else ids
            saved = self.save_rows(layout, rows, offsets, weights, ids.clone() if tables.map_trainer else None)
            saved.version = version
            if expansion:
                saved.expansion = expansion
                saved.inverse = expansion.kernels.save(expansion.layout, *expansion.checked(tables, inverse))
        return saved

    def save_rows(
        self, layout: Layout, rows: Tensor, offsets: Tensor, weights: Tensor | None, ids: Tensor | None = None
    ) -> SavedBatch:
        """The same for checked arrays. Hold `lock`."""
        tables = self.tables
        saved = SavedBatch(tables.backend, layout, len(rows))
        if tables.is_indirect:
            saved.ids, saved.rows = ids, rows.clone()
            saved.offsets, saved.weights = _private_copies(offsets, weights)
            self.resolve(saved)
        else:
            saved.batch = tables.kernels.default.save(layout, rows, offsets, weights)
        return saved

    def save_sums(self, rows: Mapping[int, Tensor]) -> SavedBatch:
        """The same for an unpooled batch of some tables' rows, in the tables' order. Hold `lock`."""
        tables, rows = self.tables, dict(sorted(rows.items()))
        layout, offsets = self.schema.rows_layout({table: len(own) for table, own in rows.items()})
        saved = self.save_rows(layout, torch.cat([*rows.values()]), tables.backend.upload(offsets), None)
        if tables.map_trainer:
            indexes = tables.map_trainer.indexes
            ids = [indexes[n].row_ids(own, latest=True)[0] if n in indexes else own for n, own in rows.items()]
            saved.ids = torch.cat(ids)  # a hashed table's rows stand in for its ids, which never lose them
            saved.found = tables.kernels.default.rows_of(layout, saved.ids, saved.offsets, check=False)
        return saved

    def resolve(self, saved: SavedBatch) -> None:
        """Finds a saved batch's rows and slots again, if they may have changed. Hold `lock`.

        An id that has lost its row since the lookup gets no gradient.
        """
        tables, layout = self.tables, saved.layout
        if saved.rows is None:
            return
        admissions = tables.map_trainer.admissions if tables.map_trainer else 0
        keeps_rows = saved.admissions == admissions or (saved.observed and saved.version == tables.version)
        if keeps_rows and saved.generation == tables.generation:
            saved.admissions = admissions
            return
        if saved.ids is not None:
            now = tables.kernels.default.rows_of(layout, saved.ids, saved.offsets, check=False)
            saved.rows = saved.rows.masked_fill(now != (saved.rows if saved.found is None else saved.found), NO_ROW)
        slots = saved.rows
        if tables.caches:
            saved.lease = tables.caches.acquire_again(layout, saved.rows, saved.offsets)
            slots = saved.lease.slots
        generation = tables.generation
        saved.batch = tables.kernels.default.save(layout, slots, saved.offsets, saved.weights)
        saved.generation, saved.admissions = generation, admissions

    @contextlib.contextmanager
    def resolved(self, gradients: Sequence[Gradient], changing: bool = False) -> Iterator[Kernels]:
        """A context in which the slots of `gradients` are current and stay so. `changing` lets kernels update them."""
        with self.lock:
            tables = self.tables
            while True:
                for gradient in gradients:
                    self.resolve(gradient.saved)
                    gradient.batch = gradient.saved.batch
                with tables.caches.using(changing) if tables.caches else contextlib.nullcontext():
                    # Or else a prefetch has moved the cache's memory just now.
                    if all(g.saved.rows is None or g.saved.generation == tables.generation for g in gradients):
                        yield tables.kernels.default
                        return

    def use(self, tables: TableSet) -> None:
        """Replaces the tables by others with the same features, once the lookups under way have ended."""
        with self.lock:
            old = self.tables
            tables.use_locks(old.lock, old.readers)
            with old.no_lookups():
                old.wait_for_device()
                self.tables, self._layouts = tables, {}
            if tables is not old:
                old.close(successor=tables)

    def set_output_dtype(self, dtype: torch.dtype) -> None:
        with self.lock, self.tables.no_lookups():
            self.tables.settings, self._layouts = self.tables.settings._replace(output_dtype=dtype), {}
            self.tables.invalidate()

    def _layout(self, shape: BatchShape) -> tuple[Layout, "Expansion | None"]:
        return self._layouts.get(shape) or self._lay_out(shape)

    def _lay_out(self, shape: BatchShape) -> tuple[Layout, "Expansion | None"]:
        schema = self.schema.part(shape.chosen)
        layout, expansion = schema.layout(shape), None
        if shape.expanded:
            expansion = Expansion(self.tables, *schema.expansion(shape, layout))
        if len(self._layouts) >= _MAX_LAYOUTS:
            self._layouts.clear()
        self._layouts[shape] = layout, expansion
        return layout, expansion


class Expansion:
    """The second lookup of a de-duplicated batch, which applies `inverse` to the output of the first.

    Its tables are the blocks of that output, and its update sums the gradients of each bag's copies.
    """

    def __init__(self, tables: TableSet, blocks: np.ndarray, layout: Layout, offsets: np.ndarray) -> None:
        self._backend, self._blocks, self._dtype = tables.backend, blocks, tables.settings.output_dtype
        self.layout, self._offsets = layout, self._backend.upload(offsets)
        self.kernels = self._backend.bind(blocks, self._dtype, Problem.INVERSE)
        self._sum_copies = self.kernels.updater([GRADIENT] * len(blocks))

    def checked(self, tables: TableSet, inverse: Tensor | None) -> tuple[Tensor, Tensor, None]:
        return *checked_batch(self.layout, inverse, self._offsets, None, tables.device)[:2], None

    def lookup(self, tables: TableSet, bags: Tensor, inverse: Tensor | None, saved: SavedBatch | None) -> Tensor:
        out = self._backend.empty(self.layout.shape, self._dtype)
        if len(self.layout.segments) < len(self._blocks):
            out.zero_()  # a feature without bags
        batch = self.kernels.lookup(self.layout, *self.checked(tables, inverse), out, bool(saved), bags.data_ptr())
        tables.check()
        if saved:
            saved.expansion, saved.inverse = self, batch
        return out

    def backward(self, saved: SavedBatch, values: Tensor) -> Tensor:
        """The gradient of the first lookup's output."""
        sums = self._backend.empty(saved.layout.shape, torch.float32).zero_()
        self._sum_copies([Gradient(saved.inverse, values, frozenset(range(len(self._blocks))))], None, sums.data_ptr())
        return sums

    def repeats(self, tables: TableSet, first: Layout, ids: Tensor, offsets: Tensor, inverse: Tensor | None) -> Tensor:
        """How often each id of the de-duplicated batch occurs in the full one, as int32."""
        inverse = self.checked(tables, inverse)[0]
        self._checker.rows_of(self.layout, inverse, self._offsets)
        # `inverse` names bags, or ids if they are unpooled. Both are tallied in one array, which ends in a spare cell.
        blocks, spare = first.segments, first.bags + len(ids)
        starts = np.full(self.layout.bags, spare)
        is_unpooled = blocks["pooling"] == UNPOOLED
        starts[self.layout.segments["first_bag"]] = np.where(
            is_unpooled, first.bags + blocks["first_id"], blocks["first_bag"]
        )
        cells = self._backend.upload(starts).repeat_interleave(self._offsets.diff(), output_size=len(inverse)) + inverse
        tally = torch.zeros(spare + 1, dtype=torch.int32, device=inverse.device)
        tally.index_add_(0, cells.clamp_(0, spare), tally.new_ones(len(cells)))
        positions = torch.arange(len(ids), dtype=offsets.dtype, device=offsets.device)
        bags = torch.searchsorted(offsets, positions, right=True).sub_(1).clamp_(0, spare)
        tables.check()
        return tally[first.bags : spare] + tally[bags]

    @cached_property
    def _checker(self) -> Kernels:
        """Kernels whose `rows_of` finds what is wrong with `inverse`, without looking anything up."""
        blocks = self._blocks.copy()
        blocks["id_space"] = blocks["rows"]
        return self._backend.bind(blocks, torch.float32, Problem.INVERSE)


def checked_batch(
    layout: Layout, ids: Any, offsets: Tensor, weights: Any, device: torch.device
) -> tuple[Tensor, Tensor, Tensor | None]:
    """A batch's arrays, contiguous and on `device`. The kernels check their values."""
    for array in (ids, offsets) if weights is None else (ids, offsets, weights):
        if array.device != device:
            raise BatchError(f"the batch is on {array.device}, but the tables are on {device}: use batch.to(...)")
    if ids.numel() > MAX_IDS or layout.bags > MAX_IDS:
        raise BatchError(f"a batch can have at most {MAX_IDS:,} ids and as many bags")
    sized = offsets.numel() == layout.bags + 1 and (weights is None or weights.numel() == ids.numel())
    if not sized or ids.dtype not in INDEX_DTYPES or offsets.dtype not in INDEX_DTYPES:
        raise BatchError("the batch's tensors changed their size or dtype after it was made")
    weights = None if weights is None else in_memory(weights).float().contiguous()
    return in_memory(ids).contiguous(), in_memory(offsets).contiguous(), weights


def _private_copies(offsets: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return offsets.clone(), None if weights is None else weights.detach().clone()


def in_memory(tensor: Tensor) -> Tensor:
    """`tensor` with its values at its address. Autograd's lazy zeros and tensor subclasses have none there."""
    if type(tensor) is Tensor and tensor.layout is torch.strided and tensor.data_ptr() and not tensor.is_neg():
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach().to_dense())
