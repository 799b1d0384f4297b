"""`EmbeddingBags` and `Embeddings`."""

import math
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from embank.batch import Batch
from embank.engine.engine import Engine
from embank.engine.rows import load_column
from embank.engine.schema import Form
from embank.errors import BatchError, ConfigError, UsageError
from embank.init import Constant
from embank.modules import autograd, dense_optimizers, export, operators
from embank.table import DTYPES, Table


class EmbeddingBags(nn.Module):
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
        super().__init__()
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
        self._engine = Engine(self._declared(tables), place, operator.index(seed), strict, output_dtype, self._joined)
        self._engine.rows.initialize()
        self._connect()

    def _declared(self, tables: Iterable[Table]) -> list[Table]:
        if (
            not isinstance(tables, Iterable)
            or not (tables := list(tables))
            or not all(isinstance(t, Table) for t in tables)
        ):
            raise ConfigError("tables must be a non-empty list of embank.Table")
        return tables

    def _connect(self) -> None:
        self._key = operators.register(self._engine)
        for table, handle in zip(self.tables, self._engine.handles, strict=True):
            self._parameters[f"{_escape(table.name)}_handle"] = handle
        self._handle_version = self._engine.handles[0]._version
        dense_optimizers.watch()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._connect()

    @classmethod
    def from_torch(
        cls,
        modules: Mapping[str, nn.EmbeddingBag | nn.Embedding]
        | nn.ModuleDict
        | Iterable[nn.EmbeddingBag | nn.Embedding],
        **options: Any,
    ) -> Self:
        """Tables with the weights of torch's modules, given by name. Those of a list are named "0", "1" and so on."""
        named: Any = modules if hasattr(modules, "items") else {str(i): module for i, module in enumerate(modules)}
        tables: dict[int, Table] = {}  # modules that share their weight share a table
        for name, module in named.items():
            table = _table_like(name, module)
            if (shared := tables.get(id(module.weight))) is not None:
                table = replace(shared, features={**shared.poolings, **table.poolings})
            tables[id(module.weight)] = table
        if [feature for table in tables.values() for feature in table.poolings] != [name for name, _ in named.items()]:
            raise ConfigError("modules that share a weight must be next to each other, as their outputs will be")
        weights = [named[table.name].weight for table in tables.values()]
        bags = cls(tables.values(), **{"device": weights[0].device if weights else None, **options})
        for index, weight in enumerate(weights):
            bags._engine.rows.weight(index).copy_(weight.detach())
            bags._engine.handles[index].requires_grad_(weight.requires_grad)
        return bags

    @property
    def tables(self) -> tuple[Table, ...]:
        return self._engine.rows.tables

    @property
    def features(self) -> tuple[str, ...]:
        """All features' names, in the order that an unnamed batch and the pooled output follow."""
        return self._engine.schema.names

    @property
    def device(self) -> torch.device:
        return self._engine.rows.device

    def forward(self, batch: Batch) -> Any:
        engine = self._engine
        if not isinstance(batch, Batch):
            batch = Batch.from_keyed_jagged(batch)
        form, inverse = engine.schema.form(batch), None
        if batch.inverse is not None:
            form, inverse = engine.schema.expand(batch, form)
        arrays = batch.ids, batch.offsets, batch.weights, inverse
        if not torch.compiler.is_compiling():
            if engine.handles[0]._version != self._handle_version:
                self._warn_of_write()
            out = autograd.lookup(engine, form, *arrays)
        elif torch.compiler._is_exporting_flag:  # torch 2.11 traces is_exporting() as always true
            out = export.lookup(engine, form, *arrays)
        else:
            out = operators.lookup(engine, self._key, form, *arrays)
        return self._unpack(out, form) if engine.schema.unpooled else out

    def _warn_of_write(self) -> None:
        self._handle_version = self._engine.handles[0]._version
        if nn.parallel.DistributedDataParallel._active_ddp_module is None:  # its broadcast writes to handles too
            warnings.warn(
                "a table's handle in parameters() was written to, as nn.init and AveragedModel do. That changes no "
                "row: use Table(init=...), write(), or the tensors in state_dict()",
                stacklevel=2,
            )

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
        schema = self._engine.schema
        batch = batch if isinstance(batch, Batch) else Batch.from_keyed_jagged(batch)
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

    def extra_repr(self) -> str:
        return "\n".join(f"{t.name}: {t.rows} x {t.dim}, {t.dtype}, {t.poolings}" for t in self.tables)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # What `fn` does to small tensors shows what it asks for. It must not move the real ones behind the kernels.
        dtypes = {self._engine.output_dtype, *(table.dtype for table in self.tables)}
        was_meta = self.device.type == "meta"
        results = {dtype: fn(torch.empty(1, dtype=dtype, device=self.device)) for dtype in dtypes}
        example = results[self._engine.output_dtype]
        if example.dtype not in DTYPES:
            raise ConfigError(f"tables can be float32, float16 or bfloat16, not {example.dtype}")
        if example.is_cpu and example.is_shared():
            raise UsageError("tables cannot be moved to shared memory. Forked processes can read them as they are")
        if example.device != self.device or any(result.dtype != dtype for dtype, result in results.items()):
            changes = {dtype: result.dtype for dtype, result in results.items()}
            self._engine.move(example.device, changes, keep_values=not was_meta)
            self._connect()
        return self

    def state_keys(self, prefix: str = "") -> list[str]:
        """The key of each table's weights in a state dict."""
        return [f"{prefix}{_escape(table.name)}.weight" for table in self.tables]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._engine.settle()
        for index, key in enumerate(self.state_keys(prefix)):
            destination[key] = self._engine.rows.weight(index)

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
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        keys = {key: index for index, key in enumerate(self.state_keys(prefix))}
        missing_keys += [key for key in keys if key not in state_dict]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in keys]
        found = {key: state_dict[key] for key in keys if key in state_dict}
        errors = [
            f"size mismatch for {key}: the table has shape {wanted}, and the checkpoint {shape}."
            for key, value in found.items()
            if (shape := tuple(getattr(value, "shape", ())))
            != (wanted := (self.tables[keys[key]].rows, self.tables[keys[key]].dim))
        ]
        if found and self.device.type == "meta" and not errors:
            if local_metadata.get("assign_to_params_buffers"):
                dtypes = {self.tables[keys[key]].dtype: value.dtype for key, value in found.items()}
                device = next(iter(found.values())).device
                self._apply(lambda tensor: torch.empty_like(tensor, dtype=dtypes.get(tensor.dtype), device=device))
            else:
                errors.append("the tables are on the meta device: call to_empty(device=...), or pass assign=True.")
        error_msgs += errors
        if not errors:
            for key, value in found.items():
                load_column(self._engine.rows.weight(keys[key]), value)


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
        schema = self._engine.schema
        batch = batch if isinstance(batch, Batch) else Batch.from_keyed_jagged(batch)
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


def engines_of(model: nn.Module) -> dict[str, Engine]:
    """The engine of every embank module in `model`, by the module's path."""
    if not isinstance(model, nn.Module):
        raise ConfigError(f"expected the model itself, an nn.Module, not {type(model).__name__}")
    return {path: module._engine for path, module in model.named_modules() if isinstance(module, EmbeddingBags)}


def _escape(name: str) -> str:
    """A table's name as one part of a dotted key."""
    return name.replace("%", "%25").replace(".", "%2E")


def _table_like(name: str, module: nn.Module) -> Table:
    if not isinstance(module, nn.EmbeddingBag | nn.Embedding):
        raise ConfigError(f"{name!r} must be an nn.EmbeddingBag or nn.Embedding, not {type(module).__name__}")
    for option in ("padding_idx", "max_norm", "scale_grad_by_freq"):
        if (value := getattr(module, option)) is not None and value is not False:
            raise ConfigError(f"{name!r} has {option}={value}, which a Table cannot honour")
    pooling: Any = getattr(module, "mode", None)
    rows, dim = module.weight.shape
    return Table(name, rows, dim, pooling=pooling, dtype=module.weight.dtype, init=Constant())
