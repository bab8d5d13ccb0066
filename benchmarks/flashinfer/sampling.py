"""Drawing a token after a top-k or top-p filter.

A kernel is a function of its arguments, and these definitions have no seed and no noise among theirs.
"""

from __future__ import annotations

import numpy as np

from benchmarks.flashinfer.case import Case, Inexpressible
from benchmarks.flashinfer.definition import Definition
from ragtune.limits import MAX_RANKS


def case(definition: Definition, rng: np.random.Generator) -> Case:
    raise Inexpressible(f"random numbers, and a sort of the whole vocabulary (topk stops at {MAX_RANKS:,})")
