"""Times the GPU back end beside `nn.EmbeddingBag(sparse=True)` and a plain copy: `python -m benchmarks.gpu`."""

from functools import partial

import torch

from benchmarks.timing import Timing, looker, output_gradients, print_header, print_row, stepper
from benchmarks.workloads import Shape, TorchTables, per_table
from embank import optim

SEQUENCES = Shape("unpooled, Zipf", 10, 1_677_721, (128,), 104_857, 1, unpooled=True)
POOLED = [
    Shape("pooled, uniform", 16, 2_000_000, (128,), 8192, 20, zipf=0),
    Shape("pooled, one id", 26, 1_000_000, (128,), 32_768, 1, zipf=0),
    Shape("pooled, mixed dims", 24, 1_000_000, (16, 32, 64, 256), 8192, 10, zipf=0),
    Shape("pooled, fp16", 16, 2_000_000, (128,), 8192, 20, zipf=0, dtype=torch.float16),
    Shape("pooled, Zipf", 16, 2_000_000, (128,), 8192, 20),
    Shape("26 tables x 1,024", 26, 1_000_000, (128,), 1024, 1),
]
PAIRS = {
    "SGD": (optim.SGD, torch.optim.SGD, 0),
    "Adam": (partial(optim.Adam, lazy=True), torch.optim.SparseAdam, 2),
    "RowwiseAdagrad": (optim.RowwiseAdagrad, torch.optim.Adagrad, 0),
}


def timed(call, calls=20, rounds=7):
    """Times `rounds` bursts of calls, issued back to back. A slow host shows, as it would in training."""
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
        times.append(start.elapsed_time(end) / calls / 1e3)
    return Timing.of(times)


def copy_rate():
    """Bytes read plus bytes written, per second."""
    source = torch.rand(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / timed(lambda: target.copy_(source)).median


def from_graphs(step, count):
    """Captures `count` steps, each in its own CUDA graph, and returns a call that replays the next."""
    graphs = [torch.cuda.CUDAGraph() for _ in range(count)]
    for graph in graphs:
        with torch.cuda.graph(graph):
            step()
    return looker(torch.cuda.CUDAGraph.replay, graphs)


def measure(shape, optimizers, rate):
    """Yields the table's rows for one shape. An update's time is that of the step less that of the lookup."""
    bags, batches = shape.module("cuda"), [batch.to("cuda") for batch in shape.batches(4)]
    peer, parts = TorchTables(shape, bags), [per_table(batch, shape.tables) for batch in batches]
    gradients = output_gradients(bags, batches)
    stepper(bags, optim.SGD(bags, lr=1e-5), batches, gradients)()
    stepper(peer, torch.optim.SGD(peer.parameters(), lr=1e-5), parts, gradients)()
    torch.testing.assert_close(
        bags(batches[0]), peer(parts[0]), rtol=0, atol=1e-5 if shape.dtype == torch.float32 else 1e-3
    )

    def row(what, call, theirs, least, earlier=0):
        eager, graph = timed(call), timed(from_graphs(call, len(batches)))
        faster = min(eager.median, graph.median)
        share = f"{least / rate / (faster - earlier):.0%}"
        return faster, (shape.name, what, eager, graph, share, f"{timed(theirs, 2, 3).median * 1e3:.3g}")

    with torch.no_grad():
        lookup, cells = row("lookup", looker(bags, batches), looker(peer, parts), shape.least_bytes(batches[0])[0])
    yield cells
    for name in optimizers:
        kind, peer_kind, state_columns = PAIRS[name]
        ours = stepper(bags, kind(bags, lr=1e-5), batches, gradients)
        theirs = stepper(peer, peer_kind(peer.parameters(), lr=1e-5), parts, gradients)
        yield row(f"{name} step", ours, theirs, shape.least_bytes(batches[0], state_columns)[1], lookup)[1]
    bags.check()


def report():
    rate = copy_rate()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: a copy moves {rate / 1e12:.2f} TB/s")
    print_header("shape", "call", "eager ms", "graph ms", "lookup or update, of copy rate", "torch ms")
    for shape in (SEQUENCES, *POOLED):
        others = ["RowwiseAdagrad" if shape.dtype == torch.float32 else "SGD"]
        for cells in measure(shape, ["SGD", "Adam"] if shape is SEQUENCES else others, rate):
            print_row(*cells)
    print("FBGEMM on the first shape, as NVIDIA published it (not measured here): lookup 0.41, SGD 0.96, Adam 1.35 ms")


if __name__ == "__main__":
    report()
