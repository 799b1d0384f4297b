"""The all-to-alls of a sharded lookup. Start reading at `Exchange.look_up`.

The router bucketizes a rank's batch. `InputDist` sends the partial bags to their shards, each rank looks up what has
arrived, and `OutputDist` sends the vectors back and adds them up. Whatever their batches, all ranks make the same
collective calls.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from embank._util.communicator import Communicator
from embank.cache.lease import MAX_DEPTH, PrefetchQueue
from embank.distributed.routing import Gather, Route, Router
from embank.engine.engine import Engine, in_memory
from embank.engine.schema import BatchShape, Schema
from embank.errors import UsageError
from embank.kernels import Backend, Kernels, backend_for
from embank.kernels.arrays import TABLE, Layout, Problem
from embank.modules.autograd import take_call
from embank.modules.base import as_batch
from embank.prefetch_token import token_for, token_of
from embank.table import DTYPES
from embank.tables.sharding import Sharding

# A header's fields. From `_BAG_COUNTS` on, it has the number of partial bags of each feature, or -1 for one that
# the rank does not look up.
_REFUSED, _CALL, _PREFETCH_NUMBER, _WEIGHTS, _ID_COUNT, _BAG_COUNTS = range(6)
_PREFETCH, _LOOKUP, _TRAINING = range(3)
_CALL_NAMES = "a prefetch", "a lookup without gradients", "a lookup with gradients"
_NO_WEIGHTS, _FIXED_WEIGHTS, _TRAINED_WEIGHTS = range(3)
_ENDLESS = 2**44  # rows of a table that is a whole buffer


class Exchange:
    """A sharded module's lookups and prefetches. It is valid while the engine stays on one device."""

    def __init__(self, engine: Engine, sharding: Sharding, schema: Schema) -> None:
        tables = engine.tables
        self._engine, self._communicator, self._device = engine, sharding.communicator, tables.device
        self._router = Router(sharding, schema, tables.settings.strict, pin_memory=tables.device.type == "cuda")
        self._output_dist = OutputDist(self._communicator, tables.device, self._router, tables.backend)
        # All ranks must hold the same prefetches. So these leave by number, never by what one rank knows of a batch.
        self._prefetches = PrefetchQueue[InputDist]()
        self._prefetch_count = 0
        self.skipped = np.zeros(len(schema.names), np.int64)

    def look_up(
        self, batch: Any, features: Sequence[str] | None, look_up_shards: Callable[..., Tensor]
    ) -> tuple[Tensor, BatchShape]:
        """The batch's output buffer, and its shape. `look_up_shards` is the module's own `_look_up`."""
        route = prefetched = weights = error = None
        try:
            batch = as_batch(batch)
            shape, inverse = self._router.shape_of(batch, features)
            weights, prefetched = batch.weights, self._prefetch_of(batch, shape)
            route = prefetched.route if prefetched else self._router.route(batch, shape, inverse)
        except Exception as refusal:
            error = refusal
        call = _TRAINING if torch.is_grad_enabled() else _LOOKUP
        input_dist = self._start(route, call, prefetched.number if prefetched else 0, weights)
        self._unfinished()  # or this rank would wait for one that has raised
        headers = input_dist.headers
        if headers[:, _REFUSED].any():
            self._communicator.raise_any(error)
        assert route
        if prefetched and (headers[:, _PREFETCH_NUMBER] == prefetched.number).all():
            self._prefetches.keep_newest(self._prefetch_count - prefetched.number)
            shards_shape, ids, offsets = prefetched.batch
        else:
            shards_shape, ids, offsets = input_dist.batch
        if headers[:, _WEIGHTS].any():
            weights = input_dist.send_weights(weights)

        vectors = look_up_shards(shards_shape, (ids, offsets, weights, None))

        dtype = self._engine.tables.whole_settings.output_dtype
        out = self._output_dist.run(vectors, route, headers[:, _BAG_COUNTS:], dtype)
        if route.skipped is not None:
            self.skipped += route.skipped
        self._advance()
        return out, route.shape

    def prefetch(self, batch: Any, features: Sequence[str] | None) -> None:
        """Starts a later batch's input_dist. Each call after this one takes it a stage further."""
        route = token = None
        with contextlib.suppress(Exception), torch.inference_mode(False):  # the batch's lookup says what is wrong
            batch = as_batch(batch)
            route = self._router.route(batch, *self._router.shape_of(batch, features))
            token = token_for(batch.ids, batch.offsets, for_gpu=False)
        # Every call starts with its header, so that a wrong one shows.
        input_dist = self._start(route, _PREFETCH, self._prefetch_count + 1, None)
        self._advance()
        self._prefetch_count += 1
        self._prefetches.add(token, route and route.shape, input_dist)
        self._prefetches.keep_newest(MAX_DEPTH)

    def _start(self, route: Route | None, call: int, number: int, weights: Tensor | None) -> "InputDist":
        headers = np.zeros((self._communicator.size, _BAG_COUNTS + len(self._router.dims)), np.int64)
        kind = _NO_WEIGHTS if weights is None else _TRAINED_WEIGHTS if weights.requires_grad else _FIXED_WEIGHTS
        headers[:, :_ID_COUNT] = route is None, call, number, kind
        if route:
            headers[:, _ID_COUNT], headers[:, _BAG_COUNTS:] = route.id_counts, route.bag_counts
            if chosen := route.shape.chosen:
                headers[:, _BAG_COUNTS:][:, np.isin(range(len(self._router.dims)), chosen, invert=True)] = -1
        return InputDist(self._communicator, self._device, route, number, torch.from_numpy(headers))

    def _prefetch_of(self, batch: Any, shape: BatchShape) -> "InputDist | None":
        waiting = self._prefetches.waiting
        if waiting and (token := token_of(batch.ids, batch.offsets)):
            for prefetch in waiting:
                if prefetch.token is token and prefetch.key == shape and prefetch.work.route.fits(batch):
                    return prefetch.work
        return None

    def _unfinished(self) -> list["InputDist"]:
        """The prefetches that have a stage left. It raises if another rank met one of them with a lookup."""
        started = [prefetch.work for prefetch in self._prefetches.waiting]
        return [one for one in started if not one.is_fetching and not one.headers[:, _REFUSED].any()]

    def _advance(self) -> None:
        """Takes each prefetch one stage on. It is called where the last stage has had time to finish."""
        for input_dist in self._unfinished():
            if input_dist.received is None:
                input_dist.send_ids()
            else:
                self._engine.prefetch(*input_dist.batch)
                input_dist.is_fetching = True


class InputDist:
    """One batch's way to the shards: a header for each rank, which making this sends, and then the partial bags.

    Both all-to-alls run in the background, so other work can go between the stages.

    Attributes:
        route: None if this rank's batch was refused. Then nothing follows the headers.
        number: That of the prefetch which this is or may use, counted alike on all ranks, or 0.
        received: Where the lengths and ids arrive, once they are sent.
        is_fetching: Whether the engine has been told to prefetch their rows.
    """

    def __init__(self, communicator: Communicator, device: torch.device, route: Any, number: int, sent: Tensor) -> None:
        self._communicator, self._device = communicator, device
        self.route, self.number = route, number
        self.received: Tensor | None = None
        self.is_fetching = False
        self._chosen: tuple[int, ...] = ()  # the features that any rank looks up, as only their tables get a gradient
        self._sent, self._headers = sent, torch.empty_like(sent)
        self._work = communicator.all_to_all(self._headers, sent, async_op=True)

    @cached_property
    def headers(self) -> np.ndarray:
        """Waits for them. There is a row from each rank."""
        self._work.wait()
        headers = self._headers.numpy()
        if len(set(calls := headers[:, _CALL].tolist())) > 1:
            rank = next(rank for rank, call in enumerate(calls) if call != calls[0])
            raise UsageError(
                f"rank 0 has come to {_CALL_NAMES[calls[0]]}, and rank {rank} to {_CALL_NAMES[calls[rank]]}. "
                "All ranks must make the same calls: fill a shorter loader up with empty batches"
            )
        if (bag_counts := headers[:, _BAG_COUNTS:]).min() < 0:
            self._chosen = tuple(np.flatnonzero((bag_counts >= 0).any(0)).tolist())
            bag_counts[bag_counts < 0] = 0
        return headers

    def send_ids(self) -> Tensor:
        """Starts to send the lengths and ids, and returns `received`."""
        route, arriving = self.route, self.headers[:, _ID_COUNT:].sum(1).tolist()
        self._sent = route.send_buffer.to(self._device, non_blocking=True)
        self.received = received = self._sent.new_empty(sum(arriving))
        leaving = (route.bag_counts.sum(1) + route.id_counts).tolist()
        self._work = self._communicator.all_to_all(received, self._sent, arriving, leaving, async_op=True)
        return received

    @cached_property
    def batch(self) -> tuple[BatchShape, Tensor, Tensor]:
        """Waits for what this rank's shards are to look up: a variable batch of partial bags, rank after rank.

        Its own come last, and then the output has room for the vectors that will arrive. So the vectors that are sent
        lie together, as do those that make this rank's result, and its own need no copy.
        """
        received = self.send_ids() if self.received is None else self.received
        self._work.wait()
        own, bag_counts = self._communicator.rank, self.headers[:, _BAG_COUNTS:]
        parts = received.split_with_sizes(np.stack([bag_counts.sum(1), self.headers[:, _ID_COUNT]], 1).ravel().tolist())
        lengths, ids = parts[::2], parts[1::2]
        order = [*range(own), *range(own + 1, self._communicator.size), own]
        offsets = torch.cat([received.new_zeros(1), *(lengths[rank] for rank in order)]).cumsum(0, dtype=received.dtype)
        sizes = tuple(bag_counts[order].T.ravel().tolist())
        room = sum(self.route.vector_sizes)
        shape = BatchShape(bag_counts.shape[1], self._chosen, len(order), sizes, (), (), room, self._chosen)
        return shape, torch.cat([ids[rank] for rank in order]), offsets

    def send_weights(self, weights: Tensor | None) -> Tensor:
        """Returns the per-sample weights of the ids in `batch`, with autograd. A rank that has none sends ones."""
        communicator, rank, positions = self._communicator, self._communicator.rank, self.route.positions
        leaving, arriving = self.route.id_counts.tolist(), self.headers[:, _ID_COUNT].tolist()
        if weights is None:
            weights = torch.ones(sum(leaving), dtype=torch.float32, device=self._device)
        weights = weights.to(self._device, torch.float32, non_blocking=weights.is_cpu)
        if _TRAINED_WEIGHTS in self.headers[:, _WEIGHTS] and not weights.requires_grad:
            weights = weights.detach().requires_grad_()  # every rank takes part in sending their gradient back
        if positions is not None:
            positions = positions.to(self._device, non_blocking=True)
        count = len(weights)

        def forward(values: Tensor) -> Tensor:
            received = values.new_empty(sum(arriving))
            sent = values if positions is None else values.index_select(0, positions)
            communicator.all_to_all(received, sent, arriving, leaving)
            parts = list(received.split_with_sizes(arriving))
            parts.append(parts.pop(rank))
            return torch.cat(parts)

        def backward(values: Tensor) -> Tensor:
            received = values.new_empty(sum(leaving))
            before, after, own = values.tensor_split([sum(arriving[:rank]), len(values) - arriving[rank]])
            communicator.all_to_all(received, torch.cat([before, own, after]), leaving, arriving)
            return received if positions is None else received.new_zeros(count).index_add_(0, positions, received)

        return _LinearMap.apply(weights, forward, backward)


class OutputDist:
    """The way back: vectors from the shards to the output, and gradients from the output to the shards."""

    def __init__(self, communicator: Communicator, device: torch.device, router: Router, shards: Backend) -> None:
        self._communicator, self._device, self._dims, self._unit = communicator, device, router.dims, router.unit
        # A back end recycles memory of about one size, so the output has another than the shards' vectors.
        self._shards_backend, self._backend = shards, backend_for(device, len(router.dims))
        self._kernels: dict[tuple[torch.dtype, torch.dtype], Kernels] = {}

    def run(self, vectors: Tensor, route: Route, bag_counts: np.ndarray, dtype: torch.dtype) -> Tensor:
        """The output buffer of this rank's batch, with autograd.

        Args:
            vectors: The output for `InputDist.batch`: those for other ranks, this rank's own, and room for the rest.
            bag_counts: The partial bags that this rank has looked up, by rank and feature.
        """
        leaving, arriving = (bag_counts @ self._dims).tolist(), route.vector_sizes
        leaving[self._communicator.rank] = 0
        size, wire_dtype = len(vectors), vectors.dtype
        own_start, own_end = sum(leaving), size - sum(arriving)
        output, gradient, is_expanded = route.output, route.gradient, bool(route.shape.expanded)

        def forward(values: Tensor) -> Tensor:
            self._communicator.all_to_all(values[own_end:], values[:own_start], arriving, leaving)
            out = self._backend.empty(output.layout.shape, dtype)
            if is_expanded and len(output.layout.segments) < len(self._dims):
                out.zero_()  # a feature without bags
            return self._gather(output, values[own_start:], out)

        def backward(values: Tensor) -> Tensor:
            values = in_memory(values).contiguous()
            values = values.clone() if values.data_ptr() % 16 else values  # a GPU reads rows in aligned pieces
            segments = gradient.layout.segments.copy()
            segments["start"] += own_start
            shifted = gradient._replace(layout=Layout(segments, gradient.layout.bags, (size,)))
            out = self._gather(shifted, values, self._shards_backend.empty((size,), wire_dtype))
            self._communicator.all_to_all(out[:own_start], out[own_end:], leaving, arriving)
            return out

        return _LinearMap.apply(vectors, forward, backward)

    def _gather(self, gather: Gather, source: Tensor, out: Tensor) -> Tensor:
        if (kernels := self._kernels.get((source.dtype, out.dtype))) is None:
            tables = np.zeros(len(self._dims), TABLE)
            tables["rows"], tables["dim"], tables["dtype"] = _ENDLESS, self._dims, DTYPES.index(source.dtype)
            tables["strides"][:, 0] = self._unit * source.itemsize
            kernels = self._kernels[source.dtype, out.dtype] = self._backend.bind(tables, out.dtype, Problem.ID)
        indices = gather.indices.to(self._device, non_blocking=True)
        offsets = gather.offsets.to(self._device, non_blocking=True)
        factors = None if gather.factors is None else gather.factors.to(self._device, non_blocking=True)
        kernels.lookup(gather.layout, indices, offsets, factors, out, False, source.data_ptr())
        return out


class _LinearMap(torch.autograd.Function):
    """Applies a linear function, and its transpose in the backward pass.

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
