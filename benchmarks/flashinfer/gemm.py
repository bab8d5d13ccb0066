"""A product with a transposed weight: the built-in `linear`."""

from __future__ import annotations

import numpy as np

from benchmarks.flashinfer.case import Case
from benchmarks.flashinfer.definition import Definition

_ROWS = 5


def case(definition: Definition, rng: np.random.Generator) -> Case:
    inputs, sizes = definition.draw(rng, {"M": _ROWS}), definition.sizes
    dtype = definition.inputs["A"].dtype
    operator = {"kind": "linear", "in_features": sizes["K"], "out_features": sizes["N"], "dtype": dtype}
    return Case(operator, inputs, {"x": inputs["A"], "weight": inputs["B"], "offsets": [0, _ROWS]})
