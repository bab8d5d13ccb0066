"""The CPU's knobs. An operator gets those that its loop nest has a use for."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ragtune.operators import Operator
from ragtune.runtime.target import Target
from tuner import portfolio
from tuner.backends.blocks import choices_up_to
from tuner.backends.cpu.algorithms import SWITCHES, algorithm_knobs, stages_of
from tuner.backends.cpu.isa import PAGE_BYTES, Isa, isa_of
from tuner.backends.cpu.lanes import narrow_rows, vector_index
from tuner.backends.cpu.loop_tiling import tile_loops
from tuner.backends.cpu.microkernels import micro_kernels
from tuner.backends.cpu.nodes import Jam, VectorReduction
from tuner.backends.cpu.plan import Plan
from tuner.backends.cpu.schedule import LoopsSchedule, NestSchedule, nest_of
from tuner.backends.cpu.slots import BALANCES
from tuner.backends.cpu.tiling import plan_of
from tuner.backends.cpu.tiny_segments import segments_in_lanes
from tuner.backends.cpu.variants import choices_of
from tuner.lowering.algebra import reads
from tuner.lowering.nest import Nest
from tuner.lowering.products import is_weights
from tuner.lowering.quantised import quantised_columns
from tuner.lowering.stages import Contraction, Loops, Scan, Scattering, Selection, SoftmaxContraction
from tuner.lowering.structure import statement_of
from tuner.lowering.tiles import walk
from tuner.ops.ir import Dim
from tuner.ops.samples import dtype_of
from tuner.space import Knob, KnobValue, Schedule, Space

_FLAG = (False, True)
_SWAPPABLE = {
    "tile_rows", "tile_vectors", "tail_step", "unroll", "pack_rows", "prefetch", "value_rows", "value_vectors",
    "key_block", "pack_values", "loop_vectors", "loop_tail", "lookahead",
}  # fmt: skip
"""Knobs that act within a piece of work, and leave the pieces themselves as they are."""
_TILE_ROWS = (2, 3, 4, 5, 6, 8, 12)
_LOOKAHEADS = (4, 8, 16, 32, 64, 128, 256)
_WORDS_IN_FLIGHT = 2048
_BEST_TILE = {"avx512": (6, 4), "avx2": (6, 2), "sse2": (4, 2), "neon": (6, 4)}


@functools.lru_cache(maxsize=256)
def space_of(operator: Operator, target: Target, threads: int) -> Space:
    isa, knobs = isa_of(target), algorithm_knobs(operator, isa_of(target))
    algorithm = tuple(knob.name for knob in knobs)
    nests = [choice.nest for choice in choices_of(operator, {knob.name: knob.default for knob in knobs})]
    # Without its rewrites an operator has other stages, whose knobs a schedule may set too.
    nests.append(nest_of(operator, NestSchedule()))
    for nest in nests:
        knobs += [*_tile_knobs(nest, target, threads), *_scatter_knobs(nest, threads), *_loop_knobs(nest, target)]
    knobs += _nest_knobs(operator, nests, {knob.name: knob.default for knob in knobs if knob.name in algorithm})
    knobs += _tiny_knobs(operator, {knob.name: knob.default for knob in _merged(knobs)}, isa)
    if threads > 1:
        knobs += [
            Knob("balance", BALANCES, "equal_cost", "how tasks go to threads"),
            Knob("tasks_per_thread", (2, 4, 8, 16, 32, 64), 16, "how finely the work is cut"),
        ]
    knobs = [knob for knob in _merged(knobs) if len(knob.choices) > 1]
    # Packed weights are laid out for one tile width.
    fixed = {"tile_vectors"} if any(isinstance(stage, Contraction) for n in nests for stage in n.stages) else set()
    swappable = tuple(knob.name for knob in knobs if knob.name in (_SWAPPABLE - fixed) | (set(algorithm) & SWITCHES))
    return Space(
        tuple(knobs),
        lambda schedule: _objection(schedule, isa),
        swappable,
        lambda schedule: plan_of(operator, schedule, target),
        algorithm,
        Plan.reached,
    )


def _merged(knobs: Iterable[Knob]) -> list[Knob]:
    """Of knobs with one name, the first gives the default, and all give their choices."""
    found: dict[str, Knob] = {}
    for knob in knobs:
        first = found.setdefault(knob.name, knob)
        found[knob.name] = replace(first, choices=tuple(dict.fromkeys(first.choices + knob.choices)))
    return list(found.values())


def _objection(schedule: Schedule, isa: Isa) -> str | None:
    long = portfolio.long_side(schedule)
    if len(long) == len(schedule):
        return _tile_objection(schedule, isa)
    if not portfolio.is_portfolio(schedule):
        return f"{portfolio.PREFIX}KNOB needs {portfolio.THRESHOLD}, the length below which it applies"
    return _tile_objection(long, isa) or _tile_objection(portfolio.short_side(schedule), isa)


def _tile_objection(schedule: Mapping[str, KnobValue], isa: Isa) -> str | None:
    for name in ("tile", "value"):
        if f"{name}_rows" not in schedule:
            continue
        rows, vectors = int(schedule[f"{name}_rows"]), int(schedule[f"{name}_vectors"])
        needed = (rows + 1) * vectors + 1
        if needed > isa.registers:
            return f"{name}_rows={rows} by {name}_vectors={vectors} needs {needed} registers of {isa.registers}"
        if rows * vectors < 4:
            return f"{name}_rows={rows} by {name}_vectors={vectors} has too few sums to hide their latency"
    return None


def _sized(name: str, choices: Sequence[int], wanted: float, text: str) -> Knob:
    return Knob(name, tuple(choices), min(choices, key=lambda choice: abs(math.log(choice / wanted))), text)


def _tile_knobs(nest: Nest, target: Target, threads: int) -> Iterator[Knob]:
    products = [stage for stage in nest.stages if isinstance(stage, Contraction)]
    softmaxes = [stage for stage in nest.stages if isinstance(stage, SoftmaxContraction)]
    if not products and not softmaxes:
        return
    isa, program = isa_of(target), nest.symbols.program
    rows, vectors = _BEST_TILE[isa.name]
    # A panel of queries computes every score beside its own rows, so under a condition a narrow one wastes less.
    narrow = isa.name == "avx512" and any(stage.condition for stage in softmaxes)

    def largest(indices: Sequence[str]) -> float:
        return max(nest.symbols.dims[index].size or math.inf for index in indices)

    columns = largest([stage.columns.index for stage in products] + [stage.queries.index for stage in softmaxes])
    fitting = math.ceil(min(columns / isa.lanes, 2 if narrow else vectors))
    kernels = micro_kernels(program.precision, target)
    tile_rows = list(kernels.values())[-1].tile_rows or (8 if isa.name == "avx512" and fitting <= 2 else rows)
    yield Knob("tile_rows", _TILE_ROWS, tile_rows, "rows of the register tile (keys, before a softmax)")
    yield Knob("tile_vectors", (1, 2, 3, 4), fitting, "vectors in a row of the register tile")
    yield Knob("tail_step", (1, 2, 4), 2 if softmaxes else 1, "a short last tile has code for multiples of this")
    # A step of AVX2's small tile is short, so the loop's own instructions count, most of all on a core that is shared.
    short_steps = isa.name == "avx2" and not list(kernels.values())[-1].packing.scaled
    unroll = 4 if isa.name == "neon" or short_steps else 1
    yield Knob("unroll", (1, 2, 4), unroll, "steps of the reduction in one turn of the tile's loop")
    # Columns that are not weights are packed again for each block of rows.
    repacks = any(not is_weights(nest.symbols, stage.columns) for stage in products)
    row_blocks = (48, 96, 192, 384, 768, *([1536] if program.one_matrix and threads <= 2 else []))
    yield Knob(
        "row_block",
        row_blocks,
        row_blocks[-1] if repacks and (len(nest.stages) == 1 or any(stage.fold for stage in products)) else 192,
        "rows in a piece of work",
    )
    yield Knob("pack_rows", _FLAG, False, "copy the broadcast side, which lets a short tile be padded")
    yield Knob("prefetch", _FLAG, True, "fetch what comes next while a tile computes")
    choices = tuple(kernels)
    yield Knob("arithmetic", choices, choices[-1], "the instructions that multiply")
    if products:
        depth = largest([stage.rows.depth for stage in products])
        rounds_rows = kernels[choices[-1]].packing.scaled and not repacks
        panels = choices_up_to((1, 2, 4, 8, 16, 32, *[64, 128] * (rounds_rows and isa.lanes < 16)), columns / isa.lanes)
        block = min(depth, 512)
        wanted = target.l2_bytes / (1 if repacks else 2) / (4 * block * fitting * isa.lanes)
        # One matrix fills its blocks, whose partial sums then share the cache, and has to give every thread work.
        wanted /= 4 * threads if program.one_matrix else 1
        if unpacks := any(quantised_columns(nest.symbols, stage) for stage in products):
            wanted *= 2  # Its panels are small, and each piece of them packs the rows again.
            yield Knob(
                "unpack_rows", (0, 4, 8, 16, 32), 16, "up to this many rows, stored integers are unpacked in registers"
            )
        elif rounds_rows:  # Each piece would round the rows again.
            wanted = min(columns / (fitting * isa.lanes) / threads, panels[-1])
            wanted = min(choice for choice in panels if choice >= wanted)
        yield _sized("column_panels", panels, wanted, "tile widths in a piece of work")
        blocks = choices_up_to((64, 128, 256, 512, 1024, 2048), depth)
        words = 1024 if short_steps and not (repacks or unpacks) else 512
        yield _sized("depth_block", blocks, words, "words of the reduction that are summed at one go")
        if not repacks:
            # Weights that are picked by token come from memory, each for a few rows.
            yield Knob(
                "streams",
                (1, 8, 16),
                16 if nest.symbols.routes else 1,
                "most parts of a panel of weights that are read side by side",
            )
        yield Knob("stationary", ("rows", "columns"), "rows", "the side that stays in cache while the other streams")
    if softmaxes:
        width = math.ceil(largest([stage.values.index for stage in softmaxes]) / isa.lanes)
        yield Knob("value_rows", _TILE_ROWS, rows, "queries in the tile after a softmax")
        yield Knob("value_vectors", (1, 2, 3, 4), min(vectors, width), "vectors in a row of that tile")
        yield Knob("key_block", (48, 96, 192, 384), 96, "keys whose scores are held at once")
        yield Knob("pack_values", _FLAG, True, "copy a block's values side by side")


def _scatter_knobs(nest: Nest, threads: int) -> Iterator[Knob]:
    for stage in (stage for stage in nest.stages if isinstance(stage, Scattering)):
        row = _row_words(nest.stored_dims(stage.target.name))
        yield Knob("loop_vectors", (1, 2, 4, 8), 4, "vectors in one turn of a plain loop")
        yield Knob("lookahead", (0, *_LOOKAHEADS), _rows_in_flight(2 * row), "rows ahead that a ragged loop fetches")
        if threads > 1 and stage.target.batch_wide:
            yield Knob("share_scatter", _FLAG, True, "threads share the rows that a scatter adds into")
    if any(isinstance(stage, Selection) for stage in nest.stages) and len(nest.stages) == 1:
        yield Knob("loop_rows", (1, 4, 16, 64), 16, "rows in a piece of plain loops")


def _loop_knobs(nest: Nest, target: Target) -> Iterator[Knob]:
    loops, dims, isa = [stage for stage in nest.stages if isinstance(stage, Loops)], nest.symbols.dims, isa_of(target)
    if not loops:
        return
    widest = (1, 2, 4, 8, 16, 24) if isa.registers == 32 else (1, 2, 4, 8, 12)
    # A sum down the rows goes through memory once for each part of a row, so it wants rows whole.
    widths = [
        dims[index].size
        for stage in loops
        if stage.reduction
        and dims[stage.reduction.index].ragged
        and (index := vector_index(nest, stage, isa)) in stage.target.dims
        and all(not dims[name].ragged or dims[name].block for name in stage.target.dims if not _scans(stage))
    ]
    passes = [stage for stage in loops if not _merges_blocks(nest, stage)]
    statements = {statement_of(stage.target.name) for stage in nest.stages}
    vectors = 4
    if widths and len(statements) == 1 and len(passes) <= 2:
        vectors = min(reversed(widest), key=lambda count: _turns(widths[-1], count, isa))
    yield Knob("loop_vectors", widest, vectors, "vectors in one turn of a plain loop")
    yield Knob(
        "loop_rows",
        (1, 4, 16, 64),
        4 if len(loops) == len(nest.stages) and len(passes) > 1 else 16,
        "rows in a piece of plain loops",
    )
    yield Knob("loop_tail", ("split", "pad"), "split", "full vectors and a tail, or one loop padded under a mask")
    if any(dims[index].ragged for stage in loops for index in stage.reduced):
        yield Knob(
            "lookahead", (0, *_LOOKAHEADS), _gather_lookahead(nest, loops), "rows ahead that a ragged loop fetches"
        )
    if narrow := [found for stage in loops if (found := narrow_rows(nest, stage, isa))]:
        width = max(dims[minor].size or 1 if minor else 1 for _, minor in narrow)
        rows = (16 if 16 * width <= 4 * isa.lanes else 8) if isa.has_masks else 0
        yield Knob("narrow_rows", (0, 4, 8, 16, 32, 64), rows, "narrow rows that lie in one vector under a mask")
    jammed = LoopsSchedule(jam_rows=2, fetch_rows=1)
    thin = [node for stage in loops for node, _ in walk(tile_loops(nest, isa, stage, jammed, {}))]
    if any(isinstance(node, Jam) for node in thin):
        yield Knob("jam_rows", (1, 2, 4, 8), 4, "rows of a thin product that share their loads")
    if any(
        isinstance(node, Jam) or (isinstance(node, VectorReduction) and node.lookahead == jammed.fetch_rows)
        for node in thin
    ):
        sums = tuple(count for count in (4, 8, 16) if count < isa.registers)
        yield Knob("jam_sums", sums, sums[-1], "registers of sums in a thin product")
        ahead = _rows_to_fetch(nest, target)
        yield Knob("fetch_rows", (0, 4, 8, 16, 32, 64), ahead, "rows ahead that a thin product fetches")
    if any(isinstance(node, VectorReduction) and node.resumes for node in thin):
        # Rows of a whole page share one set of the first-level cache, which on x86 has a way for each page it holds.
        ways = target.l1_bytes / PAGE_BYTES
        yield _sized("sum_rows", (4, 8, 16, 32), ways, "rows that a thin product takes through all their heads at once")


def _turns(width: int | None, vectors: int, isa: Isa) -> int:
    """Along a row. What whole turns leave of it takes a turn for each register."""
    if width is None:
        return 0
    registers = math.ceil(width / isa.lanes)
    whole = max(min(vectors, width // isa.lanes), 1)
    turns = width // (whole * isa.lanes)
    return turns + registers - turns * whole


def _row_words(dims: Sequence[Dim]) -> int:
    return math.prod(dim.size or 1 for dim in dims[1:])


def _gather_lookahead(nest: Nest, loops: Sequence[Loops]) -> int:
    """As many gathered rows as hide the wait for memory. More would push each other out of the first-level cache."""
    gathered = [read for stage in loops for read in stage.reads if reads(*read.subscripts)]
    gathered = [read for read in gathered if not all(map(nest.symbols.page_reader, reads(*read.subscripts)))]
    rows = [_row_words(nest.stored_dims(read.tensor)) for read in gathered]
    return _rows_in_flight(max(rows)) if rows else 0


def _rows_in_flight(words: int) -> int:
    return max((n for n in _LOOKAHEADS[1:-1] if n * words <= _WORDS_IN_FLIGHT), default=4)


def _rows_to_fetch(nest: Nest, target: Target) -> int:
    """Intel's cores follow a stream in each page of memory. If rows take most of one, fetching them only fills a queue.

    They cannot follow a table from one of its pages to the next, so there a few rows are fetched all the same.
    """
    symbols, rows = nest.symbols, dict[int, bool]()
    for read in (read for stage in nest.stages for read in stage.reads if symbols.is_argument(read.tensor)):
        dims, paged = nest.stored_dims(read.tensor), any(map(symbols.page_reader, reads(*read.subscripts[:1])))
        if paged or (dims and dims[0].ragged):
            size = _row_words(dims[paged:]) * dtype_of(symbols.tensors[read.tensor]).itemsize
            rows[size] = rows.get(size, False) or paged
    if "intel" not in target.model.lower() or min(rows, default=0) <= PAGE_BYTES // 2:
        return 16
    return 8 if any(rows.values()) else 0


def _tiny_knobs(operator: Operator, default: Mapping[str, KnobValue], isa: Isa) -> Iterator[Knob]:
    nest = choices_of(operator, default)[-1].nest
    found = [segments_in_lanes(nest, group, isa, rows) for rows in (2, 4, 8, 16) for group in nest.groups]
    if choices := sorted({node.rows for node in found if node}):
        # Where 16 rows fit too, 8 take at most half the registers.
        rows = 8 if 16 in choices else 0
        yield Knob("tiny_rows", (0, *choices), rows, "segments of up to this many rows share the lanes of a vector")


def _merges_blocks(nest: Nest, stage: Loops) -> bool:
    """Whether it is a small stage of a split, which sees no rows."""
    dims = nest.symbols.dims
    has_rows = any(dims[name].ragged and not dims[name].counts_blocks for name in stage.indices)
    return not has_rows and any(dim.block for dim in dims.values())


def _scans(stage: Loops) -> bool:
    return isinstance(stage.reduction, Scan)


def _nest_knobs(operator: Operator, nests: Sequence[Nest], algorithm: Mapping[str, KnobValue]) -> Iterator[Knob]:
    program = nests[0].symbols.program

    def changes(**knobs: KnobValue) -> bool:
        return any(stages_of(operator, {**base, **knobs}) != stages_of(operator, base) for base in (algorithm, {}))

    if any(group.over_tokens for nest in nests for group in nest.groups):
        yield Knob("fuse_tokens", _FLAG, True, "one loop over all tokens, padded once, instead of one a segment")
    if any(len(nest.stages) > 1 for nest in nests):
        # Threads share a long segment by its blocks, so a short one can go through all its stages at once.
        linear = nests[-1].is_linear and all(isinstance(stage, Loops) for stage in nests[-1].stages)
        fusion = "segment" if linear and algorithm.get("split_block") else "rows"
        yield Knob("fuse_stages", ("none", "rows", "segment"), fusion, "how far producers and consumers share a loop")
        yield Knob("side_by_side", _FLAG, True, "launch independent stages together")
        yield Knob("storage_multiple", (1, 4, 16), 16, "rows of an intermediate are padded to a multiple of this")
    if changes(fuse_epilogue=False):
        yield Knob("fuse_epilogue", _FLAG, True, "apply what follows a reduction as its result leaves the registers")
    if changes(transpose=True):
        yield Knob("transpose", _FLAG, False, "swap the rows and columns of products that are not the result")
    if any(program.layout(tensor) == "flat" for tensor in program.arguments):
        yield Knob("prelude", _FLAG, True, "find where segments start once a batch, not in every task")
