"""Tensor views of tables, wherever those live: FBGEMM's callers read and write weights through views."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from operator import setitem
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from embank._util.torch_internals import base_of, make_wrapper_subclass, no_torch_function, tree_leaves, tree_map_only
from embank.batch import INDEX_DTYPES
from embank.errors import UsageError
from embank.stores.metadata import chunks
from embank.tables.storage import alias
from embank.tables.watched import unwatched

aten = torch.ops.aten

_CPU = torch.device("cpu")
_MAX_BYTES = 4 << 30  # that one operation may bring into memory
_GATHERS = (aten.index.Tensor, aten.index_put_.default)


class StoredTensor(Tensor):
    """A tensor without memory, over a column that reads and writes whole rows on the CPU, such as a `StoredColumn`.

    Its views are lazy too. Any other operation reads the rows that it spans and, if it changes them, writes them back.
    """

    _column: Any  # has `shape` and `dtype`, and is indexed by a slice or by sorted rows
    _layout: Tensor  # on the meta device: where its elements would be if the column were one tensor

    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(cls, column: Any, layout: Tensor | None = None) -> "StoredTensor":
        layout = torch.empty(column.shape, dtype=column.dtype, device="meta") if layout is None else layout
        tensor = make_wrapper_subclass(
            cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=_CPU
        )
        tensor._column, tensor._layout = column, layout
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        # A collective writes to its first argument, later, and its schema does not say so.
        if func.namespace == "c10d" and func is not torch.ops.c10d.send.default and _has_stored(first):
            raise UsageError("the rows are in a store, so a collective cannot write to them: use a clone, and copy_ it")
        if isinstance(first, StoredTensor):
            if func.is_view:
                # Without autograd, those that may copy, such as `to` and `reshape`, arrive here whole.
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
                layouts = func(first._layout, *args[1:], **kwargs)
                with torch.inference_mode(first.is_inference()):  # as a view is of its base's kind
                    return tree_map_only(Tensor, partial(cls, first._column), layouts)
            if torch.Tag.inplace_view in func.tags:
                raise UsageError(f"the rows are in a store, so {func.__name__} cannot change their shape in place")
            if func is aten.index_select.default and args[1] == 0:
                func, args = aten.index.Tensor, (first, [args[2]])
            if func in _GATHERS and first._is_indexed_by_rows(args[1]):
                return first._on_some_rows(func, *args[1:], **kwargs)
        return cls._on_copies(func, args, kwargs)

    @staticmethod
    def _on_copies(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an operation on copies of its stored arguments, and writes back those that it changes."""
        given = {**dict(zip((one.name for one in func._schema.arguments), args, strict=False)), **kwargs}
        changed = [given.get(one.name) for one in func._schema.arguments if one.is_write]
        changed = [one for value in changed for one in (value if isinstance(value, list) else [value])]
        written: list[tuple[StoredTensor, Tensor, Callable[[], None]]] = []

        def load(tensor: StoredTensor) -> Tensor:
            values, write = tensor._load()
            if any(tensor is one for one in changed):
                written.append((tensor, values, write))
            return values

        args, kwargs = tree_map_only(StoredTensor, load, (args, kwargs))
        result = func(*args, **kwargs)
        for tensor, values, write in written:
            if len(written) == 1:
                write()
            else:  # they may be parts of the same rows
                tensor.copy_(values)
        return next((tensor for tensor, values, _ in written if values is result), result)

    def _load(self, ids: Tensor | None = None) -> tuple[Tensor, Callable[[], None]]:
        """Its values, as a view of a copy of the rows that they lie in, and a call that writes those rows back.

        With `ids`, only those along its first axis, which must step by rows.
        """
        layout, column = self._layout, self._column
        shape = layout.shape if ids is None else (len(ids), *layout.shape[1:])
        if not math.prod(shape):
            return torch.empty(shape, dtype=layout.dtype, device=_CPU), lambda: None
        first, start = divmod(int(layout.storage_offset()), self._width)
        count = (start + _reach(shape, layout.stride())) // self._width + 1
        if (size := count * self._width * layout.itemsize) > _MAX_BYTES:
            raise UsageError(f"this would read {size / 2**30:,.0f} GiB of rows from a store: work on slices of them")
        which = slice(first, first + count) if ids is None else ids + first
        rows = unwatched(column[which])
        values = rows.view(layout.dtype).as_strided(shape, layout.stride(), start)
        return values, partial(setitem, column, which, rows)

    @property
    def _width(self) -> int:
        """Of a row, in this view's elements."""
        return math.prod(self._column.shape[1:]) * self._column.dtype.itemsize // self._layout.itemsize

    def _is_indexed_by_rows(self, indices: list[Tensor | None]) -> bool:
        layout, width = self._layout, self._width
        inside = int(layout.storage_offset()) % width + _reach(layout.shape[1:], layout.stride()[1:]) < width
        return inside and layout.stride(0) == width and indices[0] is not None and indices[0].dtype in INDEX_DTYPES

    def _on_some_rows(self, func: Any, indices: list[Any], *rest: Any, **options: Any) -> Tensor:
        """Runs an indexing operation on a copy of only the rows that it names."""
        ids = indices[0].to(_CPU, torch.int64)
        ids, inverse = torch.where(ids < 0, ids + len(self), ids).unique(return_inverse=True)
        if len(ids) and not 0 <= ids[0] <= ids[-1] < len(self):
            raise IndexError(f"an index is out of bounds for {len(self)} rows")
        values, write = self._load(ids)
        result = func(values, [inverse, *indices[1:]], *rest, **options)
        if func is aten.index.Tensor:
            return result
        write()
        return self

    def full_tensor(self) -> Tensor:
        """A copy in memory."""
        return self._load()[0].contiguous()

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.full_tensor().numpy()
        array.flags.writeable = False  # a write would reach only the copy
        return array

    def __dlpack__(self, **_: Any) -> Any:  # torch's would hand out a null pointer
        raise UsageError("the rows are in a store, so there is no memory to share: take a clone()")

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.ndim == 0 else super().__format__(format_spec)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.full_tensor()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().__reduce_ex__(protocol)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"StoredTensor({tuple(self.shape)}, {self.dtype})"


class Joined:
    """A column of single values made of several tensors, which may be lazy or on different devices."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._parts = [tensor.view(-1) for tensor in tensors]
        self._bounds = [0, *accumulate(map(len, self._parts))]
        self.shape, self.dtype = torch.Size(self._bounds[-1:]), tensors[0].dtype

    def __getitem__(self, rows: Any) -> Tensor:
        return torch.cat([part[own].cpu() for part, own, _ in self._shares(rows)])

    def __setitem__(self, rows: Any, values: Tensor) -> None:
        for part, own, given in self._shares(rows):
            part[own] = values[given].to(part.device)

    def _shares(self, rows: slice | Tensor) -> Iterator[tuple[Tensor, Any, Any]]:
        """Each part, its share of `rows`, and where that is among them."""
        for part, (start, end) in zip(self._parts, pairwise(self._bounds), strict=True):
            if isinstance(rows, Tensor):
                yield part, rows[inside := (rows >= start) & (rows < end)] - start, inside
            elif (first := max(rows.start, start)) < (stop := min(rows.stop, end)):
                yield part, slice(first - start, stop - start), slice(first - rows.start, stop - rows.start)


def _has_stored(tensors: Any) -> bool:
    return any(isinstance(tensor, StoredTensor) for tensor in tree_leaves(tensors))


def _reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How far the last element lies from the first."""
    return sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def spans(tensor: Tensor) -> Iterator[slice]:
    """Slices in which all of a tensor can be worked on, however large it is."""
    width = 4 * math.prod(tensor.shape[1:])
    return chunks(len(tensor), width) if isinstance(tensor, StoredTensor) else iter([slice(None)])


def in_memory(tensor: Tensor) -> Tensor:
    """The tensor or, if it is lazy, a copy of any size."""
    if not isinstance(tensor, StoredTensor):
        return tensor
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=_CPU)
    for span in spans(tensor):
        copy[span] = tensor[span]
    return copy


def as_one(columns: Sequence[Tensor]) -> Tensor | None:
    """Columns as one live, flat tensor, if they lie back to back."""
    columns = [column for column in columns if column.numel()] or columns[:1]
    first, size = columns[0], sum(column.numel() for column in columns)
    if any(type(column) is not Tensor or base_of(column) is not base_of(first) for column in columns):
        return None
    if any(one.storage_offset() + one.numel() != after.storage_offset() for one, after in pairwise(columns)):
        return None
    return alias(first.as_strided((size,), (1,)))


def as_buffer(view: Tensor) -> Tensor:
    """Has a flat view refuse a new `.data`, which in FBGEMM would replace the tables. It changes `view` in place."""
    view.__class__ = _buffer_class(type(view))
    return view


class _LikeAnyTensor(type(Tensor)):  # type: ignore[misc]
    """`torch.testing` compares two tensors only if one is an instance of the other's class."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor)


@cache
def _buffer_class(kind: type[Tensor]) -> type[Tensor]:
    def refuse(*_: Any) -> None:
        raise UsageError("this buffer is a view of the tables, so its .data cannot be replaced: use copy_(...)")

    members: dict[str, Any] = {"data": property(lambda view: super(buffer, view).data, refuse)}
    if kind is Tensor:  # so that all that is made from it is a plain tensor
        members["__torch_function__"] = no_torch_function
        members["__deepcopy__"] = lambda view, memo: view.clone()
        members["__reduce_ex__"] = lambda view, protocol: Tensor.detach(view).__reduce_ex__(protocol)
        members["detach"] = lambda view: as_buffer(Tensor.detach(view))  # but this, as nn.Parameter demands
    buffer: Any = _LikeAnyTensor(kind.__name__, (kind,), members)
    return buffer


def handed_out(tensor: Tensor, device: torch.device) -> Tensor:
    """A view that a caller may keep. Like FBGEMM's managed memory, host memory that a GPU reads counts as the GPU's."""
    if isinstance(tensor, StoredTensor):
        return tensor
    if not tensor.is_cpu or device.type != "cuda":
        return alias(tensor)
    if not tensor.numel():
        return tensor.to(device)
    # torch takes an address for a GPU's if it comes by this protocol. Pinned memory has the same one on both sides.
    memory = dict(shape=(tensor.nbytes,), typestr="|u1", data=(tensor.data_ptr(), False), version=2)
    owner = SimpleNamespace(__cuda_array_interface__=memory, tensor=tensor)
    return torch.as_tensor(owner, device=device).view(tensor.dtype).view(tensor.shape)
