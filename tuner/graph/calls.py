"""From fused nodes to calls, with the kernels, tensors and parameters that they need, each once."""

from __future__ import annotations

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from ragtune.limits import MAX_NAMES
from ragtune.operators import Operator
from ragtune.runtime.arrays import Array
from ragtune.runtime.steps import KernelCall, ModelTensor
from tuner.graph.drawing import label_of
from tuner.graph.ir import SEGMENTS, TOKENS, Graph, Node, TensorType
from tuner.graph.smoothing import Smoothing
from tuner.graph.weight_rounding import Grid, RoundedWeight, round_weight
from tuner.graph.writer import ExpressionWriter

_SMOOTHING_PARTS = ("centre", "factors", "correction")


@dataclass(frozen=True)
class CallOptions:
    precision: str = "float32"
    """Of its products, and of their weights in the bundle."""
    smoothing: Smoothing | None = None
    narrow: frozenset[str] = frozenset()
    """The graph's tensors that kernels read and write in bfloat16."""
    grid: Grid = "bytes"
    """Of a smoothed product's weights."""


class CallTable:
    """One value of the graph may become several here, with what tells them apart after an @."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.kernels: dict[Operator, int] = {}
        self.values: dict[str, ModelTensor] = {}
        self.parameters: dict[str, Array] = {}
        """As the bundle stores them."""
        self.optional = {node.name: node.inputs[0] for node in graph.nodes if node.op == "zeros_unless_given"}
        """The runtime fills in an optional input itself, so such a node has no value of its own."""

    def call(self, node: Node, options: CallOptions) -> KernelCall:
        body, renamed = node.attrs["body"], dict[str, str]()
        linear = next((each for each in body.nodes if each.is_linear_layer(self._graph.parameters)), None)
        if linear and options.smoothing and len(body.inputs) + len(_SMOOTHING_PARTS) <= MAX_NAMES:
            body, renamed = self._smoothed(body, linear, options.smoothing, options.grid)
        elif linear and linear.inputs[1] in body.inputs:
            weight = linear.inputs[1]
            renamed = {weight: self._weight(weight, options.precision)}
        has_weights = linear or any(each.op == "head_product" for each in body.nodes)
        writer = ExpressionWriter(_sequences_as_tokens(body) if has_weights else body, options.narrow)
        return KernelCall(
            kernel=self._number(writer.operator(options.precision)),
            inputs={
                argument: renamed.get(name) or self.value(name, name in options.narrow)
                for argument, name in writer.arguments.items()
            },
            output=self.value(node.name, node.name in options.narrow),
            label=label_of(node),
            origin=node.origin,
        )

    def offloaded_call(self, node: Node) -> KernelCall:
        return KernelCall(
            kernel=self._number(node.attrs["operator"]),
            inputs={argument: self.value(node.inputs[at]) for argument, at in node.attrs["arguments"].items()},
            output=self.value(node.name),
            label=label_of(node),
            origin=node.origin,
            accelerator=node.attrs["accelerator"],
            scales=self.value(node.inputs[-1]) if node.attrs["calibrated"] else None,
        )

    def value(self, name: str, narrow: bool = False) -> str:
        """What the steps call this value of the graph."""
        name = self.optional.get(name, name)
        kind, own = self._graph.tensor_type(name), f"{name}@bfloat16" if narrow else name
        fields = {"rows": kind.rows, "sizes": kind.sizes, "dtype": "bfloat16" if narrow else kind.dtype}
        if name in self._graph.parameters:
            values = self._graph.parameters[name]
            if own not in self.parameters:
                self.parameters[own] = values.astype(ml_dtypes.bfloat16, copy=False) if narrow else values
            if (stored := self.parameters[own].dtype.name) != fields["dtype"]:
                fields["stored"] = stored
        self.values.setdefault(own, ModelTensor.model_validate(fields | {"slot": self._graph.slots.get(name)}))
        return own

    def _number(self, kernel: Operator) -> int:
        return self.kernels.setdefault(kernel, len(self.kernels))

    def _weight(self, name: str, precision: str) -> str:
        """It is stored no finer than its product reads it."""
        values, own = self._graph.parameters[name], f"{name}@stored in {precision}"
        if precision == "float32" or (precision == "bfloat16" and values.itemsize == 2):
            return self.value(name)
        if own not in self.values and precision == "int8":
            self._add_integers(own, round_weight(values))
        elif own not in self.values:
            self.parameters[own] = values.astype(ml_dtypes.bfloat16)
            self.values[own] = ModelTensor(sizes=values.shape, stored="bfloat16")
        return own

    def _add_integers(self, name: str, weight: RoundedWeight) -> str:
        self.parameters[name] = weight.integers
        self.values[name] = ModelTensor(sizes=weight.integers.shape, stored="int8", scales=f"{name}.scales")
        self._add(f"{name}.scales", weight.scales)
        return name

    def _add(self, name: str, values: Array) -> None:
        self.parameters[name], self.values[name] = values.astype(np.float32), ModelTensor(sizes=values.shape)

    def _smoothed(self, body: Graph, linear: Node, smoothing: Smoothing, grid: Grid) -> tuple[Graph, dict[str, str]]:
        """The body with three more inputs to its product, and what the steps call those and the weight."""
        stem, weight = f"{linear.name}@smoothed by {smoothing.strength}", self._graph.parameters[linear.inputs[1]]
        names = [f"{stem}.{part}" for part in _SMOOTHING_PARTS]
        if names[0] not in self.values:
            correction = weight.astype(np.float32, copy=False) @ smoothing.centre
            for name, values in zip(names, (smoothing.centre, smoothing.factors, correction), strict=True):
                self._add(name, values)
        folded = self._add_integers(f"{stem} in {grid}", smoothing.weights[grid])
        added = {name: TensorType(self.values[name].sizes) for name in names}
        nodes = tuple(replace(each, inputs=(*each.inputs, *names)) if each is linear else each for each in body.nodes)
        body = replace(body, inputs={**body.inputs, **added}, nodes=nodes, types={**body.types, **added})
        return body, {linear.inputs[1]: folded} | {name: name for name in names}


def _sequences_as_tokens(body: Graph) -> Graph:
    """A product with a row for each sequence, as one over tokens. The runtime gives it those rows as one segment.

    A kernel works on a segment at a time, so it would otherwise read all of its weights again for each row.
    """
    names = [*body.inputs, *(node.name for node in body.nodes if node.op != "tuple")]
    kinds = {name: body.tensor_type(name) for name in names}
    sees_lengths = any(node.op in ("lengths", "zero_if_empty") for node in body.nodes)
    if sees_lengths or any(kind.rows == TOKENS for kind in kinds.values()):
        return body
    moved = {name: TensorType((TOKENS, *kind.sizes)) for name, kind in kinds.items() if kind.rows == SEGMENTS}
    return replace(body, types={**body.types, **moved})
