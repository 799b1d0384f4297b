"""What id maps cost: pruning in a step, a pruning sweep, and finding raw ids beside TorchRec's collision module.

Run it as `python -m benchmarks.ids`, with `--device cuda` for a GPU. Every result is checked before it is timed.
"""

import argparse
import time
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch

from benchmarks.timing import Timing, looker, output_gradients, print_header, print_row, race, stepper
from benchmarks.workloads import Shape
from embank import Batch, EmbeddingBags, Embeddings, Table, optim
from embank.ids import Dynamic, Hashed, Pruned, remap, torchrec_schedule
from embank.ids.index import KeyIndex

SHAPES = [Shape("Criteo", 26, 200_000, (64,), 2048, 1), Shape("bags", 8, 500_000, (64,), 2048, 20)]


def wait(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def timed(call, device, times=1):
    """Seconds for one call, out of `times` in a row."""
    wait(device)
    start = time.perf_counter()
    for _ in range(times):
        call()
    wait(device)
    return (time.perf_counter() - start) / times


def steps(shape, device, interval, rounds):
    """A turn is a whole interval, so it has one pruning sweep.

    The maps get ids from a space of ten times their rows, but no more distinct ones than fit. So none saves work
    over the plain table by reading zeros.
    """
    narrow = [batch.to(device) for batch in shape.batches()]
    wide = [Batch(batch.ids * 10 + 9, batch.offsets) for batch in narrow]
    maps = {
        "plain": None,
        "Pruned": Pruned(10 * shape.rows, interval=interval),
        "Pruned, TorchRec's schedule": Pruned(10 * shape.rows, interval=interval, counting=torchrec_schedule),
        "Hashed": Hashed(),
        "Dynamic": Dynamic(),
    }
    contenders = {}
    for name, ids in maps.items():
        tables = [Table(f"t{n}", shape.rows, dim, ids=ids) for n, dim in enumerate(shape.table_dims)]
        bags, batches = EmbeddingBags(tables, device=device), wide if ids else narrow
        with torch.no_grad():
            gradients = output_gradients(bags, batches)
        contenders[name] = stepper(bags, optim.RowwiseAdagrad(bags, lr=0.01), batches, gradients)
        timed(contenders[name], device, interval)
        assert name != "Pruned" or interval < len(batches) or (bags.rows_of("t0", wide[0].ids[:9]) >= 0).all()
    times = [[timed(step, device, interval) for step in contenders.values()] for _ in range(rounds)]
    timings = dict(zip(contenders, map(Timing.of, np.transpose(times)), strict=True))
    for name, timing in timings.items():
        print_row(shape.name, name, timing, f"{timing.median / timings['plain'].median - 1:+.0%}")


def pruning_sweep(id_space, device, rounds):
    """The step that ends in a sweep, after new traffic that has a tenth as many ids as there are."""
    bags = Embeddings([Table("t", id_space // 10, 16, ids=Pruned(id_space, interval=1))], device=device)
    optimizer, pruner, seconds, moved = optim.RowwiseAdagrad(bags, lr=0.01), bags.engine.tables.index(0), [], []
    for _ in range(rounds + 1):
        ids = (torch.rand(id_space // 10, dtype=torch.float64, device=device) ** 3 * id_space).long()
        remap(ids := ids * 2654435761 % id_space, pruner, update_util=True)
        bags(Batch.from_dict({"t": ids[:16]})).sum().backward()
        seconds.append(timed(optimizer.step, device))
        moved.append(bags.id_stats()["t"].moved)
        assert bags.rows_of("t", ids.mode().values[None]) >= 0
    print_row(f"{id_space:,}", f"{id_space // 10:,}", f"{np.diff(moved).mean():,.0f}", Timing.of(seconds[1:]))


def torchrec_finder(keys):
    """Its module in evaluation, after training has given each key a slot."""
    from torchrec import JaggedTensor
    from torchrec.modules.mc_modules import LFU_EvictionPolicy, MCHManagedCollisionModule

    module = MCHManagedCollisionModule(len(keys) + 1, keys.device, LFU_EvictionPolicy(), eviction_interval=1)

    def find(ids):
        return module({"t": JaggedTensor(ids, lengths=ids.new_full((1,), len(ids)))})["t"].values()

    find(keys)
    module.eval()
    return find


def finding(count, batch, device, rounds):
    patterns = {
        "random": lambda: torch.randint(2**62, (count,), generator=torch.Generator().manual_seed(0)),
        "sequential": lambda: torch.arange(count),
        "stride 2^32": lambda: torch.arange(count) << 32,
    }
    for pattern, make in patterns.items():
        keys, finder = make().to(device), KeyIndex(Dynamic().describe(count), device, None)
        finder.assign(torch.arange(count), keys, torch.ones(count, dtype=torch.bool))
        finders = {"embank": finder.find, "TorchRec": torchrec_finder(keys) if find_spec("torchrec") else None}
        chosen = [torch.randint(count, (batch,), device=device) for _ in range(8)]
        batches = [keys[rows] for rows in chosen]
        assert torch.equal(finder.find(batches[0]), chosen[0])
        assert all(len(find(batches[0]).unique()) == len(chosen[0].unique()) for find in finders.values() if find)
        calls = {name: partial(timed, looker(find, batches), device) for name, find in finders.items() if find}
        ours, *theirs = race(calls, rounds).values()
        rates = (f"{batch / timing.median / 1e6:,.1f} ±{timing.spread:.0%}" for timing in (ours, *theirs))
        print_row(pattern, *rates, *([f"{theirs[0].median / ours.median:.1f}x"] if theirs else ["not installed", ""]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--only", choices=["steps", "pass", "find"])
    parser.add_argument("--rows", type=int, help="in each table of a step")
    parser.add_argument("--step-batch", type=int, help="samples in a step")
    parser.add_argument("--interval", type=int, default=250, help="steps between pruning sweeps")
    parser.add_argument("--id-space", type=int, default=100_000_000, help="of the pruning sweep")
    parser.add_argument("--keys", type=int, default=10_000_000, help="to find ids among")
    parser.add_argument("--batch", type=int, default=1_000_000, help="ids to find at once")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    device = options.device
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads")
    if options.only in (None, "steps"):
        print_header("Shape", "Ids", "Step, ms", "Beside plain")
        for shape in SHAPES:
            shape = replace(shape, rows=options.rows or shape.rows, batch=options.step_batch or shape.batch)
            steps(shape, device, options.interval, options.rounds)
    if options.only in (None, "pass"):
        print_header("Ids", "Rows", "Rows moved", "Pruning sweep, ms")
        pruning_sweep(options.id_space, device, options.rounds)
    if options.only in (None, "find"):
        print_header(f"Among {options.keys:,} ids", "embank, M ids/s", "TorchRec, M ids/s", "Ratio")
        finding(options.keys, options.batch, device, options.rounds)


if __name__ == "__main__":
    main()
