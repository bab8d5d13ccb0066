"""Weights that are stored as integers with scales, in the forms that the peers take."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from measure.bench.peers.engine import Engine, Setting
from measure.bench.results import IN_INT8
from ragtune.operators import WithWeights
from ragtune.runtime.arrays import Array

BITS = {"int4": 4, "int8": 8}
_LARGEST_BLOCK = 256


def scales_name(weight: str) -> str:
    return "scales" if weight == "weight" else f"{weight}_scales"


def on_expanded_weights(make: Callable[[Setting], Iterator[Engine]], setting: Setting) -> Iterator[Engine]:
    """A family's engines for floats, given weights that were multiplied by their scales beforehand."""
    constants = dict(setting.constants)
    for name in [name for name, values in constants.items() if values.dtype == np.int8]:
        stored, scales = constants[name], constants.pop(scales_name(name))
        constants[name] = (stored.reshape(*scales.shape, -1) * scales[..., None]).reshape(stored.shape)
    operator = setting.operator.model_copy(update={"weights": None})
    for engine in make(replace(setting, operator=operator, constants=constants)):
        yield replace(engine, name=f"{engine.name}, weights expanded to floats")


def block_size(operator: WithWeights) -> int:
    """The libraries take only powers of two, so a group of another size becomes several blocks."""
    return math.gcd(operator.group_size, _LARGEST_BLOCK)


def block_scales(operator: WithWeights, scales: Array) -> Array:
    return scales.repeat(operator.group_size // block_size(operator), -1)


def unsigned_bytes(stored: Array, bits: int) -> Array:
    """As ONNX Runtime takes them: shifted by half their range, and with the first of a byte in its low bits."""
    shifted = stored.view(np.uint8) + np.uint8(1 << bits - 1)
    count = 8 // bits
    return functools.reduce(np.bitwise_or, (shifted[..., at::count] << at * bits for at in range(count)))


def accuracy_levels(operator: WithWeights) -> dict[int, str]:
    """ONNX Runtime's that the operator's precision permits, each with the end of an engine's name."""
    if block_size(operator) < 16:
        return {}
    cheaper = {4: f"at accuracy_level 4, {IN_INT8}"} if operator.precision == "int8" else {}
    return cheaper | {0: "at accuracy_level 0"}
