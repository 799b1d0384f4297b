"""Times training over host tables with a cache on the GPU: `python -m benchmarks.gpu_cache [GiB of host memory]`.

By default the tables take three quarters of the machine's memory, or as many rows as FBGEMM's published run had.
"""

import os
import sys
import time
from functools import partial

import torch
from torch.profiler import ProfilerActivity, profile

import embank
from benchmarks.timing import Timing, print_header, print_row
from embank import Batch, Cache, Embeddings, Table, optim
from embank.stores import Host

DEVICE = "cuda"
TABLES, ROWS, IDS, DIM, BATCHES, SHARE = 10, 26_843_545, 104_857, 128, 100, 0.8
# Each optimizer with its columns, and FBGEMM's published ms. Lazy Adam has FBGEMM's formula.
RULES = {"SGD": (optim.SGD, 1, 4.8), "Adam": (partial(optim.Adam, lazy=True), 3, 15)}
SPREADS = {"adjacent": 1, "scattered": 2654435761}  # the distance between rows of neighbouring popularity
KERNELS = ("probe", "admit", "resolve", "move", "lookup", "update")


def draw(rows):
    """Exact Zipf 1.05 ranks for every batch and table, and how many distinct rows they touch."""
    law = (torch.arange(1, rows + 1, device=DEVICE, dtype=torch.float64) ** -1.05).cumsum(0)
    ranks = torch.searchsorted(law, torch.rand(BATCHES, TABLES, IDS, device=DEVICE, dtype=torch.float64) * law[-1])
    return ranks, sum(len(ranks[:, table].unique()) for table in range(TABLES))


def batches_of(ids):
    offsets = torch.arange(ids[0].numel() + 1, device=DEVICE)
    return [Batch(one.flatten(), offsets) for one in ids]


def epoch(bags, optimizer, batches, gradient, depth):
    """Seconds per step."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for batch in embank.prefetching(batches, bags, depth):
        bags(batch).backward(gradient)
        optimizer.step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / len(batches)


def kernel_seconds(*training):
    """What each of `KERNELS` takes of a step. Without prefetching, they run one at a time."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        epoch(*training, 0)
    taken = {event.key: event.device_time_total / 1e6 / BATCHES for event in trace.key_averages()}
    return {name: taken.get(name, float("nan")) for name in KERNELS}


def link_rate():
    """Bytes a second in each direction, when the copy engines move long stretches both ways at once."""
    size, streams = 1 << 28, [torch.cuda.Stream() for _ in range(2)]
    here = torch.ones(2, size, dtype=torch.uint8, device=DEVICE)
    there = torch.ones(2, size, dtype=torch.uint8, pin_memory=True)

    def both_ways():
        torch.cuda.synchronize()
        start = time.perf_counter()
        for stream, (target, source) in zip(streams, [(here[0], there[0]), (there[1], here[1])], strict=True):
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return size / Timing.of([both_ways() for _ in range(7)]).median


def measure(name, host_bytes):
    """Prints a rule's times, and returns the rows of its profile."""
    kind, columns, published = RULES[name]
    row_bytes = 4 * DIM * columns
    rows = min(ROWS, host_bytes // row_bytes // TABLES)
    (ranks, touched), gradient = draw(rows), torch.randn(TABLES * IDS, DIM, device=DEVICE)
    cache = Cache(int(SHARE * touched) * row_bytes)
    bags = Embeddings(
        [Table(f"t{n}", rows, DIM, storage=Host()) for n in range(TABLES)], device=DEVICE, cache=cache, seed=0
    )
    twin = Embeddings([Table("t0", rows, DIM)], device=DEVICE, seed=0)
    optimizer, twin_optimizer, profiles = kind(bags, lr=1e-5), kind(twin, lr=1e-5), []
    layouts = {spread: ranks * distance % rows for spread, distance in SPREADS.items()}
    for ids in layouts.values():
        epoch(bags, optimizer, batches_of(ids), gradient, 2)
        epoch(twin, twin_optimizer, batches_of(ids[:, 0]), gradient[:IDS], 0)
        assert torch.equal(*(one.read("t0", ids[::10, 0].flatten()) for one in (bags, twin)))
    for spread, ids in layouts.items():
        training = bags, optimizer, batches_of(ids), gradient
        epoch(*training, 0)
        bags.reset_cache_stats()
        timings = [Timing.of([epoch(*training, depth) for _ in range(3)]) for depth in (0, 1)]
        total = bags.cache_stats().total
        read, written = total.bytes_read / total.calls, total.bytes_written / total.calls
        sizes = f"{rows / 1e6:.1f}M", f"{cache.size / 2**30:.1f}"
        moved = f"{read / 1e6:.0f} + {written / 1e6:.0f}"
        print_row(name, spread, *sizes, f"{total.hit_rate:.0%}", moved, *timings, published)
        seconds = kernel_seconds(*training)
        rate = f"{read / seconds['move'] / 1e9:.1f}"
        profiles.append((name, spread, *(f"{taken * 1e3:.3f}" for taken in seconds.values()), rate))
    bags.close()
    return profiles


def report(gibibytes=None):
    host_bytes = gibibytes * 2**30 if gibibytes else 0.75 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    sizes, times = ("rows a table", "cache GiB"), ("ms", "ms, prefetched", "FBGEMM's published ms")
    print_header("rule", "popular rows", *sizes, "hit rate", "MB in + out", *times)
    profiles = [row for name in RULES for row in measure(name, int(host_bytes))]
    print_header("rule", "popular rows", *(f"{name} ms" for name in KERNELS), "move's GB/s each way")
    for row in profiles:
        print_row(*row)
    print(f"\nLong copies move {link_rate() / 1e9:.1f} GB/s each way.")


if __name__ == "__main__":
    report(*map(float, sys.argv[1:]))
