"""Plain loops. A block's threads take the piece's results in turn, a team for each vector of them.

for item in piece, threads / team at a time:
    for step in band, team at a time:        # if there is a reduction
        total = combine(total, term)
    combine the team's totals in shared memory
    the team's first thread stores value(total)
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from tuner.backends.codegen.dialect import extreme
from tuner.backends.codegen.tir import Int, Value, compare, position
from tuner.backends.gpu.edges import edges_of
from tuner.backends.gpu.opencl import integers
from tuner.backends.gpu.opencl.builder import Array, both, call, choose, from_words, greatest, least, real, to_words
from tuner.backends.gpu.opencl.nodes import Ranking, Team
from tuner.backends.gpu.opencl.ranking import emit_ranking
from tuner.backends.gpu.opencl.scope import Scope
from tuner.lowering.stages import scales_its_terms
from tuner.lowering.tiles import Store, TiledStage, find

_NOTHING = {"sum": 0.0, "mean": 0.0, "max": -math.inf, "min": math.inf}


def emit_loops(piece: Scope, tiled: TiledStage, chunks: Mapping[str, int]) -> None:
    """A rank's rows are shared out in the same way."""
    code, stage, (team,) = piece.code, tiled.stage, find(tiled.body, Team)
    slots, vector = code.threads // team.size, None if team.along_reduction else team.vector
    # Neighbouring threads read neighbouring memory, whichever way that runs.
    inner, outer = (team.size, slots) if team.along_reduction else (slots, team.size)
    fast, slow = code.let(code.thread % inner), code.let(code.thread // inner) if outer > 1 else position(0)
    member, slot = (fast, slow) if team.along_reduction else (slow, fast)

    dims = [dim for dim in piece.segment.stored_dims(stage.target.name) if dim.name in stage.indices]
    spans = {dim.name: chunks.get(dim.name) or piece.segment.extent(dim.name) for dim in dims}
    counts = {index: span // team.width if index == vector else span for index, span in spans.items()}
    fixed = [count for count in counts.values() if isinstance(count, int)]
    kind = "int32" if len(fixed) == len(counts) and math.prod(fixed) < 2**30 else "int64"
    items = code.let(piece.segment.product([*counts.values()]).cast(kind), "items")
    with code.loop(0, items, slots) as first:
        item = code.let(first + slot.cast(kind), "item")
        scope = _scope_of(piece, item, counts, vector, team.width)
        in_triangle = (scope.indices[dim.name] <= scope.indices[dim.upto] for dim in dims if dim.upto)
        live = both(item < items, scope.inside({i: size for i, size in chunks.items() if i in counts}), *in_triangle)
        if isinstance(team, Ranking):
            emit_ranking(scope, team, live, member, slot)
        else:
            totals = _reduce(scope, team, live, member, slot) if team.reduction else [None] * team.results
            with code.when(both(live, member < 1 if team.size > 1 else None)):
                scope.store(find(team.body, Store)[0], vector, totals)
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


def _nothing(op: str) -> Value:
    if op in _NOTHING:
        return real(_NOTHING[op])
    return integers.lowest() if op == "int_max" else position(2**63 - 1 if op == "int_min" else 0, "int64")


def _combine(op: str, a: Value, b: Value) -> Value:
    if op == "int_sum":
        return integers.wrapping(Value.__add__, a, b)
    if op in ("int_max", "int_min"):
        return greatest(a, b) if op == "int_max" else least(a, b)
    return extreme(choose, compare, op, a, b) if op in ("max", "min") else a + b


def _weight(count: Int) -> Value:
    """A power of two a little below 1 / count."""
    exponent = call("bits_of", "uint32", position(count + 1).cast("float32")) & 0x7F800000
    return call("float_of", "float32", 0x7E800000 - exponent)


def _reduce(scope: Scope, team: Team, live: Value | None, member: Value, slot: Value) -> list[Value]:
    """The finished reductions. Only the team's first thread has the right ones."""
    code, reduction = scope.code, team.reduction
    assert reduction and team.vector
    op, index, extent = reduction.op, reduction.index, scope.segment.extent(reduction.index)
    totals = code.registers("totals", team.results, "int64" if team.exact else "float32", _nothing(op))
    counts = code.registers("counts", team.results, fill=0.0) if team.counts else None
    weight = code.let(_weight(extent)) if scales_its_terms(reduction) else 1.0
    stride, row = (team.width, None) if team.along_reduction else (1, team.vector)
    with code.when(live):
        steps = edges_of(scope, reduction.condition, index, (0, extent), row, team.width)
        with code.loop(code.let((steps.start // stride + member) * stride), steps.stop, team.size * stride) as step:
            here = scope.at({index: step})
            lanes = here.lanes(team.vector, team.width, here.load(team.vector, team.width, reduction.term))
            for number, lane in enumerate(lanes):
                at, included = number % team.results, lane.holds(reduction.condition)
                term = (
                    lane.integer(reduction.term).cast("int64") if team.exact else lane.number(reduction.term) * weight
                )
                totals[at] = choose(included, _combine(op, totals[at], term), totals[at])
                if counts:
                    counts[at] = counts[at] + choose(included, real(1), 0.0)
    if team.size > 1:
        _gather(team, [(op, totals), *([("sum", counts)] if counts else [])], member, slot)
    if op in ("sum", "int_sum"):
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
    words = [to_words(array[at]) for _, array, at in cells]
    for number, word in enumerate(itertools.chain(*words)):
        code.shared[member * slots + slot + number * code.threads] = word
    code.barrier()
    with code.when(member < 1), code.loop(1, team.size) as other:
        stored = (code.shared[other * slots + slot + number * code.threads] for number in itertools.count())
        for (op, array, at), own in zip(cells, words, strict=True):
            theirs = from_words([next(stored) for _ in own], array.kind)
            array[at] = _combine(op, array[at], code.let(theirs))
