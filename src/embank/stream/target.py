"""A replica's tables: making them, and writing blocks to them."""

import torch

from embank.errors import StreamError
from embank.serving.reader import QuantizedReader, Settings
from embank.serving.rows import QuantizedRows
from embank.serving.table import QuantizedTable
from embank.stream.description import Description
from embank.stream.message import Block
from embank.table import Table


def blank(description: Description, device: torch.device, settings: Settings) -> QuantizedReader:
    """Tables that are ready for a snapshot's rows."""
    import numpy as np

    from embank.serving.codec import encode
    from embank.stores.recipes import Recipes
    from embank.table import DTYPES

    blanks = [
        QuantizedTable(
            Table(t.name, t.rows, t.dim, features=t.features),
            t.precision,
            torch.empty(t.rows, t.width, dtype=torch.uint8, device="meta"),
        )
        for t in description.tables
    ]
    rows = QuantizedRows.empty_like(blanks, device)
    for t, one in zip(description.tables, rows.stored, strict=True):
        if t.start:
            ids = np.arange(t.rows)
            encode(
                torch.from_numpy(Recipes([t.start]).weights(0 * ids, ids)).view(DTYPES[t.start.dtype]),
                t.precision,
                t.name,
                range(t.rows),
                one.rows,
            )
    return QuantizedReader(rows, settings)


def successor(reader: QuantizedReader, description: Description) -> QuantizedReader:
    """The same, to take the place of `reader`. Rows and precisions may differ, but a caller's batches must fit both."""
    own = [(table.name, table.dim, list(table.poolings.items())) for table in reader.rows.tables]
    new = [(table.name, table.dim, list(table.features.items())) for table in description.tables]
    if (own, reader.settings.joined) != (new, description.settings.joined):
        raise StreamError("the log now has other tables, features or dims than this replica: start a new Replica")
    return blank(description, reader.rows.device, reader.settings)


def write(reader: QuantizedReader, blocks: list[Block]) -> None:
    """A lookup sees all of the blocks, or none."""
    from embank.kernels.cpu.copying import copy_rows

    stored = reader.rows.stored
    with reader.writing():
        for block in blocks:
            copy_rows(stored[block.table].rows.numpy(), block.rows, block.values, None)
