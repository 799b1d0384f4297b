"""Fits the state of a `Pruned` or `Dynamic` map to an index with another number of rows, or of another kind."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from embank.errors import ConfigError
from embank.ids.declarations import Dynamic
from embank.ids.dynamic import counters_of
from embank.ids.index import State
from embank.ids.trainable import NEW_ROW, Progress, TrainableIdIndex, smallest
from embank.kernels.arrays import NO_ROW, ONE_USE
from embank.table import Table

_NONE = np.empty(0, np.int64)


class RowMoves(NamedTuple):
    """Where a table's rows come from, among those of an earlier one. Any row that is not named has its first values.

    Attributes:
        kept: This many of the first rows keep their numbers, unless `rows` names them.
        rows: The others that are given, in rising order.
        sources: The earlier row for each of those, or `NEW_ROW` for the first values of its entry in `ids`.
    """

    kept: int
    rows: np.ndarray = _NONE
    sources: np.ndarray = _NONE
    ids: np.ndarray = _NONE


class Fitted(NamedTuple):
    """A `state` for an index to load, the `moves` that its table's rows must make, and how many ids lose theirs."""

    state: State
    moves: RowMoves
    dropped: int

    def without_free_end(self) -> "Fitted":
        """Keeps no row after the last that has an id, so that a table which is far from full is cheap to copy."""
        is_held = _is_held(self.state)[: self.moves.kept].numpy()
        kept = len(is_held) - int(is_held[::-1].argmax()) if is_held.any() else 0
        return self._replace(moves=self.moves._replace(kept=kept))


class HeldIds(NamedTuple):
    """The ids that have rows.

    Attributes:
        ranks: int32. The higher, the later an id would be evicted.
        are_uses: Whether the ranks count uses, and not steps.
    """

    ids: Tensor
    rows: Tensor
    ranks: Tensor
    are_uses: bool = False

    def only(self, chosen: Tensor) -> "HeldIds":
        return HeldIds(self.ids[chosen], self.rows[chosen], self.ranks[chosen], self.are_uses)

    def strongest(self, count: int) -> "HeldIds":
        """At most `count` of them, in the same order. The earlier of equals wins."""
        return self if len(self.ids) <= count else self.only(smallest([~self.ranks], count)[0])


def held_in(state: State) -> HeldIds:
    """Those of a map's state, in the order of their rows."""
    rows = _is_held(state).nonzero()[:, 0]
    ranks = state["uses" if "uses" in state else "stamps"]
    return HeldIds(state["owners"][rows].long(), rows, ranks[rows], "uses" in state)


def _is_held(state: State) -> Tensor:
    return state["stamps"] != 0 if "stamps" in state else state["owners"] >= 0


def check_sightings(table: Table, saved: State, shards: int) -> None:
    """Refuses to grow a table, or one of `shards`, if that alone would give it more counters than `saved` has.

    No id's count can be recovered from them, so it would admit other ids than a table that was large from the start.
    """
    ids, before = table.ids, len(saved.get("sightings", ()))
    if isinstance(ids, Dynamic) and not ids.sightings and 0 < before < counters_of(ids, table.rows):
        raise ConfigError(
            f"table {table.name!r} counts the ids that await admission in {before * shards:,} counters. With more "
            f"rows it would get more of them, and lose those counts. Declare it with Dynamic(sightings="
            f"{before * shards}, ...) to keep them, or with a larger number to count anew"
        )


def resized(index: TrainableIdIndex, saved: State, in_place: bool = False) -> Fitted:
    """Fits the state of a map of the same kind and id space, in which as few rows move as can.

    If there are too few rows, the strongest ids keep theirs. If `Pruned` has more, the most used other ids get them.
    With `in_place`, the state has the arrays of `index`, which must be new and on the device of `saved`.
    """
    device = saved["owners"].device
    state = {name: one if in_place else torch.zeros_like(one, device=device) for name, one in index.state().items()}
    for name in {"entries", "sightings"} & state.keys() & saved.keys():
        if state[name].shape == saved[name].shape:  # sightings are found by a hash that depends on their number
            state[name].copy_(saved[name])
    is_pruned = index.id_space is not None
    if is_pruned:
        state["owners"].fill_(-1)
    room, before = (len(one["uses" if is_pruned else "stamps"]) for one in (state, saved))
    by_row, kept = {"owners", "stamps", "uses"} & state.keys() & saved.keys(), min(room, before)
    for name in by_row:
        state[name][:kept] = saved[name][:kept]

    rows = sources = torch.empty(0, dtype=torch.int64, device=device)
    dropped = 0
    if room < before:
        staying = (held := held_in(saved)).strongest(room).rows
        dropped, sources = len(held.rows) - len(staying), staying[staying >= room]
        is_free = torch.ones(room, dtype=torch.bool, device=device).index_fill_(0, staying[staying < room], False)
        rows = is_free.nonzero()[: len(sources), 0]
        for name in by_row:
            blank = -1 if is_pruned and name == "owners" else 0
            state[name][:room].masked_fill_(is_free, blank)[rows] = saved[name][sources]
        if is_pruned:  # an id without a row has its count, inverted, as its entry
            state["entries"][held.ids] = ~held.ranks
            now = held_in(state)
            state["entries"][now.ids] = now.rows.int()
    elif room > before and is_pruned:
        rows, ids = torch.arange(before, room, device=device), smallest([state["entries"]], room - before)[0]
        state["uses"][rows], state["owners"][rows] = ~state["entries"][ids], ids.int()
        state["entries"][ids], sources = rows.int(), torch.full_like(rows, NEW_ROW)

    progress, traffic = Progress.decode(saved["counters"])
    progress.evicted += dropped
    state["counters"] = torch.tensor(progress.encode(traffic), device=device)
    moves = (array.cpu().numpy() for array in (rows, sources, state["owners"][rows].long()))
    return Fitted(state, RowMoves(kept, *moves), dropped)


def adopted(index: TrainableIdIndex, held: HeldIds) -> Fitted:
    """A state in which the strongest of any table's ids have rows, as after one step. They must be in its id space."""
    chosen = held.strongest(index.rows)
    count, ones = len(chosen.ids), torch.ones_like(chosen.ranks)
    saved = {"counters": torch.tensor(Progress(steps=1).encode([0] * 3), device="cpu")}
    saved["uses"] = chosen.ranks if held.are_uses else ones * ONE_USE
    if index.id_space is None:
        saved |= {"owners": chosen.ids, "stamps": ones}
    else:
        saved |= {"owners": chosen.ids.int(), "entries": ones.new_full((index.id_space,), NO_ROW)}
        saved["entries"][chosen.ids] = torch.arange(count, dtype=torch.int32, device="cpu")
    state, added, _ = resized(index, saved)
    first = np.arange(count), chosen.rows.numpy(), chosen.ids.numpy()
    moves = (np.concatenate(parts) for parts in zip(first, added[1:], strict=True))
    return Fitted(state, RowMoves(0, *moves), len(held.ids) - count)
