"""Plain loops. A block's threads take the piece's results in turn, a team for each vector of them.

for item in piece, threads / team at a time:
    for step in band, team at a time:        # if there is a reduction
        total = combine(total, term)
    combine the team's totals in shared memory
    the team's first thread stores value(total)
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tuner.backends.codegen.dialect import extreme
from tuner.backends.codegen.tir import Int, Value, compare, position
from tuner.backends.gpu.builder import Array, both, call, choose, real
from tuner.backends.gpu.nodes import Team
from tuner.backends.gpu.scope import Scope
from tuner.backends.gpu.segment import product
from tuner.lowering.stages import scales_its_terms
from tuner.lowering.tiles import Node, Store, find

_NOTHING = {"sum": 0.0, "mean": 0.0, "max": -math.inf, "min": math.inf}


def emit_loops(piece: Scope, nodes: Sequence[Node], chunks: Mapping[str, int]) -> None:
    code, (team,), (store,) = piece.code, find(nodes, Team), find(nodes, Store)
    slots, vector = code.threads // team.size, None if team.along_reduction else team.vector
    # Neighbouring threads read neighbouring memory, whichever way that runs.
    inner, outer = (team.size, slots) if team.along_reduction else (slots, team.size)
    fast, slow = code.let(code.thread % inner), code.let(code.thread // inner) if outer > 1 else position(0)
    member, slot = (fast, slow) if team.along_reduction else (slow, fast)

    dims = piece.segment.stored_dims(store.target.name)
    spans = {dim.name: chunks.get(dim.name) or piece.segment.extent(dim.name) for dim in dims}
    counts = {index: span // team.width if index == vector else span for index, span in spans.items()}
    fixed = [count for count in counts.values() if isinstance(count, int)]
    kind = "int32" if len(fixed) == len(counts) and math.prod(fixed) < 2**30 else "int64"
    items = code.let(product([*counts.values()]).cast(kind), "items")
    with code.loop(0, items, slots) as first:
        item = code.let(first + slot.cast(kind), "item")
        scope = _scope_of(piece, item, counts, vector, team.width)
        in_triangle = (scope.indices[dim.name] <= scope.indices[dim.upto] for dim in dims if dim.upto)
        live = both(item < items, scope.inside({i: size for i, size in chunks.items() if i in counts}), *in_triangle)
        totals: Sequence[Value | None] = [None] * team.results
        if team.reduction:
            totals = _reduce(scope, team, live, member, slot)
        with code.when(both(live, member < 1 if team.size > 1 else None)):
            scope.store(store, vector, totals)
        if team.size > 1:
            code.barrier()


def _scope_of(piece: Scope, item: Value, counts: dict[str, Int], vector: str | None, width: int) -> Scope:
    indices: dict[str, Int] = {}
    moving = [index for index, count in counts.items() if not isinstance(count, int) or count > 1]
    for index in reversed(counts):
        place = position(0)
        if index in moving:
            count = position(counts[index], item.kind)
            place, item = (item if index == moving[0] else item % count), piece.code.let(item // count)
        indices[index] = place.cast("int32") * (width if index == vector else 1) + piece.indices.get(index, 0)
    return piece.at(indices)


def _combine(op: str, a: Value, b: Value) -> Value:
    return extreme(choose, op, a, b) if op in ("max", "min") else a + b


def _weight(count: Int) -> Value:
    """A power of two a little below 1 / count."""
    exponent = call("bits_of", "uint32", position(count + 1).cast("float32")) & 0x7F800000
    return call("float_of", "float32", 0x7E800000 - exponent)


def _reduce(scope: Scope, team: Team, live: Value | None, member: Value, slot: Value) -> list[Value]:
    """The finished reductions. Only the team's first thread has the right ones."""
    code, reduction = scope.code, team.reduction
    assert reduction and team.vector
    op, index, extent = reduction.op, reduction.index, scope.segment.extent(reduction.index)
    totals = code.registers("totals", team.results, fill=real(_NOTHING[op]))
    counts = code.registers("counts", team.results, fill=0.0) if team.counts else None
    weight = code.let(_weight(extent)) if scales_its_terms(reduction) else 1.0
    stride, row = (team.width, None) if team.along_reduction else (1, team.vector)
    with code.when(live):
        steps = scope.steps(reduction.condition, index, (0, extent), row, team.width)
        with code.loop(code.let((steps.start // stride + member) * stride), steps.stop, team.size * stride) as step:
            here = scope.at({index: step})
            lanes = here.lanes(team.vector, team.width, here.load(team.vector, team.width, reduction.term))
            for number, lane in enumerate(lanes):
                at, included = number % team.results, lane.holds(reduction.condition)
                term = lane.number(reduction.term) * weight
                totals[at] = choose(included, _combine(op, totals[at], term), totals[at])
                if counts:
                    counts[at] = counts[at] + choose(included, real(1), 0.0)
    if team.size > 1:
        _gather(team, [(op, totals), *([("sum", counts)] if counts else [])], member, slot)
    if op == "sum":
        return [totals[at] for at in range(team.results)]
    numbers = [counts[at] if counts else position(extent).cast("float32") for at in range(team.results)]
    return [
        choose(compare(">", n, 0.0), totals[at] / (n * weight) if op == "mean" else totals[at], 0.0)
        for at, n in enumerate(numbers)
    ]


def _gather(team: Team, partials: Sequence[tuple[str, Array]], member: Value, slot: Value) -> None:
    code = partials[0][1].code
    cells = [(op, array, at) for op, array in partials for at in range(team.results)]
    slots = code.threads // team.size
    for number, (_, array, at) in enumerate(cells):
        code.shared[member * slots + slot + number * code.threads] = call("bits_of", "uint32", array[at])
    code.barrier()
    with code.when(member < 1), code.loop(1, team.size) as other:
        for number, (op, array, at) in enumerate(cells):
            theirs = call("float_of", "float32", code.shared[other * slots + slot + number * code.threads])
            array[at] = _combine(op, array[at], code.let(theirs))
