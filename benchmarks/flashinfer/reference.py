"""Running a definition's own reference, in PyTorch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from benchmarks.flashinfer.definition import Definition, TensorSpec
from ragtune.runtime.arrays import Array, view_of


def run_reference(definition: Definition, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Its outputs by name. It shares the inputs' memory, and may write there."""
    names: dict[str, Any] = {}
    exec(compile(definition.reference, definition.name, "exec"), names)
    results = names["run"](**{name: _argument(inputs[name], spec) for name, spec in definition.inputs.items()})
    results = results if isinstance(results, tuple) else (results,)
    return {name: view_of(name, result) for name, result in zip(definition.outputs, results, strict=True)}


def _argument(values: Array, spec: TensorSpec) -> Any:
    if not spec.axes:
        return values.item()
    return torch.from_numpy(values.view(np.uint8)).view(getattr(torch, spec.dtype))
