"""How a registered operator finds its engine or module: by a number in a tensor, which compiled code can pass on."""

import weakref
from typing import Any

import torch
from torch import Tensor

TAGS = (torch.Tag.cudagraph_unsafe,)  # the operators do work in Python that a replay would leave out

_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def register(owner: object) -> Tensor:
    _owners[id(owner)] = owner
    with torch.inference_mode(False):
        return torch.tensor([id(owner)], device="cpu")


def registered(key: Tensor) -> Any:
    return _owners[int(key)]
