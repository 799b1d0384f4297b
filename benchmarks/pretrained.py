"""Opens and trains a `FromFile` table of four times a memory cap: `python -m benchmarks.pretrained`.

It races a `Disk` store that holds all of the same rows. Each runs in a process whose own memory the OS limits to the
cap, beyond what Python, torch and the kernels have taken. That limit does not count the page cache, so in the capped
runs the files are dropped from it every few steps, off the clock, and the peak counts their mapped pages too.
"""

import argparse
import multiprocessing
import re
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
import xxhash

import embank
from benchmarks.stores import evict
from benchmarks.timing import Timing, print_header, print_row
from embank import Batch, Cache, EmbeddingBags, Table
from embank.init import FromFile
from embank.stores import Disk

DIM, BURST, ROUNDS = 128, 8, 3


def memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def write_tables(root, rows):
    """The file, and a store with a copy of all its rows."""
    root.mkdir()
    file = np.lib.format.open_memmap(root / "table.npy", "w+", np.float32, (rows, DIM))
    bags = EmbeddingBags([Table("t", rows, DIM, storage=Disk(root / "Disk"))], cache=Cache("1MiB"), seed=0)
    optimizer, noise = embank.optim.RowwiseAdagrad(bags), torch.randn(1 << 14, DIM)  # so that records have their state
    for ids in torch.arange(rows).split(len(noise)):
        bags.write("t", ids, values := noise[: len(ids)] + ids[:, None] / rows)
        file[int(ids[0]) : int(ids[-1]) + 1] = values.numpy()
    bags.close()
    optimizer.close()
    file.flush()


def train(root, name, rows, cap, is_capped, seed):
    """The seconds until a first row, those of each step, and a digest of all outputs."""
    evict(root)
    start, init = time.perf_counter(), FromFile(root / "table.npy") if name == "FromFile" else None
    bags = EmbeddingBags([Table("t", rows, DIM, init=init, storage=Disk(root / name))], cache=Cache(cap // 8), seed=0)
    bags.read("t", [rows - 1])
    opening, steps, digest = time.perf_counter() - start, [], xxhash.xxh3_64()
    optimizer, dice = embank.optim.RowwiseAdagrad(bags, lr=0.1), torch.Generator().manual_seed(seed)
    for path in () if is_capped else filter(Path.is_file, root.rglob("*")):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass
    for _ in range(4):
        if is_capped:
            evict(root)
        start = time.perf_counter()
        for _ in range(BURST):  # which touch pages of about a quarter of the cap
            out = bags(Batch.from_dict({"t": torch.randint(rows, (cap >> 20, 8), generator=dice)}))
            out.square().sum().backward()
            optimizer.step()
            digest.update(out.detach().numpy().data)
        steps.append((time.perf_counter() - start) / BURST)
    bags.close(commit=False)
    return opening, steps, digest.hexdigest()


def contender(root, name, rows, cap):
    """What `train` gives in each round, with the cap and without, and the most memory that the capped rounds added."""
    train(root / "small", name, 1 << 12, 4 << 20, True, 0)  # loads the kernels
    resource.setrlimit(resource.RLIMIT_DATA, (memory("VmData") + cap, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory("VmRSS")
    capped = [train(root / "large", name, rows, cap, True, seed) for seed in range(ROUNDS)]
    peak = memory("VmHWM") - before
    return capped, [train(root / "large", name, rows, cap, False, seed) for seed in range(ROUNDS)], peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--cap", type=int, default=512, help="in MiB")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    cap = (64 if options.quick else options.cap) << 20
    rows, results = 4 * cap // (4 * DIM), {}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        write_tables((root := Path(folder).resolve()) / "small", 1 << 12)
        write_tables(root / "large", rows)
        for name in ("FromFile", "Disk"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[name] = process.submit(contender, root, name, rows, cap).result()
    if len({tuple(digest for *_, digest in runs) for *both, _ in results.values() for runs in both}) > 1:
        raise SystemExit("the outputs differ")
    print(f"{rows:,} x {DIM} float32, {4 * cap >> 20:,} MiB, under a cap of {cap >> 20} MiB. {cap >> 17:,} ids a step.")
    print_header("rows in", "cold open ms", "step under the cap ms", "peak MiB", "step, files in memory ms")
    for name, (capped, warm, peak) in results.items():
        cold, warm = (Timing.of([seconds for _, steps, _ in runs for seconds in steps]) for runs in (capped, warm))
        print_row(name, Timing.of([opening for opening, *_ in capped]), cold, peak >> 20, warm)


if __name__ == "__main__":
    main()
