"""A parallel loop on PyTorch's own thread pool.

Numba's pool would load a second OpenMP runtime, reset `torch.get_num_threads()` and abort after a fork.
"""

from pathlib import Path
from typing import Any

import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from embank._util.threads import MAX_THREADS
from embank.kernels.cpu.raw import BYTES, I32, I64, declare

_LINE = 8  # cursors are a cache line apart

for _library in (Path(torch.__file__).parent / "lib").glob("*torch_cpu.*"):
    if _library.suffix in (".so", ".dylib", ".dll"):
        binding.load_library_permanently(str(_library))


@intrinsic
def parallel_for(typing: Any, threads: Any, tasks: Any, body: Any, arguments: Any) -> Any:
    """Runs `body(task, *arguments)` for each task below `tasks`, and returns the sum of the results.

    A thread starts on its own stretch of tasks, which keeps a table in one core's cache from call to call,
    and then helps with the other stretches.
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
