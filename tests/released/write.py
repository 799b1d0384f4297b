"""Writes a small fixture of every stored format, and beside each a JSON record of what a reader must find in it.

    PYTHONPATH=<a release>/src python tests/released/write.py tests/released/<its commit> <URL of an empty Redis>

It uses the public API alone and nothing from `tests`, so that it runs on any release. Never rewrite a release's folder.

No bit may depend on the CPU. So inputs come from `numbers`, no dense layer is trained, and each weight and each mean's
length is a power of two: the kernels fuse a multiplication with an addition only where the CPU can.
"""

import base64
import contextlib
import hashlib
import inspect
import json
import os
import runpy
import sys
import tempfile
from collections import Counter, OrderedDict
from pathlib import Path
from unittest import mock

import numpy as np
import redis
import torch
import torch.distributed as dist

import embank
from embank import Batch, Cache, EmbeddingBags, Embeddings, Prefetcher, Publisher, Table, optim
from embank.distributed import ShardedBags
from embank.ids import Dynamic, Hashed, Pruned
from embank.init import Constant, Normal, Uniform
from embank.stores import Disk, Host, Redis

DIM, ID_SPACE = 8, 24
IDS = torch.arange(ID_SPACE)
MAPS = {
    "plain": None,
    "hashed": Hashed(),
    "pruned": Pruned(ID_SPACE, interval=2),
    "lru": Dynamic(evict="lru", spare=0.25, max_age=3),
    "lfu": Dynamic(evict="lfu", admit_after=2, spare=0.25, sightings=32),
}
ROWS = {"plain": ID_SPACE, "hashed": 8, "pruned": 8, "lru": ID_SPACE, "lfu": 32}  # so no Dynamic table lacks a row
PRECISIONS = {"plain": "int8", "hashed": "int4", "pruned": "fp16", "lru": "fp32", "lfu": "int8"}
FIRST_STEPS, LATER_STEPS = range(4), range(4, 7)
NAMESPACE = "released/ü"
EXTRA = {
    "plain": [None, True, "ü", 1.5, 2**53],
    "numbers": (2**53 + 1, -(2**70), float("inf")),
    "sets": [{1}, frozenset([2]), torch.Size([3, 4])],
    "dicts": [{5: 6}, OrderedDict(a=7), Counter(b=8)],
    "arrays": [b"bytes", torch.arange(3).bfloat16(), torch.tensor([1j]), np.arange(3, dtype="<u2"), np.float32(9)],
}


def numbers(count, limit, *key):
    """Integers below `limit` that follow from `key`, whatever a library's generator does."""
    return torch.tensor([byte % limit for byte in hashlib.shake_128(repr(key).encode()).digest(count)])


def digest(values):
    tensor = values.to_tensor() if hasattr(values, "to_tensor") else values.detach()
    data = tensor.flatten().contiguous().view(torch.uint8).numpy().tobytes()
    return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(data).hexdigest()[:16]}"


def digest_of_json(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def summary(value):
    """A state dict as JSON, with a digest for each tensor."""
    if isinstance(value, dict):
        return {str(key): summary(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [summary(item) for item in value]
    if hasattr(value, "local"):
        return summary(value.local)
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.item()
    return digest(value) if hasattr(value, "shape") else value


def tables(storage=None, **options):
    return [Table(name, ROWS[name], DIM, ids=ids, storage=storage, **options) for name, ids in MAPS.items()]


def module(storage=None, seed=7):
    return EmbeddingBags(tables(storage), cache=storage and Cache("64KiB"), seed=seed)


def with_optimizer(bags):
    return bags, optim.Adagrad(bags, lr=0.1, lr_decay=0.5, initial_accumulator_value=0.25)


def sharded_model(group, storage=None):
    """All tables but "lru" are divided. Only "plain" and "lfu" go to the store."""
    mixed = [
        stored if stored.name in ("plain", "lfu") else other
        for stored, other in zip(tables(storage), tables(), strict=True)
    ]
    plan = dict.fromkeys(MAPS, (0, 1)) | {"lru": 1}
    return with_optimizer(ShardedBags(mixed, group=group, plan=plan, cache=storage and Cache("64KiB"), seed=7))


def batch_of(step, features=MAPS, form="fixed", rank=0):
    """Bags of 0, 1, 2 or 4 ids. The popular ids drift from step to step, so that maps evict."""
    sizes = [3] * len(features) if form in ("fixed", "weighted") else [2 + n % 3 for n in range(len(features))]
    lengths = torch.tensor([0, 1, 2, 2, 4])[numbers(sum(sizes), 5, "lengths", step, rank)]
    offsets = torch.cat([IDS[:1], lengths.cumsum(0)])
    ids = (numbers(int(offsets[-1]), 9, "ids", step, rank) + 3 * step) % ID_SPACE
    if form == "fixed":
        return Batch(ids, offsets)
    if form == "weighted":
        return Batch(ids, offsets, torch.tensor([0.5, 1, -2])[numbers(len(ids), 3, "weights", step)])
    inverse = torch.stack([numbers(5, size, "inverse", step, n) for n, size in enumerate(sizes)])
    return Batch(ids, offsets, batch_sizes=sizes, inverse=inverse if form == "inverse" else None)


def backward(bags, batch):
    """Returns the outputs. Their gradients depend on them, so that a wrong row spreads."""
    result = bags(batch)
    outputs = [result[0], *result[1].values()] if isinstance(result, tuple) else [result]
    gradients = [out.detach() + (numbers(out.numel(), 64, "gradient").view(out.shape) - 32) / 16 for out in outputs]
    torch.autograd.backward(outputs, gradients)
    return outputs


def train(bags, optimizer, steps, rank=0):
    for step in steps:
        backward(bags, batch_of(step, rank=rank))
        optimizer.step()
        optimizer.zero_grad()


def rows_of(bags):
    return {name: digest(bags.read(name, IDS)) for name in MAPS}


def state_of(bags, optimizer):
    """Rows, id maps, optimizer state and steps. On several ranks, all but `rows` are this rank's."""
    return {
        "rows": rows_of(bags),
        "ids": {name: bags.ids_of(name).tolist() for name in ("pruned", "lru", "lfu")},
        "model": summary(bags.state_dict()),
        "optimizer": summary(optimizer.state_dict()["state"]),
    }


def course_of(bags, optimizer, rank=0):
    """The state now, and a digest of the state after more training."""
    now = state_of(bags, optimizer)
    train(bags, optimizer, LATER_STEPS, rank)
    return {"now": now, "later": digest_of_json(state_of(bags, optimizer))}


def served_by(served):
    every_id = Batch.from_dict(dict.fromkeys(MAPS, IDS))
    return {"rows": rows_of(served), "output": digest(served(every_id))}


def trained(storage=None):
    bags, optimizer = with_optimizer(module(storage))
    train(bags, optimizer, FIRST_STEPS)
    return bags, optimizer


# Checkpoints and stores


def checkpoint(folder, storage):
    bags, optimizer = trained(storage)
    with contextlib.closing(bags):
        embank.save(folder, bags, optimizer, EXTRA)
        return course_of(bags, optimizer)


def checkpoint_1(folder):
    return checkpoint(folder, None)


def checkpoint_2_host(folder):
    return checkpoint(folder, Host())


def checkpoint_2_disk(folder):
    with tempfile.TemporaryDirectory() as store:
        return checkpoint(folder, Disk(store))


def committed(store):
    """Leaves records of three layouts: without state, with another optimizer's dropped state, and the current one."""
    for storage in store, None:  # the twin in memory gives the record, and can train on
        bags = module(storage)
        bags.write("plain", [23], torch.ones(1, DIM))
        bags = reopened(bags, storage)
        train(bags, optim.RowwiseAdagrad(bags, lr=0.1), [5])
        bags, optimizer = with_optimizer(reopened(bags, storage))
        train(bags, optimizer, FIRST_STEPS)
        if storage:
            bags.close()
    return course_of(bags, optimizer)


def reopened(bags, storage):
    if not storage:
        return bags
    bags.close()
    return module(storage)


def disk_store(folder):
    return committed(Disk(folder))


def redis_store(folder, url):
    record = committed(Redis(url, namespace=NAMESPACE))
    dump(url, "embank:named:released*", folder)
    return record


def dump(url, pattern, folder):
    """Saves each key's type and items, with values in base64."""
    keys = {}
    with redis.Redis.from_url(url, protocol=2) as client:
        for key in sorted(client.keys(pattern)):
            kind = client.type(key).decode()
            if kind == "hash":
                items = [[field.hex(), text(value)] for field, value in sorted(client.hgetall(key).items())]
            elif kind == "set":
                items = sorted(member.decode() for member in client.smembers(key))
            else:
                entries = client.xrange(key)
                items = [[at.decode(), name.decode(), text(data)] for at, one in entries for name, data in one.items()]
            keys[key.decode()] = {kind: items}
    folder.mkdir()
    (folder / "redis.json").write_text(json.dumps(keys) + "\n")


def text(data):
    return base64.b64encode(data).decode()


def sharded(group, folder):
    """One rank's share of a checkpoint of version 3 from memory and from a store, that store's parts, and a log."""
    rank = dist.get_rank(group)
    bags, optimizer = sharded_model(group, Disk(folder / "store"))
    train(bags, optimizer, FIRST_STEPS, rank)
    embank.save(folder / "stored", bags, optimizer, {"rank": rank})
    bags.close()
    bags, optimizer = sharded_model(group)
    train(bags, optimizer, FIRST_STEPS[:-1], rank)
    with Publisher(bags, folder / "log", every=None, extra=lambda: {"rank": rank}):
        train(bags, optimizer, FIRST_STEPS[-1:], rank)
    embank.save(folder / "checkpoint", bags, optimizer, {"rank": rank})
    with contextlib.closing(bags):
        return course_of(bags, optimizer, rank)


# Serving


def quantized(folder):
    served = embank.quantize(trained()[0], PRECISIONS)
    served.save(folder)
    return served_by(served)


def quantized_precisions(folder):
    """The other precisions, `keep`, and the settings that are not the defaults."""
    bags = Embeddings([Table(name, ID_SPACE, DIM, pooling=None, init=Uniform(-1, 1)) for name in MAPS], seed=7)
    precisions = dict(zip(MAPS, ["int2", "fp8", "bf16", "int8", "int8"], strict=True))
    served = embank.quantize(bags, precisions, keep={"lru": [1, 5]}, out_of_range="skip", output_dtype=torch.bfloat16)
    served.save(folder)
    return served_by(served)


def quantized_sparse(folder):
    """A table so large that it is saved as its written rows."""
    store = Host()
    bags = EmbeddingBags([Table("plain", 2**40, DIM, storage=store), *tables()[1:]], cache=Cache("64KiB"), seed=7)
    train(bags, optim.Adagrad(bags, lr=0.1), FIRST_STEPS)
    served = embank.quantize(bags, PRECISIONS, prefetcher=Prefetcher(Host(), Cache("64KiB")), offload=["plain"])
    with contextlib.closing(bags), contextlib.closing(served):
        served.save(folder)
        return served_by(served)


def prefetcher_store(folder):
    served = embank.quantize(trained()[0], PRECISIONS)
    served.register_prefetcher(Prefetcher(Disk(folder), Cache("64KiB")))
    with contextlib.closing(served):
        return served_by(served)


def published(log, storage):
    """A snapshot, and deltas with and without `extra`, in which ids get and lose rows."""
    bags, optimizer = trained(storage)
    extras = [None]
    with Publisher(bags, log, precision=PRECISIONS, every=None, extra=lambda: extras[-1]) as publisher:
        for step in LATER_STEPS:
            publisher.flush()
            train(bags, optimizer, [step])
            extras.append(EXTRA if step == LATER_STEPS[-1] else None)
            publisher.publish()
    with contextlib.closing(bags):
        return {"version": publisher.version, "served": served_by(embank.quantize(bags, PRECISIONS))}


def folder_log(folder):
    return published(folder, None)


def folder_log_stored(folder):
    return published(folder, Host())


def redis_log(folder, url):
    record = published(Redis(url, namespace=NAMESPACE), None)
    dump(url, "embank:log:released*", folder)
    return record


# Exported programs. Their files are torch's, and follow its version: embank's part is the operator and its arguments.


class Lookup(torch.nn.Module):
    def __init__(self, module, batch_sizes):
        super().__init__()
        self.module, self.batch_sizes = module, batch_sizes

    def forward(self, ids, offsets, weights, inverse):
        return self.module(Batch(ids, offsets, weights, batch_sizes=self.batch_sizes, inverse=inverse))


class Calls(torch.fx.Interpreter):
    """Runs a program, and keeps its call of embank's operator."""

    def call_function(self, target, args, kwargs):
        result = super().call_function(target, args, kwargs)
        if getattr(target, "namespace", None) == "embank":
            self.call = {"operator": target.name(), "arguments": argument(args), "result": digest(result)}
        return result


def argument(value):
    if isinstance(value, torch.Tensor):
        data = text(value.detach().contiguous().view(torch.uint8).numpy().tobytes())
        return {"dtype": str(value.dtype), "shape": list(value.shape), "data": data}
    if isinstance(value, list | tuple):
        return [argument(item) for item in value]
    return {"dtype": str(value)} if isinstance(value, torch.dtype) else value


def exported():
    pooled = EmbeddingBags([Table("a", ID_SPACE, DIM, features={"a": "sum", "b": "mean"})], seed=0)
    unpooled = Embeddings([Table("a", ID_SPACE, DIM, pooling=None)], out_of_range="skip", seed=0)
    served = embank.quantize(trained()[0], PRECISIONS)
    calls = []
    for bags, form in (pooled, "weighted"), (pooled, "variable"), (unpooled, "fixed"), (served, "inverse"):
        batch = batch_of(1, bags.features, form)
        inputs = batch.ids, batch.offsets, batch.weights, batch.inverse
        program = Calls(torch.export.export(Lookup(bags, batch.batch_sizes), inputs).module())
        program.run(*inputs)
        calls.append(program.call)
    return calls


# The command


def run_command(folder, epochs):
    """`embank train` in this process. Its dense layers' bits depend on the CPU."""
    options = ["--multi", "tags", "--dim", DIM, "--rows", 16, "--batch-size", 8, "--optimizer", "adagrad"]
    options += ["--storage", "store", "--checkpoint", "run", "--epochs", epochs, "--json"]
    argv, threads = ["embank", "train", "log.csv", *map(str, options)], torch.get_num_threads()
    try:
        with contextlib.chdir(folder), mock.patch.multiple(sys, argv=argv, unraisablehook=sys.unraisablehook):
            runpy.run_module("embank", run_name="__main__")
    except SystemExit as stop:
        assert not stop.code
    finally:
        torch.set_num_threads(threads)


def command(folder):
    folder.mkdir()
    lines = [f"{n % 2},{n % 5}.5,user{n % 7},a|b{n % 3}\n" for n in range(40)]
    (folder / "log.csv").write_bytes("".join(["click,price,user,tags\n", *lines]).encode())
    run_command(folder, 1)
    return embank.checkpoint.read_extra(folder / "run")["position"]["samples"]


# Bits that no file holds, but that each resumed run and each unwritten row depends on


def random_numbers():
    found = {}
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        for init in Uniform(), Uniform(-1, 3), Normal(1, 2), Constant(0.1):
            bags = EmbeddingBags(
                [Table("ü", 2**40, 19, dtype=dtype, init=init, storage=Host())], cache=Cache(4096), seed=0
            )
            found[f"{init} {dtype} in a store"] = digest(bags.read("ü", [0, 1, 2**32, 2**40 - 1]))
            bags.close()
            bags = EmbeddingBags([Table("a", 4, 19, dtype=dtype, init=init)], seed=2**40 + 1)
            found[f"{init} {dtype}"] = digest(bags.read("a", IDS[:4]))
    for dtype in torch.float16, torch.bfloat16:
        bags = EmbeddingBags(tables(dtype=dtype, init=Constant(1)), seed=7)
        train(bags, optim.RowwiseAdagrad(bags, lr=0.001), FIRST_STEPS)
        found[f"stochastic rounding {dtype}"] = rows_of(bags)
    return found


LAZY = {"lazy": True} if "lazy" in inspect.signature(optim.Adam).parameters else {}  # what Adam was before that option
RULES = {
    "SGD": (torch.float32, lambda bags: optim.SGD(bags, lr=0.1, momentum=0.9, weight_decay=0.01)),
    "Adagrad": (torch.float32, lambda bags: optim.Adagrad(bags, lr=0.1)),
    "Adam": (torch.float32, lambda bags: optim.Adam(bags, lr=0.1, **LAZY)),
    "RowwiseAdagrad": (torch.bfloat16, lambda bags: optim.RowwiseAdagrad(bags, lr=0.1)),
}


def training_bits(rule, pooling, storage=None):
    """Sixteen steps through all batch forms, of which every third sums two batches. A store's cache is too small."""
    dtype, optimizer_of = RULES[rule]
    bags = EmbeddingBags(tables(storage, dtype=dtype, pooling=pooling), cache=storage and Cache(700), seed=7)
    optimizer, outputs = optimizer_of(bags), []
    forms = ["fixed", "weighted", "variable", "inverse", "fixed"] if pooling else ["fixed", "variable"]
    batches = [batch_of(n, form=forms[n % len(forms)]) for n in range(21)]
    with contextlib.closing(bags):
        for n, batch in enumerate(embank.prefetching(batches, bags) if storage else batches):
            outputs += [out.detach().flatten() for out in backward(bags, batch)]
            if n % 4 != 2:
                optimizer.step()
                optimizer.zero_grad()
        assert all(bags.id_stats()[name].moved for name in ("pruned", "lru"))
        assert not storage or bags.cache_stats().total.evictions
        state = {key: digest_of_json(value) for key, value in state_of(bags, optimizer).items()}
        return {"outputs": digest(torch.cat(outputs)), **state}


POOLINGS = ["sum", "mean", None]
IN_FOLDERS = [checkpoint_1, checkpoint_2_host, checkpoint_2_disk, disk_store, quantized, quantized_precisions]
IN_FOLDERS += [quantized_sparse, prefetcher_store, folder_log, folder_log_stored]
IN_REDIS = [redis_store, redis_log]


def write_rank(rank, root, meeting):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{meeting}/meeting", world_size=2, rank=rank)
    write_record(root, f"sharded_{rank}", sharded(None, root / "sharded"))
    dist.destroy_process_group()


def write_record(root, name, record):
    (root / f"{name}.json").write_text(json.dumps(record) + "\n")


def main(root, url):
    root.mkdir()
    (root / ".gitattributes").write_text("* -text\n")
    for case in [*IN_FOLDERS, command]:
        write_record(root, case.__name__, case(root / case.__name__))
    for case in IN_REDIS:
        write_record(root, case.__name__, case(root / case.__name__, url))
    for case in exported, random_numbers:
        write_record(root, case.__name__, case())
    bits = {f"{rule} {pooling}": training_bits(rule, pooling) for rule in RULES for pooling in POOLINGS}
    write_record(root, "training_bits", bits)
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.spawn(write_rank, (root, meeting), nprocs=2)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2])
