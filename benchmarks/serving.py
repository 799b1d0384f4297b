"""Quantized lookups beside FBGEMM's inference module and torch's quantized `embedding_bag`, and quantizing itself.

python -m benchmarks.serving [WORD...]    # only shapes whose name has a WORD
python -m benchmarks.serving --gpu
"""

import argparse
import tempfile
import time
from functools import partial

import torch

from benchmarks.timing import geometric_mean, looker, print_header, print_row, race
from benchmarks.workloads import CPU_SHAPES, Shape, per_table
from embank import Batch, QuantizedBags, quantize

PRECISIONS = ("int8", "int4", "fp16")
TORCH_NAMES = {"int8": "byte", "int4": "4bit", "int2": "2bit"}
# FBGEMM's inference module has no variable batches, and the source's dtype makes no new case.
SHAPES = [shape for shape in CPU_SHAPES if not shape.variable and shape.dtype == torch.float32]
LARGE = Shape("4M x 64", 1, 4_000_000, (64,), 4096, 20)
QUANTIZED = [LARGE, Shape("4M x 16", 1, 4_000_000, (16,), 1, 1), Shape("500k x 512", 1, 500_000, (512,), 1, 1)]


def fbgemm_like(shape, precision, bags):
    """Its defaults but for an fp32 output, which all contenders give. Like ours, it checks every id."""
    import fbgemm_gpu.split_table_batched_embeddings_ops_inference as fbgemm

    kind = fbgemm.SparseType(precision)
    return fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", shape.rows, dim, kind, fbgemm.EmbeddingLocation.HOST) for dim in shape.table_dims],
        pooling_mode=fbgemm.PoolingMode.NONE if shape.unpooled else fbgemm.PoolingMode.SUM,
        device="cpu",
        weight_lists=bags.fbgemm_weights(),
        output_dtype=fbgemm.SparseType.FP32,
    )


def prepack(precision):
    return getattr(torch.ops.quantized, f"embedding_bag_{TORCH_NAMES[precision]}_prepack")


def torch_like(shape, precision, weights):
    """One call per table. For fp16 it is the plain `embedding_bag`, whose output is fp16 until it is joined."""
    if precision == "fp16":
        tables = [weight.half() for weight in weights]
        look_up = partial(torch.nn.functional.embedding_bag, mode="sum", include_last_offset=True)

        def one(rows, ids, offsets, factors):
            return look_up(ids, rows, offsets, per_sample_weights=None if factors is None else factors.half())
    else:
        tables = [prepack(precision)(weight.float().cpu()).to(weight.device) for weight in weights]
        look_up = getattr(torch.ops.quantized, f"embedding_bag_{TORCH_NAMES[precision]}_rowwise_offsets")

        def one(rows, ids, offsets, factors):
            return look_up(rows, ids, offsets, per_sample_weights=factors, include_last_offset=True)

    def forward(parts):
        outputs = [one(rows, *part) for rows, part in zip(tables, parts, strict=True)]
        return torch.cat(outputs, 0 if shape.unpooled else 1).float()

    return forward


def torch_parts(shape, batch):
    parts = per_table(batch, shape.tables)
    if shape.unpooled:  # a bag for each id
        parts = [(ids, torch.arange(len(ids) + 1).to(offsets), factors) for ids, offsets, factors in parts]
    return parts


def narrow(batch):
    """int32 ids, FBGEMM's default for inference."""
    return Batch(batch.ids.int(), batch.offsets.int(), batch.weights)


def measure(shape, precision, source):
    bags, batches = quantize(source, precision), [narrow(batch) for batch in shape.batches()]
    arrays, peer = [(batch.ids, batch.offsets, batch.weights) for batch in batches], fbgemm_like(shape, precision, bags)
    runs = {
        "embank": (lambda arrays: bags(Batch(*arrays)), arrays),  # from the same raw tensors that FBGEMM gets
        "FBGEMM": (lambda arrays: peer(*arrays), arrays),
        "torch": (torch_like(shape, precision, source.state_dict().values()), [torch_parts(shape, b) for b in batches]),
    }
    ours, fbgemms, torchs = (forward(inputs[0]) for forward, inputs in runs.values())
    torch.testing.assert_close(ours, fbgemms, rtol=0, atol=1e-5)
    torch.testing.assert_close(ours, torchs, rtol=0, atol=1e-3)
    return race({name: looker(*run) for name, run in runs.items()})


def report_lookups(shapes):
    results = {}
    for shape in shapes:
        source = shape.module()
        results[shape.name] = {precision: measure(shape, precision, source) for precision in PRECISIONS}
    for precision in PRECISIONS:
        print_header(precision, "embank ms", "FBGEMM ms", "speed-up", "torch ms", "speed-up")
        ratios = []
        for name, result in results.items():
            ours, fbgemms, torchs = result[precision].values()
            ratios.append((fbgemms.median / ours.median, torchs.median / ours.median))
            print_row(name, ours, fbgemms, f"{ratios[-1][0]:.1f}x", torchs, f"{ratios[-1][1]:.1f}x")
        means = [f"{geometric_mean(column):.1f}x" for column in zip(*ratios, strict=True)]
        print_row("geometric mean", "", "", means[0], "", means[1])


def report_quantizing(shapes):
    """Both sides allocate their result."""
    print_header("quantizing", "embank ms", "GB/s read", "torch's prepack ms", "speed-up")
    for shape in shapes:
        source = shape.module()
        (weight,) = source.state_dict().values()
        for precision in TORCH_NAMES:
            calls = {"embank": partial(quantize, source, precision), "torch": partial(prepack(precision), weight)}
            codes = calls["embank"]().fbgemm_weights()[0][0]
            assert torch.equal(codes, calls["torch"]()[:, : codes.shape[1]])
            ours, theirs = race(calls, rounds=3).values()
            rate, ratio = weight.nbytes / ours.median / 1e9, theirs.median / ours.median
            print_row(f"{shape.name}, {precision}", ours, f"{rate:.1f}", theirs, f"{ratio:.1f}x")


def report_opening(shape):
    """The file is in the page cache, and the kernels are compiled."""
    bags, batches = quantize(shape.module(), "fp32"), shape.batches()
    expected = bags(batches[0])
    with tempfile.TemporaryDirectory() as folder:
        bags.save(folder)
        start = time.perf_counter()
        opened = QuantizedBags.open(folder)
        middle = time.perf_counter()
        opened.verify()
        end = time.perf_counter()
        assert torch.equal(opened(batches[0]), expected)
        taken = race({"mapped": looker(opened, batches), "own": looker(bags, batches)})
    print_header("file", "open ms", "verify ms", "lookup ms", "lookup in own memory ms")
    size = sum(tensor.nbytes for tensor in bags.state_dict().values())
    print_row(f"{size / 1e9:.2f} GB", f"{(middle - start) * 1e3:.3g}", f"{(end - middle) * 1e3:.3g}", *taken.values())


def report_gpu(rate=None):
    """`rate` is the device's copy rate. The bytes counted are ids, offsets, output and each distinct row once."""
    from benchmarks.gpu import POOLED, SEQUENCES, copy_rate, from_graphs, timed

    rate = rate or copy_rate()
    print_header("shape", "precision", "eager ms", "graph ms", "of copy rate", "torch ms")
    for shape in (SEQUENCES, *(shape for shape in POOLED if shape.dtype == torch.float32)):
        source, batches = shape.module("cuda"), [narrow(batch).to("cuda") for batch in shape.batches(4)]
        parts = [torch_parts(shape, batch) for batch in batches]
        for precision in PRECISIONS:
            bags, peer = quantize(source, precision), torch_like(shape, precision, source.state_dict().values())
            torch.testing.assert_close(out := bags(batches[0]), peer(parts[0]), rtol=0, atol=1e-3)
            least = out.nbytes + batches[0].ids.nbytes + batches[0].offsets.nbytes
            for stored, (ids, _, _) in zip(bags.stored().values(), parts[0], strict=True):
                least += len(ids.unique()) * stored.rows.shape[1]
            call = looker(bags, batches)
            eager, graph, theirs = timed(call), timed(from_graphs(call, len(batches))), timed(looker(peer, parts), 2, 3)
            share = least / rate / min(eager.median, graph.median)
            print_row(shape.name, precision, eager, graph, f"{share:.0%}", theirs)
            bags.check()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    with torch.no_grad():
        if options.gpu:
            return report_gpu()
        print(f"{torch.get_num_threads()} threads")
        report_lookups([shape for shape in SHAPES if any(word in shape.name for word in options.words or [""])])
        if not options.words:
            report_quantizing(QUANTIZED)
            report_opening(LARGE)


if __name__ == "__main__":
    main()
