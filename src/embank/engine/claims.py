"""Keeps the batch behind a gradient valid. It holds cache slots, which go stale when a cache is rebuilt."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from embank.engine.inputs import private_copies
from embank.engine.plans import Plans
from embank.kernels.arrays import Gradient, Layout


def keep(plans: Plans, layout: Layout, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> tuple[Any, Any]:
    """The kernels' copy of a batch that has passed its lookup and, with caches, the claim that pins its rows."""
    version, claim = plans.rows.version, None
    if caches := plans.rows.caches:
        claim = caches.claim_again(layout, ids, offsets)
        if claim.pins:
            claim.remember(version, layout, ids.clone(), *private_copies(offsets, weights))
        ids = claim.slots(ids)
    return plans.kernels().save(layout, ids, offsets, weights), claim


@contextlib.contextmanager
def steady(plans: Plans, gradients: Sequence[Gradient], changing: bool = False) -> Iterator[None]:
    """A context in which the slots of `gradients` are current and stay so. `changing` lets kernels update them."""
    while caches := plans.rows.caches:
        with caches.using(changing):
            version = plans.rows.version
            stale = [one for one in gradients if one.saved.source and one.saved.version != version]
            if not stale:
                yield
                return
        for gradient in stale:
            gradient.batch, gradient.saved = keep(plans, *gradient.saved.source)
    yield
