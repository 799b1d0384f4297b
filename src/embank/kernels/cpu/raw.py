"""Raw memory for Numba code: pointers, records, the heap and calls by address."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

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
    """Where a record or a row lies."""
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
def high_product(_: Any, a: Any, b: Any) -> Any:
    """The upper 64 bits of the unsigned product."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = ir.IntType(128)
        return builder.trunc(builder.lshr(builder.mul(*(builder.zext(arg, wide) for arg in args)), wide(64)), I64)

    return types.int64(types.int64, types.int64), emit
