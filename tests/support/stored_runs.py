"""One run of training, with its tables anywhere. Equal numbers of steps must give equal bits."""

from dataclasses import replace

import torch

from embank import Cache, EmbeddingBags, optim
from tests.support.reference import assert_same_bits, random_batch, train, weights_of
from tests.support.twins import TABLES, state_of


class Run:
    """`stores` has a store, or None, for each table."""

    def __init__(self, stores=None, kind=optim.Adam, cache=Cache(1500), seed=7, device="cpu", tables=TABLES, **options):  # noqa: B008
        stores = stores if isinstance(stores, list) else [stores] * len(tables)
        away = [replace(table, storage=store) for table, store in zip(tables, stores, strict=True)]
        self.bags = EmbeddingBags(away, cache=cache if any(stores) else None, seed=seed, device=device)
        self.optimizer = kind(self.bags, lr=0.05, **options) if kind else None
        self.both = self.bags, self.optimizer

    def batch(self, number):
        torch.manual_seed(number)
        return random_batch(self.bags, sizes=3)

    def train(self, start, stop):
        for number in range(start, stop):
            train(self.bags, self.optimizer, self.batch(number))
        return self

    def check(self, other):
        assert_same_bits(weights_of(self.bags), weights_of(other.bags))
        if self.optimizer and other.optimizer:
            assert_same_bits(state_of(self.optimizer), state_of(other.optimizer))


def segments_in(folder):
    return set(folder.glob("*.rows"))


def flip(path, offset=20):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
