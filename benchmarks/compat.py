"""What FBGEMM's interface adds to embank's own modules, with FBGEMM beside them.

python -m benchmarks.compat [--check]   # --check compares the results at a small size, and times nothing
"""

import argparse
from dataclasses import replace

import fbgemm_gpu.split_table_batched_embeddings_ops_inference as their_inference
import fbgemm_gpu.split_table_batched_embeddings_ops_training as their_training
import torch

from benchmarks.timing import looker, output_gradients, print_header, print_row, race, stepper
from benchmarks.workloads import CPU_SHAPES
from embank import Batch, optim, quantize
from embank.compat import fbgemm

SHAPES = [shape for shape in CPU_SHAPES if shape.name in ("one sample", "small batch", "Criteo", "dim 128")]
HOST, ROWWISE = their_training.EmbeddingLocation.HOST, their_training.OptimType.EXACT_ROWWISE_ADAGRAD
TARGET = 10e-6  # seconds that an adapter may add to a call


def calls(shape):
    """For each kind of call, the three contenders. All take the same raw tensors, and are checked to agree."""
    bags, batches = shape.module(), shape.batches()
    arrays, gradients = [(b.ids, b.offsets) for b in batches], output_gradients(bags, batches)
    served, optimizer = quantize(bags, "int8"), optim.RowwiseAdagrad(bags)
    training, inference = {"native": lambda a: bags(Batch(*a))}, {"native": lambda a: served(Batch(*a))}
    for name, trains, serves in (("adapter", fbgemm, fbgemm), ("FBGEMM", their_training, their_inference)):
        specs = [(shape.rows, dim, HOST, their_training.ComputeDevice.CPU) for dim in shape.table_dims]
        trained = trains.SplitTableBatchedEmbeddingBagsCodegen(specs, optimizer=ROWWISE)
        for target, rows in zip(trained.split_embedding_weights(), bags.state_dict().values(), strict=True):
            target.copy_(rows)
        specs = [("", shape.rows, dim, their_training.SparseType.INT8, HOST) for dim in shape.table_dims]
        options = dict(device="cpu", weight_lists=served.fbgemm_weights(), output_dtype=their_training.SparseType.FP32)
        quantized = serves.IntNBitTableBatchedEmbeddingBagsCodegen(specs, **options)
        training[name], inference[name] = (lambda a, module=one: module(*a) for one in (trained, quantized))

    steps = {
        name: stepper(f, optimizer if name == "native" else None, arrays, gradients) for name, f in training.items()
    }
    narrow = [(ids.int(), offsets.int()) for ids, offsets in arrays]
    for step in steps.values():
        step()
    for forwards, inputs in ((training, arrays), (inference, narrow)):
        for forward in forwards.values():
            torch.testing.assert_close(forward(inputs[0]), forwards["native"](inputs[0]), rtol=0, atol=1e-4)
    return {
        "lookup": {name: looker(forward, arrays) for name, forward in training.items()},
        "step": steps,
        "int8 lookup": {name: looker(forward, narrow) for name, forward in inference.items()},
    }


def report():
    print_header(
        "shape", "call", "native ms", "adapter ms", "added µs", f"within {TARGET * 1e6:.0f} µs", "FBGEMM ms", "speed-up"
    )
    for shape in SHAPES:
        for kind, contenders in calls(shape).items():
            with torch.set_grad_enabled(kind == "step"):
                native, adapter, peer = race(contenders).values()
            added, noise = adapter.median - native.median, native.median * native.spread
            verdict = "yes" if added <= TARGET else "within the spread" if added <= TARGET + noise else "no"
            speed_up = f"{peer.median / adapter.median:.1f}x"
            print_row(shape.name, kind, native, adapter, f"{added * 1e6:+.1f}", verdict, peer, speed_up)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    if parser.parse_args().check:
        calls(replace(SHAPES[1], rows=100, batch=8))
        print("the results agree")
    else:
        report()


if __name__ == "__main__":
    main()
