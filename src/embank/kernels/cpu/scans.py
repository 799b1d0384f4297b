"""The kernels that go through consecutive rows: inner products with a few queries, and decoding."""

from functools import cache

import numpy as np
from torch import Tensor

from embank._util.threads import thread_count
from embank.kernels.cpu.intrinsics import invoke, least, parallel_for, pointer
from embank.kernels.cpu.jit import address_of, entry, helper
from embank.kernels.cpu.lookup import copy_tasks
from embank.kernels.cpu.quantized import add_codes, put_codes
from embank.kernels.cpu.simd import clear, dot, new_row, prefetch
from embank.kernels.precisions import BITS, FP32, row_bytes

_AHEAD = 2048  # bytes to prefetch


def inner_products(rows: Tensor, queries: Tensor, out: Tensor) -> None:
    """Writes `rows @ queries.T` to `out`. All are contiguous float32 matrices. For few queries, BLAS is far slower."""
    _scan(_products_kernel(rows.shape[1]), rows, out, queries.data_ptr(), len(queries))


def decode_rows(rows: Tensor, precision: int, out: Tensor) -> None:
    """Writes the values of rows of codes to the float32 matrix `out`. Both are contiguous."""
    _scan(_decode_kernel(out.shape[1], precision), rows, out)


@cache
def _products_kernel(dim: int) -> int:
    size = 4 * dim

    def products(rows: int, out: int, queries: int, count: int, first: int, end: int) -> int:
        for row in range(first, end):
            prefetch(rows + row * size + _AHEAD, size)
            for query in range(count):
                score = dot(dim, queries + query * size, rows + row * size, FP32)
                pointer(out, np.float32)[row * count + query] = score
        return 0

    return address_of(products, dim)


@cache
def _decode_kernel(dim: int, precision: int) -> int:
    size, bits = row_bytes(dim, precision), BITS[precision]

    def decode(rows: int, out: int, _: int, __: int, first: int, end: int) -> int:
        values, one = new_row(dim), np.float32(1)
        for row in range(first, end):
            clear(values)
            put_codes(values, add_codes(values, rows + row * size, bits, one), bits, out + row * 4 * dim, FP32, one)
        return 0

    return address_of(decode, dim, precision)


def _scan(kernel: int, rows: Tensor, out: Tensor, queries: int = 0, count: int = 0) -> None:
    size = rows.shape[1] * rows.itemsize + out.shape[1] * out.itemsize
    entry(_run)(kernel, rows.data_ptr(), out.data_ptr(), queries, count, len(rows), size, thread_count())


def _run(kernel: int, rows: int, out: int, queries: int, count: int, length: int, size: int, threads: int) -> int:
    tasks = copy_tasks(length, size, threads)
    arguments = (length // tasks + 1, length, kernel, rows, out, queries, count)
    return parallel_for(least(threads, tasks), tasks, _run_share, arguments)


@helper
def _run_share(task: int, share: int, length: int, kernel: int, rows: int, out: int, queries: int, count: int) -> int:
    return invoke(kernel, (rows, out, queries, count, task * share, least((task + 1) * share, length)))
