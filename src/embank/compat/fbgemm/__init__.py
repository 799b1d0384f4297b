"""FBGEMM's table batched embeddings, run by embank. It does not need FBGEMM. docs/migrating.md compares the two.

Each of FBGEMM's four classes has a file for its signatures. The work is in their bases:

    Adapter (base.py)              FBGEMM's arrays in, and its order of features out
    ├─ Served (served.py)          over `QuantizedBags`: the IntNBit class
    └─ Trained (trained.py)        over `EmbeddingBags`, with live views: the Dense class
       └─ Fused (fused.py)         with an optimizer that runs in backward: the SSD class
          └─ Flat (flat.py)        with FBGEMM's flat buffers and state dict: the Split class
"""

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
from embank.compat.fbgemm.inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
    rounded_row_size_in_bytes,
    unpadded_row_size_in_bytes,
)
from embank.compat.fbgemm.split import SplitTableBatchedEmbeddingBagsCodegen
from embank.compat.fbgemm.ssd import SSDTableBatchedEmbeddingBags
from embank.compat.fbgemm.tables import DEFAULT_ASSOC
from embank.compat.fbgemm.vbe import VBEMetadata, generate_vbe_metadata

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
