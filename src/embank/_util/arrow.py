"""Columns of Arrow, pandas and other data frames. PyArrow is optional, so it is imported only when one is given."""

from typing import Any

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
        if pa.types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        if isinstance(values, pa.ChunkedArray):
            values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise BatchError(f"{what} cannot be read as one Arrow column: {error}") from error
    return values
