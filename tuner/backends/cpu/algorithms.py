"""The knobs that choose an operator's algorithm and structure. It gets those that change its stages."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ragtune.operators import Operator
from tuner.backends.cpu.isa import Isa
from tuner.backends.cpu.lanes import Lanes, rank_index, vector_index
from tuner.backends.cpu.schedule import NestSchedule, nest_of
from tuner.backends.cpu.variants import PRODUCT_KNOB, choices_of, few_rows_offsets, spans_segments
from tuner.lowering.nest import Nest
from tuner.lowering.products import contractions
from tuner.lowering.stages import Contraction, Loops, Selection
from tuner.lowering.structure import statement_of
from tuner.ops.ir import Reduce, walk
from tuner.rewrites import RULES
from tuner.space import Knob, KnobValue

SWITCHES = {
    *(rule.name for rule in RULES if rule.name != "route"),
    "chunk",
    "recompute",
    "fuse_products",
    "fuse_reductions",
}
"""Those that a portfolio may set otherwise for short segments."""
_FLAG = (False, True)
_BLOCKS = (0, 64, 128, 256, 512, 1024, 4096, 16384, 65536)
_REORDER_LENGTHS = (0, 16, 32, 64, 128, 256, 512, 1024)
_SPLIT_LENGTHS = (0, 256, 1024, 4096, 16384, 65536, 262144)
_BLOCK_ELEMENTS = 1 << 16
"""A block of a split takes about this many terms, and a segment is split from 16 times as many."""
_MOST_STATEMENTS = 4
"""With more, none has a knob of its own."""

Knobs = Mapping[str, KnobValue]


def stages_of(operator: Operator, knobs: Knobs) -> object:
    """Equal for knobs that give the same algorithm and structure."""
    return [(choice.guard, choice.nest.launches) for choice in choices_of(operator, knobs)]


def algorithm_knobs(operator: Operator, isa: Isa) -> list[Knob]:
    """The default takes every rewrite that nearly always wins."""
    plain = nest_of(operator, NestSchedule())
    knobs = list(_candidates(operator, plain, isa))
    by_tokens = any(
        group.over_tokens and isinstance(stage, Contraction) for group in plain.groups for stage in group.stages
    )
    if by_tokens or spans_segments(operator, {"route": True}):
        # Variants would cost its products their one loop over all tokens.
        knobs = [replace(each, default=0) if each.name in ("few_rows", "split_block") else each for each in knobs]
    if not _splits_only_linear_work(operator, {knob.name: knob.default for knob in knobs}):
        knobs = [knob for knob in knobs if not knob.name.startswith("split_")]
    for knob in knobs.copy():
        others = {each.name: each.default for each in knobs if each is not knob}
        unset = stages_of(operator, others)
        probes = {knob.default, knob.choices[-1], *(knob.choices if knob.name == "recompute" else ())}
        if knob.name == "few_rows":
            probes = {knob.default or isa.lanes}
        if knob.name == "chunk":
            probes = {knob.choices[0]}
        if all(stages_of(operator, {**others, knob.name: value}) == unset for value in probes):
            knobs.remove(knob)
    default = {knob.name: knob.default for knob in knobs}
    if "reorder" in default and not any(group.over_tokens for group in plain.groups):
        knobs = [replace(k, default=_crossover(operator, default)) if k.name == "reorder_from" else k for k in knobs]
    nests = [choice.nest for choice in choices_of(operator, {knob.name: knob.default for knob in knobs})]
    return [*knobs, *(_product_knobs(nests) if "few_rows" in default else ()), *_lanes_knobs(nests, isa)]


def _splits_only_linear_work(operator: Operator, knobs: Knobs) -> bool:
    """Work that grows faster than the length has rows to share out, and its reductions cost little beside it."""
    whole = [choice.nest.launches for choice in choices_of(operator, {**knobs, "split_block": 0})]
    nests = (choice.nest for choice in choices_of(operator, knobs))
    return all(nest.is_linear for nest in nests if nest.launches not in whole)


def _candidates(operator: Operator, plain: Nest, isa: Isa) -> Iterator[Knob]:
    summaries = {rule.name: rule.summary for rule in RULES}
    block, length = _split_sizes(operator, plain)
    yield Knob("reorder_from", _REORDER_LENGTHS, 0, "shorter segments get the order of products that suits them")
    # The check runs a segment of each of these lengths, which bounds them.
    lengths, blocks = (tuple(n for n in sizes if n <= 16 * block) for sizes in (_SPLIT_LENGTHS, _BLOCKS))
    yield Knob("split_from", tuple(sorted({*lengths, length})), length, "shorter segments are not split")
    yield Knob("chunk", (32, 48, 64, 96, 128), 64, "rows in a chunk of a causal product")
    for name in ("route", "hoist", "reorder", "expand", "scan", "share_rows"):
        yield Knob(name, _FLAG, True, summaries[name])
    # Rows then fill the lanes. Wider ones must be gathered, which pays only if each meets many others.
    unrolled = 4 if plain.is_linear else 8
    yield Knob("unroll_sums", (0, 4, 8), unrolled, f"{summaries['unroll_sums']}, up to this many")
    yield Knob("split_block", blocks, block, f"{summaries['split_block']}: the rows in a block")
    few = _few_rows(plain, isa)
    yield Knob("few_rows", (0, 2, 4, 8, 16, 32, 128), few, "a product with fewer rows reads its operands in place")
    yield Knob("fuse_products", _FLAG, True, "two products with only a pointwise term between them are one stage")
    yield Knob("fuse_reductions", _FLAG, True, "a reduction of a product takes its tiles as they are finished")
    yield Knob("recompute", ("never", "once", "always"), "once", "how often a pointwise term is computed, not stored")


def _few_rows(nest: Nest, isa: Isa) -> int:
    """A dot product that about fills one vector is mostly the adding up of its lanes, so tiles overtake it sooner."""
    depths = (nest.symbols.dims[stage.rows.depth].size for stage in nest.stages if isinstance(stage, Contraction))
    return 4 if any(size and isa.lanes // 2 < size <= isa.lanes for size in depths) else isa.lanes


def _split_sizes(operator: Operator, nest: Nest) -> tuple[int, int]:
    """The rows in a block, and the length from which a segment is split."""
    dims, row = nest.symbols.dims, 1
    for stage in nest.stages:
        own = [dims[name] for name in stage.indices]
        if any(dim.ragged for dim in own):
            row = max(row, math.prod(dim.size or 1 for dim in own))
    block = next(size for size in _BLOCKS if size >= max(256, _BLOCK_ELEMENTS / row))
    length = next(
        (size for size in _SPLIT_LENGTHS if size >= max(4096, 16 * _BLOCK_ELEMENTS / row)), _SPLIT_LENGTHS[-1]
    )
    if any(isinstance(stage, Contraction) for stage in nest.stages) and block == 256:
        length = 4 * block  # Its tiles take a head at a time, and a block's rows stay in cache for the next head.
    # A block's scores stay in cache while its values are summed, so attention with few queries gains at any length.
    nodes = (node for statement in nest.symbols.program.statements for node in walk(statement.value))
    weighs = (
        any(isinstance(node, Reduce) and node.op == "softmax" for node in nodes)
        and len(nest.symbols.program.inputs) > 1
    )
    return block, 0 if weighs and (few_rows_offsets(operator) or block == 256) else length


def _crossover(operator: Operator, default: Knobs) -> int:
    """The least length whose best order of products is that of long segments. 0 if every length's is."""
    long = stages_of(operator, default)
    same = (size for size in _REORDER_LENGTHS[1:] if stages_of(operator, {**default, "length": size}) == long)
    first = next(same, _REORDER_LENGTHS[-1])
    return 0 if first == _REORDER_LENGTHS[1] else first


def _product_knobs(nests: list[Nest]) -> Iterator[Knob]:
    products = (
        s for nest in nests for s in nest.stages if isinstance(s, Contraction) or any(contractions(s, nest.symbols))
    )
    names = list(dict.fromkeys(statement_of(stage.target.name) for stage in products))
    if not 1 < len(names) <= _MOST_STATEMENTS:
        return
    for name in names:
        yield Knob(PRODUCT_KNOB + name, ("auto", "tiles", "loops"), "auto", f"how the products of {name} are computed")


def _lane_index(nest: Nest, stage: Loops | Selection, isa: Isa, choice: Lanes) -> str | None:
    return vector_index(nest, stage, isa, choice) if isinstance(stage, Loops) else rank_index(nest, stage, isa, choice)


def _lanes_knobs(nests: list[Nest], isa: Isa) -> Iterator[Knob]:
    others: dict[str, set[str]] = {}
    for nest in nests:
        for stage in (stage for stage in nest.stages if isinstance(stage, Loops | Selection)):
            for choice in ("result", "reduction"):
                index = _lane_index(nest, stage, isa, choice)
                if index and index != _lane_index(nest, stage, isa, "auto") and nest.symbols.dims[index].size != 1:
                    others.setdefault(statement_of(stage.target.name), set()).add(choice)
    if len(others) > _MOST_STATEMENTS:
        return
    for name, choices in others.items():
        yield Knob(f"lanes.{name}", ("auto", *sorted(choices)), "auto", f"whose index is in the lanes, for {name}")
