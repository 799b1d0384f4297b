"""Rows from and for FBGEMM and torch. Neither library's module is imported: they are read by their attributes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from embank.errors import ConfigError
from embank.kernels.precisions import HEADER, has_codes
from embank.modules.base import TorchModules, by_name
from embank.serving.codec import as_floats, code_of, width_of
from embank.serving.table import QuantizedTable
from embank.table import Pooling, Table
from embank.tables.storage import Settings

# By FBGEMM's numbers.
_POOLINGS: tuple[Pooling, ...] = ("sum", "mean", None)
_OUTPUT_DTYPES = {0: torch.float32, 1: torch.float16, 5: torch.bfloat16}


def from_prepacked(table: Table, precision: str, rows: Tensor, remap: Tensor | None = None) -> QuantizedTable:
    """Takes the result of torch's `embedding_bag_byte_prepack`, `_4bit_prepack` or `_2bit_prepack`.

    Those have scale and bias at a row's end. For int8 they are fp32, and are narrowed to fp16 as FBGEMM does.
    """
    if not has_codes(code_of(precision)):
        raise ConfigError(f"torch packs int8, int4 and int2, not {precision}")
    dtype, codes = torch.float32 if precision == "int8" else torch.float16, width_of(table.dim, precision) - HEADER
    if not isinstance(rows, Tensor) or rows.dtype != torch.uint8 or rows.shape[1:] != (codes + 2 * dtype.itemsize,):
        raise ConfigError(
            f"table {table.name!r}: torch's {precision} rows of dim {table.dim} are {codes + 2 * dtype.itemsize} "
            "uint8 each"
        )
    return QuantizedTable(table, precision, _joined(as_floats(rows[:, codes:], dtype), rows[:, :codes]), remap)


def _joined(scale_and_bias: Tensor, codes: Tensor) -> Tensor:
    return torch.cat([scale_and_bias.half().view(torch.uint8), codes], 1)


def from_torch(modules: TorchModules) -> list[QuantizedTable]:
    return [_table_of(name, module) for name, module in by_name(modules).items()]


def _table_of(name: str, module: Any) -> QuantizedTable:
    if not isinstance(module, torch.ao.nn.quantized.Embedding):
        raise ConfigError(f"{name!r} must be a torch.ao.nn.quantized.Embedding or EmbeddingBag, not {type(module)}")
    weight, bags = module.weight(), isinstance(module, torch.ao.nn.quantized.EmbeddingBag)
    table = Table(name, *weight.shape, pooling="sum" if bags else None)  # torch's sums, whatever its `mode` says
    scale = weight.q_per_channel_scales().float()
    header = torch.stack([scale, -scale * weight.q_per_channel_zero_points().float()], 1)
    precision = "int4" if weight.dtype == torch.quint4x2 else "int8"
    return QuantizedTable(table, precision, _joined(header, weight.int_repr().view(table.rows, -1)))


def from_fbgemm(
    module: Any, features: Sequence[str] | None, output_dtype: torch.dtype | None
) -> tuple[list[QuantizedTable], Settings]:
    if not hasattr(module, "split_embedding_weights_with_scale_bias"):
        raise ConfigError(f"expected an IntNBitTableBatchedEmbeddingBagsCodegen, not {type(module).__name__}")
    if not module.weight_initialized:
        raise ConfigError("this FBGEMM module has no weights yet")
    if module.index_remapping_hash_table_cpu is not None or module.index_remapping_hash_table.numel():
        raise ConfigError("FBGEMM's hash map of pruned rows cannot be read: use use_array_for_index_remapping=True")
    if (output_dtype := output_dtype or _OUTPUT_DTYPES.get(module.output_dtype)) is None:
        raise ConfigError("this FBGEMM module has a quantized output: choose an output_dtype")
    names = [spec[0] for spec in module.embedding_specs]
    if not all(names) or len(set(names)) < len(names):
        names = [str(index) for index in range(len(names))]
    pooling = _POOLINGS[int(module.pooling_mode)]
    entries, bounds = module.index_remappings_array, module.index_remappings_array_offsets.tolist()
    readers, tables = _features(names, module.feature_table_map, features), []
    for index, (codes, header) in enumerate(module.split_embedding_weights()):
        _, count, dim, kind, _ = module.embedding_specs[index]
        remap = entries[bounds[index] : bounds[index + 1]] if len(entries) else entries
        table = Table(names[index], len(remap) or count, dim, features=readers[index], pooling=pooling)
        precision, rows = kind.value, codes
        if header is not None:
            rows = _joined(as_floats(header, torch.float16 if header.shape[1] == HEADER else torch.float32), codes)
        elif precision == "fp8" and (form := (module.fp8_exponent_bits, module.fp8_exponent_bias)) != (4, 7):
            precision, rows = "bf16", _fp8_values(*form).to(codes.device)[codes.int()].view(torch.uint8)
        tables.append(QuantizedTable(table, precision, rows, remap if len(remap) else None))
    return tables, Settings(True, output_dtype, pooling is None)


def _features(tables: list[str], table_of: list[int], names: Sequence[str] | None) -> list[list[str]]:
    """The names of each table's features."""
    if table_of != sorted(table_of):
        raise ConfigError("feature_table_map must list the features table by table, as their outputs will be")
    if names is None:
        counts = Counter(table_of)
        names = [tables[t] + f"_{n - table_of.index(t)}" * (counts[t] > 1) for n, t in enumerate(table_of)]
    if isinstance(names, str) or len(names) != len(table_of):
        raise ConfigError(f"features must be a list of {len(table_of)} names, not {names!r}")
    return [[name for name, t in zip(names, table_of, strict=True) if t == table] for table in range(len(tables))]


def _fp8_values(exponent_bits: int, bias: int) -> Tensor:
    """What each byte stands for in another of FBGEMM's 8-bit floats. bf16 holds them all exactly."""
    byte, steps = torch.arange(256, device="cpu"), 2 ** (7 - exponent_bits)
    exponent, fraction = byte % 128 // steps, byte % steps / steps
    size = (fraction + (exponent > 0)) * 2.0 ** (exponent.clamp(min=1) - bias)
    return torch.where(byte < 128, size, -size).bfloat16()


def for_fbgemm(stored: QuantizedTable) -> tuple[Tensor, Tensor | None]:
    if stored.precision == "bf16":
        raise ConfigError(f"table {stored.table.name!r} is bf16, which FBGEMM's inference tables lack")
    if stored.table.ids:
        raise ConfigError(f"table {stored.table.name!r} has a {stored.kind} id map, which FBGEMM's tables lack")
    if stored.table.padding_id is not None:
        raise ConfigError(f"table {stored.table.name!r} has a padding id, which FBGEMM's tables lack")
    rows = stored.rows[:]
    return (rows[:, HEADER:], rows[:, :HEADER]) if has_codes(code_of(stored.precision)) else (rows, None)
