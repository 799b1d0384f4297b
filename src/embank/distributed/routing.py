"""`Router` bucketizes one rank's batch on the host: it works out which ids go to which rank, without communicating.

A *bucket* is what one feature sends to one shard of its table. A *partial bag* is those ids of one output row that are
in one bucket. The shard sums it to one vector, and the output row is the sum of its partial bags' vectors.

Take a table with rows 0-4 on rank 0 and rows 5-9 on rank 1. The bags [1, 7, 2] and [8] become the partial bag [1, 2]
for rank 0, and the partial bags [2] and [3], in that shard's own ids, for rank 1. If their vectors come back as a, b
and c, the output rows are a + b and c. That is itself a lookup, of the bags [0, 1] and [2] in the returned vectors.
"""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from embank._util.threads import thread_count
from embank.batch import Batch
from embank.engine.engine import checked_batch
from embank.engine.schema import BatchShape, Schema
from embank.errors import BatchError
from embank.kernels import cpu
from embank.kernels.arrays import (
    BAD_ROW,
    CONTIGUOUS,
    HASH,
    MAX_IDS,
    MEAN,
    SEGMENT,
    SUM,
    TABLE,
    UNPOOLED,
    BadInput,
    Layout,
    Problem,
    prefix_sums,
)
from embank.tables.inputs import batch_error
from embank.tables.sharding import Sharding

_HOST = torch.device("cpu")


class Gather(NamedTuple):
    """A lookup whose table is a buffer of vectors. `indices` count in `Router.unit` elements; `factors` make means."""

    layout: Layout
    indices: Tensor
    offsets: Tensor
    factors: Tensor | None


class Route(NamedTuple):
    """A bucketized batch.

    Attributes:
        inverse: A private copy of the batch's own.
        bag_counts: The number of partial bags, by rank and feature.
        id_counts: The number of their ids, by rank.
        vector_sizes: The elements of their vectors, by rank. It has 0 for this rank, whose own do not travel.
        send_buffer: For each rank, the lengths of its partial bags and then their ids.
        positions: For a batch with weights, where each of those ids is in it.
        output: Makes the output from the vectors: this rank's own, and then the other ranks' in order.
        gradient: Makes the vectors' gradients from the output's.
        skipped: Each feature's number of bad ids, if they are skipped.
    """

    shape: BatchShape
    inverse: Tensor | None
    bag_counts: np.ndarray
    id_counts: np.ndarray
    vector_sizes: list[int]
    send_buffer: Tensor
    positions: Tensor | None
    output: Gather
    gradient: Gather
    skipped: np.ndarray | None

    def fits(self, batch: Batch) -> bool:
        """Whether it holds for a batch that has the same shape, ids and offsets as its own."""
        if (batch.weights is None) != (self.positions is None):
            return False
        return self.inverse is None or batch.inverse is None or torch.equal(self.inverse, batch.inverse.cpu())


class Router:
    """Checks batches against the whole tables, and bucketizes them as the tables' `ShardSpec`s say.

    Args:
        strict: Whether a bad id raises. Otherwise it is skipped.
        pin_memory: Whether routes are made in page-locked memory, for a GPU.
    """

    def __init__(self, sharding: Sharding, schema: Schema, strict: bool, pin_memory: bool) -> None:
        self._schema, self._strict, self._pin_memory = schema, strict, pin_memory
        self._specs = specs = sharding.specs  # the kernels' records point into them
        self._tables = sharding.tables
        self._rank, self._ranks = sharding.communicator.rank, sharding.communicator.size
        self._has_mean = MEAN in schema.poolings
        self._sends_all = strict and all(table.padding_id is None for table in sharding.tables)
        self.dims = np.array(schema.dims)
        self.unit = math.gcd(*schema.dims)  # every vector starts at a multiple of this many elements
        narrow = all(spec.rule != HASH and len(spec.rows(0)) < 2**31 for spec in specs)
        self._id_dtype = torch.int32 if narrow else torch.int64

        tables = np.zeros(len(specs), TABLE)
        for spec, record in zip(specs, tables, strict=True):
            spec.describe_keys(record)
        self._backend = cpu.CpuBackend(len(schema.names))
        self._shard_keys = self._backend.bind(tables, torch.float32, Problem.ID if strict else None).rows_of

        features = np.zeros(len(schema.names), cpu.bucketize.FEATURE)
        for table, record in zip(schema.tables, features, strict=True):
            specs[table].describe_shards(record)
        features["pooling"], features["width"] = schema.poolings, self.dims // self.unit
        features["dedup"] = features["sharding"] == CONTIGUOUS
        features["first_bucket"] = prefix_sums(features["shards"])[:-1]
        self._template = lru_cache(256)(partial(_template_for, schema, features))

        # Buckets go feature by feature. Each is also a cell of a matrix of ranks x features, which is the order in
        # which they are sent. Their vectors come back in that order too, but for this rank's own, which are first.
        self._bucket_rank = np.concatenate([sharding.shard_ranks[table] for table in schema.tables])
        self._bucket_feature = np.arange(len(features)).repeat(features["shards"])
        self._send_cell = self._bucket_rank * len(features) + self._bucket_feature
        self._own_first = np.argsort(np.arange(self._ranks) != self._rank, kind="stable")
        self._vector_cell = self._own_first.argsort()[self._bucket_rank] * len(features) + self._bucket_feature

    def shape_of(self, batch: Batch, features: Sequence[str] | None) -> tuple[BatchShape, Tensor | None]:
        """The batch's shape, and what `Schema.expand` makes of its `inverse`."""
        schema = self._schema.only(features)
        shape = schema.shape_of(batch)
        if batch.weights is not None and batch.weights.shape != batch.ids.shape:
            raise BatchError(f"weights has shape {tuple(batch.weights.shape)}, but there are {len(batch.ids)} ids")
        return (shape, None) if batch.inverse is None else schema.expand(batch, shape)

    def route(self, batch: Batch, shape: BatchShape, inverse: Tensor | None) -> Route:
        """Bucketizes a batch. The other arguments are from `shape_of`."""
        template, weighted = self._template(shape), batch.weights is not None

        # 1. Check the ids, and find the number that picks each one's shard.
        ids, offsets, _ = checked_batch(template.batch, batch.ids.cpu(), batch.offsets.cpu(), None, _HOST)
        keys = self._shard_keys(template.batch, ids, offsets)
        if bad_input := self._backend.take_bad_input():
            raise batch_error(bad_input, self._tables, is_late=False)

        # 2. Count each bucket's partial bags and ids. `job` has only addresses, so its arrays must stay in variables.
        features, buckets = template.features.copy(), np.zeros(len(self._bucket_rank), cpu.bucketize.BUCKET)
        if inverse is not None:
            inverse = inverse.to(_HOST, torch.int64).contiguous()
            features["inverse"] = inverse.data_ptr() + 8 * template.inverse_starts
        first_equal, row_offsets = np.empty(template.output.bags, np.int32), self._empty(template.output.bags + 1)
        job = np.zeros(1, cpu.bucketize.JOB)
        _point(job, features=features, buckets=buckets, segments=template.output.segments, first_equal=first_equal)
        _point(job, ids=ids, offsets=offsets, shard_keys=keys, row_offsets=row_offsets)
        job["wide_ids"], job["wide_offsets"] = ids.dtype is torch.int64, offsets.dtype is torch.int64
        job["strict"], job["weighted"], job["unit"] = self._sends_all, weighted, self.unit
        job["wide_send"] = self._id_dtype is torch.int64
        arguments = job.ctypes.data, len(features), thread_count()
        if cpu.entry(cpu.bucketize.count_partial_bags)(*arguments):
            raise self._count_error(features, template)

        # 3. Allocate the results. An entry is one use of a partial bag by an output row: equal rows share theirs.
        first_entries, first_bags = prefix_sums(features["entries"]), prefix_sums(buckets["partials"])
        entries, bags, sent_ids = int(first_entries[-1]), int(first_bags[-1]), int(buckets["ids"].sum())
        if max(entries, sent_ids) > MAX_IDS:
            raise BatchError(f"a batch can have at most {MAX_IDS:,} ids, those that `inverse` repeats included")
        features["first_entry"], buckets["partial_at"] = first_entries[:-1], first_bags[:-1]
        bag_counts, id_counts, vectors = self._place(buckets)
        factors = [self._empty(entries, torch.float32) if self._has_mean else None for _ in range(2)]
        output = Gather(template.output, self._empty(entries), row_offsets, factors[0])
        gradient = Gather(vectors, self._empty(entries), self._empty(bags + 1), factors[1])
        send_buffer = self._empty(bags + sent_ids, self._id_dtype)
        positions = self._empty(sent_ids) if weighted else None
        result_indices = np.empty(bags, np.int64)

        # 4. Fill them.
        _point(job, send_buffer=send_buffer, positions=positions, result_indices=result_indices)
        _point(job, row_indices=output.indices, row_factors=output.factors)
        _point(job, partial_indices=gradient.indices, partial_offsets=gradient.offsets, partial_factors=factors[1])
        cpu.entry(cpu.bucketize.fill_partial_bags)(*arguments)
        output.offsets.numpy()[-1] = gradient.offsets.numpy()[-1] = entries

        sizes = (bag_counts @ self.dims).tolist()
        sizes[self._rank] = 0
        skipped = None if self._strict else _count_skipped(template, keys.numpy(), offsets.numpy())
        given = None if batch.inverse is None else batch.inverse.to(_HOST, copy=True)
        return Route(shape, given, bag_counts, id_counts, sizes, send_buffer, positions, output, gradient, skipped)

    def _place(self, buckets: np.ndarray) -> tuple[np.ndarray, np.ndarray, Layout]:
        """Sets the buckets' cursors. Returns `Route.bag_counts`, `Route.id_counts`, and the layout of the vectors."""
        cells, features = self._send_cell, len(self.dims)
        bags, ids = counts = np.zeros((2, self._ranks, features), np.int64)
        counts.reshape(2, -1)[:, cells] = buckets["partials"], buckets["ids"]
        bags_before, ids_before = prefix_sums(bags), prefix_sums(ids)
        # A bucket's lengths follow the ids for earlier ranks, and its ids follow all the lengths for its own rank.
        buckets["length_at"] = bags_before[cells] + ids_before[self._bucket_rank * features]
        buckets["id_at"] = ids_before[cells] + bags_before[(self._bucket_rank + 1) * features]
        buckets["position_at"] = ids_before[cells]

        elements_before = prefix_sums(bags[self._own_first] * self.dims)
        segments = np.zeros(len(buckets), SEGMENT)
        segments["table"] = segments["feature"] = self._bucket_feature
        segments["first_bag"], segments["bags"], segments["ids"] = buckets["partial_at"], buckets["partials"], -1
        segments["start"], segments["stride"] = elements_before[self._vector_cell], self.dims[self._bucket_feature]
        buckets["result_at"] = segments["start"] // self.unit
        vectors = Layout(segments[buckets["partials"] > 0], int(bags_before[-1]), (int(elements_before[-1]),))
        return bags, ids.sum(1), vectors

    def _empty(self, size: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.empty(size, dtype=dtype, device=_HOST, pin_memory=self._pin_memory)

    def _count_error(self, features: np.ndarray, template: "_RouteTemplate") -> Exception:
        feature = int((features["bad_row"] != -1).argmax())
        if (row := int(features["bad_row"][feature])) == cpu.bucketize.NO_MEMORY:
            return MemoryError("out of memory while bucketizing a batch")
        bad_input = BadInput(Problem.INVERSE, feature, int(template.inverse_starts[feature]) + row, 0)
        return batch_error(bad_input, self._tables, is_late=False)


class _RouteTemplate(NamedTuple):
    """What a route takes from its batch's shape alone."""

    batch: Layout
    output: Layout  # of a `Gather` with a bag for each output row, and a table for each feature
    features: np.ndarray  # `FEATURE` records
    inverse_starts: np.ndarray  # where each feature starts in what `Schema.expand` gave


def _template_for(schema: Schema, features: np.ndarray, shape: BatchShape) -> _RouteTemplate:
    schema = schema.part(shape.chosen)
    batch, features = schema.layout(shape), features.copy()
    sources = batch.segments[::-1]  # so that a feature's first segment is the last to be assigned
    unpooled = sources["pooling"] == UNPOOLED
    features["first_source"][sources["feature"]] = np.where(unpooled, sources["first_id"], sources["first_bag"])
    np.add.at(features["sources"], sources["feature"], _output_rows(sources))

    output = schema.expansion(shape, batch)[1] if shape.expanded else batch
    segments = output.segments.copy()
    segments["bags"], segments["table"] = _output_rows(segments), segments["feature"]
    segments["pooling"], segments["ids"], segments["first_bag"] = SUM, -1, prefix_sums(segments["bags"])[:-1]
    np.add.at(features["rows"], segments["feature"], segments["bags"])
    np.add.at(features["segments"], segments["feature"], 1)
    features["first_row"], features["first_segment"] = (prefix_sums(features[n])[:-1] for n in ("rows", "segments"))
    starts, order = np.zeros(len(features), np.int64), list(shape.order or range(shape.features))
    starts[schema.numbers] = prefix_sums(np.array(shape.expanded or [0] * shape.features))[order]
    return _RouteTemplate(batch, Layout(segments, int(features["rows"].sum()), output.shape), features, starts)


def _output_rows(segments: np.ndarray) -> np.ndarray:
    return np.where(segments["pooling"] == UNPOOLED, segments["ids"], segments["bags"])


def _count_skipped(template: _RouteTemplate, keys: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    segments, counts = template.batch.segments, np.zeros(len(template.features), np.int64)
    bounds = offsets[[segments["first_bag"], segments["first_bag"] + segments["bags"]]]
    first, end = np.flatnonzero(keys == BAD_ROW).searchsorted(bounds)
    np.add.at(counts, segments["feature"], end - first)
    return counts


def _point(job: np.ndarray, **arrays: Tensor | np.ndarray | None) -> None:
    for name, array in arrays.items():
        if array is not None:
            job[name] = array.data_ptr() if isinstance(array, Tensor) else array.ctypes.data
