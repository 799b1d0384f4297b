"""`Embedding` and `EmbeddingBag`: torch's interfaces over an `EmbeddingBags` of one table, named "weight"."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from embank._util.torch_internals import eager, is_exporting
from embank.batch import Batch, as_indices
from embank.cache.settings import Cache
from embank.engine.trainer import Trainer
from embank.engine.weight import Weight, handle_in_place_of
from embank.errors import BatchError, ConfigError, UsageError
from embank.init import Constant, FromFile, Init, Normal
from embank.modules import ops
from embank.modules.bags import EmbeddingBags
from embank.nn.indexed_weight import IndexedWeight
from embank.prefetch_token import pass_token_on
from embank.protocols import Store
from embank.table import FrozenRowTable, IdMap, Pooling, Table
from embank.tables.placement import new_tables
from embank.tables.storage import Settings
from embank.tables.stored_column import load_column

_SUPPORTED = {"max_norm": (None,), "scale_grad_by_freq": (False,), "mode": ("sum", "mean")}
_REMEDIES = {"max_norm": "give its optimizer max_norm=, or use torch's module"}

_prefetched = WeakIdKeyDictionary()  # the batch that was made of an input


def unsupported(options: Mapping[str, Any]) -> str | None:
    """The first of a module's attributes that a table cannot honour."""
    return next((name for name, values in _SUPPORTED.items() if options.get(name, values[0]) not in values), None)


class TableModule(EmbeddingBags):
    """What `Embedding` and `EmbeddingBag` share.

    The table belongs to the weight: a module that is assigned another's weight shares its trainer, and one that is
    assigned an ordinary Parameter builds a table in it. Where the engine cannot serve a call, as when a shared table
    pools in another way, torch's own operator reads the weight.
    """

    stock: ClassVar[Any]  # torch's class
    own_attributes = (  # which torch's class lacks
        *("trainer", "engine", "weight", "_key", "_is_drawn", "_init_key_names"),
        *("_table", "_padding", "_is_whole"),
    )
    num_embeddings: int
    embedding_dim: int
    padding_idx: int | None
    weight: Any

    @property
    def _pooling(self) -> Pooling:
        return vars(self).get("mode")

    def _construct(
        self,
        shape: tuple[int, int],
        options: dict[str, Any],
        values: Tensor | None,
        device: Any,
        dtype: torch.dtype | None,
        **own: Any,
    ) -> None:
        weight = torch.empty(shape, dtype=dtype, device="meta") if values is None else values
        padding = options.pop("padding_idx") if own["ids"] else None  # an id, which need not be below the rows
        self.stock.__init__(self, *shape, _weight=weight, **options)
        if own["ids"]:
            self.padding_idx = padding
        self.build_table(device if values is None else values.device, **own)

    def build_table(
        self,
        device: Any,
        storage: Store | None = None,
        ids: IdMap | None = None,
        cache: Cache | None = None,
        init: Init | None = None,
    ) -> None:
        """Makes the module's Parameter the handle of a new table, which gets its values if it has any."""
        weight: Any = self._parameters["weight"]
        values, is_whole = weight.detach(), storage is None and ids is None
        if ids and not values.is_meta:
            raise ConfigError('given weights have no ids, so they cannot go with ids=: use write("weight", ids, rows)')
        first = init or (Constant() if is_whole else Normal())
        options: Any = dict(pooling=self._pooling, dtype=values.dtype, init=first, storage=storage, ids=ids)
        if self.padding_idx is None or self._pooling or ids:
            table = Table("weight", *values.shape, padding_id=self.padding_idx, **options)
        else:
            table = FrozenRowTable("weight", *values.shape, frozen_row=self.padding_idx, **options)
        # Unless the table draws its own rows, the model's later random numbers stay those that it has with torch's.
        with torch.random.fork_rng([], enabled=first == Constant() or not values.is_meta):
            self._open([table], device, cache, None, "raise", values.dtype)
        if not values.is_meta:
            with self.engine.tables.initializing():  # torch's may be first values too
                load_column(self.engine.tables.column(0), values)
        elif is_whole and not init:
            self.stock.reset_parameters(self)
        else:
            self._clear_padding()

    def share_table(self, weight: Weight) -> None:
        self.trainer, self._is_drawn = weight.trainer(), False
        self._connect()

    def _new_trainer(self, tables: list[Table], device: torch.device, settings: Settings, **options: Any) -> Trainer:
        weight: Any = self._parameters["weight"]
        made = new_tables(tables, device, settings, **options)
        if tables[0].storage and not weight.is_meta and made.is_restored(counting_stores=True):
            made.close()
            raise ConfigError(
                f"{tables[0].storage} has rows already, which the given weights would overwrite. To go on from "
                "them, give no weights, or convert a model that is on the meta device"
            )
        return Trainer(made, handles=[handle_in_place_of(weight, made.device)])

    def _connect(self) -> None:
        self.engine, self._key = self.trainer.engine, ops.register(self.trainer)
        self._table = table = self.tables[0]
        self._padding: Any = getattr(table, "frozen_row", table.padding_id)
        self.num_embeddings, self.embedding_dim = table.rows, table.dim
        self._is_whole = table.storage is None and table.ids is None
        self._parameters["weight"] = self.trainer.handles[0]
        if self._is_whole:
            Weight.over(self.trainer)
        else:
            vars(self)["weight"] = IndexedWeight(self)

    def _clear_padding(self) -> None:
        """Zeros the padding row among a table's first values, unless they are pretrained."""
        table, tables = self._table, self.engine.tables
        is_due = isinstance(table, FrozenRowTable) and not isinstance(table.init, FromFile)
        if is_due and self.device.type != "meta" and not tables.is_restored(counting_stores=True):
            with tables.initializing():
                self.write("weight", [self._padding], torch.zeros(1, table.dim))

    def reset_parameters(self) -> None:
        if self._is_whole and self._table.init == Constant():
            with self.engine.tables.initializing():
                self.stock.reset_parameters(self)
        else:
            super().reset_parameters()
            self.engine.tables.mark_loaded([0], False)
            self._clear_padding()

    def delete(self, name: str, ids: Tensor | Sequence[int]) -> None:
        """As for `EmbeddingBags`. The padding's row stays as it is."""
        ids = as_indices("ids", ids)
        super().delete(name, ids if self.padding_idx is None else ids[ids != self.padding_idx])

    def _move(self, device: torch.device, dtypes: Mapping[torch.dtype, torch.dtype]) -> None:
        is_new = self.device.type == "meta"
        super()._move(device, dtypes)
        if is_new:
            self._clear_padding()

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, *args: Any, **options: Any) -> Self:
        """As torch's, but it copies `embeddings`, and also takes `storage=` and `cache=`."""
        own = {name: options.pop(name) for name in ("storage", "ids", "cache") if name in options}
        return cls.stock.from_pretrained.__func__(partial(cls, **own), embeddings, *args, **options)

    # Calls

    def _uses_engine(self, input: Tensor) -> bool:
        fits = self._table.pooling == self._pooling and self._padding == self.padding_idx
        if not self._is_whole:
            if not fits or input.is_nested:
                raise UsageError(
                    "a table with storage= or ids= takes no nested tensor, and keeps the mode and padding_idx that "
                    "it was made with"
                )
            return True
        weight: Any = self.trainer.handles[0]
        if weight.has_hooks or self._parameters["weight"] is not weight or not fits or input.is_nested or input.is_meta:
            return False
        return not (is_exporting() or torch.jit.is_tracing())

    def _has_sparse_gradient(self, input: Tensor) -> bool:
        """Whether torch's operator can keep the cost of a step to the rows that it reads."""
        weight = self._parameters["weight"]
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        return not (is_traced or input.is_nested or input.is_meta) and type(weight) is Weight and not weight.has_hooks

    def _batch(self, input: Tensor, *others: Any) -> Batch:
        raise NotImplementedError

    def _look_up_batch(self, input: Tensor, batch: Batch) -> Tensor:
        if not (self._is_whole or torch.compiler.is_compiling()):
            earlier = _prefetched.pop(input, None)
            if earlier and input.is_cpu:  # where the lookup checks that the ids are still the same
                pass_token_on(earlier.ids, earlier.offsets, batch.ids, batch.offsets)
        return EmbeddingBags.forward(self, batch)

    @eager
    def prefetch(self, input: Any, offsets: Tensor | None = None) -> None:  # type: ignore[override]
        """Starts to fetch the rows of a later call with these tensors into the cache, and returns at once."""
        if not isinstance(input, Tensor):
            super().prefetch(input)
        elif self.engine.tables.is_cached:
            _prefetched[input] = batch = self._batch(input.detach(), offsets)
            super().prefetch(batch)

    def look_up_rows(self, ids: Tensor) -> Tensor:
        """Each id's row, without pooling."""
        return self.forward(ids)  # type: ignore[arg-type]

    # Attributes

    def __setattr__(self, name: str, value: Any) -> None:
        if unsupported({name: value}):
            remedy = _REMEDIES.get(name, "use torch's module")
            raise ConfigError(f"embank.nn does not support {name}={value!r}: {remedy}")
        if name == "weight" and "trainer" in vars(self):
            self._replace_weight(value)
        elif isinstance(value, nn.Module):
            self.add_module(name, value)
        else:
            super().__setattr__(name, value)

    def _replace_weight(self, weight: Any) -> None:
        old = self._parameters.get("weight")
        if weight is vars(self).get("weight", old):
            return
        if not self._is_whole:
            raise UsageError("the weight of a table with storage= or ids= cannot be replaced: use load_state_dict()")
        if isinstance(weight, IndexedWeight):
            raise UsageError("a table with storage= or ids= has one module: use that module in both places")
        if type(weight) is Weight:
            self.share_table(weight)
        elif type(weight) is nn.Parameter and weight.ndim == 2:
            self._parameters["weight"] = weight
            try:
                self.build_table(weight.device)
            except ConfigError:
                self._parameters["weight"] = old
                raise
        else:
            raise UsageError(f"weight must be a 2-D torch.nn.Parameter, not a {type(weight).__name__}")

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name != "weight":
            self._refuse_state(name)
        if "trainer" in vars(self):
            self._replace_weight(param)
        else:
            super().register_parameter(name, param)

    def _refuse_state(self, name: str, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(f"an embank.nn module has no state but its weight: keep {name!r} in a module around it")

    add_module = register_buffer = _refuse_state

    # State

    _keys = ["weight"]  # noqa: RUF012

    def _fqn_modifiers(self) -> dict[str, str]:
        return {key.partition(".")[0]: "_any_attribute" for key in self._state(False) if key != "weight"}

    def _state(self, keep_vars: bool) -> dict[str, Any]:
        return {"weight": self.weight} if keep_vars and self._is_whole else super()._state(keep_vars)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "weight"}

    def extra_repr(self) -> str:
        own = {"storage": self._table.storage, "ids": self._table.ids}
        return self.stock.extra_repr(self) + "".join(f", {name}={value}" for name, value in own.items() if value)


class Embedding(TableModule, nn.Embedding):  # type: ignore[misc]
    """A stand-in for `torch.nn.Embedding`, whose training step costs only as much as the rows that it reads.

    It has torch's arguments, call, `weight` and state dict. Train it with an optimizer from `embank.optim`. It also has
    the methods of `EmbeddingBags`, where its table is named "weight".

    Args:
        storage: As in `Table`, as are `ids` and `init`. With `storage` or `ids`, `weight` can only be indexed by ids.
        cache: As in `EmbeddingBags`.

    Raises:
        ConfigError: For `max_norm` and `scale_grad_by_freq`.

    Example:
        >>> embedding = embank.nn.Embedding(500, 4, padding_idx=0)
        >>> embedding(torch.tensor([[1, 2, 0], [5, 0, 0]])).shape
        torch.Size([2, 3, 4])
    """

    stock = nn.Embedding
    _sequence_output = True

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        storage: Store | None = None,
        ids: IdMap | None = None,
        cache: Cache | None = None,
        init: Init | None = None,
    ) -> None:
        options = dict(padding_idx=padding_idx, max_norm=max_norm, norm_type=norm_type, sparse=sparse, _freeze=_freeze)
        options["scale_grad_by_freq"] = scale_grad_by_freq
        shape = num_embeddings, embedding_dim
        self._construct(shape, options, _weight, device, dtype, storage=storage, ids=ids, cache=cache, init=init)

    def _batch(self, input: Tensor, *_: Any) -> Batch:
        return Batch(input.reshape(-1), _even_offsets(1, input.numel(), input))

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        if not self._uses_engine(input):
            return functional.embedding(input, self.weight, self.padding_idx, sparse=self._has_sparse_gradient(input))
        return self._look_up_batch(input, self._batch(input)).view(*input.shape, self.embedding_dim)


class EmbeddingBag(TableModule, nn.EmbeddingBag):
    """A stand-in for `torch.nn.EmbeddingBag`. `Embedding` describes what it adds.

    Raises:
        ConfigError: For `max_norm`, `scale_grad_by_freq` and `mode="max"`.

    Example:
        >>> bag = embank.nn.EmbeddingBag(500, 4, mode="sum")
        >>> bag(torch.tensor([1, 2, 5]), offsets=torch.tensor([0, 2])).shape
        torch.Size([2, 4])
    """

    stock = nn.EmbeddingBag

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        storage: Store | None = None,
        ids: IdMap | None = None,
        cache: Cache | None = None,
        init: Init | None = None,
    ) -> None:
        options = dict(padding_idx=padding_idx, max_norm=max_norm, norm_type=norm_type, sparse=sparse, mode=mode)
        options |= dict(scale_grad_by_freq=scale_grad_by_freq, include_last_offset=include_last_offset)
        shape = num_embeddings, embedding_dim
        self._construct(shape, options, _weight, device, dtype, storage=storage, ids=ids, cache=cache, init=init)

    def _batch(self, input: Tensor, offsets: Tensor | None = None, weights: Tensor | None = None) -> Batch:
        if input.ndim != (2 if offsets is None else 1):
            raise BatchError(f"input must be 2-D, or 1-D with offsets, and it has shape {tuple(input.shape)}")
        if weights is not None and (self.mode != "sum" or weights.shape != input.shape):
            raise BatchError(f"per_sample_weights need mode='sum' and the shape of the input, {tuple(input.shape)}")
        if offsets is None:
            offsets = _even_offsets(input.shape[0], input.shape[1], input)
        elif not self.include_last_offset:
            offsets = functional.pad(offsets, (0, 1), value=input.shape[0])
        return Batch(input.reshape(-1), offsets, None if weights is None else weights.reshape(-1))

    def forward(  # type: ignore[override]
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if self._uses_engine(input):
            return self._look_up_batch(input, self._batch(input, offsets, per_sample_weights))
        options: Any = dict(mode=self.mode, include_last_offset=self.include_last_offset, padding_idx=self.padding_idx)
        options |= dict(per_sample_weights=per_sample_weights, sparse=self._has_sparse_gradient(input))
        return functional.embedding_bag(input, self.weight, offsets, **options)

    def look_up_rows(self, ids: Tensor) -> Tensor:
        return self.forward(ids.reshape(-1, 1)).view(*ids.shape, self.embedding_dim)


def _even_offsets(bags: int, length: int, like: Tensor) -> Tensor:
    return torch.arange(bags + 1, device=like.device) * length
