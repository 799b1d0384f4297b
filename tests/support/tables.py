"""Small sets of tables. Tests that share them also share their compiled kernels."""

import torch

from embank import Table
from embank.init import Normal


def mixed_tables(dtype=torch.float32):
    return [
        Table("user", 20, 16, init=Normal(), dtype=dtype),
        Table("item", 7, 10, features={"item": "sum", "history": None, "likes": "mean"}, init=Normal(), dtype=dtype),
        Table("tag", 300, 3, pooling=None, init=Normal()),
    ]


def pooled_tables():
    return [Table("a", 9, 16, init=Normal()), Table("b", 50, 10, features=["b", "c"], pooling="mean", init=Normal())]


def sequence_tables():
    return [Table("a", 9, 16, init=Normal()), Table("b", 50, 16, features=["b", "c"], init=Normal())]
