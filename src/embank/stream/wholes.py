"""Which snapshots of a log's parts make a whole version. A replica loads those, and a publisher keeps them."""

import contextlib
import functools
from collections.abc import Callable

from embank.stream.head import Head, Servable, Span
from embank.stream.logs import Log
from embank.stream.message import DamagedError


def newest_whole(head_of: Callable[[int], Head | None]) -> list[Servable]:
    """For each rank, the snapshot that serves the newest stamp which all ranks have. Empty if there is no such stamp.

    `head_of` gives the head of a rank's log. The first rank's says how many ranks there are.
    """
    served = functools.cache(lambda rank: head.servables if (head := head_of(rank)) else [])
    for leader in served(0):
        if not leader.span:
            return [leader]
        choices: list[dict[Servable, Span]] = []
        for rank in range(leader.span.parts):
            choices.append({one: one.span for one in served(rank) if one.span and one.span[:2] == leader.span[:2]})
            if not choices[-1]:
                break
        for stamp in sorted({span.last for own in choices for span in own.values()}, reverse=True):
            whole = [next((one for one in own if own[one].first <= stamp <= own[one].last), None) for own in choices]
            if all(whole):
                return [one for one in whole if one]
    return []


def newest_whole_in(log: Log) -> list[Servable]:
    """`newest_whole` of a log and its parts, taking a damaged head for a missing one."""

    def head_of(rank: int) -> Head | None:
        with contextlib.closing(log.part(rank)) as part, contextlib.suppress(DamagedError):
            return Head.parse(part.head())
        return None

    return newest_whole(head_of)
