"""Tables across the ranks of a torch.distributed job. docs/many-machines.md is the guide."""

from embank.distributed.bags import ShardedBags
from embank.distributed.plan import Plan
from embank.engine.data_parallel import keep_local

__all__ = ["Plan", "ShardedBags", "keep_local"]
