"""What the demo's two sides share: its sizes, its dense layer, and made-up traffic of a ranking service."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from embank import Batch
from embank.cli.trainer import Scores

DIM = 32
ITEMS_SHOWN = 8
_HELD_OUT_REQUESTS, _HELD_OUT_BATCHES = 512, 16
_SCATTER = 2**31 - 1  # a prime, so popular ids lie all over their table


class Clicks(NamedTuple):
    batch: Batch
    labels: Tensor


class Traffic:
    """Draws requests, each of which shows one user several items.

    Popularity follows Zipf's law. Each id has a hidden effect on the odds of a click, the same in every process.
    """

    def __init__(self, users: int, items: int, seed: int) -> None:
        self._draws = torch.Generator().manual_seed(0)
        self._effects = {
            "user": torch.randn(users, generator=self._draws),
            "item": torch.randn(items, generator=self._draws),
        }
        self._held_out = [self.draw(_HELD_OUT_REQUESTS) for _ in range(_HELD_OUT_BATCHES)]
        self._draws.manual_seed(seed)

    def draw(self, requests: int) -> Clicks:
        samples = torch.arange(requests * ITEMS_SHOWN)
        users, items, request_of = self._ids("user", requests), self._ids("item", len(samples)), samples // ITEMS_SHOWN
        # A variable batch: a user is looked up once for all of a request's items, and `inverse` says who has which.
        batch = Batch.from_dict({"user": users, "item": items})
        batch.inverse = torch.stack([request_of, samples])
        logits = self._effects["user"][users][request_of] + self._effects["item"][items] - 1.5
        return Clicks(batch, torch.bernoulli(logits.sigmoid(), generator=self._draws))

    @torch.no_grad()
    def auc(self, tables: Callable[[Batch], Tensor], head: Callable[[Tensor], Tensor]) -> float:
        """Scores a model on requests that are never trained on."""
        scores = Scores()
        for batch, labels in self._held_out:
            scores.add(head(tables(batch)), labels)
        return scores.auc

    def _ids(self, name: str, count: int) -> Tensor:
        size = len(self._effects[name])
        ranks = size ** torch.rand(count, dtype=torch.float64, generator=self._draws)
        return ranks.long() * _SCATTER % size


class DemoConfig(NamedTuple):
    """What the trainer and the replica agree on beforehand. All that is learned goes through the log."""

    folder: Path
    rows: int  # of each table

    @property
    def log(self) -> Path:
        return self.folder / "log"

    @property
    def items(self) -> int:
        return 8 * self.rows

    @property
    def table_bytes(self) -> int:
        return 2 * self.rows * DIM * 4

    @property
    def cache_bytes(self) -> int:
        return self.table_bytes // 32

    def traffic(self, seed: int) -> Traffic:
        return Traffic(self.rows, self.items, seed)


def new_head() -> nn.Module:
    """The dense part of the model: from a user's and an item's vectors to the logit of a click."""
    return nn.Sequential(nn.Linear(2 * DIM, 1), nn.Flatten(0))
