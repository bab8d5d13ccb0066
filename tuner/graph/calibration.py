"""Scales for int8, picked from the user's samples. The CPU and an accelerator use the same ones.

A few channels of a transformer's activations are far larger than the rest, and one scale for all would round the rest
away. So each input channel gets its own, and the weights take on the difference: SmoothQuant (Xiao, Lin, Seznec, Wu,
Demouth and Han, 2023). How much they take on, alpha, is chosen for each layer by its error on the samples.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ragtune.runtime.arrays import Array
from ragtune.runtime.executors.fpga.arithmetic import integer_sums, round_inputs, round_weights, scales_for
from ragtune.runtime.steps import LayerError
from tuner.graph.builder import Builder, rewrite
from tuner.graph.evaluate import evaluate
from tuner.graph.ir import TOKENS, Graph, Node, prune

_ALPHAS = (0.0, 0.35, 0.5, 0.65, 0.8)
_SAMPLE_ROWS = 256
_HEADROOM = 1.1
"""Other text reaches a little further than the samples did."""
_TINY = 1e-30


def is_layer(graph: Graph, node: Node) -> bool:
    """Whether this multiplies each token's vector by a weight."""
    return node.is_linear_layer(graph.parameters) and graph.tensor_type(node.name).shape[:-1] == (TOKENS,)


def calibrate(graph: Graph, samples: Mapping[str, Array]) -> Graph:
    """Each product over tokens gets two attributes: `scales`, the steps of its input's channels, and its `error`."""
    found: dict[str, dict[str, Any]] = {}

    def observe(node: Node, operands: list[Any], result: Any) -> None:
        if not is_layer(graph, node):
            return
        if not np.isfinite(result).all():
            raise node.refusal("it gives NaN or infinity on the calibration samples")
        found[node.name] = _choose(operands[0], operands[1], result)

    evaluate(graph, {name: samples.get(name) for name in graph.inputs}, samples["offsets"], observe)
    return replace(graph, nodes=tuple(replace(n, attrs={**n.attrs, **found.get(n.name, {})}) for n in graph.nodes))


def layer_errors(graph: Graph) -> tuple[LayerError, ...]:
    calibrated = (node for node in graph.nodes if "scales" in node.attrs)
    return tuple(LayerError(layer=node.origin or node.name, error=node.attrs["error"]) for node in calibrated)


def _channel_maxima(matrix: Array) -> Array:
    """Each has a floor: a channel that was silent in the samples must not be taken to stay so."""
    maxima: Array = np.abs(matrix).max(0)
    return maxima.clip(max(np.median(maxima) / 4, maxima.max() / 1e3, _TINY))


def _choose(x: Array, weight: Array, exact: Array) -> dict[str, Any]:
    x_max, weight_max = _channel_maxima(x), _channel_maxima(weight)
    rows = slice(None, None, max(1, len(x) // _SAMPLE_ROWS))

    def error_and_scales(alpha: float) -> tuple[float, Array]:
        smooth = x_max**alpha / weight_max ** (1 - alpha) if alpha else np.ones_like(x_max)
        scales = scales_for(smooth * (x_max / smooth).max() * _HEADROOM).astype(np.float32)
        quantised, steps = round_weights(weight, scales)
        rounded = integer_sums(round_inputs(x[rows], scales), quantised) * steps
        return float(np.linalg.norm(rounded - exact[rows]) / (np.linalg.norm(exact[rows]) + _TINY)), scales

    error, scales = min(map(error_and_scales, _ALPHAS), key=lambda found: found[0])
    return {"scales": scales, "error": error}


def apply_scales(graph: Graph) -> Graph:
    """The CPU's form. It still scales each token to fill int8 as it packs it, so nothing is ever clipped."""

    def scale(builder: Builder, node: Node) -> str | None:
        if node.op != "linear" or "scales" not in node.attrs:
            return None
        (x, weight), scales = node.inputs, node.attrs["scales"]
        folded = builder.constant(builder.parameters[weight] * scales, weight)
        return builder.add("linear", x, folded, builder.constant(1 / scales, "channel_scales"))

    return prune(rewrite(graph, scale))
