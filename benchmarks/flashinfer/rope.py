"""Rotary positions on the start of each head, from a table whose rows hold the cosines and then the sines."""

from __future__ import annotations

import numpy as np

from benchmarks.flashinfer.case import Case, expression
from benchmarks.flashinfer.definition import Definition

_AXES = {"num_tokens": 9, "num_qo_heads": 6, "num_kv_heads": 2, "max_seq_len": 50}


def case(definition: Definition, rng: np.random.Generator) -> Case:
    inputs = definition.draw(rng, _AXES, positions=rng.integers(_AXES["max_seq_len"], size=_AXES["num_tokens"]))
    rotary = definition.sizes["rotary_dim"]
    called = {"h": {"typical": 32}, "g": {"typical": 8}, "n": {"typical": 4096}}
    operator = expression(
        definition,
        {"i": "offsets", "d": definition.sizes["head_size"], "r": rotary, **called},
        {"q": "ihd", "k": "igd", "cos_sin_cache": "nr", "positions": {"dims": ["i"], "index_into": "n"}},
        [_rotation("q", "h", rotary // 2), _rotation("k", "g", rotary // 2)],
    )
    return Case(operator, inputs, {**inputs, "offsets": [0, _AXES["num_tokens"]]})


def _rotation(x: str, head: str, half: int) -> str:
    cos, sin = (f"cos_sin_cache[positions[i],{start} + d % {half}]" for start in (0, half))
    own, partner = f"{x}[i,{head},d]", f"where(d < {half}, -{x}[i,{head},d + {half}], {x}[i,{head},d - {half}])"
    return f"{x}_out[i,{head},d] = where(d < {2 * half}, {own} * {cos} + {partner} * {sin}, {own})"
