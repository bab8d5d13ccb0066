"""Root-mean-square normalisation, with or without a residual."""

from __future__ import annotations

import numpy as np

from benchmarks.flashinfer.case import Case, expression
from benchmarks.flashinfer.definition import Definition

_ROW_SCALES = (1, 30, 1, 1e-3, 1)
"""In the small row, epsilon matters."""


def case(definition: Definition, rng: np.random.Generator) -> Case:
    rows, width = len(_ROW_SCALES), definition.sizes["hidden_size"]
    addends = [name for name in ("hidden_states", "residual") if name in definition.inputs]
    values = {name: rng.standard_normal((rows, width)) * np.array(_ROW_SCALES)[:, None] for name in addends}
    inputs = definition.draw(rng, {}, **values)
    operator = expression(
        definition,
        {"i": "offsets", "d": width},
        {**dict.fromkeys(addends, "id"), "weight": "d"},
        [
            "x[i,d] = " + " + ".join(f"{name}[i,d]" for name in addends),
            f"scale[i] = 1 / sqrt(mean(d, x[i,d] * x[i,d]) + {definition.constant('EPS')!r})",
            "output[i,d] = x[i,d] * scale[i] * weight[d]",
        ],
    )
    return Case(operator, inputs, {**inputs, "offsets": [0, rows]})
