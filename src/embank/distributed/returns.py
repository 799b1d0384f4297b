"""The way back: vectors from the shards to the output, and gradients from the output to the shards.

Putting the output together is one more lookup, in the buffer that has arrived, and so is taking its gradient apart.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from embank._util.communicator import Communicator
from embank.distributed.routing import Gathering, Route
from embank.engine.engine import in_memory
from embank.kernels import Kernels, backend_for
from embank.kernels.arrays import TABLE, Layout, Problem
from embank.modules.autograd import take_call
from embank.table import DTYPES

_ENDLESS = 2**44  # rows of a table that is a whole buffer


class Sizes(NamedTuple):
    """Elements, by rank."""

    sent: list[int]
    arriving: list[int]

    @property
    def back(self) -> "Sizes":
        return Sizes(self.arriving, self.sent)


class Returns:
    """`empty` gives memory of the size of the shards' output."""

    def __init__(
        self, ranks: Communicator, device: torch.device, dims: np.ndarray, unit: int, empty: Callable[..., Tensor]
    ) -> None:
        self._ranks, self._device, self._dims, self._unit, self._for_shards = ranks, device, dims, unit, empty
        self._backend = backend_for(device, len(dims))  # of its own, since one recycles memory of about one size
        self._kernels: dict[tuple[torch.dtype, torch.dtype], Kernels] = {}

    def output(self, vectors: Tensor, route: Route, served: np.ndarray, dtype: torch.dtype) -> Tensor:
        """The output buffer of this rank's batch. `vectors` are for the parcels that were `served` here."""
        sent = served @ self._dims
        sent[self._ranks.rank] = 0
        sizes = Sizes(sent.tolist(), route.returning)
        forward, backward = (
            partial(self._forward, route, sizes, dtype),
            partial(self._backward, route, sizes, vectors.dtype),
        )
        return _Both.apply(vectors, forward, backward)

    def weights(self, weights: Tensor, positions: Tensor | None, sizes: Sizes) -> Tensor:
        """The per-sample weights of the ids that have arrived here. This rank sends those at `positions`, or all."""
        positions = positions if positions is None else positions.to(self._device, non_blocking=True)
        backward = partial(self._weights_back, positions, sizes, len(weights))
        return _Both.apply(weights, partial(self._weights_out, positions, sizes), backward)

    def _weights_out(self, positions: Tensor | None, sizes: Sizes, weights: Tensor) -> Tensor:
        arrived = weights.new_empty(sum(sizes.arriving))
        self._swap(arrived, weights if positions is None else weights.index_select(0, positions), sizes)
        parts = list(arrived.split_with_sizes(sizes.arriving))
        parts.append(parts.pop(self._ranks.rank))  # as the ids are
        return torch.cat(parts)

    def _weights_back(self, positions: Tensor | None, sizes: Sizes, count: int, values: Tensor) -> Tensor:
        rank, arrived = self._ranks.rank, values.new_empty(sum(sizes.sent))
        before, after, own = values.tensor_split([sum(sizes.arriving[:rank]), len(values) - sizes.arriving[rank]])
        self._swap(arrived, torch.cat([before, own, after]), sizes.back)
        return arrived if positions is None else arrived.new_zeros(count).index_add_(0, positions, arrived)

    def _forward(self, route: Route, sizes: Sizes, dtype: torch.dtype, vectors: Tensor) -> Tensor:
        """`vectors` has those for other ranks, then this rank's own, and then room for those that arrive."""
        own = sum(sizes.sent)
        self._swap(vectors[len(vectors) - sum(sizes.arriving) :], vectors[:own], sizes)
        out = self._backend.empty(route.output.layout.shape, dtype)
        if route.form.expanded and len(route.output.layout.segments) < len(self._dims):
            out.zero_()  # a feature without bags
        return self._gather(route.output, vectors[own:], out)

    def _backward(self, route: Route, sizes: Sizes, dtype: torch.dtype, values: Tensor) -> Tensor:
        values, own, layout = in_memory(values).contiguous(), sum(sizes.sent), route.gradient.layout
        values = values.clone() if values.data_ptr() % 16 else values  # a GPU reads rows in aligned pieces
        segments, size = layout.segments.copy(), own + layout.shape[0]
        segments["start"] += own
        gathering = route.gradient._replace(layout=Layout(segments, layout.bags, (size,)))
        gradients = self._gather(gathering, values, self._for_shards((size,), dtype))
        self._swap(gradients[:own], gradients[size - sum(sizes.arriving) :], sizes.back)
        return gradients

    def _swap(self, arrived: Tensor, sent: Tensor, sizes: Sizes) -> None:
        dist.all_to_all_single(arrived, sent, sizes.arriving, sizes.sent, self._ranks.group_for(sent))

    def _gather(self, gathering: Gathering, source: Tensor, out: Tensor) -> Tensor:
        if (kernels := self._kernels.get((source.dtype, out.dtype))) is None:
            tables = np.zeros(len(self._dims), TABLE)
            tables["rows"], tables["dim"], tables["dtype"] = _ENDLESS, self._dims, DTYPES.index(source.dtype)
            tables["strides"][:, 0] = self._unit * source.itemsize
            kernels = self._kernels[source.dtype, out.dtype] = self._backend.bind(tables, out.dtype, Problem.ID)
        layout, *arrays = gathering
        there: list[Any] = [array if array is None else array.to(self._device, non_blocking=True) for array in arrays]
        kernels.lookup(layout, there[0], there[1], there[2], out, False, source.data_ptr())
        return out


class _Both(torch.autograd.Function):
    """A linear map and its transpose.

    It saves no tensor in autograd's way, or activation checkpointing would repeat a lookup on the ranks that had one.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, forward: Any, backward: Any) -> Tensor:
        ctx.call = backward
        return forward(values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, values: Tensor) -> tuple[Any, ...]:
        return take_call(ctx)(values), None, None
