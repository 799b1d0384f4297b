"""A store's keys on a Redis server, the Lua scripts that change them atomically, and the writer's lock.

Writes go to a second hash, the draft. One script commits that, and others then fold it into the hash of rows. So the
keys hold a whole commit at every instant, and it can be read without any change to them.
"""

import contextlib
import os
import secrets
import socket
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

from embank._util.threads import Owner, start_thread
from embank.errors import StoreError
from embank.stores.redis.connection import RedisConnection, Word, command

FORMAT, PLAIN_FORMAT = 2, 1  # the earlier one has no checksums
UNFOLDED_FORMAT = 3  # while the draft belongs to the last commit
MAX_ROWS = 2**32 - 1  # the fields of one hash
BEAT_SECONDS = 0.5
MISSED_BEATS = 10  # after which an owner counts as dead
ABANDONED_SECONDS = 3600  # after which a dead job's private rows are removed
_BEAT_TIMEOUT = 2.0  # a beat that hangs must leave time for another


class StoreState(NamedTuple):
    """What the server has of a store: the lengths of its two hashes of records, and the fields of its hash of state."""

    length: int
    draft_length: int
    format: int
    rows: int  # what `length` should be
    widest: int
    version: int  # of the last commit
    dirty: int  # an earlier release has written to the rows in place, and has not committed
    beat: int  # it rises while the owner lives
    draft: int  # what `draft_length` should be
    draft_format: int
    draft_version: int  # it rises with every change
    replaces: int  # whether the draft follows a clear
    undoable: int
    writer: str  # the token of the job that made the last commit
    draft_writer: str  # that of the job whose draft is not committed
    owner: str  # that of the job that holds the lock

    @classmethod
    def decode(cls, reply: list[Any], server: object) -> "StoreState":
        """From the reply to `Namespace.look`. Absent fields are 0 or empty."""
        numbers, tokens = reply[:-3], reply[-3:]
        try:
            return cls._make([*(int(one or 0) for one in numbers), *((one or b"").decode() for one in tokens)])
        except ValueError as error:
            raise StoreError(f"a store's state at {server} is damaged: {error}") from None


def new_token() -> str:
    """A unique name by which the server knows this job."""
    return f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(8)}"


class Namespace:
    """The Redis keys of a named store, or else the private ones of the job that has `token`."""

    def __init__(self, namespace: str | None, token: str, kind: str = "named") -> None:
        self.token, self.private = token, namespace is None
        name = quote(token if namespace is None else namespace, safe="", errors="surrogatepass")
        self.prefix = f"embank:{'private' if self.private else kind}:{name}"
        self.rows, self.draft, self.writing = (f"{self.prefix}:{key}" for key in ("rows", "draft", "writing"))

    def script(self, source: str, *arguments: Word, more_keys: Sequence[str] = ()) -> bytes:
        keys = (f"{self.prefix}:state", self.rows, self.draft, self.writing, "embank:private", *more_keys)
        return command("EVAL", _NAMES + source, len(keys), *keys, self.token, *arguments)

    def look(self, *more_fields: str) -> bytes:
        """The request for a `StoreState`."""
        return self.script(_LOOK, *StoreState._fields[2:], *more_fields)


_NAMES = "local call, me, state, rows, draft, writing, private = redis.call, ARGV[1], unpack(KEYS)\n"
_LOOK = "return {call('HLEN', rows), call('HLEN', draft), unpack(call('HMGET', state, unpack(ARGV, 2)))}"
_GET = "local function get(field) return call('HGET', state, field) or '' end\n"
_NUMBER = _GET + "local function number(field) return tonumber(get(field)) or 0 end\n"

# A full server lets a script go on if its first change frees memory. Otherwise such a store could not be cleared.
_EVEN_IF_FULL = "call('UNLINK', writing)\n"

# Arguments: whether the store is private.
_STAY_ALIVE = f"""{_EVEN_IF_FULL}
call('HINCRBY', state, 'beat', 1)
local now = call('TIME')[1]
if ARGV[2] == '1' then call('ZADD', private, now, state) end
"""

# Arguments: whether the store is private, and the beat that was last seen.
TAKE = f"""{_NUMBER}
if get('owner') ~= me and number('beat') ~= tonumber(ARGV[3]) then return 0 end
{_STAY_ALIVE}
call('HSET', state, 'owner', me)
return 1
"""

# Arguments: whether the store is private, and the seconds of silence after which to remove another private store.
BEAT = f"""{_GET}
if get('owner') ~= me then return 0 end
{_STAY_ALIVE}
if ARGV[3] then
    for _, dead in ipairs(call('ZRANGEBYSCORE', private, 0, now - ARGV[3], 'LIMIT', 0, 16)) do
        call('UNLINK', dead, string.sub(dead, 1, -6) .. 'rows', string.sub(dead, 1, -6) .. 'draft')
        call('ZREM', private, dead)
    end
end
return 1
"""

_DROP_DRAFT = """
call('UNLINK', draft)
call('HDEL', state, 'draft', 'draft_format', 'draft_version', 'draft_writer', 'replaces')
"""
RELEASE = f"""{_GET}
if get('owner') ~= me then return end
call('HDEL', state, 'owner')
if get('draft_writer') == me then {_DROP_DRAFT} end
"""
REMOVE = "call('UNLINK', state, rows, draft) call('ZREM', private, state)"

# Every change has these arguments: its version, the version and writer that its sender last saw, and the format. A
# request that timed out may still arrive, after later ones, and its version then keeps it out.
_IN_TURN = f"""{_NUMBER}
local version, drafter = math.max(number('version'), number('draft_version')), get('draft_writer')
local unfolded = number('format') == {UNFOLDED_FORMAT}
if get('owner') ~= me or version >= tonumber(ARGV[2]) then return 0 end
"""
_UNCHANGED = """
local seen = tonumber(ARGV[3])
local ours = (drafter == '' and get('writer') or drafter) == me and version >= seen
if not ours and (get('writer') ~= ARGV[4] or number('version') ~= seen) then return 0 end
"""
_INTACT = f"""{_UNCHANGED}
local has_draft = unfolded or drafter == me
if has_draft and call('HLEN', draft) ~= number('draft') then return 0 end
local has_rows = not has_draft or number('replaces') == 0
if has_rows and (call('HLEN', rows) ~= number('rows') or number('dirty') ~= 0) then return 0 end
"""
_DRAFTING = f"""
if drafter ~= me then {_DROP_DRAFT} end
call('HSET', state, 'draft_writer', me, 'draft_version', ARGV[2], 'draft_format', ARGV[5])
"""

# A write is one transaction: BEGIN_WRITE, an HSET to `writing`, END_WRITE. Rows that passed through Lua would be
# copied and hashed once more, but a transaction cannot be called off. So the draft is renamed to meet the
# HSET only if the writer is in order. If not, the HSET makes a hash of its own, which is thrown away.
BEGIN_WRITE = f"""{_IN_TURN}{_INTACT}
if unfolded or number('rows') + number('draft') + ARGV[7] > {MAX_ROWS} then return 0 end
{_DRAFTING}
call('HSET', state, 'widest', math.max(number('widest'), ARGV[6]))
if number('draft') > 0 then call('RENAME', draft, writing) end
return 1
"""
END_WRITE = f"""{_GET}
if get('draft_writer') == me and get('draft_version') == ARGV[2] then
    call('RENAME', writing, draft)
    call('HSET', state, 'draft', call('HLEN', draft))
else
    call('UNLINK', writing)
end
"""

CLEAR = f"""{_IN_TURN}
if unfolded then return 0 end
{_DROP_DRAFT}{_DRAFTING}
call('HSET', state, 'replaces', 1)
return 1
"""

_UNDONE_FIELDS = "ipairs({'format', 'dirty', 'note', 'checksum'})"
_FORGET_UNDO = "call('HDEL', state, 'undoable', 'old_format', 'old_dirty', 'old_note', 'old_checksum')\n"

# Arguments: the note, its checksum, and whether it can be undone. Only a repeated request finds the store unfolded.
COMMIT = f"""{_IN_TURN}{_INTACT}{_EVEN_IF_FULL}
if not unfolded then
    {_DRAFTING}
    for _, field in {_UNDONE_FIELDS} do
        local old = ARGV[8] == '1' and call('HGET', state, field)
        if old then call('HSET', state, 'old_' .. field, old) end
    end
    if ARGV[8] == '1' then call('HSET', state, 'undoable', 1) end
    call('HDEL', state, 'draft_writer', 'draft_version')
end
call('HSET', state, 'writer', me, 'version', ARGV[2], 'format', {UNFOLDED_FORMAT}, 'dirty', 0)
call('HSET', state, 'note', ARGV[6], 'checksum', ARGV[7])
return 1
"""

UNDO = f"""{_IN_TURN}{_UNCHANGED}
if number('undoable') == 1 then
    {_DROP_DRAFT}
    for _, field in {_UNDONE_FIELDS} do
        local old = call('HGET', state, 'old_' .. field)
        if old then call('HSET', state, field, old) else call('HDEL', state, field) end
    end
    {_FORGET_UNDO}
elseif not ours then
    return 0
end
call('HSET', state, 'writer', me, 'version', ARGV[2])
return 1
"""

# Arguments: a cursor and a count. It moves some records, and returns the next cursor until none is left. Counts are
# carried over and never taken anew, so that a loss still shows afterwards.
FOLD = f"""{_IN_TURN}
if not unfolded then return false end
{_EVEN_IF_FULL}{_FORGET_UNDO}
if number('replaces') == 1 then
    call('UNLINK', rows)
    call('HSET', state, 'rows', 0)
end
if call('EXISTS', draft) == 1 and call('RENAMENX', draft, rows) == 0 then
    local cursor, items = unpack(call('HSCAN', draft, ARGV[6], 'COUNT', ARGV[7]))
    for first = 1, #items, 2000 do  -- Lua unpacks only so many
        local keys, last = {{}}, math.min(first + 1999, #items)
        for at = first, last, 2 do keys[#keys + 1] = items[at] end
        call('HINCRBY', state, 'rows', call('HSET', rows, unpack(items, first, last)))
        call('HINCRBY', state, 'draft', 0 - call('HDEL', draft, unpack(keys)))
    end
    return cursor
end
call('HSET', state, 'rows', number('rows') + number('draft'), 'format', get('draft_format'))
{_DROP_DRAFT}
"""

# Arguments: the keys to remove. Just after a commit, only a private store has a draft, and that has all its records.
PURGE = f"""{_IN_TURN}{_INTACT}{_EVEN_IF_FULL}
if unfolded then return 0 end
if drafter == me then
    call('HSET', state, 'draft_version', ARGV[2], 'draft', number('draft') - call('HDEL', draft, unpack(ARGV, 6)))
else
    call('HSET', state, 'writer', me, 'version', ARGV[2], 'rows', number('rows') - call('HDEL', rows, unpack(ARGV, 6)))
end
return 1
"""

# Arguments: a cursor and a count, with the hash as the last key. A cursor means nothing after a restart, so this
# also says which run it is of.
SCAN = """
local cursor, items = unpack(call('HSCAN', KEYS[#KEYS], ARGV[2], 'COUNT', ARGV[3]))
local keys, info = {}, redis.pcall('INFO', 'server')
for at = 1, #items, 2 do keys[#keys + 1] = items[at] end
return {cursor, table.concat(keys), type(info) == 'string' and string.match(info, 'run_id:(%x+)')}
"""


class WriterLock:
    """The right to write a namespace, which a heartbeat thread keeps.

    Its owner keeps raising a counter, and loses the lock only to a job that sees that stop. So no clocks are compared,
    and an outage of the server costs nobody their lock.
    """

    def __init__(self, connection: RedisConnection, namespace: Namespace) -> None:
        self._connection, self._namespace = connection, namespace
        self._owner = Owner()
        self._released = threading.Event()
        self._asked = self._taken = False

    @property
    def taken(self) -> bool:
        """Whether it was ever taken. Only the server knows if it is still ours."""
        return self._taken

    @property
    def inherited(self) -> bool:
        return self._owner.is_forked

    def look(self) -> StoreState:
        return StoreState.decode(self._connection.call(self._namespace.look()), self._connection.address)

    def watch(self) -> tuple[StoreState, bool]:
        """Waits until another owner leaves, beats or counts as dead. Returns the state, and whether it is alive."""
        first = state = self.look()
        for _ in range(2 * MISSED_BEATS):
            if state.owner in ("", self._namespace.token):
                break
            time.sleep(BEAT_SECONDS / 2)
            state = self.look()
            if state.owner and state.beat != first.beat:
                return state, True
        return state, False

    def take(self, state: StoreState) -> bool:
        """Takes the lock, unless any job has taken or renewed the lock since `state`."""
        self._asked = True
        if not self._connection.call(self._namespace.script(TAKE, int(self._namespace.private), state.beat)):
            return False
        if not self._taken:
            with contextlib.suppress(RuntimeError):  # a process that commits as it ends may start no more threads
                start_thread("embank-redis-heartbeat", self._beat)
            self._taken = True
        return True

    def release(self) -> None:
        """Gives the lock up, with one try. If the server is away, it will look as if this job was killed."""
        self._released.set()
        self._connection.close()
        if self._asked and not self.inherited:
            with contextlib.closing(self._brief_connection()) as connection, contextlib.suppress(StoreError):
                connection.call(self._namespace.script(REMOVE if self._namespace.private else RELEASE))

    def _brief_connection(self) -> RedisConnection:
        return RedisConnection(self._connection.address, min(self._connection.timeout, _BEAT_TIMEOUT), retries=0)

    def _beat(self) -> None:
        steady = 0
        with contextlib.closing(self._brief_connection()) as connection:
            while not self._released.wait(BEAT_SECONDS):
                # Just after an outage, every job looks abandoned.
                sweep = [ABANDONED_SECONDS] if steady >= MISSED_BEATS else []
                try:
                    connection.call(self._namespace.script(BEAT, int(self._namespace.private), *sweep))
                    steady += 1
                except StoreError:
                    steady = 0
