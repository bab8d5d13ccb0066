"""`load`, for a program that expects one kind of bundle and wants its type checked."""

from __future__ import annotations

from typing import cast

from ragtune.errors import BundleError
from ragtune.runtime.bundle import Source
from ragtune.runtime.kernel import Kernel, load
from ragtune.runtime.model import Model


def load_kernel(path: Source, threads: int | None = None, device: str = "cpu") -> Kernel:
    """As `load`, but a model's bundle is a BundleError."""
    if isinstance(loaded := load(path, threads, device), Model):
        raise BundleError("this bundle holds a whole model, not one operator: use load_model")
    return cast(Kernel, loaded)


def load_model(path: Source, threads: int | None = None, device: str = "cpu") -> Model:
    """As `load`, but an operator's bundle is a BundleError."""
    if not isinstance(loaded := load(path, threads, device), Model):
        raise BundleError("this bundle holds one operator, not a whole model: use load_kernel")
    return loaded
