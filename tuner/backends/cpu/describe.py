"""A plan's loop nest, as text for people."""

from __future__ import annotations

from collections.abc import Iterator

from tuner.backends.cpu.plan import Plan, Tile
from tuner.backends.outline import Line, indented, result_text, term_text, where_text
from tuner.lowering.stages import Contraction, Loops, SoftmaxContraction, Stage
from tuner.ops.ir import show


def describe_plan(plan: Plan) -> str:
    lines: list[Line] = [
        (0, f"pack {show(stage.columns.term)} into panels of {plan.tile(stage).width}   # once, by bind")
        for stage in plan.nest.stages
        if isinstance(stage, Contraction) and plan.prepacks(stage)
    ]
    for number, launch in enumerate(plan.nest.launches, 1):
        lines.append((0, f"launch {number}:"))
        for group in launch:
            lines.append((1, "over all tokens:" if group.over_tokens else "for segment b:"))
            chunks = plan.chunks(group)
            lines += [(2 + n, f"for {index} by {size}:   # parallel") for n, (index, size) in enumerate(chunks.items())]
            index, level = plan.length_index(group), 2 + len(chunks)
            if plan.short and index:
                lines.append((level, f"if len({index}) < {plan.short_below}:"))
                lines += [(level + 1 + n, text) for stage in group.stages for n, text in _stage(plan.short, stage)]
                lines.append((level, "else:"))
                level += 1
            lines += [(level + n, text) for stage in group.stages for n, text in _stage(plan, stage)]
    return indented(lines)


def _stage(plan: Plan, stage: Stage) -> Iterator[Line]:
    if isinstance(stage, Contraction):
        yield from _contraction(plan, stage)
    elif isinstance(stage, SoftmaxContraction):
        yield from _online_softmax(plan, stage)
    else:
        yield from _loops(plan, stage)


def _tile(tile: Tile) -> str:
    return f"# {tile.rows} x {tile.width} tile, {tile.arithmetic.name}"


def _contraction(plan: Plan, stage: Contraction) -> Iterator[Line]:
    tile, rows, columns = plan.tile(stage), stage.rows, stage.columns
    yield 0, f"for {rows.depth} by {plan.depth_block(stage)}{where_text(stage.condition)}:"
    if plan.packs_rows(stage):
        yield 1, f"pack {show(rows.term)}"
    if not plan.prepacks(stage):
        yield 1, f"pack {show(columns.term)}"
    loops = [f"for {columns.index} by {tile.width}:", f"for {rows.index} by {tile.rows}:"]
    yield from enumerate(loops if plan.settings.stationary == "rows" else loops[::-1], 1)
    yield 3, f"total += {show(rows.term)} * {show(columns.term)}   {_tile(tile)}"
    yield 3, f"{result_text(stage)}   # after the last block"


def _online_softmax(plan: Plan, stage: SoftmaxContraction) -> Iterator[Line]:
    tile = plan.tile(stage)
    yield 0, f"pack {show(stage.queries.term)}, transposed"
    yield 0, f"for {stage.keys.index} by {plan.settings.key_block}{where_text(stage.condition)}:"
    if plan.packs_rows(stage):
        yield 1, f"pack {show(stage.keys.term)}"
    if plan.packs_values(stage):
        yield 1, f"pack {show(stage.values.term)}"
    yield 1, f"for {stage.queries.index} by {tile.width}:"
    yield 2, f"dot = sum({stage.keys.depth}, {show(stage.keys.term)} * {show(stage.queries.term)})   {_tile(tile)}"
    yield 2, f"weight = online softmax of {term_text(stage.score, 'dot')}"
    yield 2, f"total += weight * {show(stage.values.term)}   {_tile(plan.value_tile())}"
    yield 0, result_text(stage)


def _loops(plan: Plan, stage: Loops) -> Iterator[Line]:
    vector, settings = plan.vector_index(stage), plan.settings
    indices = ", ".join(stage.target.dims) or "once"
    yield 0, f"for {indices}:   # {vector} by {settings.loop_vectors * plan.isa.lanes} lanes, {settings.loop_tail} tail"
    if stage.reduction:
        yield 1, f"total = {show(stage.reduction)}"
    yield 1, result_text(stage)
