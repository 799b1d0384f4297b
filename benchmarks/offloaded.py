"""Times int8 lookups that are served from disk: `python -m benchmarks.offloaded`."""

import argparse
import copy
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

import embank
from benchmarks.cache import HITS, touched
from benchmarks.stores import evict
from benchmarks.timing import looker, print_header, print_row, race
from benchmarks.workloads import Shape
from embank import Cache, Prefetcher
from embank.stores import Disk

REQUEST = Shape("request", 8, 2_000_000, (64,), 32, 10)
ROW_BYTES = 64 + 4


def offloaded(plain, folder, rows):
    bags = copy.deepcopy(plain)
    bags.register_prefetcher(Prefetcher(Disk(folder), Cache(rows * ROW_BYTES)))
    return bags


def all_cached(root):
    print_header("every row cached", "in memory ms", "from the cache ms", "ratio")
    for shape in [*HITS, REQUEST, Shape("one sample", 26, 100_000, (64,), 1, 1)]:
        plain, batches = embank.quantize(shape.module(), "int8"), shape.batches()
        bags = offloaded(plain, root / shape.name, sum(map(len, touched(shape, batches))))
        assert all(torch.equal(bags(batch), plain(batch)) for batch in batches)
        bags.reset_cache_stats()
        memory, cached = race({module: looker(module, batches) for module in (plain, bags)}).values()
        assert bags.cache_stats().total.hit_rate == 1
        print_row(shape.name, memory, cached, f"{cached.median / memory.median:.2f}x")
        bags.close()


def latency(bags, batch):
    start = time.perf_counter()
    bags(batch)
    return time.perf_counter() - start


def from_disk(root, rounds=20, burst=20):
    """No request comes twice. A cold store has its files evicted before each burst of requests."""
    plain, batches = embank.quantize(REQUEST.module(), "int8"), REQUEST.batches(5 * rounds * burst)
    bags = offloaded(plain, root / "requests", sum(map(len, touched(REQUEST, batches))) // 20)
    bursts = iter(np.array(batches, object).reshape(-1, burst))
    assert all(torch.equal(bags(batch), plain(batch)) for _ in range(rounds) for batch in next(bursts))
    torch.set_num_threads(1)
    print_header("page cache", "clients", "hit rate", "p50 ms", "p99 ms", "requests a second")
    for cold, clients in ((False, 1), (False, 4), (True, 1), (True, 4)):
        times, busy = [], 0
        bags.reset_cache_stats()
        with ThreadPoolExecutor(clients) as pool:
            for _ in range(rounds):
                if cold:
                    evict(root)
                start = time.perf_counter()
                times += pool.map(partial(latency, bags), next(bursts))
                busy += time.perf_counter() - start
        percentiles = (f"{seconds * 1e3:.2f}" for seconds in np.percentile(times, [50, 99]))
        rate = f"{bags.cache_stats().total.hit_rate:.0%}"
        print_row("cold" if cold else "warm", clients, rate, *percentiles, f"{len(times) / busy:,.0f}")
    bags.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure")
    for part in (all_cached, from_disk):
        with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as root:
            part(Path(root))


if __name__ == "__main__":
    main()
