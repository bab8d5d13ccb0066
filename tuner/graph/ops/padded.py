"""ONNX's operators, as `onnx.Add` and so on. They act on padded tensors, and `remove_padding` replaces them all.

A node's `attrs` are its ONNX attributes, with `opset`, its `type`, and `absent`, the places of omitted inputs.
Any of these may work on masks, shapes, positions and weights. Those that have a rule in `padding/` may work on tokens.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.graph.ir import Node, TupleType
from tuner.graph.registry import register

PREFIX = "onnx."

_OPERATORS = """Abs Add And ArgMax ArgMin BatchNormalization BitwiseAnd BitwiseNot BitwiseOr Cast CastLike Ceil Clip
    Concat ConstantOfShape Cos CumSum Div Dropout Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor Gather
    GatherElements GatherND Gelu Gemm Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN
    LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax LpNormalization MatMul Max Min Mod Mul Neg NonZero
    Not OneHot Or Pad Pow Range Reciprocal ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare Relu Reshape Round ScatterElements ScatterND Shape Sigmoid Sign Sin Size Slice Softmax Softplus
    Split Sqrt Squeeze Sub Sum Tanh Tile TopK Transpose Trilu Unsqueeze Where Xor"""


def with_gaps(node: Node, operands: Sequence[Any]) -> list[Any]:
    """The operands at their ONNX places, with None for those that are left out."""
    placed = list(operands)
    for place in node.attrs.get("absent", ()):
        placed.insert(place, None)
    return placed


def _evaluate(node: Node, arrays: Sequence[Array], offsets: Array | None = None) -> Any:
    from onnx import helper, numpy_helper
    from onnx.reference import ReferenceEvaluator

    if node.op == "onnx.Expand":  # A view, where the reference would fill a long sequence's square.
        return np.broadcast_to(arrays[0], np.broadcast_shapes(arrays[0].shape, tuple(arrays[1])))
    placed, kind = with_gaps(node, arrays), node.attrs["type"]
    names = ["" if array is None else f"x{place}" for place, array in enumerate(placed)]
    results = [f"y{place}" for place in range(len(kind.fields) if isinstance(kind, TupleType) else 1)]
    proto = helper.make_node(node.op.removeprefix(PREFIX), names, results)
    for name, value in node.attrs.items():
        if name not in ("opset", "type", "absent", "conditional") and not (isinstance(value, list) and not value):
            value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            proto.attribute.append(helper.make_attribute(name, value))
    feeds = {name: array for name, array in zip(names, placed, strict=True) if name}
    ends = [[helper.make_empty_tensor_value_info(name) for name in side] for side in (feeds, results)]
    graph = helper.make_graph([proto], node.op, *ends)
    found = ReferenceEvaluator(graph, opsets={"": node.attrs["opset"]}).run(None, feeds)
    return tuple(map(np.asarray, found)) if isinstance(kind, TupleType) else np.asarray(found[0])


for _name in _OPERATORS.split():
    register(PREFIX + _name, infer=lambda node, inputs: node.attrs["type"], evaluate=_evaluate)

# Both branches are in the graph, as nodes that are `conditional`. This picks one: (condition, then, else).
register("onnx.If", infer=lambda node, inputs: node.attrs["type"])

# Where packed operators take over from a padded tensor, as sentence-transformers' pooling does after an export.
register("unpadded", infer=lambda node, inputs: node.attrs["type"])
