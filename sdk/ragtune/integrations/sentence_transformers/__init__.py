"""A model's bundle as a `SentenceTransformer`, a `CrossEncoder` or a `SparseEncoder`."""

from ragtune.integrations.sentence_transformers.loading import load

__all__ = ["load"]
