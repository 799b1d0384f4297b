"""Keeps the copies of replicated tables equal: they start from the first rank's rows, and share their gradients.

Every rank ends up with the same gradient, summed in the same order, and so each can step by itself.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from embank._util.communicator import Communicator
from embank.engine.gradients import Sums
from embank.engine.trainer import Trainer
from embank.errors import ConfigError
from embank.stores.metadata import chunks
from embank.table import Table


def copy_from_first(ranks: Communicator, trainers: Sequence[Trainer]) -> None:
    """Collective. Gives all ranks the first one's rows, and its seeds, which decide how updates are rounded."""
    own = [[(t.name, t.rows, t.dim, t.dtype, t.ids) for t in trainer.tables.declared] for trainer in trainers]
    if ranks.any(ranks.first(own) != own):
        raise ConfigError("a data-parallel model needs the same tables on every rank")
    states = ranks.first([(one.tables.seed, one.tables.init_keys, one.tables.is_touched) for one in trainers])
    for trainer, (seed, init_keys, is_touched) in zip(trainers, states, strict=True):
        with trainer.lock:
            tables = trainer.tables
            tables.synchronize()
            tables.write_back_to_host()
            if ranks.rank:
                tables.reseed(seed, init_keys)
                tables.before_change(trainer.all_tables)
            for table in range(len(tables.declared)):
                weight = tables.verified(tables.own_column(table))
                for span in chunks(len(weight), weight[0].nbytes):
                    ranks.broadcast(weight[span])
            tables.is_touched = is_touched


def share_gradients(ranks: Communicator, trainers: Sequence[Trainer], scale: float, is_final: bool = True) -> None:
    """Collective. Replaces each rank's new gradients of replicated tables by `scale` times their sum over the ranks.

    Without `is_final`, the result still counts as new, to be shared with a further group.
    """
    sums = [trainer.pending.take_unshared() for trainer in trainers]
    places = [(n, table) for n, trainer in enumerate(trainers) for table in sorted(trainer.pending.replicated)]
    # A table that no rank has looked up gets no gradient, which is not the same as an empty one.
    own = [len(sums[n][table][0]) if table in sums[n] else -1 for n, table in places]
    counts = ranks.stack(torch.tensor(own, device="cpu")).numpy()
    used, counts = counts.max(0) >= 0, counts.clip(0)
    tables = [trainers[n].tables.declared[table] for n, table in places]
    is_dense = counts.sum(0) >= [table.rows for table in tables]
    shared: list[Sums] = [{} for _ in trainers]
    for device in dict.fromkeys(trainer.tables.device for trainer in trainers):
        is_here = used & [trainers[n].tables.device == device for n, _ in places]
        for dense in (False, True):
            if chosen := np.flatnonzero(is_here & (is_dense == dense)).tolist():
                parts = [sums[places[at][0]].get(places[at][1]) or _no_rows(tables[at], device) for at in chosen]
                declared = [tables[at] for at in chosen]
                joined = _reduce(ranks, declared, parts) if dense else _gather(ranks, parts, counts[:, chosen])
                for at, part in zip(chosen, joined, strict=True):
                    shared[places[at][0]][places[at][1]] = part
    for trainer, result in zip(trainers, shared, strict=True):
        trainer.pending.add_sums(result, scale, is_final)


_Rows = tuple[Tensor, Tensor]  # some rows' numbers, and their gradients


def _no_rows(table: Table, device: torch.device) -> _Rows:
    rows = torch.empty(0, dtype=torch.int64, device=device)
    return rows, rows.new_empty(0, table.dim, dtype=torch.float32)


def _gather(ranks: Communicator, parts: Sequence[_Rows], counts: np.ndarray) -> list[_Rows]:
    """Each table's rows of all ranks, one rank after another. `counts` is by rank and table."""
    dims = [values.shape[1] for _, values in parts]
    rows = _of_all_ranks(ranks, [rows for rows, _ in parts], counts)
    values = _of_all_ranks(ranks, [values.flatten() for _, values in parts], counts * dims)
    return [(own, flat.view(-1, dim)) for own, flat, dim in zip(rows, values, dims, strict=True)]


def _of_all_ranks(ranks: Communicator, pieces: list[Tensor], sizes: np.ndarray) -> list[Tensor]:
    spare = sizes.sum(1).max() - sizes.sum(1)  # all must send equally much
    received = ranks.each(torch.cat([*pieces, pieces[0].new_zeros(int(spare[ranks.rank]))]))
    by_rank = [one.split([*own, rest]) for one, own, rest in zip(received, sizes.tolist(), spare.tolist(), strict=True)]
    return [torch.cat(same) for same in zip(*by_rank, strict=True)][:-1]


def _reduce(ranks: Communicator, tables: Sequence[Table], parts: Sequence[_Rows]) -> list[_Rows]:
    """The same rows from an all-reduce of whole tables, which sends less once the ranks have more rows than those."""
    sizes = [size for table in tables for size in (table.rows * table.dim, table.rows)]
    buffer = parts[0][1].new_zeros(sum(sizes))
    blocks = buffer.split(sizes)
    wholes = [(flat.view(len(uses), -1), uses) for flat, uses in zip(blocks[::2], blocks[1::2], strict=True)]
    for (whole, uses), (rows, values) in zip(wholes, parts, strict=True):
        whole.index_add_(0, rows, values)
        uses.index_fill_(0, rows, 1)
    ranks.add_up(buffer)
    touched = [(uses.nonzero()[:, 0], whole) for whole, uses in wholes]
    return [(rows, whole if len(rows) == len(whole) else whole[rows]) for rows, whole in touched]
