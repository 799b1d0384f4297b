"""A lookup across ranks, and the prefetches that send a later batch's ids ahead of it."""

import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from embank.cache.lease import MAX_DEPTH
from embank.distributed.delivery import ID_COUNT, REFUSED, TICKET, WEIGHTS, Call, Delivery, Weights
from embank.distributed.returns import Returns, Sizes
from embank.distributed.routing import Route, Router
from embank.engine.engine import Engine
from embank.engine.schema import BatchShape, Schema
from embank.modules.base import as_batch
from embank.prefetch_token import PrefetchToken, token_for, token_of
from embank.tables.sharding import Sharding


class _Ahead(NamedTuple):
    """A prefetch. Its `ticket` is the same on all ranks."""

    ticket: int
    delivery: Delivery
    route: Route | None
    token: PrefetchToken | None


class Exchange:
    """Valid while the engine stays on one device. Whatever their batches, all ranks make the same collective calls."""

    def __init__(self, engine: Engine, sharding: Sharding, schema: Schema) -> None:
        self._engine, self._ranks, self._device = engine, sharding.communicator, engine.tables.device
        self.router = router = Router(sharding, schema, engine.tables.settings.strict, self._device.type == "cuda")
        self._returns = Returns(self._ranks, self._device, router.dims, router.unit, engine.tables.backend.empty)
        self._ahead: deque[_Ahead] = deque(maxlen=MAX_DEPTH)
        self._tickets = self._fetched = 0
        self.skipped = np.zeros(len(schema.names), np.int64)

    def look_up(self, batch: Any, shards: Callable[..., Tensor]) -> tuple[Tensor, BatchShape]:
        """The output buffer, and its form. `shards` looks up what has arrived here."""
        route = ahead = weights = error = None
        try:
            batch = as_batch(batch)
            (form, inverse), weights = self.router.form(batch), batch.weights
            ahead = self._ahead_of(batch, form)
            route = ahead.route if ahead else self.router.route(batch, form, inverse)
        except Exception as refusal:
            error = refusal
        trains = torch.is_grad_enabled()
        kind = Weights.NONE if weights is None else Weights.TRAINED if weights.requires_grad else Weights.FIXED
        delivery = self._announce(route, Call.TRAINING if trains else Call.LOOKUP, ahead.ticket if ahead else 0, kind)
        self._due()  # or this rank would wait for one that has raised
        headers = delivery.headers
        if headers[:, REFUSED].any():
            self._ranks.raise_any(error)
        assert route
        if ahead and (headers[:, TICKET] == ahead.ticket).all():
            delivery = ahead.delivery
            while self._ahead.popleft() is not ahead:
                pass
        arrived = delivery.batch
        if headers[:, WEIGHTS].any():
            weights = self._send_weights(route, weights, headers)
        vectors = shards(arrived[0], (*arrived[1:], weights, None))
        out = self._returns.output(vectors, route, delivery.parcels, self._engine.tables.whole_settings.output_dtype)
        if route.skipped is not None:
            self.skipped += route.skipped
        self._advance()
        return out, route.form

    def prefetch(self, batch: Any) -> None:
        route = token = None
        with contextlib.suppress(Exception), torch.inference_mode(False):  # the batch's lookup says what is wrong
            batch = as_batch(batch)
            form, inverse = self.router.form(batch)
            route = self.router.route(batch, form, inverse)
            token = token_for(batch.ids, batch.offsets, for_gpu=False)
        delivery = self._announce(route, Call.PREFETCH)  # every call starts with that, so a wrong one shows
        self._advance()
        self._tickets += 1
        self._ahead.append(_Ahead(self._tickets, delivery, route, token))

    def _announce(self, route: Route | None, call: Call, ticket: int = 0, weights: int = Weights.NONE) -> Delivery:
        return Delivery(self._ranks, self._device, len(self.skipped), route, (call, ticket, weights))

    def _ahead_of(self, batch: Any, form: BatchShape) -> _Ahead | None:
        token = token_of(batch.ids, batch.offsets) if self._ahead else None
        fitting = (one for one in self._ahead if one.token is token and one.route and one.route.fits(batch, form))
        return next(fitting, None) if token else None

    def _due(self) -> list[_Ahead]:
        """The prefetches that have a stage left. It raises if another rank met one of them with a lookup."""
        return [one for one in self._ahead if one.ticket > self._fetched and not one.delivery.headers[:, REFUSED].any()]

    def _advance(self) -> None:
        """Takes each prefetch one stage on. It is called where the last stage has had time to finish."""
        for ticket, delivery, *_ in self._due():
            if delivery.is_sent:
                self._engine.prefetch(*delivery.batch)
                self._fetched = ticket
            else:
                delivery.send_ids()

    def _send_weights(self, route: Route, weights: Tensor | None, headers: np.ndarray) -> Tensor:
        sizes = Sizes(route.id_counts.tolist(), headers[:, ID_COUNT].tolist())
        if weights is None:
            weights = torch.ones(sum(sizes.sent), dtype=torch.float32, device=self._device)
        weights = weights.to(self._device, torch.float32, non_blocking=weights.is_cpu)
        if Weights.TRAINED in headers[:, WEIGHTS] and not weights.requires_grad:
            weights = weights.detach().requires_grad_()  # every rank takes part in sending their gradient back
        return self._returns.weights(weights, route.positions, sizes)
