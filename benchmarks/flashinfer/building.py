"""This runs in a child, because TVM and PyTorch cannot share a process."""

from __future__ import annotations

from pydantic import TypeAdapter

from benchmarks.flashinfer.case import Fields
from ragtune.operators import Operator
from ragtune.runtime.target import host_target


def default_bundle(fields: Fields) -> bytes:
    from tuner.backends import get_backend

    operator: Operator = TypeAdapter(Operator).validate_python(fields)
    backend, target = get_backend("cpu"), host_target()
    return backend.build(operator, backend.space(operator, target, 1).default, target, 1)
