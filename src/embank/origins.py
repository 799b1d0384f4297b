"""Recognises a prefetched batch when it, or a copy of it on another device, reaches `forward` unchanged.

The mark is on the tensor of ids, since that is all that a compiled lookup or a TorchRec batch passes on.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


class Snapshot:
    """A batch as it was when it was prefetched."""

    def __init__(self, ids: Tensor, offsets: Tensor, for_gpu: bool) -> None:
        pin = for_gpu and ids.is_cpu
        self.ids, self.offsets = (torch.empty_like(one, pin_memory=pin).copy_(one) for one in (ids, offsets))


class Origin:
    """The identity that a prefetched batch shares with its copies. It is valid while a prefetch holds `snapshot`."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = weakref.ref(snapshot)


class _Mark(NamedTuple):
    origin: Origin
    offsets: weakref.ref[Tensor]
    versions: tuple[int, int] | None


_marks = WeakIdKeyDictionary()


def mark(ids: Tensor, offsets: Tensor, origin: Origin) -> None:
    _marks[ids] = _Mark(origin, weakref.ref(offsets), _versions(ids, offsets))


def remember(
    ids: Tensor, offsets: Tensor, for_gpu: bool, checked: Callable[[], Sequence[Any]] | None = None
) -> tuple[Origin, Snapshot]:
    """A batch's origin and snapshot, made now if it has none. `checked` then gives the arrays to copy."""
    origin = origin_of(ids, offsets)
    if origin is None or (snapshot := origin.snapshot()) is None:
        own_ids, own_offsets, *_ = checked() if checked else (ids, offsets)
        snapshot = Snapshot(own_ids, own_offsets, for_gpu)
        mark(ids, offsets, origin := Origin(snapshot))
    return origin, snapshot


def origin_of(ids: Tensor, offsets: Tensor) -> Origin | None:
    """The origin of a prefetched batch, unless its ids or offsets have changed since."""
    found: _Mark | None = _marks.get(ids)
    if found is None or (snapshot := found.origin.snapshot()) is None:
        return None
    if ids.is_cpu and snapshot.ids.is_cpu:  # NumPy can write to these without raising a version
        unchanged = _equal(ids, snapshot.ids) and _equal(offsets, snapshot.offsets)
    else:
        unchanged = found.offsets() is offsets and found.versions is not None
        unchanged = unchanged and found.versions == _versions(ids, offsets)
    return found.origin if unchanged else None


def pass_on(ids: Tensor, offsets: Tensor, new_ids: Tensor, new_offsets: Tensor) -> None:
    """Marks a copy as its source is marked."""
    if _marks and new_ids is not ids and (origin := origin_of(ids, offsets)):
        mark(new_ids, new_offsets, origin)


def _versions(ids: Tensor, offsets: Tensor) -> tuple[int, int] | None:
    return None if ids.is_inference() or offsets.is_inference() else (ids._version, offsets._version)


def _equal(tensor: Tensor, other: Tensor) -> bool:
    return tensor.is_cpu and torch.equal(tensor, other)
