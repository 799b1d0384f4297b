"""The CPU back end: Numba kernels on PyTorch's thread pool.

Importing this package does not import Numba. Each name below is loaded at first use, and is then a plain global.
"""

# ruff: noqa: F401
from importlib import import_module
from typing import TYPE_CHECKING, Any

from embank.kernels.arrays import give_back, zeros

_SUBMODULES = ("bucketize", "slots")
_EXPORTS = {
    "backend": ("Arrays", "CpuBackend", "call_fields", "first_bad_input"),
    "index": ("MAX_VALUE", "MISSING", "Index"),
    "jit": ("FEW", "entries", "entry"),
    "lookup": ("BAD_OFFSETS", "copy_rows", "data_ptr"),
    "quantized": ("encode_rows",),
    "scans": ("decode_rows", "inner_products"),
    "update": ("fill",),
}

if TYPE_CHECKING:
    from embank.kernels.cpu import bucketize, slots
    from embank.kernels.cpu.backend import Arrays, CpuBackend, call_fields, first_bad_input
    from embank.kernels.cpu.index import MAX_VALUE, MISSING, Index
    from embank.kernels.cpu.jit import FEW, entries, entry
    from embank.kernels.cpu.lookup import BAD_OFFSETS, copy_rows, data_ptr
    from embank.kernels.cpu.quantized import encode_rows
    from embank.kernels.cpu.scans import decode_rows, inner_products
    from embank.kernels.cpu.update import fill
else:  # hidden from type checkers, which would otherwise accept any name

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return import_module(f"{__name__}.{name}")
        for module, names in _EXPORTS.items():
            if name in names:
                globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
