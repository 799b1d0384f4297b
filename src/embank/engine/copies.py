"""How often each id of a de-duplicated batch occurs in the full one."""

import numpy as np
import torch
from torch import Tensor

from embank.engine.plans import Expansion
from embank.kernels.arrays import UNPOOLED, Layout


def copies_of(layout: Layout, expansion: Expansion, offsets: Tensor, id_count: int, inverse: Tensor) -> Tensor:
    """An int32 count for each id. If `inverse` has a fault, the back end gets it and the counts mean nothing."""
    (checker := expansion.checker()).rows_of(expansion.layout, inverse, expansion.offsets)
    # `inverse` names bags, or ids if they are unpooled. Both are tallied in one array, which ends in a spare place.
    blocks, spare = layout.segments, layout.bags + id_count
    starts = np.full(expansion.layout.bags, spare)
    unpooled = blocks["pooling"] == UNPOOLED
    starts[expansion.layout.segments["first_bag"]] = np.where(
        unpooled, layout.bags + blocks["first_id"], blocks["first_bag"]
    )
    starts_there = checker.backend.upload(starts)
    places = starts_there.repeat_interleave(expansion.offsets.diff(), output_size=len(inverse)) + inverse
    tally = torch.zeros(spare + 1, dtype=torch.int32, device=inverse.device)
    tally.index_add_(0, places.clamp_(0, spare), tally.new_ones(len(places)))
    bags = torch.searchsorted(offsets, torch.arange(id_count, dtype=offsets.dtype, device=offsets.device), right=True)
    return tally[layout.bags : spare] + tally[bags.sub_(1).clamp_(0, spare)]
