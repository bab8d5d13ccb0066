"""Opening a bundle of either kind."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ragtune.runtime.archive import MODEL, OPERATOR, Kind, Source, kind_of
from ragtune.runtime.bundle import Bundle, read_bundle
from ragtune.runtime.executors.base import get_executor
from ragtune.runtime.kernel import Kernel
from ragtune.runtime.model import Model
from ragtune.runtime.model_bundle import ModelBundle, read_model_bundle
from ragtune.runtime.text_arguments import check_count


def load(path: Source, threads: int | None = None, device: str = "cpu") -> Any:
    """Open a bundle, from a path or its bytes: a `Kernel`, or a `Model`. This never tunes, and needs no server.

    `threads` defaults to the tuned count, capped by the CPUs that this process may use.
    `device` may be a GPU, such as "cuda:0" or "opencl:0"; "fpga", an FPGA's simulator; or a board's, "fpga:uio0".
    """
    _check_options(threads, device)
    return _LOADERS[kind_of(path)](path, threads, device)


def load_kernel(path: Source, threads: int | None = None, device: str = "cpu") -> Kernel:
    """As `load`, but a model's bundle is a BundleError."""
    _check_options(threads, device)
    return Kernel(read_bundle(path), threads, device)


def load_model(path: Source, threads: int | None = None, device: str = "cpu") -> Model:
    """As `load`, but an operator's bundle is a BundleError."""
    _check_options(threads, device)
    return Model(path, threads, device)


def read_any_bundle(source: Source) -> Bundle | ModelBundle:
    """Both kinds have a `manifest` and `kernels`. Nothing is loaded."""
    return _READERS[kind_of(source)](source)


def _check_options(threads: object, device: str) -> None:
    check_count("threads", threads)
    get_executor(device)


_LOADERS: dict[Kind, Callable[..., Any]] = {OPERATOR: load_kernel, MODEL: load_model}
_READERS: dict[Kind, Callable[[Source], Bundle | ModelBundle]] = {OPERATOR: read_bundle, MODEL: read_model_bundle}
