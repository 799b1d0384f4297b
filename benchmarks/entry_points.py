"""Times every public entry point on a tiny input, a usual one, and two that are ten times as large.

The shapes are unlike those that the kernels were tuned on. A cost that grows faster than its job shows as a ratio
well above 10. Name some cases to run only those.
"""

import argparse
import copy
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import embank
from benchmarks.timing import output_gradients, print_header, print_row, stepper, touch_memory
from benchmarks.workloads import Shape
from embank import Batch, Cache, EmbeddingBags, Table, optim
from embank.distributed import Plan, ShardedBags
from embank.ids import Dynamic, Hashed, Pruned
from embank.stores import Disk, Host

USUAL = Shape("usual", 13, 50_000, (24, 40, 72), 1500, 7, zipf=1.2)
SIZES = [
    replace(USUAL, name="tiny", tables=2, rows=100, batch=2),
    USUAL,
    replace(USUAL, name="10x rows and batch", rows=10 * USUAL.rows, batch=10 * USUAL.batch),
    replace(USUAL, name="10x tables", tables=10 * USUAL.tables),
]
CASES = {}


def case(name):
    """The function sets a case up, and returns the call to time, or a pair of an untimed call and that one."""
    return lambda make: CASES.setdefault(name, make)


@dataclass
class Scene:
    shape: Shape
    folder: Path
    closing: Callable

    def tables(self, **options):
        return [Table(f"t{n}", self.shape.rows, dim, **options) for n, dim in enumerate(self.shape.table_dims)]

    def bags(self, cache=None, **options):
        return EmbeddingBags(self.tables(**options), cache=cache)

    def cached(self, storage):
        """Behind a cache for a twentieth of the rows."""
        return self.bags(Cache(max(self.shape.rows * sum(self.shape.table_dims) // 5, 1 << 16)), storage=storage)

    def on_disk(self):
        return self.cached(Disk(self.path()))

    def path(self):
        return Path(tempfile.mkdtemp(dir=self.folder))

    @cached_property
    def batches(self):
        return self.shape.batches(4)

    @cached_property
    def ids(self):
        """As many as a batch has, for one table."""
        return torch.randint(self.shape.rows, self.batches[0].ids.shape)

    def stepper(self, bags, batches=None, kind=optim.RowwiseAdagrad):
        batches = batches or self.batches
        return stepper(bags, kind(bags, lr=0.01), batches, output_gradients(bags, batches))

    def trained(self, bags):
        """The module, its optimizer and a step."""
        optimizer = optim.RowwiseAdagrad(bags, lr=0.01)
        (step := stepper(bags, optimizer, self.batches, output_gradients(bags, self.batches)))()
        return bags, optimizer, step

    def with_gradient(self):
        bags, optimizer, _ = self.trained(self.bags())
        backward = stepper(bags, None, self.batches, output_gradients(bags, self.batches))
        return bags, optimizer, lambda: (optimizer.zero_grad(), backward())

    def by_feature(self):
        lengths = self.batches[0].offsets.diff().view(self.shape.tables, -1)
        parts = self.batches[0].ids.split(lengths.sum(1).tolist())
        return {f"t{n}": (ids, own) for n, (ids, own) in enumerate(zip(parts, lengths, strict=True))}


KINDS = {"": Scene.bags, ", Dynamic": lambda s: s.bags(ids=Dynamic()), ", Disk": Scene.on_disk}


@case("Batch.from_dict, lists")
def _(s):
    given = {name: [bag.tolist() for bag in ids.split(own.tolist())] for name, (ids, own) in s.by_feature().items()}
    return lambda: Batch.from_dict(given)


@case("Batch.from_dict, lists of tensors")
def _(s):
    given = {name: list(ids.split(own.tolist())) for name, (ids, own) in s.by_feature().items()}
    return lambda: Batch.from_dict(given)


@case("Batch.from_dict, matrices")
def _(s):
    given = {name: torch.randint(s.shape.rows, (s.shape.batch, s.shape.bag)) for name in s.by_feature()}
    return lambda: Batch.from_dict(given)


@case("generate_vbe_metadata, 8 ranks")
def _(s):
    sizes = np.random.default_rng(0).integers(1, 2 + s.shape.batch // 4, (s.shape.tables, 8)).tolist()
    return lambda: embank.generate_vbe_metadata(sizes, s.shape.table_dims)


@case("EmbeddingBags()")
def _(s):
    return s.bags


@case("EmbeddingBags.from_torch")
def _(s):
    modules = [torch.nn.EmbeddingBag.from_pretrained(torch.ones(t.rows, t.dim)) for t in s.tables()]
    return lambda: EmbeddingBags.from_torch(modules)


@case("an optimizer's set-up")
def _(s):
    bags = s.bags()
    return lambda: optim.Adam(bags).close()


@case("lookup")
def _(s):
    bags = s.bags(pooling="mean")
    return torch.no_grad()(lambda: bags(s.batches[0]))


@case("split")
def _(s):
    out = (bags := s.bags())(s.batches[0])
    return lambda: bags.split(out, s.batches[0])


@case("step")
def _(s):
    return s.stepper(s.bags())


@case("step, Adam in bf16")
def _(s):
    return s.stepper(s.bags(dtype=torch.bfloat16), kind=optim.Adam)


@case("step, trained weights")
def _(s):
    return s.stepper(s.bags(), [Batch(b.ids, b.offsets, torch.rand(len(b.ids)).requires_grad_()) for b in s.batches])


@case("step, inverse")
def _(s):
    inverse = torch.randint(s.shape.batch, (s.shape.tables, 2 * s.shape.batch))
    return s.stepper(s.bags(), [Batch(b.ids, b.offsets, inverse=inverse) for b in s.batches])


@case("step, pooled and unpooled")
def _(s):
    bags = EmbeddingBags([replace(t, pooling=None if n % 2 else "sum") for n, t in enumerate(s.tables())])
    optimizer, (pooled, unpooled) = optim.RowwiseAdagrad(bags), bags(s.batches[0])
    gradients = [torch.randn_like(out) for out in (pooled, *unpooled.values())]

    def step():
        pooled, unpooled = bags(s.batches[0])
        torch.autograd.backward([pooled, *unpooled.values()], gradients)
        optimizer.step()

    return step


@case("step, compiled")
def _(s):
    torch.compiler.reset()
    return s.stepper(torch.compile(s.bags(), fullgraph=True))


for _name, _map in {"Hashed": Hashed, "Dynamic": Dynamic, "Pruned": lambda: Pruned(10**6)}.items():
    case(f"step, {_name}")(lambda s, ids=_map: s.stepper(s.bags(ids=ids())))


@case("step, Host behind a cache")
def _(s):
    return s.stepper(s.cached(Host()))


@case("step, Disk behind a cache")
def _(s):
    return s.stepper(s.on_disk())


@case("step, ShardedBags on one rank")
def _(s):
    return s.stepper(ShardedBags(s.tables()))


@case("Plan, 64 ranks")
def _(s):
    tables = [replace(table, rows=table.rows * 10 ** (n % 5)) for n, table in enumerate(s.tables())]
    return lambda: Plan(tables, 64)


@case("gradients")
def _(s):
    bags, _, backward = s.with_gradient()
    return backward, bags.gradients


@case("clip_grad_norm_")
def _(s):
    bags, _, backward = s.with_gradient()
    return backward, lambda: optim.clip_grad_norm_(bags, 1)


@case("torch's clip_grad_norm_")
def _(s):
    bags, _, backward = s.with_gradient()
    return backward, lambda: torch.nn.utils.clip_grad_norm_(bags.parameters(), 1)


@case("GradScaler.step")
def _(s):
    (_, optimizer, backward), scaler = s.with_gradient(), torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    return backward, lambda: (scaler.step(optimizer), scaler.update())


for _name, _make in KINDS.items():

    @case(f"write{_name}")
    def _(s, make=_make):
        bags, values = make(s), torch.ones(len(s.ids), s.shape.dims[0])
        return lambda: bags.write("t0", s.ids, values)

    @case(f"read{_name}")
    def _(s, make=_make):
        (bags := make(s)).write("t0", s.ids, torch.ones(len(s.ids), s.shape.dims[0]))
        return lambda: bags.read("t0", s.ids)


@case("ids_of and id_stats")
def _(s):
    bags, _, _ = s.trained(s.bags(ids=Dynamic()))
    return lambda: (bags.ids_of("t0"), bags.id_stats())


@case("state_dict")
def _(s):
    bags, optimizer, _ = s.trained(s.bags())
    return lambda: (bags.state_dict(), optimizer.state_dict())


@case("load_state_dict")
def _(s):
    state = copy.deepcopy((bags := s.bags()).state_dict())
    return lambda: bags.load_state_dict(state)


@case("deepcopy")
def _(s):
    bags = s.bags()
    return lambda: copy.deepcopy(bags)


for _name, _make in KINDS.items():

    @case(f"save after a step{_name}")
    def _(s, make=_make):
        (bags, optimizer, step), path = s.trained(make(s)), s.path()
        return step, lambda: embank.save(path, bags, optimizer)

    @case(f"load{_name}")
    def _(s, make=_make):
        bags, optimizer, _ = s.trained(make(s))
        embank.save(path := s.path(), bags, optimizer)
        return lambda: embank.load(path, bags, optimizer)

    @case(f"quantize{_name}")
    def _(s, make=_make):
        bags, _, _ = s.trained(make(s))
        return lambda: embank.quantize(bags, "int8")

    @case(f"publish and flush a step{_name}")
    def _(s, make=_make):
        bags, _, step = s.trained(make(s))
        return step, s.closing(embank.Publisher(bags, s.path(), precision="int8", every=None)).flush


@case("close and reopen, Disk")
def _(s):
    bags, _, _ = s.trained(s.on_disk())
    return lambda: bags.to("meta").to_empty(device="cpu")


@case("checkpoint.describe")
def _(s):
    embank.save(path := s.path(), *s.trained(s.bags())[:2])
    return lambda: embank.checkpoint.describe(path)


@case("quantized lookup")
def _(s):
    served = embank.quantize(s.bags(), "int4")
    return lambda: served(s.batches[0])


@case("quantized lookup, offloaded")
def _(s):
    served, batches = embank.quantize(s.bags(), "int8", prefetcher=embank.Prefetcher(Disk(s.path()))), cycle(s.batches)
    return lambda: served(next(batches))


@case("quantized write")
def _(s):
    served, values = embank.quantize(s.bags(), "int8"), torch.rand(len(s.ids), s.shape.dims[0])
    return lambda: served.write("t0", s.ids, values)


@case("quantized read")
def _(s):
    served = embank.quantize(s.bags(), "int8")
    return lambda: served.read("t0", s.ids)


@case("QuantizedBags.save")
def _(s):
    served, path = embank.quantize(s.bags(), "int8"), s.path()
    return lambda: served.save(path)


@case("QuantizedBags.open")
def _(s):
    embank.quantize(s.bags(), "int8").save(path := s.path())
    return lambda: embank.QuantizedBags.open(path)


@case("offload")
def _(s):
    bags, made = s.bags(), []

    def make():
        made[:] = [embank.quantize(bags, "int8"), embank.Prefetcher(Disk(s.path()))]

    return make, lambda: made[0].register_prefetcher(made[1], [table.name for table in bags.tables])


@case("Publisher()")
def _(s):
    bags = s.bags()
    return lambda: embank.Publisher(bags, s.folder / "log", precision="int8").close()


@case("Replica()")
def _(s):
    embank.Publisher(s.bags(), path := s.path(), precision="int8").close()
    return lambda: embank.Replica(path).close()


for _name, _ids in {"": None, ", Dynamic": Dynamic()}.items():

    @case(f"poll a step{_name}")
    def _(s, ids=_ids):
        (bags, _, step), path = s.trained(s.bags(ids=ids)), s.path()
        publisher = s.closing(embank.Publisher(bags, path, precision="int8", every=None))
        publisher.flush()
        return lambda: (step(), publisher.flush()), s.closing(embank.Replica(path)).poll


def seconds(made, budget=0.5):
    """The median of at least three calls, after one that warms up."""
    before, call = made if isinstance(made, tuple) else (lambda: None, made)
    times, deadline = [], np.inf
    while len(times) < 4 or time.perf_counter() < deadline:
        before()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        deadline = min(deadline, time.perf_counter() + budget)
    return np.median(times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="parts of their names")
    parser.add_argument("--check", action="store_true", help="only see that each runs, on the tiny input")
    options = parser.parse_args()
    print_header("call", "tiny ms", "usual ms", *(size.name for size in SIZES[2:]))
    with tempfile.TemporaryDirectory() as root:
        dist.init_process_group("gloo", f"file://{root}/ranks", rank=0, world_size=1)
        for name, make in CASES.items():
            if not options.cases or any(part in name for part in options.cases):
                times = []
                for shape in SIZES[:1] * 2 if options.check else SIZES:
                    with tempfile.TemporaryDirectory(dir=root) as folder, ExitStack() as stack:
                        scene = Scene(shape, Path(folder), stack.enter_context)
                        made = make(scene)
                        touch_memory(shape.tables * shape.rows / 2e6)
                        times.append(seconds(made, 0 if options.check else 0.5))
                        del made
                print_row(name, *(f"{t * 1e3:.3g}" for t in times[:2]), *(f"{t / times[1]:.1f}x" for t in times[2:]))
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
