"""Gathers and scatters rows of bytes, without the GIL."""

import numpy as np

from embank.kernels.cpu.jit import entry, helper
from embank.kernels.cpu.raw import copy, inside, least, pointer
from embank.kernels.cpu.simd import prefetch

_AHEAD = 8  # rows to prefetch
_LINE, _HEAD = 64, 512  # past a row's first bytes, the hardware prefetches by itself


def copy_rows(
    target: np.ndarray, target_rows: np.ndarray | None, source: np.ndarray, source_rows: np.ndarray | None
) -> None:
    """`target[target_rows] = source[source_rows]`, for as many bytes as the narrower has.

    Both are uint8 matrices whose rows are contiguous, at any stride. None stands for 0, 1, 2 and so on. A pair with
    a negative row is skipped.
    """
    if target_rows is not None:
        target_rows = np.ascontiguousarray(target_rows, np.int64)
    if source_rows is not None:
        source_rows = np.ascontiguousarray(source_rows, np.int64)
    count = len(source_rows if source_rows is not None else target_rows if target_rows is not None else source)
    if target_rows is not None and len(target_rows) != count:
        raise IndexError(f"cannot copy {count} rows to {len(target_rows)} places")
    width = min(target.shape[1], source.shape[1])
    if count and entry(_copy_all)(*_side(target, target_rows), *_side(source, source_rows), count, width):
        raise IndexError("a row to copy lies outside its matrix")


def _side(matrix: np.ndarray, rows: np.ndarray | None) -> tuple[int, int, int, int]:
    return matrix.ctypes.data, matrix.strides[0], len(matrix), 0 if rows is None else rows.ctypes.data


@helper
def _row(rows: int, at: int) -> int:
    return pointer(rows, np.int64)[at] if rows else at


@helper
def _ask_for(matrix: int, stride: int, rows: int, at: int, width: int) -> None:
    if rows and _row(rows, at) >= 0:
        start = matrix + _row(rows, at) * stride
        for line in range(start & -_LINE, start + least(width, _HEAD), _LINE):
            prefetch(line, _LINE)


def _copy_all(
    target: int,
    target_stride: int,
    target_size: int,
    target_rows: int,
    source: int,
    source_stride: int,
    source_size: int,
    source_rows: int,
    count: int,
    width: int,
) -> int:
    for at in range(count):
        later = least(at + _AHEAD, count - 1)
        _ask_for(target, target_stride, target_rows, later, width)
        _ask_for(source, source_stride, source_rows, later, width)
        to, of = _row(target_rows, at), _row(source_rows, at)
        if inside(to, target_size) and inside(of, source_size):
            copy(target + to * target_stride, source + of * source_stride, width)
        elif to >= 0 and of >= 0:
            return 1
    return 0
