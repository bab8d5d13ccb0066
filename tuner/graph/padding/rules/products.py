"""Products, all read as Einstein sums: with weights, of queries and keys, of attention and values, or pooling."""

from __future__ import annotations

import string
from dataclasses import replace

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.graph.ir import Node
from tuner.graph.padding import scores
from tuner.graph.padding.layout import SEQUENCE, PaddedLayout, features, fixed_axis, is_fixed
from tuner.graph.padding.packer import GraphPacker, rule
from tuner.graph.padding.rules.arithmetic import binary
from tuner.graph.padding.rules.reductions import reduce, without
from tuner.graph.padding.values import Known, Packed, PaddedValue, Probabilities, Unpackable, tokens

_LEADING = "".join(map(chr, range(0x100, 0x120)))
"""Labels for the axes that an ellipsis stands for."""


def _leading(count: int) -> str:
    return _LEADING[len(_LEADING) - count :]


def _aligned(value: PaddedValue, own: str, labels: str) -> PaddedValue:
    """The operand with one axis for each label."""
    if not isinstance(value, Known):
        axes = dict(zip(own, value.layout.axes, strict=True))
        return replace(value, layout=value.layout.with_axes(axes.get(label, ()) for label in labels))
    order = [own.index(label) for label in labels if label in own]
    new = [place for place, label in enumerate(labels) if label not in own]
    return value.then(lambda array: np.expand_dims(array.transpose(order), new))


def contract(packer: GraphPacker, terms: list[str], result: str, *operands: PaddedValue) -> PaddedValue:
    if any(len(set(term)) < len(term) for term in (*terms, result)):
        raise Unpackable("it takes a diagonal")
    labels = result + "".join(dict.fromkeys(label for term in terms for label in term if label not in result))
    aligned = [_aligned(value, term, labels) for value, term in zip(operands, terms, strict=True)]
    kept, summed = len(result), range(len(result), len(labels))
    if len(aligned) == 1:
        return without(reduce(packer, "sum", aligned[0], summed), summed) if summed else aligned[0]
    # Attention's weights come first, and a known value last.
    first, second = sorted(aligned, key=lambda each: (isinstance(each, Known), not isinstance(each, Probabilities)))
    if isinstance(first, Probabilities):
        return scores.attend(packer, first, tokens(second), kept)
    first = tokens(first)
    if isinstance(second, Known):
        weight = packer.constant_or_none(second)
        if weight is not None and (product := _linear(packer, first, weight, kept)):
            return product
    elif len({_sequence_axis(tokens(each)) for each in (first, second)} - {None}) > 1:
        return scores.multiply(packer, first, tokens(second), kept)
    return without(reduce(packer, "sum", binary(packer, "multiply", first, second), summed), summed)


def _sequence_axis(x: Packed) -> int | None:
    return next((place for place, axis in enumerate(x.layout.axes) if SEQUENCE in axis), None)


def _linear(packer: GraphPacker, x: Packed, weight: Array, kept: int) -> Packed | None:
    """None unless one matrix is applied to every row."""
    outer, inner = x.layout.axes[:kept], x.layout.axes[kept:]
    if any(not is_fixed(axis) and size > 1 for axis, size in zip(x.layout.axes, weight.shape, strict=True)):
        raise Unpackable(
            "its weights mix different positions or different sequences, so padding would change its result"
        )
    if not all(map(is_fixed, inner)) or tuple(map(features, inner)) != weight.shape[kept:]:
        return None
    if any(axis and size > 1 for axis, size in zip(outer, weight.shape, strict=False)):
        return None
    depth, new = features(PaddedLayout(inner).factors), [place for place in range(kept) if weight.shape[place] > 1]
    matrix = packer.out.constant(np.ascontiguousarray(weight.reshape(-1, depth)), "weight")
    name = packer.out.add("linear", packer.out.as_rows(packer.row(x), depth), matrix)
    order = [*(place for place in range(kept) if place not in new), *new]
    axes = tuple(fixed_axis(weight.shape[place]) or outer[place] for place in range(kept))
    return packer.packed_in_order(PaddedLayout(axes), order, name, 0.0 if x.fill == 0 else None)


@rule("MatMul")
def _matmul(packer: GraphPacker, node: Node, first: PaddedValue, second: PaddedValue) -> PaddedValue:
    left, right = packer.rank(first), packer.rank(second)
    rows = "i" if left > 1 else ""
    columns = "j" if right > 1 else ""
    terms = [_leading(left - 2) + rows + "k", _leading(right - 2) + "k" + columns]
    return contract(packer, terms, _leading(max(left, right) - 2) + rows + columns, first, second)


@rule("Gemm")
def _gemm(
    packer: GraphPacker, node: Node, first: PaddedValue, second: PaddedValue, bias: PaddedValue | None = None
) -> PaddedValue:
    terms = ["ki" if node.attrs.get("transA") else "ik", "jk" if node.attrs.get("transB") else "kj"]
    result = contract(packer, terms, "ij", first, second)
    alpha, beta = node.attrs.get("alpha", 1.0), node.attrs.get("beta", 1.0)
    result = result if alpha == 1 else binary(packer, "multiply", result, alpha)
    if bias is None or not beta:
        return result
    bias = bias.then(lambda array: array * beta) if isinstance(bias, Known) else binary(packer, "multiply", bias, beta)
    return binary(packer, "add", result, bias)


@rule("Einsum")
def _einsum(packer: GraphPacker, node: Node, *operands: PaddedValue) -> PaddedValue:
    if len(operands) > 2:
        raise Unpackable("it has more than two operands")
    left, arrow, result = node.attrs["equation"].replace(" ", "").partition("->")
    given = zip(left.split(","), operands, strict=True)
    terms = [term.replace("...", _leading(packer.rank(value) - len(term) + 3)) for term, value in given]
    leading = "".join(label for label in _LEADING if label in "".join(terms))
    if not arrow:
        result = "..." + "".join(label for label in sorted(string.ascii_letters) if left.count(label) == 1)
    return contract(packer, terms, result.replace("...", leading), *operands)
