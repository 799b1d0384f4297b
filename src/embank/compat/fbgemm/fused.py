"""An adapter with an optimizer, which FBGEMM's in-memory and SSD classes both are."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from embank._util.torch_internals import eager
from embank.batch import Batch
from embank.cache.settings import Cache
from embank.compat.fbgemm import vbe
from embank.compat.fbgemm.arguments import Arguments, refuse
from embank.compat.fbgemm.enums import OptimType, WeightDecayMode
from embank.compat.fbgemm.optimizers import Choice, check_decay
from embank.compat.fbgemm.tables import Spec
from embank.compat.fbgemm.trained import Trained
from embank.errors import UsageError
from embank.optim import TableOptimizer
from embank.stream import Publisher
from embank.tables.commits import commit

PLACEHOLDER = "placeholder_autograd_tensor"


class Fused(Trained):
    """Its one visible parameter is the first table's handle, under the name of FBGEMM's placeholder.

    Attributes:
        table_optimizer: The optimizer of `bags`, from `embank.optim`. OptimType.NONE has none.
    """

    table_optimizer: TableOptimizer | None = None
    _trains = True  # the placeholder's `requires_grad` at the latest lookup

    def __init__(
        self,
        arguments: Arguments,
        tables: Sequence[Spec],
        choice: Choice | None,
        device: torch.device,
        cache: Cache | None,
        seed: int | None = None,
    ) -> None:
        streaming = _streaming(arguments)
        super().__init__(arguments, tables, device, cache, seed)
        self.optimizer = arguments.member(OptimType, "optimizer")
        self.weight_decay_mode = arguments.member(WeightDecayMode, "weight_decay_mode")
        self.table_names, self.prefetch_pipeline = arguments.table_names, arguments.prefetch_pipeline
        self.enable_raw_embedding_streaming, self._streaming = bool(streaming), streaming
        self._publisher: Publisher | None = None
        self._choice, self._states = choice, choice.states if choice else ()
        if choice:
            try:
                self.table_optimizer = choice.kind(self.bags, **choice.options)
            except BaseException:
                self.bags.close(commit=False)  # or else the traceback would keep a store locked
                raise
            self._parameters[PLACEHOLDER] = self.bags.trainer.handles[0]
        self._step_in_backward()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._step_in_backward()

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
        return vbe.place(out, batch.batch_sizes, self._feature_dims, vbe_output, vbe_offsets)

    def _look_up(self, batch: Batch) -> Tensor:
        handles = self.bags.trainer.handles
        if (trains := handles[0].requires_grad) != self._trains:  # the one in parameters() speaks for all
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
        """What streams the rows. It starts at first use, so that its snapshot has the weights as they were set."""
        if self._streaming and self._publisher is None:
            self._start_streaming()
        return self._publisher

    def close(self) -> None:
        """Finishes streaming, commits a store, and frees the tables."""
        try:
            if self._publisher:
                self._publisher.close()
        finally:
            self.bags.close()

    def flush(self) -> None:
        """Writes cached rows back, commits a store, and waits until all that was trained has been streamed."""
        with self.bags.engine.lock:
            tables = self.bags.engine.tables
            tables.synchronize()
            if not tables.is_on_device:
                tables.write_back_to_host()
            commit(tables)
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
        assert self._choice
        for name, value in params_dict.items():
            if name not in ("lr", "eps", "beta1", "beta2", "weight_decay"):
                refuse(name, value, "the hyper-parameters are lr, eps, beta1, beta2 and weight_decay")
            if name in self._choice.options:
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
    """The tables' names. Those for streaming come first, as replicas will use them."""
    streamed = arguments.enable_raw_embedding_streaming and arguments.res_params and arguments.res_params.table_names
    return streamed or arguments.table_names
