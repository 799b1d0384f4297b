"""The shapes that the benchmarks run, their batches, and the bytes that each must move."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, cycle, islice

import numpy as np
import torch

from embank import Batch, EmbeddingBags, Embeddings, Table


@dataclass(frozen=True)
class Shape:
    """`dims` repeat over the tables. `bag` is the mean number of ids in one. `zipf` is 0 for uniform ids."""

    name: str
    tables: int
    rows: int
    dims: tuple[int, ...]
    batch: int
    bag: int
    zipf: float = 1.05
    weighted: bool = False
    unpooled: bool = False
    variable: bool = False
    dtype: torch.dtype = torch.float32

    @property
    def table_dims(self):
        return list(islice(cycle(self.dims), self.tables))

    def module(self, device="cpu"):
        tables = [Table(f"t{n}", self.rows, dim, dtype=self.dtype) for n, dim in enumerate(self.table_dims)]
        return (Embeddings if self.unpooled else EmbeddingBags)(tables, device=device, seed=0)

    def batches(self, count=16):
        """Variable batches come in more sizes than embank keeps layouts for, so each call works one out."""
        rng = np.random.default_rng(0)
        return [self._draw(rng) for _ in range(300 if self.variable else count)]

    @cached_property
    def _zipf_law(self):
        return np.cumsum(np.arange(1, self.rows + 1) ** -self.zipf)

    def _draw(self, rng):
        sizes = np.full(self.tables, self.batch)
        if self.variable:
            sizes = (sizes * np.geomspace(1, 1 / 32, self.tables) * rng.uniform(0.8, 1, self.tables)).astype(int)
        lengths = rng.integers(self.bag - self.bag // 2, self.bag + self.bag // 2 + 1, sizes.sum())
        offsets = np.concatenate([[0], lengths.cumsum()])
        count = int(offsets[-1])
        if self.zipf:
            # An exact Zipf law over the rows, whose hot ones are spread through the table.
            ids = np.searchsorted(self._zipf_law, rng.random(count) * self._zipf_law[-1]) * 2654435761 % self.rows
        else:
            ids = rng.integers(0, self.rows, count)
        weights = torch.from_numpy(rng.random(count, np.float32)) if self.weighted else None
        batch_sizes = sizes.tolist() if self.variable else None
        return Batch(torch.from_numpy(ids), torch.from_numpy(offsets), weights, batch_sizes=batch_sizes)

    def least_bytes(self, batch, state_columns=0):
        """What a lookup, and what an update, must move if each distinct row is fetched once."""
        lookup = update = 0
        for dim, (ids, offsets, _) in zip(self.table_dims, per_table(batch, self.tables), strict=True):
            inputs = 8 * (len(ids) + len(offsets)) + 4 * len(ids) * self.weighted
            output, elements = 4 * dim * (len(ids) if self.unpooled else len(offsets) - 1), len(ids.unique()) * dim
            lookup += inputs + output + elements * self.dtype.itemsize
            update += inputs + output + 2 * elements * (self.dtype.itemsize + 4 * state_columns)
        return lookup, update


def drawn_shape(seed):
    """A shape that nobody chose. Its tables take 32 MB to 1.5 GB, and a batch has at most 400,000 ids."""
    rng = np.random.default_rng(seed)

    def between(low, high):
        return round(np.exp(rng.uniform(np.log(low), np.log(high))))

    while True:
        tables, dim, batch, bag = between(1, 64), between(8, 512), between(64, 8192), between(1, 64)
        rows, zipf = between(32e6, 1.5e9) // (4 * dim * tables), float(rng.choice([0, 0.8, 1.05, 1.2]))
        if tables * batch * bag <= 400_000 and tables * batch * dim <= 8e6:
            name = f"{tables} x {rows:,} x {dim}, {batch} bags of {bag}, {f'Zipf {zipf}' if zipf else 'uniform'}"
            return Shape(name, tables, rows, (dim,), batch, bag, zipf)


def per_table(batch, tables):
    """Each table's ids, offsets from 0, and weights, as torch's modules take them."""
    parts, bounds = [], [0, *accumulate(batch.bags_per_feature(tables))]
    for table in range(tables):
        offsets = batch.offsets[bounds[table] : bounds[table + 1] + 1]
        span = slice(int(offsets[0]), int(offsets[-1]))
        parts.append((batch.ids[span], offsets - span.start, None if batch.weights is None else batch.weights[span]))
    return parts


class TorchTables(torch.nn.ModuleList):
    """`nn.EmbeddingBag(sparse=True)` per table, with the same rows and the same output."""

    def __init__(self, shape, bags, dtype=None):
        rows = [weight.to(dtype or weight.dtype, copy=True) for weight in bags.state_dict().values()]
        kind, options = (
            (torch.nn.Embedding, {})
            if shape.unpooled
            else (torch.nn.EmbeddingBag, {"mode": "sum", "include_last_offset": True})
        )
        super().__init__(kind.from_pretrained(weight, freeze=False, sparse=True, **options) for weight in rows)
        self.shape = shape

    def forward(self, parts):
        if self.shape.unpooled:
            return torch.cat([table(ids) for table, (ids, _, _) in zip(self, parts, strict=True)]).float()
        outputs = [table(*part) for table, part in zip(self, parts, strict=True)]
        return (torch.cat([out.flatten() for out in outputs]) if self.shape.variable else torch.cat(outputs, 1)).float()


CPU_SHAPES = [
    Shape("one sample", 26, 100_000, (64,), 1, 1),
    Shape("small batch", 26, 10_000, (16,), 128, 1),
    Shape("Criteo", 26, 200_000, (64,), 2048, 1),
    Shape("large batch, dim 4", 8, 1_000_000, (4,), 16_384, 1),
    Shape("one table", 1, 4_000_000, (64,), 4096, 20),
    Shape("200 tables", 200, 20_000, (32,), 256, 5),
    Shape("uniform ids", 8, 1_000_000, (64,), 2048, 20, zipf=0),
    Shape("dim 128", 8, 500_000, (128,), 2048, 20),
    Shape("dim 512", 4, 100_000, (512,), 512, 10),
    Shape("long bags", 4, 1_000_000, (32,), 512, 100),
    Shape("mixed dims", 24, 100_000, (4, 16, 32, 48, 128, 256), 1024, 5),
    Shape("weighted", 8, 500_000, (64,), 2048, 10, weighted=True),
    Shape("unpooled", 8, 500_000, (64,), 512, 20, unpooled=True),
    Shape("fp16", 8, 1_000_000, (128,), 2048, 20, dtype=torch.float16),
    Shape("variable batch", 16, 200_000, (64,), 4096, 5, variable=True),
]
