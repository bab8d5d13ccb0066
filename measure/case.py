"""One call that a candidate must get right, with its reference."""

from __future__ import annotations

import contextlib
import functools
import math
import reprlib
from collections.abc import Mapping, Sequence

import numpy as np

from measure.check import Reference, WrongResult, first_of
from measure.guards import Guarded
from ragtune.runtime.arrays import Array
from tuner.ops import rounding
from tuner.ops.close_calls import close_calls, has_jumps
from tuner.ops.ir import Apply, Program
from tuner.ops.reference import ReferenceRows, reference_rows
from tuner.ops.samples import Lengths, dtype_of, shape_of, work_of

_FEW_OUTPUTS = 64


class Output:
    """Memory for one result of a call, and what that should hold."""

    def __init__(
        self,
        program: Program,
        lengths: Lengths,
        arrays: Mapping[str, Array],
        expected: ReferenceRows,
        work_limit: float,
    ) -> None:
        tensor = expected.tensor
        self._program, self._rerun = program, (program, arrays, expected, work_limit)
        self.expected, self.tolerance = expected, program.tolerance_of(tensor)
        self.guarded = Guarded(shape_of(program, tensor, lengths), dtype_of(tensor), program.is_updated(tensor))
        self.reference = Reference(expected.positions, expected.values)

    def verify(self, usual_scale: float) -> float:
        """A few values can all cancel to nearly 0 by chance, so their scale is at least a tenth of the usual one."""
        out = self.guarded.array
        # One fast scan finds NaNs in rows that the reference skips.
        if not self.is_written_and_finite() and self.reference.is_finite:
            raise WrongResult(f"out{first_of(~np.isfinite(np.atleast_1d(out)))} is not finite")
        # A large angle magnifies its own rounding, on any inputs.
        has_angles = any(isinstance(node, Apply) and node.op in ("sin", "cos") for node in self._program.nodes())
        return self.compare(usual_scale / 10 if out.size < _FEW_OUTPUTS else 0, with_leeway=has_angles)

    def compare(self, least_scale: float, with_leeway: bool) -> float:
        """Raises WrongResult. What may excuse a difference is worked out only once there is one."""
        out = self.guarded.array
        with contextlib.suppress(WrongResult):
            return self.reference.check(out, self.tolerance, least_scale)
        reference = self._without_close_calls
        least_scale = max(least_scale, self.reference.scale)
        try:
            return reference.check(out, self.tolerance, least_scale)
        except WrongResult:
            if not with_leeway:
                raise
        if math.isinf(self._leeway):
            return 0.0
        return reference.check(out, self.tolerance + self._leeway / self.reference.scale, least_scale)

    @functools.cached_property
    def _without_close_calls(self) -> Reference:
        if not has_jumps(self._program):
            return self.reference
        judged = close_calls(*self._rerun) <= self.tolerance * self.reference.scale / 4
        return Reference(self.expected.positions, self.expected.values, judged)

    @functools.cached_property
    def _leeway(self) -> float:
        return rounding.leeway(*self._rerun)

    def is_written_and_finite(self) -> bool:
        """Raises WrongResult unless exactly the output was written."""
        out = self.guarded
        if not out.guards_are_intact():
            raise WrongResult("it wrote outside its output")
        if not out.array.size or np.isfinite(out.array.max()):
            return True
        if (unwritten := out.unwritten()).any():
            raise WrongResult(f"it left {unwritten.sum()} outputs unwritten, the first at {first_of(unwritten)}")
        return False


class Case:
    """One call: its arguments, memory for its results, and what those should be."""

    def __init__(
        self,
        program: Program,
        lengths: Lengths,
        inputs: dict[str, Guarded],
        work_limit: float,
        edges: Sequence[int] = (),
    ) -> None:
        self.inputs = inputs
        self.arrays = {name: guarded.array for name, guarded in inputs.items()}
        self.work = float(work_of(program, lengths).sum())
        self.label = ", ".join(f"lengths {reprlib.repr(each.tolist())}" for each in lengths.values())
        expected = (reference_rows(program, self.arrays, work_limit, edges, output=name) for name in program.outputs)
        self._outputs = [Output(program, lengths, self.arrays, rows, work_limit) for rows in expected]
        self.outs = [output.guarded for output in self._outputs]
        self.scales = [output.reference.scale for output in self._outputs]

    def verify(self, usual_scales: Sequence[float]) -> float:
        """The largest error of the results in `outs`, each as a share of its scale. Raises WrongResult."""
        return max(output.verify(scale) for output, scale in zip(self._outputs, usual_scales, strict=True))


class HardCase(Case):
    """Inputs on which float32 itself may miss the bound. A kernel may be as far off as rounding explains."""

    def verify(self, usual_scales: Sequence[float]) -> float:
        """Raises WrongResult. It adds nothing to the error that is reported, which is that on usual inputs."""
        for output in self._outputs:
            output.is_written_and_finite()
            output.compare(0.0, with_leeway=True)
        return 0.0
