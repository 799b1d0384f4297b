"""`embank.save` and `embank.load` against a plain write and a plain read of the same bytes.

Run it as `python -m benchmarks.checkpoint`. The plain write ends in an fsync, as a save does. The plain read fills
memory that is already mapped, as a load does. Each round times both sides, and rounds alternate which goes first.

A second section saves a table in a disk store after changing some of its rows. The plain write has just their bytes.
"""

import argparse
import os
import platform
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import xxhash

import embank
from embank.stores import Disk

DIM = 64


def build(megabytes: int, count: int) -> tuple[embank.EmbeddingBags, torch.optim.Optimizer, list[np.ndarray]]:
    """Tables under lazy Adam, and views of all their bytes."""
    rows = max(1, (megabytes << 20) // (count * 3 * DIM * 4))
    bags = embank.EmbeddingBags([embank.Table(f"t{index}", rows, DIM) for index in range(count)])
    optimizer = embank.optim.Adam(bags, lr=0.01, lazy=True)
    moments = [state[name].uniform_() for state in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    return bags, optimizer, [t.numpy().reshape(-1).view(np.uint8) for t in [*bags.state_dict().values(), *moments]]


def plain_write(folder: Path, arrays: list[np.ndarray]) -> None:
    folder.mkdir()
    with open(folder / "bytes", "wb") as file:
        for array in arrays:
            file.write(array)
        file.flush()
        os.fsync(file.fileno())


def plain_read(folder: Path, arrays: list[np.ndarray]) -> None:
    with open(folder / "bytes", "rb") as file:
        for array in arrays:
            file.readinto(array)


def check_round_trip(arrays: list[np.ndarray], write: Callable[[], object], read: Callable[[], object]) -> None:
    before = [xxhash.xxh3_64_digest(array) for array in arrays]
    write()
    for array in arrays:
        array.fill(0)
    read()
    if [xxhash.xxh3_64_digest(array) for array in arrays] != before:
        raise SystemExit("what was read differs from what was written")


def evict(folder: Path) -> None:
    for path in folder.iterdir():
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare(
    calls: dict[Path, Callable[[], object]], prepare: Callable[[Path], object], rounds: int
) -> list[list[float]]:
    """Each call's seconds in each round."""
    seconds: dict[Path, list[float]] = {folder: [] for folder in calls}
    for number in range(rounds):
        for folder in reversed(calls) if number % 2 else calls:
            prepare(folder)
            start = time.perf_counter()
            calls[folder]()
            seconds[folder].append(time.perf_counter() - start)
    return list(seconds.values())


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def report(root: Path, megabytes: int, count: int, rounds: int) -> None:
    bags, optimizer, arrays = build(megabytes, count)
    plain, ours, gigabytes = root / f"plain-{count}", root / f"embank-{count}", sum(map(len, arrays)) / 1e9
    writes = {plain: lambda: plain_write(plain, arrays), ours: lambda: embank.save(ours, bags, optimizer)}
    reads = {plain: lambda: plain_read(plain, arrays), ours: lambda: embank.load(ours, bags, optimizer)}
    for folder in (plain, ours):
        check_round_trip(arrays, writes[folder], reads[folder])
    cases = {"save": (writes, shutil.rmtree), "load, cached": (reads, lambda folder: None)}
    if hasattr(os, "posix_fadvise"):
        cases["load, evicted"] = reads, evict
    for name, (calls, prepare) in cases.items():
        baseline, measured = compare(calls, prepare, rounds)
        rates = [spread([gigabytes / seconds for seconds in side]) for side in (baseline, measured)]
        print_row(count, name, *rates, spread([b / m for b, m in zip(baseline, measured, strict=True)]))
    for folder in (plain, ours):
        shutil.rmtree(folder)


def report_stored(root: Path, megabytes: int, changes: list[int], rounds: int) -> None:
    rows, plain, ours = max(1, (megabytes << 20) // (3 * DIM * 4)), root / "plain-stored", root / "embank-stored"
    bags = embank.EmbeddingBags([embank.Table("t", 10**10, DIM, storage=Disk(root / "store"))])
    optimizer, changed = embank.optim.Adam(bags, lr=0.01), [torch.arange(0)]

    def train(ids: torch.Tensor) -> None:
        for part in ids.split(1 << 16):
            bags(embank.Batch(part, torch.arange(len(part) + 1))).sum().backward()
            optimizer.step()

    def prepare(folder: Path) -> None:
        if folder == ours:
            changed[0] = torch.randperm(rows)[:count]
            train(changed[0])
        else:
            shutil.rmtree(plain, ignore_errors=True)

    train(torch.arange(rows))
    embank.save(ours, bags, optimizer)
    print(f"\na disk store with {rows:,} written rows")
    print_row("", "rows changed", "plain, ms", "embank, ms", "embank / plain")
    for count in sorted({min(count, rows) for count in changes}):
        data = [np.ones(count * 3 * DIM * 4, np.uint8)]
        calls = {plain: partial(plain_write, plain, data), ours: partial(embank.save, ours, bags, optimizer)}
        baseline, measured = compare(calls, prepare, rounds)
        expected = bags.read("t", changed[0])
        train(changed[0])
        embank.load(ours, bags, optimizer)
        if not bags.read("t", changed[0]).equal(expected):
            raise SystemExit("what was read differs from what was written")
        times = [spread([1000 * seconds for seconds in side]) for side in (baseline, measured)]
        print_row("", f"{count:,}", *times, spread([m / b for b, m in zip(baseline, measured, strict=True)]))
    bags.close()


def print_row(*cells: object) -> None:
    print("{:>6}  {:<15}{:<22}{:<22}{}".format(*cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1536, help="weights and optimizer state together")
    parser.add_argument("--tables", type=int, nargs="*", default=[4, 200])
    parser.add_argument("--changed", type=int, nargs="*", default=[100, 10_000, 250_000], help="rows between saves")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure")
    options = parser.parse_args()
    print(f"{options.megabytes} MiB, {torch.get_num_threads()} threads, {platform.platform()}")
    print(f"median (least-most) of {options.rounds} rounds")
    print_row("tables", "", "plain, GB/s", "embank, GB/s", "embank / plain")
    with tempfile.TemporaryDirectory(dir=options.folder) as root:
        for count in options.tables:
            report(Path(root), options.megabytes, count, options.rounds)
        if options.changed:
            report_stored(Path(root), options.megabytes, options.changed, options.rounds)


if __name__ == "__main__":
    main()
