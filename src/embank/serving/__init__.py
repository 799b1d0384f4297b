"""Quantized tables for inference. docs/serving.md describes them."""

from embank.serving.bags import QuantizedBags
from embank.serving.interop import from_prepacked
from embank.serving.placement import Prefetcher
from embank.serving.quantizing import quantize
from embank.serving.table import QuantizedTable

__all__ = ["Prefetcher", "QuantizedBags", "QuantizedTable", "from_prepacked", "quantize"]
