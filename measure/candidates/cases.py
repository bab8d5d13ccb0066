"""A folder's batches, with sampled rows of their float64 results. This needs only NumPy."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from measure.check import Reference, WrongResult
from ragtune.runtime.arrays import Array


@dataclass(frozen=True)
class StoredCase:
    operator: Mapping[str, Any]
    tolerance: float
    timed: bool
    arrays: Mapping[str, Array]
    """A call's arguments. 16-bit floats are held as their bits."""
    reference: Reference
    row_shape: tuple[int, ...]

    def problem(self, result: Array) -> str | None:
        """What is wrong with a float32 result, if anything."""
        if self.reference.is_finite and not np.isfinite(result).all():
            return f"{np.count_nonzero(~np.isfinite(result))} results are unwritten or not finite"
        try:
            if result.size:
                self.reference.check(result.reshape(-1, *self.row_shape), self.tolerance)
        except WrongResult as error:
            return str(error)
        return None


def as_float32(raw: Array, dtype: str) -> Array:
    """From bytes."""
    if dtype == "bfloat16":
        return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return raw.view(dtype).astype(np.float32)


def read_cases(folder: Path) -> list[StoredCase]:
    described, cases = json.loads((folder / "cases.json").read_text()), []
    with np.load(folder / "cases.npz") as stored:
        for number, case in enumerate(described["cases"]):
            arrays = {name: np.resize(stored[f"{number}/{name}"], shape) for name, shape in case["shapes"].items()}
            values = stored[f"{number}/@values"]
            expected = Reference(stored[f"{number}/@positions"], values), values.shape[1:]
            cases.append(StoredCase(described["operator"], described["tolerance"], case["timed"], arrays, *expected))
    return cases
