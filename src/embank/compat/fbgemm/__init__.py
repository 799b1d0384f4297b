"""FBGEMM's table batched embeddings, run by embank. It does not need FBGEMM. docs/migrating.md compares the two."""

from embank.compat.fbgemm.arguments import (
    MultiPassPrefetchConfig,
    RecordCacheMetrics,
    RESParams,
    UserEnabledConfigDefinition,
)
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
from embank.compat.fbgemm.inference import IntNBitTableBatchedEmbeddingBagsCodegen
from embank.compat.fbgemm.split import SplitTableBatchedEmbeddingBagsCodegen
from embank.compat.fbgemm.ssd import SSDTableBatchedEmbeddingBags
from embank.compat.fbgemm.vbe import VBEMetadata, generate_vbe_metadata

__all__ = [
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
]
