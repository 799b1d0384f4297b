"""Reads a trainer's rows, wherever they live, into the parts of deltas and snapshots.

It runs beside the trainer, so it uses none of torch's parallel CPU operators, which would start a second thread team.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from embank.serving.codec import encode
from embank.stream import message
from embank.stream.message import ALIGN, BlockShape, Label, Message, MessageKind, PublishSequence
from embank.stream.metadata import Description, StreamedTable
from embank.tables.storage import Location
from embank.tables.table_set import TableSet

RowList = np.ndarray | range

_READ_BYTES = 512 << 10  # rows are encoded while they are still in the core's cache


class _Piece(NamedTuple):
    """A block that is not yet encoded. `rows` are numbered within this rank's shard."""

    shape: BlockShape
    rows: np.ndarray
    row_ids: np.ndarray | None = None
    deletes: np.ndarray | None = None

    @property
    def size(self) -> int:
        return self.shape.upserts * (self.shape.width + 16) + 8 * self.shape.deletes + 4 * ALIGN


class Source:
    """The tables for one run. It holds on to their memory, so a scan is safe even while they move."""

    def __init__(self, tables: TableSet, precisions: Sequence[str]) -> None:
        tables.check_usable()
        self._own, self._tables, sharding = tables, list[StreamedTable](), tables.sharding
        # Where each table that has rows here starts in the whole one.
        self._firsts = dict.fromkeys(range(len(tables.declared)), 0)
        if sharding:
            shards = {table: shard for table, shard in sharding.shards.items() if table not in sharding.copies}
            self._firsts = {table: sharding.specs[table].rows(shard).start for table, shard in shards.items()}
        for number, (table, precision) in enumerate(zip(tables.whole_tables, precisions, strict=True)):
            ids, storage = table.ids.describe(table.rows) if table.ids else None, tables.storage(number)
            streamed = StreamedTable(
                table.name, table.rows, table.dim, table.poolings, precision, ids=ids, padding_id=table.padding_id
            )
            if storage.location is Location.STORE and not streamed.has_row_ids:  # a row with an id is sent anyway
                streamed = streamed._replace(start=storage.in_store.stored.init._replace(first_id=0, id_step=1))
            self._tables.append(streamed)
        self._description = Description(
            self._tables, tables.whole_settings, sharding.communicator.size if sharding else 1
        )

    def snapshot(self, label: Label) -> Iterator[np.ndarray]:
        """The messages of a snapshot, made as they are asked for.

        No row may change during this call. Rows may change while messages are made, as later deltas put them right.
        """
        written = self._own.written_rows() if any(t.start for t in self._tables) else {}
        rows = {n: written[n] if self._tables[n].start else range(self._own.declared[n].rows) for n in self._firsts}
        return self.parts(label, self._description.encode(), rows)

    def parts(
        self, label: Label, metadata: np.ndarray, rows: Mapping[int, RowList], sequence: PublishSequence | None = None
    ) -> Iterator[np.ndarray]:
        """The messages that hold these rows, made on demand. For a delta, no row may change until the last one."""
        make = partial(self._part, label, sequence.encode() if sequence else {})
        part, limit = 0, message.PART_BYTES
        while len(metadata) > limit:
            yield make(part, False, metadata[:limit], [])
            part, metadata = part + 1, metadata[limit:]
        pieces, size = list[_Piece](), len(metadata)
        for piece in self._pieces(rows, label.kind == MessageKind.DELTA):
            if size and size + piece.size > limit:
                yield make(part, False, metadata, pieces)
                part, metadata, pieces, size = part + 1, metadata[:0], [], 0
            pieces.append(piece)
            size += piece.size
        yield make(part, True, metadata, pieces)

    def _pieces(self, rows: Mapping[int, RowList], with_deletes: bool) -> Iterator[_Piece]:
        for table in filter(self._firsts.__contains__, rows):
            listed, width, first = rows[table], self._tables[table].width, self._firsts[table]
            step = max(1, message.PART_BYTES // (width + 16))
            for start in range(0, len(listed), step):
                own, first_row = listed[start : start + step], None
                if isinstance(own, range):
                    first_row, own = first + own.start, np.arange(own.start, own.stop)
                if self._tables[table].has_row_ids and (index := self._own.index(table)):
                    ids, used = (array.cpu().numpy() for array in index.row_ids(own))
                    kept, freed = own[used], own[~used] if with_deletes else own[:0]
                    first_id, id_step = self._own.declared[table].numbering
                    shape = BlockShape(table, len(kept), width, None, True, len(freed))
                    yield _Piece(shape, kept, first_id + id_step * ids[used], first + freed)
                else:
                    yield _Piece(BlockShape(table, len(own), width, first_row), own)

    def _part(
        self, label: Label, more: dict[str, Any], part: int, last: bool, metadata: np.ndarray, pieces: list[_Piece]
    ) -> np.ndarray:
        draft = Message.allocate(label, part, last, len(metadata), [piece.shape for piece in pieces], **more)
        draft.metadata[:] = metadata
        for piece, block in zip(pieces, draft.blocks, strict=True):
            if piece.shape.first is None:
                np.add(piece.rows, self._firsts[block.table], out=block.rows)
            if block.row_ids is not None:
                block.row_ids[:], block.deletes[:] = piece.row_ids, piece.deletes
            self._encode(block.table, piece.rows, block.values)
        return draft.encode()

    def _encode(self, number: int, rows: np.ndarray, out: np.ndarray) -> None:
        table, storage = self._tables[number], self._own.storage(number)
        dtype, in_reach = storage.weight.dtype, self._own.device.type == "cpu" and storage.location is Location.DEVICE
        step = (_READ_BYTES if in_reach else 32 * _READ_BYTES) // (table.dim * dtype.itemsize)
        for start in range(0, len(rows), step):
            own = rows[start : start + step]
            values = self._own.read_bytes(number, own)
            values = values if values.flags.owndata else values.copy()  # a step may change a view
            ids, encoded = torch.from_numpy(own + self._firsts[number]), torch.from_numpy(out[start : start + step])
            encode(torch.from_numpy(values).view(dtype), table.precision, table.name, ids, encoded)
