"""A plan's kernels, as text for people."""

from __future__ import annotations

from collections.abc import Iterator

from tuner.backends.gpu.plan import Kernel, Plan
from tuner.backends.gpu.shapes import PanelShape, TileShape
from tuner.backends.outline import Line, indented, result_text, term_text, where_text
from tuner.lowering.stages import Contraction, Loops, SoftmaxContraction, Stage
from tuner.ops.ir import show


def describe_plan(plan: Plan) -> str:
    lines: list[Line] = []
    if plan.sorts or plan.tables:
        lines.append((0, f"prelude: map blocks to segments{', longest first' if plan.sorts else ''}"))
    for kernel in plan.kernels:
        lines.append(
            (0, f"{kernel.name}: {kernel.threads} threads, {4 * kernel.shared_words:,} bytes of shared memory")
        )
        pieces = ["all tokens" if kernel.group.over_tokens else "segment b"]
        pieces += [f"{index} by {size}" for index, size in kernel.chunks.items()]
        lines.append((1, f"for {', '.join(pieces)}:   # a block each"))
        lines += [(2 + depth, text) for stage in kernel.group.stages for depth, text in _stage(plan, kernel, stage)]
    return indented(lines)


def _panel(panel: PanelShape) -> str:
    ahead = ", loaded a turn ahead" if panel.ahead else ""
    return f"share {show(panel.operand.term)}   # {panel.count} x {panel.depth}, {panel.width} at a load{ahead}"


def _tile(tile: TileShape) -> str:
    arithmetic = "bfloat16 on tensor cores" if tile.tensor_cores else "float32"
    return f"# {tile.rows} x {tile.columns} tile, {tile.thread_rows} x {tile.thread_columns} a thread, {arithmetic}"


def _stage(plan: Plan, kernel: Kernel, stage: Stage) -> Iterator[Line]:
    if isinstance(stage, Contraction):
        product = plan.product(stage)
        yield 0, f"for {stage.rows.depth} by {product.rows.depth}{where_text(stage.condition)}:"
        yield from ((1, _panel(panel)) for panel in (product.rows, product.columns))
        yield 1, f"total += {show(stage.rows.term)} * {show(stage.columns.term)}   {_tile(product.tile)}"
    elif isinstance(stage, SoftmaxContraction):
        scores, mixing = plan.scores(stage), plan.mixing(stage)
        loop = (0, f"for {stage.keys.index} by {scores.tile.columns}{where_text(stage.condition)}:")
        yield from [(0, _panel(scores.rows)), loop] if plan.holds_queries(stage) else [loop, (1, _panel(scores.rows))]
        yield from ((1, _panel(panel)) for panel in (scores.columns, mixing.columns))
        factors = f"{show(stage.queries.term)} * {show(stage.keys.term)}"
        yield 1, f"dot = sum({stage.keys.depth}, {factors})   {_tile(scores.tile)}"
        yield 1, f"weight = online softmax of {term_text(stage.score, 'dot')}"
        yield 1, f"total += weight * {show(stage.values.term)}   {_tile(mixing.tile)}"
    elif isinstance(stage, Loops) and stage.reduction:
        team = plan.team(stage, kernel.chunks)
        yield 0, f"total = {show(stage.reduction)}   # {team.size} threads, {team.vector} by {team.width} lanes"
    yield 0, result_text(stage)
