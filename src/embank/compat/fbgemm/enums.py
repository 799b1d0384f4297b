"""FBGEMM's enums, with its names and values. A member equals FBGEMM's own, so either may be passed or compared."""

import enum
from typing import Any, Self, TypeVar

import torch

from embank.errors import ConfigError

Member = TypeVar("Member", bound=enum.Enum)


class _Plain(enum.Enum):
    def __eq__(self, other: object) -> bool:
        return isinstance(other, enum.Enum) and (type(other).__name__, other.name) == (type(self).__name__, self.name)

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return str(self.value)


class _Numbered(enum.IntEnum):
    @classmethod
    def from_str(cls, key: str) -> Self:
        if key.upper() not in cls.__members__:
            raise ConfigError(f"{key!r} is no {cls.__name__}")
        return cls[key.upper()]


class EmbeddingLocation(_Numbered):
    DEVICE, MANAGED, MANAGED_CACHING, HOST, MTIA = range(5)


class ComputeDevice(_Numbered):
    CPU, CUDA, MTIA = range(3)

    @classmethod
    def get_available(cls) -> "ComputeDevice":
        return cls.CUDA if torch.cuda.is_available() else cls.CPU


class PoolingMode(_Numbered):
    SUM, MEAN, NONE = range(3)

    def do_pooling(self) -> bool:
        return self is not PoolingMode.NONE


class BoundsCheckMode(_Numbered):
    FATAL, WARNING, IGNORE, NONE, V2_IGNORE, V2_WARNING, V2_FATAL = range(7)


class WeightDecayMode(_Numbered):
    NONE, L2, DECOUPLE, COUNTER, COWCLIP, DECOUPLE_GLOBAL = range(6)


class BackendType(_Numbered):
    SSD, DRAM, PS, DRAM_SSD = range(4)


class UVMCacheStatsIndex(enum.IntEnum):
    num_calls = 0
    num_requested_indices = 1
    num_unique_indices = 2
    num_unique_misses = 3
    num_conflict_unique_misses = 4
    num_conflict_misses = 5


class CacheAlgorithm(_Plain):
    LRU, LFU = range(2)


class EmbOptimType(_Plain):
    SGD = "sgd"
    EXACT_SGD = "exact_sgd"
    LAMB = "lamb"
    ADAM = "adam"
    EXACT_ADAGRAD = "exact_adagrad"
    EXACT_ROWWISE_ADAGRAD = "exact_row_wise_adagrad"
    LARS_SGD = "lars_sgd"
    PARTIAL_ROWWISE_ADAM = "partial_row_wise_adam"
    PARTIAL_ROWWISE_LAMB = "partial_row_wise_lamb"
    ROWWISE_ADAGRAD = "row_wise_adagrad"
    SHAMPOO = "shampoo"
    SHAMPOO_V2 = "shampoo_v2"
    MADGRAD = "madgrad"
    EXACT_ROWWISE_WEIGHTED_ADAGRAD = "exact_row_wise_weighted_adagrad"
    ENSEMBLE_ROWWISE_ADAGRAD = "ensemble_row_wise_adagrad"
    EMAINPLACE_ROWWISE_ADAGRAD = "ema_in_place_row_wise_adagrad"
    NONE = "none"


OptimType = EmbOptimType


class SparseType(_Plain):
    FP32 = "fp32"
    FP16 = "fp16"
    FP8 = "fp8"
    NFP8 = "nfp8"
    INT8 = "int8"
    INT4 = "int4"
    INT2 = "int2"
    BF16 = "bf16"
    MX4 = "mx4"

    @classmethod
    def from_int(cls, ty: int) -> "SparseType":
        return cls._first_with(0, ty)

    @classmethod
    def from_dtype(cls, dtype: torch.dtype, is_mx: bool = False) -> "SparseType":
        if dtype in (torch.uint8, torch.int8):
            return cls.MX4 if is_mx else cls.INT8
        return cls._first_with(1, dtype)

    @classmethod
    def _first_with(cls, field: int, value: object) -> "SparseType":
        for name, facts in _FACTS.items():
            if facts[field] == value:
                return cls(name)
        raise ConfigError(f"{value} is no SparseType")

    def as_int(self) -> int:
        return _FACTS[self.value][0]

    def as_dtype(self) -> torch.dtype:
        return _FACTS[self.value][1]

    def bit_rate(self) -> int:
        return _FACTS[self.value][2]

    def align_size(self) -> int:
        return 32 // self.bit_rate()

    def is_float(self) -> bool:
        return "fp" in self.value or self is SparseType.BF16


# FBGEMM's number, the dtype and the bits per value.
_FACTS = {
    "fp32": (0, torch.float32, 32),
    "fp16": (1, torch.float16, 16),
    "int8": (2, torch.uint8, 8),
    "int4": (3, torch.quint4x2, 4),
    "int2": (4, torch.quint2x4, 2),
    "bf16": (5, torch.bfloat16, 16),
    "fp8": (6, torch.uint8, 8),
    "mx4": (7, torch.uint8, 4),
    "nfp8": (8, torch.float8_e4m3fn, 8),
}


def member(kind: type[Member], name: str, value: Any) -> Member:
    """The argument `name` as a member of `kind`. It may be FBGEMM's member, or its value."""
    if not isinstance(value, enum.Enum) or type(value).__name__ == kind.__name__:
        for one in kind:
            if one.value == getattr(value, "value", value):
                return one
    raise ConfigError(f"{name} must be a member of {kind.__name__}, not {value!r}")
