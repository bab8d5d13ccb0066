"""Peers for `(Q Kᵀ) V` with no softmax, causal or not."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from measure.bench.peers import heads
from measure.bench.peers.engine import Engine, Setting
from measure.bench.peers.operands import loop, numpy_loop
from ragtune.runtime.arrays import Array

_SCORES = "s[h,i,j] = sum(d, q[i,h,d] * k[j,h,d])"
_STATE = "state[h,d,e] = sum(j, k[j,h,d] * v[j,h,e])"
PATTERNS = [
    *heads.patterns([_SCORES, "out[i,h,e] = sum(j, s[h,i,j] * v[j,h,e]) * scale"], ["scale"]),
    *heads.patterns([_STATE, "out[i,h,e] = sum(d, q[i,h,d] * state[h,d,e]) * scale"], ["scale"]),
    *heads.patterns([_SCORES, "out[i,h,e] = sum(j, s[h,i,j] * v[j,h,e], j <= i) * scale"], ["scale"], "causal"),
]


def _is_causal(setting: Setting) -> bool:
    return setting.found.pattern.variant == "causal"


def _state_is_cheaper(queries: int, keys: int, key_features: int, value_features: int) -> bool:
    return (queries + keys) * key_features * value_features < queries * keys * (key_features + value_features)


def _cheaper_order(q: Any, k: Any, v: Any) -> Any:
    """Here and below, all are `[..., heads, rows, features]`."""
    if _state_is_cheaper(q.shape[-2], k.shape[-2], k.shape[-1], v.shape[-1]):
        return q @ (k.swapaxes(-1, -2) @ v)
    return (q @ k.swapaxes(-1, -2)) @ v


def _masked_square(q: Any, k: Any, v: Any) -> Any:
    return (q @ k.mT).tril_() @ v


def _chunks_in_turn(size: int, q: Any, k: Any, v: Any) -> Any:
    """Each chunk takes the earlier ones from a running `Kᵀ V`, and itself from a masked square."""
    import torch

    if q.shape[-2] <= size:
        return _masked_square(q, k, v)
    leading, results, state = q.shape[:-2], [], None
    for queries, keys, values in zip(*(each.flatten(0, -3).split(size, 1) for each in (q, k, v)), strict=True):
        results.append(torch.bmm(torch.bmm(queries, keys.mT).tril_(), values))
        if state is None:
            state = torch.bmm(keys.mT, values)
        else:
            results[-1].baddbmm_(queries, state)
            state.baddbmm_(keys.mT, values)
    return torch.cat(results, 1).unflatten(0, leading)


def _chunks_at_once(size: int, q: Any, k: Any, v: Any) -> Any:
    from torch.nn.functional import pad

    length = q.shape[-2]
    if length <= size:
        return _masked_square(q, k, v)
    q, k, v = (pad(each, (0, 0, 0, -length % size)).contiguous().unflatten(-2, (-1, size)) for each in (q, k, v))
    states = k.mT @ v
    chunks = states.shape[-3]
    earlier = (states.new_ones(chunks, chunks).tril_(-1) @ states.flatten(-2)).view_as(states)
    out = _masked_square(q, k, v)
    out.flatten(0, -3).baddbmm_(q.flatten(0, -3), earlier.flatten(0, -3))
    return out.flatten(-3, -2)[..., :length, :]


def pytorch(setting: Setting) -> Iterator[Engine]:
    from measure.bench.peers.micro_batches import Dense, looped, micro_batched

    operands, scale = heads.operands_of(setting), setting.found.numbers["scale"]

    def dense(name: str, function: Any, **options: Any) -> Dense:
        def compute(q: Any, k: Any, v: Any) -> Any:
            out = function(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)
            return out if scale == 1 else out.mul_(scale)

        return Dense(name, compute, **options)

    if not _is_causal(setting):
        products = dense("bmm in the cheaper order", _cheaper_order, zeroed="k")
        yield looped(products, operands)
        yield from micro_batched(products, operands)
        return
    for size in (32, 64, 128):
        in_turn = dense(f"chunks of {size} in turn", functools.partial(_chunks_in_turn, size))
        yield looped(in_turn, operands)
        yield looped(dense(f"chunks of {size} at once", functools.partial(_chunks_at_once, size)), operands)
        if size == 64:
            yield from micro_batched(in_turn, operands)
    yield looped(dense("bmm and tril", _masked_square, scratch_bytes=heads.square_bytes(setting)), operands)


def numpy(setting: Setting) -> Iterator[Engine]:
    scale = np.float32(setting.found.numbers["scale"])

    def products(q: Array, k: Array, v: Array) -> Array:
        out: Array = _cheaper_order(q.swapaxes(0, 1), k.swapaxes(0, 1), v.swapaxes(0, 1)).swapaxes(0, 1)
        return out if scale == 1 else out * scale

    def chunks(triangle: Array, q: Array, k: Array, v: Array) -> Array:
        out, state = np.empty_like(v), np.zeros((k.shape[1], k.shape[2], v.shape[2]), np.float32)
        for start in range(0, len(q), len(triangle)):
            queries, keys, values, result = (
                each[start : start + len(triangle)].swapaxes(0, 1) for each in (q, k, v, out)
            )
            scores = queries @ keys.swapaxes(1, 2)
            scores *= triangle[: scores.shape[1], : scores.shape[1]]
            np.matmul(scores, values, out=result)
            if start:
                result += queries @ state
            if start + len(triangle) < len(q):
                state += keys.swapaxes(1, 2) @ values
        return out if scale == 1 else out * scale

    if not _is_causal(setting):
        yield numpy_loop("matmul in the cheaper order", heads.operands_of(setting), products)
        return
    for size in (32, 64, 128):
        compute = functools.partial(chunks, np.tri(size, dtype=np.float32))
        yield numpy_loop(f"chunks of {size} in turn", heads.operands_of(setting), compute)


def onnxruntime(setting: Setting) -> Iterator[Engine]:
    from measure.bench.peers.onnx_graph import node

    scaled = functools.partial(node, "FusedMatMul", domain="com.microsoft", alpha=setting.found.numbers["scale"])
    if _is_causal(setting):
        nodes = [
            scaled(["queries", "keys"], ["scores"], transB=1),
            node("Trilu", ["scores", "first_row"], ["kept"], upper=0),
            node("MatMul", ["kept", "values"], ["result"]),
        ]
        yield from heads.causal_onnx_loops(setting, "MatMul and Trilu", nodes)
    else:
        nodes = [scaled(["keys", "values"], ["state"], transA=1), node("MatMul", ["queries", "state"], ["result"])]
        yield loop("MatMul, Kᵀ V first", heads.operands_of(setting), heads.onnx_graph(setting, nodes).bind)
