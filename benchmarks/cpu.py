"""Lookups and row-wise Adagrad steps beside FBGEMM, torch's own bags and, if it is installed, zentorch.

python -m benchmarks.cpu --seeds 1000 1016   # shapes drawn from the seeds 1000 to 1015
python -m benchmarks.cpu [WORD...]           # the named shapes, or those whose name has a WORD

With THP_MEM_ALLOC_ENABLE=1, all that the peers allocate lies on huge pages too.
"""

import argparse
from importlib import import_module
from importlib.util import find_spec

import fbgemm_gpu.split_table_batched_embeddings_ops_training as fbgemm
import torch
from torch.nn import functional

from benchmarks.timing import geometric_mean, looker, output_gradients, print_header, print_row, race, stepper
from benchmarks.workloads import CPU_SHAPES, drawn_shape, per_table
from embank import Batch, optim


def fbgemm_like(shape, bags):
    """FBGEMM takes only multiples of 4, so it gets up to three more columns."""
    host = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    specs = [(shape.rows, dim + -dim % 4, *host) for dim in shape.table_dims]
    peer = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        specs,
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
        pooling_mode=fbgemm.PoolingMode.NONE if shape.unpooled else fbgemm.PoolingMode.SUM,
        weights_precision=fbgemm.SparseType.from_dtype(shape.dtype),
    )
    for target, rows in zip(peer.split_embedding_weights(), bags.state_dict().values(), strict=True):
        target[:, : rows.shape[1]] = rows
    return lambda arrays: peer(*arrays[:3], batch_size_per_feature_per_rank=arrays[3])


def torch_like(shape, weights):
    """One call for each table, on embank's own memory, with the outputs joined."""

    def look_up(parts):
        if shape.unpooled:
            return torch.cat([functional.embedding(part[0], rows) for rows, part in zip(weights, parts, strict=True)])
        outputs = [
            functional.embedding_bag(ids, rows, offsets, mode="sum", per_sample_weights=w, include_last_offset=True)
            for rows, (ids, offsets, w) in zip(weights, parts, strict=True)
        ]
        if len(outputs) == 1:
            return outputs[0]
        return torch.cat([out.flatten() for out in outputs]) if shape.variable else torch.cat(outputs, 1)

    return look_up


def zentorch_like(weights):
    """Its one call for a group of tables, on the same memory."""
    import_module("zentorch")
    zeros, count = [0] * len(weights), len(weights)

    def look_up(parts):
        ids, offsets, per_id = map(list, zip(*parts, strict=True))
        outputs = torch.ops.zentorch.zentorch_horizontal_embedding_bag_group(
            weights, ids, offsets, zeros, zeros, zeros, per_id, [1] * count, [-1] * count
        )
        return torch.cat(outputs, 1) if count > 1 else outputs[0]

    return look_up


def measure(shape):
    """The timings of lookups and of steps, by contender, each with the bytes that must move."""
    bags, batches = shape.module(), shape.batches()
    arrays = [(b.ids, b.offsets, b.weights, b.batch_sizes and list(map(list, b.batch_sizes))) for b in batches]
    weights, parts = list(bags.state_dict().values()), [per_table(batch, shape.tables) for batch in batches]

    def ours(arrays):  # from the same raw tensors that FBGEMM gets
        return bags(Batch(*arrays[:3], batch_sizes=arrays[3]))

    gradients, peer, dim = output_gradients(bags, batches), fbgemm_like(shape, bags), shape.dims[0]
    padded = [torch.randn(shape.batch, shape.tables * (dim + -dim % 4))] * len(batches) if dim % 4 else gradients
    steps = {
        "embank": stepper(ours, optim.RowwiseAdagrad(bags), arrays, gradients),
        "FBGEMM": stepper(peer, None, arrays, padded),
    }
    for step in () if dim % 4 else steps.values():  # so that the comparison below covers an update too
        step()
    lookups = {"embank": looker(ours, arrays), "FBGEMM": looker(peer, arrays)}
    if shape.dtype == torch.float32:
        lookups["torch"] = looker(torch_like(shape, weights), parts)
        if find_spec("zentorch") and not (shape.unpooled or shape.variable):
            lookups["zentorch"] = looker(zentorch_like(weights), parts)
    with torch.no_grad():
        first, *others = (look_up() for look_up in lookups.values())
        if dim % 4:
            others[0] = others[0].view(shape.batch, shape.tables, -1)[..., :dim].flatten(1)
        for other in others:
            torch.testing.assert_close(other, first, rtol=0, atol=1e-4 if shape.dtype == torch.float32 else 1e-3)
        looked_up = race(lookups, rounds=5, turn=0.05)
    read, written = shape.least_bytes(batches[0])
    return {"lookup": (looked_up, read), "step": (race(steps, rounds=5), read + written)}


def bandwidth():
    source = torch.rand(2**28)
    target = source.clone()
    taken = race({"read": source.sum, "copy": lambda: torch.neg(source, out=target)}, rounds=3)
    return source.nbytes / taken["read"].median / 1e9, 2 * source.nbytes / taken["copy"].median / 1e9


def report(kind, results):
    """FBGEMM's CPU kernels are very slow for any but plain bags in fp32, so the means leave the others out."""
    peers = [*dict.fromkeys(name for result in results.values() for name in result[kind][0])][1:]
    print_header(kind, "embank ms", "GB/s", *peers, "the best of them")
    plain = []
    for shape, result in results.items():
        taken, least = result[kind]
        ratios = [taken[peer].median / taken["embank"].median if peer in taken else None for peer in peers]
        ratios.append(min(filter(None, ratios)))
        rate = f"{least / taken['embank'].median / 1e9:.1f}"
        print_row(shape.name, taken["embank"], rate, *(f"{ratio:.1f}x" if ratio else "" for ratio in ratios))
        if not (shape.weighted or shape.unpooled or shape.variable) and shape.dtype == torch.float32:
            plain.append(ratios)
    for name, summary in (("geometric mean", geometric_mean), ("least", min)) if plain else ():
        print_row(name, "", "", *(f"{summary(column):.1f}x" for column in zip(*plain, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seeds", type=int, nargs=2, metavar=("FIRST", "END"))
    options = parser.parse_args()
    shapes = [shape for shape in CPU_SHAPES if any(word in shape.name for word in options.words or [""])]
    if options.seeds:
        shapes = map(drawn_shape, range(*options.seeds))
    results = {shape: measure(shape) for shape in shapes}
    print(f"{torch.get_num_threads()} threads read memory at %.0f GB/s and copy it at %.0f GB/s" % bandwidth())
    for kind in ("lookup", "step"):
        report(kind, results)


if __name__ == "__main__":
    main()
