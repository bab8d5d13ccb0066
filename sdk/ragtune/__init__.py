"""Tuned kernels for ragged tensor operators."""
