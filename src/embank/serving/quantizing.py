"""`embank.quantize`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from embank.errors import ConfigError, UsageError
from embank.kernels.arrays import NO_ROW
from embank.modules.bags import EmbeddingBags
from embank.serving.bags import Device, OutOfRange, QuantizedBags, settings_with
from embank.serving.codec import Ids
from embank.serving.lazy import Encoded
from embank.serving.placing import place
from embank.serving.prefetcher import Placement, Prefetcher
from embank.serving.reader import QuantizedReader, Settings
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
    prefetcher: Prefetcher | None = None,
    offload: Iterable[str] | None = None,
) -> QuantizedBags:
    """A copy of `bags` for inference. Besides the copy, it needs memory for one chunk of rows.

    Args:
        precision: "fp32", "fp16", "bf16", "fp8", "int8", "int4" or "int2", or a dict that has one for each table.
        keep: For tables to prune, the ids whose rows stay. The other ids read zeros.
        device: By default that of `bags`, as are `out_of_range` and `output_dtype`.
        prefetcher: Its store gets the tables in `offload`, or all, and they take no memory. Of a table that was
            trained in a store, it gets only the written rows and the recipe for the others.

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
    placement = Placement().extended(bags.tables, prefetcher, offload)
    sources = [
        QuantizedTable(table, one, Encoded(weight, one, table.name, ids), _remap(table, ids))
        for table, one, weight, ids in zip(bags.tables, precisions, bags.state_dict().values(), kept, strict=True)
    ]
    rows = place(sources, bags.device if device is None else torch.device(device), placement)
    return QuantizedBags._over(QuantizedReader(rows, settings))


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


def _remap(table: Table, kept: Tensor | None) -> Tensor | None:
    if kept is None:
        return None
    remap = torch.full((table.rows,), NO_ROW, dtype=torch.int32, device="cpu")
    remap[kept] = torch.arange(len(kept), dtype=torch.int32, device="cpu")
    return remap
