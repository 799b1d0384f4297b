"""The one format of all that a log holds. docs/formats.md specifies it."""

import json
import struct
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import xxhash

from embank.errors import StreamError

FORMAT = 1
PART_BYTES = 4 << 20  # what a publisher aims at
MAX_BYTES = 64 << 20
ALIGN = 64

_MAGIC = b"embankS\n"
_SEAL = struct.Struct("<8sQQ")  # magic, format, and the checksum of all that follows
_FIELDS = struct.Struct("<16sQdIBB2x")  # run, version, time, part, kind, last
_HEADER_AT = _SEAL.size + _FIELDS.size + 4  # after its length
_LEAST_HEADER = 320 - _HEADER_AT  # gives all heads one size


class DamagedError(StreamError):
    """A message is missing, or is not what its publisher wrote."""


class Kind(IntEnum):
    DELTA = 0
    SNAPSHOT = 1
    HEAD = 2


class Label(NamedTuple):
    """What the parts of one delta or snapshot share. `time` is when its step ended, by the trainer's clock."""

    kind: Kind
    run: str
    version: int
    time: float = 0.0

    @property
    def lane(self) -> str:
        """The name under which a log groups it: one lane for a run's deltas, and one for each snapshot."""
        return f"{self.run}-{'deltas' if self.kind == Kind.DELTA else self.version}"

    def __str__(self) -> str:
        return f"{self.kind.name.lower()} {self.version} of run {self.run[:8]}"


class Stamp(NamedTuple):
    """Matches up the deltas that a sharded trainer's ranks publish together. Other trainers leave it blank."""

    job: str = ""
    number: int = 0


class Shape(NamedTuple):
    """The sizes of a block. With `first`, its rows count up from there and are not listed."""

    table: int
    upserts: int
    width: int
    first: int | None = None
    owned: bool = False
    deletes: int = 0


class Block(NamedTuple):
    """Changes to one table. Rows are physical, and ascend.

    Attributes:
        values: The encoded bytes of each of `rows`.
        owners: For a table with an id map, the id that has each of `rows`.
        deletes: For such a table, rows that no id has any more.
    """

    table: int
    rows: np.ndarray
    values: np.ndarray
    owners: np.ndarray | None
    deletes: np.ndarray


class Message(NamedTuple):
    """One part, as views of `data`. The notes of all parts, joined, are a delta's extra or a snapshot's description."""

    label: Label
    part: int
    last: bool
    header: dict[str, Any]
    note: np.ndarray
    blocks: list[Block]
    data: np.ndarray

    @property
    def stamp(self) -> Stamp:
        match self.header.get("stamp", Stamp()):
            case [str(job), number] if is_count(number):
                return Stamp(job, number)
        raise DamagedError("its stamp is malformed")

    def sealed(self) -> np.ndarray:
        """Adds the checksum to a draft that has been filled in, and returns its bytes."""
        _SEAL.pack_into(self.data.data, 0, _MAGIC, FORMAT, _checksum(self.data))
        return self.data


def draft(label: Label, part: int, last: bool, note: int = 0, shapes: Sequence[Shape] = (), **more: Any) -> Message:
    """A message whose note and blocks are yet to be filled in, so that rows are encoded straight into it."""
    header = {"note": note, "blocks": shapes, **more}
    text = json.dumps(header, separators=(",", ":")).encode().ljust(_LEAST_HEADER)
    text += b" " * (-(_HEADER_AT + len(text)) % ALIGN)
    start = bytes(_SEAL.size)
    start += _FIELDS.pack(bytes.fromhex(label.run), label.version, label.time, part, label.kind, last)
    start += len(text).to_bytes(4, "little") + text
    data = np.empty(len(start) + sum(map(padded, _sizes(note, shapes))), np.uint8)
    data.data[: len(start)] = start
    return Message(label, part, last, header, *_views(data[len(start) :], note, shapes, blank=True), data)


def parse(data: np.ndarray) -> Message:
    """Checks all that can be checked without knowing the tables."""
    if len(data) < _HEADER_AT or (seal := _SEAL.unpack_from(data.data))[0] != _MAGIC:
        raise DamagedError("it is not one of embank's messages, or is cut off")
    if seal[1] != FORMAT:  # before the checksum, since a later format may change anything else
        raise DamagedError(f"it has format {seal[1]}, and this embank reads {FORMAT}: upgrade it")
    if seal[2] != _checksum(data):
        raise DamagedError("its checksum is wrong")
    run, version, time, part, kind, last = _FIELDS.unpack_from(data.data, _SEAL.size)
    body = _HEADER_AT + int.from_bytes(data.data[_HEADER_AT - 4 : _HEADER_AT], "little")
    try:
        header = json.loads(data[_HEADER_AT:body].tobytes())
        note, shapes = header["note"], [Shape(*shape) for shape in header["blocks"]]
        numbers = [note, *(n for s in shapes for n in (s.table, s.upserts, s.width - 1, s.first or 0, s.deletes))]
        if not all(is_count(n) for n in numbers) or body + sum(map(padded, _sizes(note, shapes))) != len(data):
            raise ValueError("its sizes do not add up")
        label = Label(Kind(kind), run.hex(), version, time)
        return Message(label, part, bool(last), header, *_views(data[body:], note, shapes), data)
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise DamagedError(f"it is malformed ({error})") from error


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**62


def padded(size: int) -> int:
    return size + -size % ALIGN


def _checksum(data: np.ndarray) -> int:
    checksum = xxhash.xxh3_64()
    checksum.update(data.data[_SEAL.size :])  # unlike the one-shot function, this lets go of the GIL in all releases
    return checksum.intdigest()


def _sizes(note: int, shapes: Sequence[Shape]) -> Iterator[int]:
    yield note
    for _, upserts, width, first, owned, deletes in shapes:
        yield from (8 * upserts if first is None else 0, upserts * width, 8 * upserts if owned else 0, 8 * deletes)


def _views(body: np.ndarray, note: int, shapes: Sequence[Shape], blank: bool = False) -> tuple[np.ndarray, list[Block]]:
    arrays, start = [], 0
    for size in _sizes(note, shapes):
        arrays.append(body[start : start + size])
        if blank and size % ALIGN:  # or the padding would carry whatever this process last kept there
            body[start + size : start + padded(size)] = 0
        start += padded(size)
    blocks = []
    for number, (table, upserts, width, first, owned, _) in enumerate(shapes):
        listed, values, owners, deletes = arrays[1 + 4 * number : 5 + 4 * number]
        rows = listed.view(np.int64) if first is None else np.arange(first, first + upserts)
        values = values.reshape(upserts, width)
        blocks.append(Block(table, rows, values, owners.view(np.int64) if owned else None, deletes.view(np.int64)))
    return arrays[0], blocks
