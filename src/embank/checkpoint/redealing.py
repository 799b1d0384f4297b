"""Deals the ids of a saved Pruned or Dynamic table out again, to another number of shards.

Rows go with their ids. A shard that gets more ids than it has rows keeps the ones that its map would keep.
"""

from collections.abc import Iterable, Mapping
from dataclasses import astuple, fields, replace

import numpy as np
import torch
from torch import Tensor

from embank.checkpoint.shards import FRESH, UNUSED
from embank.engine.splits import Split
from embank.ids.learner import Progress
from embank.kernels.arrays import ROUND_ROBIN

State = Mapping[str, Tensor]


def redeal(saved: Iterable[State], count: int, split: Split, shard: int, own: State) -> tuple[np.ndarray, State]:
    """From the states of `count` saved maps: the saved row that each of the shard's takes, and a state like `own`."""
    counters: list[Tensor] = []

    def noted() -> Iterable[State]:
        for state in saved:
            counters.append(state["counters"])
            yield state

    state = {name: torch.zeros_like(array, device="cpu") for name, array in own.items()}
    sources = (_pruned if split.rule == ROUND_ROBIN else _dynamic)(noted(), count, split, shard, state)
    progress, totals = Progress(*counters[0][: len(fields(Progress))].tolist()), torch.stack(counters).sum(0).tolist()
    moved = split.share(Progress(*totals[: len(fields(Progress))]).moved, shard)
    traffic = [split.share(total, shard) for total in totals[len(fields(Progress)) :]]
    state["counters"] = torch.tensor([*astuple(replace(progress, moved=moved)), *traffic], device="cpu")
    return sources.numpy(), state


def _dynamic(saved: Iterable[State], count: int, split: Split, shard: int, state: State) -> Tensor:
    names, found, first = [name for name in ("owners", "stamps", "uses") if name in state], [], 0
    for one in saved:
        rows = ((one["stamps"] > 0) & (split.locate(one["owners"])[0] == shard)).nonzero()[:, 0]
        found.append([rows + first, *(one[name][rows] for name in names)])
        first += len(one["owners"])
    rows, *arrays = map(torch.cat, zip(*found, strict=True))
    kept = _strongest(arrays[-1], len(state["owners"]))
    for name, array in zip(names, arrays, strict=True):
        state[name][: len(kept)] = array[kept]
    return torch.full_like(state["owners"], UNUSED).index_copy_(0, torch.arange(len(kept), device="cpu"), rows[kept])


def _pruned(saved: Iterable[State], count: int, split: Split, shard: int, state: State) -> Tensor:
    """Every row needs an owner, so ids that had none fill those that are left."""
    counts, first, id_space = state["entries"], 0, 0
    sources = torch.full_like(counts, FRESH, dtype=torch.int64)
    for number, one in enumerate(saved):
        ids = torch.arange(len(one["entries"]), device="cpu") * count + number
        wanted = (ids % split.count == shard) & (ids // split.count < len(counts))
        entries, ids = one["entries"][wanted].long(), ids[wanted] // split.count
        counts[ids] = torch.where(entries < 0, ~entries, one["uses"][entries.clamp(min=0)]).int()
        sources[ids] = torch.where(entries < 0, FRESH, entries + first)
        first, id_space = first + len(one["owners"]), id_space + len(one["entries"])
    if id_space != split.table.id_limit:
        raise ValueError(f"it was saved with {id_space} ids")
    kept = _strongest(counts + ((sources != FRESH).long() << 32), len(state["uses"]))
    rows = torch.arange(len(kept), device="cpu")
    state["uses"].copy_(counts[kept])
    state["owners"].fill_(-1)[rows] = kept.int()
    counts.bitwise_not_()[kept] = rows.int()
    return torch.full_like(state["owners"], UNUSED, dtype=torch.int64).index_copy_(0, rows, sources[kept])


def _strongest(ranks: Tensor, count: int) -> Tensor:
    """The places of the `count` highest, in order."""
    return ranks.topk(min(count, len(ranks)), sorted=False).indices.sort().values
