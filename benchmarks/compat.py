"""What FBGEMM's interface adds to embank's own modules, with FBGEMM beside them, and TorchRec's DLRM on both kernels.

python -m benchmarks.compat [--check]   # --check compares the results at a small size, and times nothing
"""

import argparse
import logging
import tempfile
import warnings
from dataclasses import replace
from itertools import cycle

import fbgemm_gpu.split_table_batched_embeddings_ops_inference as their_inference
import fbgemm_gpu.split_table_batched_embeddings_ops_training as their_training
import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.models.dlrm import DLRM
from torchrec.optim.optimizers import in_backward_optimizer_filter

from benchmarks.timing import looker, output_gradients, print_header, print_row, race, stepper
from benchmarks.workloads import CPU_SHAPES
from embank import Batch, optim, quantize
from embank.compat import fbgemm
from embank.compat.torchrec import sharders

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


def dlrm_step(shape, kernels):
    """A whole step on one rank, with every table model-parallel. It returns the loss."""
    torch.manual_seed(0)
    names, dim = [f"t{n}" for n in range(shape.tables)], shape.dims[0]
    configs = [EmbeddingBagConfig(shape.rows, dim, name, feature_names=[name]) for name in names]
    model = DLRM(
        EmbeddingBagCollection(configs, device=torch.device("meta")), 13, [64, dim], [64, 1], torch.device("cpu")
    )
    constraints = {name: ParameterConstraints(["table_wise"]) for name in names}
    plan = EmbeddingShardingPlanner(Topology(1, "cpu"), constraints=constraints).plan(model, kernels)
    model = DistributedModelParallel(model, plan=plan, sharders=kernels)
    optimizer = torch.optim.SGD(dict(in_backward_optimizer_filter(model.named_parameters())).values(), lr=0.01)
    dense, labels = torch.randn(shape.batch, 13), torch.randint(2, (shape.batch, 1)).float()
    batches = cycle([KeyedJaggedTensor(names, b.ids, lengths=b.offsets.diff()) for b in shape.batches()])

    def step():
        optimizer.zero_grad()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(dense, next(batches)), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def dlrm_steps(shape):
    fused = {"optimizer": ROWWISE, "eps": 1e-4}
    steps = {
        "embank": dlrm_step(shape, sharders(fused)),
        "FBGEMM": dlrm_step(shape, [EmbeddingBagCollectionSharder(fused)]),
    }
    torch.testing.assert_close(*([step() for _ in range(3)] for step in steps.values()), rtol=1e-3, atol=0)
    return steps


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
    print_header("DLRM step", "embank ms", "FBGEMM ms", "speed-up")
    for shape in SHAPES[1:]:
        ours, peer = race(dlrm_steps(shape), turn=0.3).values()
        print_row(shape.name, ours, peer, f"{peer.median / ours.median:.1f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    warnings.simplefilter("ignore", FutureWarning)
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{folder}/ranks", rank=0, world_size=1)
        if parser.parse_args().check:
            small = replace(SHAPES[1], rows=100, batch=8)
            calls(small), dlrm_steps(small)
            print("the results agree")
        else:
            report()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
