"""One batch's ids on their way to the shards: first a header that says how many there are, then the ids."""

from enum import IntEnum
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from embank._util.communicator import Communicator
from embank.distributed.routing import Route
from embank.engine.schema import BatchShape
from embank.errors import UsageError

# A header. From `_PARCELS` on, it has their number for each feature.
REFUSED, _CALL, TICKET, WEIGHTS, ID_COUNT, _PARCELS = range(6)
_CALL_NAMES = "a prefetch", "a lookup without gradients", "a lookup with gradients"


class Call(IntEnum):
    PREFETCH, LOOKUP, TRAINING = range(3)


class Weights(IntEnum):
    NONE, FIXED, TRAINED = range(3)


class Delivery:
    """Each stage starts the next and returns, so other work can go between them. All ranks take the same stages.

    `says` is a call, a ticket and a kind of weights. Without a `route`, this rank's batch was refused.
    """

    def __init__(
        self, ranks: Communicator, device: torch.device, features: int, route: Route | None, says: tuple[int, int, int]
    ) -> None:
        self._ranks, self._device, self._route = ranks, device, route
        self._headers = sent, arriving = torch.zeros(
            2, ranks.size, _PARCELS + features, dtype=torch.int64, device="cpu"
        )
        own = sent.numpy()
        own[:, :ID_COUNT] = route is None, *says
        if route:
            own[:, ID_COUNT], own[:, _PARCELS:] = route.id_counts, route.parcels
        self._work = ranks.start_swap(arriving, sent)
        self._wire: Tensor | None = None

    @cached_property
    def headers(self) -> np.ndarray:
        """One from each rank."""
        self._work.wait()
        headers = self._headers[1].numpy()
        if len(set(calls := headers[:, _CALL].tolist())) > 1:
            rank = next(rank for rank, call in enumerate(calls) if call != calls[0])
            raise UsageError(
                f"rank 0 has come to {_CALL_NAMES[calls[0]]}, and rank {rank} to {_CALL_NAMES[calls[rank]]}. "
                "All ranks must make the same calls: fill a shorter loader up with empty batches"
            )
        return headers

    @property
    def parcels(self) -> np.ndarray:
        """How many come from each rank, by feature."""
        return self.headers[:, _PARCELS:]

    @property
    def is_sent(self) -> bool:
        return self._wire is not None

    def send_ids(self) -> Tensor:
        """Returns where they will arrive."""
        if self._wire is None:
            route = self._route
            assert route
            self._sizes = np.stack([self.parcels.sum(1), self.headers[:, ID_COUNT]], 1)
            self._sent = route.wire.to(self._device, non_blocking=True)
            self._wire, sent = self._sent.new_empty(int(self._sizes.sum())), route.parcels.sum(1) + route.id_counts
            sizes = self._sizes.sum(1).tolist(), sent.tolist()
            self._work = self._ranks.start_swap(self._wire, self._sent, *sizes)
        return self._wire

    @cached_property
    def batch(self) -> tuple[BatchShape, Tensor, Tensor]:
        """What this rank's shards are to look up: a variable batch with a bag for each parcel, rank after rank.

        Its own parcels come last, and then the output has room for the vectors that will arrive. So those that are
        sent lie together, as do those that make this rank's result, and its own need no copy.
        """
        wire, own, route = self.send_ids(), self._ranks.rank, self._route
        assert route
        self._work.wait()
        parts = wire.split_with_sizes(self._sizes.ravel().tolist())
        order = [*range(own), *range(own + 1, self._ranks.size), own]
        offsets = torch.cat([wire.new_zeros(1), *(parts[2 * rank] for rank in order)]).cumsum(0, dtype=wire.dtype)
        sizes, room = tuple(self.parcels[order].T.ravel().tolist()), sum(route.returning)
        form = BatchShape(self.parcels.shape[1], (), len(order), sizes, (), (), room)
        return form, torch.cat([parts[2 * rank + 1] for rank in order]), offsets
