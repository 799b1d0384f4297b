"""`topk` over a sharded table: every rank searches its own rows for the queries of all."""

from collections.abc import Callable

import torch
from torch import Tensor

from embank._util.communicator import Communicator
from embank.errors import UsageError
from embank.tables.items import Chunk
from embank.tables.search import Search


def search_shards(ranks: Communicator, name: str, own: Search, search_here: Callable[[Tensor], Chunk]) -> Chunk:
    """Collective. The result for this rank's queries. `search_here` gives that of this rank's rows for any queries."""
    calls, counts = zip(*ranks.gather(((name, own.k), len(own.queries))), strict=True)
    if len(set(calls)) > 1:
        raise UsageError(f"all ranks must give topk the same table and k, and they have given {sorted(set(calls))}")
    if not any(counts):
        return own.over(())
    count, queries = len(own.queries), own.queries.cpu()
    everyones = queries.new_empty(sum(counts), queries.shape[1])
    ranks.all_to_all(everyones, queries.repeat(ranks.size, 1), list(counts), [count] * ranks.size)
    with ranks.together():
        scores, ids = (part.cpu() for part in search_here(everyones))
    widths = ranks.gather(scores.shape[1])  # a shard may have fewer than k ids
    arriving, leaving = [count * width for width in widths], [one * scores.shape[1] for one in counts]

    def returned(found: Tensor) -> Tensor:
        ranks.all_to_all(received := found.new_empty(sum(arriving)), found.flatten(), arriving, leaving)
        parts = zip(received.split(arriving), widths, strict=True)
        return torch.cat([part.view(count, width) for part, width in parts], 1).to(own.queries.device)

    return own.highest(returned(scores), returned(ids))
