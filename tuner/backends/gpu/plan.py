"""A schedule applied to a program: its kernels, with every size settled. Emitters and features both read it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ragtune.operators import Operator
from ragtune.runtime.target import Target
from tuner.backends.blocks import round_up
from tuner.backends.gpu.shapes import PanelShape, Team, TileShape
from tuner.backends.gpu.storage import Storage
from tuner.lowering.definitions import Symbols
from tuner.lowering.fusion import fuse
from tuner.lowering.nest import Group, build_nest
from tuner.lowering.stages import Contraction, Loops, Operand, SoftmaxContraction, Stage
from tuner.ops import program_of

MOST_SORTED = 1024
"""Segments that the prelude sorts. Past that, blocks so outnumber multiprocessors that their order matters little."""
_USUAL_LENGTH = 64
_SPARE_REGISTERS = 48
"""For addresses, positions and the terms around a product."""
_MOST_WORDS_AHEAD = 32


@dataclass(frozen=True)
class Settings:
    """Every knob, typed. space.py describes them. One that an operator has no use for keeps the value here."""

    arithmetic: str = "float32"
    threads: int = 64
    threads_across: int = 4
    block_rows: int = 64
    block_columns: int = 64
    depth_block: int = 16
    head_block: int = 16
    value_block: int = 16
    prefetch: bool = True
    vector_bytes: int = 16
    loop_threads: int = 64
    loop_turns: int = 1
    row_team: int = 32
    column_team: int = 8
    fuse_tokens: bool = True
    fuse_stages: bool = True
    longest_first: bool = True


@dataclass(frozen=True)
class Kernel:
    """One launch. A block computes one piece: a chunk of each index in `chunks`, in one segment."""

    name: str
    group: Group
    chunks: Mapping[str, int]
    threads: int
    shared_words: int
    registers: int
    """An estimate, for a thread."""


@dataclass(frozen=True)
class Product:
    tile: TileShape
    rows: PanelShape
    columns: PanelShape


@functools.lru_cache(maxsize=256)
def groups_of(operator: Operator, fused: bool, tokens: bool) -> tuple[Symbols, tuple[Group, ...]]:
    """A product has a kernel to itself. Plain loops that follow one another may share one."""
    symbols, stages = fuse(program_of(operator))
    runs = [
        run
        for plain, found in itertools.groupby(stages, lambda stage: isinstance(stage, Loops))
        for run in ([list(found)] if plain and fused else [[stage] for stage in found])
    ]
    nests = [build_nest(symbols, run, "rows", tokens=tokens, side_by_side=False) for run in runs]
    return symbols, tuple(group for nest in nests for group in nest.groups)


class Plan:
    def __init__(self, operator: Operator, schedule: Mapping[str, Any], target: Target) -> None:
        self.settings = s = Settings(**schedule)
        self.target = target
        self.symbols, self.groups = groups_of(operator, s.fuse_stages, s.fuse_tokens)
        self.dims, self.program, self.storage = self.symbols.dims, self.symbols.program, Storage(self.symbols)
        self.stages = [stage for group in self.groups for stage in group.stages]
        self.tensor_cores = s.arithmetic == "bfloat16"
        self._depth_step = 16 if self.tensor_cores else 4

    @functools.cached_property
    def kernels(self) -> list[Kernel]:
        return [self._kernel(f"kernel{number}", group) for number, group in enumerate(self.groups, 1)]

    @functools.cached_property
    def tables(self) -> list[tuple[str, ...] | Kernel]:
        """The running sums that the prelude makes: of areas, and of the pieces of a kernel with ragged chunks."""
        names = {name for group in self.groups for name in group.targets | group.sources}
        areas = sorted({area for name in names if len(area := self.storage.area(name)) > 1})
        ragged = [kernel for kernel in self.kernels if any(self.dims[index].ragged for index in kernel.chunks)]
        return [*areas, *(kernel for kernel in ragged if not kernel.group.over_tokens)]

    @property
    def sorts(self) -> bool:
        by_segment = not all(group.over_tokens for group in self.groups)
        return self.settings.longest_first and by_segment and self.program.segments != 1

    def _kernel(self, name: str, group: Group) -> Kernel:
        stage, s = group.stages[0], self.settings
        if isinstance(stage, Loops):
            chunks = self._loop_chunks(group)
            teams = [self.team(each, chunks) for each in group.stages if isinstance(each, Loops)]
            words = max(team.shared_words(s.loop_threads) for team in teams)
            return Kernel(name, group, chunks, s.loop_threads, words, _SPARE_REGISTERS)
        if isinstance(stage, Contraction):
            products, words = [self.product(stage)], 0
            panels = [products[0].rows, products[0].columns]
        else:
            products = [self.scores(stage), self.mixing(stage)]
            panels = [products[0].rows, products[0].columns, products[1].columns]
            words = 0 if self.tensor_cores else products[1].rows.words + s.block_rows * s.threads_across
        tile, rows, columns = products[-1].tile, panels[0].operand.index, panels[-1].operand.index
        chunks = {index: 1 for index in stage.target.dims if index not in (rows, columns)}
        chunks = {rows: tile.rows, **chunks, columns: tile.columns}
        registers = sum(product.tile.sums for product in products) + max(p.tile.operand_registers for p in products)
        registers += sum(panel.held_words(s.threads) for panel in panels if panel.ahead) + _SPARE_REGISTERS
        registers += 2 * tile.thread_rows * (len(products) - 1)
        return Kernel(name, group, chunks, s.threads, words + sum(panel.words for panel in panels), registers)

    def product(self, stage: Contraction) -> Product:
        s, depth = self.settings, self._fitted(self.settings.depth_block, stage.rows.depth, self._depth_step)
        rows, columns = self._panel(stage.rows, s.block_rows, depth), self._panel(stage.columns, s.block_columns, depth)
        return Product(self._tile(columns, s.threads_across), rows, columns)

    def scores(self, stage: SoftmaxContraction) -> Product:
        s, depth = self.settings, self._fitted(self.settings.head_block, stage.keys.depth, self._depth_step)
        keys = self._panel(stage.keys, s.block_columns, depth, self.holds_queries(stage))
        queries = self._panel(stage.queries, s.block_rows, depth, again=False)
        return Product(self._tile(keys, self._softmax_across), queries, keys)

    def mixing(self, stage: SoftmaxContraction) -> Product:
        """The softmax's weights times the values. Tensor cores take the weights from registers, not from a panel."""
        s, across = self.settings, self._softmax_across
        count = self._fitted(s.value_block, stage.values.index, 16 if self.tensor_cores else across)
        values = self._panel(stage.values, count, s.block_columns, self.holds_queries(stage))
        weights = Operand(stage.score, stage.queries.index, stage.keys.index)
        return Product(self._tile(values, across), PanelShape(weights, s.block_rows, s.block_columns), values)

    def holds_queries(self, stage: SoftmaxContraction) -> bool:
        """Whether the queries' whole depth stays in shared memory."""
        return self.settings.head_block >= (self.dims[stage.keys.depth].size or math.inf)

    @property
    def _softmax_across(self) -> int:
        """With tensor cores a warp has whole rows, so that a row's maximum needs no shared memory."""
        return 4 if self.tensor_cores else self.settings.threads_across

    def _fitted(self, block: int, index: str, step: int) -> int:
        return min(block, round_up(self.dims[index].size or block, step))

    def _tile(self, columns: PanelShape, across: int) -> TileShape:
        s = self.settings
        run = 2 if self.tensor_cores else 1 if columns.along_depth else math.gcd(columns.count // across, 4)
        return TileShape(s.block_rows, columns.count, s.threads // across, across, run, self.tensor_cores)

    def _panel(self, operand: Operand, count: int, depth: int, again: bool = True) -> PanelShape:
        s, storage, lanes = self.settings, self.storage, 2 if self.tensor_cores else 1
        along_depth = storage.runs_along(operand.depth, operand.term) >= storage.runs_along(operand.index, operand.term)
        inner = operand.depth if along_depth else operand.index
        width = max(storage.width(inner, s.vector_bytes // 4 * lanes), lanes)
        loaded = sum(width // storage.lanes_a_word(r.tensor) for r in storage.vector_reads(inner, width, operand.term))
        held = math.ceil(count * depth / width / s.threads) * loaded
        ahead = s.prefetch and again and 0 < held <= _MOST_WORDS_AHEAD
        return PanelShape(operand, count, depth, along_depth, lanes, width, loaded, ahead)

    def team(self, stage: Loops, chunks: Mapping[str, int]) -> Team:
        s, storage, reduction = self.settings, self.storage, stage.reduction
        inner = next((dim.name for dim in reversed(storage.dims(stage.target.name))), None)
        narrow = any(storage.lanes_a_word(read.tensor) == 2 for read in stage.reads)
        lanes = s.vector_bytes // (2 if narrow else 4)
        width = storage.width(inner, lanes, chunks.get(inner, lanes)) if inner else 1
        if not reduction:
            return Team(inner, width, 1)
        size = self.dims[reduction.index].size
        along = storage.runs_along(reduction.index, reduction.term)
        if along > (storage.runs_along(inner, reduction.term) if inner else 0) or inner is None:
            inner, width, wanted = reduction.index, storage.width(reduction.index, lanes), s.row_team
            steps = size // width if size else wanted
        else:
            wanted, steps = s.column_team, size // 8 if size else s.column_team
        return Team(inner, width, min(wanted, s.loop_threads, 1 << max(steps.bit_length() - 1, 0)), reduction)

    def _loop_chunks(self, group: Group) -> dict[str, int]:
        """Inner indices first, until the stage with the least to do has work for every thread."""

        def threads_for_one(stage: Stage) -> float:
            assert isinstance(stage, Loops)
            team, whole = self.team(stage, {}), [self.dims[n] for n in stage.target.dims if n not in group.splits]
            results = math.prod(dim.size or dim.typical or _USUAL_LENGTH for dim in whole)
            return results * team.size / team.results

        room = self.settings.loop_threads * self.settings.loop_turns / min(map(threads_for_one, group.stages))
        chunks: dict[str, int] = {}
        for dim in reversed(self.storage.dims(group.stages[-1].target.name)):
            if dim.name in group.splits:
                chunks[dim.name] = min(1 << max(int(room).bit_length() - 1, 0), dim.size or 1 << 30)
                room /= chunks[dim.name]
        return dict(reversed(chunks.items()))

    def boundaries(self) -> set[int]:
        """The lengths at which a ragged loop starts another piece or another turn."""
        sizes = {size for kernel in self.kernels for index, size in kernel.chunks.items() if self.dims[index].ragged}
        for kernel in self.kernels:
            for stage in kernel.group.stages:
                if isinstance(stage, Loops):
                    step = self.team(stage, kernel.chunks).size
                else:
                    step = self.settings.depth_block if isinstance(stage, Contraction) else self.settings.block_columns
                sizes |= {step for index in stage.reduced if self.dims[index].ragged}
        return sizes
