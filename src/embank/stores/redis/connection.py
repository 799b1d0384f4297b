"""A connection to a Redis server, and its protocol, RESP2.

redis-py only logs in. Kernels then move rows between matrices and the socket, with no GIL and no object for each row.
"""

import socket
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from embank._util.threads import Owner
from embank.errors import StoreError
from embank.kernels.cpu.intrinsics import copy, least, pointer
from embank.kernels.cpu.jit import entry, helper
from embank.stores.checksum import checksum
from embank.stores.redis import Address, Refusal

Word = bytes | str | int
T = TypeVar("T")

_FIELD = len(b"$8\r\n12345678\r\n")
_CHECKSUM = 4  # bytes
_BULK, _MINUS, _ZERO, _EIGHT, _RETURN, _NEWLINE = b"$-08\r\n"
_FIRST_BUFFER, _AMPLE_BUFFER = 16 << 10, 4 << 20
_GARBLED = "its answer is not Redis's"
_IN_FLIGHT = 3  # enough that the server need not wait for us
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 2.0
_TRANSIENT = ("LOADING", "BUSY", "MASTERDOWN")


def command(*words: Word, more: int = 0) -> bytes:
    """A command, or the start of one that has `more` words to come."""
    encoded = (word if isinstance(word, bytes) else str(word).encode() for word in words)
    return b"*%d\r\n" % (len(words) + more) + b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in encoded)


def with_rows(
    before: bytes, keys: np.ndarray, after: bytes, records: np.ndarray | None = None, checksums: bool = False
) -> memoryview:
    """A request: `before`, then each key as a word and its record if there are any, then `after`."""
    keys, size = np.ascontiguousarray(keys, np.int64), _FIELD
    values = (0, 0, 0, 0, 0)
    if records is not None:
        records, width = np.ascontiguousarray(records), records.shape[1]
        tail = _CHECKSUM if checksums else 0
        label = np.frombuffer(b"$%d\r\n" % (width + tail), np.uint8)
        values = (label.ctypes.data, len(label), records.ctypes.data, width, tail)
        size += len(label) + width + tail + 2
    request = np.empty(len(before) + len(keys) * size + len(after), np.uint8)
    view = request.data
    view[: len(before)], view[len(view) - len(after) :] = before, after
    entry(_pack)(request.ctypes.data + len(before), keys.ctypes.data, len(keys), *values)
    return view


class RedisConnection:
    """One connection, with pipelining and bounded retries. It connects at first use, and after a failure or a fork."""

    def __init__(self, address: Address, timeout: float, retries: int) -> None:
        self.address, self.timeout, self.retries = address, timeout, retries
        self._connection: Any = None
        self._owner = Owner()

    def call(self, request: bytes) -> Any:
        """The reply to one command."""
        results = []
        self.pipeline([request], lambda part: part, lambda _, replies: results.append(replies.next()))
        return results[0]

    def pipeline(
        self,
        parts: Sequence[T],
        request: Callable[[T], bytes | memoryview],
        receive: Callable[[T, "Replies"], None],
    ) -> None:
        """Sends each part's request and receives its replies. After a failure, unanswered parts are sent again."""
        answered = failures = 0
        while answered < len(parts):
            try:
                self._connect()
                sent = answered
                while answered < len(parts):
                    for part in parts[sent : answered + _IN_FLIGHT]:
                        self._socket.sendall(request(part))
                        sent += 1
                    receive(parts[answered], self._replies)
                    answered, failures = answered + 1, 0
            except BaseException as error:
                self.close()  # or the next call would get the replies to this one
                if isinstance(error, StoreError) or not isinstance(error, OSError | Refusal):
                    raise
                if isinstance(error, Refusal) and not str(error).startswith(_TRANSIENT):
                    raise StoreError(f"the server at {self.address} refused: {error}") from None
                if failures == self.retries:
                    raise StoreError(f"cannot reach {self.address} (tries: {failures + 1}): {error}") from None
                time.sleep(min(_FIRST_PAUSE * 2 ** min(failures, 8), _LONGEST_PAUSE))
                failures += 1

    def close(self) -> None:
        if self._connection:
            self._connection.disconnect()  # in a forked process, this leaves the parent's end open
            self._connection = None

    def _connect(self) -> None:
        if self._connection and not self._owner.is_forked:
            return
        self.close()
        self._owner = Owner()
        self._connection = self.address.connect(self.timeout)
        self._socket = self._connection._sock  # redis-py would make an object of every row, with the GIL held
        self._replies = Replies(self._socket)


class Replies:
    """Reads a socket's replies in order. An error reply raises `Refusal`."""

    def __init__(self, source: socket.socket) -> None:
        self._source = source
        self._buffer = bytearray(_FIRST_BUFFER)
        self._start = self._end = 0  # of the bytes that have arrived and are not read yet

    def next(self) -> Any:
        kind, rest = self._line()
        if kind == b"+":
            return rest
        if kind == b":":
            return int(rest)
        if (size := int(rest)) < 0:
            return None
        if kind == b"*":
            return [self.next() for _ in range(size)]
        return self._take(size)

    def rows(self, keys: np.ndarray, at: np.ndarray, out: np.ndarray, found: np.ndarray, checksums: bool) -> int | None:
        """Reads a record or nothing for each of `keys[at]`, into `out[at]`. Returns a key whose checksum is wrong."""
        if self._line() != (b"*", b"%d" % len(at)):
            raise Refusal(_GARBLED)
        keys, progress = np.ascontiguousarray(keys, np.int64), np.array([0, -1], np.int64)
        wanted = keys.ctypes.data, at.ctypes.data, len(at), _CHECKSUM if checksums else 0
        target = out.ctypes.data, out.strides[0], out.shape[1], found.ctypes.data, progress.ctypes.data
        while True:
            base = np.frombuffer(self._buffer, np.uint8).ctypes.data
            if not (reached := entry(_unpack)(base + self._start, base + self._end, *wanted, *target)):
                raise Refusal(_GARBLED)
            self._start = reached - base
            done, damaged = progress.tolist()
            if done == len(at):
                return None if damaged < 0 else int(keys[damaged])
            self._receive()

    def _line(self) -> tuple[bytes, bytes]:
        while (end := self._buffer.find(b"\r\n", self._start, self._end)) < 0:
            self._receive()
        line = self._take(end - self._start)
        kind, rest = line[:1], line[1:]
        if kind == b"-":
            raise Refusal(rest.decode(errors="replace"))
        if kind != b"+" and not (kind in b":$*" and rest.removeprefix(b"-").isdigit()):
            raise Refusal(_GARBLED)
        return kind, rest

    def _take(self, size: int) -> bytes:
        """The next `size` bytes. It skips the line end after them."""
        while self._end - self._start < size + 2:
            self._receive()
        start, self._start = self._start, self._start + size + 2
        return bytes(self._buffer[start : start + size])

    def _receive(self) -> None:
        room, unread = len(self._buffer), self._end - self._start
        if self._start or self._end == room:
            rest = self._buffer[self._start : self._end]
            if self._end == room and (room < _AMPLE_BUFFER or unread == room):
                self._buffer = bytearray(4 * room)
            self._buffer[:unread] = rest
            self._start, self._end = 0, unread
        if not (size := self._source.recv_into(memoryview(self._buffer)[self._end :])):
            raise ConnectionError("the server closed the connection")
        self._end += size


def _pack(at: int, keys: int, count: int, label: int, label_size: int, records: int, width: int, tail: int) -> int:
    for row in range(count):
        pointer(at, np.uint8)[0], pointer(at, np.uint8)[1] = _BULK, _EIGHT
        copy(_end_line(at + 2), keys + 8 * row, 8)
        at = _end_line(at + 12)
        if label:
            copy(at, label, label_size)
            at += label_size
            copy(at, records + row * width, width)
            if tail:
                _seal(at, width, pointer(keys, np.int64)[row])
            at = _end_line(at + width + tail)
    return 0


@helper
def _seal(record: int, width: int, key: int) -> Any:
    """Puts a record's checksum after it. Returns whether it was there already."""
    place = pointer(record + width, np.uint32)
    before, place[0] = place[0], 0  # the zeros pad the record to whole words
    place[0] = checksum(record, (width + 3) >> 2, key, width)
    return place[0] == before


@helper
def _end_line(at: int) -> int:
    pointer(at, np.uint8)[0], pointer(at, np.uint8)[1] = _RETURN, _NEWLINE
    return at + 2


@helper
def _byte(at: int) -> Any:
    return np.int64(pointer(at, np.uint8)[0])


def _unpack(
    at: int,
    end: int,
    keys: int,
    places: int,
    count: int,
    tail: int,
    out: int,
    stride: int,
    width: int,
    found: int,
    progress: int,
) -> int:
    """Copies the records that have arrived whole. Returns where it stopped, or 0 for nonsense.

    `progress` has the number of rows that are done, and then the last of them that was damaged.
    """
    done, damaged = pointer(progress, np.int64), pointer(progress + 8, np.int64)
    while done[0] < count and at + 5 <= end:  # nothing is shorter than "$-1\r\n"
        if _byte(at) != _BULK:
            return 0
        present, after, row = _byte(at + 1) != _MINUS, at + 5, pointer(places, np.int64)[done[0]]
        if present:
            size, digit = 0, at + 1
            while digit < end and _byte(digit) != _RETURN:
                size = 10 * size + _byte(digit) - _ZERO
                digit += 1
                if size >> 32:
                    return 0
            record, after, size = digit + 2, digit + 2 + size + 2, size - tail
            if after > end:
                break
            if size < 0 or (tail and not _seal(record, size, pointer(keys, np.int64)[row])):
                damaged[0] = row
            else:
                copy(out + row * stride, record, least(size, width))
        pointer(found, np.uint8)[row] = present
        done[0] += 1
        at = after
    return at
