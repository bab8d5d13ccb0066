"""Peers for moe. Routing is timed, since it follows from the logits and not from the lengths."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine, Setting
from measure.bench.peers.stored_weights import (
    BITS,
    accuracy_levels,
    block_scales,
    block_size,
    on_expanded_weights,
    unsigned_bytes,
)
from ragtune.operators import Moe
from ragtune.runtime.arrays import Array

_Product = Callable[[Any], Any]


def pytorch(setting: Setting) -> Iterator[Engine]:
    if setting.operator.weights:
        yield from on_expanded_weights(pytorch, setting)
        return

    import torch
    from torch.nn.functional import embedding_bag, silu

    from measure.bench.peers.torch_linear import TorchWeights

    operator: Moe = setting.operator
    dtype, hidden, top_k = getattr(torch, setting.dtype), operator.hidden, operator.top_k
    gate, up, down = (torch.from_numpy(setting.constants[name]).to(dtype) for name in ("gate", "up", "down"))
    gate_up = torch.cat([gate, up], 1)

    def route(logits: Any) -> tuple[Any, Any, Any]:
        """Each token's shares, the order that sorts those by expert, and each expert's count."""
        if operator.dtype == "float32":
            best, experts = logits.topk(top_k)
        else:  # Rounded logits are often equal, and `topk` does not take the first of those.
            best, experts = (each[:, :top_k] for each in logits.sort(descending=True, stable=True))
        shares = best.softmax(1) if operator.normalize else logits.softmax(1).gather(1, experts)
        experts = experts.flatten()
        return shares.to(dtype), experts.argsort(), experts.bincount(minlength=operator.experts)

    def activated(both: Any) -> Any:
        return silu(both[:, :hidden]).mul_(both[:, hidden:])

    def loop(name: str, make: Callable[[Any], _Product]) -> Engine:
        products = functools.cache(lambda expert: (make(gate_up[expert]), make(down[expert])))

        def compute(x: Any, logits: Any) -> Any:
            shares, order, counts = route(logits)
            used = counts.nonzero()[:, 0]
            sizes, out = counts[used].tolist(), torch.zeros_like(x)
            parts = (order // top_k).split(sizes), shares.view(-1, 1)[order].split(sizes)
            for expert, tokens, share in zip(used.tolist(), *parts, strict=True):
                first, second = products(expert)
                if len(tokens) == len(x) == 1:
                    out.addcmul_(second(activated(first(x))), share)
                else:
                    out.index_add_(0, tokens, second(activated(first(x.index_select(0, tokens))).mul_(share)))
            return out

        return engine(f"a loop over the used experts, {name}", compute)

    def grouped(x: Any, logits: Any) -> Any:
        shares, order, counts = route(logits)
        ends = counts.cumsum(0, dtype=torch.int32)
        both = torch._grouped_mm(x.index_select(0, order // top_k), gate_up.mT, ends)
        rows = torch._grouped_mm(activated(both), down.mT, ends)
        return embedding_bag(order.argsort().view(-1, top_k), rows, mode="sum", per_sample_weights=shares)

    def engine(name: str, compute: Callable[[Any, Any], Any]) -> Engine:
        def prepare(piece: Piece) -> Call:
            x, logits = (torch.from_numpy(piece.arrays[each]) for each in ("x", "router_logits"))
            call = functools.partial(compute, x.to(dtype), logits)
            call()  # This packs the weights of the experts that the batch uses.
            return call

        return Engine(name, ("ragged",), prepare)

    yield loop("oneDNN, packed weights", lambda weight: TorchWeights(weight).onednn(0))
    yield loop("linear", lambda weight: TorchWeights(weight).plain(0))
    yield loop("MKL, packed weights", lambda weight: TorchWeights(weight).mkl_for_any_rows())
    yield loop("mm with the weights first", lambda weight: lambda x: torch.mm(weight, x.T).T)
    yield engine("grouped_mm", grouped)


def _interleaved(gate: Array, up: Array) -> Array:
    """Each row of `gate` and then that of `up`, which is the one form of SwiGLU that its CPU kernels take."""
    return np.stack([gate, up], 2).reshape(len(gate), -1, gate.shape[2])


def onnxruntime(setting: Setting) -> Iterator[Engine]:
    operator: Moe = setting.operator
    given = setting.constants
    first = _interleaved(given["gate"], given["up"])
    if not operator.weights:
        yield _fused(setting, "MoE", "MoE", {"first": first, "": None, "second": given["down"]})
        return
    bits = BITS[operator.weights]
    weights = {
        "first": unsigned_bytes(first, bits),
        "first_scales": block_scales(operator, _interleaved(given["gate_scales"], given["up_scales"])),
        "": None,
        "second": unsigned_bytes(given["down"], bits),
        "second_scales": block_scales(operator, given["down_scales"]),
    }
    stored = {"expert_weight_bits": bits, "block_size": block_size(operator)}
    for level, ending in accuracy_levels(operator).items():
        # Older releases lack this attribute.
        yield _fused(setting, "QMoE", f"QMoE {ending}", weights, **stored, **({"accuracy_level": 4} if level else {}))
    yield from on_expanded_weights(onnxruntime, setting)


def _fused(setting: Setting, kind: str, name: str, weights: dict[str, Array | None], **attributes: Any) -> Engine:
    """`weights` are in the order of the node's inputs. The one without a name is a bias that is left out."""
    from measure.bench.peers.onnx_graph import Graph, node

    operator: Moe = setting.operator
    inputs = {"x": (np.float32, [None, operator.features]), "router_logits": (np.float32, [None, operator.experts])}
    step = node(
        kind,
        [*inputs, *weights],
        ["out"],
        domain="com.microsoft",
        k=operator.top_k,
        normalize_routing_weights=int(operator.normalize),
        activation_type="swiglu",
        swiglu_fusion=1,
        activation_alpha=1.0,
        activation_beta=0.0,
        **attributes,
    )
    graph = Graph(
        [step], inputs, {each: array for each, array in weights.items() if array is not None}, setting.threads
    )

    def prepare(piece: Piece) -> Call:
        return graph.bind({each: piece.arrays[each] for each in inputs}, piece.arrays["x"].shape)

    return Engine(name, ("ragged",), prepare)
