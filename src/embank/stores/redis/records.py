"""An open `Redis` store. Every request is checked against the state that this job last saw."""

import weakref
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

import numpy as np
import xxhash

from embank.errors import LostRowsError, StoreError
from embank.kernels.cpu.index import MISSING, Index
from embank.protocols import Size
from embank.stores.redis.connection import RedisConnection, Replies, Word, command, with_rows
from embank.stores.redis.namespace import (
    BEGIN_WRITE,
    CLEAR,
    COMMIT,
    END_WRITE,
    FOLD,
    FORMAT,
    MAX_ROWS,
    PLAIN_FORMAT,
    PURGE,
    SCAN,
    UNDO,
    UNFOLDED_FORMAT,
    Namespace,
    StoreState,
    WriterLock,
    new_token,
)

_CHUNK_ROWS, _CHUNK_BYTES = 8192, 4 << 20  # one command keeps the server from its other clients
_FOLDED_ROWS = 2000  # in one script, which is slower
_LARGEST = 64 << 20  # a record, a note, or the records in one reply

_RECOVER = "Use embank.load to go back to a checkpoint"


class _View(NamedTuple):
    """Where a job's records are. One in the draft hides one in the rows."""

    in_rows: bool
    in_draft: bool
    is_unfolded: bool


class RedisRecords:
    """The `Records` of a `Redis` store. It takes the writer's lock at its first change."""

    _view: _View
    _rows: int

    def __init__(self, connection: RedisConnection, namespace: str | None) -> None:
        self._connection, self._is_named = connection, namespace is not None
        where = connection.address
        self._name = f"the store at {where}" if namespace is None else f"{namespace!r} at {where}"
        self._namespace = Namespace(namespace, new_token())
        self._lock = WriterLock(connection, self._namespace)
        self._release = weakref.finalize(self, self._lock.release)
        self._drafted = Index()  # the keys that we have put in the draft, so that a read need not ask both hashes
        self._is_folded = False  # for certain, which only the holder of the lock can know
        self._open_last_commit()

    def _open_last_commit(self) -> None:
        *fields, self._note, checksum = self._connection.call(self._namespace.look("note", "checksum"))
        state = StoreState.decode(fields, self._connection.address)
        if state.format not in (0, PLAIN_FORMAT, FORMAT, UNFOLDED_FORMAT):
            self.close()
            raise StoreError(
                f"{self._name} has format {state.format}, and this embank reads {UNFOLDED_FORMAT}: upgrade it"
            )
        self._see(state)
        found = state.draft_format if self._view.is_unfolded else state.format
        # All records of a store have one format, so it changes only while there are none.
        self._format = PLAIN_FORMAT if found == PLAIN_FORMAT and self._rows else FORMAT
        self._note_is_damaged = found == FORMAT and checksum not in (None, _checksum(self._note or b""))
        self._version, self._writer = state.version, state.writer  # of the last change that we know was made
        self._sent = state.version  # the last version that we asked for
        self._widest = state.widest

    def check_lasting(self) -> None:
        """Raises if it is named and looks new, on a server that may have evicted it. Copies of rows need not ask."""
        if self._is_named and self._note is None:
            try:
                memory = bytes(self._connection.call(command("INFO", "memory"))).split()
            except StoreError:  # an ACL may hide it
                return
            if b"maxmemory:0" not in memory and any(line.startswith(b"maxmemory_policy:allkeys") for line in memory):
                raise StoreError(
                    f"the server of {self._name} evicts keys when it is full, and trained rows would then look "
                    "untrained. Set its maxmemory-policy to noeviction, or drop namespace= and keep checkpoints"
                )

    def read(self, keys: np.ndarray, out: np.ndarray) -> np.ndarray:
        self._check_open()
        before = out.copy() if self._view.is_unfolded else out  # the next draft may take this one's place
        while True:
            view, found = self._view, np.zeros(len(keys), bool)
            drafted = np.full(len(keys), view.in_draft)
            if view.in_draft and view.in_rows and not view.is_unfolded:
                drafted = self._drafted.find(keys) != MISSING
            damaged = self._fetch(keys, out, found, from_draft=drafted, from_rows=~drafted)
            if view.in_draft and view.in_rows:  # in this order, since a fold moves records from the draft to the rows
                damaged += self._fetch(keys, out, found, from_draft=found[:0], from_rows=drafted & ~found)
            if self._view != view:
                out[:] = before
                continue
            if damaged:
                raise LostRowsError(f"{self._name} is damaged: the checksum of key {damaged[0]} is wrong. {_RECOVER}")
            return found

    def _fetch(
        self, keys: np.ndarray, out: np.ndarray, found: np.ndarray, from_draft: np.ndarray, from_rows: np.ndarray
    ) -> list[int]:
        """Reads the keys that each mask chooses. Returns some whose checksums are wrong."""
        damaged, look, size = [], self._namespace.look(), self._rows_to_fetch(out.shape[1])
        chosen = (self._namespace.draft, np.flatnonzero(from_draft)), (self._namespace.rows, np.flatnonzero(from_rows))

        def request(part: tuple[str, np.ndarray]) -> memoryview:
            return with_rows(command("HMGET", part[0], more=len(part[1])), keys[part[1]], look)

        def receive(part: tuple[str, np.ndarray], replies: Replies) -> None:
            if (key := replies.rows(keys, part[1], out, found, self._format == FORMAT)) is not None:
                damaged.append(key)
            # No damage heals, so it is enough to look afterwards.
            self._check(StoreState.decode(replies.next(), self._connection.address))

        parts = [(name, at[part]) for name, at in chosen for part in _parts(len(at), size)]
        self._connection.pipeline(parts, request, receive)
        return damaged

    def write(self, keys: np.ndarray, records: np.ndarray) -> None:
        if not len(keys):
            return
        width = records.shape[1]
        self._prepare_change(width)
        self._widest = max(self._widest, width)
        if self._view.in_rows:
            self._drafted.put(keys, keys)
        versions = {}
        self._view = self._view._replace(in_draft=True)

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
        self._check_open()
        self._check(state := self._lock.look())
        view, listed = self._view, Index()
        for keys in self._scan(self._namespace.draft, state) if view.in_draft else ():
            if view.in_rows:
                listed.put(keys, keys)
            yield keys
        for keys in self._scan(self._namespace.rows, state) if view.in_rows else ():
            if len(keys := keys[listed.find(keys) == MISSING]):
                yield keys

    def _scan(self, name: str, first: StoreState) -> Iterator[np.ndarray]:
        cursor, runs, listed, view = b"0", set(), 0, self._view
        expected = first.rows if name == self._namespace.rows else first.draft
        while True:
            self._check_open()
            request = self._namespace.script(SCAN, cursor, self._rows_to_fetch(1), more_keys=[name])
            cursor, keys, run = self._connection.call(request)
            self._check(self._lock.look())
            if len(keys) % 8:
                raise LostRowsError(f"{self._name} holds a key that embank did not write. {_RECOVER}")
            runs.add(run)
            listed += len(keys) // 8
            if len(runs) > 1 or self._view != view or (cursor == b"0" and listed != expected):
                raise StoreError(
                    f"the server restarted, or a commit ended, while the rows of {self._name} were listed. Try again"
                )
            if keys:
                yield np.frombuffer(keys, np.int64).copy()
            if cursor == b"0":
                return

    def commit(self, note: bytes, undoable: bool = False) -> None:
        """An `undoable` commit is folded only at the next change, and `undo_commit` works until then."""
        self._prepare_change(len(note))
        if self._namespace.private:  # nobody can open it again, so its records stay in the draft
            self._check(self._lock.look())
        else:
            self._is_folded = False
            self._change(COMMIT, bytes(note), _checksum(note), int(undoable))
        self._note, self._note_is_damaged = bytes(note), False
        if not undoable:
            self._fold()

    def undo_commit(self) -> bool:
        """Goes back to the commit before the last, if it still can."""
        self._check_writable()
        if not self._lock.look().undoable:
            return False
        self._take_lock(intact=False)
        self._change(UNDO)
        self._open_last_commit()
        return True

    def note(self) -> bytes | None:
        if self._note_is_damaged:
            raise LostRowsError(f"{self._name} is damaged: the checksum of its note is wrong")
        return self._note

    def clear(self) -> None:
        self._check_writable()
        self._take_lock(intact=False)
        self._fold()
        self._change(CLEAR)
        self._widest, self._format, self._drafted = 0, FORMAT, Index()
        self._view = _View(in_rows=False, in_draft=True, is_unfolded=False)

    def purge(self, keys: np.ndarray) -> None:
        """The fold has overwritten the replaced records already."""
        self._prepare_change(0)
        for part in _parts(len(keys), _FOLDED_ROWS):
            self._change(PURGE, *keys[part].astype("<i8").view("V8").tolist())
        self._see(self._lock.look())

    def close(self) -> None:
        self._release()

    def size(self) -> Size:
        """As of the last read. A record that is in both hashes counts twice."""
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
        self._fold()

    def _fold(self) -> None:
        """Moves a committed draft into the rows, a part at a time. Any holder of the lock can go on with that."""
        if self._is_folded:
            return
        cursor, count = b"0", min(_FOLDED_ROWS, _rows_in(_CHUNK_BYTES, self._widest))
        while isinstance(cursor, bytes):
            cursor = self._connection.call(self._namespace.script(FOLD, *self._next_change(), cursor, count))
        if cursor is not None:
            self._refused()
        self._see(self._lock.look())
        self._is_folded = True
        if not self._view.in_draft:
            self._drafted = Index()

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
        self._sent, self._is_folded = max(self._sent, state.version, state.draft_version), False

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
        if not accepted:
            self._refused()
        self._version, self._writer = version, self._namespace.token

    def _refused(self) -> NoReturn:
        self._connection.close()  # other replies may be on their way
        self._is_folded = False
        self._check(state := self._lock.look())
        if state.rows + state.draft + _CHUNK_ROWS > MAX_ROWS:
            raise StoreError(f"{self._name} is full: it holds at most {MAX_ROWS:,} rows")
        raise StoreError(f"this job has lost its right to write {self._name} to another job. {_RECOVER}")

    def _view_of(self, state: StoreState) -> _View:
        is_unfolded = state.format == UNFOLDED_FORMAT
        in_draft = is_unfolded or state.draft_writer == self._namespace.token
        return _View(bool(state.rows) and not (in_draft and state.replaces), in_draft, is_unfolded)

    def _see(self, state: StoreState) -> None:
        self._view = view = self._view_of(state)
        self._rows = state.length * view.in_rows + state.draft_length * view.in_draft

    def _check(self, state: StoreState) -> None:
        """Raises unless the server has the rows that we left there, or those of the commit that we opened."""
        in_draft = self._view_of(state).in_draft
        version, writer = max(state.version, state.draft_version), state.draft_writer or state.writer
        lacks_rows = state.length != state.rows and not (in_draft and state.replaces)
        if lacks_rows or (in_draft and state.draft_length != state.draft) or version < self._version:
            raise LostRowsError(f"{self._name} has lost data, by a flush, a restart or eviction. {_RECOVER}")
        if writer != self._namespace.token:
            if (state.version, state.writer) != (self._version, self._writer):
                raise StoreError(f"{self._name} was changed by another job ({writer}) while this one had it open")
            if state.dirty:
                raise LostRowsError(
                    f"{self._name} has rows that a job of an earlier release ({state.writer}) wrote and did not "
                    f"commit, so they may be of mixed steps. {_RECOVER}"
                )
            if self._rows and self._note is None:
                raise LostRowsError(f"{self._name} has lost the note that says what its rows are. {_RECOVER}")
        self._see(state)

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
