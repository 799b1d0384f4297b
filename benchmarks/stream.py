"""The cost of tracking, rows per second through a log, the delay to another process, and what lookups feel of it.

python -m benchmarks.stream [--rows 2000000] [--seconds 10] [--folder DIR] [--redis URL]

The Redis server should be one of your own: the logs there are left in namespaces that start with "benchmark".
"""

import argparse
import contextlib
import multiprocessing
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.timing import Timing, output_gradients, print_header, print_row, race, stepper
from benchmarks.workloads import Shape
from embank import Batch, EmbeddingBags, Publisher, Replica, Table, optim, quantize
from embank._util.files import sync_file
from embank.stores import Redis

DIM, DELTA_ROWS, DELTAS_PER_SECOND = 64, 10_000, 50
TRACKED = [
    Shape("26 tables, dim 16, one id", 26, 100_000, (16,), 2048, 1),
    Shape("8 tables, dim 64, bags of 20", 8, 200_000, (64,), 2048, 20),
    Shape("1 table, dim 64, uniform ids", 1, 2_000_000, (64,), 4096, 20, zipf=0),
]


def tracking(options, new_log):
    print_header("Step", "Untracked, ms", "Tracked, ms", "Added (target: 5%)")
    for shape in TRACKED:
        shape = replace(shape, rows=min(shape.rows, options.rows))
        modules, batches = {name: shape.module() for name in ("untracked", "tracked")}, shape.batches()
        gradients = output_gradients(modules["tracked"], batches)
        steps = {name: stepper(bags, optim.RowwiseAdagrad(bags), batches, gradients) for name, bags in modules.items()}
        with Publisher(modules["tracked"], new_log(), precision="int2", every=None):
            untracked, tracked = race(steps, turn=options.seconds / 100).values()
        print_row(shape.name, untracked, tracked, f"{tracked.median / untracked.median - 1:+.1%}")


class Trainer:
    """Each step changes `count` distinct random rows."""

    def __init__(self, rows, count):
        self.bags, rng = EmbeddingBags([Table("t", rows, DIM)]), np.random.default_rng(0)
        batches = [Batch.from_dict({"t": torch.from_numpy(rng.choice(rows, count, replace=False))}) for _ in range(16)]
        self.step = stepper(self.bags, optim.SGD(self.bags), batches, output_gradients(self.bags, batches))


def throughput(options, logs):
    """Rates are of all rounds together, so they bear the snapshots that fall due."""
    columns = "Published (target: 4)", "With a sync of each to the disk", "Applied (target: 5)"
    print_header("Million rows/s", "Precision", *columns)
    count, rounds = options.rows // 20, 48
    trainer = Trainer(options.rows, count)
    for kind, precision in ((kind, precision) for kind in logs for precision in ("fp32", "int8")):
        seconds = np.zeros(3)
        with Publisher(trainer.bags, log := logs[kind](), precision=precision, every=None) as publisher:
            trainer.step()
            publisher.flush()  # which loads the kernels
            replica = Replica(log)
            for synced in [False] * rounds + [True] * rounds:
                trainer.step()
                version, start = publisher.version, time.perf_counter()
                publisher.flush() if synced else publisher.publish()
                while publisher.version == version:
                    time.sleep(0.0002)
                seconds[int(synced)] += (middle := time.perf_counter()) - start
                assert replica.poll() == 1
                seconds[2] += (time.perf_counter() - middle) / 2
        assert torch.equal(replica.stored()["t"].rows, quantize(trainer.bags, precision).stored()["t"].rows)
        print_row(kind, precision, *(f"{rate:.1f}" for rate in count * rounds / seconds / 1e6))
        if (kind, precision) == ("folder", "fp32"):
            plain = plain_writes(log)
    cached, synced = (rate / (4 * DIM + 8) / 1e6 for rate in plain)
    print(
        f"\nPlain files take {cached:.1f} million fp32 rows a second into the page cache, and {synced:.1f} to the disk"
    )


def plain_writes(folder):
    """What bounds a folder's rate: bytes a second into new files of 4 MiB, without and with a sync at the end."""
    time.sleep(20)  # a virtual machine gives freed memory back to its host, and new pages then cost far more
    block, start = np.ones(4 << 20, np.uint8), time.perf_counter()
    for number in range(300):
        block.tofile(Path(folder, f"plain-{number}"))
    written, paths = time.perf_counter(), list(Path(folder).glob("plain-*"))
    for path in paths:
        sync_file(path)
    rates = [300 * len(block) / (end - start) for end in (written, time.perf_counter())]
    for path in paths:
        path.unlink()
    return rates


def train_steadily(rows, log, done):
    torch.set_num_threads(1)
    trainer, due = Trainer(rows, min(rows, DELTA_ROWS)), time.monotonic()
    with Publisher(trainer.bags, log, extra=time.time):
        while not done.is_set():
            trainer.step()
            due = max(due + 1 / DELTAS_PER_SECOND, time.monotonic())
            time.sleep(max(0, due - time.monotonic()))


@contextlib.contextmanager
def steady_trainer(rows, log):
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=train_steadily, args=(rows, log, done := context.Event()))
    process.start()
    try:
        yield
    finally:
        done.set()
        process.join()


def delays(log, seconds):
    """From each step's end until a lookup here would see it, or a later one."""
    with Replica(log, timeout=300).follow() as replica:
        time.sleep(min(1, seconds))
        found, seen, end = [], replica.version, time.time() + seconds
        while time.time() < end or not found:
            if replica.version > seen:
                with replica.pinned() as held:
                    late = time.time() - held.extra
                found += [late + passed / DELTAS_PER_SECOND for passed in range(held.version - seen)]
                seen = held.version
            time.sleep(0.0005)
        assert replica.error is None
    return found


def lookup_times(log, batches, seconds, following):
    with Replica(log) as replica:
        if following:
            replica.follow()
        found, first, end = [], replica.version, time.perf_counter() + seconds
        while (start := time.perf_counter()) < end or (following and replica.version == first):
            replica(batches[len(found) % len(batches)])
            found.append(time.perf_counter() - start)
    return found


def latency(options, logs):
    """The trainer runs throughout, in its own process, so both kinds of lookup share the machine with it alike."""
    torch.set_num_threads(max(1, torch.get_num_threads() - 1))
    sizes, visible, served = (256, 4096), [], []
    for kind, new_log in logs.items():
        with steady_trainer(options.rows, log := new_log()):
            visible.append((kind, *np.percentile(delays(log, options.seconds), [50, 99])))
            for size in sizes:
                batches = [Batch.from_dict({"t": torch.randint(options.rows, (size, 20)).tolist()}) for _ in range(16)]
                times = {False: [], True: []}
                for following in (False, True) * 3:
                    times[following] += lookup_times(log, batches, options.seconds / 6, following)
                served.append((kind, size, Timing.of(times[False]), *(np.percentile(t, 99) for t in times.values())))
    print_header(f"Step to replica, {DELTA_ROWS:,} rows", "Median, ms", "p99, ms (target: 50)")
    for kind, *seconds in visible:
        print_row(kind, *(f"{one * 1e3:.1f}" for one in seconds))
    print_header("Log", "Bags of 20", "Lookup, ms", "p99, ms", "p99 while following, ms", "Ratio (target: 2)")
    for *start, still, busy in served:
        print_row(*start, f"{still * 1e3:.3g}", f"{busy * 1e3:.3g}", f"{busy / still:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--folder", type=Path, help="where the logs go; by default the temporary folder")
    parser.add_argument("--redis", metavar="URL")
    options = parser.parse_args()
    for section in (tracking, throughput, latency):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            # A new run replaces the last, so one log holds no more than one table at a time.
            logs = {"folder": lambda folder=folder: folder}
            if options.redis:
                logs["Redis"] = lambda section=section: Redis(options.redis, namespace=f"benchmark-{section.__name__}")
            section(options, logs["folder"] if section is tracking else logs)


if __name__ == "__main__":
    main()
