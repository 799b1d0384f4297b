"""Times training over host tables with a cache on the GPU: `python -m benchmarks.gpu_cache [GiB of host memory]`."""

import sys
import time

import torch

import embank
from benchmarks.timing import Timing, print_header, print_row
from embank import Batch, Cache, Embeddings, Table, optim
from embank.stores import Host

TABLES, IDS, DIM, BATCHES, SHARE = 10, 104_857, 128, 100, 0.8
RULES = {"SGD": (optim.SGD, 1, 4.8), "Adam": (optim.Adam, 3, 15)}  # columns, and FBGEMM's published ms


def draw(rows):
    """Batches of exact Zipf 1.05 ids, and how many distinct rows they touch."""
    law = (torch.arange(1, rows + 1, device="cuda", dtype=torch.float64) ** -1.05).cumsum(0)
    chances = torch.rand(BATCHES, TABLES, IDS, device="cuda", dtype=torch.float64) * law[-1]
    ids = torch.searchsorted(law, chances) * 2654435761 % rows
    offsets = torch.arange(TABLES * IDS + 1, device="cuda")
    return [Batch(one.flatten(), offsets) for one in ids], sum(len(ids[:, table].unique()) for table in range(TABLES))


def epoch(bags, optimizer, batches, gradient, depth):
    """Seconds per step."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for batch in embank.prefetching(batches, bags, depth):
        bags(batch).backward(gradient)
        optimizer.step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / len(batches)


def measure(name, host_bytes):
    kind, columns, published = RULES[name]
    row_bytes = 4 * DIM * columns
    rows = min(25_600_000, host_bytes // row_bytes // TABLES)
    (batches, touched), gradient = draw(rows), torch.randn(TABLES * IDS, DIM, device="cuda")
    cache = Cache(int(SHARE * touched) * row_bytes)
    bags = Embeddings([Table(f"t{n}", rows, DIM, storage=Host()) for n in range(TABLES)], device="cuda", cache=cache)
    twin = Embeddings([Table("t0", rows, DIM)], device="cuda")
    optimizer, first = kind(bags, lr=1e-5), [Batch(batch.ids[:IDS], batch.offsets[: IDS + 1]) for batch in batches]
    epoch(bags, optimizer, batches, gradient, 2)
    epoch(twin, kind(twin, lr=1e-5), first, gradient[:IDS], 0)
    ids = torch.cat([batch.ids for batch in first[::10]])
    assert torch.equal(bags.read("t0", ids), twin.read("t0", ids))
    for depth in (0, 1):
        bags.reset_cache_stats()
        timing = Timing.of([epoch(bags, optimizer, batches, gradient, depth) for _ in range(5)])
        total = bags.cache_stats().total
        moved = f"{total.bytes_read / total.calls / 1e6:.0f} + {total.bytes_written / total.calls / 1e6:.0f}"
        sizes = f"{rows / 1e6:.1f}M", f"{cache.size / 2**30:.1f}"
        print_row(name, *sizes, depth, timing, f"{total.hit_rate:.0%}", moved, published)
    bags.close()


def report(gibibytes=16):
    print_header("rule", "rows a table", "cache GiB", "depth", "ms", "hit rate", "MB in + out", "FBGEMM's published ms")
    for name in RULES:
        measure(name, int(gibibytes * 2**30))


if __name__ == "__main__":
    report(*map(float, sys.argv[1:]))
