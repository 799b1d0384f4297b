"""`embank.quantize`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from embank.engine.stored_column import LazyColumn
from embank.errors import ConfigError, UsageError
from embank.kernels.arrays import NO_ROW
from embank.modules.bags import EmbeddingBags
from embank.serving.bags import Device, OutOfRange, QuantizedBags, settings_with
from embank.serving.codec import Ids, chunks, encode, width_of
from embank.serving.reader import QuantizedReader, Settings
from embank.serving.rows import QuantizedRows
from embank.serving.table import QuantizedTable, checked_ids
from embank.table import Table

Precision = str | Mapping[str, str]


def quantize(
    bags: EmbeddingBags,
    precision: Precision,
    *,
    keep: Mapping[str, Ids] | None = None,
    device: Device = None,
    out_of_range: OutOfRange | None = None,
    output_dtype: torch.dtype | None = None,
) -> QuantizedBags:
    """A copy of `bags` for inference. Besides the copy, it needs memory for one chunk of rows.

    Args:
        precision: "fp32", "fp16", "bf16", "fp8", "int8", "int4" or "int2", or a dict that has one for each table.
        keep: For tables to prune, the ids whose rows stay. The other ids read zeros.
        device: By default that of `bags`, as are `out_of_range` and `output_dtype`.

    Raises:
        RangeError: A row has NaN, or values that its precision cannot hold.
    """
    if not isinstance(bags, EmbeddingBags):
        raise ConfigError(f"expected an EmbeddingBags or Embeddings, not {type(bags).__name__}")
    if bags.device.type == "meta":
        raise UsageError("these tables are on the meta device, so they have no rows")
    source, precisions = bags._reader, precisions_of(bags.tables, precision)
    settings = Settings(source.strict, source.output_dtype, source.schema.joined)
    settings, keep = settings_with(settings, out_of_range, output_dtype), {} if keep is None else keep
    _check_names("keep", keep, bags.tables)
    kept = [checked_ids(t, keep[t.name], torch.device("cpu")).unique() if t.name in keep else None for t in bags.tables]
    blanks = [_blank(*arguments) for arguments in zip(bags.tables, precisions, kept, strict=True)]
    rows = QuantizedRows.empty_like(blanks, bags.device if device is None else torch.device(device))
    for stored, weight, ids in zip(rows.stored, bags.state_dict().values(), kept, strict=True):
        for place, chunk_ids, values in source_chunks(weight, ids):
            encode(values, stored.precision, stored.table.name, chunk_ids, stored.rows[place])
        if stored.remap is not None and ids is not None:
            stored.remap.fill_(NO_ROW)[ids] = torch.arange(len(ids), dtype=torch.int32, device=rows.device)
    return QuantizedBags._over(QuantizedReader(rows, settings))


def source_chunks(weight: Tensor | LazyColumn, kept: Tensor | None) -> Iterator[tuple[slice, Ids, Tensor]]:
    """A table in chunks: where each goes among the stored rows, its ids, and its values."""
    for place in chunks(len(weight if kept is None else kept), weight.shape[1]):
        if kept is None:
            yield place, range(place.start, place.stop), weight[place]
        else:
            yield place, kept[place], weight[kept[place]]


def precisions_of(tables: Sequence[Table], precision: Precision) -> list[str]:
    if not isinstance(precision, Mapping):
        return [precision] * len(tables)
    _check_names("precision", precision, tables)
    if missing := [table.name for table in tables if table.name not in precision]:
        raise ConfigError(f"precision lacks the tables {missing}")
    return [precision[table.name] for table in tables]


def _check_names(option: str, given: Any, tables: Sequence[Table]) -> None:
    names = [table.name for table in tables]
    if not isinstance(given, Mapping):
        raise ConfigError(f"{option} must be a dict by table, not {type(given).__name__}")
    if unknown := [name for name in given if name not in names]:
        raise ConfigError(f"{option} names {unknown}, but the tables are {names}")


def _blank(table: Table, precision: str, kept: Tensor | None) -> QuantizedTable:
    shape = table.rows if kept is None else len(kept), width_of(table.dim, precision)
    remap = None if kept is None else torch.empty(table.rows, dtype=torch.int32, device="meta")
    return QuantizedTable(table, precision, torch.empty(shape, dtype=torch.uint8, device="meta"), remap)
