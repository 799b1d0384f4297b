"""FBGEMM's table batched embeddings, run by embank. It does not need FBGEMM. docs/migrating.md compares the two.

Each of FBGEMM's four classes has a file. All derive from `base.Adapter`, and the three that train from `training`.
"""

from embank.compat.fbgemm.arguments import (
    DEFAULT_ASSOC,
    MultiPassPrefetchConfig,
    RecordCacheMetrics,
    RESParams,
    UserEnabledConfigDefinition,
)
from embank.compat.fbgemm.base import FbgemmVBEMetadata, generate_vbe_metadata
from embank.compat.fbgemm.dense import DenseTableBatchedEmbeddingBagsCodegen
from embank.compat.fbgemm.enums import (
    BackendType,
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    OptimType,
    PoolingMode,
    SparseType,
    UVMCacheStatsIndex,
    WeightDecayMode,
)
from embank.compat.fbgemm.inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
    rounded_row_size_in_bytes,
    unpadded_row_size_in_bytes,
)
from embank.compat.fbgemm.split import SplitTableBatchedEmbeddingBagsCodegen
from embank.compat.fbgemm.ssd import SSDTableBatchedEmbeddingBags

VBEMetadata = FbgemmVBEMetadata
get_available_compute_device = ComputeDevice.get_available

__all__ = [
    "DEFAULT_ASSOC",
    "BackendType",
    "BoundsCheckMode",
    "CacheAlgorithm",
    "ComputeDevice",
    "DenseTableBatchedEmbeddingBagsCodegen",
    "EmbOptimType",
    "EmbeddingLocation",
    "IntNBitTableBatchedEmbeddingBagsCodegen",
    "MultiPassPrefetchConfig",
    "OptimType",
    "PoolingMode",
    "RESParams",
    "RecordCacheMetrics",
    "SSDTableBatchedEmbeddingBags",
    "SparseType",
    "SplitTableBatchedEmbeddingBagsCodegen",
    "UVMCacheStatsIndex",
    "UserEnabledConfigDefinition",
    "VBEMetadata",
    "WeightDecayMode",
    "generate_vbe_metadata",
    "get_available_compute_device",
    "rounded_row_size_in_bytes",
    "unpadded_row_size_in_bytes",
]
