"""`Weight`: the handle of a table in memory that models also compute with, as they do with `nn.Embedding.weight`."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from embank._util.threads import uninterrupted, weakly
from embank._util.torch_internals import (
    after_backward,
    eager,
    is_called_by,
    is_called_by_conversion,
    keep_hook,
    keep_post_hook,
    swap_contents,
    untraced,
)
from embank.engine.data_parallel import before_lookup, has_ranks, on_gradient
from embank.engine.gradients import new_parameter
from embank.engine.handles import Handle
from embank.engine.trainer import Trainer
from embank.errors import UsageError
from embank.table import DTYPES
from embank.tables.storage import alias
from embank.tables.watched import unwatched, watch_like, writes_in_place

_accumulated: Any = Tensor.grad  # autograd's own `.grad`, which a handle hides
_handle_gradient: Any = Handle.grad


class Weight(Handle):
    """A Parameter over all rows of a trainer's only table.

    Any operator can use it. The gradient that autograd collects for it joins those of the table's lookups, so its
    `.grad` is a `HandleGradient` too.

    Attributes:
        has_hooks: Whether the user has given it a hook, which would not see the gradients of the engine's lookups.
    """

    trainer: Callable[[], Any] = staticmethod(lambda: None)
    has_hooks = False
    _fsdp_flattened = True  # so that FullyShardedDataParallel leaves it in a tied layer

    @staticmethod
    def over(trainer: Trainer) -> None:
        """Turns the trainer's handle into a `Weight`, in place. Call it again when the table has other memory."""
        weight, rows = trainer.handles[0], trainer.tables.own_column(0)
        if type(weight) is Weight and (weight.data_ptr(), weight.shape) == (rows.data_ptr(), rows.shape):
            return
        with torch.inference_mode(False):
            swap_contents(weight, nn.Parameter(alias(rows), weight.requires_grad))
        weight.__class__ = Weight
        assert isinstance(weight, Weight)
        weight.trainer = weakref.ref(trainer, weakly(weight.release))
        keep_hook(weight, _allow)
        keep_post_hook(weight, _pass_gradient_on)
        trainer.pending.note_version()
        trainer.on_step, trainer.on_resize = weakly(weight._note_step), Weight.over

    def release(self, *_: Any) -> None:
        """Makes it an ordinary Parameter, for a tied layer that outlives the table."""
        self.__dict__, self.__class__ = self._attributes(), nn.Parameter  # type: ignore[assignment]

    def _note_step(self) -> None:
        """Has autograd refuse a graph that saved the old rows."""
        if (trainer := self.trainer()) is not None:
            trainer.check_handles()
            increment_version(self)
            trainer.pending.note_version()

    def _join_graphs(self) -> None:
        self.has_hooks = True

    def _set_gradient(self, value: Tensor | None) -> None:
        # torch.distributed.checkpoint assigns zeros only to have an optimizer make its state.
        if type(value) is not Tensor or is_called_by("torch.distributed.checkpoint"):
            return _handle_gradient.__set__(self, value)
        if (value.shape, value.device) != (self.shape, self.device):
            raise UsageError(f"the gradient of this weight must be {tuple(self.shape)}, and on {self.device}")
        with (trainer := self.trainer()).lock:
            trainer.zero_grad()
            trainer.pending.add_tensor(0, value.detach().clone())

    @untraced
    def _get_gradient(self) -> Tensor | None:
        # A tied layer's `to` would convert it. There is nothing to convert, as a table with a gradient refuses to move.
        return None if is_called_by_conversion() else _handle_gradient.fget(self)

    grad = property(_get_gradient, _set_gradient, _handle_gradient.fdel)

    def is_contiguous(self, *args: Any, **kwargs: Any) -> bool:
        if is_called_by("torch.distributed.fsdp._fully_shard"):  # which is about to give a tied layer a shard of it
            raise UsageError(
                "fully_shard would untie a layer from the table whose weight it shares. Give it "
                "ignored_params={embedding.weight}, and embank replicates that weight"
            )
        return super().is_contiguous(*args, **kwargs)

    def check_write(self) -> None:
        with (trainer := self.trainer()).lock, _through_weight(trainer):
            trainer.tables.before_change([0])

    def detach(self) -> Tensor:
        if torch.compiler.is_compiling() or self.is_meta or is_called_by("torch._", 2):
            return Tensor.detach(self)
        with _through_weight(trainer := self.trainer()):
            return trainer.tables.live_column(0)

    def __getitem__(self, index: Any) -> Tensor:
        # A publisher must see a write through the result.
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return Tensor.__getitem__(self, index)
        if not (self.requires_grad and torch.is_grad_enabled()):
            return self.detach()[index]
        part = Tensor.__getitem__(self, index)  # which `nn.init` may still write to
        return watch_like(part, self.detach()) if self.trainer().tables.cursors else part

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    @uninterrupted
    def data(self, value: Tensor) -> None:
        trainer, value = self.trainer(), unwatched(value)
        if value.shape != self.shape or value.dtype not in DTYPES:
            raise UsageError(
                f"the .data of a table's weight must have its shape {tuple(self.shape)}, and float32, float16 or "
                f"bfloat16 values, not {tuple(value.shape)} and {value.dtype}. Use resize(), or assign a new Parameter"
            )
        is_alike = (value.device, value.dtype) == (self.device, self.dtype)
        if is_alike and (value.data_ptr(), value.stride()) == (self.data_ptr(), self.stride()):
            return
        with trainer.lock:
            if not is_alike:  # as when `to` comes to a tied layer first
                trainer.move(value.device, {self.dtype: value.dtype})
            tables = trainer.tables
            with _through_weight(trainer):
                tables.before_change([0])
                if is_alike:  # as in torch, an earlier `.data` keeps the old values
                    with tables.no_lookups():
                        tables.adopt_weights([_copy_for(trainer, value)])
                elif not value.is_meta:
                    tables.column(0).copy_(value.detach())
            Weight.over(trainer)

    def _attributes(self) -> dict[str, Any]:
        """What others have set on it."""
        return {name: value for name, value in vars(self).items() if name not in vars(Handle) | vars(Weight)}

    def _plain(self, rows: Tensor) -> nn.Parameter:
        with torch.inference_mode(False):
            plain = nn.Parameter(rows, self.requires_grad)
        vars(plain).update(self._attributes())
        return plain

    def __deepcopy__(self, memo: Any) -> nn.Parameter:
        """An ordinary Parameter. A copy of the trainer makes it a `Weight` again."""
        with torch.inference_mode(False):
            return memo.setdefault(id(self), self._plain(Tensor.detach(self).clone()))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain(alias(Tensor.detach(self))).__reduce_ex__(protocol)


def handle_in_place_of(parameter: nn.Parameter, device: torch.device) -> nn.Parameter:
    """Empties `parameter` for use as a handle. It stays the same object, which tied layers and optimizers hold."""
    swap_contents(parameter, new_parameter(device, parameter.requires_grad))
    return parameter


def _through_weight(trainer: Trainer) -> AbstractContextManager[None]:
    """Models give a weight its first values by writing to it. So a write counts only once a publisher follows it."""
    return nullcontext() if trainer.tables.cursors else trainer.tables.initializing()


def _copy_for(trainer: Trainer, value: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return trainer.tables.backend.allocate([(tuple(value.shape), value.dtype)])[0].copy_(value.detach())


def _allow(_: Any) -> None:
    """Replaces the hook by which other handles refuse a gradient."""


@eager
def _pass_gradient_on(weight: Tensor) -> None:
    if type(weight) is Weight and (gradient := _accumulated.__get__(weight)) is not None:
        _accumulated.__set__(weight, None)
        trainer = weight.trainer()
        if has_ranks():
            before_lookup(trainer)  # there may have been none
            on_gradient(trainer)
        after_backward(trainer.end_backward)
        with trainer.lock:
            for cursor in trainer.tables.cursors:
                cursor.before_backward()
            trainer.pending.add_tensor(0, gradient.detach())


def _announced(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def write(weight: Weight, *args: Any, **kwargs: Any) -> Any:
        weight.check_write()
        result = method(weight, *args, **kwargs)
        weight.trainer().pending.note_version()
        return result

    return write


def _refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    raise UsageError(f"{name} would part a weight from its table: assign a new Parameter, or use resize()")


for _name in dir(Tensor):
    if _name in ("set_", "resize_", "resize_as_", "as_strided_", "t_", "transpose_", "share_memory_"):
        setattr(Weight, _name, partial(_refuse, _name))
    elif writes_in_place(_name, {}):
        setattr(Weight, _name, _announced(getattr(Tensor, _name)))
