"""What training and serving modules share: a batch goes to a reader, and its buffer comes back as the output."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from embank.batch import Batch
from embank.cache.settings import CacheStats, Counters
from embank.engine.reader import Reader
from embank.engine.schema import Form, Schema
from embank.errors import BatchError, ConfigError
from embank.modules.eager import eager
from embank.table import DTYPES, Table


class LookupModule(nn.Module):
    """The base of all of embank's modules. `reader` does their lookups, and is for embank's own packages only."""

    reader: Reader

    @property
    def tables(self) -> tuple[Table, ...]:
        return self.reader.rows.tables

    @property
    def features(self) -> tuple[str, ...]:
        """All features' names, in the order that an unnamed batch and the pooled output follow."""
        return self.reader.schema.names

    @property
    def device(self) -> torch.device:
        return self.reader.rows.device

    @property
    def _schema(self) -> Schema:
        """That of the caller's batches."""
        return self.reader.schema

    def forward(self, batch: Batch) -> Any:
        schema, batch = self.reader.schema, as_batch(batch)
        form, inverse = schema.form(batch), None
        if batch.inverse is not None:
            form, inverse = schema.expand(batch, form)
        out = self._look_up(form, batch.ids, batch.offsets, batch.weights, inverse)
        return unpack(schema, out, form) if schema.unpooled else out

    def _look_up(self, form: Form, *arrays: Any) -> Tensor:
        """The output buffer for ids, offsets, weights and inverse."""
        raise NotImplementedError

    def split(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        """A (bags, dim) or (ids, dim) view of `output` for each feature, by name.

        With several ranks a feature's bags are not adjacent, so they are copied together, rank after rank.
        """
        schema = self._schema
        found = (_split_joined if schema.joined else _split)(schema, output, as_batch(batch))
        return {name: found[name] for name in schema.names}

    @eager
    def prefetch(self, batch: Batch) -> None:
        """Starts to fetch the rows of a later batch into the cache, and returns at once.

        It is a hint, and changes no result. The batch may then be moved with `to` or `pin_memory`.
        """
        reader, batch = self.reader, as_batch(batch)
        if reader.rows.caches:
            reader.prefetch(reader.schema.form(batch), batch.ids, batch.offsets)

    def cache_stats(self) -> CacheStats:
        """The counters of the latest prefetch, and of all so far. It waits for those that are under way."""
        caches = self.reader.rows.caches
        return caches.stats() if caches else CacheStats(Counters(), Counters())

    def reset_cache_stats(self) -> None:
        if caches := self.reader.rows.caches:
            caches.reset_stats()

    def skipped_ids(self) -> dict[str, int]:
        """How many ids of each feature `out_of_range="skip"` has dropped on this device."""
        return dict(zip(self.features, self.reader.rows.backend.skipped(), strict=True))

    def check(self) -> None:
        """Waits for the GPU, and raises if a batch so far had a bad id or offset."""
        self.reader.settle()


def as_batch(batch: Any) -> Batch:
    return batch if isinstance(batch, Batch) else Batch.from_keyed_jagged(batch)


def is_strict(out_of_range: str) -> bool:
    if out_of_range not in ("raise", "skip"):
        raise ConfigError(f"out_of_range must be 'raise' or 'skip', not {out_of_range!r}")
    return out_of_range == "raise"


def check_output_dtype(dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise ConfigError(f"output_dtype must be torch.float32, float16 or bfloat16, not {dtype!r}")


def escape(name: str) -> str:
    """A table's name as one part of a dotted key."""
    return name.replace("%", "%25").replace(".", "%2E")


def unpack(schema: Schema, out: Tensor, form: Form) -> Any:
    if schema.joined:
        return out if out.ndim == 2 else out.view(-1, schema.dims[0])
    shape, unpooled = schema.shapes(form)
    sizes = [math.prod(shape), *(rows * schema.dims[feature] for feature, rows in unpooled)]
    # The parts are this call's own, so changing them in place is safe.
    pooled, *parts = out.unsafe_split_with_sizes(sizes)
    found = {
        feature: part.view(rows, schema.dims[feature]) for (feature, rows), part in zip(unpooled, parts, strict=True)
    }
    return pooled.view(shape), {schema.names[feature]: found[feature] for feature in schema.unpooled}


def _split(schema: Schema, output: Any, batch: Batch) -> dict[str, Tensor]:
    pooled, unpooled = output if schema.unpooled else (output, {})
    form, dims = schema.form(batch), [schema.dims[feature] for feature in schema.pooled]
    flat = form.ranks > 0 and batch.inverse is None
    expected = schema.shapes(form)[0] if batch.inverse is None else (batch.inverse.shape[1], schema.width)
    if dims and pooled.shape != expected:
        raise BatchError(f"this batch's output has shape {expected}, not {tuple(pooled.shape)}")
    if flat:
        places = [form.order[feature] if form.order else feature for feature in schema.pooled]
        sizes = [
            form.sizes[p * form.ranks + r] * d for r in range(form.ranks) for p, d in zip(places, dims, strict=True)
        ]
        blocks = pooled.split(sizes) if sizes else []
        joined = [torch.cat(blocks[i :: len(dims)]) if form.ranks > 1 else blocks[i] for i in range(len(dims))]
        parts = [block.view(-1, dim) for block, dim in zip(joined, dims, strict=True)]
    else:
        parts = pooled.split(dims, 1) if dims else []
    return {schema.names[feature]: part for feature, part in zip(schema.pooled, parts, strict=True)} | unpooled


def _split_joined(schema: Schema, output: Tensor, batch: Batch) -> dict[str, Tensor]:
    form = schema.form(batch)
    if batch.inverse is not None:
        form, _ = schema.expand(batch, form)
    elif not form.id_counts:
        form = form._replace(id_counts=batch.ids_per_feature(form.features))
    features, rows = zip(*schema.shapes(form)[1], strict=True)
    if output.shape[0] != sum(rows):
        raise BatchError(f"this batch's output has {sum(rows)} rows, not {output.shape[0]}")
    return {schema.names[feature]: part for feature, part in zip(features, output.split(list(rows)), strict=True)}
