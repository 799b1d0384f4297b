"""Changing a large table, against a plain copy of its bytes, with the memory that it takes beyond the tables.

Run it as `python -m benchmarks.changing`, or name some of its parts. The plain copy goes from memory to new memory
where the job does, and from a cached file to mapped memory where that reads a checkpoint.
"""

import argparse
import gc
import re
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet
import torch
from safetensors import safe_open

import embank
from benchmarks.timing import Timing, print_header, print_row, touch_memory
from embank._util.files import sync_file
from embank.checkpoint.export import export_checkpoint
from embank.ids import Dynamic, Pruned
from embank.stores import Disk

DIM = 32
MAPS = {"plain": None, "Dynamic": Dynamic()}


def build(rows, ids=None, used=0, storage=None):
    """A table under row-wise Adagrad, in which `used` ids have rows."""
    bags = embank.EmbeddingBags([embank.Table("t", rows, DIM, ids=ids, storage=storage)], seed=0)
    optimizer = embank.optim.RowwiseAdagrad(bags, lr=0.1)
    for part in torch.arange(used).split(1 << 18) if used else ():
        bags(embank.Batch(part, torch.arange(len(part) + 1))).sum().backward()
        optimizer.step()
    return bags, optimizer


def arrays_of(bags, optimizer):
    """Views of a table's weights, id map and optimizer state."""
    tensors = [*bags.state_dict().values(), *(one for state in optimizer.state.values() for one in state.values())]
    return [torch.from_dlpack(torch.utils.dlpack.to_dlpack(one)).numpy() for one in tensors if one.numel() > 16]


def resident(field="VmRSS"):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def measure(call):
    """Its seconds, and the most bytes that the process held beyond those that it holds afterwards. Linux only."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    start = time.perf_counter()
    result = call()
    seconds, extra = time.perf_counter() - start, resident("VmHWM") - resident()
    del result
    return seconds, extra


def report(job, size, plain, ours):
    """`plain` and `ours` are what `measure` gave in each round, for `size` bytes."""
    baseline, seconds = (statistics.median(one[0] for one in side) for side in (plain, ours))
    cells = f"{baseline:.2f}", f"{seconds:.2f}", f"{seconds / baseline:.1f}", f"{max(one[1] for one in ours) >> 20:,}"
    print_row(job, f"{size >> 20:,}", *cells)


def check(bags, ids, expected):
    if not bags.read("t", ids).equal(expected):
        raise SystemExit("the rows differ from those before")


def grow(options, folder):
    """By a tenth each round. While it runs, the old table is held beside the new one."""

    def run(name, ids):
        bags, optimizer = build(options.rows, ids, options.rows)
        expected, plain, ours = bags.read("t", sample := torch.randint(options.rows, (1000,))), [], []
        size = sum(array.nbytes for array in arrays_of(bags, optimizer))
        for _ in range(options.rounds):
            plain.append(measure(lambda: [array.copy() for array in arrays_of(bags, optimizer)]))
            ours.append(measure(partial(bags.resize, "t", bags.tables[0].rows * 11 // 10)))
            check(bags, sample, expected)
        report(f"grow, {name}", size, plain, ours)

    for name, ids in MAPS.items():
        run(name, ids)


def warm_start(options, folder):
    """Into a table with a tenth more rows."""

    def run(name, ids):
        model = build(options.rows, ids, options.rows)
        expected, plain, ours = model[0].read("t", sample := torch.randint(options.rows, (1000,))), [], []
        embank.save(folder / name, *model)
        model, files = build(options.rows * 11 // 10, ids), [*(folder / name).glob("*.safetensors")]
        room = np.ones(max(file.stat().st_size for file in files), np.uint8)

        def read():
            for path in files:
                with open(path, "rb") as file:
                    file.readinto(room)

        for _ in range(options.rounds):
            plain.append(measure(read))
            ours.append(measure(partial(embank.warm_start, folder / name, *model)))
            check(model[0], sample, expected)
        report(f"warm start, {name}", sum(file.stat().st_size for file in files), plain, ours)

    for name, ids in MAPS.items():
        run(name, ids)


def export(options, folder):
    """To each format, against a copy of the checkpoint's weights and id map to a file that is synced as well."""
    for name, ids in MAPS.items():
        bags = build(options.rows, ids, options.rows)[0]
        embank.save(folder / name, bags)
        (source,), out = (folder / name).glob("*-model.safetensors"), folder / "out"

        def copy(source=source, out=out):
            sync_file(shutil.copyfile(source, out / "copy"))

        jobs = {kind: partial(export_checkpoint, folder / name, out, kind=kind) for kind in ("safetensors", "parquet")}
        results = {job: [] for job in ("copy", *jobs)}
        for _ in range(options.rounds):
            for job, call in {"copy": copy, **jobs}.items():
                out.mkdir()
                results[job].append(measure(call))
                if job != "copy":
                    check(bags, *last_exported(out / f"t.{job}", options.rows))
                shutil.rmtree(out)
        for kind in jobs:
            report(f"export to {kind}, {name}", source.stat().st_size, results["copy"], results[kind])
        del bags


def last_exported(path, rows):
    """Some ids and their rows, as another library reads them."""
    if path.suffix == ".parquet":
        file = pyarrow.parquet.ParquetFile(path)
        count, last = file.metadata.num_rows, file.read_row_group(file.num_row_groups - 1)
        ids, values = (torch.tensor(np.array(one)) for one in (last["id"], last["vector"].combine_chunks().flatten()))
    else:
        with safe_open(path, "pt") as file:
            ids, values = file.get_slice("t.ids"), file.get_slice("t.weight")
            count = ids.get_shape()[0]
            ids, values = ids[count - 1000 :], values[count - 1000 :]
    if not 0.9 * rows <= count <= rows:  # a full Dynamic table keeps some rows free
        raise SystemExit(f"{count:,} of {rows:,} rows were exported")
    return ids, values.view(-1, DIM)


def delete(options, folder):
    """As many ids from two trained tables, of which one is 100 times as large. It prints a table of its own."""
    sizes, calls = (options.rows // 100, options.rows), 20
    count = sizes[0] // 100
    print_header(f"delete {count:,} ids", *(f"of {rows:,} rows, ms" for rows in sizes), "large / small", "purge, s")
    for name in "plain", "Dynamic", "Pruned", "plain on Disk":
        times = []
        for rows in sizes:
            ids = Pruned(2 * rows) if name == "Pruned" else MAPS.get(name)
            bags, optimizer = build(rows, ids, rows, Disk(folder / str(rows)) if "Disk" in name else None)
            order, seconds = torch.randperm(rows), []
            bags.delete("t", order[-rows // 20 :])  # as many rows are free in a full Dynamic table
            for some in order[: calls * count].split(count):
                before, start = bags.read("t", some), time.perf_counter()
                bags.delete("t", some)
                seconds.append(time.perf_counter() - start)
                if (bags.read("t", some) == before).all(1).any():
                    raise SystemExit("a deleted id still reads its row")
            times.append(Timing.of(seconds))
            purging = measure(bags.purge)[0]
            bags.close()
            del bags, optimizer
        print_row(name, *times, f"{times[1].median / times[0].median:.1f}", f"{purging:.2f}")


# Each takes the options and an empty folder.
PARTS = [grow, warm_start, export, delete]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {[part.__name__ for part in PARTS]}")
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="only to see that it works")
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure")
    options = parser.parse_args()
    if options.quick:
        options.rows, options.rounds = 20_000, 1
    touch_memory(options.rows * DIM * 8 / 2**30)
    print(f"{options.rows:,} rows of dim {DIM}, {torch.get_num_threads()} threads, median of {options.rounds} rounds")
    print_header("job", "MiB", "plain copy, s", "embank, s", "embank / plain", "peak beyond the tables, MiB")
    for part in PARTS:
        if not options.parts or part.__name__ in options.parts:
            with tempfile.TemporaryDirectory(dir=options.folder) as folder:
                part(options, Path(folder))


if __name__ == "__main__":
    main()
