"""Works out, on the host, what one rank's batch asks of each of the others."""

import math
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from embank._util.threads import thread_count
from embank.batch import Batch
from embank.distributed.shapes import Shape, shape_of
from embank.engine.engine import checked_batch
from embank.engine.schema import BatchShape, Schema
from embank.errors import BatchError
from embank.kernels.arrays import (
    BAD_ROW,
    CONTIGUOUS,
    HASH,
    MAX_IDS,
    MEAN,
    SEGMENT,
    TABLE,
    BadInput,
    Layout,
    Problem,
    prefix_sums,
)
from embank.kernels.cpu import CpuBackend
from embank.kernels.cpu.bucketize import BUCKET, FEATURE, JOB, NO_MEMORY, count_partial_bags, fill_partial_bags
from embank.kernels.cpu.jit import entry
from embank.tables.inputs import batch_error
from embank.tables.sharding import Sharding

_HOST = torch.device("cpu")


class Gathering(NamedTuple):
    """A batch whose ids are places in a buffer."""

    layout: Layout
    places: Tensor
    offsets: Tensor
    factors: Tensor | None


class Route(NamedTuple):
    """One batch, dealt out. A parcel is the ids of one output row that go to one rank.

    Attributes:
        parcels: How many go to each rank, by feature.
        id_counts: How many ids those have, by rank.
        returning: The elements of their vectors, by rank. It has 0 for this rank, whose own do not travel.
        wire: For each rank, the lengths of its parcels and then their ids.
        positions: For a batch with weights, where each of those ids is in it.
        output: Makes the output from the parcels' vectors.
        gradient: Makes their gradients from the output's.
        skipped: The bad ids of each feature, where they are no error.
    """

    form: BatchShape
    inverse: Tensor | None
    parcels: np.ndarray
    id_counts: np.ndarray
    returning: list[int]
    wire: Tensor
    positions: Tensor | None
    output: Gathering
    gradient: Gathering
    skipped: np.ndarray | None

    def fits(self, batch: Batch, form: BatchShape) -> bool:
        """Whether it holds for a batch that has the same ids and offsets as its own."""
        if form != self.form or (batch.weights is None) != (self.positions is None):
            return False
        return self.inverse is None or batch.inverse is None or torch.equal(self.inverse, batch.inverse.cpu())


class Router:
    """Holds no rows. It checks ids against the whole tables."""

    def __init__(self, sharding: Sharding, schema: Schema, strict: bool, for_gpu: bool) -> None:
        self.tables, self.schema, self._strict, self._pins = sharding.tables, schema, strict, for_gpu
        self._splits = splits = sharding.specs  # the records below point into them
        self.dims, self.unit = np.array(schema.dims), math.gcd(*schema.dims)
        self._backend = CpuBackend(len(schema.names))
        records = np.zeros(len(splits), TABLE)
        for split, record in zip(splits, records, strict=True):
            record["dim"], record["id_space"] = 1, split.table.id_limit or split.table.rows
            if split.hasher:
                split.hasher.describe(record)
        self._checker = self._backend.bind(records, torch.float32, Problem.ID if strict else None)
        narrow = all(split.rule != HASH and len(split.rows(0)) < 2**31 for split in splits)
        self._id_dtype = torch.int32 if narrow else torch.int64

        self._features = features = np.zeros(len(schema.names), FEATURE)
        for feature, table in zip(features, schema.tables, strict=True):
            feature["sharding"], feature["shards"] = splits[table].rule, splits[table].count
            feature["bounds"] = splits[table].bounds.ctypes.data
        features["pooling"], features["width"] = schema.poolings, self.dims // self.unit
        features["dedup"], features["first_bucket"] = (
            features["sharding"] == CONTIGUOUS,
            prefix_sums(features["shards"])[:-1],
        )
        self._has_mean, self._rank, self._ranks = (
            MEAN in schema.poolings,
            sharding.communicator.rank,
            sharding.communicator.size,
        )
        self._rank_of = np.concatenate([sharding.shard_ranks[table] for table in schema.tables])
        self._feature_of = np.arange(len(features)).repeat(features["shards"])
        self._cell_of = self._rank_of * len(features) + self._feature_of  # in a matrix of ranks x features
        self._own_first = np.argsort(np.arange(self._ranks) != self._rank, kind="stable")
        self._home_of = self._own_first.argsort()[self._rank_of] * len(features) + self._feature_of  # in that order
        self._shape = lru_cache(256)(partial(shape_of, schema, features))

    def form(self, batch: Batch) -> tuple[BatchShape, Tensor | None]:
        """The form of the output, and what `Schema.expand` makes of `inverse`."""
        form = self.schema.shape_of(batch)
        if batch.weights is not None and batch.weights.shape != batch.ids.shape:
            raise BatchError(f"weights has shape {tuple(batch.weights.shape)}, but there are {len(batch.ids)} ids")
        if self.schema.unpooled and not form.id_counts:
            form = form._replace(id_counts=batch.ids_per_feature(form.features))
        return (form, None) if batch.inverse is None else self.schema.expand(batch, form)

    def route(self, batch: Batch, form: BatchShape, inverse: Tensor | None) -> Route:
        shape, weighted = self._shape(form), batch.weights is not None
        ids, offsets, _ = checked_batch(shape.batch, batch.ids.cpu(), batch.offsets.cpu(), None, _HOST)
        numbers = self._checker.rows_of(shape.batch, ids, offsets)
        if fault := self._backend.take_bad_input():
            raise batch_error(fault, self.tables, is_late=False)
        features, pieces = shape.features.copy(), np.zeros(len(self._cell_of), BUCKET)
        if inverse is not None:
            inverse = inverse.to(_HOST, torch.int64).contiguous()
            features["inverse"] = inverse.data_ptr() + 8 * shape.inverse_at
        twins, row_offsets = np.empty(shape.output.bags, np.int32), self._new(shape.output.bags + 1)
        deal = np.zeros(1, JOB)
        _point(deal, features=features, buckets=pieces, segments=shape.output.segments, first_equal=twins)
        _point(deal, ids=ids, offsets=offsets, shard_keys=numbers, row_offsets=row_offsets)
        deal["wide_ids"], deal["wide_offsets"] = ids.dtype is torch.int64, offsets.dtype is torch.int64
        deal["strict"], deal["weighted"], deal["unit"] = self._strict, weighted, self.unit
        deal["wide_send"] = self._id_dtype is torch.int64
        call = deal.ctypes.data, len(features), thread_count()
        if entry(count_partial_bags)(*call):
            raise self._fault_in(features, shape)

        first_links, first_parcels = prefix_sums(features["entries"]), prefix_sums(pieces["partials"])
        links, total = int(first_links[-1]), int(first_parcels[-1])
        if max(links, sent := int(pieces["ids"].sum())) > MAX_IDS:
            raise BatchError(f"a batch can have at most {MAX_IDS:,} ids, those that `inverse` repeats included")
        features["first_entry"], pieces["partial_at"] = first_links[:-1], first_parcels[:-1]
        parcels, id_counts, back = self._lay_out(pieces)
        factors = [self._new(links, torch.float32) if self._has_mean else None for _ in range(2)]
        output = Gathering(shape.output, self._new(links), row_offsets, factors[0])
        gradient = Gathering(back, self._new(links), self._new(total + 1), factors[1])
        wire, positions = self._new(total + sent, self._id_dtype), self._new(sent) if weighted else None
        homes = np.empty(total, np.int64)
        _point(
            deal,
            row_indices=output.places,
            row_factors=output.factors,
            send_buffer=wire,
            positions=positions,
            result_indices=homes,
        )
        _point(
            deal, partial_offsets=gradient.offsets, partial_indices=gradient.places, partial_factors=gradient.factors
        )
        entry(fill_partial_bags)(*call)
        row_offsets.numpy()[-1] = gradient.offsets.numpy()[-1] = links
        returning = (parcels @ self.dims * (np.arange(self._ranks) != self._rank)).tolist()
        skipped = None if self._strict else _skipped(shape, numbers.numpy(), offsets.numpy())
        given = None if batch.inverse is None else batch.inverse.to(_HOST, copy=True)
        return Route(form, given, parcels, id_counts, returning, wire, positions, output, gradient, skipped)

    def _lay_out(self, pieces: np.ndarray) -> tuple[np.ndarray, np.ndarray, Layout]:
        """Sets the cursors. Returns parcels by rank and feature, ids by rank, and the layout of their vectors."""
        parcels, ids = counts = np.zeros((2, self._ranks, len(self.dims)), np.int64)
        cells, ranks = self._cell_of, self._rank_of
        counts.reshape(2, -1)[:, cells] = pieces["partials"], pieces["ids"]
        first_parcels, first_ids = prefix_sums(parcels), prefix_sums(ids)
        starts = prefix_sums(parcels[self._own_first] * self.dims)
        pieces["length_at"] = first_parcels[cells] + first_ids[ranks * len(self.dims)]
        pieces["id_at"] = first_ids[cells] + first_parcels[(ranks + 1) * len(self.dims)]
        pieces["position_at"], pieces["result_at"] = first_ids[cells], starts[self._home_of] // self.unit
        segments = np.zeros(len(pieces), SEGMENT)
        segments["table"] = segments["feature"] = self._feature_of
        segments["first_bag"], segments["bags"], segments["ids"] = pieces["partial_at"], pieces["partials"], -1
        segments["start"], segments["stride"] = starts[self._home_of], self.dims[self._feature_of]
        layout = Layout(segments[pieces["partials"] > 0], int(first_parcels[-1]), (int(starts[-1]),))
        return parcels, ids.sum(1), layout

    def _new(self, size: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.empty(size, dtype=dtype, device=_HOST, pin_memory=self._pins)

    def _fault_in(self, features: np.ndarray, shape: Shape) -> Exception:
        feature = int((features["bad_row"] != -1).argmax())
        if (row := int(features["bad_row"][feature])) == NO_MEMORY:
            return MemoryError("out of memory while dealing a batch out")
        fault = BadInput(Problem.INVERSE, feature, int(shape.inverse_at[feature]) + row, 0)
        return batch_error(fault, self.tables, is_late=False)


def _skipped(shape: Shape, numbers: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    segments, counts = shape.batch.segments, np.zeros(len(shape.features), np.int64)
    bounds = offsets[[segments["first_bag"], segments["first_bag"] + segments["bags"]]]
    first, end = np.flatnonzero(numbers == BAD_ROW).searchsorted(bounds)
    np.add.at(counts, segments["feature"], end - first)
    return counts


def _point(deal: np.ndarray, **arrays: Tensor | np.ndarray | None) -> None:
    for name, array in arrays.items():
        if array is not None:
            deal[name] = array.data_ptr() if isinstance(array, Tensor) else array.ctypes.data
