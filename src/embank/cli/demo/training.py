"""The trainer: tables on disk behind a small cache, one of them pruned, and published while they learn."""

import time
from collections.abc import Generator
from typing import NamedTuple

import torch
import torch.nn.functional as F

import embank
from embank import Cache, EmbeddingBags, Publisher, Table
from embank.cli.demo.traffic import DIM, DemoConfig, new_head
from embank.ids import IdStats, Pruned
from embank.stores import Disk

REQUESTS = 1024  # in a step
PUBLISH_EVERY = 10  # steps


class TrainerReport(NamedTuple):
    """A report of the trainer. The hit rate and the speed are since the one before."""

    step: int
    version: int | None
    auc: float
    hit_rate: float
    samples_per_second: float
    items: IdStats


def train(config: DemoConfig, stops: list[int]) -> Generator[TrainerReport, None, None]:
    """Trains, and yields a report after each step in `stops`, once that step is in the log."""
    torch.manual_seed(0)
    disk = Disk(config.folder / "trainer")
    traffic = config.traffic(seed=1)
    head = new_head()
    tables = [
        Table("user", config.rows, DIM, storage=disk),
        Table("item", config.rows, DIM, storage=disk, ids=Pruned(id_space=config.items, interval=100)),
    ]
    bags = EmbeddingBags(tables, cache=Cache(config.cache_bytes))
    optimizer = embank.optim.Combined(embank.optim.RowwiseAdagrad(bags, lr=0.05), torch.optim.Adam(head.parameters()))
    loader = (traffic.draw(REQUESTS) for _ in range(stops[-1]))

    def extra() -> dict[str, object]:
        return {"head": head.state_dict(), "time": time.time()}

    try:
        with Publisher(bags, config.log, precision="int8", every=PUBLISH_EVERY, extra=extra) as publisher:
            samples, since = 0, time.perf_counter()
            for step, (batch, labels) in enumerate(embank.prefetching(loader, bags), 1):
                F.binary_cross_entropy_with_logits(head(bags(batch)), labels).backward()
                optimizer.step()
                optimizer.zero_grad()
                samples += len(labels)
                if step in stops:
                    publisher.flush()
                    hit_rate, speed = bags.cache_stats().total.hit_rate, samples / (time.perf_counter() - since)
                    auc = traffic.auc(bags, head)
                    yield TrainerReport(step, publisher.version, auc, hit_rate, speed, bags.id_stats()["item"])
                    bags.reset_cache_stats()
                    samples, since = 0, time.perf_counter()
    finally:
        bags.close(commit=False)  # nobody will open these tables again
