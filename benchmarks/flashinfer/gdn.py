"""The gated delta rule. A step decays the state, then moves what it recalls for the key towards the value."""

from __future__ import annotations

import numpy as np

from benchmarks.flashinfer.case import Case, Fields, Inexpressible, expression, softplus
from benchmarks.flashinfer.definition import Definition
from ragtune.runtime.arrays import Array

_BATCH, _STEPS, _POOL = 3, 4, 5


def case(definition: Definition, rng: np.random.Generator) -> Case:
    if "cu_seqlens" in definition.inputs:
        raise Inexpressible("a recurrence with a matrix for its state, over a segment of any length")
    return (_decode if "state" in definition.inputs else _several_steps)(definition, rng)


def _decode(definition: Definition, rng: np.random.Generator) -> Case:
    inputs = _inputs(definition, rng, 1)
    compute = [*_steps(definition, 1, "state[i,h,u,d]"), "new_state[i,h,u,d] = state0[i,h,u,d]"]
    operator = expression(definition, _dims(definition, 1), {**_tensors(definition), "state": "ihud"}, compute)
    return Case(operator, inputs, _arguments(inputs))


def _several_steps(definition: Definition, rng: np.random.Generator) -> Case:
    """The pool comes back unchanged, and each step's state is written into an input."""
    written = "intermediate_states_buffer"
    inputs = _inputs(definition, rng, _STEPS, initial_state_indices=rng.permutation(_POOL)[:_BATCH])
    pool = {"initial_state": "nhud", "initial_state_indices": {"dims": ["i"], "index_into": "n"}}
    operator = expression(
        definition,
        {**_dims(definition, _STEPS), "n": "pool_offsets"},
        {**_tensors(definition), **pool},
        [
            *_steps(definition, _STEPS, "initial_state[initial_state_indices[i],h,u,d]"),
            f"{written}[initial_state_indices[i],t,h,u,d] = states[i,t,h,u,d]",
            "final_state[n,h,u,d] = initial_state[n,h,u,d]",
        ],
        also=[{"name": written}],
    )
    arguments = _arguments(inputs)
    out = (np.empty_like(inputs["v"]), np.empty_like(inputs["initial_state"]), arguments.pop(written).copy())
    note = f"a kernel for each seq_len, whose steps are unrolled: here {_STEPS}"
    return Case(operator, inputs, {**arguments, "pool_offsets": [0, _POOL], "out": out}, note)


def _inputs(definition: Definition, rng: np.random.Generator, steps: int, **given: Array) -> dict[str, Array]:
    """Keys have about unit length, as in the models. Longer ones would make the last step hide the others."""
    width = definition.sizes["head_size"]
    keys = rng.standard_normal((_BATCH, steps, definition.sizes["num_k_heads"], width)) / np.sqrt(width)
    return definition.draw(
        rng, {"batch_size": _BATCH, "seq_len": steps, "pool_size": _POOL}, k=keys, scale=0.2, **given
    )


def _dims(definition: Definition, steps: int) -> Fields:
    heads, key_heads, width = (definition.sizes[axis] for axis in ("num_v_heads", "num_k_heads", "head_size"))
    return {"i": "offsets", "t": steps, "h": heads, "g": key_heads, "u": width, "d": width}


def _tensors(definition: Definition) -> Fields:
    gate = {"dims": list("ith"), "dtype": definition.inputs["b"].dtype}
    return {"q": "itgd", "k": "itgd", "v": "ithu", "A_log": "h", "a": "ith", "dt_bias": "h", "gate": gate, "scale": ""}


def _arguments(inputs: dict[str, Array]) -> Fields:
    """In an expression, `b` is the segment."""
    return {**{"gate" if name == "b" else name: values for name, values in inputs.items()}, "offsets": [0, _BATCH]}


def _steps(definition: Definition, count: int, state: str) -> list[str]:
    """The statements up to `output`, from this first state."""
    group = f"h // {definition.sizes['num_v_heads'] // definition.sizes['num_k_heads']}"
    compute = [f"decay[i,t,h] = exp(-exp(A_log[h]) * {softplus('a[i,t,h] + dt_bias[h]')})"]
    states = "0"
    for step in range(count):
        key, decay = f"k[i,{step},{group},d]", f"decay[i,{step},h]"
        recalled = f"{decay} * sum(d, {state} * {key})"
        compute.append(f"change{step}[i,h,u] = sigmoid(gate[i,{step},h]) * (v[i,{step},h,u] - {recalled})")
        compute.append(f"state{step}[i,h,u,d] = {decay} * {state} + change{step}[i,h,u] * {key}")
        state = f"state{step}[i,h,u,d]"
        states = f"where(t == {step}, {state}, {states})" if step else state
    scale = f"where(scale == 0, {definition.sizes['head_size'] ** -0.5!r}, scale)"
    return [
        *compute,
        f"states[i,t,h,u,d] = {states}",
        f"output[i,t,h,u] = {scale} * sum(d, q[i,t,{group},d] * states[i,t,h,u,d])",
    ]
