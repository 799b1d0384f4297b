"""LLVM intrinsics for Numba kernels: raw pointers and records, the heap, calls by address, and a parallel loop."""

from pathlib import Path
from typing import Any

import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from embank._util.threads import MAX_THREADS

I8, I32, I64, F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
BYTES = I8.as_pointer()

malloc = types.ExternalFunction("malloc", types.int64(types.int64))
calloc = types.ExternalFunction("calloc", types.int64(types.int64, types.int64))
free = types.ExternalFunction("free", types.void(types.int64))


def declare(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    return cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, arguments), name)


@intrinsic
def pointer(_: Any, address: Any, kind: Any) -> Any:
    """`address` as a pointer to numbers of the NumPy type `kind`."""
    result = types.CPointer(kind.dtype)
    return result(types.int64, kind), lambda c, b, s, a: b.inttoptr(a[0], c.get_value_type(result))


@intrinsic
def item(_: Any, address: Any, kind: Any, index: Any) -> Any:
    """Record `index` of an array of the structured dtype `kind`, in place."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start = builder.gep(builder.inttoptr(args[0], BYTES), [builder.mul(args[2], I64(kind.dtype.size))])
        return builder.bitcast(start, context.get_value_type(kind.dtype))

    return kind.dtype(types.int64, kind, types.int64), emit


@intrinsic
def address(_: Any, value: Any) -> Any:
    """The address of a record or a row."""
    return types.int64(value), lambda c, b, s, a: b.ptrtoint(a[0], I64)


@intrinsic
def copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.raw_memcpy(builder, builder.inttoptr(args[0], BYTES), builder.inttoptr(args[1], BYTES), args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def atomic_add(_: Any, counter: Any, amount: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], I64.as_pointer()), args[1], "monotonic")

    return types.int64(types.int64, types.int64), emit


@intrinsic
def invoke(_: Any, function: Any, arguments: Any) -> Any:
    """Calls a kernel from `jit.address_of` with a tuple of integers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(I64, [I64] * len(arguments))
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), cgutils.unpack_tuple(builder, args[1]))

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), emit


@intrinsic
def index_at(_: Any, array: Any, wide: Any, at: Any) -> Any:
    """Element `at` of an array of int64 if `wide`, else of int32. LLVM lifts the test out of loops."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = cgutils.alloca_once(builder, I64)
        with builder.if_else(builder.icmp_signed("!=", args[1], I64(0))) as branches:
            for branch, kind in zip(branches, (I64, I32), strict=True):
                with branch:
                    value = builder.load(builder.gep(builder.inttoptr(args[0], kind.as_pointer()), [args[2]]))
                    builder.store(builder.sext(value, I64), result)
        return builder.load(result)

    return types.int64(types.int64, types.int64, types.int64), emit


@intrinsic
def inside(_: Any, index: Any, size: Any) -> Any:
    """`0 <= index < size`, in one comparison."""
    return types.boolean(types.int64, types.int64), lambda c, b, s, a: b.icmp_unsigned("<", *a)


@intrinsic
def least(_: Any, a: Any, b: Any) -> Any:
    """`min` of two integers. Numba's own takes long to compile."""
    return types.int64(types.int64, types.int64), lambda c, b, s, a: b.select(b.icmp_signed("<", *a), *a)


@intrinsic
def most(_: Any, a: Any, b: Any) -> Any:
    return types.int64(types.int64, types.int64), lambda c, b, s, a: b.select(b.icmp_signed(">", *a), *a)


@intrinsic
def choice(_: Any, condition: Any, if_true: Any, otherwise: Any) -> Any:
    """One of two integers, without a branch, for a condition that would mispredict."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = builder.select(*args)
        result.set_metadata("unpredictable", builder.module.add_metadata([]))
        return result

    return types.int64(types.boolean, types.int64, types.int64), emit


@intrinsic
def high_product(_: Any, a: Any, b: Any) -> Any:
    """The upper 64 bits of the unsigned product."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = ir.IntType(128)
        return builder.trunc(builder.lshr(builder.mul(*(builder.zext(arg, wide) for arg in args)), wide(64)), I64)

    return types.int64(types.int64, types.int64), emit


_LINE = 8  # cursors are a cache line apart

for _library in (Path(torch.__file__).parent / "lib").glob("*torch_cpu.*"):
    if _library.suffix in (".so", ".dylib", ".dll"):
        binding.load_library_permanently(str(_library))


@intrinsic
def parallel_for(typing: Any, threads: Any, tasks: Any, body: Any, arguments: Any) -> Any:
    """Runs `body(task, *arguments)` for each task below `tasks`, and returns the sum of the results.

    It uses PyTorch's thread pool. Numba's would load a second OpenMP runtime, reset `torch.get_num_threads()` and abort
    after a fork.

    A thread starts on its own range of tasks, which keeps a table in one core's cache from call to call, and then
    steals from the other ranges.
    """
    packed = types.UniTuple(types.int64, len(arguments))
    call = typing.resolve_function_type(body, (types.int64, *packed), {})

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        fields = [I64, I64, I64, args[3].type, ir.ArrayType(I64, MAX_THREADS * _LINE)]
        shared = cgutils.alloca_once(builder, ir.LiteralStructType(fields))
        builder.store(args[0], _field(builder, shared, 0))
        builder.store(args[1], _field(builder, shared, 1))
        builder.store(I64(0), _field(builder, shared, 2))
        builder.store(args[3], _field(builder, shared, 3))
        with cgutils.for_range(builder, args[0]) as thread:
            builder.store(I64(0), _cursor(builder, shared, thread.index))
        worker = _worker(context, builder.module, shared.type, body.dispatcher.overloads[call.args])
        # Part of PyTorch's stable C interface since 2.10. For one thread it calls the worker directly.
        pool = declare(builder, "torch_parallel_for", I32, I64, I64, I64, worker.type, BYTES)
        builder.call(pool, [I64(0), args[0], I64(1), worker, builder.bitcast(shared, BYTES)])
        return builder.load(_field(builder, shared, 2))

    return types.int64(types.int64, types.int64, body, packed), emit


def _field(builder: Any, shared: Any, index: int) -> Any:
    return builder.gep(shared, [I32(0), I32(index)])


def _cursor(builder: Any, shared: Any, thread: Any) -> Any:
    return builder.gep(shared, [I32(0), I32(4), builder.mul(thread, I64(_LINE))])


def _worker(context: Any, module: Any, shared_type: Any, body: Any) -> Any:
    worker = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64, I64, BYTES]), module.get_unique_name("worker"))
    worker.linkage = "internal"
    context.add_linking_libs([body.library])
    builder = ir.IRBuilder(worker.append_basic_block())
    shared = builder.bitcast(worker.args[2], shared_type)
    threads, tasks, _, arguments = (builder.load(_field(builder, shared, index)) for index in range(4))
    result = cgutils.alloca_once_value(builder, I64(0))
    with cgutils.for_range(builder, threads) as hop:
        owner = builder.urem(builder.add(worker.args[0], hop.index), threads)
        first, end = (builder.udiv(builder.mul(n, tasks), threads) for n in (owner, builder.add(owner, I64(1))))
        take, run, done = (builder.append_basic_block(name) for name in ("take", "run", "done"))
        builder.branch(take)
        builder.position_at_end(take)
        task = builder.add(first, builder.atomic_rmw("add", _cursor(builder, shared, owner), I64(1), "monotonic"))
        builder.cbranch(builder.icmp_signed("<", task, end), run, done)
        builder.position_at_end(run)
        values = [task, *cgutils.unpack_tuple(builder, arguments)]
        _, value = context.call_internal_no_propagate(builder, body.fndesc, body.signature, values)
        builder.store(builder.add(builder.load(result), value), result)
        builder.branch(take)
        builder.position_at_end(done)
    builder.atomic_rmw("add", _field(builder, shared, 2), builder.load(result), "monotonic")
    builder.ret_void()
    return worker
