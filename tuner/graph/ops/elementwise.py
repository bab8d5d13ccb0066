"""Arithmetic and activations. Fixed axes broadcast as in NumPy, and a row for each segment spreads over its tokens."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.graph.ir import SEGMENTS, TOKENS, Node, TensorType, Type
from tuner.graph.operands import floats
from tuner.graph.registry import Pattern, register
from tuner.graph.writer import ExpressionWriter
from tuner.ops.builtin import ACTIVATIONS

LARGEST_POWER = 8
EXPONENTS = (0.5, *range(1, LARGEST_POWER + 1))
"""Those of `power`, with either sign."""


def _broadcast(node: Node, operands: Sequence[TensorType]) -> TensorType:
    try:
        sizes = np.broadcast_shapes(*(kind.sizes for kind in operands))
    except ValueError:
        raise node.refusal(f"{' and '.join(map(str, operands))} do not broadcast") from None
    rows = [name for name in (TOKENS, SEGMENTS) if any(kind.rows == name for kind in operands)]
    return TensorType((*rows[:1], *sizes))


def elementwise(op: str, form: str, function: Callable[..., Any]) -> None:
    """`form` is a term in which `{0}` and `{1}` stand for the operands."""

    def express(writer: ExpressionWriter, node: Node) -> None:
        axes = writer.axes(node.name)
        writer.define(node, form.format(*(writer.broadcast(name, axes) for name in node.inputs)))

    register(
        op,
        pattern=Pattern.ELEMENTWISE,
        infer=lambda node, inputs: _broadcast(node, floats(node, inputs, 2 if "{1}" in form else 1)),
        evaluate=lambda node, arrays, offsets: function(*arrays),
        express=express,
    )


def _erf(x: Array) -> Any:
    from scipy.special import erf

    return erf(x)


def _gelu_tanh(x: Array) -> Any:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


elementwise("add", "{0} + {1}", np.add)
elementwise("subtract", "{0} - {1}", np.subtract)
elementwise("multiply", "{0} * {1}", np.multiply)
elementwise("divide", "{0} / {1}", np.divide)
elementwise("maximum", "maximum({0}, {1})", np.maximum)
elementwise("minimum", "minimum({0}, {1})", np.minimum)
elementwise("negative", "-{0}", np.negative)
elementwise("abs", "abs({0})", np.abs)
elementwise("exp", "exp({0})", np.exp)
elementwise("log", "log({0})", np.log)
elementwise("sqrt", "sqrt({0})", np.sqrt)
elementwise("tanh", "tanh({0})", np.tanh)
elementwise("erf", "erf({0})", _erf)
elementwise("sigmoid", "1 / (1 + exp(-{0}))", lambda x: 1 / (1 + np.exp(-x)))
elementwise("relu", ACTIVATIONS["relu"].format(y="{0}"), lambda x: np.maximum(x, 0))
elementwise("gelu", ACTIVATIONS["gelu"].format(y="{0}"), lambda x: 0.5 * x * (1 + _erf(x * math.sqrt(0.5))))
elementwise("gelu_tanh", ACTIVATIONS["gelu_tanh"].format(y="{0}"), _gelu_tanh)
elementwise("silu", ACTIVATIONS["silu"].format(y="{0}"), lambda x: x / (1 + np.exp(-x)))


def _infer_power(node: Node, inputs: Sequence[Type]) -> Type:
    exponent = node.attrs["exponent"]
    if abs(exponent) not in EXPONENTS:
        raise node.refusal(f"the exponent must be ±0.5 or a whole number from ±1 to ±{LARGEST_POWER}, not {exponent}")
    return floats(node, inputs, 1)[0]


def _express_power(writer: ExpressionWriter, node: Node) -> None:
    exponent, base = node.attrs["exponent"], writer.read(node.inputs[0], writer.axes(node.name))
    term = f"sqrt({base})" if abs(exponent) == 0.5 else " * ".join([base] * int(abs(exponent)))
    writer.define(node, term if exponent > 0 else f"1 / ({term})")


register(
    "power",
    pattern=Pattern.ELEMENTWISE,
    infer=_infer_power,
    evaluate=lambda node, arrays, offsets: arrays[0] ** float(node.attrs["exponent"]),
    express=_express_power,
)
