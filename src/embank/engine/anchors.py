"""Chooses the handles that put a lookup in the autograd graph."""

from torch.nn import Parameter

_TRUSTED_AFTER = 16  # backward passes


class Anchors:
    """`backward(inputs=...)` sees only the handles that are in the graph, but each costs a step 2 to 3 µs.

    So all are there at first, and for good once `selective` is set. In other loops one soon stands for all.

    Attributes:
        selective: Whether a pass was seen to list tables, or a step lacked a gradient and so may have followed one.
    """

    def __init__(self, handles: list[Parameter]) -> None:
        self._handles, self.passes, self.selective = handles, 0, False

    def of(self, tables: frozenset[int]) -> list[Parameter]:
        """Either all handles, or that of one of `tables`."""
        if self.selective or self.passes < _TRUSTED_AFTER:
            return self._handles
        return [self._handles[next(iter(tables))]]

    def meant(self, listed: frozenset[int]) -> frozenset[int]:
        """The tables that a pass is for, if it is for the handles of these."""
        return listed
