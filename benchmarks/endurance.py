"""Trains for a long time with every feature on, and fails if anything that the process holds keeps growing.

python -m benchmarks.endurance [--steps 100000]

Each line has the peaks of a twentieth of the run. The first third is for warming up: the peak of the last third is
held against that of the second. It measures no time, and needs Linux's /proc.
"""

import argparse
import contextlib
import itertools
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import embank
from embank import Batch, Cache, EmbeddingBags, Table, optim
from embank.ids import Dynamic, Hashed, Pruned
from embank.stores import Disk

ID_SPACE, DIM, MICRO_BATCHES = 50_000, 16, 2
PUBLISH_EVERY, MEASURE_EVERY, SAVE_EVERY, LOAD_EVERY = 10, 50, 500, 10_000
# How far a peak may rise by chance. Folders fill and empty in cycles, and the allocator keeps some freed memory.
SLACK = {"own MiB": 4, "RSS MiB": 8, "blocks": 5000, "threads": 0, "files": 3, "mappings": 12, "disk MiB": 8}


def tables_in(store):
    stored = dict(storage=store, dtype=torch.float16)
    return [
        Table("user", 4_000, DIM, ids=Dynamic(admit_after=2, evict="lfu"), **stored),
        Table("item", 4_000, DIM, features={"item": "sum", "seen": None}, ids=Pruned(ID_SPACE, interval=100), **stored),
        Table("query", 20_000, DIM, pooling="mean", ids=Hashed(), **stored),
        Table("page", ID_SPACE, DIM, **stored),
        Table("session", 2_000, DIM, ids=Dynamic(max_age=200)),
    ]


def batches(features):
    """Skewed ids whose favourites drift, so that rows never stop changing hands. Two ranks, and sizes that vary."""
    rng, bounded = np.random.default_rng(0), np.isin(features, ["item", "seen", "page"])
    for number in itertools.count():
        sizes = rng.integers(0, 9, (len(features), 2))
        offsets = np.append(0, rng.integers(0, 5, sizes.sum()).cumsum())
        counts = np.diff(offsets[np.append(0, sizes.sum(1).cumsum())])
        ids = (rng.random(offsets[-1]) ** 4 * ID_SPACE).astype(np.int64) + number
        ids = np.where(bounded.repeat(counts), ids % ID_SPACE, ids << 20)
        weights = torch.from_numpy(rng.random(len(ids), np.float32)) if number % 2 else None
        yield Batch(torch.from_numpy(ids), torch.from_numpy(offsets), weights, batch_sizes=sizes.tolist())


def measure(folder):
    """`blocks` are Python's small objects. `own` leaves out mapped files, whose pages the system can take back."""
    status = {name: int(n) for name, n in re.findall(r"(\w+):\s+(\d+)", Path("/proc/self/status").read_text())}
    sizes = {}  # by inode, since a checkpoint links the store's files
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                found = os.stat(os.path.join(parent, name))
                sizes[found.st_ino] = found.st_size
    return {
        "own MiB": status["RssAnon"] / 1024,
        "RSS MiB": status["VmRSS"] / 1024,
        "blocks": sys.getallocatedblocks(),
        "threads": status["Threads"],
        "files": len(os.listdir("/proc/self/fd")),
        "mappings": Path("/proc/self/maps").read_text().count("\n"),
        "disk MiB": sum(sizes.values()) / 2**20,
    }


def growing(history):
    """The measures whose peak is still rising. `history` has a row for each reading."""
    _, second, last = (part.max(0) for part in np.array_split(history, 3))
    return [name for (name, slack), rise in zip(SLACK.items(), last - second, strict=True) if rise > slack]


def check_served(publisher, replica, bags, batch):
    publisher.flush()
    deadline = time.monotonic() + 60
    while replica.version != publisher.version:
        assert time.monotonic() < deadline, f"the replica is stuck: {replica.error}"
        time.sleep(0.005)
    torch.testing.assert_close(replica(batch), embank.quantize(bags, "int8")(batch), rtol=0, atol=0)


def run(folder, steps):
    bags = EmbeddingBags(tables_in(Disk(folder / "store")), cache=Cache("256KiB"), seed=0)
    optimizer = optim.Combined(
        optim.Adam(bags, lr=0.01, tables=["user", "page"]),
        optim.RowwiseAdagrad(bags, lr=0.05, tables=["item", "query", "session"]),
    )
    loader = embank.prefetching(batches(bags.features), bags, depth=2)
    history = np.zeros((steps // MEASURE_EVERY, len(SLACK)))
    line = max(1, len(history) // 20)
    print(f"{'step':>8}", *(f"{name:>9}" for name in SLACK))
    with (
        embank.Publisher(bags, folder / "log", precision="int8", every=PUBLISH_EVERY) as publisher,
        embank.Replica(folder / "log").follow() as replica,
    ):
        for step in range(1, steps + 1):
            for batch in itertools.islice(loader, MICRO_BATCHES):
                pooled, unpooled = bags(batch)
                ((pooled - 1).square().sum() + (unpooled["seen"] - 1).square().sum()).backward()
            optim.clip_grad_norm_(bags, 10.0)
            optimizer.step()
            optimizer.zero_grad()
            replica(batch)
            if step % SAVE_EVERY == 0 or step == steps:
                check_served(publisher, replica, bags, batch)
                embank.save(folder / "checkpoint", bags, optimizer)
            if step % LOAD_EVERY == 0:
                embank.load(folder / "checkpoint", bags, optimizer)
            if step % MEASURE_EVERY == 0:
                history[(count := step // MEASURE_EVERY) - 1] = list(measure(folder).values())
                if count % line == 0:
                    print(f"{step:8,}", *(f"{peak:9,.0f}" for peak in history[count - line : count].max(0)), flush=True)
        evicted, moved = bags.cache_stats().total.evictions, sum(one.moved for one in bags.id_stats().values())
        print(f"{evicted:,} evictions from the cache, {moved:,} rows changed hands, {replica.version:,} versions")
    bags.close()
    return history


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    steps = parser.parse_args().steps
    if steps < 3 * MEASURE_EVERY:
        parser.error(f"--steps must be at least {3 * MEASURE_EVERY}")
    with tempfile.TemporaryDirectory(prefix="embank-endurance-") as folder:
        names = growing(run(Path(folder), steps))
    if names:
        sys.exit(f"still growing: {', '.join(names)}")
    print("nothing keeps growing")


if __name__ == "__main__":
    main()
