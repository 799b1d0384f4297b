"""Compilation of Numba kernels, with a cache on disk where a folder can be written."""

import ctypes
import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock

from embank._util.threads import hold_across_fork

# Kernels work on raw addresses: no array types to dispatch on, no reference counts, quick to compile.
_OPTIONS = {"error_model": "numpy", "_nrt": False}

# For functions that only kernels call. They are compiled into their callers.
helper: Callable[[Callable[..., Any]], Any] = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)

FEW = 4096  # rows, whose handling is short enough to keep the GIL

_loaded: list[Any] = []  # the code behind an address lives as long as its Numba object


hold_across_fork(global_compiler_lock._lock)


def digest(value: Any) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=10).hexdigest()


def address_of(function: Callable[..., Any], *variant: Any) -> int:
    """Compiles `function` to native code that takes and returns int64, and returns its address.

    `variant` is whatever its closure was specialized on.
    """
    _loaded.append(compiled := _compile(numba.cfunc, function, variant))
    return compiled.address


@cache
def entry(function: Callable[..., Any]) -> Callable[..., int]:
    """Compiles `function` to be called from Python with integers. It runs without the GIL."""
    return _compile(numba.njit, function, (), nogil=True, no_cfunc_wrapper=True)


@cache
def entries(function: Callable[..., Any]) -> tuple[Callable[..., int], Callable[..., int]]:
    """Like `entry`, and a second way in that keeps the GIL.

    That is for work on `FEW` rows: among busy threads, to hand the GIL over and wait for it again takes longer.
    """
    address, integers = address_of(function), [ctypes.c_int64] * (1 + function.__code__.co_argcount)
    return ctypes.CFUNCTYPE(*integers)(address), ctypes.PYFUNCTYPE(*integers)(address)


@cache
def has_avx512() -> bool:
    return "+avx512f" in get_host_cpu_features()


@global_compiler_lock
def _compile(decorator: Any, function: Any, variant: tuple[Any, ...], **options: bool) -> Any:
    # Numba names cache files and symbols after the function, and notices edits to its own file only. A name
    # per variant and build keeps stale code out, and processes that compile at once out of each other's files.
    function.__qualname__ = f"{function.__name__}_{digest((_build(), variant))}"
    signature = numba.int64(*[numba.int64] * function.__code__.co_argcount)
    try:
        return decorator(signature, cache=True, **_OPTIONS, **options)(function)
    except (RuntimeError, OSError):  # no folder can be written, or the disk is full
        return decorator(signature, **_OPTIONS, **options)(function)


@cache
def _build() -> str:
    here = Path(__file__).parent
    shared = here.parent / "arrays.py", here.parent / "precisions.py"
    sources = [path.read_bytes() for path in sorted([*here.glob("*.py"), *shared])]
    return digest((sources, numba.config.CPU_NAME, get_host_cpu_features()))
