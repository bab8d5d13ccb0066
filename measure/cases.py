"""The calls that a candidate must get right, with their references. They are kept for as long as the task runs."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from measure.case import Case, HardCase
from measure.guards import Guarded
from measure.plan import BatchPlan, plan_for
from ragtune import Workload
from ragtune.runtime.arrays import Array
from tuner.ops import program_of
from tuner.ops.hard_values import hard_inputs
from tuner.ops.ir import Apply, Program, Rank
from tuner.ops.reference import reference_rows
from tuner.ops.samples import (
    Lengths,
    Sampler,
    Spread,
    elements,
    is_weight,
    sample_inputs,
    total_bytes,
    with_small_tables,
    work_of,
)

_PLAN_REFERENCE_WORK = 3e9
"""Multiply-adds of float64 for all of a task's batches together."""
_EDGE_REFERENCE_WORK = 1e8
_HARD_REFERENCE_WORK = 3e7
_HARD_LENGTHS = [19, 3, 4]
_MOST_EMULATED_WORK = 2e6
"""For each hard case. There are about ten, and qemu is slow."""
_KEPT_TILE_CASES = 64
_KEPT_REWRITES = 6
_LONGEST_PAIR = 1025
_EDGE_BATCHES: tuple[list[int], ...] = ([], [0, 0, 0], [0, 1, 0, 1], [5, 0])
_COMMON_EDGES = [tile + step for tile in (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512) for step in (0, 1)]
_SPREADS = (Spread(), Spread(positive=True), *(Spread(4.0**-power) for power in range(1, 27)))
_ROUNDING = {"bfloat16": (2.0**-9, 2.0), "int8": (2.0**-7, 2.0)}
"""The relative error of an operand, and how many times over it must fit in the tolerance."""
_FLOAT32_ROUNDING = (2.0**-24, 100.0)
_NUDGE = 2.0**-6
"""Far more than rounding, so that a few rows show a steep step that rounding would hit only once in thousands."""


class Cases:
    def __init__(self, workload: Workload, memory_bytes: int, brief: bool = False, thins: bool = True) -> None:
        self.workload, self.brief, self._memory_bytes, self._thins = workload, brief, memory_bytes, thins
        self.program = program_of(workload.operator)
        self._small = with_small_tables(self.program)
        self._sampler = Sampler(self.program, _well_conditioned_spread(self._small), workload.shapes.indices)
        self._weights: dict[int, Guarded] = {}
        self._planned: dict[bool, list[tuple[int, Case]]] = {}
        self._tile_cases = functools.lru_cache(maxsize=_KEPT_TILE_CASES)(self._make_tile_cases)
        self._rewrite_cases = functools.lru_cache(maxsize=_KEPT_REWRITES)(self._make_rewrite_cases)

    def plan(self, held_out: bool) -> BatchPlan:
        return plan_for(self.workload, held_out, self._memory_bytes, self.brief, self._thins)

    def planned(self, held_out: bool) -> list[tuple[int, Case]]:
        """The batches to time, each with its batch size."""
        if held_out not in self._planned:
            batches = self.plan(held_out).batches
            limit = _PLAN_REFERENCE_WORK / len(batches)
            self._planned.clear()  # The plan counts on memory for one set.
            self._planned[held_out] = [
                (size, self._timed_case(lengths, 2 * number + held_out, limit))
                for number, (size, lengths) in enumerate(batches)
            ]
        return self._planned[held_out]

    def any_planned(self) -> list[tuple[int, Case]]:
        """Whichever set is at hand, for a check that times nothing."""
        return self.planned(next(iter(self._planned), False))

    def edges(self, tile_lengths: Sequence[int], rewritten: Sequence[Mapping[str, int]] = ()) -> list[Case]:
        """Empty and tiny batches, one with a NaN, lengths around the schedule's tiles, and hard values.

        The NaN and the hard values also go through each `rewritten` segment, which may be long.
        """
        around_tiles = [case for length in sorted(set(tile_lengths)) for case in self._tile_cases(length)]
        rewrites = [case for lengths in rewritten for case in self._rewrite_cases(tuple(lengths.items()))]
        return [*self._fixed_cases, *around_tiles, *self._usual_hard_cases, *rewrites]

    @functools.cached_property
    def _fixed_cases(self) -> list[Case]:
        batches = [batch for lengths in _EDGE_BATCHES for batch in _batches(self.program, lengths)]
        short = next(_batches(self.program, [7, 3, 2]))
        return [*(self._edge_case(batch, 0, ()) for batch in batches), self._nan_case(short, math.inf)]

    def _nan_case(self, lengths: Lengths, work_limit: float) -> Case:
        """The NaN must reach no row that the reference keeps clean."""
        program = self._small
        arrays = self._sampler.inputs(lengths, 0, small_tables=True)
        for tensor in program.inputs:
            if program.layout(tensor) == "packed" and not tensor.is_integer:
                arrays[tensor.name][5:6] = np.nan
        kind = Case if work_limit == math.inf else HardCase  # A sample of the rows may miss those that the NaN reaches.
        case = kind(program, lengths, self._guarded(arrays), work_limit)
        case.label += " with a NaN in row 5"
        return case

    @functools.cached_property
    def _usual_hard_cases(self) -> list[Case]:
        return self._hard_cases(next(_batches(self.program, _HARD_LENGTHS)))

    def _make_rewrite_cases(self, segment: tuple[tuple[str, int], ...]) -> list[Case]:
        others = [0] * ((self.program.segments or 1) - 1)
        lengths = {name: np.array([length, *others]) for name, length in segment}
        hard = self._hard_cases(lengths)
        return [self._nan_case(lengths, _HARD_REFERENCE_WORK), *hard] if hard else []

    def _hard_cases(self, lengths: Lengths) -> list[Case]:
        program = self._small
        if not self._has_room(lengths) or (self.brief and work_of(program, lengths).sum() > _MOST_EMULATED_WORK):
            return []
        noise, cases = self._sampler.inputs(lengths, 0, small_tables=True), list[Case]()
        usual = self._guarded(noise)
        for words, changed in hard_inputs(program, noise):
            inputs = usual | {name: Guarded.holding(values) for name, values in changed.items()}
            cases.append(HardCase(program, lengths, inputs, _HARD_REFERENCE_WORK))
            cases[-1].label += f" with {words}"
        return cases

    def _make_tile_cases(self, length: int) -> list[Case]:
        """A batch of its own, since a kernel may tile the batch's rows as well as a segment's.

        With several offsets, the length also meets a short one, for which the kernel may have another algorithm.
        Such a pair may give one long sum that cancels, so it is judged as hard values are.
        """
        others = [1] * (len(self.program.offsets) - 1)
        given: list[tuple[list[int], type[Case]]] = []
        if length <= _LONGEST_PAIR or not others:
            given.append(([length], Case))
        if others:
            given.append(([length, *others], HardCase))
        batches = ((next(_batches(self.program, lengths)), kind) for lengths, kind in given)
        return [self._edge_case(batch, length, _COMMON_EDGES, kind) for batch, kind in batches if self._has_room(batch)]

    def _has_room(self, batch: Lengths) -> bool:
        program = self._small
        empty = {name: np.zeros_like(lengths) for name, lengths in batch.items()}
        return total_bytes(program, batch) - total_bytes(program, empty) <= self._memory_bytes / _KEPT_TILE_CASES

    def _edge_case(self, lengths: Lengths, seed: int, edges: Sequence[int], kind: type[Case] = Case) -> Case:
        inputs = self._guarded(self._sampler.inputs(lengths, seed, small_tables=True))
        return kind(self._small, lengths, inputs, _EDGE_REFERENCE_WORK, edges)

    def _timed_case(self, lengths: Lengths, seed: int, limit: float) -> Case:
        return Case(self.program, lengths, self._guarded(self._sampler.inputs(lengths, seed)), limit, _COMMON_EDGES)

    def _guarded(self, arrays: dict[str, Array]) -> dict[str, Guarded]:
        """Cases share their weights."""
        weights = {each.name for each in self.program.inputs if is_weight(self.program, each) and not each.index_into}
        for array in (arrays[name] for name in weights):
            if id(array) not in self._weights:  # The sampler keeps each weight alive, so its id stays its own.
                self._weights[id(array)] = Guarded.holding(array)
        return {
            name: self._weights[id(array)] if name in weights else Guarded.holding(array)
            for name, array in arrays.items()
        }


def _batches(program: Program, lengths: Sequence[int]) -> Iterator[Lengths]:
    """These lengths, in as many batches as an operator with a fixed batch size needs."""
    size = program.segments
    parts = [lengths[start : start + size] for start in range(0, max(len(lengths), 1), size)] if size else [lengths]
    for part in parts:
        padded = np.array([*part, *itertools.repeat(0, (size or 0) - len(part))], np.int64)
        batch = {name: np.roll(padded, shift) for shift, name in enumerate(program.offsets)}
        for tensor in program.inputs:  # Indices need something to point at.
            if tensor.index_into and (into := program.dims[tensor.index_into].offsets):
                batch[into] = np.maximum(batch[into], elements(program, tensor.dims, batch) > 0)
        yield batch


def _well_conditioned_spread(program: Program) -> Spread:
    """Inputs on which rounding alone stays far inside the tolerance, so that a right kernel passes.

    Attention with a large `scale`, for one, magnifies the last bit of a score beyond it on unit inputs.
    """
    lengths, rng = next(_batches(program, [96])), np.random.default_rng(0)
    rounding, margin = _ROUNDING.get(program.precision, _FLOAT32_ROUNDING)
    floats = [result.name for result in program.results if not result.is_integer]
    if not floats:
        return _SPREADS[0]
    # At any width, a nudge takes some terms over a jump.
    jumps = any(isinstance(n, Rank) or (isinstance(n, Apply) and n.op in ("int", "floor")) for n in program.nodes())

    def values(arrays: Mapping[str, Array]) -> Array:
        return reference_rows(program, arrays, _EDGE_REFERENCE_WORK, output=floats[0]).values

    for spread in _SPREADS:
        arrays = sample_inputs(program, lengths, 0, spread)
        exact = values(arrays)
        for tensor in program.inputs:
            if not tensor.is_integer and not is_weight(program, tensor):
                arrays[tensor.name] = arrays[tensor.name] * rng.normal(1, _NUDGE, arrays[tensor.name].shape)
        if np.isfinite(exact).all():
            moves = np.abs(values(arrays) - exact)
            moved = np.median(moves) if jumps and moves.size else moves.max(initial=0)
            if moved * rounding / _NUDGE <= np.abs(exact).max(initial=0) * program.tolerance / margin:
                return spread
    return _SPREADS[0]
