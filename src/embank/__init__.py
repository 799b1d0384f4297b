"""Batched embedding tables for PyTorch."""

from embank import checkpoint, errors, init, optim
from embank.batch import Batch
from embank.checkpoint import load, save
from embank.engine.vbe import VBEMetadata, generate_vbe_metadata
from embank.modules.bags import EmbeddingBags, Embeddings
from embank.table import Table

__all__ = [
    "Batch",
    "EmbeddingBags",
    "Embeddings",
    "Table",
    "VBEMetadata",
    "checkpoint",
    "errors",
    "generate_vbe_metadata",
    "init",
    "load",
    "optim",
    "save",
]
