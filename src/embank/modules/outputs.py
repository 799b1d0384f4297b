"""Cuts a lookup's one buffer into what the caller gets: the output, or a view of it for each feature."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from embank.batch import Batch
from embank.engine.engine import Engine, in_memory
from embank.engine.schema import BatchShape, Schema
from embank.errors import BatchError
from embank.kernels import Backend
from embank.tables.table_set import LARGE


def unpack(schema: Schema, out: Tensor, shape: BatchShape, engine: Engine) -> Any:
    """What `forward` returns for a module with unpooled features."""
    if schema.sequence_output:
        return out if out.ndim == 2 else out.view(-1, schema.dims[0])
    pooled_shape, unpooled = schema.output_parts(shape)
    sizes = [math.prod(pooled_shape), *(rows * schema.dims[feature] for feature, rows in unpooled)]
    # The parts are this call's own, so changing them in place is safe.
    if not torch.compiler.is_compiling() and out.requires_grad and out.is_cpu and out.nbytes >= LARGE:
        pooled, *parts = _Cut.apply(out, sizes, engine.tables.backend)
    else:
        pooled, *parts = out.unsafe_split_with_sizes(sizes)
    found = {
        feature: part.view(rows, schema.dims[feature]) for (feature, rows), part in zip(unpooled, parts, strict=True)
    }
    return pooled.view(pooled_shape), {schema.names[feature]: found[feature] for feature in schema.unpooled}


class _Cut(torch.autograd.Function):
    """A split that joins its gradients in recycled memory. Fresh pages would cost several times the whole step."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, sizes: list[int], backend: Backend) -> tuple[Tensor, ...]:
        ctx.empty = partial(backend.empty, out.shape, out.dtype)
        return tuple(out.unsafe_split_with_sizes(sizes))

    @staticmethod
    def backward(ctx: Any, *parts: Tensor) -> tuple[Any, ...]:
        return torch.cat([in_memory(part).detach() for part in parts], out=ctx.empty()), None, None


def split_bags(schema: Schema, output: Any, batch: Batch) -> dict[str, Tensor]:
    """A view for each feature of an `EmbeddingBags` output."""
    pooled, unpooled = output if schema.unpooled else (output, {})
    shape, dims = schema.shape_of(batch), [schema.dims[feature] for feature in schema.pooled]
    flat = shape.ranks > 0 and batch.inverse is None
    expected = schema.output_parts(shape)[0] if batch.inverse is None else (batch.inverse.shape[1], schema.width)
    if dims and pooled.shape != expected:
        raise BatchError(f"this batch's output has shape {expected}, not {tuple(pooled.shape)}")
    if flat:
        positions = [shape.order[feature] if shape.order else feature for feature in schema.pooled]
        sizes = [
            shape.sizes[p * shape.ranks + r] * d
            for r in range(shape.ranks)
            for p, d in zip(positions, dims, strict=True)
        ]
        blocks = pooled.split(sizes) if sizes else []
        joined = [torch.cat(blocks[i :: len(dims)]) if shape.ranks > 1 else blocks[i] for i in range(len(dims))]
        parts = [block.view(-1, dim) for block, dim in zip(joined, dims, strict=True)]
    else:
        parts = pooled.split(dims, 1) if dims else []
    return {schema.names[feature]: part for feature, part in zip(schema.pooled, parts, strict=True)} | unpooled


def split_sequence(schema: Schema, output: Tensor, batch: Batch) -> dict[str, Tensor]:
    """A view for each feature of an `Embeddings` output."""
    shape = schema.shape_of(batch)
    if batch.inverse is not None:
        shape, _ = schema.expand(batch, shape)
    elif not shape.id_counts:
        shape = shape._replace(id_counts=batch.ids_per_feature(shape.features))
    features, rows = zip(*schema.output_parts(shape)[1], strict=True)
    if output.shape[0] != sum(rows):
        raise BatchError(f"this batch's output has {sum(rows)} rows, not {output.shape[0]}")
    return {schema.names[feature]: part for feature, part in zip(features, output.split(list(rows)), strict=True)}
