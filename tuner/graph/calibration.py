"""An accelerator's scales for int8, picked from the user's samples. Unlike a CPU's, they are the same for every token.

A few channels of a transformer's activations are far larger than the rest, and one scale for all would round the rest
away. So each input channel gets its own, and the weights take on the difference: SmoothQuant (Xiao, Lin, Seznec, Wu,
Demouth and Han, 2023). How much they take on, alpha, is chosen for each layer by its error on the samples.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ragtune.runtime.arrays import Array
from ragtune.runtime.executors.fpga.arithmetic import integer_sums, round_inputs, round_weights, scales_for
from ragtune.runtime.steps import LayerError
from tuner.graph.evaluate import evaluate
from tuner.graph.ir import TOKENS, Graph, Node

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
    return annotate_layers(graph, samples, _choose)


def annotate_layers(
    graph: Graph, samples: Mapping[str, Array], judge: Callable[[Array, Array, Array], dict[str, Any]]
) -> Graph:
    """Each layer gets the attributes that `judge` makes of its input on the samples, its weight and its result."""
    found = {}

    def observe(node: Node, operands: list[Any], result: Any) -> None:
        if not is_layer(graph, node):
            return
        if not np.isfinite(result).all():
            raise node.refusal("it gives NaN or infinity on the calibration samples")
        x, weight = (operand.astype(np.float32, copy=False) for operand in operands)
        found[node.name] = judge(x, weight, result)

    evaluate(graph, {name: samples.get(name) for name in graph.inputs}, samples["offsets"], observe, np.float32)
    nodes = (
        replace(node, attrs={**node.attrs, **found[node.name]}) if node.name in found else node for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


def layer_errors(graph: Graph) -> tuple[LayerError, ...]:
    """After `calibrate` or `smooth`."""
    errors = []
    for node in graph.nodes:
        error = node.attrs["smoothings"][0].error if "smoothings" in node.attrs else node.attrs.get("error")
        if error is not None:
            errors.append(LayerError(layer=node.origin or node.name, error=error))
    return tuple(errors)


def with_a_floor(sizes: Array, least: float) -> Array:
    """A channel that was silent in the samples must not be taken to stay so."""
    return sizes.clip(max(np.median(sizes) / 4, sizes.max() / 1e3, least))


def _choose(x: Array, weight: Array, exact: Array) -> dict[str, Any]:
    x_max, weight_max = (with_a_floor(np.abs(matrix).max(0), _TINY) for matrix in (x, weight))
    rows = slice(None, None, max(1, len(x) // _SAMPLE_ROWS))

    def error_and_scales(alpha: float) -> tuple[float, Array]:
        smooth = x_max**alpha / weight_max ** (1 - alpha) if alpha else np.ones_like(x_max)
        scales = scales_for(smooth * (x_max / smooth).max() * _HEADROOM).astype(np.float32)
        quantised, steps = round_weights(weight, scales)
        rounded = integer_sums(round_inputs(x[rows], scales), quantised) * steps
        return float(np.linalg.norm(rounded - exact[rows]) / (np.linalg.norm(exact[rows]) + _TINY)), scales

    error, scales = min(map(error_and_scales, _ALPHAS), key=lambda found: found[0])
    return {"scales": scales, "error": error}
