"""Runs training steps with every Triton launch replaced by a compilation for a GPU that need not be there.

Usage: python -m tests.kernels.compile_only cuda 90 32. Prints one JSON object per compiled kernel.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from embank import Cache, EmbeddingBags, Table, optim, quantize
from embank.ids import Dynamic, Pruned
from embank.ids.index import KeyIndex
from embank.kernels import BACKENDS
from embank.kernels.gpu import GpuBackend
from embank.stores import Host
from embank.table import FrozenRowTable
from tests.support.reference import random_batch, tensors_of


class AbsentGpu:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = self.get_current_stream = lambda *_: 0


def compile_instead_of_launching(target):
    """Returns a dict that collects the compiled kernels."""
    compiled, run = {}, triton.JITFunction.run

    def warm_up(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    triton.runtime.driver.set_active(AbsentGpu(target))
    triton.JITFunction.run = warm_up
    BACKENDS["cpu"] = GpuBackend
    return compiled


def constant(kernel, name):
    names = kernel.src.fn.arg_names
    return kernel.src.constants[names.index(name),] if name in names else None


def describe(kernel):
    if "cubin" not in kernel.asm:
        return {"name": kernel.name, "narrow_offsets": "buffer_load" in kernel.asm["amdgcn"]}
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "wide_loads": len(re.findall(r"ld\.global\S*\.(v4\.b32|v2\.b64)", ptx)),
        "precision": constant(kernel, "PRECISION"),
        "byte_loads": len(re.findall(r"ld\.global\S*\.b8", ptx)),
        "float_atomics": len(re.findall(r"(atom|red)\.\S*\.b?f(16|32|64)", ptx)),
    }


def backward(bags, weighted, **options):
    batch = random_batch(bags, 50, weighted=weighted, **options)
    if weighted:
        batch.weights.requires_grad_()
    outputs = tensors_of(bags(batch))
    torch.autograd.backward(outputs, [torch.ones_like(out) for out in outputs])


def serve():
    """A quantized lookup of each kind: wide rows, rows on no boundary, and rows narrower than a byte."""
    kinds = {"fp8": 128, "int8": 128, "int4": 61, "int2": 1}
    tables = [Table(name, 9, dim, pooling=None if name == "int2" else "mean") for name, dim in kinds.items()]
    blank = EmbeddingBags(tables)
    for weight in blank.state_dict().values():
        weight.zero_()
    bags = quantize(blank, {name: name for name in kinds}, keep={"int8": [1, 2]})
    bags(random_batch(bags, 50, longest=9, weighted=True))


def main():
    backend, arch, warp = sys.argv[1:]
    compiled = compile_instead_of_launching(GPUTarget(backend, int(arch) if arch.isdigit() else arch, int(warp)))
    table = Table("t", 99, 128, features={"a": "mean", "b": None}, dtype=torch.bfloat16, padding_id=0)
    bags = EmbeddingBags([table], out_of_range="skip")
    optimizer = optim.Lamb(bags, max_norm=1.0)
    backward(bags, weighted=True)
    backward(bags, weighted=True)
    optim.clip_grad_norm_(bags, 1.0)
    optimizer.step()
    wide = EmbeddingBags([FrozenRowTable("t", 9, 2048, frozen_row=0)])  # a tile of one row
    backward(wide, weighted=False)
    optim.SGD(wide).step()
    plain = EmbeddingBags([Table("t", 99, 128)])
    backward(plain, weighted=False)
    optim.Adam(plain, weight_decay=0.1).step()
    cached = EmbeddingBags([Table("t", 99, 64, storage=Host())], cache=Cache(9000, "lfu"))
    optimizer = optim.RowwiseAdam(cached)
    backward(cached, weighted=True)
    optimizer.step()
    cached.state_dict()
    tables = [Table("d", 99, 64, storage=Host(), ids=Dynamic()), Table("p", 99, 8, ids=Pruned(99), padding_id=0)]
    mapped = EmbeddingBags(tables, cache=Cache(9000))
    optimizer = optim.RowwiseAdam(mapped)
    backward(mapped, weighted=False)
    backward(mapped, weighted=False, inverse=torch.zeros(2, 9, dtype=torch.int64))
    optimizer.step()
    KeyIndex(Dynamic().describe(9), mapped.device, GpuBackend(mapped.device, 1)).assign([0], [5], [True])
    serve()
    for kernel in compiled.values():
        print(json.dumps(describe(kernel)))


if __name__ == "__main__":
    main()
