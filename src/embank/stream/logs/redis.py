"""A log on a Redis server: a stream for each lane, and one for the head, on which replicas block.

Lanes are named after their run, so a publisher that has lost its lease can only add to lanes that nobody reads.
"""

import threading
from typing import Any

import numpy as np

from embank.errors import StreamError
from embank.stores import Redis
from embank.stores.redis import Address, Refusal
from embank.stores.redis.connection import RedisConnection, Replies, Word, command
from embank.stores.redis.namespace import Namespace, WriterLock, new_token
from embank.stream.logs import LANE, Announced

_OWNER_ONLY = """
local head, lanes, asked, lane = unpack(KEYS, 5)
if call('HGET', state, 'owner') ~= me then return 0 end
"""
# Arguments: the new head, and the one expected.
_ANNOUNCE = f"""{_OWNER_ONLY}
local last = call('XREVRANGE', head, '+', '-', 'COUNT', 1)[1]
local found = last and last[2][2] or ''
if found ~= ARGV[2] then
    if found ~= ARGV[3] then return 0 end
    call('XADD', head, 'MAXLEN', 1, '*', 'message', ARGV[2])
end
return 1 + call('DEL', asked)
"""
# Arguments: the lane's name and, unless all of it goes, the first version that stays.
_TRIM = f"""{_OWNER_ONLY}
if ARGV[3] then return call('XTRIM', lane, 'MINID', ARGV[3]) end
call('UNLINK', lane)
return call('SREM', lanes, ARGV[2])
"""
_ASKED_SECONDS = 60


class RedisLog:
    def __init__(self, server: Redis) -> None:
        self._server, self._name = server, server.namespace
        self._link = RedisConnection(
            Address(server.url), server.timeout, retries=0
        )  # callers try again, and know for how long
        self._layout = Namespace(server.namespace or "", new_token(), kind="log")
        self._lease = WriterLock(self._link, self._layout)
        self._head, self._lanes, self._asked = (f"{self._layout.prefix}:{key}" for key in ("head", "lanes", "asked"))
        self._turn = threading.RLock()
        self._seen = b"0-0"  # the id of the last head that was read

    def __str__(self) -> str:
        return f"{self._name!r} at {self._link.address}" if self._name else str(self._link.address)

    def again(self) -> "RedisLog":
        return RedisLog(self._server)

    def part(self, rank: int) -> "RedisLog":
        return RedisLog(self._server.part(f"rank-{rank}") if rank else self._server)

    def head(self) -> bytes:
        entries = self._call(command("XREVRANGE", self._head, "+", "-", "COUNT", 1))
        self._seen = entries[0][0] if entries else b"0-0"
        return entries[0][1][1] if entries else b""

    def wait(self, head: bytes, seconds: float) -> None:
        if self.head() == head:
            milliseconds = int(1000 * min(seconds, self._link.timeout / 2)) or 1
            self._call(command("XREAD", "BLOCK", milliseconds, "STREAMS", self._head, self._seen))

    def read(self, lane: str, version: int, part: int) -> np.ndarray | None:
        entry = _entry(version, part)
        entries = self._call(command("XRANGE", self._key(lane), entry, entry))
        return np.frombuffer(entries[0][1][1], np.uint8).copy() if entries else None

    def ask(self) -> None:
        self._call(command("SET", self._asked, 1, "EX", _ASKED_SECONDS))

    def close(self) -> None:
        self._lease.release()

    def claim(self) -> None:
        with self._turn:
            state, alive = self._lease.watch()
            if alive or not self._lease.take(state):
                owner = state.owner or "unknown"
                raise StreamError(f"it has another publisher ({owner}). Close that one, or use another namespace")

    def append(self, lane: str, version: int, part: int, data: np.ndarray) -> None:
        start = command("SADD", self._lanes, lane)
        start += command("XADD", self._key(lane), _entry(version, part), "message", more=1) + b"$%d\r\n" % len(data)
        request = np.concatenate([np.frombuffer(start, np.uint8), data, np.frombuffer(b"\r\n", np.uint8)])

        def receive(_: object, replies: Replies) -> None:
            replies.next()
            try:
                replies.next()
            except Refusal as refusal:
                if "equal or smaller" not in str(refusal):  # than the stream's last id, so it has this part already
                    raise

        with self._turn:
            self._link.pipeline([request.data], lambda whole: whole, receive)

    def announce(self, head: bytes, expected: bytes) -> Announced:
        if not (reply := self._script(_ANNOUNCE, "", head, expected)):
            self.claim()  # the server may have forgotten only the lease
            reply = self._script(_ANNOUNCE, "", head, expected)
        return Announced(reply > 0, reply > 1)

    def sync(self, since: int) -> None:
        """Does nothing: the server's own settings decide what outlasts a power cut."""

    def lanes(self) -> list[str]:
        names = (name.decode(errors="replace") for name in self._call(command("SMEMBERS", self._lanes)))
        return list(filter(LANE.fullmatch, names))

    def count(self, lane: str) -> int:
        return self._call(command("XLEN", self._key(lane)))

    def trim(self, lane: str, before: int | None = None) -> None:
        self._script(_TRIM, lane, lane, *([] if before is None else [before]))

    def _script(self, source: str, lane: str, *arguments: Word) -> int:
        keys = self._head, self._lanes, self._asked, self._key(lane)
        return self._call(self._layout.script(source, *arguments, more_keys=keys))

    def _call(self, request: bytes) -> Any:
        with self._turn:
            return self._link.call(request)

    def _key(self, lane: str) -> str:
        return f"{self._layout.prefix}:{lane}"


def _entry(version: int, part: int) -> str:
    return f"{version}-{part + 1}"  # a stream has no entry 0-0
