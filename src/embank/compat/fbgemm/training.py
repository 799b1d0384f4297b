"""What the trainable adapters share: `EmbeddingBags` that lie and step as FBGEMM's tables do, and two base classes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from embank._util.threads import between_calls, weakly
from embank._util.torch_internals import base_of, eager
from embank.batch import Batch
from embank.compat.fbgemm.arguments import Arguments, OptimizerSpec, Spec, buffer_of, check_decay, refuse
from embank.compat.fbgemm.base import Adapter, copy_blocks
from embank.compat.fbgemm.enums import OptimType, SparseType, WeightDecayMode
from embank.compat.fbgemm.views import StoredTensor, as_one, handed_out
from embank.engine.engine import SavedBatch
from embank.engine.trainer import Trainer
from embank.errors import BatchError, ConfigError, UsageError
from embank.kernels import Backend, allocate
from embank.modules.bags import EmbeddingBags
from embank.optim import TableOptimizer
from embank.stores.metadata import WEIGHT
from embank.stream import Publisher
from embank.table import Table
from embank.tables.placement import new_tables
from embank.tables.storage import ColumnRequest, Location, Settings, alias
from embank.tables.watched import Watcher, watch

PLACEHOLDER = "placeholder_autograd_tensor"

# From the output's gradient, the gradients of the weights' Parameter and, if asked for, of the per-sample weights.
Backward = Callable[["FusedBags", SavedBatch, Tensor, bool], tuple[Tensor, Tensor | None]]


def _back_to_back(flat: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    sizes = list(map(prod, shapes))
    with torch.inference_mode(False):
        return [part.view(shape) for part, shape in zip(flat[: sum(sizes)].split(sizes), shapes, strict=True)]


def allocate_flat(backend: Backend | None, requests: Sequence[ColumnRequest]) -> list[Tensor]:
    """An `Allocator` under which the columns that share one of FBGEMM's buffers are views of one tensor."""
    columns: dict[int, Tensor] = {}
    buffers = defaultdict(list)
    for number, (table, name, shape, dtype, on_host) in enumerate(requests):
        buffer = buffer_of(cast(Spec, table).state_location(per_row=len(shape) == 1))
        buffers[on_host, dtype, name, buffer].append((number, shape))
    for (on_host, dtype, _, _), members in buffers.items():
        numbers, shapes = zip(*members, strict=True)
        (flat,) = allocate(backend, [((max(sum(map(prod, shapes)), 1),), dtype)], on_host)
        columns.update(zip(numbers, _back_to_back(flat, shapes), strict=True))
    return [columns[number] for number in range(len(requests))]


@dataclass
class FusedPolicy:
    """The `StepPolicy` under which each lookup's gradient is clamped to ±`max_gradient`, and applied at once."""

    max_gradient: float | None
    stochastic_rounding: bool
    _as_looked_up: Tensor | None = None  # the optimizer's options at the latest lookup, if they have changed since

    def on_lookup(self) -> None:
        self._as_looked_up = None

    def before_options_change(self, trainer: Trainer) -> None:
        """Saves the options: as in FBGEMM, new ones apply from the next lookup, not to a pending backward pass."""
        if self._as_looked_up is None:
            self._as_looked_up = _options_of(trainer).clone()

    def before_backward(self, values: Tensor) -> Tensor:
        return values if self.max_gradient is None else values.clamp(-self.max_gradient, self.max_gradient)

    def after_backward(self, trainer: Trainer) -> None:
        if not trainer.in_backward:  # the user has given `bags` an optimizer of their own
            return
        try:
            if self._as_looked_up is None:
                trainer.step(trainer.in_backward)
            else:
                _step_with(trainer, self._as_looked_up)
        except BaseException:
            trainer.zero_grad()  # or else it would join the next batch's
            raise


def _step_with(trainer: Trainer, options: Tensor) -> None:
    with trainer.lock:
        latest = _options_of(trainer).clone()
        _options_of(trainer).copy_(options)
        try:
            trainer.step(trainer.in_backward)
        finally:
            _options_of(trainer).copy_(latest)


def _options_of(trainer: Trainer) -> Tensor:
    update = trainer.update_of(0)
    assert update
    return update.options


class FusedBags(EmbeddingBags):
    """`EmbeddingBags` whose tables lie back to back in flat buffers, and step under a `FusedPolicy`."""

    def __init__(self, tables: Sequence[Spec], policy: FusedPolicy, **options: Any) -> None:
        self.policy, self._sequence_output = policy, tables[0].pooling is None
        super().__init__(tables, **options)

    @property
    def specs(self) -> tuple[Spec, ...]:
        return cast(tuple[Spec, ...], self.tables)

    def _new_trainer(self, tables: list[Table], device: torch.device, settings: Settings, **options: Any) -> Trainer:
        return Trainer(new_tables(tables, device, settings, allocator=allocate_flat, **options), self.policy)

    def freeze(self, name: str) -> None:
        if name == self.tables[0].name and len(self.tables) > 1:
            raise UsageError(
                f"table {name!r} cannot be frozen alone, as it stands for all tables in the adapter's parameters(): "
                "put another table first, or freeze all with requires_grad_(False)"
            )
        super().freeze(name)

    def flat(self, name: str = WEIGHT) -> Tensor:
        """A live 1-D view of one column of all tables, which must share one buffer."""
        flat = as_one([self.engine.tables.own_column(table, name) for table in range(len(self.tables))])
        assert flat is not None
        return flat

    def follow(self, parameter: Tensor) -> None:
        """Adopts the memory of `parameter` as the weights, if it is new, as after a copy or `.data = ...`."""
        weight = self.engine.tables.own_column(0)
        if parameter.data_ptr() == base_of(weight).data_ptr() or not parameter.numel():
            return
        shapes = [(table.rows, table.dim) for table in self.tables]
        size = sum(map(prod, shapes))
        if parameter.numel() != size or not parameter.is_contiguous():
            raise UsageError(f"the tables' parameter must be contiguous, with {size:,} values: it is {parameter.shape}")
        if (parameter.device, parameter.dtype) != (weight.device, weight.dtype):
            self.to_empty(device=parameter.device).to(parameter.dtype)
        with torch.inference_mode(False):
            self.engine.tables.adopt_weights(_back_to_back(alias(parameter.detach().view(-1)), shapes))

    @eager
    def look_up_in(self, parameter: Tensor, batch: Batch, backward: Backward) -> Tensor:
        """A lookup in which `parameter` holds the weights, and gets an ordinary gradient."""
        self.follow(parameter)
        if not torch.is_grad_enabled():
            return self.forward(batch)
        return _ParameterLookup.apply((self, batch, backward), parameter, batch.weights)


class _ParameterLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[FusedBags, Batch, Backward], parameter: Tensor, weights: Tensor | None) -> Tensor:
        bags, batch, backward = call
        engine = bags.engine
        out, saved, _ = engine.forward(engine.schema.shape_of(batch), (batch.ids, batch.offsets, weights, None), True)
        ctx.call = bags, saved, backward
        if ctx.needs_input_grad[2]:  # the gradient of per-sample weights is made from the rows
            ctx.save_for_backward(parameter)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, values: Tensor) -> tuple[Tensor | None, ...]:
        bags, saved, backward = ctx.call
        for parameter in ctx.saved_tensors:  # a `functional_call` may have had the tables follow another since
            bags.follow(parameter)
        if not ctx.needs_input_grad[1]:
            return None, None, bags.trainer.backward(saved, values, frozenset(), True)
        with bags.engine.lock:
            return None, *backward(bags, saved, values, ctx.needs_input_grad[2])


class Trained(Adapter):
    """The base of the Dense class and of `Fused`: an adapter over `FusedBags`, with live views of their columns."""

    bags: FusedBags

    def __init__(self, arguments: Arguments, tables: Sequence[Spec], **options: Any) -> None:
        super().__init__(arguments, tables)
        self.stochastic_rounding = getattr(arguments, "stochastic_rounding", False)
        max_gradient = arguments.max_gradient if getattr(arguments, "gradient_clipping", False) else None
        if max_gradient is not None and not max_gradient >= 0:
            raise ConfigError(f"max_gradient={max_gradient!r} is out of range")
        # Reading the seed draws nothing, so a model's other weights start as they would beside FBGEMM.
        options.setdefault("seed", torch.initial_seed())
        options.update(out_of_range="raise" if self._strict else "skip", output_dtype=arguments.dtype("output_dtype"))
        self._hold(FusedBags(tables, FusedPolicy(max_gradient, self.stochastic_rounding), **options))

    def __getstate__(self) -> dict[str, Any]:
        # torch.multiprocessing frees a parameter's memory as it pickles it. The tables may lie there, so they go first.
        self._follow_parameter()
        state = super().__getstate__()
        return state if self._as_parameter() is None else {"bags": self.bags, **state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._follow_parameter()

    def _as_parameter(self) -> Tensor | None:
        """The weights, if they are a Parameter with an ordinary gradient."""
        return None

    def _follow_parameter(self) -> None:
        if (parameter := self._as_parameter()) is not None:
            self.bags.follow(parameter)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._follow_parameter()
        self.bags._apply(fn)
        if (parameter := self._as_parameter()) is not None:
            flat = self.bags.flat().view(parameter.shape)
            if parameter.is_meta or flat.is_meta:
                torch.utils.swap_tensors(parameter, nn.Parameter(flat, parameter.requires_grad))
            else:
                parameter.data = flat
                if parameter.grad is not None:
                    parameter.grad.data = parameter.grad.to(flat)
        return self

    @property
    def weights_precision(self) -> SparseType:
        return SparseType.from_dtype(self.bags.tables[0].dtype)

    def _write_back(self) -> None:
        """Waits for the batches so far, and brings what a GPU has cached back to host memory."""
        tables = self.bags.engine.tables
        tables.synchronize()
        if not tables.is_on_device:
            tables.write_back_to_host()

    def _columns(self, name: str = WEIGHT) -> list[Tensor]:
        """One column of each table, up to date: its own tensor, or a `StoredTensor` if it is in a store."""
        self._follow_parameter()
        self._write_back()
        columns = [self.bags.engine.tables.own_column(table, name) for table in range(len(self.dims))]
        return [column if isinstance(column, Tensor) else StoredTensor(column) for column in columns]

    def _views(self, name: str = WEIGHT) -> list[Tensor]:
        return [self._hand_out(column) for column in self._columns(name)]

    def _hand_out(self, column: Tensor) -> Tensor:
        return handed_out(column, self.current_device)

    def _will_replace_weights(self) -> None:
        """Tells a publisher that any row may change without an update."""
        self.bags.engine.tables.before_change(range(len(self.dims)))

    def _limit_gradient(self, batch: Batch, feature_requires_grad: Tensor) -> None:
        """Detaches the per-sample weights of the features that ask for no gradient."""
        if feature_requires_grad.shape != (features := len(self.feature_table_map),):
            raise BatchError(f"feature_requires_grad must have one entry for each of the {features} features")
        if (weights := batch.weights) is not None and weights.requires_grad:
            starts = batch.offsets[list(accumulate(batch.bags_per_feature(features)))].long()
            feature = torch.bucketize(torch.arange(len(weights), device=weights.device), starts, right=True)
            wanted = feature_requires_grad.to(weights.device, torch.bool)[feature.clamp(max=features - 1)]
            batch.weights = torch.where(wanted, weights, weights.detach())


class Fused(Trained):
    """The base of the Split and SSD classes: an adapter whose optimizer runs in backward.

    Its one visible parameter is the first table's handle, under the name of FBGEMM's placeholder.
    """

    table_optimizer: TableOptimizer | None = None  # OptimType.NONE has none
    _trains = True  # the placeholder's `requires_grad` at the latest lookup

    def __init__(
        self, arguments: Arguments, tables: Sequence[Spec], spec: OptimizerSpec | None, **options: Any
    ) -> None:
        streaming = _streaming(arguments)
        super().__init__(arguments, tables, **options)
        self.optimizer = arguments.member(OptimType, "optimizer")
        self.weight_decay_mode = arguments.member(WeightDecayMode, "weight_decay_mode")
        self.table_names, self.prefetch_pipeline = arguments.table_names, arguments.prefetch_pipeline
        self.enable_raw_embedding_streaming, self._streaming = bool(streaming), streaming
        self._publisher: Publisher | None = None
        self._optimizer_spec, self._states = spec, spec.states if spec else ()
        if spec:
            try:
                self.table_optimizer = spec.kind(self.bags, **spec.options)
            except BaseException:
                self.bags.close(commit=False)  # or else the traceback would keep a store locked
                raise
            self._parameters[PLACEHOLDER] = self.bags.trainer.handles[0]
        self._step_in_backward()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._step_in_backward()

    def _hand_out(self, column: Tensor) -> Tensor:
        """The view is watched if a publisher must see writes to it, or if a GPU's cache may have newer rows."""
        view, tables = super()._hand_out(column), self.bags.engine.tables
        is_on_host = column.is_cpu and any(tables.storage(n).location is Location.HOST for n in range(len(self.dims)))
        if type(view) is not Tensor or not (self._streaming or (tables.is_cached and is_on_host)):
            return view
        return watch(view, Watcher(weakly(self._before_view_is_used)))

    def _before_view_is_used(self, writes: bool) -> None:
        if writes:
            self._will_replace_weights()
        if not (tables := self.bags.engine.tables).is_on_device:
            tables.write_back_to_host()

    def _step_in_backward(self) -> None:
        # The optimizer's own in_backward=True would make a cycle, which keeps the tables until a garbage collection.
        if self.table_optimizer:
            self.bags.trainer.step_in_backward()

    def _run(self, batch: Batch, feature_requires_grad: Tensor | None, vbe_output: Any, vbe_offsets: Any) -> Tensor:
        """A forward pass, with FBGEMM's further arguments."""
        if feature_requires_grad is not None:
            self._limit_gradient(batch, feature_requires_grad)
        if self._streaming and self._publisher is None:
            self._start_streaming()
        out = self._finish(self._look_up(batch), batch)
        if vbe_output is None and vbe_offsets is None:
            return out
        return copy_blocks(out, batch.batch_sizes, self._feature_dims, vbe_output, vbe_offsets)

    def _look_up(self, batch: Batch) -> Tensor:
        handles = self.bags.trainer.handles
        trains = handles[0].requires_grad
        if trains != self._trains:  # only this handle is in parameters(), so the others follow it
            self._trains = trains
            if any(handle.requires_grad != trains for handle in handles):
                self._freeze_or_unfreeze()
        return self.bags.forward(batch)

    @eager
    def _freeze_or_unfreeze(self) -> None:
        self.bags.requires_grad_(self._trains)

    @eager
    def _start_streaming(self) -> None:
        self._publisher = Publisher(self.bags, **self._streaming)

    @property
    def publisher(self) -> Publisher | None:
        """The publisher of the rows. It starts at first use, so that its snapshot has the weights as they were set."""
        if self._streaming and self._publisher is None:
            self._start_streaming()
        return self._publisher

    @between_calls
    def close(self) -> None:
        """Finishes streaming, commits a store, and frees the tables."""
        try:
            if self._publisher:
                self._publisher.close()
        finally:
            self.bags.close()

    @between_calls
    def flush(self) -> None:
        """Writes cached rows back, commits a store, and waits until all that was trained has been streamed."""
        with self.bags.engine.lock:
            self._write_back()
        self.bags.trainer.commit()
        if self._publisher:
            self._publisher.flush()

    def reset_cache_states(self) -> None:
        """Empties the cache, after weights were written through views. Call `flush` before writing them."""
        with self.bags.engine.lock:
            tables = self.bags.engine.tables
            tables.synchronize()
            self._will_replace_weights()
            # A GPU's cache may hold older values than the views do. Views of a store write through their cache.
            if not tables.is_on_device:
                tables.wait_for_device()
                with tables.without_caches(write_back=bool(tables.stores_in_use())):
                    pass

    def _group(self) -> dict[str, Any]:
        """The optimizer's options. It raises if there is none."""
        if self.table_optimizer is None:
            raise UsageError("OptimType.NONE has no optimizer: give weights_dev to one of torch's")
        return self.table_optimizer.param_groups[0]

    def _state_views(self) -> list[list[Tensor]]:
        self._group()
        return [list(own) for own in zip(*(self._views(state.column) for state in self._states), strict=True)]

    def get_learning_rate(self) -> float:
        return self._group()["lr"]

    def set_learning_rate(self, lr: float) -> None:
        if (group := self._group())["lr"] != (lr := float(lr)):  # TorchRec sets it twice in every step
            self.bags.policy.before_options_change(self.bags.trainer)
            group["lr"] = lr

    def update_hyper_parameters(self, params_dict: dict[str, float]) -> None:
        """Sets `lr`, `eps`, `beta1`, `beta2` or `weight_decay`. Nothing changes unless all are accepted."""
        group, changes = self._group(), dict[str, Any]()
        assert self._optimizer_spec
        for name, value in params_dict.items():
            if name not in ("lr", "eps", "beta1", "beta2", "weight_decay"):
                refuse(name, value, "the hyper-parameters are lr, eps, beta1, beta2 and weight_decay")
            if name in self._optimizer_spec.options:
                changes[name] = float(value)
        check_decay(self.optimizer, self.weight_decay_mode, params_dict.get("weight_decay", 0))
        if "betas" in group:
            changes["betas"] = tuple(params_dict.get(f"beta{n}", beta) for n, beta in enumerate(group["betas"], 1))
        self.bags.policy.before_options_change(self.bags.trainer)
        group.update(changes)

    @property
    def iter(self) -> Tensor:
        """A copy of the number of updates so far."""
        return self.bags.engine.tables.steps[:1].clone()

    def set_optimizer_step(self, step: int) -> None:
        self._group()
        if step < 0:
            refuse("step", step, "it cannot be negative")
        self.bags.engine.tables.steps.fill_(step)


def _streaming(arguments: Arguments) -> dict[str, Any]:
    """The arguments of the publisher, if there is to be one."""
    params = arguments.res_params
    if not arguments.enable_raw_embedding_streaming:
        return {}
    if getattr(params, "log", None) is None:
        refuse("enable_raw_embedding_streaming", True, "say where to, with res_params=RESParams(log=...) from embank")
    if params.res_server_port or any(params.table_offsets):
        name = "res_server_port" if params.res_server_port else "table_offsets"
        refuse(f"res_params.{name}", getattr(params, name), "the log takes this module's tables as they are")
    return dict(log=params.log, precision=params.precision, every=params.every)


def names_of(arguments: Arguments) -> list[str] | None:
    """The tables' names. Those in `res_params` take precedence, as replicas will use them."""
    streamed = arguments.enable_raw_embedding_streaming and arguments.res_params and arguments.res_params.table_names
    return streamed or arguments.table_names
