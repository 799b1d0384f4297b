"""Chooses the handles that put a lookup in the autograd graph."""

import math

from torch.nn import Parameter

_TRUSTED_AFTER = 16  # backward passes


class Anchors:
    """`backward(inputs=...)` sees only the handles that are in the graph, but each costs a step 2 to 3 µs.

    So all are there at first, and for good once a pass has chosen tables. In other loops one soon stands for all.
    """

    def __init__(self, handles: list[Parameter]) -> None:
        self._handles, self._plain_passes = handles, 0.0

    def of(self, tables: frozenset[int]) -> list[Parameter]:
        """Either all handles, or that of one of `tables`."""
        return self._handles if self._plain_passes < _TRUSTED_AFTER else [self._handles[next(iter(tables))]]

    def note_pass(self, chose_tables: bool) -> None:
        self._plain_passes += -math.inf if chose_tables else 1

    def note_missing_gradient(self) -> None:
        """A pass may have chosen only tables whose handles were left out."""
        self._plain_passes = min(self._plain_passes, 0)
