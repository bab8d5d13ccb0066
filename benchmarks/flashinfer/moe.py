"""Mixtures of experts. They differ in how a token is routed, and in how the weights are stored.

The built-in `moe` does not fit: here one tensor holds both first projections, and its type is not the tokens'.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from benchmarks.flashinfer.case import FLOAT8_VALUES, Case, Fields, as_stored, expression
from benchmarks.flashinfer.definition import Definition
from ragtune.runtime.arrays import Array

_TOKENS = 24
_BLOCK = 128
_MOST_WEIGHTS = 1 << 29
"""A larger layer is narrowed. The largest would take 64 GB."""
_NARROW_FEATURES, _NARROW_HIDDEN = 3 * _BLOCK, 2 * _BLOCK


@dataclass
class _Parts:
    """An expression so far. `views` are the arguments that are not inputs as they stand."""

    dims: Fields
    tensors: Fields
    compute: list[str] = field(default_factory=list)
    views: Fields = field(default_factory=dict)


def case(definition: Definition, rng: np.random.Generator) -> Case:
    definition, note = _affordable(definition)
    sizes, inputs = definition.sizes, _inputs(definition, rng)
    chosen = sizes.get("top_k") or definition.constant("TOP_K")
    widths = {"f": sizes["hidden_size"], "h": sizes["intermediate_size"], "w": sizes["gemm1_out_size"]}
    parts = _Parts(
        {"i": "offsets", "e": len(inputs["gemm1_weights"]), "k": chosen, **widths},
        {"hidden_states": "if", "gemm1_weights": "ewf", "gemm2_weights": "efh"},
    )
    if "topk_ids" in inputs:
        _route_as_given(parts, inputs["topk_ids"])
    elif "local_expert_offset" in inputs:
        _route_among_devices(parts, definition)
    else:
        _route_by_logits(parts)
    _run_experts(parts, inputs)
    operator = expression(definition, parts.dims, parts.tensors, parts.compute)
    arguments = {**as_stored(inputs, parts.tensors), **parts.views, "offsets": [0, _TOKENS]}
    return Case(operator, inputs, arguments, note, resized=definition)


def _held_experts(definition: Definition) -> int:
    return definition.sizes[definition.inputs["gemm1_weights"].axes[0]]


def _affordable(definition: Definition) -> tuple[Definition, str]:
    features, hidden = definition.sizes["hidden_size"], definition.sizes["intermediate_size"]
    if 3 * _held_experts(definition) * features * hidden <= _MOST_WEIGHTS:
        return definition, ""
    sizes = {
        "hidden_size": _NARROW_FEATURES,
        "intermediate_size": _NARROW_HIDDEN,
        "gemm1_out_size": 2 * _NARROW_HIDDEN,
        "num_hidden_blocks": _NARROW_FEATURES // _BLOCK,
        "num_intermediate_blocks": _NARROW_HIDDEN // _BLOCK,
        "num_gemm1_out_blocks": 2 * _NARROW_HIDDEN // _BLOCK,
    }
    note = f"narrowed to {_NARROW_FEATURES} by {_NARROW_HIDDEN}, and those two numbers replaced in the reference"
    return definition.resized(sizes, {features: _NARROW_FEATURES, hidden: _NARROW_HIDDEN}), note


def _inputs(definition: Definition, rng: np.random.Generator) -> dict[str, Array]:
    """No two of a token's logits are equal, even in bfloat16: PyTorch does not say which it would take."""
    sizes, held = definition.sizes, _held_experts(definition)
    experts = sizes.get("num_experts", held)
    orders = np.array([rng.permutation(experts) for _ in range(_TOKENS)])
    picks = orders[:, : sizes.get("top_k")]
    shares = rng.uniform(0.1, 1, picks.shape).astype(ml_dtypes.bfloat16)
    given = {
        "routing_logits": (orders - experts // 2) / 32,
        "topk_ids": picks << 16 | shares.view(np.uint16),
        "local_expert_offset": (experts - held) // 2,
        "routed_scaling_factor": 2.5,
        "routing_bias": rng.normal(0, 0.1, experts),
        # Small enough that silu is not just relu.
        "hidden_states": rng.normal(0, 2 * sizes["hidden_size"] ** -0.5, (_TOKENS, sizes["hidden_size"])),
    }
    return definition.draw(rng, {"seq_len": _TOKENS}, **given)


def _route_as_given(parts: _Parts, packed: Array) -> None:
    """Each int32 has the expert in its upper half, and a bfloat16 share in its lower."""
    parts.dims["p"] = 2 * parts.dims["k"]
    parts.tensors |= {"topk_ids": "ik", "halves": {"dims": ["i", "p"], "dtype": "bfloat16"}}
    parts.views["halves"] = packed.view(ml_dtypes.bfloat16)
    parts.compute += ["expert[i,k] = topk_ids[i,k] // 65536", "share[i,k] = halves[i,2 * k]"]


def _route_by_logits(parts: _Parts) -> None:
    logit = "topk(e, routing_logits[i,e], k)"
    share = f"sigmoid({logit})" if parts.dims["k"] == 1 else f"softmax(k, {logit})"
    parts.tensors["routing_logits"] = "ie"
    parts.compute += ["expert[i,k] = argtopk(e, routing_logits[i,e], k)", f"share[i,k] = {share}"]


def _route_among_devices(parts: _Parts, definition: Definition) -> None:
    """The choice is among all the experts `a`. One that is held elsewhere is outside the weights, and so reads 0."""
    experts = parts.dims["a"] = definition.sizes["num_experts"]
    parts.tensors |= {
        "routing_logits": "ia",
        "routing_bias": "a",
        "local_expert_offset": "",
        "routed_scaling_factor": "",
    }
    parts.compute += ["score[i,a] = sigmoid(routing_logits[i,a])", "biased[i,a] = score[i,a] + routing_bias[a]"]
    ranked = "biased[i,a]"
    if "top_k" not in definition.sizes:
        groups, kept = definition.constant("N_GROUP"), definition.constant("TOPK_GROUP")
        members = experts // groups
        parts.dims |= {"g": groups, "o": groups, "m": members, "two": 2}
        parts.compute += [
            f"merit[i,g] = sum(two, topk(m, biased[i,g * {members} + m], two))",
            "better[i,g] = sum(o, merit[i,o] > merit[i,g])",
        ]
        ranked = f"where(better[i,a // {members}] < {kept}, biased[i,a], -inf)"
    parts.compute += [
        f"pick[i,k] = argtopk(a, {ranked}, k)",
        "total[i] = sum(k, score[i,pick[i,k]]) + 1e-20",
        "share[i,k] = score[i,pick[i,k]] / total[i] * routed_scaling_factor",
        "expert[i,k] = pick[i,k] - local_expert_offset",
    ]


def _run_experts(parts: _Parts, inputs: dict[str, Array]) -> None:
    """With one expert a token, its share scales what goes in. With several, what comes out."""
    hidden = parts.dims["h"]
    x = "hidden_states[i,f]"
    rows = {"up": "h", "gate": f"(h + {hidden})"}
    weights = {name: f"gemm1_weights[expert[i,k],{row},f]" for name, row in rows.items()}
    weights["down"] = "gemm2_weights[expert[i,k],f,h]"
    factors = dict.fromkeys(weights, "")
    if inputs["gemm1_weights"].dtype == ml_dtypes.float8_e4m3fn:
        parts.dims["v"], parts.tensors["float8"], parts.views["float8"] = len(FLOAT8_VALUES), ["v"], FLOAT8_VALUES
        x, weights = f"float8[{x}]", {name: f"float8[{read}]" for name, read in weights.items()}
    if "hidden_states_scale" in inputs:
        parts.dims |= {name.upper(): parts.dims[name] // _BLOCK for name in "fhw"}
        parts.tensors |= {"hidden_states_scale": "Fi", "gemm1_weights_scale": "eWF", "gemm2_weights_scale": "eFH"}
        parts.views["hidden_states_scale"] = inputs["hidden_states_scale"].ravel()
        x += f" * hidden_states_scale[f // {_BLOCK},i]"
        for name, row in rows.items():
            weights[name] += f" * gemm1_weights_scale[expert[i,k],{row} // {_BLOCK},f // {_BLOCK}]"
        weights["down"] += f" * gemm2_weights_scale[expert[i,k],f // {_BLOCK},h // {_BLOCK}]"
    if "output2_scales_scalar" in inputs:
        scales = {"up": "output1_scales_scalar", "gate": "output1_scales_gate_scalar", "down": "output2_scales_scalar"}
        parts.tensors |= dict.fromkeys(scales.values(), "e")
        factors = {name: f" * {scale}[expert[i,k]]" for name, scale in scales.items()}
    for name in ("up", "gate") if parts.dims["k"] == 1 else ("down",):
        factors[name] += " * share[i,k]"
    parts.compute += [
        f"x[i,f] = {x}",
        *(f"{name}[i,k,h] = sum(f, x[i,f] * ({weights[name]})){factors[name]}" for name in rows),
        "inner[i,k,h] = silu(gate[i,k,h]) * up[i,k,h]",
        f"y[i,k,f] = sum(h, inner[i,k,h] * ({weights['down']}))",
        f"output[i,f] = sum(k, y[i,k,f]{factors['down']})",
    ]
