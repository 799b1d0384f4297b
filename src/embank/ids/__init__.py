"""Id maps, which let a table with few rows serve many ids. See docs/ids.md."""

from embank.ids.declarations import Dynamic, Hashed, IdMap, Pruned, finder_for, torchrec_schedule
from embank.ids.finders import Finder
from embank.ids.learner import IdStats
from embank.ids.pruner import Pruner, remap

__all__ = [
    "Dynamic",
    "Finder",
    "Hashed",
    "IdMap",
    "IdStats",
    "Pruned",
    "Pruner",
    "finder_for",
    "remap",
    "torchrec_schedule",
]
