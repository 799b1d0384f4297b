"""Times the GPU back end beside `nn.EmbeddingBag(sparse=True)` and a plain copy: `python -m benchmarks.gpu`."""

import statistics
from itertools import cycle

import numpy as np
import torch

from benchmarks.workloads import Shape, TorchTables, per_table
from embank import optim

SEQUENCES = Shape("unpooled, Zipf", 10, 1_677_721, (128,), 104_857, 1, unpooled=True)
POOLED = [
    Shape("pooled, uniform", 16, 2_000_000, (128,), 8192, 20, zipf=0),
    Shape("pooled, one id", 26, 1_000_000, (128,), 32_768, 1, zipf=0),
    Shape("pooled, mixed dims", 24, 1_000_000, (16, 32, 64, 256), 8192, 10, zipf=0),
    Shape("pooled, fp16", 16, 2_000_000, (128,), 8192, 20, zipf=0, dtype=torch.float16),
    Shape("pooled, Zipf", 16, 2_000_000, (128,), 8192, 20),
]
SMALL = Shape("26 x 1,024, from a graph", 26, 1_000_000, (128,), 1024, 1)
PAIRS = {
    "SGD": (optim.SGD, torch.optim.SGD, 0),
    "Adam": (optim.Adam, torch.optim.SparseAdam, 2),
    "RowwiseAdagrad": (optim.RowwiseAdagrad, torch.optim.Adagrad, 0),
}


def milliseconds(call, calls=20, rounds=7):
    """The median and the relative range of `rounds` timings, each of calls issued back to back from the host."""
    for _ in range(4):
        call()
    times = []
    for _ in range(rounds):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / calls)
    return statistics.median(times), (max(times) - min(times)) / statistics.median(times)


def copy_rate():
    """Bytes read plus bytes written, per millisecond."""
    source = torch.rand(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / milliseconds(lambda: target.copy_(source))[0]


def stepper(module, optimizer, inputs, gradient):
    inputs = cycle(inputs)

    def step():
        module(next(inputs)).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    return step


def from_graph(step):
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def measure(shape, optimizers, rate, graph=False):
    """Yields the table's lines for one shape."""
    rng, bags = np.random.default_rng(0), shape.module("cuda")
    batches = [shape.draw(rng).to("cuda") for _ in range(4)]
    peer, parts = TorchTables(shape, bags), [per_table(batch, shape.tables) for batch in batches]
    gradient = torch.randn_like(bags(batches[0]))
    tolerance = {"rtol": 0, "atol": 1e-5 if shape.dtype == torch.float32 else 1e-3}
    for module, kind, inputs in ((bags, optim.SGD, batches), (peer, torch.optim.SGD, parts)):
        stepper(module, kind(bags if module is bags else peer.parameters(), lr=1e-4), inputs, gradient)()
    torch.testing.assert_close(bags(batches[0]), peer(parts[0]), **tolerance)

    def line(what, ours, theirs, least, note=""):
        share = least / rate / ours[0]
        return f"{shape.name:26}{what:16}{ours[0]:7.3f} ±{ours[1] / 2:3.0%}{share:8.0%}{theirs[0]:9.2f}  {note}"

    with torch.no_grad():
        ours, theirs = cycle(batches), cycle(parts)
        lookup = milliseconds(lambda: bags(next(ours)))
        if not graph:
            yield line(
                "lookup", lookup, milliseconds(lambda: peer(next(theirs)), 4, 3), shape.least_bytes(batches[0])[0]
            )
    for name in optimizers:
        kind, peer_kind, state_columns = PAIRS[name]
        step = stepper(bags, kind(bags, lr=1e-4), batches, gradient)
        if graph:
            replays = cycle([from_graph(step) for _ in batches])
            step = lambda: next(replays)()  # noqa: B023, E731
        taken, (read, written) = milliseconds(step), shape.least_bytes(batches[0], state_columns)
        peer_taken = milliseconds(stepper(peer, peer_kind(peer.parameters(), lr=1e-4), parts, gradient), 2, 3)
        note = "" if graph else f"update alone: {written / rate / (taken[0] - lookup[0]):.0%}"
        yield line(name, taken, peer_taken, read + written, note)
    bags.check()


def report():
    """The lines of the results table."""
    rate = copy_rate()
    yield f"{torch.cuda.get_device_name()}, torch {torch.__version__}; a copy moves {rate / 1e9:.2f} TB/s"
    yield f"{'shape':26}{'step':16}{'ms':>7}{'of copy':>13}{'torch ms':>9}"
    yield from measure(SEQUENCES, ["SGD", "Adam"], rate)
    for shape in POOLED:
        yield from measure(shape, ["RowwiseAdagrad" if shape.dtype == torch.float32 else "SGD"], rate)
    yield from measure(SMALL, ["RowwiseAdagrad"], rate, graph=True)
    yield "FBGEMM on the first shape, as NVIDIA published it (not measured here): lookup 0.41, SGD 0.96, Adam 1.35 ms"


if __name__ == "__main__":
    for text in report():
        print(text, flush=True)
