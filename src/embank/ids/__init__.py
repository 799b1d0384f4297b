"""Id maps, which let a table with few rows serve many ids. See docs/ids.md.

An `IdMap` is what the user declares, and the `IdIndex` that it builds turns ids into rows. A new kind of map needs one
of each here, and its lookup in the kernels' `rows_of`. No other package reads an index's arrays.
"""

from embank.ids.declarations import Dynamic, Hashed, Pruned, torchrec_schedule
from embank.ids.pruned import remap
from embank.ids.trainable import IdStats
from embank.table import IdMap

__all__ = ["Dynamic", "Hashed", "IdMap", "IdStats", "Pruned", "remap", "torchrec_schedule"]
