"""A schedule applied to a program: the loop nest with every size settled. Emitters and features both read it."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

from ragtune.operators import Operator
from ragtune.runtime.target import Target
from tuner import portfolio
from tuner.backends.cpu.isa import FLOAT32, Arithmetic, arithmetics, isa_of
from tuner.lowering.algebra import coefficient, make, parts
from tuner.lowering.definitions import read_of
from tuner.lowering.fusion import fuse
from tuner.lowering.nest import Fusion, Group, Nest, build_nest
from tuner.lowering.stages import Contraction, Loops, Operand, SoftmaxContraction, Stage
from tuner.ops import program_of
from tuner.ops.ir import SEGMENT, Index, Length, Read, free_indices, walk
from tuner.space import Schedule


@dataclass(frozen=True)
class Settings:
    """Every knob, typed. space.py describes them. One that an operator has no use for keeps the value here."""

    tile_rows: int = 4
    tile_vectors: int = 2
    value_rows: int = 4
    value_vectors: int = 2
    tail_step: int = 1
    unroll: int = 1
    row_block: int = 96
    column_panels: int = 4
    depth_block: int = 512
    key_block: int = 96
    stationary: str = "rows"
    pack_rows: bool = False
    pack_values: bool = True
    prefetch: bool = True
    arithmetic: str = "float32"
    transpose: bool = False
    loop_vectors: int = 4
    loop_rows: int = 16
    loop_tail: str = "split"
    lookahead: int = 0
    storage_multiple: int = 1
    fuse_tokens: bool = True
    fuse_epilogue: bool = True
    fuse_stages: Fusion = "rows"
    side_by_side: bool = True
    prelude: bool = True
    balance: str = "equal_cost"
    tasks_per_thread: int = 16


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int
    arithmetic: Arithmetic

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def heights(self, step: int, padded: bool) -> list[int]:
        """The row counts that get code of their own. Without padding, a height of 1 takes what is left."""
        return sorted({self.rows, *range(step, self.rows, step), *([] if padded else [1])})

    def widths(self, columns: int | None) -> list[int]:
        """The vector counts that get code of their own, for this many columns or for any number."""
        if columns is None:
            return list(range(1, self.vectors + 1))
        needed = math.ceil(columns / self.lanes)
        return sorted({min(needed, self.vectors), needed % self.vectors} - {0})

    def narrowed(self, vectors: int) -> Tile:
        """A narrower tile has registers for more rows, and needs 8 sums in flight to hide their latency."""
        return Tile(max(self.rows, min(8, self.rows * self.vectors // vectors)), vectors, self.lanes, self.arithmetic)


@functools.lru_cache(maxsize=256)
def nest_of(operator: Operator, epilogues: bool, transpose: bool, fusion: Fusion, tokens: bool, beside: bool) -> Nest:
    symbols, stages = fuse(program_of(operator), epilogues=epilogues, transpose=transpose)
    return build_nest(symbols, stages, fusion, tokens=tokens, side_by_side=beside)


class Plan:
    def __init__(self, operator: Operator, schedule: Schedule, target: Target) -> None:
        values: dict[str, Any] = portfolio.long_side(schedule)
        self.short_below = int(schedule.get(portfolio.THRESHOLD, 0))
        self.short = Plan(operator, Schedule(portfolio.short_side(schedule)), target) if self.short_below else None
        """A portfolio's plan for segments shorter than `short_below`. It has the same pieces."""
        self.settings = s = Settings(**values)
        self.target, self.isa = target, isa_of(target)
        self.nest = nest_of(operator, s.fuse_epilogue, s.transpose, s.fuse_stages, s.fuse_tokens, s.side_by_side)
        self.symbols, self.dims, self.program = self.nest.symbols, self.nest.symbols.dims, self.nest.symbols.program
        self._arithmetics = arithmetics(self.program.precision, target)
        self.column_block = s.column_panels * s.tile_vectors * self.isa.lanes

    def tile(self, stage: Contraction | SoftmaxContraction) -> Tile:
        masked = isinstance(stage, Contraction) and stage.condition is not None
        return Tile(self.settings.tile_rows, self.settings.tile_vectors, self.isa.lanes, self._arithmetic(masked))

    def value_tile(self) -> Tile:
        return Tile(self.settings.value_rows, self.settings.value_vectors, self.isa.lanes, self._arithmetic(True))

    def _arithmetic(self, masked: bool) -> Arithmetic:
        """A scale is shared along the reduction, so with int8 a masked term would reach rows that exclude it."""
        chosen = self._arithmetics[self.settings.arithmetic]
        return self._arithmetics.get("bfloat16", FLOAT32) if masked and chosen.scaled else chosen

    @property
    def extensions(self) -> list[str]:
        """The instructions used beyond the instruction set's own."""
        tiles = [self.tile(stage) for stage in self.nest.stages if not isinstance(stage, Loops)]
        tiles += [self.value_tile() for stage in self.nest.stages if isinstance(stage, SoftmaxContraction)]
        return sorted({tile.arithmetic.extension for tile in tiles if tile.arithmetic.extension})

    def depth_block(self, stage: Contraction) -> int:
        """Steps of the reduction in one block. A fixed depth is cut evenly."""
        arithmetic = self.tile(stage).arithmetic
        block, unit = self.settings.depth_block * arithmetic.depth, self.isa.lanes * arithmetic.depth
        size = self.dims[stage.rows.depth].size
        return math.ceil(size / math.ceil(size / block) / unit) * unit if size else block

    def in_place(self, operand: Operand, along: str, arithmetic: Arithmetic) -> bool:
        """Whether a tile could read the operand where it lies, with `along` as the contiguous index."""
        read = operand.term
        if not isinstance(read, Read) or self.symbols.unproven(read) or self.nest.step(read, along) != "contiguous":
            return False
        tensor = self.symbols.tensors[read.tensor]
        other = operand.index if along == operand.depth else operand.depth
        whole_words = arithmetic.depth == 1 or (along == operand.depth and (self.dims[along].size or 1) % 2 == 0)
        regular = all(coefficient(subscript, other) is not None for subscript in read.subscripts)
        triangle = any(self.dims[name].upto for name in tensor.dims)
        return tensor.dtype == arithmetic.name and not tensor.index_into and whole_words and regular and not triangle

    def packs_rows(self, stage: Contraction | SoftmaxContraction) -> bool:
        """Whether the side that the first tile broadcasts is copied."""
        rows, arithmetic = stage.rows if isinstance(stage, Contraction) else stage.keys, self.tile(stage).arithmetic
        return self.settings.pack_rows or not (self.in_place(rows, rows.depth, arithmetic) or self._is_triangle(stage))

    def _is_triangle(self, stage: Contraction | SoftmaxContraction) -> bool:
        """Whether the rows are a packed triangle of float32, and the condition keeps a tile inside it."""
        if not isinstance(stage, Contraction) or not isinstance(read := stage.rows.term, Read):
            return False
        tensor, (row, step) = self.symbols.tensors[read.tensor], map(Index, (stage.rows.index, stage.rows.depth))
        return (
            read.subscripts == (row, step)
            and self.dims[tensor.dims[1]].upto is not None
            and make("<=", step, row) in parts("and", stage.condition)
            and tensor.dtype == self.tile(stage).arithmetic.name == "float32"
        )

    def packs_values(self, stage: SoftmaxContraction) -> bool:
        whole_vectors = (self.dims[stage.values.index].size or 0) % self.isa.lanes == 0
        in_place = self.in_place(stage.values, stage.values.index, self.value_tile().arithmetic)
        return self.settings.pack_values or not whole_vectors or not in_place

    def follows_on(self, name: str) -> bool:
        """Whether this is an input in which another segment's part comes right after this one's."""
        ragged = any(dim.ragged for dim in self.nest.stored_dims(name))
        return ragged and self.symbols.is_argument(name) and self.program.segments != 1

    def prepacks(self, stage: Stage) -> bool:
        """Whether the columns are made of weights alone, and can be packed ahead of any call."""
        if not isinstance(stage, Contraction):
            return False
        term, indices = stage.columns.term, free_indices(stage.columns.term) | {stage.columns.depth}
        nodes = list(walk(term))
        return (
            all(name != SEGMENT and self.dims[name].size for name in indices)
            and all(self.program.is_constant(node.tensor) for node in nodes if isinstance(node, Read))
            and not any(isinstance(node, Length) for node in nodes)
            and any(isinstance(node, Read) for node in nodes)
        )

    def vector_index(self, stage: Loops) -> str | None:
        """The index that plain loops put across the lanes: the one that costs the fewest loads an element."""
        accesses = [*stage.reads, read_of(stage.target)]
        prices = {"still": 0.5, "contiguous": 1.0, "scattered": 2.0 * self.isa.lanes}

        def cost(index: str) -> float:
            inner = accesses[:-1] if stage.reduction else accesses
            loads = 1 + sum(prices[self.nest.step(read, index)] for read in inner)
            across = 1.2 if index in stage.reduced else 1.0  # it ends in a sum across the lanes
            return across * loads / min(self.dims[index].size or self.isa.lanes, self.isa.lanes)

        return min((*reversed(stage.target.dims), *stage.reduced), key=cost, default=None)

    def boundaries(self) -> set[int]:
        """The lengths at which the code takes another path."""
        s, sizes = self.settings, {self.isa.lanes}
        for stage in self.nest.stages:
            if isinstance(stage, Loops):
                sizes |= {s.loop_rows, s.loop_vectors * self.isa.lanes}
                continue
            sizes |= {s.tile_rows, self.tile(stage).width, s.row_block}
            if isinstance(stage, SoftmaxContraction):
                sizes |= {s.value_rows, s.key_block}
            else:
                blocks = {stage.columns.index: self.column_block, stage.rows.depth: self.depth_block(stage)}
                sizes |= {size for index, size in blocks.items() if self.dims[index].ragged}
        return sizes | {self.short_below} | self.short.boundaries() if self.short else sizes

    def length_index(self, group: Group) -> str | None:
        """The index whose extent a portfolio goes by. Over all tokens, that is the size of the batch."""
        indices = (name for stage in group.stages for name in (*stage.target.dims, *stage.reduced))
        return next((name for name in indices if self.dims[name].ragged), None)

    def chunks(self, group: Group) -> dict[str, int]:
        """The size of a piece along each index that the group is cut by, slowest first."""
        s = self.settings
        rows = [st.rows.index for st in group.stages if isinstance(st, Contraction)]
        rows += [st.queries.index for st in group.stages if isinstance(st, SoftmaxContraction)]
        columns = [st.columns.index for st in group.stages if isinstance(st, Contraction)]
        if not rows:
            vectors = [self.vector_index(stage) for stage in group.stages if isinstance(stage, Loops)]
            splits = sorted((n for n in group.splits if self.dims[n].size != 1), key=lambda n: not self.dims[n].ragged)
            return {name: 64 * s.loop_rows if name in vectors else s.loop_rows for name in splits[:1]}
        sizes = {n: self.column_block if n in columns else s.row_block if n in rows else 1 for n in group.splits}
        slowest = columns if s.stationary == "columns" and columns else rows
        return dict(sorted(sizes.items(), key=lambda item: item[0] not in slowest))
