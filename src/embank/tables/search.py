"""Exact search by inner product, over a table's chunks."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from embank.errors import BatchError, UsageError
from embank.ids import Hashed
from embank.kernels import cpu
from embank.table import MAX_STORED_ROWS, FrozenRowTable, Table, checked_size
from embank.tables.items import CHUNK, Chunk

_GROUP = 16  # scores that are passed over together if the best of them is too low
_QUERIES = 256  # in one matrix product
_FEW_QUERIES = 16  # for which BLAS is slow


class Search:
    """The `k` ids with the highest scores for each query, of all chunks so far.

    Selecting costs far more than a matrix product, so only the few groups of scores that can change the result are
    selected from.

    Attributes:
        queries: As a float32 matrix on the device.
        size: The bytes of rows, and again of scores, to work on at once.
    """

    def __init__(self, table: Table, queries: Any, k: int, device: torch.device) -> None:
        if isinstance(table.ids, Hashed):
            raise UsageError(
                f"table {table.name!r} is Hashed, so it does not know the ids of its rows: to search a table of raw "
                "ids, declare it with ids=embank.ids.Dynamic()"
            )
        try:
            queries = torch.as_tensor(queries).detach()
        except (TypeError, ValueError, RuntimeError) as error:
            raise BatchError(f"queries must be a tensor of numbers, not {type(queries).__name__}") from error
        if queries.shape[-1:] != (table.dim,) or queries.is_complex():
            found = f"{queries.dtype} of shape {tuple(queries.shape)}"
            raise BatchError(f"table {table.name!r} needs real queries of shape (..., {table.dim}), not {found}")
        self.k, self._shape = checked_size("k", k, MAX_STORED_ROWS), queries.shape[:-1]
        self._padding = table.frozen_row if isinstance(table, FrozenRowTable) else None  # chunks have this kind
        self.size = CHUNK if device.type == "cpu" else 8 * CHUNK  # a GPU is waited for once per product
        self.queries = queries.to(device, torch.float32).reshape(-1, table.dim)
        self._queries = self.queries.split(_QUERIES)
        none = [part.new_empty(len(part), 0 if len(part) else self.k) for part in self._queries]
        self._best = [(scores, scores.long()) for scores in none]
        self._scores = self._queries[0].new_empty(0)

    def over(self, chunks: Iterable[Chunk]) -> tuple[Tensor, Tensor]:
        """The scores and the ids, highest first."""
        width = max(self.size // (4 * max(len(self._queries[0]), 1)), self.k)
        for ids, rows in chunks:
            if self._padding is not None and not (kept := ids != self._padding).all():
                ids, rows = ids[kept], rows[kept]
            for start in range(0, len(ids) if len(self.queries) else 0, width):
                block = ids[start : start + width], rows[start : start + width].float()
                for part, queries in enumerate(self._queries):
                    self._best[part] = self._merged(*self._best[part], queries, *block)
        return self.highest(*(torch.cat(parts) for parts in zip(*self._best, strict=True)))

    def highest(self, scores: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The result, from a row of candidates for each query."""
        scores, places = scores.topk(min(self.k, scores.shape[1]))
        shape = (*self._shape, scores.shape[1])
        return scores.reshape(shape), ids.gather(1, places).reshape(shape)

    def _merged(self, best: Tensor, best_ids: Tensor, queries: Tensor, ids: Tensor, rows: Tensor) -> Chunk:
        count, groups = len(queries), len(rows) // _GROUP
        if len(self._scores) < count * len(rows):
            self._scores = queries.new_empty(count * len(rows))
        scores = self._scores[: count * len(rows)].view(-1, count)
        if rows.is_cpu and count <= _FEW_QUERIES:
            cpu.inner_products(rows.contiguous(), queries.contiguous(), scores)
        else:  # BLAS is faster with the rows on the left. Autocast leaves a call with `out` alone
            torch.mm(rows, queries.T, out=scores)
        places = torch.arange(groups * _GROUP, len(rows), device=rows.device).expand(count, -1)
        if groups:
            # A group is every `groups`-th score, so that the maximum is taken across vector registers, not within one.
            peaks = scores[: groups * _GROUP].view(_GROUP, groups, count).amax(0)
            needed = min(self.k, groups)
            if best.shape[1] == self.k:  # NaN counts as highest, as it does for torch.topk
                needed = min(needed, groups - int((peaks <= best.amin(1)).sum(0).min()))
            members = torch.arange(0, groups * _GROUP, groups, device=rows.device)
            chosen = peaks.T.topk(needed, sorted=False).indices[:, None] + members[:, None]
            places = torch.cat([chosen.flatten(1), places], 1)
        scores = torch.cat([best, scores.T.gather(1, places)], 1)
        best, order = scores.topk(min(self.k, scores.shape[1]), sorted=False)
        return best, torch.cat([best_ids, ids.take(places)], 1).gather(1, order)
