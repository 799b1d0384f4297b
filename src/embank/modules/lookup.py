"""What training and serving modules share: a batch goes to a reader, and its buffer comes back as the output."""

from typing import Any

import torch
from torch import Tensor, nn

from embank._util.torch_internals import eager
from embank.batch import Batch
from embank.cache.settings import CacheStats, Counters
from embank.engine.reader import Reader
from embank.engine.schema import Form, Schema
from embank.errors import ConfigError
from embank.modules.outputs import split_bags, split_joined, unpack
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
        """The schema of the caller's batches. A sharded module's reader has another."""
        return self.reader.schema

    def forward(self, batch: Batch) -> Any:
        schema, batch = self.reader.schema, as_batch(batch)
        form, inverse = schema.form(batch), None
        if batch.inverse is not None:
            form, inverse = schema.expand(batch, form)
        out = self._look_up(form, batch.ids, batch.offsets, batch.weights, inverse)
        return unpack(schema, out, form, self.reader.rows) if schema.unpooled else out

    def _look_up(self, form: Form, *arrays: Any) -> Tensor:
        """The output buffer for ids, offsets, weights and inverse."""
        raise NotImplementedError

    def split(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        """A (bags, dim) or (ids, dim) view of `output` for each feature, by name.

        With several ranks a feature's bags are not adjacent, so they are copied together, rank after rank.
        """
        schema = self._schema
        found = (split_joined if schema.joined else split_bags)(schema, output, as_batch(batch))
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
