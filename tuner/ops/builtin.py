"""Each built-in operator, as an expression. Nothing past this file looks at `kind`."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ragtune import operators
from ragtune.errors import InputError
from ragtune.operators import (
    Attention,
    EmbeddingBag,
    GroupedMatmul,
    LayerNorm,
    Linear,
    Moe,
    Operator,
    PagedAttention,
    Triangular,
    WithWeights,
)
from tuner.ops.attention import attend, key_head
from tuner.ops.expression import dim_of, expression_program, typed_tensor
from tuner.ops.ir import Dim, Program, Tensor
from tuner.ops.parser import Result, parse_program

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
        case PagedAttention():
            return _paged_attention(operator)
        case Moe():
            return _moe(operator)
        case EmbeddingBag():
            return _embedding_bag(operator)
        case GroupedMatmul():
            return _grouped_matmul(operator)
        case _:
            raise InputError(f"this takes one operator, and a {operator.kind} is not one: name one of its kernels")


def _program(
    op: Operator,
    dims: Mapping[str, int | str | Dim],
    inputs: Mapping[str, str | Tensor],
    compute: Sequence[str],
    results: Mapping[str, Result] | None = None,
) -> Program:
    return parse_program(
        [of if isinstance(of, Dim) else dim_of(name, of) for name, of in dims.items()],
        [of if isinstance(of, Tensor) else Tensor(name, tuple(of), op.dtype) for name, of in inputs.items()],
        compute,
        dtype=op.dtype,
        precision=op.precision or op.dtype,
        segments=op.segments,
        results=results,
    )


class _Weights:
    """An operator's weights, as floats or as integers with scales. The dimension `K` counts the groups of `k`."""

    def __init__(self, op: WithWeights, **rows: int) -> None:
        self._op = op
        self.inputs: dict[str, Tensor] = {}
        self.dims = {name.upper(): size // op.group_size for name, size in rows.items() if op.weights}

    def read(self, name: str, scales: str, dims: str, lead: str | None = None) -> str:
        """`lead` is the first subscript, if that is not the first dimension's own index."""
        op, outer, step = self._op, ",".join([lead or dims[0], *dims[1:-1]]), dims[-1]
        self.inputs[name] = typed_tensor(name, tuple(dims), op.weights or op.dtype)
        if not op.weights:
            return f"{name}[{outer},{step}]"
        self.inputs[scales] = Tensor(scales, (*dims[:-1], step.upper()))
        return f"({name}[{outer},{step}] * {scales}[{outer},{step} // {op.group_size}])"


def _linear(op: Linear) -> Program:
    weights = _Weights(op, k=op.in_features)
    weight = weights.read("weight", "scales", "nk")
    return _program(
        op,
        {"i": "offsets", "k": op.in_features, "n": op.out_features, **weights.dims},
        {"x": "ik", **weights.inputs, **({"bias": "n"} if op.bias else {})},
        [
            f"y[i,n] = sum(k, x[i,k] * {weight})" + (" + bias[n]" if op.bias else ""),
            "out[i,n] = " + ACTIVATIONS[op.activation].format(y="y[i,n]"),
        ],
    )


def _grouped_matmul(op: GroupedMatmul) -> Program:
    weights = _Weights(op, k=op.in_features)
    weight = weights.read("weight", "scales", "bnk")
    return _program(
        op,
        {"i": "offsets", "k": op.in_features, "n": op.out_features, **weights.dims},
        {"x": "ik", **weights.inputs},
        [f"out[i,n] = sum(k, x[i,k] * {weight})"],
    )


def _moe(op: Moe) -> Program:
    weights = _Weights(op, f=op.features, h=op.hidden)
    gate, up, down = (
        weights.read(name, f"{name}_scales", dims, "expert[i,k]")
        for name, dims in (("gate", "ehf"), ("up", "ehf"), ("down", "efh"))
    )
    if op.normalize:
        shares = ["share[i,k] = softmax(k, topk(e, router_logits[i,e], k))"]
    else:
        shares = ["p[i,e] = softmax(e, router_logits[i,e])", "share[i,k] = p[i,expert[i,k]]"]
    return _program(
        op,
        {"i": "offsets", "e": op.experts, "k": op.top_k, "f": op.features, "h": op.hidden, **weights.dims},
        {"x": "if", "router_logits": "ie", **weights.inputs},
        [
            "expert[i,k] = argtopk(e, router_logits[i,e], k)",
            *shares,
            f"hidden[i,k,h] = silu(sum(f, x[i,f] * {gate})) * sum(f, x[i,f] * {up})",
            f"y[i,k,f] = sum(h, hidden[i,k,h] * {down})",
            "out[i,f] = sum(k, share[i,k] * y[i,k,f])",
        ],
    )


def _embedding_bag(op: EmbeddingBag) -> Program:
    inputs: dict[str, str | Tensor] = {"table": "nd", "indices": Tensor("indices", ("i",), "int64", "n")}
    return _program(
        op,
        {"i": "offsets", "n": Dim("n", typical=op.rows), "d": op.features},
        inputs | ({"weights": "i"} if op.weighted else {}),
        [f"out[b,d] = {op.reduce}(i, {'weights[i] * ' if op.weighted else ''}table[indices[i],d])"],
    )


def _attention(op: Attention) -> Program:
    return _attend(op, {}, {"k": "jgd", "v": "jgd"}, "j")


def _paged_attention(op: PagedAttention) -> Program:
    # The pool and the table are drawn as large as a batch needs.
    dims: dict[str, int | Dim] = {"n": Dim("n", typical=1), "t": op.page_size, "m": Dim("m", typical=1)}
    inputs = {name: Tensor(name, tuple("ntgd"), op.cache_dtype or op.dtype) for name in ("k_cache", "v_cache")}
    inputs["block_table"] = Tensor("block_table", tuple("bm"), "int64", "n", pages=("j", op.page_size))
    return _attend(op, dims, inputs, f"block_table[b,j // {op.page_size}],j % {op.page_size}")


def _attend(
    op: Attention | PagedAttention, dims: Mapping[str, int | Dim], inputs: Mapping[str, str | Tensor], key: str
) -> Program:
    """`inputs` start with the keys and the values, and `key` is the subscripts of key `j` in them."""
    kv_heads, (keys, values, *_) = op.kv_heads or op.heads, inputs
    element, statements = f"[{key},{key_head('h', op.heads, kv_heads)},d]", []

    def define(name: str, term: str) -> str:
        statements.append(f"{name}[h,i,j] = {term}")
        return f"{name}[h,i,j]"

    terms = attend(
        define,
        product=f"sum(d, q[i,h,d] * {keys}{element})",
        value=values + element,
        # The last query lines up with the last key.
        position="i + len(j) - len(i)" if len(op.offsets_arguments) > 1 else "i",
        scale=op.head_dim**-0.5 if op.scale is None else op.scale,
        reach=op.reach,
        softcap=op.softcap,
    )
    return _program(
        op,
        {"i": "offsets", "j": op.offsets_arguments[-1], "h": op.heads, "g": kv_heads, "d": op.head_dim, **dims},
        {"q": "ihd", **inputs},
        [*statements, f"out[i,h,d] = {terms.result}", *([f"lse[i,h] = {terms.log_total}"] if op.lse else [])],
        {"out": Result(), "lse": Result("float32")} if op.lse else None,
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
