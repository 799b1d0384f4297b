"""A log on a Redis server: a stream for each partition, and one for the commit pointer, on which replicas block.

Partitions are named after their run, so a publisher that has been replaced can only add to those that nobody reads.
"""

from typing import Any

import numpy as np

from embank._util.threads import new_lock
from embank.errors import StreamError
from embank.stores import Redis
from embank.stores.redis import Address, Refusal
from embank.stores.redis.connection import RedisConnection, Replies, Word, command
from embank.stores.redis.namespace import Namespace, WriterLock, new_token
from embank.stream.logs import PARTITION, CommitResult

_OWNER_ONLY = """
local pointer, partitions, asked, partition = unpack(KEYS, 6)
if call('HGET', state, 'owner') ~= me then return 0 end
"""
# Arguments: the new pointer, and the one expected.
_COMMIT = f"""{_OWNER_ONLY}
local last = call('XREVRANGE', pointer, '+', '-', 'COUNT', 1)[1]
local found = last and last[2][2] or ''
if found ~= ARGV[2] then
    if found ~= ARGV[3] then return 0 end
    call('XADD', pointer, 'MAXLEN', 1, '*', 'message', ARGV[2])
end
return 1 + call('DEL', asked)
"""
# Arguments: the partition's name and, unless all of it goes, the first version that stays.
_TRIM = f"""{_OWNER_ONLY}
if ARGV[3] then return call('XTRIM', partition, 'MINID', ARGV[3]) end
call('UNLINK', partition)
return call('SREM', partitions, ARGV[2])
"""
_ASKED_SECONDS = 60


class RedisLog:
    """`StreamLog` on a Redis server, with one connection."""

    def __init__(self, server: Redis) -> None:
        self._server, self._name = server, server.namespace
        # Callers try again, and know for how long.
        self._connection = RedisConnection(Address(server.url), server.timeout, retries=0)
        self._namespace = Namespace(server.namespace or "", new_token(), kind="log")
        self._writer_lock = WriterLock(self._connection, self._namespace)
        self._pointer_key, self._partitions_key, self._request_key = map(self._key, ("head", "lanes", "asked"))
        self._turn = new_lock()
        self._seen = b"0-0"  # the id of the last pointer that was read

    def __str__(self) -> str:
        return f"{self._name!r} at {self._connection.address}" if self._name else str(self._connection.address)

    def of_rank(self, rank: int) -> "RedisLog":
        return RedisLog(self._server.part(f"rank-{rank}") if rank else self._server)

    def other_ranks(self) -> set[int]:
        # The prefix is percent-encoded, so no character of the user's counts as a wildcard.
        start = Namespace(self._server.part("rank-").namespace, "", kind="log").prefix
        cursor, ranks = None, set[int]()
        while cursor != b"0":
            cursor, keys = self._call(command("SCAN", cursor or 0, "MATCH", f"{start}*:lanes", "COUNT", 10_000))
            ranks.update(int(rank) for key in keys if (rank := key[len(start) :].partition(b":")[0]).isdigit())
        return ranks

    def pointer(self) -> bytes:
        entries = self._call(command("XREVRANGE", self._pointer_key, "+", "-", "COUNT", 1))
        self._seen = entries[0][0] if entries else b"0-0"
        return entries[0][1][1] if entries else b""

    def wait(self, pointer: bytes, seconds: float) -> None:
        if self.pointer() == pointer:
            milliseconds = int(1000 * min(seconds, self._connection.timeout / 2)) or 1
            self._call(command("XREAD", "BLOCK", milliseconds, "STREAMS", self._pointer_key, self._seen))

    def read(self, partition: str, version: int, part: int) -> np.ndarray | None:
        entry = _entry(version, part)
        entries = self._call(command("XRANGE", self._key(partition), entry, entry))
        return np.frombuffer(entries[0][1][1], np.uint8).copy() if entries else None

    def request_snapshot(self) -> None:
        self._call(command("SET", self._request_key, 1, "EX", _ASKED_SECONDS))

    def close(self) -> None:
        self._writer_lock.release()

    def acquire(self) -> None:
        with self._turn:
            state, alive = self._writer_lock.watch()
            if alive or not self._writer_lock.take(state):
                owner = state.owner or "unknown"
                raise StreamError(f"it has another publisher ({owner}). Close that one, or use another namespace")

    def append(self, partition: str, version: int, part: int, data: np.ndarray) -> None:
        start = command("SADD", self._partitions_key, partition)
        start += command("XADD", self._key(partition), _entry(version, part), "message", more=1)
        start += b"$%d\r\n" % len(data)
        request = np.concatenate([np.frombuffer(start, np.uint8), data, np.frombuffer(b"\r\n", np.uint8)])

        def receive(_: object, replies: Replies) -> None:
            replies.next()
            try:
                replies.next()
            except Refusal as refusal:
                if "equal or smaller" not in str(refusal):  # than the stream's last id, so it has this part already
                    raise

        with self._turn:
            self._connection.pipeline([request.data], lambda whole: whole, receive)

    def commit(self, pointer: bytes, expected: bytes) -> CommitResult:
        if not (reply := self._script(_COMMIT, "", pointer, expected)):
            self.acquire()  # the server may have forgotten only the lock
            reply = self._script(_COMMIT, "", pointer, expected)
        return CommitResult(reply > 0, reply > 1)

    def sync(self, since: int) -> None:
        """Does nothing: the server's own settings decide what outlasts a power cut."""

    def partitions(self) -> list[str]:
        names = (name.decode(errors="replace") for name in self._call(command("SMEMBERS", self._partitions_key)))
        return list(filter(PARTITION.fullmatch, names))

    def count(self, partition: str) -> int:
        return self._call(command("XLEN", self._key(partition)))

    def trim(self, partition: str, before: int | None = None) -> None:
        self._script(_TRIM, partition, partition, *([] if before is None else [before]))

    def _script(self, source: str, partition: str, *arguments: Word) -> int:
        keys = self._pointer_key, self._partitions_key, self._request_key, self._key(partition)
        return self._call(self._namespace.script(source, *arguments, more_keys=keys))

    def _call(self, request: bytes) -> Any:
        with self._turn:
            return self._connection.call(request)

    def _key(self, partition: str) -> str:
        return f"{self._namespace.prefix}:{partition}"


def _entry(version: int, part: int) -> str:
    return f"{version}-{part + 1}"  # a stream has no entry 0-0
