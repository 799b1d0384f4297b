"""Modules for the serving tests, and the stored formats worked out in float64 from their definition."""

import numpy as np
import torch

from embank import Batch, EmbeddingBags, Table, quantize
from embank.init import Normal
from tests.support.reference import Reference, assert_near, tensors_of

PRECISIONS = ["fp32", "fp16", "bf16", "fp8", "int8", "int4", "int2"]
MIXED = {"user": "int8", "item": "int4", "tag": "fp16"}


def float_bags(device="cpu", seed=0, **options):
    tables = [
        Table("user", 20, 16, init=Normal()),
        Table("item", 7, 11, features={"item": "sum", "history": None, "likes": "mean"}, init=Normal()),
        Table("tag", 300, 3, pooling=None, init=Normal()),
    ]
    return EmbeddingBags(tables, device=device, seed=seed, **options)


def served(device="cpu", pruned=False, **options):
    keep = {"item": [5, 1, 2], "tag": range(0, 300, 2)} if pruned else None
    return quantize(float_bags(), MIXED, keep=keep, device=device, **options)


def holding(values, **options):
    """A training module whose one table, "t", has these rows."""
    bags = EmbeddingBags([Table("t", *values.shape, dtype=values.dtype, **options)])
    bags.write("t", range(len(values)), values)
    return bags


def values_of(stored):
    """What each id of a `QuantizedTable` stands for."""
    rows, precision, dim = stored.rows.cpu().numpy(), stored.precision, stored.table.dim
    if precision.startswith("int"):
        bits, header = int(precision[3:]), rows[:, :4].copy().view(np.float16).astype(float)
        place = np.arange(dim) * bits
        values = (rows[:, 4 + place // 8] >> place % 8) % 2**bits * header[:, :1] + header[:, 1:]
    elif precision == "fp8":
        exponent, fraction = (rows >> 3 & 15).astype(int), (rows & 7) / 8
        values = np.where(exponent, 2.0 ** (exponent - 7) * (1 + fraction), fraction / 64) * np.where(rows > 127, -1, 1)
    elif precision == "bf16":
        values = (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        values = rows.view({"fp32": np.float32, "fp16": np.float16}[precision])
    values = torch.from_numpy(values.astype(float))
    return values if stored.remap is None else torch.cat([values, torch.zeros(1, dim)])[stored.remap.cpu()]


def check_lookup(bags, batch):
    outputs, reference = tensors_of(bags(batch)), Reference(bags)
    for name, stored in bags.stored().items():
        assert_near(reference.weights[name], values_of(stored))
        reference.weights[name] = values_of(stored)
    for out, wanted in zip(outputs, reference.output(batch), strict=True):
        if out.numel() or wanted.numel():
            assert_near(out, wanted, out.dtype)


class ByIds(torch.nn.Module):
    """Takes a tensor of ids for each table, as torch.export needs."""

    def __init__(self, bags):
        super().__init__()
        self.bags = bags

    def forward(self, ids):
        return self.bags(Batch.from_dict(ids))


def flip(path, offset):
    """Changes one bit, `offset` bytes into the file's tensors."""
    with path.open("r+b") as file:
        file.seek(place := 8 + int.from_bytes(file.read(8), "little") + offset)
        byte = file.read(1)[0]
        file.seek(place)
        file.write(bytes([byte ^ 1]))
