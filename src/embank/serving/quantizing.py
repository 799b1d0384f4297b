"""`embank.quantize`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from embank.engine.inputs import checked_ids
from embank.engine.memory import check_has_rows
from embank.errors import ConfigError, UsageError
from embank.ids import Finder, Hashed
from embank.modules.bags import EmbeddingBags
from embank.serving.bags import Device, OutOfRange, QuantizedBags, settings_with
from embank.serving.codec import Ids
from embank.serving.lazy import Encoded
from embank.serving.placing import place
from embank.serving.prefetcher import Offloading, Prefetcher
from embank.serving.reader import QuantizedReader, Settings
from embank.serving.table import QuantizedTable, owned, remap_of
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
        keep: For tables to prune, the ids whose rows stay. The other ids read zeros. Not for tables with `ids=`.
        device: By default that of `bags`, as are `out_of_range` and `output_dtype`.
        prefetcher: Its store gets the tables in `offload`, or all, and they take no memory. Of a table that was
            trained in a store, it gets only the written rows and the recipe for the others.

    Raises:
        RangeError: A row has NaN, or values that its precision cannot hold.
    """
    if not isinstance(bags, EmbeddingBags):
        raise ConfigError(f"expected an EmbeddingBags or Embeddings, not {type(bags).__name__}")
    if bags.engine.sharding:
        raise UsageError(
            "each rank has only a part of these tables: load their checkpoint into an EmbeddingBags and quantize "
            "that, or publish them to a Replica"
        )
    check_has_rows(bags.device)
    precisions = precisions_of(bags.tables, precision)
    settings, keep = settings_with(Settings.of(bags.reader), out_of_range, output_dtype), {} if keep is None else keep
    _check_names("keep", keep, bags.tables)
    offloading = Offloading().extended(bags.tables, prefetcher, offload)
    with bags.engine.lock:
        bags.engine.rows.check_maps()
        state, maps = bags.state_dict(), bags.engine.rows.maps
        sources = [
            _source(table, precisions[index], state[key], keep, maps.get(index))
            for index, (table, key) in enumerate(zip(bags.tables, bags.state_keys(), strict=True))
        ]
    rows = place(sources, bags.device if device is None else torch.device(device), offloading)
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


def _source(
    table: Table, precision: str, weight: Any, keep: Mapping[str, Ids], finder: Finder | None
) -> QuantizedTable:
    if table.name in keep:
        if table.ids:
            raise ConfigError(f"keep cannot prune table {table.name!r}: its {table.ids.kind} id map chooses the rows")
        kept = checked_ids(table, keep[table.name], table.rows, torch.device("cpu")).unique()
        remap = remap_of(table.rows, kept, torch.arange(len(kept), device="cpu"))
        return QuantizedTable(table, precision, Encoded(weight, precision, table.name, kept), remap)
    if finder is None or isinstance(table.ids, Hashed):
        return QuantizedTable(table, precision, Encoded(weight, precision, table.name))
    ids, used = finder.owners(latest=True)
    return owned(table, precision, Encoded(weight, precision, table.name, used=used), ids, used)
