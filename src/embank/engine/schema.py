"""A module's features, and how a batch of them maps onto the output.

The output is one buffer: first the pooled features, then a block per unpooled feature in the batch's order.
The methods that take a `Batch` are plain Python and torch, so that torch.compile can trace them.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from embank.batch import Batch
from embank.engine.vbe import block_offsets
from embank.errors import BatchError, ConfigError
from embank.kernels.arrays import MEAN, SEGMENT, SUM, TABLE, UNPOOLED, Layout, prefix_sums
from embank.table import FrozenRowTable, Table

_NOTHING: tuple[int, ...] = ()
_POOLINGS = {"sum": SUM, "mean": MEAN, None: UNPOOLED}
_MAX_PARTS = 256  # that are kept


class BatchShape(NamedTuple):
    """A batch's features and sizes: all that decides its layout. Sequences follow the batch's order of features.

    Attributes:
        features: How many the batch has. The module may read only some.
        order: Where each of the module's features is in the batch; empty if they are the same.
        ranks: 0 for a fixed batch.
        sizes: Bags per feature and rank, or the one size of a fixed batch.
        id_counts: Ids per feature, where the layout depends on them.
        expanded: Output rows per feature after `inverse`, if there is one.
        room: Elements that a shard's output has to spare at its end, for the vectors that other ranks send.
        chosen: The numbers of the features to look up, in the output's order; empty for all. See `Schema.part`.
    """

    features: int
    order: tuple[int, ...]
    ranks: int
    sizes: tuple[int, ...]
    id_counts: tuple[int, ...]
    expanded: tuple[int, ...]
    room: int = 0
    chosen: tuple[int, ...] = ()

    @property
    def prefetch_key(self) -> tuple[Any, ...]:
        """What decides, with a batch's ids and offsets, which rows it reads."""
        return *self[:4], frozenset(self.chosen)

    def packed(self) -> list[int]:
        """As one list, which an operator can take."""
        lengths = [len(self.order), len(self.sizes), len(self.id_counts), len(self.expanded)]
        sequences = *self.order, *self.sizes, *self.id_counts, *self.expanded, *self.chosen
        return [*lengths, self.features, self.ranks, *sequences]

    @classmethod
    def unpacked(cls, packed: list[int]) -> "BatchShape":
        numbers = iter(packed[6:])
        order, sizes, id_counts, expanded = (tuple(islice(numbers, length)) for length in packed[:4])
        return cls(packed[4], order, packed[5], sizes, id_counts, expanded, 0, tuple(numbers))


class Feature(NamedTuple):
    """One feature of a module. `table` is its table's number, and `pooling` and `frozen` are as in a `SEGMENT`."""

    name: str
    table: int
    dim: int
    pooling: int
    frozen: int


class Schema:
    """The features of a module's tables, from which a batch's shape and its layout in the output follow.

    Args:
        sequence_output: Asks for the output of `Embeddings`: all ids' rows as one matrix.
        by_rank: Says that a batch has all bags of one rank before those of the next, as after an all-to-all.
        chosen: Makes it the schema of only these of `features`, by number. It counts them from 0 in their declared
            order, but its layouts name them by their `numbers`.

    Attributes:
        pooled: Those features, in the output's order. `unpooled` has the others.
    """

    def __init__(
        self, features: Sequence[Feature], sequence_output: bool, by_rank: bool, chosen: tuple[int, ...] = ()
    ) -> None:
        self._features, self.sequence_output, self._by_rank, self.chosen = features, sequence_output, by_rank, chosen
        self.numbers = sorted(chosen) if chosen else list(range(len(features)))
        own = [features[number] for number in self.numbers]
        self.names, self.tables = tuple(one.name for one in own), tuple(one.table for one in own)
        self.dims, self.poolings = tuple(one.dim for one in own), [one.pooling for one in own]
        self._listed = [self.numbers.index(number) for number in chosen] if chosen else self.numbers
        self.pooled = tuple(index for index in self._listed if own[index].pooling != UNPOOLED)
        self.unpooled = tuple(index for index in self._listed if own[index].pooling == UNPOOLED)
        self.width = sum(self.dims[index] for index in self.pooled)
        self._parts: dict[tuple[int, ...], Schema] = {}

    @classmethod
    def of(cls, tables: Sequence[Table], sequence_output: bool, by_rank: bool = False) -> "Schema":
        frozen = [table.frozen_row + 1 if isinstance(table, FrozenRowTable) else 0 for table in tables]
        features = [
            Feature(name, number, table.dim, _POOLINGS[pooling], frozen[number])
            for number, table in enumerate(tables)
            for name, pooling in table.poolings.items()
        ]
        return cls(features, sequence_output, by_rank)

    def only(self, names: Sequence[str] | None) -> "Schema":
        """The `part` for a user's `features=`."""
        if names is None:
            return self
        if not isinstance(names, list | tuple) or not names or any(name not in self.names for name in names):
            raise BatchError(f"features must be a list of some of {list(self.names)}, not {names!r}")
        if len(set(names)) < len(names):
            raise BatchError(f"features names one twice: {names!r}")
        return self.part(tuple(self.names.index(name) for name in names))

    def part(self, chosen: tuple[int, ...]) -> "Schema":
        """The schema of a lookup whose shape has this `chosen`."""
        if chosen == self.chosen:
            return self
        if torch.compiler.is_compiling():  # a change to `_parts` would have it compile again
            return Schema(self._features, self.sequence_output, self._by_rank, chosen)
        if (part := self._parts.get(chosen)) is None:
            if len(self._parts) >= _MAX_PARTS:
                self._parts.clear()
            part = self._parts[chosen] = Schema(self._features, self.sequence_output, self._by_rank, chosen)
        return part

    # These are made late, since torch.compile traces the constructor of a part.

    @cached_property
    def _dims(self) -> np.ndarray:
        return np.array(self.dims)

    @cached_property
    def _pooled_dims(self) -> np.ndarray:
        return self._dims * (np.array(self.poolings) != UNPOOLED)

    @cached_property
    def _frozen(self) -> np.ndarray:
        return np.array([self._features[number].frozen for number in self.numbers])

    @cached_property
    def _template(self) -> np.ndarray:
        template = np.zeros(len(self.names), SEGMENT)
        template["table"], template["feature"], template["ids"] = self.tables, self.numbers, -1
        template["start"][self._listed] = prefix_sums(self._pooled_dims[self._listed])[:-1]
        template["pooling"], template["stride"] = self.poolings, np.where(self._pooled_dims, self.width, self._dims)
        return template

    def shape_of(self, batch: Batch) -> BatchShape:
        """The shape of a batch, before any `inverse` is applied."""
        if self.chosen and batch.features is None:
            raise BatchError("features= needs a batch that names its own: give it features=, or use Batch.from_dict")
        names, order = batch.features or self.names, _NOTHING
        if names != self.names:
            order = self._order(names)
        bags = batch.bags_per_feature(len(names))
        counts = _NOTHING
        if self.unpooled and not (self.sequence_output and len(names) == len(self.names) and batch.inverse is None):
            counts = batch.ids_per_feature(len(names))
        if batch.inverse is not None:
            return BatchShape(len(names), order, 1, bags, counts, (), 0, self.chosen)
        if batch.batch_sizes is None:
            return BatchShape(len(names), order, 0, bags[:1], counts, (), 0, self.chosen)
        sizes = tuple(size for ranks in batch.batch_sizes for size in ranks)
        return BatchShape(len(names), order, len(batch.batch_sizes[0]), sizes, counts, (), 0, self.chosen)

    def _order(self, names: tuple[str, ...]) -> tuple[int, ...]:
        positions = {name: position for position, name in enumerate(names)}
        if len(positions) < len(names):
            raise BatchError(f"the batch names a feature twice: {list(names)}")
        if missing := [name for name in self.names if name not in positions]:
            raise BatchError(f"the batch lacks the features {missing}; it has {list(names)}")
        return tuple(positions[name] for name in self.names)

    def expand(self, batch: Batch, shape: BatchShape) -> tuple[BatchShape, Tensor]:
        """The shape after `inverse`, and for each output row the de-duplicated bag or unpooled id that it copies."""
        inverse, offsets = batch.inverse, batch.offsets
        assert inverse is not None
        if inverse.shape[0] != shape.features:
            raise BatchError(f"inverse has shape {tuple(inverse.shape)}, but needs {shape.features} features x samples")
        rows = [inverse.shape[1]] * shape.features
        if not self.unpooled:
            return BatchShape(*shape[:5], tuple(rows), 0, self.chosen), inverse.reshape(-1)
        parts = list(inverse.long())
        for feature in self.unpooled:
            position = shape.order[feature] if shape.order else feature
            bounds = offsets[sum(shape.sizes[:position]) :][: shape.sizes[position] + 1]
            parts[position] = _ids_of_bags(parts[position], bounds.long().clamp(0, batch.ids.shape[0]))
            rows[position] = parts[position].shape[0]
        return BatchShape(*shape[:5], tuple(rows), 0, self.chosen), torch.cat(parts)

    def output_parts(self, shape: BatchShape) -> tuple[tuple[int, ...], list[tuple[int, int]]]:
        """The shape of the pooled output, and each unpooled feature with its rows, in the output's order."""
        order = shape.order or tuple(range(shape.features))
        if shape.expanded:
            pooled: tuple[int, ...] = (shape.expanded[order[self.pooled[0]]] if self.pooled else 0, self.width)
        elif shape.ranks:
            bags = [sum(shape.sizes[position * shape.ranks :][: shape.ranks]) for position in order]
            pooled = (sum(bags[feature] * self.dims[feature] for feature in self.pooled),)
        else:
            pooled = (shape.sizes[0], self.width)
        rows = shape.expanded or shape.id_counts
        unpooled = sorted(self.unpooled, key=lambda feature: order[feature]) if rows else []
        return pooled, [(feature, rows[order[feature]]) for feature in unpooled]

    def output_shape(self, shape: BatchShape) -> tuple[int, ...]:
        """The shape of the whole buffer. -1 stands for the number of ids."""
        if self.sequence_output and not shape.id_counts:
            return (-1, self.dims[0])
        pooled, unpooled = self.output_parts(shape)
        if not unpooled:
            return pooled
        size = pooled[0] * (self.width if len(pooled) == 2 else 1)
        return (size + sum(rows * self.dims[feature] for feature, rows in unpooled),)

    def result_shape(self, shape: BatchShape, ids: Tensor) -> list[int]:
        """The `output_shape` of the shape's own `part`, with the number of ids filled in."""
        if self.sequence_output and not shape.id_counts:
            return [ids.shape[0], self.dims[0]]
        return list(self.part(shape.chosen).output_shape(shape))

    def layout(self, shape: BatchShape) -> Layout:
        """Where the lookup puts every bag, before any `inverse` is applied."""
        order = np.array(shape.order or range(shape.features))
        sizes = np.array(shape.sizes if shape.ranks else shape.sizes * shape.features).reshape(shape.features, -1)
        first_bags = prefix_sums(sizes.T if self._by_rank else sizes)
        starts = first_bags[:-1].reshape(sizes.shape, order="F" if self._by_rank else "C")
        sizes, ranks = sizes[order], sizes.shape[1]
        segments = self._template.repeat(ranks).reshape(sizes.shape)
        segments["first_bag"], segments["bags"], segments["frozen"] = starts[order], sizes, self._frozen[:, None]
        if shape.ranks:
            listed = self._listed if self.chosen else slice(None)
            blocks = block_offsets(sizes[listed], self._pooled_dims[listed])
            segments["start"][listed], segments["stride"] = blocks[:-1].reshape(ranks, -1).T, self._dims[:, None]
        used = sizes > 0
        if shape.ranks and not self.unpooled:
            return Layout(segments[used], int(first_bags[-1]), (int(blocks[-1]) + shape.room,))
        if self.unpooled:
            # An unpooled feature is one block, whatever its ranks.
            unpooled = list(self.unpooled)
            used[unpooled], segments["bags"][:, 0][unpooled] = np.arange(ranks) == 0, sizes[unpooled].sum(1)
            self._place_unpooled(segments[:, 0], order, shape.id_counts, int(sizes.sum(1) @ self._pooled_dims))
        return Layout(segments[used], int(first_bags[-1]), self.output_shape(shape._replace(expanded=())))

    def expansion(self, shape: BatchShape, layout: Layout) -> tuple[np.ndarray, Layout, np.ndarray]:
        """`inverse` as a second, unpooled lookup, whose tables are the blocks of the first one's output.

        Returns those tables, addressed from the output's start, the second layout, and its offsets.
        """
        order, blocks = np.array(shape.order or range(shape.features)), layout.segments
        tables, own = np.zeros(len(self.names), TABLE), self._template["feature"].searchsorted(blocks["feature"])
        tables["dim"], tables["strides"][:, 0] = self._dims, 4 * self._dims
        tables["rows"][own] = np.where(blocks["pooling"] == UNPOOLED, blocks["ids"], blocks["bags"])
        tables["columns"][own, 0] = 4 * blocks["start"]
        offsets = prefix_sums(np.array(shape.expanded))
        segments = self._template.copy()
        segments["table"], segments["pooling"] = range(len(tables)), UNPOOLED
        segments["first_bag"], segments["bags"] = order, 1
        segments["first_id"], segments["ids"] = offsets[order], np.array(shape.expanded)[order]
        self._place_unpooled(segments, order, shape.expanded, int(segments["ids"] @ self._pooled_dims))
        return tables, Layout(segments[own], shape.features, self.output_shape(shape)), offsets

    def rows_layout(self, counts: Mapping[int, int]) -> tuple[Layout, np.ndarray]:
        """The layout and offsets of an unpooled batch that has `counts[table]` ids for some tables, in order."""
        tables = sorted(counts)
        segments = self._template[np.searchsorted(self._template["table"], tables)]
        segments["pooling"], segments["first_bag"], segments["bags"] = UNPOOLED, range(len(tables)), 1
        segments["ids"], segments["stride"] = [counts[table] for table in tables], self._dims[segments["feature"]]
        offsets, starts = prefix_sums(segments["ids"]), prefix_sums(segments["ids"] * segments["stride"])
        segments["first_id"], segments["start"] = offsets[:-1], starts[:-1]
        return Layout(segments, len(tables), (int(starts[-1]),)), offsets

    def _place_unpooled(self, segments: np.ndarray, order: np.ndarray, rows: tuple[int, ...], start: int) -> None:
        if rows:
            features, counts = np.array(sorted(self.unpooled, key=order.__getitem__), int), np.array(rows)
            positions = order[features]
            segments["first_id"][features], segments["ids"][features] = (
                prefix_sums(counts)[positions],
                counts[positions],
            )
            segments["start"][features] = start + prefix_sums(counts[positions] * self._dims[features])[:-1]
        else:
            segments["start"] = 0


def check_declared(tables: Sequence[Table], sequence_output: bool = False) -> None:
    """Refuses tables that cannot be in one module."""
    features = [name for table in tables for name in table.poolings]
    for kind, names in (("tables", [table.name for table in tables]), ("features", features)):
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise ConfigError(f"two {kind} are named {repeated[0]!r}")
    if sequence_output and (len({table.dim for table in tables}) > 1 or any(any(t.poolings.values()) for t in tables)):
        raise ConfigError("an output with one row per id needs unpooled tables of one dim")


def _ids_of_bags(bags: Tensor, bounds: Tensor) -> Tensor:
    """The positions of all ids of `bags`, counted from `bounds[0]`.

    A bag that does not exist gives one position that does not exist, for the lookup to report.
    """
    count = bounds.shape[0] - 1
    if count == 0:
        return bags[:0]
    exists, safe = (bags >= 0) & (bags < count), bags.clamp(0, count - 1)
    lengths = torch.where(exists, bounds.diff().clamp(min=0)[safe], 1)
    shifts = torch.where(exists, bounds[safe] - bounds[0], -1) - (lengths.cumsum(0) - lengths)
    positions = shifts.repeat_interleave(lengths)
    return positions + torch.arange(positions.shape[0], device=bags.device)
