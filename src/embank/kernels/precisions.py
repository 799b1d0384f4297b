"""The byte layouts of a row at each precision. They are FBGEMM's.

A table's `dtype` is an index into `PRECISIONS`. A float row is just its values. fp8 has a sign, 4 exponent bits with a
bias of 7 and 3 mantissa bits, and no inf or NaN. An integer row is an fp16 scale, an fp16 bias and its codes, low bits
first: a value is `scale * code + bias`.
"""

PRECISIONS = ("fp32", "fp16", "bf16", "fp8", "int8", "int4", "int2")  # the first three as in DTYPES
FP32, FP16, BF16, FP8, INT8, INT4, INT2 = range(len(PRECISIONS))
BITS = (32, 16, 16, 8, 8, 4, 2)
HEADER = 4  # bytes of scale and bias


def has_codes(precision: int) -> bool:
    return precision >= INT8


def row_bytes(dim: int, precision: int) -> int:
    return HEADER * has_codes(precision) + -(-dim * BITS[precision] // 8)
