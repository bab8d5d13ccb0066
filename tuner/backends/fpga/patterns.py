"""The parts of a model that the array runs: a linear layer over tokens, with its bias and activation."""

from __future__ import annotations

from ragtune.operators import Linear, Operator
from tuner.graph.calibration import is_layer
from tuner.graph.ir import Graph
from tuner.graph.partition import ChainPattern, Match

_ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")


def _bias(match: Match) -> list[str]:
    return [name for node in match if node.op == "add" for name in node.inputs if name != match[0].name]


def _accepts(graph: Graph, match: Match) -> bool:
    if not is_layer(graph, match[0]):
        return False
    shapes = [graph.parameters[name].shape for name in _bias(match) if name in graph.parameters]
    return shapes == [graph.tensor_type(match[0].name).sizes for node in match if node.op == "add"]


CHAINS = [
    ChainPattern(("linear", *bias, *activation), _accepts)
    for bias in ((), ("add",))
    for activation in ((), *((name,) for name in _ACTIVATIONS))
]


def operator_of(graph: Graph, match: Match) -> tuple[Operator, dict[str, str]]:
    """The kernel for a match, and the value for each of its arguments."""
    (x, weight), bias = match[0].inputs, _bias(match)
    outputs, inputs = graph.parameters[weight].shape
    fields = {"in_features": inputs, "out_features": outputs, "bias": bool(bias), "precision": "int8"}
    activation = match[-1].op if match[-1].op in _ACTIVATIONS else "none"
    operator = Linear.model_validate({"kind": "linear", "activation": activation, **fields})
    return operator, dict(zip(("x", "weight", "bias"), (x, weight, *bias), strict=False))
