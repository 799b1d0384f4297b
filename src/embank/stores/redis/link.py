"""One connection to a Redis server, with pipelining and bounded retries."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from embank.errors import StoreError
from embank.stores.redis.address import Address, Refusal
from embank.stores.redis.wire import Replies

Part = TypeVar("Part")

_IN_FLIGHT = 3  # enough that the server need not wait for us
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 2.0
_PASSING = ("LOADING", "BUSY", "MASTERDOWN")


class Link:
    """It connects at first use, and again after a failure or a fork."""

    def __init__(self, address: Address, timeout: float, retries: int) -> None:
        self.address, self.timeout, self.retries = address, timeout, retries
        self._connection: Any = None

    def call(self, request: bytes) -> Any:
        """The reply to one command."""
        results = []
        self.pipeline([request], lambda part: part, lambda _, replies: results.append(replies.next()))
        return results[0]

    def pipeline(
        self,
        parts: Sequence[Part],
        request: Callable[[Part], bytes | memoryview],
        receive: Callable[[Part, Replies], None],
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
                if isinstance(error, Refusal) and not str(error).startswith(_PASSING):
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
        if self._connection and self._connection.pid == os.getpid():
            return
        self.close()
        self._connection = self.address.connect(self.timeout)
        self._socket = self._connection._sock  # redis-py would make an object of every row, with the GIL held
        self._replies = Replies(self._socket)
