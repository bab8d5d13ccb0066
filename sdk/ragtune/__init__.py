"""Tuned kernels for ragged tensor operators."""

from ragtune.errors import BundleError, InputError, RagtuneError
from ragtune.workload import Workload

__all__ = ["BundleError", "InputError", "RagtuneError", "Workload"]
