"""The accelerator's arithmetic, in NumPy. A scale is the real value of one integer step.

For each output channel the device computes

    total  = sum(x * weight) + bias                                int8 products, in int32
    gate   = table[total * gate_multiplier >> gate_shift]          1 with no activation, and total >= 0 for relu
    result = clip(round(round(total * gate) * multiplier >> shift))

An activation is `x * gate(x)`, so its table holds numbers from 0 to 1, and no outlier makes it coarser.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ragtune.runtime.arrays import Array

Activation = Literal["none", "relu", "gelu", "gelu_tanh", "silu"]

TABLE_ENTRIES = 2048
GATE_BITS = 15
MULTIPLIER_BITS = 16
_LONGEST_SHIFT = 47
_LARGEST_BIAS = 2.0**30
_GATES: dict[str, tuple[float, Callable[[float], float]]] = {
    "gelu": (4.5, lambda x: 0.5 + 0.5 * math.erf(x * math.sqrt(0.5))),
    "gelu_tanh": (4.5, lambda x: 0.5 + 0.5 * math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": (11.5, lambda x: 1 / (1 + math.exp(-x))),
}
"""Each with the magnitude beyond which it rounds to 0 or 1."""


def largest(bits: int) -> int:
    return (1 << bits - 1) - 1


def scales_for(magnitudes: Any, bits: int = 8) -> Array:
    """The scales at which these magnitudes just fit. Where one is 0, any would do."""
    exact = np.asarray(magnitudes, np.float64)
    return np.where(exact > 0, exact, 1.0) / largest(bits)


def round_inputs(values: Array, scales: Any) -> Array:
    """To int8. What is beyond the range saturates."""
    return np.clip(np.rint(values / np.asarray(scales, np.float64)), -127, 127).astype(np.int8)


def round_weights(weight: Array, input_scales: Array | None = None) -> tuple[Array, Array]:
    """`[..., out, in]` as int8, and a scale for each output channel. The inputs' scales are folded in first."""
    folded = weight if input_scales is None else weight * np.asarray(input_scales, np.float64)
    magnitudes = np.abs(folded).max(axis=-1).astype(np.float64)
    # A channel of zeros takes the finest scale of the others, at which its bias is kept well.
    scales = scales_for(np.where(magnitudes > 0, magnitudes, magnitudes[magnitudes > 0].min(initial=1.0)))
    return round_inputs(folded, scales[..., None]), scales


def has_table(activation: str) -> bool:
    return activation in _GATES


@functools.cache
def table_of(activation: str) -> Array:
    reach, gate = _GATES[activation]
    centres = (np.arange(TABLE_ENTRIES) + 0.5) * (2 * reach / TABLE_ENTRIES) - reach
    return np.array([round(gate(x) * (1 << GATE_BITS)) for x in centres.tolist()], np.uint16)


def fixed_point(ratios: Array) -> tuple[Array, Array]:
    """Multipliers and shifts, such that `multiplier / 2**shift` is nearest to each ratio."""
    shifts = np.clip(MULTIPLIER_BITS - np.frexp(ratios)[1], 1, _LONGEST_SHIFT).astype(np.int64)
    return np.clip(np.rint(ratios * 2.0**shifts), 1, (1 << MULTIPLIER_BITS) - 1).astype(np.int64), shifts


@dataclass(frozen=True)
class Requantisation:
    """The integers that turn a layer's sums into its results. Each array has one for each output channel."""

    activation: str
    bits: int
    bias: Array
    multiplier: Array
    shift: Array
    gate_multiplier: Array
    gate_shift: Array
    scales: Array
    """Of the results: those asked for, as nearly as the multipliers can give them."""

    def apply(self, sums: Array, channels: Any = ...) -> Array:
        """What the device gives for these sums, bit for bit."""
        totals = sums.astype(np.int64) + self.bias[channels]
        if has_table(self.activation):
            places = (totals * self.gate_multiplier[channels] >> self.gate_shift[channels]) + TABLE_ENTRIES // 2
            totals = _shifted(totals * table_of(self.activation)[np.clip(places, 0, TABLE_ENTRIES - 1)], GATE_BITS)
        elif self.activation == "relu":
            totals = np.maximum(totals, 0)
        results, limit = _shifted(totals * self.multiplier[channels], self.shift[channels]), largest(self.bits)
        return np.clip(results, -limit, limit).astype(f"int{self.bits}")


def requantisation(sum_scales: Array, bias: Array | None, activation: str, scales: Any, bits: int) -> Requantisation:
    """For sums at `sum_scales`, a real bias, and results of `bits` bits at `scales`."""
    real_bias = np.zeros(sum_scales.shape) if bias is None else bias.astype(np.float64)
    # Beside a bias that 31 bits cannot hold, the sum is negligible at either scale.
    steps = np.maximum(sum_scales, np.abs(real_bias) / _LARGEST_BIAS)
    multiplier, shift = fixed_point(steps / scales)
    reach = _GATES[activation][0] if has_table(activation) else 1.0
    gate_multiplier, gate_shift = fixed_point(steps * (TABLE_ENTRIES / 2 / reach))
    whole_bias, exact = np.rint(real_bias / steps).astype(np.int64), steps * 2.0**shift / multiplier
    return Requantisation(activation, bits, whole_bias, multiplier, shift, gate_multiplier, gate_shift, exact)


def integer_sums(inputs: Array, weight: Array) -> Array:
    """Exact, since no sum comes near 2**53."""
    return (inputs.astype(np.float64) @ weight.astype(np.float64).T).astype(np.int64)


def activate(values: Array, activation: str) -> Array:
    """On real numbers, as precisely as the table."""
    if not has_table(activation):
        return np.maximum(values, 0) if activation == "relu" else values
    places = np.clip((values / _GATES[activation][0] + 1) * (TABLE_ENTRIES // 2), 0, TABLE_ENTRIES - 1)
    return values * (table_of(activation)[places.astype(np.intp)] / (1 << GATE_BITS))


def _shifted(values: Array, shifts: Any) -> Array:
    """Halves round up."""
    return ((values >> shifts - 1) + 1) >> 1  # type: ignore[no-any-return]
