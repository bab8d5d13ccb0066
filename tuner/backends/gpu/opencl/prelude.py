"""The prelude, which maps blocks to the pieces of ragged segments, and a block's use of that map.

It runs on the device, as one block, so offsets that live there are never read back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tuner.backends.codegen.tir import Value, compare, divide_up, position
from tuner.backends.gpu.opencl.builder import Code, call, choose, least, to_words
from tuner.backends.gpu.opencl.nodes import Kernel, Plan
from tuner.backends.gpu.opencl.scope import Scope
from tuner.backends.gpu.opencl.segment import Segment, table_entry
from tuner.backends.gpu.plan import MOST_SORTED
from tuner.ops.ir import SEGMENT

_MOST_THREADS = 128


def emit_prelude(plan: Plan) -> tuple[Code, int]:
    """The kernel, and the words of shared memory that it needs."""
    threads = min(_MOST_THREADS, plan.target.block_threads)
    words = max(MOST_SORTED, 2 * threads)
    code = Code(threads, words)
    if plan.sorts:
        _sort(code, plan)
    for row, table in enumerate(plan.tables, 1):
        _running_sum(code, row, functools.partial(_amount, code, plan, table))
    return code, words


def _sort(code: Code, plan: Plan) -> None:
    """Longest first: a segment's place is the number of segments that come before it."""
    segments, shared = code.scalar("segments"), code.shared
    ranked = code.let(choose(segments <= MOST_SORTED, segments, 0), "ranked")
    with code.loop(code.thread, ranked, code.threads) as number:
        lengths = Segment(code, plan, number).lengths.values()
        cost = functools.reduce(Value.__mul__, ((length + 1).cast("float32") for length in lengths))
        shared[number] = call("bits_of", "uint32", cost)  # positive floats are ordered as their bits are
    code.barrier()
    with code.loop(code.thread, segments, code.threads) as number:
        place = code.registers("place", 1, "int32", choose(ranked > 0, position(0), number))
        with code.loop(0, ranked) as other:
            tied = compare("==", shared[other], shared[number]) & (other < number)
            place[0] = place[0] + ((shared[other] > shared[number]) | tied).cast("int32")
        tables, at = table_entry(code, 0, place[0])
        tables[at] = number.cast("int64")
    code.barrier()


def _in_order(code: Code, plan: Plan, place: Value) -> Value:
    if not plan.sorts:
        return code.let(place, "segment")
    tables, at = table_entry(code, 0, place)
    return code.let(tables[at].cast("int32"), "segment")


def _amount(code: Code, plan: Plan, table: tuple[str, ...] | Kernel, place: Value) -> Value:
    if isinstance(table, Kernel):
        segment = Segment(code, plan, _in_order(code, plan, place))
        return segment.product(segment.pieces(table.sizes))
    segment = Segment(code, plan, place)
    return segment.product([segment.lengths[name] for name in table])


def _running_sum(code: Code, row: int, amount: Callable[[Value], Value]) -> None:
    """Each thread sums a run of segments, learns what the runs before it came to, and writes its run's entries."""
    segments, thread, shared = code.scalar("segments"), code.thread, code.shared
    run = code.let(divide_up(segments, code.threads), "run")
    first, stop = (code.let(least(run * n, segments)) for n in (thread, thread + 1))
    total = code.registers("total", 1, "int64", 0)
    with code.loop(first, stop) as place:
        total[0] = total[0] + amount(place)
    shared[2 * thread], shared[2 * thread + 1] = to_words(total[0])
    code.barrier()
    total[0] = 0
    with code.loop(0, least(thread, segments)) as other:
        total[0] = total[0] + shared[2 * other].cast("int64") + (shared[2 * other + 1].cast("int64") << 32)
    tables, start = table_entry(code, row, 0)
    with code.when(thread < 1):
        tables[start] = 0
    with code.loop(first, stop) as place:
        total[0] = total[0] + amount(place)
        tables[start + place + 1] = total[0]
    code.barrier()


@contextmanager
def own_piece(code: Code, plan: Plan, kernel: Kernel) -> Iterator[Scope]:
    """What is written inside runs only in blocks that have a piece. The host may launch more than there are.

    The scope is at the piece's start.
    """
    block, live = code.block, None
    if kernel in plan.tables:
        tables, start = table_entry(code, 1 + plan.tables.index(kernel), 0)
        live = block.cast("int64") < tables[start + code.scalar("segments")]
    with code.when(live):
        if kernel.group.over_tokens:
            segment, piece = Segment(code, plan, None), block
        elif live is None:
            batch = Segment(code, plan, None)
            each = code.let(batch.product(batch.pieces(kernel.sizes)).cast("int32"), "pieces")
            segment, piece = Segment(code, plan, _in_order(code, plan, block // each)), block % each
        else:
            place = last_at_most(code, lambda at: tables[start + at], block.cast("int64"))
            segment = Segment(code, plan, _in_order(code, plan, place))
            piece = block - tables[start + place].cast("int32")
        firsts = {SEGMENT: position(segment.index)}
        for (index, size), count in reversed([*zip(kernel.sizes, segment.pieces(kernel.sizes), strict=True)]):
            piece, count = code.let(piece, "piece"), code.let(count, "pieces")
            # From the end, since under a causal mask the last rows have the most to do.
            number = count - 1 - piece % count if plan.symbols.dims[index].ragged and plan.sorts else piece % count
            firsts[index], piece = code.let(number * size, "first"), piece // count
        segment.locate(sorted(kernel.group.targets | kernel.group.sources))
        yield Scope(code, segment, firsts)


def last_at_most(code: Code, entry: Callable[[Value], Value], limit: Value) -> Value:
    """Among the segments, of which there must be one."""
    low, high = code.registers("low", 1, "int32", 0), code.registers("high", 1, "int32", code.scalar("segments"))
    with code.as_long_as(high[0] - low[0] > 1):
        middle = code.let((low[0] + high[0]) >> 1, "middle")
        below = code.let(entry(middle) <= limit, "below")
        low[0], high[0] = choose(below, middle, low[0]), choose(below, high[0], middle)
    return code.let(low[0], "place")
