"""What all of embank's modules share: a batch goes to an engine, and its buffer comes back as the output."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from embank._util.threads import between_calls, uninterrupted
from embank._util.torch_internals import eager, load_pre_hooks
from embank.batch import Batch
from embank.cache.settings import CacheStats
from embank.engine.engine import BatchArrays, Engine
from embank.engine.schema import BatchShape, Schema
from embank.errors import BatchError, CheckpointError, ConfigError, RangeError, UsageError
from embank.ids.state import may_be_absent
from embank.modules.outputs import split_bags, split_sequence, unpack
from embank.table import DTYPES, Table
from embank.tables.items import CHUNK, LiveItems
from embank.tables.search import Search
from embank.tables.storage import Settings

TorchModules = Mapping[str, nn.Module] | nn.ModuleDict | Iterable[nn.Module]


class OwnStateDict(nn.Module):
    """A module whose state is not Parameters and buffers. The keys in its three methods lack the module's prefix."""

    def _state(self, keep_vars: bool) -> dict[str, Any]:
        """Its entries in a state dict."""
        raise NotImplementedError

    def _state_keys(self, given: Collection[str]) -> tuple[Collection[str], Collection[str]]:
        """The keys that a load needs, and further ones that it accepts."""
        raise NotImplementedError

    def _load_state(self, given: dict[str, Any], prefix: str, assign: bool) -> None:
        """Takes the entries that are there. It changes nothing unless all of them fit. `prefix` is for messages."""
        raise NotImplementedError

    @between_calls
    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: value for key, value in self._state(keep_vars).items()})

    @between_calls
    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in load_pre_hooks(self):
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        needed, accepted = self._state_keys(given)
        known = {*needed, *accepted}
        missing_keys += [prefix + key for key in needed if key not in given and not may_be_absent(key)]
        unexpected_keys += [prefix + key for key in given if key not in known]
        try:
            self._load_state(given, prefix, local_metadata.get("assign_to_params_buffers", False))
        except (CheckpointError, ConfigError, BatchError, RangeError) as error:
            error_msgs.append(str(error) if prefix in str(error) else f"{prefix[:-1]}: {error}")


def check_assigns(assign: bool) -> None:
    """For a load into tables on the meta device."""
    if not assign:
        raise CheckpointError("the tables are on the meta device: call to_empty(device=...), or pass assign=True.")


class LookupModule(OwnStateDict):
    """The base of the modules that train and of those that serve. `engine` is for embank's own packages only."""

    engine: Engine

    @property
    def tables(self) -> tuple[Table, ...]:
        return self.engine.tables.whole_tables

    @property
    def features(self) -> tuple[str, ...]:
        """All features' names, in the order that an unnamed batch and the pooled output follow."""
        return self.engine.schema.names

    @property
    def device(self) -> torch.device:
        return self.engine.tables.device

    @property
    def _output_dtype(self) -> torch.dtype:
        return self.engine.tables.whole_settings.output_dtype

    @property
    def _schema(self) -> Schema:
        """The schema of the caller's batches. A sharded module's engine has another."""
        return self.engine.schema

    def forward(self, batch: Batch, *, features: Sequence[str] | None = None) -> Any:
        """The lookup. With `features`, it is as if the module had only those, in that order."""
        schema = self.engine.schema if features is None else self.engine.schema.only(features)
        batch = batch if type(batch) is Batch else as_batch(batch)
        shape, inverse = schema.shape_of(batch), None
        if batch.inverse is not None:
            shape, inverse = schema.expand(batch, shape)
        out = self._look_up(shape, (batch.ids, batch.offsets, batch.weights, inverse))
        return unpack(schema, out, shape, self.engine) if schema.unpooled else out

    def _look_up(self, shape: BatchShape, arrays: BatchArrays) -> Tensor:
        """The output buffer, from `Engine.forward` by way of autograd or an operator."""
        raise NotImplementedError

    def split(self, output: Any, batch: Batch, *, features: Sequence[str] | None = None) -> dict[str, Tensor]:
        """A (bags, dim) or (ids, dim) view of `output` for each feature, by name.

        With several ranks a feature's bags are not adjacent, so they are copied together, rank after rank.
        """
        schema = self._schema.only(features)
        found = (split_sequence if schema.sequence_output else split_bags)(schema, output, as_batch(batch))
        return {name: found[name] for name in features or schema.names}

    @eager
    def prefetch(self, batch: Batch, *, features: Sequence[str] | None = None) -> None:
        """Starts to fetch the rows of a later batch into the cache, and returns at once.

        It is a hint, and changes no result. The batch may then be moved with `to` or `pin_memory`.
        """
        engine, batch = self.engine, as_batch(batch)
        if engine.tables.is_cached:
            engine.prefetch(engine.schema.only(features).shape_of(batch), batch.ids, batch.offsets)

    def items(self, name: str, *, changed: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
        """Every id of table `name` that has a row, as chunks `(ids, rows)` in which `rows` is `read(name, ids)`.

        A chunk is a copy of at most 16 MiB of rows. A `Hashed` table does not know its ids, so it gives one id for
        each row, in order, that hashes to it. A sharded module gives this rank's rows.

        Args:
            changed: For a table that starts from `embank.init.FromFile`, gives only the rows that have changed since.

        Example:
            >>> bags = embank.EmbeddingBags([embank.Table("item", 500, 4, ids=embank.ids.Dynamic())])
            >>> bags.write("item", [10**12], torch.ones(1, 4))
            >>> [(ids.tolist(), rows.tolist()) for ids, rows in bags.items("item")]
            [([1000000000000], [[1.0, 1.0, 1.0, 1.0]])]
        """
        if changed:
            return iter(LiveItems(lambda: self.engine.tables, name, CHUNK, copy=False, changed=True))
        return self._chunks(name, CHUNK, copy=True)

    @eager
    def topk(self, name: str, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The `k` ids of table `name` whose rows have the highest inner product with each query, as `(scores, ids)`.

        It is exact, and reads the table once, chunk by chunk. Queries of shape (..., dim) give results of shape
        (..., k), highest first, or with fewer columns if the table has fewer ids. Scores are float32, with no gradient.

        Example:
            >>> bags = embank.EmbeddingBags([embank.Table("item", 500, 4)])
            >>> bags.write("item", [7, 9], torch.tensor([[1.0, 0, 0, 0], [2, 0, 0, 0]]))
            >>> bags.topk("item", torch.ones(1, 4), k=2)
            (tensor([[2., 1.]]), tensor([[9, 7]]))
        """
        search = self._search(name, queries, k)
        with self.engine.tables.ids_held():
            return search.over(self._chunks(name, search.size, copy=False))

    def _search(self, name: str, queries: Tensor, k: int) -> Search:
        return Search(self.tables[self.engine.tables.number(name)], queries, k, self.device)

    def _chunks(self, name: str, size: int, copy: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """Without `copy`, rows may be the table's own memory."""
        return iter(LiveItems(lambda: self.engine.tables, name, size, copy))

    @uninterrupted
    def cache_stats(self) -> CacheStats:
        """The counters of the latest prefetch, and of all so far. It waits for those that are under way."""
        return self.engine.tables.cache_stats()

    def reset_cache_stats(self) -> None:
        self.engine.tables.reset_cache_stats()

    def skipped_ids(self) -> dict[str, int]:
        """How many ids of each feature `out_of_range="skip"` has dropped on this device."""
        return dict(zip(self.features, self.engine.tables.backend.skipped(), strict=True))

    def check(self) -> None:
        """Waits for the GPU, and raises if a batch so far had a bad id or offset."""
        self.engine.tables.synchronize()

    @between_calls
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # What `fn` does to small tensors shows what it asks for. It must not move the real ones behind the kernels.
        with self.engine.lock:
            results = {dtype: fn(torch.empty(1, dtype=dtype, device=self.device)) for dtype in self._dtypes()}
            example = results[self._output_dtype]
            if example.dtype not in DTYPES:
                raise ConfigError(f"tables and their output can be float32, float16 or bfloat16, not {example.dtype}")
            if example.is_cpu and example.is_shared():
                raise UsageError("tables cannot be moved to shared memory. Forked processes can read them as they are")
            if example.device != self.device or any(result.dtype != dtype for dtype, result in results.items()):
                self._move(example.device, {dtype: result.dtype for dtype, result in results.items()})
        return self

    def _dtypes(self) -> set[torch.dtype]:
        """Those that `to` may convert."""
        return {self._output_dtype}

    def _move(self, device: torch.device, dtypes: Mapping[torch.dtype, torch.dtype]) -> None:
        raise NotImplementedError


def as_batch(batch: Any) -> Batch:
    return batch if isinstance(batch, Batch) else Batch.from_keyed_jagged(batch)


def settings_with(settings: Settings, out_of_range: str | None, output_dtype: torch.dtype | None) -> Settings:
    """`settings`, with the options that the user gave in place of its own."""
    if out_of_range not in ("raise", "skip", None):
        raise ConfigError(f"out_of_range must be 'raise' or 'skip', not {out_of_range!r}")
    if output_dtype is not None and output_dtype not in DTYPES:
        raise ConfigError(f"output_dtype must be torch.float32, float16 or bfloat16, not {output_dtype!r}")
    strict = settings.strict if out_of_range is None else out_of_range == "raise"
    return Settings(strict, output_dtype or settings.output_dtype, settings.sequence_output)


def by_name(modules: TorchModules) -> Any:
    """A mapping. The modules of a list are named "0", "1" and so on."""
    return modules if hasattr(modules, "items") else {str(i): module for i, module in enumerate(modules)}


def escape(name: str) -> str:
    """A table's name as one part of a dotted key."""
    return name.replace("%", "%25").replace(".", "%2E")
