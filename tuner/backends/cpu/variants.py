"""The best algorithm depends on a segment's lengths. A schedule's thresholds give each range of them its own nest."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ragtune.operators import Operator
from tuner import portfolio
from tuner.backends.cpu.schedule import NestSchedule, nest_of
from tuner.backends.knobs import read_knobs
from tuner.lowering.guards import Guard, LengthRange, describe_guard, narrowed
from tuner.lowering.nest import Nest
from tuner.lowering.products import is_weights
from tuner.lowering.stages import Contraction, Loops, SoftmaxContraction
from tuner.ops import program_of
from tuner.rewrites import RULES
from tuner.rewrites.rule import Algorithm

PRODUCT_KNOB = "product."
_MORE_ROWS = 19
Knobs = Mapping[str, Any]


@dataclass(frozen=True)
class Choice:
    guard: Guard
    nest: Nest
    knobs: Knobs
    short_knobs: Knobs | None
    """Of a portfolio whose sides differ only within a piece of work."""

    @property
    def is_short(self) -> bool:
        """Whether this is the short side of a portfolio of algorithms."""
        return bool(self.knobs.get("is_short"))

    @property
    def least_lengths(self) -> dict[str, int]:
        """Of a segment that it computes, and that has several blocks if it has any."""
        program, lengths = self.nest.symbols.program, {}
        for name in program.offsets:
            ranges = [each for each in self.guard if name in each.offsets]
            blocks = [2 * dim.block for dim in self.nest.symbols.dims.values() if dim.block and dim.offsets == name]
            least = max([0, *blocks, *(each.low for each in ranges)]) + _MORE_ROWS
            lengths[name] = min([least, *(each.high - 1 for each in ranges if each.high)])
        return lengths


@dataclass(frozen=True)
class _Threshold:
    offsets: tuple[str, ...]
    length: int
    below: Knobs
    """The knobs that differ for shorter segments."""


def choices_of(operator: Operator, schedule: Knobs) -> list[Choice]:
    """The one for the longest segments comes first."""
    knobs, short = portfolio.long_side(schedule), None
    program = program_of(operator)
    rows = few_rows_offsets(operator)
    long = tuple(name for name in program.offsets if name != rows) or program.offsets
    thresholds = []
    if portfolio.is_portfolio(schedule):
        short = portfolio.short_side(schedule)
        if _nest_schedule(short) != _nest_schedule(knobs):
            changes, short = {name: short[name] for name in short if short[name] != knobs.get(name)}, None
            thresholds.append(_Threshold(long, int(schedule[portfolio.THRESHOLD]), changes | {"is_short": True}))
    if rows and (few := int(knobs.get("few_rows", 0))):
        # Many rows are work enough to share, so only a segment with few is split.
        thresholds.insert(0, _Threshold((rows,), few, {"short": frozenset({rows}), "splits": True}))
    knobs["splits"] = rows is None
    if length := int(knobs.get("reorder_from", 0)):
        thresholds.append(_Threshold(program.offsets, length, {"length": length // 4}))
    if length := int(knobs.get("split_from", 0)):
        thresholds.append(_Threshold(_split_offsets(operator, long), length, {"split_block": 0}))
    if spans_segments(operator, knobs):
        thresholds = []
    choices = []
    for guard, own in _ranges(operator, (), knobs, thresholds):
        nest_schedule = _nest_schedule(own)
        if guard:  # One loop over all tokens would take in the other variants' segments.
            nest_schedule = replace(nest_schedule, fuse_tokens=False)
        choices.append(Choice(guard, nest_of(operator, nest_schedule), own, short))
    return choices


def spans_segments(operator: Operator, knobs: Knobs) -> bool:
    """Whether some stage needs all the batch's segments, which must then have one algorithm."""
    routed = knobs.get("route") and nest_of(operator, NestSchedule(Algorithm(route=True))).symbols.routes
    return bool(routed) or any(tensor.batch_wide for tensor in program_of(operator).tensors)


def _ranges(
    operator: Operator, guard: Guard, knobs: Knobs, thresholds: Sequence[_Threshold]
) -> list[tuple[Guard, Knobs]]:
    """A threshold whose two sides have the same stages divides nothing."""
    if not thresholds:
        return [(guard, knobs)]
    first, *rest = thresholds
    above = narrowed(guard, LengthRange(first.offsets, low=first.length))
    below = narrowed(guard, LengthRange(first.offsets, high=first.length))
    sides = knobs, {**knobs, **first.below}
    if above is None or below is None:
        return _ranges(operator, guard, sides[above is None], rest)
    long, short = (_ranges(operator, guard, side, rest) for side in sides)
    if _stages(operator, long) == _stages(operator, short):
        return long
    return _ranges(operator, above, sides[0], rest) + _ranges(operator, below, sides[1], rest)


def _stages(operator: Operator, ranges: Sequence[tuple[Guard, Knobs]]) -> object:
    return [(guard, nest_of(operator, _nest_schedule(knobs)).launches) for guard, knobs in ranges]


def _nest_schedule(knobs: Knobs) -> NestSchedule:
    products = [(name.removeprefix(PRODUCT_KNOB), knobs[name]) for name in knobs if name.startswith(PRODUCT_KNOB)]
    chosen = tuple(sorted(pair for pair in products if pair[1] != "auto"))
    algorithm = read_knobs(Algorithm, knobs if knobs.get("splits", True) else {**knobs, "split_block": 0})
    return read_knobs(NestSchedule, {**knobs, "algorithm": algorithm, "products": chosen})


@functools.lru_cache(maxsize=256)
def few_rows_offsets(operator: Operator) -> str | None:
    """The offsets of a stage's rows, if they can be few while what each of them reads stays large."""
    nest = nest_of(operator, NestSchedule(Algorithm(hoist=True, expand=True, unroll_sums=4)))
    for stage in nest.stages:
        if isinstance(stage, SoftmaxContraction):
            indices = [stage.queries.index, stage.keys.index]
        elif isinstance(stage, Contraction) and not is_weights(nest.symbols, stage.columns):
            indices = [stage.rows.index, stage.columns.index, stage.columns.depth]
        elif isinstance(stage, Loops) and stage.reduced and nest.symbols.dims[stage.reduced[0]].ragged:
            indices = [
                next((n for n in stage.target.dims if nest.symbols.dims[n].ragged), *stage.reduced),
                *stage.reduced,
            ]
        else:
            continue
        own, *others = (nest.symbols.dims[name].offsets for name in indices)
        if own and own not in others:
            return own
    return None


@functools.lru_cache(maxsize=256)
def _split_offsets(operator: Operator, usual: tuple[str, ...]) -> tuple[str, ...]:
    """Of the first reduction that can be split."""
    short = frozenset(filter(None, [few_rows_offsets(operator)]))
    dims = nest_of(operator, NestSchedule(Algorithm(split_block=2), short)).symbols.dims.values()
    return next(((dim.offsets,) for dim in dims if dim.block and dim.offsets), usual[-1:])


def describe_rewrites(choices: Sequence[Choice]) -> list[str]:
    lines = []
    for rule in RULES:
        applied = [[name for each, name in choice.nest.symbols.rewrites if each == rule.name] for choice in choices]
        if any(applied):
            names = ", ".join(dict.fromkeys(name for each in applied for name in each))
            guards = [describe_guard(choice.guard) for choice, each in zip(choices, applied, strict=True) if each]
            where = "" if all(applied) else f", {' or '.join(guards)}"
            lines.append(f"{rule.name} in {names}{where}: {rule.summary}")
    return lines
