"""`EmbeddingBags` and `Embeddings`."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from embank.batch import Batch
from embank.engine.engine import Engine
from embank.engine.schema import Form
from embank.errors import BatchError, ConfigError
from embank.modules.base import TableModule
from embank.modules.from_torch import TorchModules, tables_like
from embank.table import DTYPES, Table


class EmbeddingBags(TableModule):
    """Many embedding tables, looked up in one call.

    Calling it with a `Batch` gives the pooled features side by side, as (samples, sum of their dims). A variable
    batch without `inverse` gives FBGEMM's flat layout. With unpooled features the result is a pair: that tensor,
    and a dict that has an (ids, dim) tensor for each of them.

    The rows are not Parameters. Train them with an optimizer from `embank.optim`.

    Args:
        seed: Decides the first values of the rows, and the noise that rounds fp16 and bf16 updates.
        out_of_range: `"raise"` refuses a batch with a bad id. `"skip"` drops such ids and counts them.
    """

    _joined = False

    def __init__(
        self,
        tables: Iterable[Table],
        *,
        device: torch.device | str | int | None = None,
        cache: None = None,
        seed: int = 0,
        out_of_range: Literal["raise", "skip"] = "raise",
        output_dtype: torch.dtype = torch.float32,
    ) -> None:
        if cache is not None:
            raise ConfigError("cache must be None: tables live in the compute device's memory")
        if out_of_range not in ("raise", "skip"):
            raise ConfigError(f"out_of_range must be 'raise' or 'skip', not {out_of_range!r}")
        if output_dtype not in DTYPES:
            raise ConfigError(f"output_dtype must be torch.float32, float16 or bfloat16, not {output_dtype!r}")
        if not hasattr(seed, "__index__"):
            raise ConfigError(f"seed must be an integer, not {seed!r}")
        place = torch.get_default_device() if device is None else torch.device(device)
        strict = out_of_range == "raise"
        super().__init__(
            Engine(self._declared(tables), place, operator.index(seed), strict, output_dtype, self._joined)
        )
        self.reset_parameters()

    def _declared(self, tables: Iterable[Table]) -> list[Table]:
        tables = list(tables) if isinstance(tables, Iterable) else []
        if not tables or not all(isinstance(table, Table) for table in tables):
            raise ConfigError("tables must be a non-empty list of embank.Table")
        return tables

    @classmethod
    def from_torch(cls, modules: TorchModules, **options: Any) -> Self:
        """Tables with the weights of torch's modules, given by name. Those of a list are named "0", "1" and so on."""
        tables, weights = tables_like(modules)
        bags = cls(tables, **{"device": weights[0].device if weights else None, **options})
        for index, weight in enumerate(weights):
            bags._engine.rows.weight(index).copy_(weight.detach())
            bags._engine.handles[index].requires_grad_(weight.requires_grad)
        return bags

    def forward(self, batch: Batch) -> Any:
        engine, batch = self._engine, _as_batch(batch)
        form, inverse = engine.schema.form(batch), None
        if batch.inverse is not None:
            form, inverse = engine.schema.expand(batch, form)
        out = self._look_up(form, batch.ids, batch.offsets, batch.weights, inverse)
        return self._unpack(out, form) if engine.schema.unpooled else out

    def _unpack(self, out: Tensor, form: Form) -> Any:
        schema = self._engine.schema
        shape, unpooled = schema.shapes(form)
        sizes = [math.prod(shape), *(rows * schema.dims[feature] for feature, rows in unpooled)]
        # The parts are this call's own, so changing them in place is safe.
        pooled, *parts = out.unsafe_split_with_sizes(sizes)
        found = {
            feature: part.view(rows, schema.dims[feature])
            for (feature, rows), part in zip(unpooled, parts, strict=True)
        }
        return pooled.view(shape), {schema.names[feature]: found[feature] for feature in schema.unpooled}

    def split(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        """A (bags, dim) or (ids, dim) view of `output` for each feature, by name.

        With several ranks a feature's bags are not adjacent, so they are copied together, rank after rank.
        """
        schema, batch = self._engine.schema, _as_batch(batch)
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
        found = {schema.names[feature]: part for feature, part in zip(schema.pooled, parts, strict=True)} | unpooled
        return {name: found[name] for name in schema.names}

    def read(self, name: str, ids: Tensor | Sequence[int]) -> Tensor:
        """A copy of the current rows `ids` of table `name`, in the table's dtype."""
        self._engine.settle()
        return self._engine.rows.read(name, ids)

    def write(self, name: str, ids: Tensor | Sequence[int], values: Tensor) -> None:
        """Replaces rows, and leaves their optimizer state. If an id repeats, its last value counts."""
        self._engine.settle()
        self._engine.rows.write(name, ids, values)

    def gradients(self) -> dict[str, Tensor]:
        """A copy of the gradient of each table that has one, as a coalesced fp32 sparse tensor."""
        engine = self._engine
        engine.settle()
        with engine.lock:
            sums = engine.pending.sums(engine.pending.all)
        return {
            table.name: torch.sparse_coo_tensor(
                sums[index][0][None], sums[index][1], (table.rows, table.dim), is_coalesced=True, check_invariants=False
            )
            for index, table in enumerate(self.tables)
            if index in sums
        }

    def freeze(self, name: str) -> None:
        """Stops training a table, and drops any gradient that it has. Its optimizer state is kept."""
        index = self._engine.rows.index(name)
        with self._engine.lock:
            self._engine.handles[index].requires_grad_(False)
            self._engine.pending.drop(frozenset([index]))

    def unfreeze(self, name: str) -> None:
        self._engine.handles[self._engine.rows.index(name)].requires_grad_(True)

    def skipped_ids(self) -> dict[str, int]:
        """How many ids of each feature `out_of_range="skip"` has dropped on this device."""
        return dict(zip(self.features, self._engine.rows.backend.skipped(), strict=True))

    def check(self) -> None:
        """Waits for the GPU, and raises if a batch so far had a bad id or offset."""
        self._engine.settle()

    def reset_parameters(self) -> None:
        """Gives every row its first value again."""
        self._engine.rows.initialize()

    def close(self) -> None:
        """Frees the tables' memory, by moving them to the meta device."""
        self._engine.pending.drop(self._engine.pending.all)
        self.to("meta")


class Embeddings(EmbeddingBags):
    """Tables of one dim without pooling. The result is (ids, dim): each id's row, in the batch's order."""

    _joined = True

    def _declared(self, tables: Iterable[Table]) -> list[Table]:
        tables = super()._declared(tables)
        if len(dims := {table.dim for table in tables}) > 1:
            raise ConfigError(f"Embeddings needs one dim for all tables, not {sorted(dims)}: use EmbeddingBags")
        for table in tables:
            if table.pooling == "mean" or (isinstance(table.features, Mapping) and any(table.poolings.values())):
                raise ConfigError(f"table {table.name!r} asks for pooling, which Embeddings does not do")
        return [replace(table, pooling=None) for table in tables]

    def _unpack(self, out: Tensor, form: Form) -> Tensor:
        return out if out.ndim == 2 else out.view(-1, self.tables[0].dim)

    def split(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        schema, batch = self._engine.schema, _as_batch(batch)
        form = schema.form(batch)
        if batch.inverse is not None:
            form, _ = schema.expand(batch, form)
        elif not form.id_counts:
            form = form._replace(id_counts=batch.ids_per_feature(form.features))
        features, rows = zip(*schema.shapes(form)[1], strict=True)
        if output.shape[0] != sum(rows):
            raise BatchError(f"this batch's output has {sum(rows)} rows, not {output.shape[0]}")
        found = dict(zip(features, output.split(list(rows)), strict=True))
        return {name: found[feature] for feature, name in enumerate(schema.names)}


def _as_batch(batch: Any) -> Batch:
    return batch if isinstance(batch, Batch) else Batch.from_keyed_jagged(batch)
