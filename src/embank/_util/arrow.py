"""Columns of Arrow, pandas and other data frames. PyArrow is optional, so it is imported only when one is given."""

import math
from typing import Any

import numpy as np

from embank.errors import BatchError, ConfigError


def pyarrow() -> Any:
    try:
        import pyarrow
    except ImportError as error:
        raise ConfigError("reading Arrow data or a DataFrame needs PyArrow: pip install pyarrow") from error
    return pyarrow


def is_arrow(values: Any) -> bool:
    """Whether it offers itself as Arrow data, as a Polars or pandas column does too."""
    return hasattr(values, "__arrow_c_array__") or hasattr(values, "__arrow_c_stream__")


def as_arrow(what: str, values: Any) -> Any:
    """One Arrow array without a dictionary, in which pandas' NaN is null."""
    pa = pyarrow()
    try:
        if not isinstance(values, pa.Array | pa.ChunkedArray):
            is_stream = hasattr(values, "__arrow_c_stream__") and not hasattr(values, "iloc")
            values = pa.chunked_array(values) if is_stream else pa.array(values, from_pandas=True)
        kind = values.type.value_type if (is_coded := pa.types.is_dictionary(values.type)) else values.type
        if kind in (pa.string_view(), pa.binary_view()):  # Polars' own, for which few of Arrow's functions work
            kind = pa.large_string() if kind == pa.string_view() else pa.large_binary()
            values = values.cast(pa.dictionary(values.type.index_type, kind) if is_coded else kind)
        if is_coded:
            values = values.cast(kind)
        if isinstance(values, pa.ChunkedArray):
            values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise BatchError(f"{what} cannot be read as one Arrow column: {error}") from error
    return values


def column_names(frame: Any) -> list[Any]:
    names = getattr(frame, "column_names", None)
    if names is None and (names := getattr(frame, "columns", None)) is None:
        raise BatchError(f"expected an Arrow table, a record batch or a DataFrame, not {type(frame).__name__}")
    return list(names)


def flattened(what: str, column: Any) -> tuple[Any, np.ndarray]:
    """All values of a column, nulls too, and how many each row has: one, or its list's length, or 0 for a null list."""
    column = as_arrow(what, column)
    if not hasattr(column, "value_lengths") or pyarrow().types.is_map(column.type):
        return column, np.ones(len(column), np.int64)
    return as_arrow(what, column.flatten()), column.value_lengths().fill_null(0).to_numpy().astype(np.int64)


def is_present(values: Any) -> np.ndarray:
    """Which values of an Arrow array are neither null nor NaN."""
    return ~values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)


def whole_numbers(what: str, values: np.ndarray) -> np.ndarray:
    """Floats as int64, since pandas makes floats of integers that have gaps."""
    limit = math.ldexp(1, min(np.finfo(values.dtype).nmant + 1, 63))
    if (bad := (np.abs(values) >= limit) | (values != np.floor(values))).any():
        raise BatchError(
            f"{values[bad][0]} in {what} is no integer, or too large for {values.dtype} to have kept its digits: read "
            "the column as integers or as text"
        )
    return values.astype(np.int64)
