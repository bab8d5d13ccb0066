"""Operators that work element by element."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from tuner.graph.ir import Node
from tuner.graph.ops.elementwise import EXPONENTS, LARGEST_POWER
from tuner.graph.padding import scores
from tuner.graph.padding.layout import SEQUENCE, PaddedLayout, features
from tuner.graph.padding.lifting import broadcast, common_layout, lift, observe, one_number
from tuner.graph.padding.packer import GraphPacker, rule
from tuner.graph.padding.rotation import as_rotation
from tuner.graph.padding.values import HIDDEN, Known, Packed, PaddedValue, Unpackable, tokens
from tuner.graph.registry import attribute

_BINARY = {"Add": "add", "Sum": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"}
_BINARY |= {"Max": "maximum", "Min": "minimum"}
_UNARY = {name: name.lower() for name in ("Abs", "Erf", "Exp", "Log", "Relu", "Sigmoid", "Sqrt", "Tanh")}
_UNARY["Neg"] = "negative"
_FLOAT = 1
_FOR_TRAINING = "it was exported for training, which is out of scope"
_ERASES = "it replaces every real token by a constant"


def unary(packer: GraphPacker, op: str, x: PaddedValue, **attrs: Any) -> Packed:
    x = tokens(x)
    return packer.packed(x.layout, packer.out.add(op, packer.row(x), **attrs), _fill(op, [x.fill], attrs))


def binary(packer: GraphPacker, op: str, first: PaddedValue | float, second: PaddedValue | float) -> PaddedValue:
    operands = [Known.of(np.float32(each)) if isinstance(each, float | int) else each for each in (first, second)]
    if not all(isinstance(each, Known | Packed) for each in operands):
        return scores.combine(packer, op, *operands)
    layout, out = common_layout(packer, operands), packer.out
    names, fills, sizes = [], [], []
    for each in operands:
        if isinstance(each, Known):
            name, fill = lift(packer, each, layout)
            own = layout if out.width(name) > 1 else PaddedLayout(())
        else:
            name, own = packer.row(tokens(each)), each.layout
            fill = tokens(each).fill if SEQUENCE in own else None
        names.append(name)
        fills.append(fill)
        sizes.append([features(axis) for axis in own.ranked(layout.rank).axes])
    for name, other in (names, names[::-1]):
        if (number := out.parameters.get(name)) is not None and op == "multiply" and not number.any():
            raise Unpackable(_ERASES)
        # A mask is 1 on every real token, or adds 0 to it.
        neutral = {"add": 0, "multiply": 1}.get(op)
        if number is not None and (number == neutral).all() and out.tensor_type(other).sizes == (layout.width,):
            return packer.packed(layout, other, _fill(op, fills, {}))
    if op == "add" and all(out.width(name) == layout.width for name in names) and (turned := as_rotation(out, *names)):
        return packer.packed(layout, turned, _fill(op, fills, {}))
    if any(1 < np.prod(own) < layout.width for own in sizes):
        kept = [place for place, axis in enumerate(layout.axes) if features(axis) > 1]
        names = [out.shaped(name, [own[place] for place in kept]) for name, own in zip(names, sizes, strict=True)]
    return packer.packed(layout, out.add(op, *names), _fill(op, fills, {}))


def _fill(op: str, fills: list[float | None], attrs: dict[str, Any]) -> float | None:
    if None not in fills:
        node = Node("", op, attrs=attrs)
        with np.errstate(all="ignore"):
            return float(attribute(node, "evaluate")(node, [np.array(fill) for fill in fills], None))
    if (op == "multiply" and 0 in fills) or (op == "divide" and fills[0] == 0):
        return 0.0
    if op not in ("add", "subtract"):
        return None
    first, second = (fill or 0.0 for fill in fills)
    total = first + second if op == "add" else first - second
    return -np.inf if total <= HIDDEN else None


@rule(*_BINARY)
def _binary(packer: GraphPacker, node: Node, *operands: PaddedValue) -> PaddedValue:
    ordered = sorted(operands, key=lambda each: isinstance(each, Known)) if len(operands) > 2 else operands
    return functools.reduce(functools.partial(binary, packer, _BINARY[node.op.removeprefix("onnx.")]), ordered)


@rule(*_UNARY)
def _unary(packer: GraphPacker, node: Node, x: PaddedValue) -> PaddedValue:
    return unary(packer, _UNARY[node.op.removeprefix("onnx.")], x)


@rule("Identity")
def _identity(packer: GraphPacker, node: Node, x: PaddedValue) -> PaddedValue:
    return x


@rule("Dropout")
def _dropout(
    packer: GraphPacker,
    node: Node,
    x: PaddedValue,
    ratio: PaddedValue | None = None,
    training: PaddedValue | None = None,
) -> PaddedValue:
    if training is not None and packer.constant(training, "training_mode").any():
        raise Unpackable(_FOR_TRAINING)
    return x


@rule("Cast", "CastLike")
def _cast(packer: GraphPacker, node: Node, x: PaddedValue, like: PaddedValue | None = None) -> PaddedValue:
    if isinstance(like, Known):
        is_float = packer.example(like).dtype.kind == "f"
    else:
        is_float = node.attrs.get("to", _FLOAT) == _FLOAT
    if not is_float:
        raise Unpackable("the tokens' features must stay floats")
    return x


@rule("Gelu")
def _gelu(packer: GraphPacker, node: Node, x: PaddedValue) -> PaddedValue:
    return unary(packer, "gelu_tanh" if node.attrs.get("approximate") == "tanh" else "gelu", x)


@rule("Reciprocal")
def _reciprocal(packer: GraphPacker, node: Node, x: PaddedValue) -> PaddedValue:
    return binary(packer, "divide", 1.0, x)


@rule("Pow")
def _power(packer: GraphPacker, node: Node, x: PaddedValue, exponent: PaddedValue) -> PaddedValue:
    number = one_number([packer.constant(exponent, "exponent")])
    if number is None or abs(number) not in EXPONENTS:
        raise Unpackable(f"its exponent must be ±0.5, or one whole number from ±1 to ±{LARGEST_POWER}")
    return unary(packer, "power", x, exponent=int(number) if number.is_integer() else number)


@rule("Clip")
def _clip(
    packer: GraphPacker, node: Node, x: PaddedValue, low: PaddedValue | None = None, high: PaddedValue | None = None
) -> PaddedValue:
    for op, bound in (("maximum", low or node.attrs.get("min")), ("minimum", high or node.attrs.get("max"))):
        number = packer.constant_or_none(bound) if isinstance(bound, Known) else bound
        is_open = isinstance(number, float | np.ndarray) and (np.abs(number) >= np.finfo(np.float32).max).all()
        if bound is not None and not is_open:
            x = binary(packer, op, x, bound)
    return x


@rule("LeakyRelu", "Elu")
def _leaky(packer: GraphPacker, node: Node, x: PaddedValue) -> PaddedValue:
    below = binary(packer, "minimum", x, 0.0)
    is_elu = node.op == "onnx.Elu"
    if is_elu:
        below = binary(packer, "subtract", unary(packer, "exp", below), 1.0)
    if not (alpha := node.attrs.get("alpha", 1.0 if is_elu else 0.01)):
        return unary(packer, "relu", x)
    return binary(packer, "add", unary(packer, "relu", x), binary(packer, "multiply", below, alpha))


@rule("HardSigmoid", "HardSwish")
def _hard(packer: GraphPacker, node: Node, x: PaddedValue) -> PaddedValue:
    is_swish = node.op == "onnx.HardSwish"
    line = binary(packer, "multiply", x, node.attrs.get("alpha", 1 / 6 if is_swish else 0.2))
    line = binary(packer, "add", line, node.attrs.get("beta", 0.5))
    gate = binary(packer, "minimum", unary(packer, "relu", line), 1.0)
    return binary(packer, "multiply", x, gate) if is_swish else gate


@rule("Softplus")
def _softplus(packer: GraphPacker, node: Node, x: PaddedValue) -> PaddedValue:
    small = unary(packer, "exp", unary(packer, "negative", unary(packer, "abs", x)))
    return binary(packer, "add", unary(packer, "relu", x), unary(packer, "log", binary(packer, "add", small, 1.0)))


@rule("BatchNormalization")
def _batch_norm(packer: GraphPacker, node: Node, x: PaddedValue, *statistics: PaddedValue) -> PaddedValue:
    if node.attrs.get("training_mode"):
        raise Unpackable(_FOR_TRAINING)
    shape = (-1, *[1] * (tokens(x).layout.rank - 2))
    weight, bias, mean, variance = (packer.constant(each, "statistics").reshape(shape) for each in statistics)
    factor = weight / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
    return binary(packer, "add", binary(packer, "multiply", x, Known.of(factor)), Known.of(bias - mean * factor))


@rule("Where")
def _where(packer: GraphPacker, node: Node, condition: Known, *branches: PaddedValue) -> PaddedValue:
    """Only a mask can be the condition: it must choose one branch for all real tokens."""
    if not all(isinstance(each, Known | Packed) for each in branches):
        return scores.mask(packer, condition, *branches)
    layout = common_layout(packer, [condition, *branches])
    seen = observe(packer, condition, layout)
    if (on_real := one_number([each.real for each in seen])) is None:
        raise Unpackable("its condition differs between real tokens, so it is not a mask of the padding")
    chosen, other = branches if on_real else branches[::-1]
    if not isinstance(chosen, Packed):
        raise Unpackable(_ERASES)
    chosen, on_padding = broadcast(packer, chosen, layout), one_number([each.padded for each in seen])
    if on_padding == on_real:
        return chosen
    if on_padding is None or not isinstance(other, Known):
        return replace(chosen, fill=None)
    return replace(chosen, fill=one_number([each.padded for each in observe(packer, other, layout)]))
