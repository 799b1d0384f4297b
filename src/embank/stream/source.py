"""Reads a trainer's rows, wherever they live, into the parts of deltas and snapshots.

It runs beside the trainer, so it uses none of torch's parallel CPU operators, which would start a second thread team.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from embank.engine.engine import Engine
from embank.engine.stored_column import StoredColumn
from embank.kernels import cpu
from embank.serving.codec import encode
from embank.serving.reader import Settings
from embank.stream import message
from embank.stream.message import ALIGN, BlockShape, Label, Message, MessageKind, PublishSequence
from embank.stream.metadata import Description, StreamedTable

RowList = np.ndarray | range

_READ_BYTES = 512 << 10  # rows are encoded while they are still in the core's cache


class _Piece(NamedTuple):
    shape: BlockShape
    rows: RowList
    owners: np.ndarray | None = None
    deletes: np.ndarray | None = None

    @property
    def size(self) -> int:
        return self.shape.upserts * (self.shape.width + 16) + 8 * self.shape.deletes + 4 * ALIGN


class Source:
    """The tables for one run. It holds on to their memory, so a scan is safe even while they move."""

    def __init__(self, engine: Engine, precisions: Sequence[str]) -> None:
        (rows := engine.rows).check_maps()
        self._storage, self._pinned, self._stored, self._device = rows.storage, rows.pinned, rows.stored, rows.device
        self._weights = [rows.at_rest(table) for table in range(len(rows.tables))]
        self._maps, self._tables = dict(rows.maps), list[StreamedTable]()
        sharding = engine.sharding
        self._numberings = [table.numbering for table in rows.tables]
        # Where each table that has rows here starts in the whole one.
        self._firsts = dict.fromkeys(range(len(rows.tables)), 0)
        if sharding:
            self._firsts = {table: sharding.splits[table].rows(shard).start for table, shard in sharding.shards.items()}
        for table, precision, weight in zip(engine.whole_tables, precisions, self._weights, strict=True):
            ids = table.ids.describe(table.rows) if table.ids else None
            own = StreamedTable(table.name, table.rows, table.dim, table.poolings, precision, ids=ids)
            if isinstance(weight, StoredColumn) and not own.has_row_ids:  # a row with an owner has to be sent anyway
                own = own._replace(start=weight.entry.init._replace(first_id=0, id_step=1))
            self._tables.append(own)
        self._description = Description(self._tables, Settings.of(engine), sharding.ranks.size if sharding else 1)

    def delta(
        self, label: Label, changed: Mapping[int, RowList], extra: np.ndarray, sequence: PublishSequence | None
    ) -> Iterator[np.ndarray]:
        """The messages of a delta, made as they are asked for. No row may change until the last one is made."""
        return self._parts(label, extra, changed, sequence.encode() if sequence else {})

    def snapshot(self, label: Label) -> Iterator[np.ndarray]:
        """The messages of a snapshot, made as they are asked for.

        No row may change during this call. Rows may change while messages are made, as later deltas put them right.
        """
        written = self._storage.all_written() if self._storage and any(t.start for t in self._tables) else {}
        rows = {n: written[n] if self._tables[n].start else range(len(self._weights[n])) for n in self._firsts}
        return self._parts(label, self._description.encode(), rows, {})

    def _parts(
        self, label: Label, metadata: np.ndarray, rows: Mapping[int, RowList], more: dict[str, Any]
    ) -> Iterator[np.ndarray]:
        part, limit, make = 0, message.PART_BYTES, partial(self._part, label, more)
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
        for table, listed in rows.items():
            width, first, (first_id, id_step) = (
                self._tables[table].width,
                self._firsts.get(table, 0),
                self._numberings[table],
            )
            step = max(1, message.PART_BYTES // (width + 16))
            for start in range(0, len(listed), step):
                own = listed[start : start + step]
                if not self._tables[table].has_row_ids:
                    yield _Piece(
                        BlockShape(table, len(own), width, first + own.start if isinstance(own, range) else None), own
                    )
                    continue
                own = np.arange(own.start, own.stop) if isinstance(own, range) else own
                ids, used = (array.cpu().numpy() for array in self._maps[table].owners(own))
                kept, freed = own[used], own[~used] if with_deletes else own[:0]
                shape = BlockShape(table, len(kept), width, None, True, len(freed))
                yield _Piece(shape, kept, first_id + id_step * ids[used], first + freed)

    def _part(
        self, label: Label, more: dict[str, Any], part: int, last: bool, metadata: np.ndarray, pieces: list[_Piece]
    ) -> np.ndarray:
        draft = Message.allocate(label, part, last, len(metadata), [piece.shape for piece in pieces], **more)
        draft.metadata[:] = metadata
        for piece, block in zip(pieces, draft.blocks, strict=True):
            own = block.rows - self._firsts[block.table] if isinstance(piece.rows, range) else piece.rows
            if piece.shape.first is None:
                np.add(own, self._firsts[block.table], out=block.rows)
            if block.row_ids is not None:
                block.row_ids[:], block.deletes[:] = piece.owners, piece.deletes
            self._encode(block.table, own, block.values)
        return draft.encode()

    def _encode(self, number: int, rows: np.ndarray, out: np.ndarray) -> None:
        table, weight = self._tables[number], self._weights[number]
        in_reach = self._device.type == "cpu" and number not in self._stored | self._pinned
        step = (_READ_BYTES if in_reach else 32 * _READ_BYTES) // (table.dim * weight.dtype.itemsize)
        for start in range(0, len(rows), step):
            own = rows[start : start + step]
            encode(
                self._read(number, own),
                table.precision,
                table.name,
                torch.from_numpy(own + self._firsts[number]),
                torch.from_numpy(out[start : start + step]),
            )

    def _read(self, table: int, rows: np.ndarray) -> Tensor:
        weight, storage = self._weights[table], self._storage
        if isinstance(weight, StoredColumn):
            with weight.storage.steady():
                return weight[torch.from_numpy(rows)]
        if weight.is_cuda:
            there = weight.index_select(0, torch.from_numpy(rows).to(weight.device))
            return torch.empty(there.shape, dtype=there.dtype, device="cpu", pin_memory=True).copy_(there)
        if storage and table in self._pinned:
            with storage.steady(), storage.exposed(table, torch.from_numpy(rows).to(self._device), changing=False):
                return _gather(weight, rows)
        return _gather(weight, rows)


def _gather(weight: Tensor, rows: np.ndarray) -> Tensor:
    source = weight.view(torch.uint8).numpy()
    cpu.copy_rows(out := np.empty((len(rows), source.shape[1]), np.uint8), None, source, rows)
    return torch.from_numpy(out).view(weight.dtype)
