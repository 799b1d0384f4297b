"""Rows per second through `Disk` and RocksDB, beside what fio gets from the same disk at depth 64, and Redis.

Run it as `python -m benchmarks.stores`. Keys are uniformly random. Writes include their commit, and overwrites come
after enough others that compaction is running. RocksDB reads with each number of threads, and its best is shown.
"""

import argparse
import ctypes
import json
import mmap
import os
import platform
import shutil
import subprocess
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from benchmarks.rocks import Rocks
from benchmarks.timing import Timing, print_header, print_row
from embank.stores import Disk, Redis
from tests.support.servers import RedisServer


def evict(folder):
    """Drops the files under `folder` from the page cache. A store there may be open, but must be idle.

    RocksDB's block cache is its own memory, and stays: reopen it to empty that too.
    """
    folder = Path(folder).resolve()
    for line in Path("/proc/self/maps").read_text().splitlines():  # Linux keeps pages that are mapped
        span, access, *rest = line.split(maxsplit=5)
        if access == "r--s" and rest[-1].startswith(f"{folder}/"):
            start, end = (int(address, 16) for address in span.split("-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
    for path in filter(Path.is_file, folder.rglob("*")):
        with suppress(FileNotFoundError), path.open("rb") as file:
            os.fsync(file.fileno())  # and those that are dirty
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def fio(folder, size, seconds):
    """Random 4 KiB reads per second."""
    options = f"--name=fio --rw=randread --bs=4k --direct=1 --ioengine=libaio --iodepth=64 --size={size}"
    options += f" --time_based --runtime={seconds} --unlink=1 --output-format=json"
    result = subprocess.run(["fio", *options.split()], cwd=folder, capture_output=True, check=True)
    return json.loads(result.stdout)["jobs"][0]["read"]["iops"]


class Workload:
    """A record starts with its key, so that every read can be checked."""

    def __init__(self, options):
        self.options, self.rng = options, np.random.default_rng(0)
        self.keys = self.rng.choice(10**10, options.rows, replace=False)
        self.records = self.rng.integers(0, 256, (options.batch, options.width), np.uint8)

    def sample(self, count):
        return self.keys[self.rng.choice(len(self.keys), count, replace=False)]

    def write(self, records, batches):
        """Seconds per row."""
        start = time.perf_counter()
        for keys in batches:
            self.records[: len(keys), :8] = keys[:, None].view(np.uint8)
            records.write(keys, self.records[: len(keys)])
        records.commit(b"")
        return (time.perf_counter() - start) / sum(map(len, batches))

    def read(self, records, keys):
        """Seconds per row."""
        out = np.full((len(keys), self.options.width), 0xFF, np.uint8)
        start = time.perf_counter()
        found = records.read(keys, out)
        seconds = time.perf_counter() - start
        if not found.all() or not np.array_equal(out[:, :8], keys[:, None].view(np.uint8)):
            raise SystemExit("what was read differs from what was written")
        return seconds / len(keys)

    def everything(self):
        return np.split(self.keys, range(self.options.batch, len(self.keys), self.options.batch))

    def writes(self, store):
        passes = [[self.sample(len(keys)) for keys in self.everything()] for _ in range(4)]
        with closing(store.open()) as records:
            self.write(records, [self.keys[:1]])  # loads the kernels
            new = self.write(records, self.everything())
            again = [self.write(records, batches) for batches in passes][1:]
        return {"write, new rows": Timing.of([new]), "write, overwrites": Timing.of(again)}

    def reads(self, store):
        options, cold = self.options, []
        for _ in range(options.rounds):
            with closing(store.open()) as records:
                self.read(records, self.sample(1))
                evict(store.path)
                cold.append(self.read(records, self.sample(options.cold_batch)))
        return self.warm_reads(store) | {"read, cold": Timing.of(cold)}

    def warm_reads(self, store):
        options = self.options
        with closing(store.open()) as records:
            for keys in self.everything():
                self.read(records, keys)
            warm = [self.read(records, self.sample(options.batch)) for _ in range(4 * options.rounds)]
            few = [self.read(records, self.sample(8)) for _ in range(400 * options.rounds)]
        return {"read, warm": Timing.of(warm), "read, warm, 8 a call": Timing.of(few)}


def through_redis(work, folder):
    server = RedisServer(folder)
    try:
        store = Redis(server.url, namespace="benchmark")
        return work.writes(store) | work.warm_reads(store)
    finally:
        server.kill()


def rate(timing):
    return f"{1e-3 / timing.median:,.0f}" + (f" ±{timing.spread:.0%}" if timing.spread else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=8_000_000)
    parser.add_argument("--width", type=int, default=264, help="bytes per record, 8 or more")
    parser.add_argument("--batch", type=int, default=100_000)
    parser.add_argument("--cold-batch", type=int, default=20_000, help="few enough that rows seldom share a page")
    parser.add_argument("--readers", type=int, nargs="+", default=[1, 16, 64], help="RocksDB's threads")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure")
    options = parser.parse_args()
    if max(options.batch, options.cold_batch, 8) > options.rows or options.width < 8:
        parser.error("a batch cannot have more rows than the store, nor a record fewer than 8 bytes")
    print(f"{options.rows:,} rows of {options.width} bytes, {os.cpu_count()} cores, {platform.platform()}")
    with tempfile.TemporaryDirectory(dir=options.folder) as root:
        disk, rocks, work = Disk(Path(root, "disk")), Path(root, "rocks"), Workload(options)
        ours = work.writes(disk) | work.reads(disk)
        shutil.rmtree(disk.path)
        ceiling = fio(root, max(options.rows * options.width, 1 << 20), options.rounds) if shutil.which("fio") else None
        theirs = work.writes(Rocks(rocks))
        tries = [work.reads(Rocks(rocks, readers=readers)) for readers in options.readers]
        theirs |= {case: min((each[case] for each in tries), key=lambda timing: timing.median) for case in tries[0]}
        served = through_redis(work, Path(root))
    print_header("Thousands of rows a second", "Disk", "RocksDB", "Disk / RocksDB", "Redis")
    for case, timing in ours.items():
        ratio = f"{theirs[case].median / timing.median:.1f}x"
        print_row(case, rate(timing), rate(theirs[case]), ratio, rate(served[case]) if case in served else "")
    if ceiling:
        share = 1 / ours["read, cold"].median / ceiling
        print(f"\nfio makes {ceiling:,.0f} reads a second at depth 64. Disk's cold reads reach {share:.0%} of that.")
    else:
        print("\nInstall fio to compare with the disk's own rate.")


if __name__ == "__main__":
    main()
