"""The error that a user's data causes."""

from collections.abc import Iterable

from embank.errors import EmbankError


class DataError(EmbankError, ValueError):
    """A click log cannot be trained on. The message starts with the file and the place."""

    def __init__(self, place: object, problem: str) -> None:
        super().__init__(f"{place}: {problem}")


def brief(names: Iterable[object], limit: int = 6) -> str:
    """The first few of `names`, for a one-line message."""
    texts = [str(name) for name in names]
    more = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more
