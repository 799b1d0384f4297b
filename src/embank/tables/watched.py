"""`WatchedTensor`: a tensor in a state dict, for when its table has to know of a change to it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from embank._util.torch_internals import subclasses_off, tree_leaves
from embank.errors import UsageError

_ASSIGNING = {"setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow"}
_ASSIGNING = {f"__{name}__" for name in (*_ASSIGNING, "iand", "ior", "ixor", "ilshift", "irshift")}
_KEEPING_VALUES = {"requires_grad_", "detach_", "share_memory_"}
_AVERAGING = {"lerp_", "add_", "__iadd__", "_foreach_lerp_", "_foreach_add_", "all_reduce", "reduce"}
_RECEIVING = {"broadcast", "recv"}


class Watcher(NamedTuple):
    """What happens around each operation on a `WatchedTensor`.

    Attributes:
        before: It is told whether the operation writes.
        refusal: The message with which a write is refused, unless `torch.distributed.checkpoint` makes it.
    """

    before: Callable[[bool], object]
    after_write: Callable[[], object] = lambda: None
    refusal: str | None = None


class WatchedTensor(Tensor):
    """A tensor that calls a `Watcher` around each operation on it or its views. Its copies are plain tensors.

    A version counter would not do: it tells of a write only afterwards, and not at all of one through `.data`.
    """

    _watcher: Watcher

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.partition(".")[0], kwargs or {}
        given = [*args, *kwargs.values()]
        own, written = (
            _watched_in(given),
            _watched_in(given[:1] if writes_in_place(name, kwargs) else kwargs.get("out")),
        )
        with subclasses_off():
            # The rows of a table that cannot be averaged in place cannot be added to a copy of another's either.
            for one in written + [one for one in own if name in _AVERAGING and one.ndim == 2]:
                if one._watcher.refusal:
                    raise UsageError(one._watcher.refusal)
            if name in _RECEIVING:  # which loads an id map, as torch.distributed.checkpoint does
                written = [one for one in own if one._watcher.refusal]
            for one in own if name != "__get__" else ():
                one._watcher.before(any(one is other for other in written))
            result = func(*args, **kwargs)
            for one in written:
                one._watcher.after_write()
            for part in result if isinstance(result, tuple) else [result]:
                if isinstance(part, np.ndarray) and not part.flags.owndata:
                    part.flags.writeable = False  # nothing would see a write
                elif type(part) is Tensor and part.layout == own[0].layout and not any(part is one for one in given):
                    for one in own:
                        if part.untyped_storage() is one.untyped_storage():
                            watch(part, one._watcher)
        return result

    def __get_tensor_shard__(self, _: Any) -> Tensor:
        """What torch.distributed.checkpoint saves, or loads into."""
        return watch(unwatched(self), self._watcher._replace(refusal=None))

    def __deepcopy__(self, memo: Any) -> Tensor:
        copied = self.detach().clone()  # `nn.Parameter(self)`, as in `from_pretrained`, is of this class too
        return nn.Parameter(copied, self.requires_grad) if isinstance(self, nn.Parameter) else copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unwatched(self).__reduce_ex__(protocol)

    def __format__(self, format_spec: str) -> str:
        return format(unwatched(self), format_spec)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(unwatched(self))


def watch(tensor: Any, watcher: Watcher) -> Tensor:
    """Turns a plain tensor into a `WatchedTensor`, in place."""
    tensor.__class__, tensor._watcher = WatchedTensor, watcher
    return tensor


def unwatched(value: Any) -> Any:
    """For a `WatchedTensor`, a plain one over the same memory, which is up to date. Any other value as it is."""
    if not isinstance(value, WatchedTensor):
        return value
    value._watcher.before(False)
    with subclasses_off():
        return value.data  # a view would keep the watcher, and so the tables, alive


def by_id_only(table: str) -> str:
    """The refusal for a table whose rows change their ids."""
    return (
        f"table {table!r} has an id map, so its tensors in a state dict cannot be changed or averaged in place: a row "
        "of one is not the same id's in another. Use read() and write(), or change a clone and load_state_dict()"
    )


def writes_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether an operation changes its first argument."""
    if name.endswith("__"):
        return name in _ASSIGNING
    return (name.endswith("_") and name not in _KEEPING_VALUES) or bool(kwargs.get("inplace"))


def _watched_in(values: Any) -> list[WatchedTensor]:
    return [one for one in tree_leaves(values) if isinstance(one, WatchedTensor)]
