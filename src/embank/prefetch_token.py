"""Recognises a prefetched batch when it, or a copy of it on another device, reaches `forward` unchanged."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from embank._util.torch_internals import version_of


class PrefetchToken:
    """The identity that a prefetched batch shares with its copies. It lasts for as long as a prefetch holds it.

    Attributes:
        ids: A private copy of the batch's ids as they were when it was prefetched, as is `offsets`.
    """

    def __init__(self, ids: Tensor, offsets: Tensor, for_gpu: bool) -> None:
        pin = for_gpu and ids.is_cpu
        self.ids, self.offsets = (torch.empty_like(one, pin_memory=pin).copy_(one) for one in (ids, offsets))
        self._carriers: list[weakref.ref[Tensor]] = []

    @property
    def is_wanted(self) -> bool:
        """False once the batch and all its copies are gone, so that no lookup can come for it."""
        return any(carrier() is not None for carrier in self._carriers)

    def attach(self, ids: Tensor, offsets: Tensor) -> None:
        """Marks the tensor of ids, since that is all that a compiled lookup or a TorchRec batch passes on."""
        self._carriers = [*(carrier for carrier in self._carriers if carrier() is not None), weakref.ref(ids)]
        _marks[ids] = _Mark(weakref.ref(self), weakref.ref(offsets), _versions(ids, offsets))


class _Mark(NamedTuple):
    token: weakref.ref[PrefetchToken]
    offsets: weakref.ref[Tensor]
    versions: tuple[int, int] | None


_marks = WeakIdKeyDictionary()


def token_for(
    ids: Tensor, offsets: Tensor, for_gpu: bool, checked: Callable[[], Sequence[Any]] | None = None
) -> PrefetchToken:
    """A batch's token, made now if it has none. `checked` then gives the arrays to copy."""
    if (token := token_of(ids, offsets)) is None:
        own_ids, own_offsets, *_ = checked() if checked else (ids, offsets)
        token = PrefetchToken(own_ids, own_offsets, for_gpu)
        token.attach(ids, offsets)
    return token


def token_of(ids: Tensor, offsets: Tensor) -> PrefetchToken | None:
    """The token of a prefetched batch, unless its ids or offsets have changed since."""
    mark: _Mark | None = _marks.get(ids)
    if mark is None or (token := mark.token()) is None:
        return None
    if ids.is_cpu and token.ids.is_cpu:  # NumPy can write to these without raising a version
        unchanged = torch.equal(ids, token.ids) and offsets.is_cpu and torch.equal(offsets, token.offsets)
    else:
        unchanged = mark.offsets() is offsets and mark.versions is not None
        unchanged = unchanged and mark.versions == _versions(ids, offsets)
    return token if unchanged else None


def pass_token_on(ids: Tensor, offsets: Tensor, new_ids: Tensor, new_offsets: Tensor) -> None:
    """Gives a copy of a batch the token of its source."""
    if _marks and new_ids is not ids and (token := token_of(ids, offsets)):
        token.attach(new_ids, new_offsets)


def _versions(ids: Tensor, offsets: Tensor) -> tuple[int, int] | None:
    return None if ids.is_inference() or offsets.is_inference() else (version_of(ids), version_of(offsets))
