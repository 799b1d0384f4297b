"""Float rows to quantized rows and back, at once or on demand. `kernels/precisions.py` gives the layouts."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from embank.errors import ConfigError, RangeError
from embank.kernels import cpu
from embank.kernels.precisions import BITS, FP8, FP16, HEADER, PRECISIONS, has_codes, row_bytes
from embank.stores.metadata import InitSpec, chunks
from embank.table import DTYPES
from embank.tables.row_source import RowSource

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
    code = code_of(precision)
    values = values.detach().to("cpu", values.dtype if values.dtype in DTYPES else torch.float32)
    values, rows = values.resolve_neg().contiguous(), out
    if rows is None or not rows.is_cpu:
        rows = torch.empty(len(values), row_bytes(values.shape[1], code), dtype=torch.uint8, device="cpu")
    if cpu.encode_rows(values, code, rows):
        first, end = 0, len(values)
        while end - first > 1:  # the kernel only counts refusals, which is faster
            middle = (first + end) // 2
            first, end = (first, middle) if cpu.encode_rows(values[first:middle], code, rows) else (middle, end)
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


class QuantizedRows(RowSource):
    """A float table's rows, encoded as they are read.

    Args:
        kept: Picks some of the rows, in order.
        used: A flag for each row. Those without it are zeros.
        observe: Is shown each chunk, before and after it is encoded.
    """

    def __init__(
        self,
        weight: Tensor | RowSource,
        precision: str,
        table: str,
        kept: Tensor | None = None,
        used: Tensor | None = None,
        observe: Callable[[Tensor, Tensor], None] | None = None,
    ) -> None:
        super().__init__((len(weight if kept is None else kept), width_of(weight.shape[1], precision)), torch.uint8)
        self._weight, self._precision, self._table, self._kept, self._observe = weight, precision, table, kept, observe
        self._used = None if used is None else used.cpu()

    @property
    def start(self) -> InitSpec | float | None:
        start = self._weight.start if isinstance(self._weight, RowSource) and self._kept is None else None
        return start if start is None or self._used is None else InitSpec.zeros(self._weight.shape[1])

    def read(self, rows: np.ndarray) -> np.ndarray:
        in_order = rows[-1] - rows[0] + 1 == len(rows)
        return self._encode(slice(int(rows[0]), int(rows[-1]) + 1) if in_order else torch.from_numpy(rows)).numpy()

    def copy_into(self, tensor: Tensor) -> None:
        for span in self._spans(len(self)):  # straight into the tensor, which spares a copy
            self._encode(span, tensor[span])

    def _encode(self, rows: slice | Tensor, out: Tensor | None = None) -> Tensor:
        rows = rows if self._kept is None else self._kept[rows]
        values, ids = self._weight[rows], range(rows.start, rows.stop) if isinstance(rows, slice) else rows
        if self._used is not None and not (used := self._used[rows]).all():
            values = values.index_fill(0, (~used).nonzero()[:, 0].to(values.device), 0)
        out = encode(values, self._precision, self._table, ids, out)
        if self._observe:
            self._observe(values, out)
        return out

    def _written(self) -> Iterator[np.ndarray]:
        if self._used is not None:
            return (np.flatnonzero(self._used[span].numpy()) + span.start for span in self._spans(len(self)))
        assert isinstance(self._weight, RowSource)
        return self._weight.written_rows()

    def _spans(self, count: int) -> Iterator[slice]:
        # Rows from a store are copied several times on their way, so their chunks are small enough to stay in cache.
        return chunks(count, (4 if isinstance(self._weight, Tensor) else 32) * self._weight.shape[1])


class InitialRows(RowSource):
    """Quantized rows of which none was written yet: those that `init` gives, or else zeros."""

    def __init__(self, rows: int, dim: int, precision: str, init: InitSpec | None = None) -> None:
        super().__init__((rows, width_of(dim, precision)), torch.uint8)
        self._precision, self._init = precision, init or InitSpec.zeros(dim)

    @property
    def start(self) -> InitSpec:
        return self._init

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self._init.quantized(rows, self._precision)
