"""The parts of a loop nest's text that are alike for every back end."""

from __future__ import annotations

from collections.abc import Iterable

from tuner.lowering.algebra import swap
from tuner.lowering.definitions import read_of
from tuner.lowering.stages import TOTAL, Stage
from tuner.ops.ir import Expr, Read, show

Line = tuple[int, str]
"""A depth, and its text."""


def indented(lines: Iterable[Line]) -> str:
    return "\n".join("  " * depth + text for depth, text in lines)


def term_text(expr: Expr, total: str = "total") -> str:
    return show(swap(expr, TOTAL, Read(total, ())))


def result_text(stage: Stage) -> str:
    return f"{show(read_of(stage.target))} = {term_text(stage.value)}"


def where_text(condition: Expr | None) -> str:
    return f", where {show(condition)}" if condition else ""
