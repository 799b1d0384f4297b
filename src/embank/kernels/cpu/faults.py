"""Finds the fault in a batch. The kernels only count faults, which is faster."""

import numpy as np
from torch import Tensor

from embank.kernels.arrays import ANY_ID, Fault, Layout, Problem


def first_fault(layout: Layout, rows: np.ndarray, ids: Tensor, offsets: Tensor, on_bad_id: Problem | None) -> Fault:
    """The fault in a batch that a lookup refused."""
    values, bounds, segments = ids.numpy(), offsets.numpy(), layout.segments
    bad = (bounds < 0) | (bounds > len(values))
    bad[0] |= bounds[0] != 0
    bad[-1] |= bounds[-1] != len(values)
    bad[1:] |= bounds[1:] < bounds[:-1]
    if bad.any():
        at = int(bad.argmax())
        bag = max(at - 1, 0)
        owners = segments["feature"][(segments["first_bag"] <= bag) & (bag < segments["first_bag"] + segments["bags"])]
        return Fault(Problem.OFFSET, int(owners[0]) if len(owners) else -1, at, int(bounds[at]))
    for segment in np.sort(segments, order="first_bag"):
        feature, first_bag = int(segment["feature"]), int(segment["first_bag"])
        first, end = int(bounds[first_bag]), int(bounds[first_bag + segment["bags"]])
        if segment["ids"] >= 0 and (first, end - first) != (segment["first_id"], segment["ids"]):
            return Fault(Problem.ID_COUNT, feature, first, end - first)
        bad = (values[first:end] < 0) | (values[first:end] >= rows[segment["table"]])
        if on_bad_id and rows[segment["table"]] != ANY_ID and bad.any():
            at = first + int(bad.argmax())
            return Fault(on_bad_id, feature, at, int(values[at]))
    raise RuntimeError("the batch was changed while it was being looked up")
