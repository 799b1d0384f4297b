"""Writes to an inference adapter's rows. Each call is checked whole, and a lookup sees all of it or none."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from embank.batch import as_indices
from embank.compat.fbgemm.encoded import padded, unpadded
from embank.errors import BatchError, ConfigError
from embank.kernels.precisions import HEADER, has_codes
from embank.serving import QuantizedBags, QuantizedTable
from embank.serving.codec import check_finite, code_of
from embank.serving.table import tables_in
from embank.tables.inputs import checked_ids, last_values

_CPU = torch.device("cpu")


def by_row(bags: QuantizedBags, updates: Iterable[tuple[int, Any, Tensor]], alignment: int) -> None:
    """Each update is a table, numbers of its stored rows, and their bytes."""
    with bags.engine.lock:
        own, found = tables_in(bags.engine.tables), defaultdict(list)
        for table, rows, values in updates:
            stored = _table(own, table)
            if len(rows := as_indices("update_row_indices", rows).to(_CPU, torch.int64)):
                if (bad := (rows < 0) | (rows >= len(stored.rows))).any():
                    size = f"table {stored.table.name!r}, which stores {len(stored.rows)} rows"
                    raise BatchError(f"row {int(rows[bad][0])} is outside {size}")
                values = unpadded(stored, values, len(rows), alignment).cpu()
                check_finite(values, stored.precision, stored.table.name, rows)
                found[int(table)].append((rows, values))
        last = {table: last_values(*map(torch.cat, zip(*parts, strict=True))) for table, parts in found.items()}
        bags.engine.tables.replace_rows([last])


def by_id(bags: QuantizedBags, tables: Any, ids: Any, values: Tensor, alignment: int) -> None:
    """`values` has the padded bytes of id `ids[i]` of table `tables[i]`, one after another. Pruned ids are passed."""
    tables, ids = (as_indices("the indices", one).to(_CPU, torch.int64) for one in (tables, ids))
    widths = torch.zeros(len(bags.tables), dtype=torch.int64, device=_CPU)
    served = tables_in(bags.engine.tables)
    stored = {table: _table(served, table) for table in tables.unique().tolist()}
    for table, one in stored.items():
        widths[table] = padded(one.rows.shape[1], alignment)
    if len(tables) != len(ids) or values.shape != (size := int(widths[tables].sum()),):
        raise BatchError(f"{len(tables)} table indices need as many row indices, and all their rows' bytes in 1-D")
    starts, updates = widths[tables].cumsum(0) - widths[tables], []
    for table, one in stored.items():
        rows = checked_ids(one.table, ids[own := tables == table], _CPU, one.remap is not None)
        rows = rows if one.remap is None else one.remap[rows.to(one.remap.device)].cpu()
        windows = values.cpu()[:size].unfold(0, one.rows.shape[1], 1)
        updates.append((table, rows[rows >= 0], windows[starts[own][rows >= 0]]))
    by_row(bags, updates, alignment)


def check_pairs(bags: QuantizedBags, pairs: Sequence[tuple[Tensor, Tensor | None]]) -> None:
    """Refuses codes and headers that are not these tables', or would be served as NaN or infinity."""
    if len(pairs) != len(bags.tables):
        raise ConfigError(f"there are weights for {len(pairs)} tables, and the module has {len(bags.tables)}")
    for stored, (codes, header) in zip(tables_in(bags.engine.tables), pairs, strict=True):
        (count, width), name = stored.rows.shape, stored.table.name
        wanted = (
            [(count, width - HEADER), (count, HEADER)] if has_codes(code_of(stored.precision)) else [(count, width)]
        )
        parts = [codes] if header is None else [codes, header]
        if [tuple(part.shape) for part in parts] != wanted or any(part.dtype != torch.uint8 for part in parts):
            found = [(part.dtype, tuple(part.shape)) for part in parts]
            raise ConfigError(f"the {stored.precision} table {name!r} needs uint8 of shapes {wanted}, not {found}")
        if not codes.is_meta:
            check_finite(parts[-1], stored.precision, name, range(count))


def _table(tables: Sequence[QuantizedTable], table: int) -> QuantizedTable:
    if not 0 <= table < len(tables):
        raise BatchError(f"there is no table {table}: the module has {len(tables)}")
    return tables[table]
