"""Atomic, checksummed checkpoints of a model and its optimizer. docs/formats.md gives the format."""

from embank.checkpoint.loading import load
from embank.checkpoint.reading import describe, open_tables, read_extra, verify
from embank.checkpoint.saving import save
from embank.checkpoint.warm_starting import WarmStart, warm_start

__all__ = ["WarmStart", "describe", "load", "open_tables", "read_extra", "save", "verify", "warm_start"]
