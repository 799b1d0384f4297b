"""Lookups and row-wise Adagrad steps beside FBGEMM and `nn.EmbeddingBag(sparse=True)`.

python -m benchmarks.cpu [WORD...]                         # only shapes whose name has a WORD
THP_MEM_ALLOC_ENABLE=1 python -m benchmarks.cpu --no-torch  # FBGEMM's tables get huge pages too
"""

import argparse

import fbgemm_gpu.split_table_batched_embeddings_ops_training as fbgemm
import torch

from benchmarks.timing import geometric_mean, looker, output_gradients, print_header, print_row, race, stepper
from benchmarks.workloads import CPU_SHAPES, TorchTables, per_table
from embank import Batch, optim


def fbgemm_like(shape, bags):
    specs = [(shape.rows, dim, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU) for dim in shape.table_dims]
    peer = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        specs,
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
        pooling_mode=fbgemm.PoolingMode.NONE if shape.unpooled else fbgemm.PoolingMode.SUM,
        weights_precision=fbgemm.SparseType.from_dtype(shape.dtype),
    )
    for target, rows in zip(peer.split_embedding_weights(), bags.state_dict().values(), strict=True):
        target.copy_(rows)
    return lambda arrays: peer(*arrays[:3], batch_size_per_feature_per_rank=arrays[3])


def measure(shape, with_torch):
    bags = shape.module()
    batches = shape.batches()
    arrays = [(b.ids, b.offsets, b.weights, b.batch_sizes and list(map(list, b.batch_sizes))) for b in batches]

    def ours(arrays):  # from the same raw tensors that FBGEMM gets
        return bags(Batch(*arrays[:3], batch_sizes=arrays[3]))

    runs = {"embank": (ours, optim.RowwiseAdagrad(bags), arrays), "FBGEMM": (fbgemm_like(shape, bags), None, arrays)}
    if with_torch:
        peer, parts = TorchTables(shape, bags, torch.float32), [per_table(batch, shape.tables) for batch in batches]
        torch.testing.assert_close(peer(parts[0]), ours(arrays[0]))
        runs["torch"] = peer, torch.optim.Adagrad(peer.parameters()), parts
    gradients = output_gradients(bags, batches)
    steps = {name: stepper(*run, gradients) for name, run in runs.items()}
    steps["embank"](), steps["FBGEMM"]()
    tolerance = 1e-4 if shape.dtype == torch.float32 else 1e-3
    torch.testing.assert_close(ours(arrays[0]), runs["FBGEMM"][0](arrays[0]), rtol=0, atol=tolerance)
    with torch.no_grad():
        lookups = race({name: looker(forward, inputs) for name, (forward, _, inputs) in runs.items()})
    read, written = shape.least_bytes(batches[0])
    return {"lookup": (lookups, read), "step": (race(steps), read + written)}


def bandwidth():
    source = torch.rand(2**28)
    target = source.clone()
    taken = race({"read": source.sum, "copy": lambda: torch.neg(source, out=target)}, rounds=3)
    return source.nbytes / taken["read"].median / 1e9, 2 * source.nbytes / taken["copy"].median / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--no-torch", action="store_true")
    options = parser.parse_args()
    torch.sparse.check_sparse_tensor_invariants.disable()
    shapes = [shape for shape in CPU_SHAPES if any(word in shape.name for word in options.words or [""])]
    results = {shape.name: measure(shape, not options.no_torch) for shape in shapes}
    print(f"{torch.get_num_threads()} threads read memory at %.0f GB/s and copy it at %.0f GB/s" % bandwidth())
    for kind in ("lookup", "step"):
        print_header(kind, "embank ms", "GB/s", "FBGEMM ms", "speed-up", "torch ms")
        ratios = []
        for name, result in results.items():
            taken, least = result[kind]
            ratios.append(taken["FBGEMM"].median / taken["embank"].median)
            rate = f"{least / taken['embank'].median / 1e9:.1f}"
            print_row(name, taken["embank"], rate, taken["FBGEMM"], f"{ratios[-1]:.1f}x", taken.get("torch", ""))
        fixed = [ratio for ratio, shape in zip(ratios, shapes, strict=True) if not shape.variable]
        for name, chosen in (("geometric mean", ratios), ("the same without variable batch", fixed)):
            print_row(name, "", "", "", f"{geometric_mean(chosen):.1f}x", "")


if __name__ == "__main__":
    main()
