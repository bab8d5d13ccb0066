"""Peers for causal attention with silu in place of the softmax, as in HSTU."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from measure.bench.peers import heads
from measure.bench.peers.engine import Engine, Setting
from measure.bench.peers.operands import numpy_loop
from ragtune.runtime.arrays import Array

_STATEMENTS = [
    "s[h,i,j] = sum(d, q[i,h,d] * k[j,h,d])",
    "out[i,h,e] = sum(j, s[h,i,j] / (1 + exp(-inner * s[h,i,j])) * v[j,h,e], j <= i) * outer",
]
PATTERNS = [
    replace(pattern, condition=lambda found: found.numbers["inner"] != 0)
    for pattern in heads.patterns(_STATEMENTS, ["inner", "outer"], "causal")
]


def _scales(setting: Setting) -> tuple[float, float]:
    """Of the scores before silu, and of the result."""
    numbers = setting.found.numbers
    return numbers["inner"], numbers["outer"] / numbers["inner"]


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch
    from torch.nn.functional import silu

    from measure.bench.peers.micro_batches import Dense, looped, micro_batched

    operands, (before, after), nothing = heads.operands_of(setting), _scales(setting), torch.zeros(())

    def blocks(size: int, q: Any, k: Any, v: Any) -> Any:
        """A block of queries meets only the keys up to its end."""
        leading, results = (len(q), q.shape[2]), []
        q, k, v = (each.transpose(1, 2).flatten(0, 1) for each in (q, k, v))
        for start in range(0, q.shape[1], size):
            end = start + size
            scores = torch.baddbmm(nothing, q[:, start:end], k[:, :end].mT, beta=0, alpha=before)
            results.append(torch.baddbmm(nothing, silu(scores, True).tril_(start), v[:, :end], beta=0, alpha=after))
        out = torch.cat(results, 1) if len(results) > 1 else results[0]
        return out.unflatten(0, leading).transpose(1, 2)

    for size in (64, 128, 512):
        dense = Dense(f"bmm and silu in blocks of {size}", functools.partial(blocks, size))
        yield looped(dense, operands)
        if size == 64:
            yield from micro_batched(dense, operands)


def numpy(setting: Setting) -> Iterator[Engine]:
    before, after = _scales(setting)

    def blocks(triangle: Array, q: Array, k: Array, v: Array) -> Array:
        """`silu(2 h)` is `h * (1 + tanh(h))`, which takes the fewest passes."""
        out, size = np.empty_like(v), len(triangle)
        q, keys, v = (q * (before / 2)).swapaxes(0, 1), k.transpose(1, 2, 0), v.swapaxes(0, 1)
        for start in range(0, len(out), size):
            end = min(start + size, len(out))
            halves = q[:, start:end] @ keys[:, :, :end]
            halves[:, :, start:] *= triangle[: end - start, : end - start]
            weights = np.tanh(halves)
            weights += 1
            weights *= halves
            np.matmul(weights, v[:, :end], out=out[start:end].swapaxes(0, 1))
        out *= after
        return out

    for size in (64, 128):
        compute = functools.partial(blocks, np.tri(size, dtype=np.float32))
        yield numpy_loop(f"matmul and tanh in blocks of {size}", heads.operands_of(setting), compute)


def onnxruntime(setting: Setting) -> Iterator[Engine]:
    from measure.bench.peers.onnx_graph import node

    before, after = _scales(setting)
    contrib = functools.partial(node, domain="com.microsoft")
    nodes = [
        contrib("FusedMatMul", ["queries", "keys"], ["scores"], transB=1, alpha=before),
        contrib("QuickGelu", ["scores"], ["weights"], alpha=1.0),
        node("Trilu", ["weights", "first_row"], ["kept"], upper=0),
        contrib("FusedMatMul", ["kept", "values"], ["result"], alpha=after),
    ]
    yield from heads.causal_onnx_loops(setting, "MatMul, silu and Trilu", nodes)
