"""Variable batches: FBGEMM's description of one, and its output inside a tensor that several modules share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from embank.batch import BatchSizes, as_batch_sizes
from embank.compat.fbgemm.enums import PoolingMode, member
from embank.engine import vbe
from embank.errors import BatchError


class VBEMetadata(NamedTuple):
    """FBGEMM's fields. `embank.generate_vbe_metadata` also has the two results of its operator of that name."""

    B_offsets: Tensor | None
    output_offsets_feature_rank: Tensor | None
    B_offsets_rank_per_feature: Tensor | None
    max_B_feature_rank: int = -1
    max_B: int = -1
    output_size: int = -1
    vbe_output: Tensor | None = None
    vbe_output_offsets: Tensor | None = None


def generate_vbe_metadata(
    offsets: Tensor,
    batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None,
    pooling_mode: PoolingMode,
    feature_dims_cpu: Tensor,
    device: torch.device,
    vbe_output: Tensor | None = None,
    vbe_output_offsets: Tensor | None = None,
) -> VBEMetadata:
    if batch_size_per_feature_per_rank is None:
        return VBEMetadata(None, None, None)
    if not member(PoolingMode, "pooling_mode", pooling_mode).do_pooling():
        raise BatchError("PoolingMode.NONE gives a row per id, so a variable batch has no blocks to describe")
    sizes = as_batch_sizes(batch_size_per_feature_per_rank)
    if (bags := sum(map(sum, sizes))) + 1 != offsets.numel():
        raise BatchError(f"offsets has {offsets.numel()} entries, but the batch sizes need {bags} + 1")
    found = vbe.generate_vbe_metadata(sizes, feature_dims_cpu.flatten().tolist(), device=device)
    fields = {name: getattr(found, name) for name in VBEMetadata._fields[:-2]}
    return VBEMetadata(**fields, vbe_output=vbe_output, vbe_output_offsets=vbe_output_offsets)


def block_sizes(sizes: BatchSizes, dims: Sequence[int]) -> list[int]:
    """Of the flat output: by rank, and then by feature."""
    return [size * dim for rank in zip(*sizes, strict=True) for size, dim in zip(rank, dims, strict=True)]


def place(out: Tensor, sizes: BatchSizes | None, dims: Sequence[int], target: Any, starts: Any) -> Tensor:
    """Copies each block of `out` into `target`, where `starts[rank][feature]` says."""
    if sizes is None or target is None or starts is None or out.ndim != 1:
        raise BatchError("vbe_output needs vbe_output_offsets, batch_size_per_feature_per_rank and a pooling_mode")
    if (target.ndim, target.dtype, target.device) != (1, out.dtype, out.device):
        raise BatchError(f"vbe_output must be a 1-D {out.dtype} tensor on {out.device}")
    if starts.shape != (shape := (len(sizes[0]), len(sizes))):
        raise BatchError(f"vbe_output_offsets must be ranks x features, {shape}, not {tuple(starts.shape)}")
    runs: list[slice] = []
    for start, size in zip(starts.flatten().tolist(), block_sizes(sizes, dims), strict=True):
        if size:
            runs.append(slice(runs.pop().start if runs and runs[-1].stop == start else start, start + size))
    bounds = [0, *(bound for run in sorted(runs, key=lambda run: run.start) for bound in (run.start, run.stop))]
    if bounds != sorted(bounds) or bounds[-1] > len(target):
        raise BatchError(
            f"vbe_output_offsets has blocks that overlap, or lie outside vbe_output's {len(target)} values"
        )
    return _Place.apply(target, out, runs)


class _Place(torch.autograd.Function):
    """Assigning slice by slice would make a whole gradient for each."""

    @staticmethod
    def forward(ctx: Any, target: Tensor, out: Tensor, runs: list[slice]) -> Tensor:
        for run, part in zip(runs, out.split([run.stop - run.start for run in runs]), strict=True):
            target[run] = part
        ctx.runs = runs
        ctx.mark_dirty(target)
        return target

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
        others = None
        if ctx.needs_input_grad[0]:
            others = gradient.clone()
            for run in ctx.runs:
                others[run] = 0
        return others, torch.cat([gradient[:0], *(gradient[run] for run in ctx.runs)]), None
