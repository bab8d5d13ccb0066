"""One call that a candidate must get right, with its reference."""

from __future__ import annotations

import functools
import math
import reprlib
from collections.abc import Sequence

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.ops import rounding
from tuner.ops.ir import Program
from tuner.ops.reference import reference_rows
from tuner.ops.samples import Lengths, dtype_of, shape_of, work_of
from workers.measuring.guards import Guarded

_FEW_OUTPUTS = 64


class WrongResult(Exception):
    pass


class Case:
    """One call: its arguments, memory for its result, and what that should be."""

    def __init__(
        self,
        program: Program,
        lengths: Lengths,
        inputs: dict[str, Guarded],
        work_limit: float,
        edges: Sequence[int] = (),
    ) -> None:
        self.inputs, self._program, self._work_limit = inputs, program, work_limit
        self.arrays = {name: guarded.array for name, guarded in inputs.items()}
        self.work = float(work_of(program, lengths).sum())
        self.label = ", ".join(f"lengths {reprlib.repr(each.tolist())}" for each in lengths.values())
        self.out = Guarded(shape_of(program, program.result, lengths), dtype_of(program.result))
        self._expected = reference_rows(program, self.arrays, work_limit, edges)
        self._finite = np.isfinite(self._expected.values)
        self._all_finite = bool(self._finite.all())
        self.scale = float(np.abs(self._expected.values[self._finite]).max(initial=0)) or 1.0

    def verify(self, usual_scale: float) -> float:
        """The error of the result in `out`, as a share of its scale. Raises WrongResult.

        A few outputs can all cancel to nearly 0 by chance, so their scale is at least a tenth of the usual one.
        """
        out = self.out.array
        # One fast scan finds NaNs in rows that the reference skips.
        if not self._is_written_and_finite() and self._all_finite:
            raise WrongResult(f"out{_first(~np.isfinite(out))} is not finite")
        return self._error(max(self.scale, usual_scale / 10 if out.size < _FEW_OUTPUTS else 0))

    def _is_written_and_finite(self) -> bool:
        """Raises WrongResult unless exactly the output was written."""
        if not self.out.guards_are_intact():
            raise WrongResult("it wrote outside its output")
        if not self.out.array.size or np.isfinite(self.out.array.max()):
            return True
        if (unwritten := self.out.unwritten()).any():
            raise WrongResult(f"it left {unwritten.sum()} outputs unwritten, the first at {_first(unwritten)}")
        return False

    def _error(self, scale: float, leeway: float = 0.0) -> float:
        out, expected = self.out.array, self._expected
        with np.errstate(invalid="ignore"):
            difference = np.abs(out[expected.positions] - expected.values)
        if not self._all_finite:
            difference[~self._finite] = 0
        error, allowed = float(difference.max(initial=0)) / scale, self._program.tolerance + leeway / scale
        if not error <= allowed:
            row, *rest = np.unravel_index(difference.argmax(), difference.shape)
            place = (int(expected.positions[row]), *map(int, rest))
            problem = f"out{list(place)} is {out[place]:.6g} where the reference has {expected.values[row, *rest]:.6g}"
            if math.isfinite(error):
                problem += f": {error:.1e} of the output's scale, and {allowed:.0e} is allowed"
            raise WrongResult(problem)
        return error


class HardCase(Case):
    """Inputs on which float32 itself may miss the bound. A kernel may be as far off as rounding explains."""

    def verify(self, usual_scale: float) -> float:
        """Raises WrongResult. It adds nothing to the error that is reported, which is that on usual inputs."""
        self._is_written_and_finite()
        try:
            self._error(self.scale)
        except WrongResult:
            if math.isfinite(self._leeway):
                self._error(self.scale, self._leeway)
        return 0.0

    @functools.cached_property
    def _leeway(self) -> float:
        return rounding.leeway(self._program, self.arrays, self._expected, self._work_limit)


def _first(found: Array) -> list[int]:
    return [int(at) for at in np.unravel_index(found.argmax(), found.shape)]
