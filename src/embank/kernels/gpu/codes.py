"""Reads rows of fp8 values or of integer codes."""

import triton
import triton.language as tl

from embank.kernels import precisions
from embank.kernels.gpu.common import across

FP8, _INT4, _INT2 = map(tl.constexpr, (precisions.FP8, precisions.INT4, precisions.INT2))
_HEADER = tl.constexpr(precisions.HEADER)


@triton.jit
def decode(
    starts: tl.tensor,
    good: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """The float32 values of the rows at addresses `starts`, and zeros where they are not `good`."""
    row = starts.to(tl.pointer_type(tl.uint8))
    if PRECISION == FP8:
        column = tl.arange(0, WIDTH)[None, :]
        byte = tl.load(across(row, column, ALIGN), good & (column < DIM), other=0).to(tl.uint32)
        # The same bits in an fp16, whose exponent's bias is 8 more.
        values = _half((byte & 0x80) << 8 | (byte & 0x7F) << 7) * 256.0
    else:
        PLANES: tl.constexpr = 4 if PRECISION == _INT2 else 2 if PRECISION == _INT4 else 1  # codes in a byte
        if ALIGN >= 4:
            header = tl.load(starts.to(tl.pointer_type(tl.uint32)), good, other=0)
        else:
            header = tl.load(row, good, other=0).to(tl.uint32)
            for k in tl.static_range(1, _HEADER):
                header |= tl.load(row + k, good, other=0).to(tl.uint32) << 8 * k
        column = tl.arange(0, WIDTH // PLANES)[None, :]
        pointers = across(row + _HEADER, column, 4 if ALIGN > 4 else ALIGN)
        codes = tl.load(pointers, good & (column < (DIM + PLANES - 1) // PLANES), other=0).to(tl.uint32)
        if PLANES >= 2:
            codes = tl.interleave(codes & 15, codes >> 4)
        if PLANES == 4:
            codes = tl.interleave(codes & 3, codes >> 2)
        # As the low bits of 2^23: a GPU converts integers several times more slowly than it subtracts.
        floats = (codes | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
        values = floats * _half(header) + _half(header >> 16)
    return values


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
