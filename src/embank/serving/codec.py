"""Float rows to stored rows and back, a chunk at a time. `kernels/precisions.py` gives the layouts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from embank.errors import ConfigError, RangeError
from embank.kernels.precisions import BITS, FP8, FP16, HEADER, PRECISIONS, has_codes, row_bytes
from embank.stores.metadata import chunks
from embank.table import DTYPES

Ids = Tensor | Sequence[int]


def code_of(precision: str) -> int:
    if precision not in PRECISIONS:
        raise ConfigError(f"a precision is one of {', '.join(PRECISIONS)}, not {precision!r}")
    return PRECISIONS.index(precision)


def width_of(dim: int, precision: str) -> int:
    """The bytes of a stored row."""
    return row_bytes(dim, code_of(precision))


def encode(values: Tensor, precision: str, table: str, ids: Ids, out: Tensor | None = None) -> Tensor:
    """The stored form of the float rows `values`, in `out` if that is given. `table` and `ids` name a refused row.

    It always works on the CPU, so the bytes do not depend on where the values live.
    """
    from embank.kernels.cpu.quantized import encode_rows  # late: serving on a GPU need not load Numba

    code = code_of(precision)
    values = values.detach().to("cpu", values.dtype if values.dtype in DTYPES else torch.float32)
    values, rows = values.resolve_neg().contiguous(), out
    if rows is None or not rows.is_cpu:
        rows = torch.empty(len(values), row_bytes(values.shape[1], code), dtype=torch.uint8, device="cpu")
    if encode_rows(values, code, rows):
        first, end = 0, len(values)
        while end - first > 1:  # the kernel only counts refusals, which is faster
            middle = (first + end) // 2
            first, end = (first, middle) if encode_rows(values[first:middle], code, rows) else (middle, end)
        low, high = values[first].aminmax()
        problem = "NaN" if low.isnan() else f"values from {low:g} to {high:g}"
        raise RangeError(f"row {int(ids[first])} of table {table!r} has {problem}, which {precision} cannot hold")
    return rows if out is None or out is rows else out.copy_(rows)


def decode(rows: Tensor, dim: int, precision: str) -> Tensor:
    """The values of stored rows, in float32."""
    code = code_of(precision)
    if has_codes(code):
        scale, bias = as_floats(rows[:, :HEADER], torch.float16).float().unbind(1)
        codes, bits = rows[:, HEADER:], BITS[code]
        if bits < 8:
            codes = torch.stack([codes >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 2).flatten(1)[:, :dim]
        return codes.float().mul_(scale[:, None]).add_(bias[:, None])
    if code == FP8:
        # The same bits in an fp16, whose exponent's bias is 8 more.
        return (rows.view(torch.int8).short() << 7 & ~0x4000).view(torch.float16).float() * 256
    return as_floats(rows, DTYPES[code]).float()


def check_finite(rows: Tensor, precision: str, table: str, ids: Ids) -> None:
    """Refuses stored rows that were made elsewhere, and would be served as NaN or infinity."""
    code = code_of(precision)
    if code == FP8:
        return
    numbers, dtype = (rows[:, :HEADER], DTYPES[FP16]) if has_codes(code) else (rows, DTYPES[code])
    for chunk in chunks(*numbers.shape):
        floats = as_floats(numbers[chunk], dtype)
        if not torch.stack(floats.aminmax()).isfinite().all():
            row = int(ids[chunk.start + int(floats.isfinite().all(1).byte().argmin())])
            what = "a scale or bias that is not a finite fp16" if has_codes(code) else "NaN or infinity"
            raise RangeError(f"row {row} of table {table!r} has {what}")


def as_floats(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of rows of bytes as numbers, however they are aligned."""
    floats = rows.new_empty((len(rows), rows.shape[1] // dtype.itemsize), dtype=dtype)
    floats.view(torch.uint8).copy_(rows)
    return floats
