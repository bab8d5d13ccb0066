"""Each built-in operator, as an expression. Nothing past this file looks at `kind`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from ragtune.operators import Attention, GroupedMatmul, Linear, Operator
from tuner.ops.ir import Dim, Program, Tensor
from tuner.ops.parser import parse_program

_ACTIVATIONS = {
    "none": "{y}",
    "relu": "maximum({y}, 0)",
    "gelu": f"0.5 * {{y}} * (1 + erf({{y}} * {math.sqrt(0.5)}))",
    "gelu_tanh": f"0.5 * {{y}} * (1 + tanh({math.sqrt(2 / math.pi)} * ({{y}} + 0.044715 * {{y}} * {{y}} * {{y}})))",
    "silu": "{y} / (1 + exp(-{y}))",
}


@functools.lru_cache(maxsize=256)
def program_of(operator: Operator) -> Program:
    match operator:
        case Linear():
            return _linear(operator)
        case Attention():
            return _attention(operator)
        case GroupedMatmul():
            return _grouped_matmul(operator)


def _program(op: Operator, dims: dict[str, int | str], inputs: dict[str, str], compute: Sequence[str]) -> Program:
    return parse_program(
        [Dim(name, size=of) if isinstance(of, int) else Dim(name, offsets=of) for name, of in dims.items()],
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
            "out[i,n] = " + _ACTIVATIONS[op.activation].format(y="y[i,n]"),
        ],
    )


def _attention(op: Attention) -> Program:
    kv_heads = op.kv_heads or op.heads
    group = "h" if kv_heads == op.heads else f"h // {op.heads // kv_heads}"
    scale = op.head_dim**-0.5 if op.scale is None else op.scale
    mask = ", j <= i" if op.causal else ""
    return _program(
        op,
        {"i": "offsets", "j": "offsets", "h": op.heads, "g": kv_heads, "d": op.head_dim},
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
