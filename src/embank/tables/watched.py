"""`WatchedTensor`: a tensor in a state dict, for when its table has to know of a change to it."""

import contextlib
import gc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, UntypedStorage, nn

from embank._util.torch_internals import subclasses_off, tree_leaves
from embank.errors import UsageError
from embank.table import Table

_ASSIGNING = {"setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow"}
_ASSIGNING = {f"__{name}__" for name in (*_ASSIGNING, "iand", "ior", "ixor", "ilshift", "irshift")}
_KEEPING_VALUES = {"requires_grad_", "detach_", "share_memory_"}
_SCALING = {"mul", "__mul__", "__rmul__", "div", "__truediv__", "sub", "__sub__", "__rsub__", "_foreach_mul"}
_AVERAGING = {"add", "add_", "__add__", "__radd__", "__iadd__", "_foreach_add", "_foreach_add_", "stack"}
_AVERAGING |= {"lerp", "lerp_", "_foreach_lerp", "_foreach_lerp_"}
# Collectives that write to their first argument
_REDUCING = {"all_reduce", "all_reduce_coalesced", "reduce", "reduce_scatter", "reduce_scatter_single"}
_RECEIVING = {"broadcast", "recv", "irecv", "scatter"}


class Watcher(NamedTuple):
    """What happens around each operation on a `WatchedTensor`.

    Attributes:
        before: It is told whether the operation writes.
        refusal: The message with which a write is refused, unless a checkpoint's load or a broadcast makes it.
        mapped: The table, if these are weights whose rows change their ids. They cannot be averaged with another's.
        is_copy: Whether its memory is no table's, so that writes by a collective, DLPack or NumPy need not be seen.
    """

    before: Callable[[bool], object] = bool
    after_write: Callable[[], object] = lambda: None
    refusal: str | None = None
    mapped: Table | None = None
    is_copy: bool = False

    def over_weights_of(self, table: Table) -> "Watcher":
        """The same, for the weights of a table whose rows change their ids."""
        return self._replace(refusal=by_id_only(table.name), mapped=table)


class WatchedTensor(Tensor):
    """A tensor that calls a `Watcher` around each operation on it or its views. Its clones are plain tensors.

    A version counter would not do: it tells of a write only afterwards, and not at all of one through `.data`.
    """

    _watcher: Watcher

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.partition(".")[0], kwargs or {}
        given = [*args, *kwargs.values()]
        own, first = _watched_in(given), _watched_in(given[:1])
        written = first if writes_in_place(name, kwargs) else _watched_in(kwargs.get("out"))
        if name in _REDUCING or name in _RECEIVING:
            written = [one for one in first if not one._watcher.is_copy]
        if name == "__dlpack__" and not own[0]._watcher.is_copy:
            raise UsageError("embank has to see every change to this tensor, and DLPack would hide them: clone() it")
        with subclasses_off():
            for one in written if name not in _RECEIVING else ():
                if one._watcher.refusal:
                    raise UsageError(one._watcher.refusal)
            mapped = next(filter(None, (one._watcher.mapped for one in own)), None)
            if mapped and name in _AVERAGING and len(_whole_in(given, mapped)) > 1:
                raise UsageError(by_id_only(mapped.name))
            for one in own if name != "__get__" else ():
                one._watcher.before(any(one is other for other in written))
            result = func(*args, **kwargs)
            for one in written:
                one._watcher.after_write()
            for part in _whole_in(result, mapped) if mapped and name in _SCALING and "out" not in kwargs else ():
                watch(part, Watcher(mapped=mapped, is_copy=True))  # a term of an average, perhaps
            for part in result if isinstance(result, tuple) else [result]:
                if isinstance(part, np.ndarray) and not part.flags.owndata and not own[0]._watcher.is_copy:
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


def watch_like(tensor: Tensor, whole: Tensor) -> Tensor:
    """Has a plain tensor watched as `whole` is, if it lies in the same memory."""
    is_part = isinstance(whole, WatchedTensor) and tensor.untyped_storage().data_ptr() == whole.data_ptr()
    return watch(tensor, whole._watcher) if is_part else tensor  # type: ignore[attr-defined]


def watch_views(watchers: Mapping[UntypedStorage, Watcher]) -> None:
    """Turns every plain tensor over one of these storages into a `WatchedTensor`."""
    for tensor in gc.get_referrers(Tensor) if watchers else ():  # torch keeps no list of a storage's views
        with contextlib.suppress(NotImplementedError):  # it has no storage
            if type(tensor) is Tensor and (watcher := watchers.get(tensor.untyped_storage())):
                watch(tensor, watcher)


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
        f"table {table!r} has an id map, so its tensors in a state dict cannot be averaged, or changed in place: a row "
        "of one is not the same id's in another. Use read() and write(), or change a clone and load_state_dict()"
    )


def writes_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether an operation changes its first argument."""
    if name.endswith("__"):
        return name in _ASSIGNING
    return (name.endswith("_") and name not in _KEEPING_VALUES) or bool(kwargs.get("inplace"))


def _watched_in(values: Any) -> list[WatchedTensor]:
    return [one for one in tree_leaves(values) if isinstance(one, WatchedTensor)]


def _whole_in(values: Any, table: Table) -> list[Tensor]:
    return [one for one in tree_leaves(values) if isinstance(one, Tensor) and one.shape == (table.rows, table.dim)]
