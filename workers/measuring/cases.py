"""The calls that a candidate must get right, with their references. They are kept for as long as the task runs."""

from __future__ import annotations

import functools
import itertools
import math
import reprlib
from collections.abc import Iterator, Sequence

import numpy as np

from ragtune import Workload
from ragtune.runtime.arrays import Array
from tuner.ops import program_of
from tuner.ops.ir import Program
from tuner.ops.reference import reference_rows
from tuner.ops.samples import (
    Lengths,
    Sampler,
    Spread,
    bytes_of,
    dtype_of,
    is_weight,
    sample_inputs,
    shape_of,
    work_of,
)
from workers.measuring.guards import Guarded
from workers.measuring.plan import Plan, plan_for

_PLAN_REFERENCE_WORK = 3e9
"""Multiply-adds of float64 for all of a task's batches together."""
_EDGE_REFERENCE_WORK = 1e8
_KEPT_TILE_CASES = 64
_EDGE_BATCHES: tuple[list[int], ...] = ([], [0, 0, 0], [0, 1, 0, 1], [5, 0])
_COMMON_EDGES = [tile + step for tile in (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512) for step in (0, 1)]
_SPREADS = (Spread(), Spread(positive=True), *(Spread(4.0**-power) for power in range(1, 27)))
_ROUNDING = {"bfloat16": (2.0**-9, 2.0), "int8": (2.0**-7, 2.0)}
"""The relative error of an operand, and how many times over it must fit in the tolerance."""
_FLOAT32_ROUNDING = (2.0**-24, 100.0)
_FEW_OUTPUTS = 64
_NUDGE = 2.0**-6
"""Far more than rounding, so that a few rows show a steep step that rounding would hit only once in thousands."""


class WrongResult(Exception):
    pass


class Case:
    """One call: its arguments, memory for its result, and what that should be."""

    def __init__(
        self, program: Program, lengths: Lengths, inputs: dict[str, Guarded], work_limit: float, edges: Sequence[int]
    ) -> None:
        self.inputs, self._program = inputs, program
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
        if not self.out.guards_are_intact():
            raise WrongResult("it wrote outside its output")
        # One fast scan finds both unwritten elements and NaNs in rows that the reference skips.
        if out.size and not np.isfinite(out.max()):
            if (unwritten := self.out.unwritten()).any():
                raise WrongResult(f"it left {unwritten.sum()} outputs unwritten, the first at {_first(unwritten)}")
            if self._all_finite:
                raise WrongResult(f"out{_first(~np.isfinite(out))} is not finite")
        expected = self._expected
        with np.errstate(invalid="ignore"):
            difference = np.abs(out[expected.positions] - expected.values)
        if not self._all_finite:
            difference[~self._finite] = 0
        error = float(difference.max(initial=0)) / max(self.scale, usual_scale / 10 if out.size < _FEW_OUTPUTS else 0)
        if not error <= self._program.tolerance:
            row, *rest = np.unravel_index(difference.argmax(), difference.shape)
            place = (int(expected.positions[row]), *map(int, rest))
            problem = f"out{list(place)} is {out[place]:.6g} where the reference has {expected.values[row, *rest]:.6g}"
            if math.isfinite(error):
                problem += f": {error:.1e} of the output's scale, and {self._program.tolerance:.0e} is allowed"
            raise WrongResult(problem)
        return error


class Cases:
    def __init__(self, workload: Workload, memory_bytes: int, brief: bool = False) -> None:
        self.workload, self.brief, self._memory_bytes = workload, brief, memory_bytes
        self.program = program_of(workload.operator)
        self._sampler = Sampler(self.program, _well_conditioned_spread(self.program))
        self._weights: dict[int, Guarded] = {}
        self._planned: dict[bool, list[tuple[int, Case]]] = {}
        self._tile_case = functools.lru_cache(maxsize=_KEPT_TILE_CASES)(self._make_tile_case)

    def plan(self, held_out: bool) -> Plan:
        return plan_for(self.workload, held_out, self._memory_bytes, self.brief)

    def planned(self, held_out: bool) -> list[tuple[int, Case]]:
        """The batches to time, each with its batch size."""
        if held_out not in self._planned:
            batches = self.plan(held_out).batches
            limit = _PLAN_REFERENCE_WORK / len(batches)
            self._planned.clear()  # The plan counts on memory for one set.
            self._planned[held_out] = [
                (size, self._case(lengths, 2 * number + held_out, limit, _COMMON_EDGES))
                for number, (size, lengths) in enumerate(batches)
            ]
        return self._planned[held_out]

    def any_planned(self) -> list[tuple[int, Case]]:
        """Whichever set is at hand, for a check that times nothing."""
        return self.planned(next(iter(self._planned), False))

    def edges(self, tile_lengths: Sequence[int]) -> list[Case]:
        """Empty and tiny batches, one with a NaN, and lengths around the schedule's tiles."""
        return [*self._fixed_cases, *filter(None, map(self._tile_case, sorted(set(tile_lengths))))]

    @functools.cached_property
    def _fixed_cases(self) -> list[Case]:
        batches = [batch for lengths in _EDGE_BATCHES for batch in _batches(self.program, lengths)]
        cases = [self._case(batch, 0, _EDGE_REFERENCE_WORK, ()) for batch in batches]
        return [*cases, self._case(next(_batches(self.program, [7, 3, 2])), 0, math.inf, (), with_nan=True)]

    def _make_tile_case(self, length: int) -> Case | None:
        """A batch of its own, since a kernel may tile the batch's rows as well as a segment's."""
        program, batch = self.program, next(_batches(self.program, [length]))
        tensors = [tensor for tensor in (*program.inputs, program.result) if not is_weight(program, tensor)]
        if sum(bytes_of(program, tensor, batch) for tensor in tensors) > self._memory_bytes / _KEPT_TILE_CASES:
            return None
        return self._case(batch, length, _EDGE_REFERENCE_WORK, _COMMON_EDGES)

    def _case(self, lengths: Lengths, seed: int, limit: float, edges: Sequence[int], with_nan: bool = False) -> Case:
        program, arrays = self.program, self._sampler.inputs(lengths, seed)
        inputs = {}
        for tensor in program.inputs:
            array = arrays.pop(tensor.name)
            if is_weight(program, tensor) and not tensor.index_into:
                # The sampler keeps each weight alive, so its id stays its own.
                if id(array) not in self._weights:
                    self._weights[id(array)] = Guarded.holding(array)
                inputs[tensor.name] = self._weights[id(array)]
                continue
            if with_nan and program.layout(tensor) == "packed" and not tensor.index_into:
                array[5:6] = np.nan  # It must reach no row that the reference keeps clean.
            inputs[tensor.name] = Guarded.holding(array)
        inputs.update({name: Guarded.holding(offsets) for name, offsets in arrays.items()})
        case = Case(program, lengths, inputs, limit, edges)
        case.label += " with a NaN in row 5" if with_nan else ""
        return case


def _batches(program: Program, lengths: Sequence[int]) -> Iterator[Lengths]:
    """These lengths, in as many batches as an operator with a fixed batch size needs."""
    size = program.segments
    parts = [lengths[start : start + size] for start in range(0, max(len(lengths), 1), size)] if size else [lengths]
    for part in parts:
        padded = np.array([*part, *itertools.repeat(0, (size or 0) - len(part))], np.int64)
        yield {name: np.roll(padded, shift) for shift, name in enumerate(program.offsets)}


def _well_conditioned_spread(program: Program) -> Spread:
    """Inputs on which rounding alone stays far inside the tolerance, so that a right kernel passes.

    Attention with a large `scale`, for one, magnifies the last bit of a score beyond it on unit inputs.
    """
    lengths, rng = next(_batches(program, [96])), np.random.default_rng(0)
    rounding, margin = _ROUNDING.get(program.precision, _FLOAT32_ROUNDING)
    for spread in _SPREADS:
        arrays = sample_inputs(program, lengths, 0, spread)
        exact = reference_rows(program, arrays, _EDGE_REFERENCE_WORK).values
        for tensor in program.inputs:
            if not tensor.index_into and not is_weight(program, tensor):
                arrays[tensor.name] = arrays[tensor.name] * rng.normal(1, _NUDGE, arrays[tensor.name].shape)
        if np.isfinite(exact).all():
            moved = np.abs(reference_rows(program, arrays, _EDGE_REFERENCE_WORK).values - exact).max(initial=0)
            if moved * rounding / _NUDGE <= np.abs(exact).max(initial=0) * program.tolerance / margin:
                return spread
    return _SPREADS[0]


def _first(found: Array) -> list[int]:
    return [int(at) for at in np.unravel_index(found.argmax(), found.shape)]
