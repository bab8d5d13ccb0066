"""One step of a selective state space, on states that lie in a pool. A token whose slot is -1 is padding."""

from __future__ import annotations

import numpy as np

from benchmarks.flashinfer.case import Case, expression, softplus
from benchmarks.flashinfer.definition import Definition

_SLOTS, _POOL = (3, -1, 0, 4), 6


def case(definition: Definition, rng: np.random.Generator) -> Case:
    heads, groups, width, depth = (definition.sizes[axis] for axis in ("nheads", "ngroups", "head_dim", "dstate"))
    axes = {"batch_size": len(_SLOTS), "state_cache_size": _POOL}
    inputs = definition.draw(rng, axes, A=-rng.random((heads, width, depth)), state_batch_indices=_SLOTS)
    slot, group = "state_batch_indices[i]", f"h // {heads // groups}"
    tensors = {"state": "nhds", "x": "ihd", "dt": "ihd", "A": "hds", "B": "igs", "C": "igs", "D": "hd", "dt_bias": "hd"}
    kept = f"state[{slot},h,d,s] * exp(A[h,d,s] * step[i,h,d])"
    operator = expression(
        definition,
        {"i": "offsets", "n": {"typical": 64}, "h": heads, "g": groups, "d": width, "s": depth},
        {**tensors, "state_batch_indices": {"dims": ["i"], "index_into": "n", "skip": -1}},
        [
            f"step[i,h,d] = {softplus('dt[i,h,d] + dt_bias[h,d]')}",
            f"next[i,h,d,s] = {kept} + step[i,h,d] * x[i,h,d] * B[i,{group},s]",
            f"output[i,h,d] = where({slot} < 0, 0, sum(s, next[i,h,d,s] * C[i,{group},s]) + x[i,h,d] * D[h,d])",
            f"new_state[{slot},h,d,s] = next[i,h,d,s]",
        ],
    )
    out = (np.empty_like(inputs["x"]), inputs["state"].copy())
    arguments = {**inputs, "offsets": [0, len(_SLOTS)], "out": out}
    return Case(operator, inputs, arguments, "new_state is written in place, into a copy of state")
