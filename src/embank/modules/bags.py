"""`EmbeddingBags` and `Embeddings`, the modules that train."""

import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from embank._util.threads import between_calls, check_ranks_in_step, uninterrupted, weakly
from embank._util.torch_internals import is_called_by, is_exporting
from embank.cache.settings import Cache, check_cache
from embank.engine.data_parallel import stand_ins
from embank.engine.engine import BatchArrays
from embank.engine.lifetime import commit_unless_closed, release_dropped
from embank.engine.schema import BatchShape, check_declared
from embank.engine.trainer import Trainer, between_steps
from embank.errors import CheckpointError, ConfigError, UsageError
from embank.ids import Dynamic, Pruned
from embank.ids.state import maps_in, misfit, state_dict_of
from embank.ids.trainable import IdStats, TrainableIdIndex
from embank.init import Constant
from embank.kernels.rng import table_key
from embank.modules import autograd, ops
from embank.modules.base import LookupModule, TorchModules, by_name, check_assigns, escape, settings_with
from embank.stores.pretrained import pinned
from embank.table import FrozenRowTable, Table
from embank.tables import resizing
from embank.tables.inputs import checked_values
from embank.tables.padding import without_padding
from embank.tables.placement import new_tables
from embank.tables.storage import Settings
from embank.tables.stored_column import load_column
from embank.tables.watched import unwatched

INIT_KEY = "init_key"  # in a state dict, beside the weights of a table that gives rows to new ids


class _AnyAttribute:
    """Has every attribute. torch's `get_model_state_dict` follows each key of a state dict as a path of them."""

    def __getattr__(self, name: str) -> Self:
        if name == "_fqn_modifiers":
            raise AttributeError(name)
        return self


class EmbeddingBags(LookupModule):
    """A module of many embedding tables, looked up in one call.

    Calling it with a `Batch` gives the pooled features side by side, as (samples, sum of their dims). A variable
    batch without `inverse` gives FBGEMM's flat layout. With unpooled features the result is a pair: that tensor,
    and a dict that has an (ids, dim) tensor for each of them.

    The rows are not Parameters. Train them with an optimizer from `embank.optim`.

    Args:
        cache: For tables with a `storage`. Without it, host tables are read in place and others get 256 MiB.
        seed: Decides the first values of the rows, and the noise that rounds fp16 and bf16 updates. Without
            it, the first values follow from one draw of torch's CPU generator.
        out_of_range: `"raise"` refuses a batch with a bad id. `"skip"` drops such ids and counts them.

    Example:
        >>> bags = embank.EmbeddingBags([embank.Table("user", 1000, 8), embank.Table("item", 500, 4)])
        >>> bags(embank.Batch.from_dict({"user": [3, 7], "item": [[1, 2], [5]]})).shape
        torch.Size([2, 12])
    """

    trainer: Trainer  # like `engine`, it is for embank's own packages only
    _sequence_output = False

    def __init__(
        self,
        tables: Iterable[Table],
        *,
        device: torch.device | str | int | None = None,
        cache: Cache | None = None,
        seed: int | None = None,
        out_of_range: Literal["raise", "skip"] = "raise",
        output_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self._open(tables, device, cache, seed, out_of_range, output_dtype)

    def _open(
        self,
        tables: Iterable[Table],
        device: torch.device | str | int | None,
        cache: Cache | None,
        seed: int | None,
        out_of_range: str,
        output_dtype: torch.dtype,
    ) -> None:
        tables = self._declared(tables, cache)
        if seed is not None and not hasattr(seed, "__index__"):
            raise ConfigError(f"seed must be an integer, not {seed!r}")
        place = torch.get_default_device() if device is None else torch.device(device)
        settings = settings_with(Settings(sequence_output=self._sequence_output), out_of_range, output_dtype)
        release_dropped(tables)
        # The noise does not follow the draw, so that plain weights are all that 16-bit training needs to resume.
        self._is_drawn, number = seed is None, self._draw() if seed is None else operator.index(seed)
        seeding = {"init_keys": [table_key(number, t.name) for t in tables]} if seed is None else {"seed": number}
        self.trainer = self._new_trainer(tables, place, settings, cache=cache, **seeding)
        self.trainer.tables.initialize()
        self._connect()
        commit_unless_closed(self, self.trainer)

    def _draw(self) -> int:
        return int(torch.randint(2**63 - 1, (), device="cpu"))

    def _declared(self, tables: Iterable[Table], cache: Cache | None) -> list[Table]:
        tables = list(tables) if isinstance(tables, Iterable) else []
        if not tables or not all(isinstance(table, Table) for table in tables):
            raise ConfigError("tables must be a non-empty list of embank.Table")
        check_cache(cache)
        if cache and all(table.storage is None for table in tables):
            raise ConfigError("a cache is for tables with a storage=, and these all lie in the device's own memory")
        check_declared(tables)
        return list(map(pinned, tables))

    def _new_trainer(self, tables: list[Table], device: torch.device, settings: Settings, **options: Any) -> Trainer:
        return Trainer(new_tables(tables, device, settings, **options))

    def _connect(self) -> None:
        self.engine, self._key = self.trainer.engine, ops.register(self.trainer)
        for table, handle in zip(self.tables, self.trainer.handles, strict=True):
            self._parameters[f"{escape(table.name)}_handle"] = handle

    def named_parameters(self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True) -> Iterator[Any]:
        if not recurse and is_called_by("torch.nn.parallel.distributed", 2) and self.trainer in stand_ins:
            return iter([("stand_in", stand_ins[self.trainer])])
        # FSDP would put parameters of its own in place of the handles.
        is_hidden = not recurse and is_called_by("torch.distributed.fsdp", 2)
        return iter(()) if is_hidden else super().named_parameters(prefix, recurse, remove_duplicate)

    @cached_property
    def _keys(self) -> list[str]:
        return [f"{escape(table.name)}.weight" for table in self.tables]

    @cached_property
    def _init_key_names(self) -> dict[int, str]:
        """The state-dict key of each `init_key` that training goes on using, by table."""
        mapped = [n for n, table in enumerate(self.tables) if isinstance(table.ids, Pruned | Dynamic)]
        return {n: self._keys[n].removesuffix("weight") + INIT_KEY for n in mapped}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("engine", "_key")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._connect()

    @classmethod
    def from_torch(cls, modules: TorchModules, **options: Any) -> Self:
        """Tables with the weights of torch's modules, given by name. Those of a list are named "0", "1" and so on."""
        tables, weights = _tables_like(by_name(modules))
        bags = cls(tables, **{"device": weights[0].device if weights else None, **options})
        if bags.device.type != "meta":
            with bags.engine.tables.initializing():  # torch's may be first values too
                bags.load_state_dict(dict(zip(bags.state_keys(), weights, strict=True)))
            bags.engine.tables.mark_loaded(range(len(tables)), False)
        for handle, weight in zip(bags.trainer.handles, weights, strict=True):
            handle.requires_grad_(weight.requires_grad)
        return bags

    def _look_up(self, shape: BatchShape, arrays: BatchArrays) -> Tensor:
        if not torch.compiler.is_compiling():
            self.trainer.check_handles()
            return autograd.lookup(self.trainer, self.training, shape, arrays)
        if is_exporting():
            return ops.export_lookup(self.engine, shape, arrays)
        return ops.lookup(self.trainer, self._key, self.training, shape, arrays)

    @uninterrupted
    def read(self, name: str, ids: Tensor | Sequence[int]) -> Tensor:
        """A copy of the current rows `ids` of table `name`, in the table's dtype. An id without a row reads zeros."""
        with self.engine.lookup_lock:
            tables = self.engine.tables
            return tables.read(tables.number(name), ids)

    @uninterrupted
    def write(self, name: str, ids: Tensor | Sequence[int], values: Tensor) -> None:
        """Replaces rows, from which training goes on. If an id repeats, its last value counts.

        An id without a row gets one in a `Dynamic` table, and is refused by a `Pruned` one.
        """
        with self.engine.lock:
            tables = self.engine.tables
            ids = tables.checked_ids(table := tables.number(name), ids)
            tables.write(table, ids, checked_values(self.tables[table], len(ids), values))
            self.trainer.follow_write(table, (tables.rows_of(table, one) for one in [ids]))

    @between_calls
    def resize(self, name: str, rows: int) -> int:
        """Gives a table another number of rows, between two steps. Returns how many ids have lost their rows.

        Rows, optimizer state and ids stay, and optimizers, publishers and replicas go on. Only a `Pruned` or `Dynamic`
        table can shrink, and it keeps its strongest ids. A `Hashed` table cannot be resized.

        Example:
            >>> bags = embank.EmbeddingBags([embank.Table("item", 500, 4)])
            >>> bags.resize("item", 800), bags.tables[0].rows
            (0, 800)
        """
        with self.engine.lock:
            table, spec = resizing.division(self.engine.tables, name, rows)
            dropped = 0 if spec.table.rows == self.tables[table].rows else self.trainer.resize(table, spec)
            self._connect()
        return dropped

    @uninterrupted
    def delete(self, name: str, ids: Tensor | Sequence[int]) -> None:
        """Forgets ids: their rows, optimizer state, gradients and entries in the id map. Absent ids are passed over.

        An id of a `Pruned` or `Dynamic` table then reads zeros, and any other row goes back to its first value. Stores
        and logs keep the old bytes until `purge`.

        Example:
            >>> bags = embank.EmbeddingBags([embank.Table("user", 1000, 8, ids=embank.ids.Dynamic())])
            >>> bags.write("user", [71, 72], torch.ones(2, 8))
            >>> bags.delete("user", [71, 99])
            >>> bags.ids_of("user").tolist()
            [72]
        """
        with self.engine.lock:
            tables = self.engine.tables
            self.trainer.delete(table := tables.number(name), tables.checked_ids(table, ids))

    @between_calls
    def purge(self) -> None:
        """Rewrites the stores, and the logs of open publishers, so that nothing of a deleted id is left in them.

        It commits the stores, reads all of their rows and publishes a new snapshot, so call it once for many deletes.
        A checkpoint folder is clean after the next `embank.save` to it. If a purge is cut short, call it again.
        """
        self.trainer.purge()

    def gradients(self) -> dict[str, Tensor]:
        """A copy of the gradient of each table that has one, as a coalesced fp32 sparse tensor.

        Its indices are ids, except that a `Hashed` table's are rows. Those of a `Dynamic` table may exceed its shape.
        """
        return self.trainer.gradients()

    def rows_of(self, name: str, ids: Tensor | Sequence[int]) -> Tensor:
        """Each id's row in the table's weights and optimizer state, or -1 if it has none."""
        with self.engine.lookup_lock:
            tables = self.engine.tables
            return tables.rows_of(tables.number(name), ids)

    def ids_of(self, name: str) -> Tensor:
        """The ids that have a row in a `Pruned` or `Dynamic` table, in the order of their rows."""
        with self.engine.lookup_lock:
            tables = self.engine.tables
            if not isinstance(index := tables.index(tables.number(name)), TrainableIdIndex):
                raise UsageError(f"table {name!r} is neither Pruned nor Dynamic, so every id has a row")
            tables.follow_maps()
            ids, used = index.row_ids(latest=True)
        return without_padding(tables.declared[tables.number(name)], ids[used])

    def id_stats(self) -> dict[str, IdStats]:
        """For each `Pruned` or `Dynamic` table: rows in use and moved, traffic and memory. It waits for a GPU."""
        with self.engine.lookup_lock:
            tables = self.engine.tables
            tables.follow_maps()
            return tables.id_stats()

    def freeze(self, name: str) -> None:
        """Stops training a table, and drops any gradient that it has. Its optimizer state is kept."""
        table = self.engine.tables.number(name)
        with self.engine.lock:
            self.trainer.handles[table].requires_grad_(False)
            self.trainer.zero_grad(frozenset([table]))

    def unfreeze(self, name: str) -> None:
        self.trainer.handles[self.engine.tables.number(name)].requires_grad_(True)

    @uninterrupted
    def reset_parameters(self) -> None:
        """Gives every row its first value again, in a store too, and has the id maps start afresh."""
        with self.engine.lock:
            self.trainer.zero_grad(frozenset(n for n, table in enumerate(self.tables) if table.ids))
            self.engine.tables.initialize(everything=True)
            self.trainer.note_load(self.trainer.all_tables)

    @between_calls
    def close(self, commit: bool = True) -> None:
        """Commits and closes the tables' stores, and frees their memory by moving them to the meta device.

        After `embank.load`, it commits only if the model has trained or written since. With `commit=False`, what was
        trained since the last commit is lost, and a store that has failed is no obstacle.
        """
        if sharding := self.engine.tables.sharding:
            check_ranks_in_step(sharding.communicator.size)
        self.trainer.zero_grad()
        if not commit:
            self.trainer.abandon()
        self.to("meta")

    def extra_repr(self) -> str:
        return "\n".join(
            f"{t.name}: {t.rows} x {t.dim}, {t.dtype}, {t.poolings}"
            + f", {t.ids}" * bool(t.ids)
            + f", padding_id={t.padding_id}" * (t.padding_id is not None)
            for t in self.tables
        )

    def _dtypes(self) -> set[torch.dtype]:
        return {self._output_dtype, *(table.dtype for table in self.tables)}

    @between_calls
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with between_steps(self.trainer.linked):  # a move to the meta device commits them all
            return super()._apply(fn, recurse)

    def _move(self, device: torch.device, dtypes: Mapping[torch.dtype, torch.dtype]) -> None:
        if self.device.type == "meta":
            release_dropped(self.tables)
        self.trainer.move(device, dtypes)
        self._connect()

    def state_keys(self, prefix: str = "") -> list[str]:
        """The key of each table's weights in a state dict."""
        return [prefix + key for key in self._keys]

    def _fqn_modifiers(self) -> dict[str, str]:
        return {escape(table.name): "_any_attribute" for table in self.tables}

    _any_attribute = _AnyAttribute()

    def _state(self, keep_vars: bool) -> dict[str, Any]:
        tables, state = self.engine.tables, {}
        tables.synchronize()
        for table, key in enumerate(self.state_keys()):
            state[key] = tables.live_column(table)
            if index := tables.index(table):
                arrays = state_dict_of(index, key.removesuffix("weight"))
                if isinstance(index, TrainableIdIndex):  # a gradient would be for the rows' old ids
                    arrays = tables.live_map(table, arrays, on_write=weakly(self.trainer.zero_grad))
                state.update(arrays)
        return state | self._init_keys()

    def _init_keys(self) -> dict[str, Tensor]:
        names = self._init_key_names.items() if self._is_drawn else ()
        return {name: self.engine.tables.live_init_key(n) for n, name in names}

    def _state_keys(self, given: Collection[str]) -> tuple[Collection[str], Collection[str]]:
        tables, keys = self.engine.tables, self.state_keys()
        for table, key in enumerate(keys[:] if tables.is_mapped else ()):
            keys += state_dict_of(tables.index(table), key.removesuffix("weight"))
        return keys, self._init_key_names.values()

    def _load_state(self, given: dict[str, Any], prefix: str, assign: bool) -> None:
        tables, keys = self.engine.tables, self.state_keys()
        given = {key: unwatched(value) for key, value in given.items()}
        weights = {table: given[key] for table, key in enumerate(keys) if key in given}
        others: dict[str, dict[str, Any]] = {}  # by the key of their table's weights
        for key in sorted(given.keys() - keys):
            others.setdefault(keys[0] if len(keys) == 1 else f"{key.partition('.')[0]}.weight", {})[key] = given[key]
        maps = [maps_in(others[key], key.removesuffix("weight")) if key in others else {} for key in keys]
        errors = []
        for table, declared in enumerate(tables.declared):
            shape, wanted = tuple(getattr(weights.get(table), "shape", ())), (declared.rows, declared.dim)
            if table in weights and shape != wanted:
                errors.append(f"size mismatch for {prefix}{keys[table]}: the table is {wanted}, and got {shape}.")
            if problem := misfit(tables.index(table), maps[table], table in weights):
                errors.append(f"table {declared.name!r}: {problem}.")
        init_keys = {n: given[name] for n, name in self._init_key_names.items() if name in given and n in weights}
        if any(getattr(key, "dtype", None) != torch.int64 or key.numel() != 1 for key in init_keys.values()):
            errors.append(f"a table's {INIT_KEY} must be one int64.")
        if errors:
            raise CheckpointError("\n\t".join(errors))
        if weights and self.device.type == "meta":
            check_assigns(assign)
            dtypes = {self.tables[table].dtype: value.dtype for table, value in weights.items()}
            device = next(iter(weights.values())).device
            self._apply(lambda tensor: torch.empty_like(tensor, dtype=dtypes.get(tensor.dtype), device=device))
        with self.engine.lock:
            tables = self.engine.tables
            tables.before_change(weights)
            for table, value in weights.items():
                load_column(tables.column(table), value)
                for state in maps[table].values():
                    self.trainer.zero_grad(frozenset([table]))  # the gradient is for the rows' old ids
                    tables.load_index(table, state)
                if self._is_drawn and table in init_keys:
                    tables.load_init_key(table, int(init_keys[table]))
            tables.mark_loaded(weights)
            self.trainer.note_load(weights)


class Embeddings(EmbeddingBags):
    """A module of tables of one dim, without pooling. The result is (ids, dim): each id's row, in the batch's order.

    Example:
        >>> embeddings = embank.Embeddings([embank.Table("item", 500, 4)])
        >>> embeddings(embank.Batch.from_dict({"item": [[1, 2], [5]]})).shape
        torch.Size([3, 4])
    """

    _sequence_output = True

    def _declared(self, tables: Iterable[Table], cache: Cache | None) -> list[Table]:
        tables = super()._declared(tables, cache)
        if len(dims := {table.dim for table in tables}) > 1:
            raise ConfigError(f"Embeddings needs one dim for all tables, not {sorted(dims)}: use EmbeddingBags")
        for table in tables:
            if table.pooling == "mean" or (isinstance(table.features, Mapping) and any(table.poolings.values())):
                raise ConfigError(f"table {table.name!r} asks for pooling, which Embeddings does not do")
        return [replace(table, pooling=None) for table in tables]


def trainers_of(model: nn.Module) -> dict[str, Trainer]:
    """The trainer of every embank module in `model`, by the module's path. One that modules share has the first."""
    if not isinstance(model, nn.Module):
        raise ConfigError(f"expected the model itself, an nn.Module, not {type(model).__name__}")
    paths: dict[Trainer, str] = {}
    for path, module in model.named_modules():
        if isinstance(module, EmbeddingBags):
            paths.setdefault(module.trainer, path)
    return {path: trainer for trainer, path in paths.items()}


def dense_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The parameters for one of torch's optimizers: `model.parameters()` without the tables' handles.

    Example:
        >>> model = torch.nn.Sequential(embank.EmbeddingBags([embank.Table("item", 500, 4)]), torch.nn.Linear(4, 1))
        >>> dense = torch.optim.Adam(embank.optim.dense_parameters(model))
    """
    handles = {id(handle) for trainer in trainers_of(model).values() for handle in trainer.handles}
    return [parameter for parameter in model.parameters() if id(parameter) not in handles]


def _tables_like(named: Any) -> tuple[list[Table], list[Tensor]]:
    """Tables that match torch's modules, and the weight of each."""
    tables: dict[int, Table] = {}  # modules that share their weight share a table
    for name, module in named.items():
        table = _table_like(name, module)
        if (shared := tables.get(id(module.weight))) is not None:
            if _padding_of(shared) != _padding_of(table):
                raise ConfigError(f"{shared.name!r} and {name!r} share a weight, but not its padding")
            table = replace(shared, features={**shared.poolings, **table.poolings})
        tables[id(module.weight)] = table
    if [feature for table in tables.values() for feature in table.poolings] != [name for name, _ in named.items()]:
        raise ConfigError("modules that share a weight must be next to each other, as their outputs will be")
    return list(tables.values()), [named[table.name].weight for table in tables.values()]


def _table_like(name: str, module: nn.Module) -> Table:
    if not isinstance(module, nn.EmbeddingBag | nn.Embedding):
        raise ConfigError(f"{name!r} must be an nn.EmbeddingBag or nn.Embedding, not {type(module).__name__}")
    for option in ("max_norm", "scale_grad_by_freq"):
        if (value := getattr(module, option)) is not None and value is not False:
            raise ConfigError(f"{name!r} has {option}={value}, which a Table cannot honour")
    weight, padding = module.weight, module.padding_idx
    options: dict[str, Any] = dict(pooling=getattr(module, "mode", None), dtype=weight.dtype, init=Constant())
    if padding is not None and isinstance(module, nn.Embedding) and not weight.is_meta and weight[padding].any():
        return FrozenRowTable(name, *weight.shape, frozen_row=padding, **options)  # torch reads what that row holds
    return Table(name, *weight.shape, padding_id=padding, **options)


def _padding_of(table: Table) -> tuple[int | None, int | None]:
    return table.padding_id, getattr(table, "frozen_row", None)
