"""The prelude, which orders segments and sums their areas and pieces.

It runs on the device, as one block, so offsets that live there are never read back.
"""

from __future__ import annotations

import functools

from tuner.backends.gpu.cuda.builder import Code
from tuner.backends.gpu.cuda.nodes import Kernel, Plan
from tuner.backends.gpu.cuda.pieces import in_order, ragged_sizes
from tuner.backends.gpu.cuda.scope import Segment
from tuner.backends.gpu.cuda.values import Value, arange, compare, least, position, select
from tuner.backends.gpu.plan import MOST_SORTED

PRELUDE_WARPS = 8
_SORTED_AT_ONCE, _SUMMED_AT_ONCE = 128, 512


def emit_prelude(code: Code, plan: Plan) -> None:
    batch, segments, tables = Segment(code, plan, None), code.scalar("segments"), code.memory("tables", "", "int64")
    if plan.sorts:
        _sort(code, plan)
    for row, table in enumerate(plan.tables, 1):
        start, total = code.let((segments + 1) * row, "start"), code.variable("total", position(0, "int64"))
        tables.store(total, start)
        with code.loop(0, segments, _SUMMED_AT_ONCE) as first:
            places = code.let(first + arange(_SUMMED_AT_ONCE), "places")
            amounts = select(places < segments, _amount(batch, plan, table, least(places, segments - 1)), 0)
            amounts = code.let(amounts, "amounts")
            sums = Value(f"tl.cumsum({amounts.text}, 0)", "int64", amounts.shape)
            tables.store(total + sums, start + 1, places, mask=places < segments)
            code.assign(total, total + amounts.reduced("sum"))


def _amount(batch: Segment, plan: Plan, table: tuple[str, ...] | Kernel, places: Value) -> Value:
    if isinstance(table, Kernel):
        segment = Segment(batch.code, plan, in_order(batch, places))
        return segment.product(segment.pieces(ragged_sizes(plan, table)))
    segment = Segment(batch.code, plan, places)
    return segment.product([segment.lengths[name] for name in table])


def before_each(keys: Value, numbers: Value, others: Value, their_numbers: Value) -> Value:
    """For each key, how many of the others are smaller, or are equal and earlier."""
    mine, theirs = keys.along(0, 2), others.along(1, 2)
    tied = compare("==", theirs, mine) & (their_numbers.along(1, 2) < numbers.along(0, 2))
    return ((theirs < mine) | tied).cast("int32").reduced("sum", 1)


def _sort(code: Code, plan: Plan) -> None:
    """Longest first: a segment's place is the number of segments that come before it."""
    segments = code.scalar("segments")

    def keyed(first: Value) -> tuple[Value, Value]:
        numbers = code.let(first + arange(_SORTED_AT_ONCE), "numbers")
        lengths = Segment(code, plan, least(numbers, segments - 1)).lengths.values()
        cost = functools.reduce(Value.__mul__, ((length + 1).cast("float32") for length in lengths))
        return code.let(select(numbers < segments, cost * -1.0, 0.0), "keys"), numbers

    ranked = code.let(select(segments <= MOST_SORTED, segments, 0), "ranked")
    with code.loop(0, segments, _SORTED_AT_ONCE) as first:
        keys, numbers = keyed(first)
        places = code.variable("places", select(ranked > 0, 0, numbers))
        with code.loop(0, ranked, _SORTED_AT_ONCE) as other:
            code.assign(places, places + before_each(keys, numbers, *keyed(other)))
        code.memory("tables", "", "int64").store(numbers, places, mask=numbers < segments)
    code.barrier()
