"""Tuned kernels for ragged tensor operators. The names here are the public ones."""

from ragtune.client import Client, Job
from ragtune.errors import BundleError, InputError, JobError, RagtuneError, RequestError, ServiceError, WaitTimeout
from ragtune.lengths import read_lengths
from ragtune.runtime.kernel import Kernel
from ragtune.runtime.loading import load, load_kernel, load_model
from ragtune.runtime.model import Model
from ragtune.version import VERSION as __version__
from ragtune.workload import Workload

__all__ = [
    "BundleError",
    "Client",
    "InputError",
    "Job",
    "JobError",
    "Kernel",
    "Model",
    "RagtuneError",
    "RequestError",
    "ServiceError",
    "WaitTimeout",
    "Workload",
    "__version__",
    "load",
    "load_kernel",
    "load_model",
    "read_lengths",
]
