"""Which steps of a reduction a condition leaves, for a block of rows. This is how masked blocks are skipped."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tuner.lowering.algebra import (
    Interval,
    coefficient,
    constant_of,
    interval,
    is_index_arithmetic,
    join,
    make,
    parts,
    substitute,
)
from tuner.ops.ir import Apply, Expr, Index, Number, free_indices

FIRST_ROW, LAST_ROW, START, STOP = (Index(f"@{name}") for name in ("first_row", "last_row", "start", "stop"))
_TRUE, _FALSE = make("<", 0, 1), make("<", 1, 0)


@dataclass(frozen=True)
class Band:
    """Expressions in FIRST_ROW, LAST_ROW and the steps on offer, START up to STOP. They may be out of order.

    No row has a term outside start..stop. Every row has every term in core_start..core_stop.
    """

    start: Expr
    core_start: Expr
    core_stop: Expr
    stop: Expr


@functools.lru_cache(maxsize=1024)
def band_of(condition: Expr, step: str, row: str | None) -> Band:
    rows: dict[str, Interval] = {row: (FIRST_ROW, LAST_ROW)} if row else {}
    lows: list[Interval] = [(START, START)]
    highs: list[Interval] = [(STOP, STOP)]
    others = []
    for part in parts("and", condition):
        limits = list(_limits(part, step, rows))
        if not limits or None in limits:
            others.append(part)
            continue
        for is_high, bounds in filter(None, limits):
            if is_high:
                highs.append(bounds)
            else:
                lows.append(bounds)
    start, core_start = (join("maximum", side) for side in zip(*lows, strict=True))
    core_stop, stop = (join("minimum", side) for side in zip(*highs, strict=True))
    if others:
        possible, certain = _may_and_must(join("and", others), rows | {step: (START, make("-", STOP, 1))})
        stop, core_stop = make("where", possible, stop, START), make("where", certain, core_stop, START)
    return Band(start, core_start, core_stop, stop)


def may_hold(condition: Expr, box: Mapping[str, Interval]) -> Expr:
    """A condition without these indices, which is false only if the given one is for all their values in the box."""
    return _may_and_must(condition, box)[0]


@dataclass(frozen=True)
class Window:
    """The steps from `row + first` to `row + last`, inclusive. A side that is None is open."""

    row: str
    first: Expr | None
    last: Expr | None

    @property
    def width(self) -> int | None:
        """None if a side is open, or the width is not a constant."""
        return constant_of(make("+", make("-", self.last, self.first), 1)) if self.first and self.last else None


def window_of(condition: Expr, step: str) -> Window | None:
    """The condition as a window that moves a step with each step of one other index, if it is no more than that."""
    rows = free_indices(condition) - {step}
    if len(rows) != 1 or not is_index_arithmetic(condition):
        return None
    (row,), firsts, lasts = rows, list[Expr](), list[Expr]()
    for part in parts("and", condition):
        if not (excesses := _excesses(part)):
            return None
        for excess in excesses:
            rest = substitute(excess, {step: Number(0), row: Number(0)})
            match coefficient(excess, step), coefficient(excess, row):
                case 1, -1:
                    lasts.append(make("neg", rest))
                case -1, 1:
                    firsts.append(rest)
                case _:
                    return None
    return Window(row, join("maximum", firsts) if firsts else None, join("minimum", lasts) if lasts else None)


def _limits(test: Expr, step: str, rows: Mapping[str, Interval]) -> Iterator[tuple[bool, Interval] | None]:
    """Solve for the step: an exclusive upper limit (True) or a lower one for each inequality, or None."""
    for excess in _excesses(test):
        slope, rest = coefficient(excess, step), substitute(excess, {step: Number(0)})
        if not slope:
            yield None
            continue
        if slope > 0:
            limit = make("+", make("//", make("neg", rest), slope), 1)
        else:
            limit = make("//", make("+", rest, -slope - 1), -slope)
        bounds = interval(limit, rows)
        yield (slope > 0, bounds) if bounds else None


def _excesses(test: Expr) -> list[Expr]:
    """Terms that are all at most 0 exactly when the comparison holds. Empty if there are none."""
    match test:
        case Apply(op=">" | ">=", args=(left, right)):
            return _excesses(Apply(test.op.replace(">", "<"), (right, left)))
        case Apply(op="<" | "<=", args=(Apply(op="abs", args=(inner,)), right)):
            return [term for side in (inner, make("neg", inner)) for term in _excesses(Apply(test.op, (side, right)))]
        case Apply(op="<" | "<=", args=(left, right)):
            return [make("+", make("-", left, right), int(test.op == "<"))]
        case Apply(op="==", args=(left, right)):
            return [make("-", left, right), make("-", right, left)]
    return []


def _may_and_must(test: Expr, box: Mapping[str, Interval]) -> tuple[Expr, Expr]:
    """Whether the test may hold somewhere in the box, and whether it surely holds everywhere."""
    match test:
        case Apply(op="and" | "or"):
            possible, certain = zip(*(_may_and_must(arg, box) for arg in test.args), strict=True)
            return join(test.op, possible), join(test.op, certain)
        case Apply(op="not" | "!="):
            may, must = _may_and_must(test.args[0] if test.op == "not" else Apply("==", test.args), box)
            return make("not", must), make("not", may)
    found = [interval(excess, box) for excess in _excesses(test)]
    if None in found:
        return _TRUE, _FALSE
    lows, highs = zip(*filter(None, found), strict=True)
    return make("<=", join("maximum", lows), 0), make("<=", join("maximum", highs), 0)
