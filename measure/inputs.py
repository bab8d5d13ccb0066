"""Arguments and calls to time, for kernels and for whole models."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ragtune.runtime.arrays import Array
from ragtune.runtime.kernel import Kernel
from ragtune.runtime.steps import Steps


def bound_calls(kernel: Kernel, batches: Sequence[Mapping[str, Any]]) -> list[functools.partial[Any]]:
    """A call for each batch's arguments. The first's weights are bound, as they are in a program that serves."""
    constants = {name: batches[0][name] for name in kernel.manifest.signature.constants}
    bound = kernel.bind(**constants) if constants else kernel
    return [
        functools.partial(bound, **{name: values for name, values in batch.items() if name not in constants})
        for batch in batches
    ]


def model_inputs(steps: Steps, lengths: Array, rng: np.random.Generator) -> tuple[dict[str, Array], Array]:
    """Random values for each of a model's inputs, and the offsets."""
    arrays: dict[str, Array] = {}
    offsets = np.concatenate(([0], np.cumsum(lengths)))
    for declared in steps.inputs:
        value = steps.values[declared.name]
        shape = value.shape(offsets.tolist())
        if value.dtype == "int64":
            arrays[declared.name] = rng.integers(0, declared.below or 1, shape)
        else:
            arrays[declared.name] = rng.standard_normal(shape, np.float32)
    return arrays, offsets
