"""Each built-in operator, as an expression. Nothing past this file looks at `kind`."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ragtune import operators
from ragtune.errors import InputError
from ragtune.operators import Attention, GroupedMatmul, LayerNorm, Linear, Operator, Triangular
from tuner.ops.expression import dim_of, expression_program
from tuner.ops.ir import Dim, Program, Tensor
from tuner.ops.parser import parse_program

ACTIVATIONS = {
    "none": "{y}",
    "relu": "maximum({y}, 0)",
    "gelu": f"0.5 * {{y}} * (1 + erf({{y}} * {math.sqrt(0.5)}))",
    "gelu_tanh": f"0.5 * {{y}} * (1 + tanh({math.sqrt(2 / math.pi)} * ({{y}} + 0.044715 * {{y}} * {{y}} * {{y}})))",
    "silu": "{y} / (1 + exp(-{y}))",
}


@functools.lru_cache(maxsize=256)
def program_of(operator: Operator) -> Program:
    """Raises InputError for an expression that does not parse."""
    match operator:
        case operators.Expression():
            return expression_program(operator)
        case operators.SegmentReduce():
            return _over_features(operator, operator.features, f"out[b,d] = {operator.reduce}(i, x[i,d])")
        case operators.SegmentSoftmax():
            return _over_features(operator, operator.features, "out[i,d] = softmax(i, x[i,d])")
        case operators.Vgemm():
            sides = {side: f"{side}_offsets" for side in "mnk"}
            return _program(operator, sides, {"a": "mk", "b": "kn"}, ["out[m,n] = sum(k, a[m,k] * b[k,n])"])
        case LayerNorm():
            return _layer_norm(operator)
        case Triangular():
            return _triangular(operator)
        case Linear():
            return _linear(operator)
        case Attention():
            return _attention(operator)
        case GroupedMatmul():
            return _grouped_matmul(operator)
        case _:
            raise InputError(f"this takes one operator, and a {operator.kind} is not one: name one of its kernels")


def _program(
    op: Operator, dims: Mapping[str, int | str | Dim], inputs: dict[str, str], compute: Sequence[str]
) -> Program:
    return parse_program(
        [of if isinstance(of, Dim) else dim_of(name, of) for name, of in dims.items()],
        [Tensor(name, tuple(indices), op.dtype) for name, indices in inputs.items()],
        compute,
        dtype=op.dtype,
        precision=op.precision or op.dtype,
        segments=op.segments,
    )


def _linear(op: Linear) -> Program:
    return _program(
        op,
        {"i": "offsets", "k": op.in_features, "n": op.out_features},
        {"x": "ik", "weight": "nk"} | ({"bias": "n"} if op.bias else {}),
        [
            "y[i,n] = sum(k, x[i,k] * weight[n,k])" + (" + bias[n]" if op.bias else ""),
            "out[i,n] = " + ACTIVATIONS[op.activation].format(y="y[i,n]"),
        ],
    )


def _attention(op: Attention) -> Program:
    kv_heads = op.kv_heads or op.heads
    group = "h" if kv_heads == op.heads else f"h // {op.heads // kv_heads}"
    scale = op.head_dim**-0.5 if op.scale is None else op.scale
    own = "i + len(j) - len(i)" if op.cross else "i"  # the last query lines up with the last key
    limits = []
    if op.causal:
        limits.append(f"j <= {own}")
    elif op.window:
        limits.append(f"j < {own} + {op.window}")
    if op.window:
        limits.append(f"j > {own} - {op.window}")
    mask = f", {' and '.join(limits)}" if limits else ""
    return _program(
        op,
        {"i": "offsets", "j": op.offsets_arguments[-1], "h": op.heads, "g": kv_heads, "d": op.head_dim},
        {"q": "ihd", "k": "jgd", "v": "jgd"},
        [
            f"s[h,i,j] = sum(d, q[i,h,d] * k[j,{group},d]) * {scale!r}",
            f"p[h,i,j] = softmax(j, s[h,i,j]{mask})",
            f"out[i,h,d] = sum(j, p[h,i,j] * v[j,{group},d]{mask})",
        ],
    )


def _grouped_matmul(op: GroupedMatmul) -> Program:
    return _program(
        op,
        {"i": "offsets", "k": op.in_features, "n": op.out_features},
        {"x": "ik", "weight": "bnk"},
        ["out[i,n] = sum(k, x[i,k] * weight[b,n,k])"],
    )


def _over_features(op: Operator, features: int, statement: str) -> Program:
    return _program(op, {"i": "offsets", "d": features}, {"x": "id"}, [statement])


def _layer_norm(op: LayerNorm) -> Program:
    return _program(
        op,
        {"i": "offsets", "d": op.features},
        {"x": "id", "weight": "d", "bias": "d"},
        [
            "centre[i] = mean(d, x[i,d])",
            f"scale[i] = 1 / sqrt(mean(d, (x[i,d] - centre[i]) * (x[i,d] - centre[i])) + {op.eps!r})",
            "out[i,d] = (x[i,d] - centre[i]) * scale[i] * weight[d] + bias[d]",
        ],
    )


def _triangular(op: Triangular) -> Program:
    dims: dict[str, str | Dim] = {"i": "offsets", "j": Dim("j", offsets="offsets", upto="i")}
    if op.kind == "trmm":
        dims |= {"k": "offsets", "n": "offsets"}
        program = _program(op, dims, {"a": "ij", "b": "kn"}, ["out[i,n] = sum(j, a[i,j] * b[j,n])"])
    else:
        sign = "+" if op.kind == "tradd" else "*"
        program = _program(op, dims, {"a": "ij", "b": "ij"}, [f"out[i,j] = a[i,j] {sign} b[i,j]"])
    return replace(program, one_matrix=True)
