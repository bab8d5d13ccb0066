"""A kernel's layers in integers: from real weights and inputs to what the device is given, and what it must answer."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ragtune.errors import InputError
from ragtune.runtime.arrays import Array
from ragtune.runtime.executors.fpga import arithmetic
from ragtune.runtime.executors.fpga.arithmetic import Requantisation
from ragtune.runtime.executors.fpga.image import Layer

_SAMPLED_ROWS = 128
_HEADROOM = 1.25
"""For the rows that a sample leaves out."""


@dataclass(frozen=True)
class Scales:
    """Calibrated scales. Each is one number, or one for each channel."""

    inputs: Sequence[Any]
    """For each layer, of its int8 inputs."""
    outputs: Any = None
    """Of the last layer's results, after its activation. If None, each call takes scales that cannot saturate."""
    bits: int = 16
    """Of those results: 8 or 16."""

    def checked(self, layers: Sequence[Layer]) -> Scales:
        if self.bits not in (8, 16):
            raise InputError(f"results have 8 or 16 bits, not {self.bits!r}")
        if self.bits == 8 and self.outputs is None:
            raise InputError("8-bit results need calibrated scales: give outputs")
        if not isinstance(self.inputs, list | tuple) or len(self.inputs) != len(layers):
            raise InputError(f"inputs must be a list with the scales of each layer, and there are {len(layers)}")
        inputs = [_by_channel(f"inputs[{at}]", self.inputs[at], layer.inputs) for at, layer in enumerate(layers)]
        outputs = None if self.outputs is None else _by_channel("outputs", self.outputs, layers[-1].outputs)
        return Scales(inputs, outputs, self.bits)


def _by_channel(name: str, given: Any, channels: int) -> Array:
    try:
        scales = np.array(np.broadcast_to(np.asarray(given, np.float64), (channels,)))
    except (TypeError, ValueError):
        raise InputError(f"the scales in {name} must be one number, or {channels}") from None
    if not (np.isfinite(scales) & (scales > 0)).all():
        raise InputError(f"the scales in {name} must be positive and finite")
    return scales


@dataclass(frozen=True)
class Problem:
    """One call, in integers."""

    inputs: Array
    offsets: Sequence[int]
    requantisations: Sequence[Requantisation]
    """For each layer, by group and channel."""
    spoilt: Array
    """Which rows held a NaN or an infinity. They go in as zeros, and come out as NaNs."""


class Network:
    def __init__(self, layers: Sequence[Layer], constants: Mapping[str, Array], scales: Scales | None) -> None:
        for name, values in constants.items():
            if not np.isfinite(values).all():
                raise InputError(f"{name} holds a NaN or an infinity, which int8 cannot")
        self._layers, self._scales = layers, scales
        self._biases = [np.array(constants[layer.bias]) if layer.bias else None for layer in layers]
        self.weights: list[Array] = []
        """For each layer, `[groups, out, in]`. Weights that all segments share are one group."""
        self._weight_scales: list[Array] = []
        for at, layer in enumerate(layers):
            real = constants[layer.weight].reshape(-1, layer.outputs, layer.inputs)
            whole, steps = arithmetic.round_weights(real, scales.inputs[at] if scales else None)
            self.weights.append(whole)
            self._weight_scales.append(steps)
        self._lengths = np.array([np.linalg.norm(group.astype(np.float32), axis=-1) for group in self.weights[-1]])

    def quantise(self, x: Array, offsets: Sequence[int]) -> Problem:
        spoilt = np.asarray(~np.isfinite(x).all(axis=1))
        x = np.where(spoilt[:, None], 0, x) if spoilt.any() else x
        static = self._scales
        steps = static.inputs if static else self._scales_from(x)
        whole = arithmetic.round_inputs(x, steps[0])
        sums = [each if static else each * step for each, step in zip(self._weight_scales, steps, strict=True)]
        outputs = static.outputs if static and static.outputs is not None else self._safe_scales(whole, sums[-1])
        results = [*((step, 8) for step in steps[1:]), (outputs, static.bits if static else 16)]
        parts = zip(sums, self._biases, self._layers, results, strict=True)
        stages = [arithmetic.requantisation(each, bias, layer.activation, *to) for each, bias, layer, to in parts]
        return Problem(whole, offsets, stages, spoilt)

    def reference(self, problem: Problem) -> Array:
        """The integers that the device must give."""
        parts = []
        for group, rows in enumerate(self._groups(problem)):
            values = problem.inputs[rows]
            for weights, stage in zip(self.weights, problem.requantisations, strict=True):
                values = stage.apply(arithmetic.integer_sums(values, weights[group]), group)
            parts.append(values)
        return np.concatenate(parts)

    def dequantise(self, problem: Problem, results: Array) -> Array:
        real = np.empty(results.shape, np.float32)
        for group, rows in enumerate(self._groups(problem)):
            np.multiply(results[rows], problem.requantisations[-1].scales[group].astype(np.float32), out=real[rows])
        real[problem.spoilt] = np.nan
        return real

    def _groups(self, problem: Problem) -> list[slice]:
        if len(self.weights[0]) == 1:
            return [slice(None)]
        return [slice(*ends) for ends in itertools.pairwise(problem.offsets)]

    def _scales_from(self, x: Array) -> list[Array]:
        """One for each layer's inputs. Those inside a chain come from running the largest rows, and some others."""
        magnitudes = np.abs(x).max(axis=1)
        scales = [arithmetic.scales_for(magnitudes.max(initial=0))]
        if len(self._layers) == 1:
            return scales
        values, headroom, half = x.astype(np.float64), 1.0, _SAMPLED_ROWS // 2
        if len(x) > _SAMPLED_ROWS:
            ranked = np.argsort(-np.linalg.norm(values, axis=1))
            values, headroom = values[[*ranked[:half], *ranked[half :: len(x) // half]]], _HEADROOM
        for at, layer in enumerate(self._layers[:-1]):
            values, bias = values @ self.weights[at][0].T * self._weight_scales[at], self._biases[at]
            values = arithmetic.activate(values if bias is None else values + bias, layer.activation)
            scales.append(arithmetic.scales_for(headroom * np.abs(values).max(initial=0)))
        return scales

    def _safe_scales(self, inputs: Array, sum_scales: Array) -> Array:
        """No sum exceeds the product of its two vectors' lengths, and no activation adds to a magnitude."""
        longest = 127 * self._layers[-1].inputs ** 0.5
        if len(self._layers) == 1:
            longest = float(np.linalg.norm(inputs.astype(np.float32), axis=1).max(initial=0))
        bias = self._biases[-1]
        bounds = (longest * self._lengths + 1) * sum_scales + (0 if bias is None else np.abs(bias))
        return arithmetic.scales_for(bounds, 16)
