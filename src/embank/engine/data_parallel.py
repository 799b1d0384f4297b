"""Refuses plain tables whose copies differ between the ranks of a data-parallel model, or would come to."""

from collections import Counter

import numpy as np
import torch.distributed as dist
import xxhash

from embank._util.torch_internals import default_store, fsdp_roots, running_ddp
from embank.engine.trainer import Trainer
from embank.errors import UsageError
from embank.tables.table_set import TableSet

DRIFT = (
    "{} does not exchange the gradients of embank tables, so each rank's copy would drift apart. Use "
    "embank.distributed.ShardedBags, or freeze the tables"
)

has_ranks = dist.is_initialized if dist.is_available() else bool
_compared = Counter[str]()  # modules so far, by ranks and tables. Each rank counts the same ones


def check_copies(trainer: Trainer) -> None:
    """Precedes a lookup in a job with ranks. `is_under_ddp` refuses what trains under DDP."""
    trains = bool(trainer.trainable())
    if trainer.tables.sharding or trainer.policy or (trainer.is_compared and not trains) or dist.get_world_size() == 1:
        return
    wrappers = [("FSDP", *one) for one in fsdp_roots()]
    if not trains and (ddp := running_ddp()) is not None:
        wrappers.append(("DistributedDataParallel", ddp, dist.get_process_group_ranks(ddp.process_group)))
    for name, root, ranks in wrappers:
        if len(ranks) > 1 and any(vars(module).get("trainer") is trainer for module in root.modules()):
            if trains:
                raise UsageError(DRIFT.format(name))
            _compare_draws(trainer.tables, name, ranks)
            break
    trainer.is_compared = True


def _compare_draws(tables: TableSet, wrapper: str, ranks: list[int]) -> None:
    """Uses the job's store and no collective call, so a rank that never looks these tables up makes none wait."""
    if tables.init_keys[0] is None:
        return
    row, digest = np.zeros(1, np.int64), xxhash.xxh3_64()
    for table, storage in enumerate(tables.storages):
        if (found := tables.read_bytes(table, row).tobytes()) == storage.init.weights(row).tobytes():
            digest.update(found)  # it was never loaded or written
    _compared[key := ascii([ranks, *(table.name for table in tables.declared)])] += 1
    own = digest.hexdigest()
    if default_store().compare_set(f"embank/{_compared[key]}/{key}", "", own) != own.encode():
        raise UsageError(
            f"these frozen tables have drawn other first rows than on another rank, and {wrapper} does not copy "
            "rows. Give the module a seed=, or call torch.manual_seed with one number on all ranks"
        )
