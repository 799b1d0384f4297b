"""The ids of one batch, for all features, in FBGEMM's feature-major layout."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch
from numpy.ma import MaskedArray
from torch import Tensor

from embank import hashing
from embank._util import arrow
from embank.errors import BatchError
from embank.prefetch_token import pass_token_on

BatchSizes = tuple[tuple[int, ...], ...]
INDEX_DTYPES = (torch.int64, torch.int32)


class Batch:
    """The sparse input of a lookup: bags of ids, with all bags of the first feature, then all of the second.

    Args:
        ids: Every id, int32 or int64.
        offsets: Bag `i` is `ids[offsets[i]:offsets[i + 1]]`, so they run from 0 to `len(ids)`.
        weights: One factor per id.
        features: The features' names. Without them, the module's own order is assumed.
        batch_sizes: Bags per feature, or per feature and rank, where the features differ.
        inverse: Features x samples: the bag that each sample uses, counted within its feature.
        id_counts: Ids per feature. On a GPU they spare a module with unpooled features a wait for
            `offsets`. `from_dict` and `to` fill them in.

    Example:
        >>> batch = embank.Batch.from_dict({"user": [3, 7], "history": [[1, 2, 5], []]})
        >>> batch.offsets.tolist()
        [0, 1, 2, 5, 5]
    """

    __slots__ = ("__weakref__", "batch_sizes", "features", "id_counts", "ids", "inverse", "offsets", "weights")

    def __init__(
        self,
        ids: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        *,
        features: Sequence[str] | None = None,
        batch_sizes: Sequence[int] | Sequence[Sequence[int]] | None = None,
        inverse: Tensor | None = None,
        id_counts: Sequence[int] | None = None,
    ) -> None:
        self.ids = as_indices("ids", ids)
        self.offsets = as_indices("offsets", offsets)
        self.weights = None if weights is None else _as_weights(weights, self.ids)
        self.features = None if features is None else _as_names(features)
        self.batch_sizes = None if batch_sizes is None else as_batch_sizes(batch_sizes)
        self.inverse = None if inverse is None else as_indices("inverse", inverse, axes=2)
        self.id_counts = None if id_counts is None else tuple(id_counts)

    @classmethod
    def from_dict(cls, ids: Mapping[str, Any], weights: Mapping[str, Any] | None = None) -> "Batch":
        """Joins features that are given by name.

        A feature is a list of bags, a 1-D tensor (one id per bag), a 2-D tensor (one row per bag) or a nested
        tensor. The masked entries of a NumPy masked array are left out. `weights` has the same form; a feature that it
        leaves out has weights of 1. Features with different numbers of bags make a variable batch.
        """
        if not ids:
            raise BatchError("a batch needs at least one feature")
        for name, value in ids.items():
            if isinstance(value, tuple) and len(value) == 2 and _is_jagged_pair(*value):
                raise BatchError(
                    f"the ids of feature {name!r} look like values with their lengths or offsets. Give those as "
                    "torch.nested.nested_tensor_from_jagged(values, offsets), and two bags as a list"
                )
        bags = {name: _flatten(f"the ids of feature {name!r}", value) for name, value in ids.items()}
        values = [as_indices(f"the ids of feature {name!r}", flat) for name, (flat, _) in bags.items()]
        device = next((flat.device for flat in values if not flat.is_cpu), values[0].device)
        lengths = [length.to(device) for _, length in bags.values()]
        sizes = [len(length) for length in lengths]
        return cls(
            torch.cat([flat.to(device) for flat in values]),
            torch.cat([lengths[0].new_zeros(1), *lengths]).cumsum(0),
            _join_weights(weights, bags, device) if weights else None,
            features=list(ids),
            batch_sizes=sizes if any(size != sizes[0] for size in sizes) else None,
            id_counts=[len(flat) for flat in values],
        )

    @classmethod
    def from_lengths(cls, ids: Any, lengths: Any, weights: Any = None, **options: Any) -> "Batch":
        """The constructor, with the length of each bag in place of `offsets`. `lengths` may be features x samples.

        Example:
            >>> batch = embank.Batch.from_lengths([3, 7, 1, 2, 5], [[1, 1], [3, 0]], features=["user", "history"])
            >>> batch.offsets.tolist()
            [0, 1, 2, 5, 5]
        """
        ids, lengths = (
            as_indices("ids", ids),
            lengths if isinstance(lengths, Tensor) else _as_tensor("lengths", lengths),
        )
        if lengths.ndim == 2 and (names := options.get("features")) is not None and len(lengths) != len(names):
            raise BatchError(f"lengths has shape {tuple(lengths.shape)}, but needs a row for each of {names!r}")
        lengths = as_indices("lengths", lengths.reshape(-1) if lengths.ndim == 2 else lengths)
        offsets = torch.cat([lengths.new_zeros(1), lengths]).cumsum(0)
        # On a GPU this would wait, so there the lookup finds the bad offset.
        if lengths.is_cpu and not torch.compiler.is_compiling() and (offsets[-1] != len(ids) or (lengths < 0).any()):
            raise BatchError(
                f"lengths cannot be negative, and must add up to the {len(ids)} ids, not {int(offsets[-1])}"
            )
        return cls(ids, offsets.to(ids.device), weights, **options)

    @classmethod
    def from_arrow(
        cls,
        data: Any,
        features: Sequence[str] | Mapping[str, str] | None = None,
        *,
        weights: Mapping[str, str] | None = None,
        hashed: Collection[str] = (),
    ) -> "Batch":
        """Takes a sample from each row of an Arrow table or record batch, or of a DataFrame. It needs PyArrow.

        A column has one id or a list of ids in each row. Nulls are left out, so a null row is an empty bag.

        Args:
            features: The columns to take, or each feature's column. By default all but those in `weights`.
            weights: For some features, a column of the same form that has a factor for each id.
            hashed: The features whose values go through `embank.ids.hash`, as strings must.

        Example:
            >>> import pyarrow
            >>> rows = pyarrow.table({"user": ["ann", None], "history": [[1, 2, 5], None]})
            >>> embank.Batch.from_arrow(rows, hashed=["user"]).offsets.tolist()
            [0, 1, 1, 4, 4]
        """
        names, weights = arrow.column_names(data), dict(weights or {})
        if not isinstance(features, Mapping):
            chosen = [name for name in names if name not in weights.values()] if features is None else features
            features = {name: name for name in _as_names(chosen)}
        if not features or not all(isinstance(name, str) for name in features):
            raise BatchError(f"a batch needs at least one feature, each named by a string, not {list(features)}")
        if isinstance(hashed, str | bool) or not {*hashed, *weights} <= features.keys():
            raise BatchError(f"hashed must be a list, and it and weights can name only the features {list(features)}")
        if bad := [name for name in (*features.values(), *weights.values()) if names.count(name) != 1]:
            raise BatchError(f"the data must have one column named {bad[0]!r}, and its columns are {names}")
        parts = [
            _from_column(name, data[column], data[weights[name]] if name in weights else None, name in hashed)
            for name, column in features.items()
        ]
        ids, lengths, factors = zip(*parts, strict=True)
        factors = tuple(np.ones(len(one), np.float32) if f is None else f for one, _, f in parts) if weights else ()
        joined = (torch.from_numpy(np.concatenate(arrays)) for arrays in (ids, lengths, factors) if arrays)
        return cls.from_lengths(*joined, features=list(features), id_counts=list(map(len, ids)))

    @classmethod
    def from_keyed_jagged(cls, jagged: Any) -> "Batch":
        """A view of a TorchRec `KeyedJaggedTensor`."""
        if not hasattr(jagged, "stride_per_key_per_rank"):
            raise BatchError(
                f"expected an embank.Batch or a KeyedJaggedTensor, not {type(jagged).__name__}: "
                "use Batch(ids, offsets) or Batch.from_dict(...)"
            )
        features, inverse = jagged.keys(), None
        variable = jagged.variable_stride_per_key()
        if variable and (named_inverse := jagged.inverse_indices_or_none()) is not None:
            names, inverse = named_inverse
            if list(names) != list(features):
                # TorchRec marks further uses of a shared feature as "feature@table".
                inverse = torch.stack([inverse[names.index(name.split("@")[0])] for name in features])
        return cls(
            jagged.values(),
            jagged.offsets(),
            jagged.weights_or_none(),
            features=features,
            batch_sizes=jagged.stride_per_key_per_rank() if variable else None,
            inverse=inverse,
            id_counts=jagged.length_per_key_or_none(),
        )

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        """The same batch on `device`."""
        device = torch.device(device)
        moved = self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))
        features = len(self.features or self.batch_sizes or ())
        if features and self.id_counts is None and self.offsets.is_cpu and device.type != "cpu":
            moved.id_counts = self.ids_per_feature(features)
        return moved

    def pin_memory(self) -> "Batch":
        """The same batch in page-locked memory. `DataLoader(pin_memory=True)` calls this."""
        return self._map(Tensor.pin_memory)

    def bags_per_feature(self, features: int) -> tuple[int, ...]:
        """How many bags each of the batch's `features` features has."""
        bags = self.offsets.shape[0] - 1
        if self.batch_sizes is None:
            if bags < 0 or bags % features:
                raise BatchError(
                    f"offsets has {bags + 1} entries, but {features} features need {features} x batch size + 1"
                )
            return (bags // features,) * features
        if len(self.batch_sizes) != features:
            raise BatchError(f"batch_sizes has {len(self.batch_sizes)} entries for {features} features")
        sizes = tuple(sum(ranks) for ranks in self.batch_sizes)
        if sum(sizes) != bags:
            raise BatchError(f"offsets has {bags + 1} entries, but batch_sizes needs {sum(sizes)} + 1")
        return sizes

    def ids_per_feature(self, features: int) -> tuple[int, ...]:
        """How many ids each feature has. Without `id_counts` this reads `offsets`, and so waits for a GPU."""
        total = self.ids.shape[0]
        if self.id_counts is not None:
            if len(self.id_counts) != features or sum(self.id_counts) != total or min(self.id_counts) < 0:
                raise BatchError(f"id_counts {self.id_counts} do not split {total} ids in {features} features")
            return self.id_counts
        bounds = self.offsets[[0, *accumulate(self.bags_per_feature(features))]]
        # Bad offsets still give sound counts, so that the lookup can go on to name the bad one.
        inner = bounds[1:-1].clamp(0, total).cummax(0).values.tolist()
        return tuple(end - start for start, end in pairwise([0, *inner, total]))

    def _map(self, convert: Callable[[Tensor], Tensor]) -> "Batch":
        if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # a prefetch needs tensors that count their changes
                return self._map(convert)
        batch = Batch(
            convert(self.ids),
            convert(self.offsets),
            None if self.weights is None else convert(self.weights),
            features=self.features,
            batch_sizes=self.batch_sizes,
            inverse=None if self.inverse is None else convert(self.inverse),
            id_counts=self.id_counts,
        )
        if not torch.compiler.is_compiling():
            pass_token_on(self.ids, self.offsets, batch.ids, batch.offsets)
        return batch

    def __repr__(self) -> str:
        bags = self.offsets.shape[0] - 1
        return f"Batch({self.ids.shape[0]} ids in {bags} bags, features={self.features}, {self.ids.device})"


def as_indices(what: str, value: Any, axes: int = 1) -> Tensor:
    """`value` as an int32 or int64 tensor with `axes` axes."""
    if not isinstance(value, Tensor):
        value = _as_tensor(what, value)
    if value.dtype not in INDEX_DTYPES:
        raise BatchError(f"{what} must be int32 or int64, not {value.dtype}")
    if value.ndim != axes:
        raise BatchError(f"{what} must be {axes}-D, not of shape {tuple(value.shape)}")
    return value


def as_batch_sizes(sizes: Any) -> BatchSizes:
    """`sizes` as one tuple per feature, with a number per rank."""
    try:
        rows = sizes.tolist() if isinstance(sizes, Tensor | np.ndarray) else sizes
        table = tuple(
            tuple(map(_as_count, row)) if isinstance(row, list | tuple) else (_as_count(row),) for row in rows
        )
    except TypeError:
        raise BatchError(f"batch_sizes needs an integer, or a list of them, per feature: {sizes!r}") from None
    if not table or not table[0] or any(len(row) != len(table[0]) for row in table):
        raise BatchError(f"batch_sizes needs the same ranks, at least one, for every feature: {sizes!r}")
    if any(size < 0 for row in table for size in row):
        raise BatchError(f"batch_sizes cannot be negative: {sizes!r}")
    return table


def _as_count(value: Any) -> int:
    # Under torch.compile a size may be symbolic, and `index` would fix it to a constant.
    return value if isinstance(value, int) else operator.index(value)


def _as_tensor(what: str, value: Any) -> Tensor:
    if isinstance(value, MaskedArray) and value.count() < value.size:
        raise BatchError(f"{what} has masked entries: use Batch.from_dict, which leaves them out")
    if isinstance(value, bytearray):
        raise BatchError(f"{what} must be numbers, not bytes")
    try:
        array = np.array(value)
        return torch.from_numpy(array if array.size else array.astype(np.int64))
    except (TypeError, ValueError, OverflowError) as error:
        raise BatchError(f"{what} must be 64-bit numbers, nested evenly") from error


def _as_names(features: Sequence[str]) -> tuple[str, ...]:
    if isinstance(features, str):
        raise BatchError(f"features must be a list of names, not the string {features!r}")
    return tuple(features)


def _as_weights(weights: Any, ids: Tensor) -> Tensor:
    if not isinstance(weights, Tensor):
        weights = _as_tensor("weights", weights).float()
    if not weights.is_floating_point():
        raise BatchError(f"weights must be floating-point, not {weights.dtype}")
    if weights.shape != ids.shape:
        raise BatchError(f"weights has shape {tuple(weights.shape)}, but there are {ids.shape[0]} ids")
    return weights


def _is_jagged_pair(values: Any, second: Any) -> bool:
    """Whether `second` would do as the lengths or the offsets of bags of `values`."""
    values, second = (one.tolist() if isinstance(one, Tensor | np.ndarray) else one for one in (values, second))
    if not (isinstance(values, list | tuple) and isinstance(second, list | tuple) and values and second):
        return False
    if not all(isinstance(one, int | np.integer) and 0 <= one <= len(values) for one in second):
        return False
    return sum(second) == len(values) or (second[0] == 0 < second[-1] and list(second) == sorted(second))


def _flatten(what: str, bags: Any) -> tuple[Tensor, Tensor]:
    """One feature's values in a row, and the length of each bag."""
    if isinstance(bags, Tensor) and bags.is_nested:
        jagged: Any = bags
        if bags.layout == torch.jagged and jagged.lengths() is None:
            return jagged.values(), jagged.offsets().diff().long()
        bags = bags.unbind()
    elif isinstance(bags, MaskedArray) and bags.ndim in (1, 2):
        kept = ~np.ma.getmaskarray(bags)
        return _as_tensor(what, bags.compressed()), torch.from_numpy(kept.sum(1) if kept.ndim == 2 else kept * 1)
    kinds = set(map(type, bags)) if isinstance(bags, (list, tuple)) else None
    if kinds and all(hasattr(kind, "__len__") for kind in kinds):
        if all(issubclass(kind, Tensor) for kind in kinds):
            sizes = list(map(Tensor.numel, bags))  # `len` of a tensor is several times slower
            lengths, filled = (
                torch.tensor(sizes, device="cpu"),
                [b for b, size in zip(bags, sizes, strict=True) if size],
            )
            filled = [bag.reshape(1) for bag in filled] if bags[0].ndim == 0 else filled
            return torch.cat(filled or [lengths[:0]]), lengths
        for kind in kinds:
            if issubclass(kind, (str, bytes, bytearray, memoryview)):
                raise BatchError(f"{what} must be numbers, not text or bytes: give those to embank.ids.hash first")
            if issubclass(kind, MaskedArray):
                bags = [bag.compressed() if isinstance(bag, MaskedArray) else bag for bag in bags]
        lengths = torch.from_numpy(np.fromiter(map(len, bags), np.int64, len(bags)))
        return _as_tensor(what, list(chain.from_iterable(bags))), lengths
    values = bags if isinstance(bags, Tensor) else _as_tensor(what, bags)
    if values.ndim not in (1, 2):
        raise BatchError(f"{what} must be 1-D or 2-D, not of shape {tuple(values.shape)}")
    length = 1 if values.ndim == 1 else values.shape[1]
    return values.reshape(-1), torch.full(values.shape[:1], length, device=values.device)


def _from_column(name: str, column: Any, weights: Any, hashed: bool) -> tuple[np.ndarray, np.ndarray, Any]:
    """One feature's ids, the length of each bag, and any weights, all without the ids that are null."""
    types, what = arrow.pyarrow().types, f"feature {name!r}"
    values, lengths = arrow.flattened(what, column)
    present = arrow.is_present(values)
    if weights is not None:
        factors, found = arrow.flattened(f"the weights of {what}", weights)
        is_numeric = types.is_integer(factors.type) or types.is_floating(factors.type) or types.is_null(factors.type)
        if not (is_numeric and np.array_equal(found, lengths) and arrow.is_present(factors)[present].all()):
            raise BatchError(f"the weights of {what} must have one number for each of its ids")
        weights = factors.to_numpy(zero_copy_only=False)[present].astype(np.float32)
    if not present.all():
        values, lengths = values.filter(present), np.diff(np.r_[0, present.cumsum()][np.r_[0, lengths.cumsum()]])
    if hashed or not len(values):
        return hashing.hash(values if len(values) else []).numpy(), lengths, weights
    if types.is_floating(values.type):
        return arrow.whole_numbers(what, values.to_numpy()), lengths, weights
    if not types.is_integer(values.type):
        raise BatchError(f"{what} holds {values.type}, not integers. If those are strings, name it in hashed=[...]")
    return values.to_numpy().astype(np.int64, copy=False), lengths, weights


def _join_weights(
    weights: Mapping[str, Any], bags: Mapping[str, tuple[Tensor, Tensor]], device: torch.device
) -> Tensor:
    if unknown := [name for name in weights if name not in bags]:
        raise BatchError(f"weights names features that have no ids: {unknown}")
    parts = []
    for name, (ids, lengths) in bags.items():
        if name not in weights:
            parts.append(torch.ones(len(ids), device=device))
            continue
        values, found = _flatten(f"the weights of feature {name!r}", weights[name])
        same_size = values.shape == ids.shape and found.shape == lengths.shape
        # Comparing lengths that lie on a GPU would wait for it.
        readable = found.is_cpu and lengths.is_cpu and not torch.compiler.is_compiling()
        if not same_size or (readable and not torch.equal(found, lengths)):
            raise BatchError(f"the weights of feature {name!r} do not have the shape of its ids")
        parts.append(values.to(device, torch.float32))
    return torch.cat(parts)
