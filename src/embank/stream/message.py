"""The binary format of all that a log holds: deltas, snapshots and the commit pointer. docs/formats.md specifies it."""

import json
import re
import struct
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import xxhash

from embank._util.communicator import MAX_RANKS
from embank.errors import StreamError

FORMAT = 1
PART_BYTES = 4 << 20  # what a publisher aims at
MAX_BYTES = 64 << 20
ALIGN = 64

_MAGIC = b"embankS\n"
_SEAL = struct.Struct("<8sQQ")  # magic, format, and the checksum of all that follows
_FIELDS = struct.Struct("<16sQdIBB2xI")  # run, version, time, part, kind, last, and the header's length
_HEADER_AT = _SEAL.size + _FIELDS.size
_LEAST_HEADER = 320 - _HEADER_AT  # gives all commit pointers one size


class DamagedMessageError(StreamError):
    """A message is missing, or is not what its publisher wrote."""


class MessageKind(IntEnum):
    DELTA = 0
    SNAPSHOT = 1
    POINTER = 2


class Label(NamedTuple):
    """The identity of a delta or snapshot, in all its parts. `time` is its step's end, by the trainer's clock."""

    kind: MessageKind
    run: str
    version: int
    time: float = 0.0

    @property
    def partition(self) -> str:
        """The name under which a log groups it: one partition for a run's deltas, and one for each snapshot."""
        return f"{self.run}-{'deltas' if self.kind == MessageKind.DELTA else self.version}"

    def __str__(self) -> str:
        kind = "head" if self.kind == MessageKind.POINTER else self.kind.name.lower()
        return f"{kind} {self.version} of run {self.run[:8]}"


class PublishSequence(NamedTuple):
    """A sharded job's count of its publications, which matches up the ranks' deltas. Other trainers leave it blank."""

    job: str = ""
    number: int = 0

    def encode(self) -> dict[str, Any]:
        """Its field in a delta's header."""
        return {"stamp": [self.job, self.number]}

    @classmethod
    def decode(cls, header: dict[str, Any]) -> "PublishSequence":
        match header.get("stamp", ["", 0]):
            case [str(job), number] if is_count(number):
                return cls(job, number)
        raise DamagedMessageError("its stamp is malformed")


class BlockShape(NamedTuple):
    """The sizes of a `RowBlock`. `width` is in bytes. With `first`, the rows count up from there and are not listed."""

    table: int
    upserts: int
    width: int
    first: int | None = None
    has_row_ids: bool = False
    deletes: int = 0

    def encode(self) -> list[Any]:
        return [self.table, self.upserts, self.width, self.first, self.has_row_ids, self.deletes]

    @classmethod
    def decode(cls, listed: Any) -> "BlockShape":
        table, upserts, width, first, has_row_ids, deletes = listed
        if not all(map(is_count, (table, upserts, width - 1, first or 0, deletes))):
            raise ValueError("its sizes do not add up")
        return cls(table, upserts, width, first, has_row_ids, deletes)


class RowBlock(NamedTuple):
    """Upserts and deletes for one table.

    Attributes:
        rows: int64 [n]. Physical rows, which ascend.
        values: uint8 [n, width]. Their quantized bytes.
        row_ids: int64 [n]. For a `Pruned` or `Dynamic` table, the id that has each row.
        deletes: int64. For such a table, rows that no id has any more.
    """

    table: int
    rows: np.ndarray
    values: np.ndarray
    row_ids: np.ndarray | None
    deletes: np.ndarray


class Message(NamedTuple):
    """One part of a delta or snapshot. Its arrays are views of `data`.

    The `metadata` of all parts, concatenated, is a delta's `Extra` or a snapshot's `Description`.
    """

    label: Label
    part: int
    last: bool
    header: dict[str, Any]
    metadata: np.ndarray
    blocks: list[RowBlock]
    data: np.ndarray

    @classmethod
    def allocate(
        cls, label: Label, part: int, last: bool, metadata_size: int = 0, shapes: Sequence[BlockShape] = (), **more: Any
    ) -> "Message":
        """A message whose metadata and blocks the caller fills in place. `more` has further fields for the header."""
        header = {"note": metadata_size, "blocks": [shape.encode() for shape in shapes], **more}
        text = json.dumps(header, separators=(",", ":")).encode().ljust(_LEAST_HEADER)
        text += b" " * (-(_HEADER_AT + len(text)) % ALIGN)
        fields = _FIELDS.pack(bytes.fromhex(label.run), label.version, label.time, part, label.kind, last, len(text))
        body = _HEADER_AT + len(text)
        data = np.empty(body + sum(map(padded, _sizes(metadata_size, shapes))), np.uint8)
        data.data[_SEAL.size : body] = fields + text
        return cls(label, part, last, header, *_views(data[body:], metadata_size, shapes, clear_padding=True), data)

    def encode(self) -> np.ndarray:
        """Adds the checksum to a message that has been filled in, and returns its bytes."""
        _SEAL.pack_into(self.data.data, 0, _MAGIC, FORMAT, _checksum(self.data))
        return self.data

    @classmethod
    def decode(cls, data: np.ndarray) -> "Message":
        """Checks all that can be checked without knowing the tables."""
        if len(data) < _HEADER_AT or data.data[: len(_MAGIC)] != _MAGIC:
            raise DamagedMessageError("it is not one of embank's messages, or is cut off")
        _, written_format, checksum = _SEAL.unpack_from(data.data)
        if written_format != FORMAT:  # before the checksum, since a later format may change anything else
            raise DamagedMessageError(f"it has format {written_format}, and this embank reads {FORMAT}: upgrade it")
        if checksum != _checksum(data):
            raise DamagedMessageError("its checksum is wrong")
        run, version, time, part, kind, last, header_size = _FIELDS.unpack_from(data.data, _SEAL.size)
        body = _HEADER_AT + header_size
        try:
            header = json.loads(data[_HEADER_AT:body].tobytes())
            metadata_size = header["note"]
            shapes = [BlockShape.decode(listed) for listed in header["blocks"]]
            if not is_count(metadata_size) or body + sum(map(padded, _sizes(metadata_size, shapes))) != len(data):
                raise ValueError("its sizes do not add up")
            label = Label(MessageKind(kind), run.hex(), version, time)
            return cls(label, part, bool(last), header, *_views(data[body:], metadata_size, shapes), data)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise DamagedMessageError(f"it is malformed ({error})") from error


class SequenceRange(NamedTuple):
    """The publish sequence numbers, `first` to `last`, that one rank's log can serve. `ranks` is the job's size."""

    job: str
    ranks: int
    first: int
    last: int


class Servable(NamedTuple):
    """A range of versions that a log can serve: snapshot `base` and the deltas from there on give `first` to `last`."""

    run: str
    base: int
    first: int
    last: int
    sequences: SequenceRange | None = None

    @property
    def snapshot(self) -> Label:
        return Label(MessageKind.SNAPSHOT, self.run, self.base)

    def delta(self, version: int) -> Label:
        return Label(MessageKind.DELTA, self.run, version)

    def extended(self, delta: Label, sequence: PublishSequence | None) -> "Servable":
        """The same with one more delta, if that is of this run."""
        if delta.run != self.run:
            return self
        sequences = self.sequences._replace(last=sequence.number) if self.sequences and sequence else None
        return self._replace(last=delta.version, sequences=sequences)

    def encode(self) -> list[Any]:
        listed: list[Any] = [self.run, self.base, self.first, self.last]
        if sequences := self.sequences:
            listed.append([sequences.job, sequences.ranks, sequences.first, sequences.last])
        return listed

    @classmethod
    def decode(cls, listed: Any) -> "Servable | None":
        match listed:
            case None:
                return None
            case [str(run), base, first, last] if _ascend(base, first, last) and re.fullmatch("[0-9a-f]{32}", run):
                return cls(run, base, first, last)  # the run becomes part of a path
            case [*plain, [str(job), ranks, first, last]] if _ascend(first, last) and _ascend(1, ranks, MAX_RANKS):
                if len(plain) == 4 and (servable := cls.decode(plain)):
                    return servable._replace(sequences=SequenceRange(job, ranks, first, last))
        raise DamagedMessageError("it is not a head")


class CommitPointer(NamedTuple):
    """The one message of a log that is ever replaced (the manual's "head"). To name a version here publishes it.

    Attributes:
        run: That of the newest delta, as are `version` and `time`.
        servable: What replicas can have. Until a run's first snapshot is complete, that is of the run before it.
        earlier: In a sharded trainer's log, an older snapshot that is kept until all ranks have a newer one.
    """

    run: str
    version: int
    time: float
    servable: Servable | None = None
    earlier: Servable | None = None

    @property
    def servables(self) -> list[Servable]:
        """The newest first."""
        return [one for one in (self.servable, self.earlier) if one]

    def encode(self) -> bytes:
        label = Label(MessageKind.POINTER, self.run, self.version, self.time)
        fields = {"servable": self.servable.encode() if self.servable else None}
        if self.earlier:
            fields["earlier"] = self.earlier.encode()
        return Message.allocate(label, 0, True, 0, (), **fields).encode().tobytes()

    @classmethod
    def decode(cls, data: bytes) -> "CommitPointer":
        message = Message.decode(np.frombuffer(data, np.uint8))
        label, header = message.label, message.header
        if label.kind != MessageKind.POINTER or not is_count(label.version) or "servable" not in header:
            raise DamagedMessageError("it is not a head")
        servable, earlier = Servable.decode(header["servable"]), Servable.decode(header.get("earlier"))
        return cls(label.run, label.version, label.time, servable, earlier)


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**62


def padded(size: int) -> int:
    return size + -size % ALIGN


def _ascend(*counts: Any) -> bool:
    return all(map(is_count, counts)) and list(counts) == sorted(counts)


def _checksum(data: np.ndarray) -> int:
    checksum = xxhash.xxh3_64()
    checksum.update(data.data[_SEAL.size :])  # unlike the one-shot function, this lets go of the GIL in all releases
    return checksum.intdigest()


def _sizes(metadata_size: int, shapes: Sequence[BlockShape]) -> Iterator[int]:
    """The bytes of each array in a body: the metadata, and then four for each block."""
    yield metadata_size
    for shape in shapes:
        yield 8 * shape.upserts if shape.first is None else 0
        yield shape.upserts * shape.width
        yield 8 * shape.upserts if shape.has_row_ids else 0
        yield 8 * shape.deletes


def _views(
    body: np.ndarray, metadata_size: int, shapes: Sequence[BlockShape], clear_padding: bool = False
) -> tuple[np.ndarray, list[RowBlock]]:
    arrays, start = [], 0
    for size in _sizes(metadata_size, shapes):
        arrays.append(body[start : start + size])
        if clear_padding and size % ALIGN:  # or it would carry whatever this process last kept there
            body[start + size : start + padded(size)] = 0
        start += padded(size)
    blocks = []
    for number, (table, upserts, width, first, has_row_ids, _) in enumerate(shapes):
        listed, values, ids, deletes = arrays[1 + 4 * number : 5 + 4 * number]
        rows = listed.view(np.int64) if first is None else np.arange(first, first + upserts)
        row_ids = ids.view(np.int64) if has_row_ids else None
        blocks.append(RowBlock(table, rows, values.reshape(upserts, width), row_ids, deletes.view(np.int64)))
    return arrays[0], blocks
