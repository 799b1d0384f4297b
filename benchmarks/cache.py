"""Times training through the cache on a CPU: `python -m benchmarks.cache [hits] [misses] [disk] [hiding] [large]`."""

import argparse
import re
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import embank
from benchmarks.rocks import Rocks
from benchmarks.stores import evict
from benchmarks.timing import Timing, output_gradients, print_header, print_row, race, stepper, touch_memory
from benchmarks.workloads import Shape, per_table
from embank import Batch, Cache, EmbeddingBags, Table, optim
from embank.stores import Disk, Host

MAIN = Shape("8 tables", 8, 2_000_000, (64,), 2048, 10)
HITS = [
    MAIN,
    Shape("Criteo", 26, 200_000, (64,), 2048, 1),
    Shape("one table", 1, 4_000_000, (64,), 4096, 20),
    Shape("long bags", 4, 1_000_000, (64,), 512, 100),
    Shape("small batch", 26, 10_000, (64,), 128, 1),
]
ROW_BYTES = 4 * 64 + 4  # with row-wise Adagrad


def touched(shape, batches):
    parts = [per_table(batch, shape.tables) for batch in batches]
    return [torch.cat([part[table][0] for part in parts]).unique() for table in range(shape.tables)]


def stored(shape, store, rows, share):
    tables = [Table(f"t{n}", shape.rows, 64, storage=store) for n in range(shape.tables)]
    bags = EmbeddingBags(tables, cache=Cache(int(share * sum(map(len, rows))) * ROW_BYTES), seed=0)
    return bags, optim.RowwiseAdagrad(bags, lr=1e-3)


def fill(shape, store, rows):
    """Writes every row that will be used, in an order that has nothing to do with the batches."""
    bags, _optimizer = stored(shape, store, rows, 0)
    for table, ids in zip(bags.tables, rows, strict=True):
        for part in ids[torch.randperm(len(ids))].chunk(64):
            bags.write(table.name, part, bags.read(table.name, part))
    bags.close()


def steps(bags, optimizer, batches, depth=0, before=None, dense=None):
    """Seconds for each step."""
    gradient, times = None, []
    start = time.perf_counter()
    for batch in embank.prefetching(batches, bags, depth):
        if before:
            before()
            start = time.perf_counter()
        out = bags(batch)
        if dense:
            dense()
        out.backward(gradient := torch.full_like(out, 0.01) if gradient is None else gradient)
        optimizer.step()
        times.append(-start + (start := time.perf_counter()))
    return np.array(times)


def hits(root):
    print_header("all hits", "in memory ms", "cached ms", "ratio")
    for shape in HITS:
        plain, batches = shape.module(), shape.batches()
        cached, optimizer = stored(shape, Disk(root / shape.name), rows := touched(shape, batches), 1)
        pairs, gradients = (
            [(plain, optim.RowwiseAdagrad(plain, lr=1e-3)), (cached, optimizer)],
            output_gradients(plain, batches),
        )
        calls = [stepper(*pair, batches, gradients) for pair in pairs]
        for call in calls * len(batches):
            call()
        assert torch.equal(plain.read("t0", rows[0]), cached.read("t0", rows[0]))
        cached.reset_cache_stats()
        memory, cache = race(dict(enumerate(calls))).values()
        assert cached.cache_stats().total.hit_rate == 1
        print_row(shape.name, memory, cache, f"{cache.median / memory.median:.2f}x")


def misses(root, rounds=4):
    """Each cache is as large as makes half of the distinct rows miss. Times are means, so that compaction counts."""
    print_header("half miss", "store", "hit rate", "in memory ms", "cached ms", "ratio")
    for shape in HITS:
        batches = shape.batches(40)
        rows = touched(shape, batches)
        share = share_for_half(shape, batches, rows)
        for store in Host(), Disk(root / shape.name):
            plain = shape.module()
            pairs = (plain, optim.RowwiseAdagrad(plain, lr=1e-3)), stored(shape, store, rows, share)
            for pair in 3 * pairs:  # until the store has every row, and compacts
                steps(*pair, batches)
            (cached := pairs[1][0]).reset_cache_stats()
            assert torch.equal(plain.read("t0", rows[0]), cached.read("t0", rows[0]))
            touch_memory(0.5)
            memory, cache = map(
                Timing.of, np.transpose([[steps(*p, batches).mean() for p in pairs] for _ in range(rounds)])
            )
            rate, ratio = cached.cache_stats().total.hit_rate, cache.median / memory.median
            print_row(shape.name, type(store).__name__, f"{rate:.0%}", memory, cache, f"{ratio:.1f}x")
            cached.close(commit=False)


def share_for_half(shape, batches, rows):
    low, high, tables = 0, 1, [Table(f"t{n}", shape.rows, 4, storage=Host()) for n in range(shape.tables)]
    for _ in range(7):
        share = (low + high) / 2
        bags = EmbeddingBags(tables, cache=Cache(int(share * sum(map(len, rows))) * 16))
        with torch.no_grad():
            for number, batch in enumerate(3 * batches):
                if number == 2 * len(batches):
                    bags.reset_cache_stats()
                bags(batch)
        low, high = (share, high) if bags.cache_stats().total.hit_rate < 0.5 else (low, share)
    return low


def disk(root):
    """After 160 steps, both stores are compacting. A cold store has its files evicted before every step."""
    batches = MAIN.batches(100)
    rows = touched(MAIN, batches)
    print(f"\n{sum(map(len, rows)):,} rows touched")
    print_header("cache", "page cache", "after steps", "hit rate", "Disk ms", "RocksDB ms", "speed-up")
    stores = [Disk(root / "disk"), Rocks(root / "rocks")]
    for store in stores:
        fill(MAIN, store, rows)
    for share, cold, first in ((0.05, False, 10), (0.05, False, 160), (1, False, 10), (0.05, True, 10), (1, True, 10)):
        timings, results = [], []
        for store in stores:
            if isinstance(store, Rocks):  # its block cache is a page cache by another name
                store = replace(store, block_cache=32 << 20) if cold else replace(store, readers=2)
            for path in filter(Path.is_file, store.path.rglob("*")):
                path.read_bytes()
            bags, optimizer = stored(MAIN, store, rows, share)
            order = (2 * batches)[: first + (10 if cold else 40)]
            steps(bags, optimizer, order[:first])
            bags.reset_cache_stats()
            touch_memory(1)
            before = (lambda path=store.path: evict(path)) if cold else None
            times = steps(bags, optimizer, order[first:], before=before)
            timings.append(replace(Timing.of(times), median=times.mean()))  # so that compaction counts
            results.append(bags.read("t0", rows[0][::50]))
            rate = bags.cache_stats().total.hit_rate
            bags.close()
        assert torch.equal(*results)
        ratio = timings[1].median / timings[0].median
        print_row(f"{share:.0%}", "cold" if cold else "warm", first, f"{rate:.0%}", *timings, f"{ratio:.1f}x")


def hiding(root):
    """The dense model is a product of matrices on one thread, repeated until it takes as long as the fetch."""
    batches, threads, matrix = MAIN.batches(100), torch.get_num_threads(), torch.randn(256, 256)
    fill(MAIN, store := Disk(root / "hiding"), rows := touched(MAIN, batches))
    torch.set_num_threads(1)
    bags, optimizer = stored(MAIN, store, rows, 0.05)
    steps(bags, optimizer, batches)
    bags.reset_cache_stats()
    steps(bags, optimizer, batches)
    fetch = bags.cache_stats().total.stalled / len(batches)
    repeats = round(fetch / race({"product": lambda: matrix @ matrix})["product"].median)

    def dense():
        for _ in range(repeats):
            matrix @ matrix

    rounds = [[steps(bags, optimizer, batches, depth, dense=dense).mean() for depth in (0, 2)] for _ in range(3)]
    without, ahead = np.median(rounds, 0)
    print_header("fetch ms", "step without prefetching", "with it", "hidden")
    print_row(*(f"{seconds * 1e3:.1f}" for seconds in (fetch, without, ahead)), f"{(without - ahead) / fetch:.0%}")
    torch.set_num_threads(threads)


def large(root, gigabytes=20, count=200_000):
    """Half of a batch is new rows until the store is full. The rest follow a Zipf law over the rows so far."""
    rng, goal, peak = np.random.default_rng(0), int(gigabytes * 1e9 / ROW_BYTES), 0
    bags = EmbeddingBags([Table("t", 10**10, 64, storage=Disk(root / "large"))], cache=Cache("128MiB"))
    optimizer, offsets = optim.RowwiseAdagrad(bags, lr=1e-3), torch.arange(0, 2 * count + 1, 20)

    def batch(first):
        known = min(first + count, goal)
        ranks = ((1 - rng.random(2 * count) * (1 - known**-0.05)) ** -20).astype(np.int64) - 1
        if first < goal:
            ranks[::2] = np.arange(first, first + count)
        return Batch(torch.from_numpy(ranks * 2654435761 % 10**10), offsets)

    print_header("GB stored", "GB on disk", "million ids a second", "slowest step ms", "own memory GB")
    for part in np.array_split(np.arange(0, goal * 3 // 2, count), 9):
        times = []
        for piece in np.array_split(part, 4):
            times.extend(steps(bags, optimizer, map(batch, piece), depth=2))
            peak = max(peak, 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]))
        on_disk = sum(path.stat().st_size for path in (root / "large").rglob("*"))
        sizes = (f"{size / 1e9:.1f}" for size in (min(part[-1] + count, goal) * ROW_BYTES, on_disk))
        print_row(*sizes, f"{2 * count / np.mean(times) / 1e6:.1f}", f"{max(times) * 1e3:.0f}", f"{peak / 1e9:.2f}")


def main():
    parts = {part.__name__: part for part in (large, hits, misses, disk, hiding)}  # the first needs a fresh process
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure, with 45 GB free")
    options = parser.parse_args()
    for name in options.parts:
        root = Path(tempfile.mkdtemp(dir=options.folder))
        try:
            parts[name](root)
        finally:
            shutil.rmtree(root)


if __name__ == "__main__":
    main()
