"""Modules and batches for the adapters' tests."""

import pytest
import torch

from embank.compat import fbgemm
from embank.compat.fbgemm import ComputeDevice, EmbeddingLocation

HOST, DEVICE = EmbeddingLocation.HOST, EmbeddingLocation.DEVICE
MANAGED, CACHING = EmbeddingLocation.MANAGED, EmbeddingLocation.MANAGED_CACHING
SHAPES = [(50, 8), (7, 8)]


def wheel(part="training"):
    return pytest.importorskip(f"fbgemm_gpu.split_table_batched_embeddings_ops_{part}")


def split(shapes=SHAPES, locations=None, device="cpu", **options):
    """Our training module with random weights, which depend only on the shapes."""
    computer = ComputeDevice.CUDA if torch.device(device).type == "cuda" else ComputeDevice.CPU
    locations = locations or [DEVICE if computer else HOST] * len(shapes)
    specs = [(*shape, location, computer) for shape, location in zip(shapes, locations, strict=True)]
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(specs, device=device, **options)
    return filled(module) if device != "meta" else module


def peer(shapes=SHAPES, **options):
    """The same from the wheel."""
    theirs = wheel()
    specs = [(*shape, theirs.EmbeddingLocation.HOST, theirs.ComputeDevice.CPU) for shape in shapes]
    return filled(theirs.SplitTableBatchedEmbeddingBagsCodegen(specs, **options))


def weights_of(module):
    found = module.split_embedding_weights()
    return found[0] if isinstance(found, tuple) else found


def filled(module):
    generator = torch.Generator().manual_seed(1)
    for weight in weights_of(module):
        weight.copy_(torch.randn(weight.shape, generator=generator))
    return module


def arrays(rows, sizes=5, seed=0, dtype=torch.int64, longest=4):
    """Indices and offsets for features of `rows` rows. `sizes` is a batch size, or one per feature and rank."""
    generator = torch.Generator().manual_seed(seed)
    counts = [sizes] * len(rows) if isinstance(sizes, int) else list(map(sum, sizes))
    lengths = [
        torch.randint(longest + 1, (n,), generator=generator) * (size > 0) for n, size in zip(counts, rows, strict=True)
    ]
    ids = [
        torch.randint(max(size, 1), (int(n.sum()),), generator=generator) for size, n in zip(rows, lengths, strict=True)
    ]
    return torch.cat(ids).to(dtype), torch.cat([torch.zeros(1), *lengths]).cumsum(0).to(dtype)


def step(module, seed=0, rows=(50, 7), device="cpu"):
    """Trains on one batch, and returns the output."""
    out = module(*(array.to(device) for array in arrays(rows, seed=seed)))
    out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(seed)).to(out))
    return out.detach().cpu()


def everything(module):
    """Copies of the weights and the optimizer's state."""
    states = [one for states in module.split_optimizer_states() for one in states]
    return [one.clone().cpu() for one in (*weights_of(module), *states)]
