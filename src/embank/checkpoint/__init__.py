"""Atomic, checksummed checkpoints of a model and its optimizer. docs/formats.md gives the format."""

from embank.checkpoint.loading import load, read_extra
from embank.checkpoint.reading import open_tables
from embank.checkpoint.saving import save
from embank.checkpoint.summary import describe, verify

__all__ = ["describe", "load", "open_tables", "read_extra", "save", "verify"]
