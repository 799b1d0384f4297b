"""Launches the kernels that bring a step's gradients into runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from embank.kernels.arrays import Gradient
from embank.kernels.gpu.common import alignment, blocks
from embank.kernels.gpu.plans import Keys
from embank.kernels.gpu.runs import CHUNK, RUN, adjust, find_runs
from embank.kernels.gpu.streams import OnDevice

BLOCK = 256  # ids for one program, in kernels that work on ids alone


class Occurrences(NamedTuple):
    """Per id: its row's key, where its gradient lies, and what to multiply that by (None for 1)."""

    keys: Tensor
    sources: Tensor
    factors: Tensor | None

    @classmethod
    def empty(cls, keys: Keys, count: int, device: torch.device, weighted: bool) -> "Occurrences":
        dtypes = (keys.dtype, torch.int64, torch.float32)[: 2 + weighted]
        arrays = [torch.empty(count, dtype=dtype, device=device) for dtype in dtypes]
        return cls(arrays[0], arrays[1], arrays[2] if weighted else None)


class Runs(NamedTuple):
    """Sorted occurrences, and the lists that `find_runs` makes of them."""

    occurrences: Occurrences
    runs: Tensor
    directory: Tensor


@dataclass(eq=False, slots=True)
class Inspected:
    """A batch after its forward pass. `runs` can be read once the event `sorted` has passed."""

    occurrences: Occurrences
    bag_factors: Tensor | None
    align: int  # of the sources, in elements
    runs: Runs | None = None
    sorted: Any = None


class Arranged(NamedTuple):
    """Runs whose sources count from the start of `values`."""

    runs: Runs
    values: Tensor
    align: int  # in bytes
    held: list[Tensor]  # other gradients that the sources reach


def sort(keys: Keys, occurrences: Occurrences, spacing: int = 0) -> Runs:
    count, device, groups = occurrences.keys.numel(), occurrences.keys.device, len(keys.groups)
    in_order, order = occurrences.keys.sort(stable=True)
    sources = torch.empty_like(occurrences.sources)
    factors = None if occurrences.factors is None else torch.empty_like(occurrences.factors)
    runs = torch.empty(count * RUN.value, dtype=torch.int32, device=device)
    directory = torch.zeros((groups + 2 * blocks(count, CHUNK.value)) * RUN.value, dtype=torch.int32, device=device)
    arrays = (
        in_order,
        order,
        *occurrences[1:],
        sources,
        factors,
        keys.ranked,
        keys.first_keys,
        keys.group_keys,
        runs,
        directory,
    )
    integers = count, keys.count, keys.step, groups
    find_runs(blocks(count, BLOCK), arrays, integers, spacing, BLOCK)
    return Runs(Occurrences(in_order, sources, factors), runs, directory)


def arrange(keys: Keys, gradients: Sequence[Gradient], tables: frozenset[int], here: OnDevice) -> Arranged | None:
    """The runs of all `gradients` together, or None if they have no ids."""
    present = [gradient for gradient in gradients if gradient.batch.occurrences.keys.numel()]
    if not present:
        return None
    held = [gradient.values for gradient in present]
    if len({values.dtype for values in held}) > 1:
        held = [values.float() for values in held]
    size, origin = held[0].itemsize, held[0].data_ptr()
    align = alignment(
        *(values.data_ptr() for values in held),
        *(values.stride(0) * size for values in held if not values.is_contiguous()),
        *(gradient.batch.align * size for gradient in present),
    )
    weighted = any(g.scales is not None or g.batch.occurrences.factors is not None for g in present)

    def write(gradient: Gradient, values: Tensor, old: Occurrences, new: Sequence[Tensor | None]) -> None:
        count, width = old.keys.numel(), values.shape[-1]
        live = None if tables <= gradient.tables else keys.mask(gradient.tables)
        shift, gap = (values.data_ptr() - origin) // size, 0 if values.is_contiguous() else values.stride(0) - width
        arrays = *old, *new, keys.ranked, keys.first_keys, gradient.scales, live
        adjust(blocks(count, BLOCK), arrays, (count, keys.count, keys.step, shift, width, gap), BLOCK)

    if len(gradients) == 1:
        gradient, kept = present[0], present[0].batch
        here.wait_for(kept.sorted)
        runs = kept.runs = kept.runs or sort(keys, kept.occurrences)
        if gradient.scales is not None or not held[0].is_contiguous():
            old = runs.occurrences
            new = Occurrences.empty(keys, old.keys.numel(), old.keys.device, weighted)._replace(keys=old.keys)
            write(gradient, held[0], old, (None, *new[1:]))
            runs = runs._replace(occurrences=new)
    else:
        counts = [gradient.batch.occurrences.keys.numel() for gradient in present]
        joined, start = Occurrences.empty(keys, sum(counts), held[0].device, weighted), 0
        for gradient, values, count in zip(present, held, counts, strict=True):
            part = [None if array is None else array[start : start + count] for array in joined]
            write(gradient, values, gradient.batch.occurrences, part)
            start += count
        runs = sort(keys, joined)
    return Arranged(runs, held[0], align, held)
