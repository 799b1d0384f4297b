"""Id maps, which let a table with few rows serve many ids. See docs/ids.md.

An `IdMap` is what the user declares, and the `IdIndex` that it builds turns ids into rows. Other packages get an
index's arrays only whole, to save or serve them.

A new kind of map needs a class of each here, a case in `declaration_of` and in `state.served_index`, and its lookup in
`kernels.cpu.index` and `kernels.gpu.id_maps`. `tables.sharding` says how each kind is split among ranks.
"""

from embank.hashing import hash
from embank.ids.declarations import Dynamic, Hashed, Pruned, torchrec_schedule
from embank.ids.pruned import remap
from embank.ids.trainable import IdStats
from embank.table import IdMap

__all__ = ["Dynamic", "Hashed", "IdMap", "IdStats", "Pruned", "hash", "remap", "torchrec_schedule"]
