"""Selection among many int32, in linear passes over pieces that fit a cache. Nothing is sorted."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from embank.kernels.arrays import MOST_USES

_DIGIT = 1 << 16


def pieces(array: Tensor) -> Iterator[Tensor]:
    return iter(array.split(1 << 20 if array.is_cpu else 1 << 24))


def positions_below(values: Tensor, limit: int) -> Tensor:
    if values.is_cpu:  # NumPy takes a fifth of the time
        return torch.from_numpy(np.flatnonzero(values.numpy() < limit))
    return (values < limit).nonzero()[:, 0]


def smallest(arrays: Sequence[Tensor], count: int) -> list[Tensor]:
    """For each array, the rising positions of its part of the `count` smallest values. The earlier of equals wins.

    No value may be near the least int32.
    """
    high, _ = _digit(arrays, count, _DIGIT, lambda piece: (piece >> 16).add_(_DIGIT // 2))
    base = (high - _DIGIT // 2) * _DIGIT - 1  # values with other high digits go to the bins at both ends
    top = min(base + _DIGIT + 1, torch.iinfo(torch.int32).max)
    low, ties = _digit(arrays, count, _DIGIT + 2, lambda piece: piece.clamp(base, top).sub_(base))
    limit, result = base + low, []
    for array in arrays:
        parts, start = [], 0
        for piece in pieces(array):
            places = positions_below(piece, limit + bool(ties))
            if ties:
                equal = piece[places] == limit
                places, ties = places[~equal | (equal.cumsum(0) <= ties)], max(0, ties - int(equal.sum()))
            parts.append(places + start)
            start += len(piece)
        result.append(torch.cat(parts))
    return result


def _digit(arrays: Sequence[Tensor], count: int, bins: int, digit_of: Callable[[Tensor], Tensor]) -> tuple[int, int]:
    """The digit of the `count`th smallest value, and its rank among those that have this digit."""
    sizes = torch.zeros(bins, dtype=torch.int64, device=arrays[0].device)
    for array in arrays:
        for piece in pieces(array):
            sizes += torch.bincount(digit_of(piece), minlength=bins)
    ends = sizes.cumsum(0)
    digit = int(torch.searchsorted(ends, count))
    return digit, count - int(ends[digit] - sizes[digit])


def decayed(counts: Tensor, factor: float) -> Tensor:
    """Rounded in the same way on every device."""
    return counts.float().mul_(factor).int().clamp_(max=MOST_USES)
