"""Batched embedding tables for PyTorch."""

from embank import checkpoint, distributed, errors, ids, init, metrics, optim, serving, stores
from embank import nn as nn  # not in `__all__`, where it would hide torch's
from embank.batch import Batch
from embank.cache.settings import Cache, CacheStats
from embank.checkpoint import load, save, warm_start
from embank.engine.vbe import VBEMetadata, generate_vbe_metadata
from embank.modules.bags import EmbeddingBags, Embeddings
from embank.modules.prefetching import prefetching
from embank.nn.conversion import convert, to_torch
from embank.serving import Prefetcher, QuantizedBags, quantize
from embank.stream import Publisher, Replica
from embank.table import Table

__all__ = [
    "Batch",
    "Cache",
    "CacheStats",
    "EmbeddingBags",
    "Embeddings",
    "Prefetcher",
    "Publisher",
    "QuantizedBags",
    "Replica",
    "Table",
    "VBEMetadata",
    "checkpoint",
    "convert",
    "distributed",
    "errors",
    "generate_vbe_metadata",
    "ids",
    "init",
    "load",
    "metrics",
    "optim",
    "prefetching",
    "quantize",
    "save",
    "serving",
    "stores",
    "to_torch",
    "warm_start",
]
