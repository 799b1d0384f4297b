"""Variable batch sizes: FBGEMM's output order, and its description of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from embank.batch import as_batch_sizes
from embank.errors import BatchError
from embank.kernels.arrays import prefix_sums


def block_offsets(sizes: np.ndarray, dims: np.ndarray) -> np.ndarray:
    """Where each block of the flat output starts, by rank and then feature, and at last its length."""
    return prefix_sums(sizes.T * dims)


@dataclass(frozen=True)
class VBEMetadata:
    """The fields of FBGEMM's class of this name, and the results of its operator. See docs/batches.md."""

    B_offsets: Tensor
    B_offsets_rank_per_feature: Tensor
    output_offsets_feature_rank: Tensor
    max_B: int
    max_B_feature_rank: int
    output_size: int
    row_output_offsets: Tensor
    b_t_map: Tensor
    info_B_num_bits: int
    info_B_mask: int


def generate_vbe_metadata(
    batch_sizes: Sequence[int] | Sequence[Sequence[int]],
    dims: Sequence[int],
    *,
    device: torch.device | str | None = None,
) -> VBEMetadata:
    """Describes the flat output of a variable batch.

    Args:
        batch_sizes: Bags per feature, or per feature and rank.
        dims: The dim of each feature.
    """
    sizes = np.array(as_batch_sizes(batch_sizes), np.int64)
    widths = np.array(dims.tolist() if isinstance(dims, Tensor) else dims)
    features, ranks = sizes.shape
    if widths.shape != (features,) or widths.dtype.kind not in "iu" or widths.min() < 1:
        raise BatchError(f"dims must be {features} positive integers, one per feature, not {dims!r}")
    bags, bits = sizes.sum(1), 32 - features.bit_length()
    if bags.max() >= 2**bits or bags.sum() >= 2**31:
        raise BatchError(f"b_t_map has room for {2**bits - 1:,} bags per feature, and {2**31 - 1:,} in all")
    widths = widths.astype(np.int64)
    blocks, bag_offsets = block_offsets(sizes, widths), prefix_sums(bags)
    strides = widths.repeat(ranks)
    # Both per-bag results are a constant of the bag's block, plus a multiple of its number.
    origins = blocks[:-1].reshape(ranks, features).T.ravel() - prefix_sums(sizes)[:-1] * strides
    tags = (np.arange(features) << bits) - bag_offsets[:-1]
    total = int(bag_offsets[-1])

    def send(values: np.ndarray, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.from_numpy(values).to(device or torch.get_default_device(), dtype, non_blocking=True)

    def per_bag(values: np.ndarray, counts: np.ndarray) -> Tensor:
        return send(values).repeat_interleave(send(counts.ravel()), output_size=total)

    number = torch.arange(total, device=device)
    return VBEMetadata(
        B_offsets=send(bag_offsets, torch.int32),
        B_offsets_rank_per_feature=send(np.pad(sizes.cumsum(1), ((0, 0), (1, 0))), torch.int32),
        output_offsets_feature_rank=send(blocks),
        max_B=int(bags.max()),
        max_B_feature_rank=int(sizes.max()),
        output_size=int(blocks[-1]),
        row_output_offsets=per_bag(origins, sizes) + number * per_bag(strides, sizes),
        b_t_map=(per_bag(tags, bags) + number).int(),
        info_B_num_bits=bits,
        info_B_mask=2**bits - 1,
    )
