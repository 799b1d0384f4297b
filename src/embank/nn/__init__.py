"""Stand-ins for torch's embedding modules."""

from embank.nn.modules import Embedding, EmbeddingBag

__all__ = ["Embedding", "EmbeddingBag"]
