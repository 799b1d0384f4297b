"""A module whose tables are in stores, beside one that has the same tables in memory."""

from dataclasses import replace

import torch

from embank import EmbeddingBags, Table
from embank.init import Normal
from tests.support.reference import assert_same_bits, tensors_of, weights_of

TABLES = [
    Table("a", 60, 8, features={"a": "sum", "history": None}, init=Normal()),
    Table("b", 45, 8, pooling="mean"),
    Table("c", 30, 5, dtype=torch.float16, init=Normal()),
]


class Twins:
    """`stores` has a store, or None, for each table. Whatever is done to both must give the same bits."""

    def __init__(self, stores, cache, device="cpu", tables=TABLES, **options):
        options.setdefault("seed", 0)
        stores = stores if isinstance(stores, list) else [stores] * len(tables)
        away = [replace(table, storage=store) for table, store in zip(tables, stores, strict=True)]
        self.cached = EmbeddingBags(away, cache=cache, device=device, **options)
        self.plain = EmbeddingBags(tables, device=device, **options)
        self.both, self.optimizers = (self.cached, self.plain), []

    def optimize(self, kind, **options):
        self.optimizers = [kind(bags, **{"lr": 0.05, **options}) for bags in self.both]
        return self

    def forward(self, batch):
        outputs = [tensors_of(bags(batch)) for bags in self.both]
        assert_same_bits(*outputs)
        return outputs

    def backward(self, batch=None, outputs=None):
        for tensors in outputs or self.forward(batch):
            sum((tensor.float() - 1).square().sum() for tensor in tensors).backward()

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def train(self, *batches):
        for batch in batches:
            self.backward(batch)
            self.step()

    def check(self):
        assert_same_bits(*map(weights_of, self.both))
        if self.optimizers:
            assert_same_bits(*map(state_of, self.optimizers))


def state_of(optimizer):
    state = optimizer.state_dict()["state"]
    return {n: {name: (c[:] if c.shape else c).cpu().clone() for name, c in state[n].items()} for n in state}
