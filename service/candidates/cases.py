"""A folder's batches, with sampled rows of their float64 results. This needs only NumPy."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ragtune.runtime.arrays import Array


@dataclass(frozen=True)
class Case:
    operator: Mapping[str, Any]
    tolerance: float
    timed: bool
    arrays: Mapping[str, Array]
    """A call's arguments. 16-bit floats are held as their bits."""
    positions: Array
    values: Array

    def problem(self, result: Array) -> str | None:
        """What is wrong with a float32 result, if anything."""
        known = np.isfinite(self.values)
        if known.all() and not np.isfinite(result).all():
            return f"{np.count_nonzero(~np.isfinite(result))} results are unwritten or not finite"
        found = result.reshape(-1, *self.values.shape[1:])[self.positions] if result.size else self.values
        error = np.abs(found - self.values)[known].max(initial=0) / (np.abs(self.values[known]).max(initial=0) or 1)
        return None if error <= self.tolerance else f"its error is {error:.1e} of the scale, past {self.tolerance:.0e}"


def as_float32(raw: Array, dtype: str) -> Array:
    """From bytes."""
    if dtype == "bfloat16":
        return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return raw.view(dtype).astype(np.float32)


def read_cases(folder: Path) -> list[Case]:
    described, cases = json.loads((folder / "cases.json").read_text()), []
    with np.load(folder / "cases.npz") as stored:
        for number, case in enumerate(described["cases"]):
            arrays = {name: np.resize(stored[f"{number}/{name}"], shape) for name, shape in case["shapes"].items()}
            expected = stored[f"{number}/@positions"], stored[f"{number}/@values"]
            cases.append(Case(described["operator"], described["tolerance"], case["timed"], arrays, *expected))
    return cases
