"""An open `Redis` store. Every request is checked against the state that this job last saw."""

import weakref
from collections.abc import Iterator

import numpy as np
import xxhash

from embank.errors import LostRowsError, StoreError
from embank.protocols import Size
from embank.stores.redis.connection import RedisConnection, Replies, Word, command, with_rows
from embank.stores.redis.namespace import (
    BEGIN_WRITE,
    CLEAR,
    COMMIT,
    END_WRITE,
    FORMAT,
    MAX_ROWS,
    PLAIN_FORMAT,
    SCAN,
    Namespace,
    StoreState,
    WriterLock,
    new_token,
)

_CHUNK_ROWS, _CHUNK_BYTES = 8192, 4 << 20  # one command keeps the server from its other clients
_LARGEST = 64 << 20  # a record, a note, or the records in one reply

_RECOVER = "Use embank.load to go back to a checkpoint"


class RedisRecords:
    """The `Records` of a `Redis` store. It takes the writer's lock at its first change."""

    def __init__(self, connection: RedisConnection, namespace: str | None) -> None:
        self._connection = connection
        where = connection.address
        self._name = f"the store at {where}" if namespace is None else f"{namespace!r} at {where}"
        self._namespace = Namespace(namespace, new_token())
        self._lock = WriterLock(connection, self._namespace)
        self._release = weakref.finalize(self, self._lock.release)
        *fields, self._note, checksum = connection.call(self._namespace.look("note", "checksum"))
        state = StoreState.decode(fields, connection.address)
        if state.format not in (0, PLAIN_FORMAT, FORMAT):
            self.close()
            raise StoreError(f"{self._name} has format {state.format}, and this embank reads {FORMAT}: upgrade it")
        # All records of a store have one format, so it changes only while there are none.
        self._format = PLAIN_FORMAT if state.format == PLAIN_FORMAT and state.length else FORMAT
        self._note_is_damaged = state.format == FORMAT and checksum not in (None, _checksum(self._note or b""))
        self._version, self._writer = state.version, state.writer  # of the last change that we know was made
        self._sent = state.version  # the last version that we asked for
        self._widest, self._rows = state.widest, state.rows

    def read(self, keys: np.ndarray, out: np.ndarray) -> np.ndarray:
        self._check_open()
        found, look = np.empty(len(keys), bool), self._namespace.look()

        def request(part: slice) -> memoryview:
            return with_rows(command("HMGET", self._namespace.rows, more=len(keys[part])), keys[part], look)

        def receive(part: slice, replies: Replies) -> None:
            damaged = replies.rows(keys[part], out[part], found[part], self._format == FORMAT)
            # No damage heals, so it is enough to look afterwards.
            self._check(StoreState.decode(replies.next(), self._connection.address))
            if damaged is not None:
                raise LostRowsError(f"{self._name} is damaged: the checksum of key {damaged} is wrong. {_RECOVER}")

        self._connection.pipeline(_parts(len(keys), self._rows_to_fetch(out.shape[1])), request, receive)
        return found

    def write(self, keys: np.ndarray, records: np.ndarray) -> None:
        if not len(keys):
            return
        width = records.shape[1]
        self._prepare_change(width)
        self._widest = max(self._widest, width)
        versions = {}

        def request(part: slice) -> memoryview:
            count, change = len(keys[part]), self._next_change()
            versions[part.start] = self._sent
            before = command("MULTI") + self._namespace.script(BEGIN_WRITE, *change, width, count)
            before += command("HSET", self._namespace.writing, more=2 * count)
            after = self._namespace.script(END_WRITE, *change) + command("EXEC")
            return with_rows(before, keys[part], after, records[part], self._format == FORMAT)

        def receive(part: slice, replies: Replies) -> None:
            for _ in range(4):  # OK, and QUEUED for each command
                replies.next()
            self._acknowledge(replies.next()[0], versions[part.start])

        self._connection.pipeline(_parts(len(keys), _rows_in(_CHUNK_BYTES, width)), request, receive)

    def keys(self) -> Iterator[np.ndarray]:
        cursor, runs, listed = b"0", set(), 0
        while True:
            self._check_open()
            cursor, keys, run = self._connection.call(self._namespace.script(SCAN, cursor, self._rows_to_fetch(1)))
            self._check(state := self._lock.look())
            if len(keys) % 8:
                raise LostRowsError(f"{self._name} holds a key that embank did not write. {_RECOVER}")
            runs.add(run)
            listed += len(keys) // 8
            if len(runs) > 1 or (cursor == b"0" and listed != state.rows):
                raise StoreError(f"the server restarted while the rows of {self._name} were being listed. Try again")
            if keys:
                yield np.frombuffer(keys, np.int64).copy()
            if cursor == b"0":
                return

    def commit(self, note: bytes) -> None:
        self._prepare_change(len(note))
        self._change(COMMIT, bytes(note), _checksum(note))
        self._note, self._note_is_damaged = bytes(note), False

    def note(self) -> bytes | None:
        if self._note_is_damaged:
            raise LostRowsError(f"{self._name} is damaged: the checksum of its note is wrong")
        return self._note

    def clear(self) -> None:
        self._check_writable()
        self._take_lock(intact=False)
        self._change(CLEAR)
        self._widest, self._format = 0, FORMAT

    def close(self) -> None:
        self._release()

    def size(self) -> Size:
        """As of the last read."""
        return Size(self._rows, None)

    def _rows_to_fetch(self, width: int) -> int:
        """The server sends whole records, however little of them is wanted."""
        return min(_rows_in(_CHUNK_BYTES, width), _rows_in(_LARGEST, self._widest))

    def _prepare_change(self, size: int) -> None:
        self._check_writable()
        if size > _LARGEST:
            raise StoreError(f"a Redis store takes records and notes of up to {_LARGEST >> 20} MiB, not {size:,} bytes")
        if not self._lock.taken:
            self._take_lock(intact=True)

    def _take_lock(self, *, intact: bool) -> None:
        state, alive = self._lock.watch()
        if intact and not alive:
            self._check(state)
        if alive or not self._lock.take(state):
            owner = state.owner or "unknown"
            raise StoreError(
                f"{self._name} is in use by another job ({owner}). Give each job its own namespace, or close() the "
                "other module"
            )
        self._sent = max(self._sent, state.version)

    def _next_change(self) -> tuple[Word, ...]:
        self._sent += 1
        return self._sent, self._version, self._writer, self._format

    def _change(self, script: str, *arguments: Word) -> None:
        self._connection.pipeline(
            [script],
            lambda _: self._namespace.script(script, *self._next_change(), *arguments),
            lambda _, replies: self._acknowledge(replies.next(), self._sent),
        )

    def _acknowledge(self, accepted: int, version: int) -> None:
        """Records a change that the server made, or raises why it did not."""
        if accepted:
            self._version, self._writer = version, self._namespace.token
            return
        self._connection.close()  # other replies may be on their way
        self._check(state := self._lock.look())
        if state.rows + _CHUNK_ROWS > MAX_ROWS:
            raise StoreError(f"{self._name} is full: it holds at most {MAX_ROWS:,} rows")
        raise StoreError(f"this job has lost its right to write {self._name} to another job. {_RECOVER}")

    def _check(self, state: StoreState) -> None:
        """Raises unless the server has the rows that we left there, or those of the commit that we opened."""
        self._rows = state.length
        if state.length != state.rows or state.version < self._version:
            raise LostRowsError(f"{self._name} has lost data, by a flush, a restart or eviction. {_RECOVER}")
        if state.writer == self._namespace.token:
            return
        if (state.version, state.writer) != (self._version, self._writer):
            raise StoreError(f"{self._name} was changed by another job ({state.writer}) while this one had it open")
        if state.rows and not state.dirty and self._note is None:
            raise LostRowsError(f"{self._name} has lost the note that says what its rows are. {_RECOVER}")
        if state.dirty:
            raise LostRowsError(
                f"{self._name} has rows that another job ({state.writer}) wrote and did not commit. If that job is "
                f"still running, choose another namespace. If not, they are of mixed steps. {_RECOVER}"
            )

    def _check_open(self) -> None:
        if not self._release.alive:
            raise StoreError(f"{self._name} is closed")

    def _check_writable(self) -> None:
        self._check_open()
        if self._lock.inherited:
            raise StoreError(f"{self._name} was opened before a fork, so this process can only read it")


def _checksum(note: bytes) -> bytes:
    return b"%d" % xxhash.xxh3_64_intdigest(note)


def _rows_in(size: int, width: int) -> int:
    return max(1, min(_CHUNK_ROWS, size // max(width, 1)))


def _parts(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]
