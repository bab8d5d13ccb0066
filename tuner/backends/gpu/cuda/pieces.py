"""How a block finds its piece.

Pieces form a table. A row, here a slot, is a piece of the ragged indices of some segment. Across it are the pieces of
the other indices, which every segment has alike.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tuner.backends.gpu.cuda.builder import Code
from tuner.backends.gpu.cuda.nodes import WARP, Kernel, Plan
from tuner.backends.gpu.cuda.scope import Scope, Segment
from tuner.backends.gpu.cuda.values import Int, Value, arange, greatest, least, position
from tuner.lowering.tiles import Loop, find
from tuner.ops.ir import SEGMENT

Sizes = Sequence[tuple[str, int]]


def ragged_sizes(plan: Plan, kernel: Kernel) -> Sizes:
    return [(index, size) for index, size in kernel.sizes if plan.symbols.dims[index].ragged]


def in_order(batch: Segment, place: Value) -> Value:
    return batch.code.let(batch.table(0, place).cast("int32") if batch.plan.sorts else place, "segment")


@contextmanager
def own_pieces(code: Code, plan: Plan, kernel: Kernel) -> Iterator[Scope]:
    """What is written inside runs for each piece that the block has. The scope is at the piece's start."""
    batch, ragged, segments = Segment(code, plan, None), ragged_sizes(plan, kernel), code.scalar("segments")
    fixed = [each for each in kernel.sizes if each not in ragged]
    row = 1 + plan.tables.index(kernel) if kernel in plan.tables else None
    if kernel.group.over_tokens:
        slots = _count(batch, ragged)
    elif kernel.spaced:
        ((index, size),) = ragged
        slots = code.let(position(batch.extent(index)) // size + segments, "slots")
    else:
        slots = segments if row is None else code.let(batch.table(row, segments).cast("int32"), "slots")
    across = _count(batch, fixed)
    with ExitStack() as inside:
        if kernel.resident:
            piece = inside.enter_context(code.loop(code.block, slots * across, code.blocks))
        else:
            piece = code.let(code.block, "piece")
            inside.enter_context(code.when(None if row is None else piece < slots * across))
        slot, rest = _in_groups(code, piece, slots, across, kernel.group_rows)
        if kernel.group.over_tokens:
            segment = batch
        elif kernel.spaced:
            name = str(plan.symbols.dims[index].offsets)
            number = _last_at_most(code, lambda at: batch.offset(name, at) // size + at, slot)
            segment = Segment(code, plan, number)
            slot = code.let(slot - (position(segment.starts[name]) // size + number), "own")
            inside.enter_context(code.when((slot >= 0) & (slot < _count(segment, ragged))))
        elif row is None:
            segment = Segment(code, plan, slot if kernel.packs else in_order(batch, slot))
        else:
            place = _last_at_most(code, lambda at: batch.table(row, at), slot)
            segment = Segment(code, plan, in_order(batch, place))
            slot = code.let(slot - batch.table(row, place).cast("int32"), "own")
        if ragged and any(loop.condition for loop in find(kernel.body, Loop)):
            slot = _count(segment, ragged) - 1 - slot  # Under a causal mask the last rows have the most to do.
        segment.locate(sorted(kernel.group.targets | kernel.group.sources))
        firsts = _firsts(segment, ragged, slot) | _firsts(segment, fixed, rest)
        yield Scope(segment).at({SEGMENT: segment.index, **firsts})


def _count(segment: Segment, sizes: Sizes) -> Value:
    count = position(1)
    for pieces in segment.pieces(sizes):
        count = count * pieces
    return segment.code.let(count, "pieces")


def _in_groups(code: Code, piece: Value, slots: Value, across: Value, group: int) -> tuple[Value, Value]:
    """The slot, and the place across it. Neighbouring pieces go down a group of slots first."""
    if group == 1:
        return code.let(piece // across, "slot"), piece % across
    first, within = code.let(piece // (across * group) * group), code.let(piece % (across * group))
    height = code.let(least(slots - first, group))
    return code.let(first + within % height, "slot"), within // height


def _firsts(segment: Segment, sizes: Sizes, number: Value) -> dict[str, Int]:
    firsts: dict[str, Int] = {}
    moving = [(each, count) for each, count in zip(sizes, segment.pieces(sizes), strict=True) if count != 1]
    for (index, size), count in reversed(moving[1:]):
        number = segment.code.let(number)
        firsts[index], number = number % count * size, number // count
    return {index: 0 for index, _ in sizes} | firsts | {index: number * size for (index, size), _ in moving[:1]}


def _last_at_most(code: Code, entry: Callable[[Value], Value], limit: Value) -> Value:
    """Among the segments, of which there must be one. A warp tries 32 at once, so 1,024 take two trips to memory."""
    segments = code.scalar("segments")
    low, span = code.variable("low", position(0)), code.variable("span", segments)
    with code.as_long_as(span > 1):
        step = code.let((span + (WARP - 1)) // WARP, "step")
        probes = code.let(low + arange(WARP) * step, "probes")
        below = (probes < segments) & (entry(least(probes, segments - 1)) <= limit)
        code.assign(low, low + (greatest(below.cast("int32").reduced("sum"), 1) - 1) * step)
        code.assign(span, step)
    return low
