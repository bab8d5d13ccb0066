"""Matrix products in the tile IR: their blocks, which operands are copied, and what is fetched ahead."""

from __future__ import annotations

import math
from dataclasses import replace

from ragtune.runtime.target import Target
from tuner.backends.blocks import round_up
from tuner.backends.cpu.isa import PAGE_BYTES, isa_of
from tuner.backends.cpu.microkernels import micro_kernels
from tuner.backends.cpu.microkernels.portable import MULTIPLY_ADD
from tuner.backends.cpu.microkernels.record import MicroKernel
from tuner.backends.cpu.nodes import (
    SHALLOW,
    PanelsLoad,
    Place,
    Prefetch,
    QuantisedLoad,
    RegisterTile,
    RowsLoad,
    TileDot,
)
from tuner.backends.cpu.schedule import ContractionSchedule, ProductSchedule, SoftmaxSchedule
from tuner.lowering.algebra import coefficient, make, parts, reads
from tuner.lowering.nest import Nest
from tuner.lowering.products import is_weights
from tuner.lowering.quantised import quantised_columns
from tuner.lowering.stages import Contraction, Operand, SoftmaxContraction
from tuner.lowering.tiles import Fold, Loop, Node, Softmax, Store, nested, weights_of
from tuner.ops.ir import Index, Read

_PREFETCH_LIMIT = 512
"""Rows longer than this are streams that the CPU finds by itself."""


def loads_along_depth(nest: Nest, operand: Operand, prefer: bool) -> bool:
    """Whether a vector of the operand is cheaper to load along the reduction. `prefer` settles a tie."""
    depth, items = (
        sum(nest.step(read, index) == "scattered" for read in reads(operand.term))
        for index in (operand.depth, operand.index)
    )
    return prefer if depth == items else depth < items


class ProductTiler:
    def __init__(self, nest: Nest, target: Target) -> None:
        self.nest, self.symbols, self.dims, self.lanes = nest, nest.symbols, nest.symbols.dims, isa_of(target).lanes
        self.kernels = micro_kernels(nest.symbols.program.precision, target)

    def contraction(self, stage: Contraction, schedule: ContractionSchedule) -> tuple[Node, ...]:
        """
        for row block, column block:
            for depth block:                       # unless one block takes it all
                load the rows and the columns
                total += rows * columns            # a tile at a time
                    store value(total)             # after the last block

        With a fold, the loop over its index is the inner one, and the store follows that.
        """
        rows, columns, depth = stage.rows, stage.columns, stage.rows.depth
        form = quantised_columns(self.symbols, stage)
        kernel = self._kernel(schedule, masked=stage.condition is not None)
        if form and form.bits == 8 and kernel.packing.short_sums:  # Whole bytes would overflow its sums of 16 bits.
            kernel = MULTIPLY_ADD
        if form and form.bits == 4:
            kernel = kernel.for_small_columns()
        kernel = self.kernels["float32"] if depth in self.symbols.exact else kernel
        if not form and is_weights(self.symbols, columns) and loads_along_depth(self.nest, rows, prefer=True):
            kernel = kernel.with_zero_points()
        in_place = self._in_place(rows, depth, kernel) or self._is_triangle(stage, kernel)
        tile = self._tile(kernel, schedule, padded=schedule.pack_rows or not in_place)
        if (needed := math.ceil((self.dims[columns.index].size or tile.width) / self.lanes)) < tile.vectors:
            tile = tile.narrowed(needed)  # The knobs were chosen for a wider stage.
        block, size = schedule.depth_block * kernel.packing.depth, self.dims[depth].size
        if size:  # A fixed depth is cut evenly.
            whole = math.lcm(self.lanes * kernel.packing.depth, form.group if form else 1)
            block = round_up(math.ceil(size / math.ceil(size / block)), whole)
        column_block, banded = schedule.column_panels * tile.width, depth if stage.condition else None

        bound, along_depth = is_weights(self.symbols, columns), loads_along_depth(self.nest, columns, prefer=False)
        if bound and not (form or stage.condition or kernel.in_pairs or kernel.in_squares) and schedule.streams > 1:
            pages = 4 * tile.width * (block // kernel.packing.depth) // PAGE_BYTES
            tile = replace(tile, streams=max(1, min(schedule.streams, pages)), unroll=1)
        streams = not bound and not along_depth
        panels = PanelsLoad(
            columns,
            tile,
            items=column_block,
            depth=block,
            place="bound" if bound else "scratch",
            along_depth=along_depth,
            banded=None if bound else banded,
            streams=streams,
            prefetch=streams and schedule.prefetch,
        )
        prefetch = self._prefetches(panels, schedule.stationary) if schedule.prefetch else ()
        stationary, store = schedule.stationary, Store(stage.target, stage.value)
        if form:
            few_rows, prefetch, stationary = schedule.unpack_rows, (), "rows"
            panels = QuantisedLoad(columns, tile, column_block, block, "bound", True, form=form, few_rows=few_rows)
        name, finish = ("dot", Fold(stage.fold)) if stage.fold else ("total", store)
        dot = TileDot(rows, columns, stage.condition, name, tile, stationary, prefetch=prefetch, body=(finish,))

        outer = [Loop(name) for name in stage.target.dims if name not in (rows.index, columns.index)]
        sides = [Loop(rows.index, schedule.row_block), Loop(columns.index, column_block)]
        loads: list[Node] = [self._rows(rows, tile, schedule.row_block, block, banded), panels]
        steps = [Loop(depth, block, stage.condition)] if not size or size > block else []
        if not stage.fold:
            return nested([*outer, *sides, *steps], *loads, dot)
        if stage.fold.index == rows.index:
            sides, loads = sides[::-1], loads[::-1]
        once = 0 if steps else 1  # With one block of the depth, the side that is kept is loaded once.
        return nested([*outer, sides[0]], *loads[:once], *nested([sides[1], *steps], *loads[once:], dot), store)

    def softmax(self, stage: SoftmaxContraction, schedule: SoftmaxSchedule) -> tuple[Node, ...]:
        """
        for block of queries:
            for panel of queries: load the queries
            for block of keys:
                load the keys and the values
                for panel of queries:
                    dot += keys * queries
                    weight = online softmax of dot
                    total += weight * values
            store value(total)
        """
        queries, keys, values, key_block = stage.queries, stage.keys, stage.values, schedule.key_block
        depth, columns = self.dims[keys.depth].size or 1, self.dims[values.index].size or 1
        outer = [Loop(name) for name in stage.target.dims if name not in (queries.index, values.index)]
        kernel, banded = self._kernel(schedule, masked=False), keys.index if stage.condition else None
        tile = self._tile(kernel, schedule, padded=schedule.pack_rows or not self._in_place(keys, keys.depth, kernel))
        kernel = self._kernel(schedule, masked=True)
        value_tile = RegisterTile(kernel, schedule.value_rows, schedule.value_vectors, self.lanes, schedule.unroll)
        in_place = not schedule.pack_values and columns % self.lanes == 0
        in_place = in_place and self._in_place(values, values.index, kernel)
        prefetch: tuple[Prefetch, ...] = ()
        if schedule.prefetch and outer and max(depth, columns) <= _PREFETCH_LIMIT:
            prefetch = ("next head",)

        along_queries, along_values = (loads_along_depth(self.nest, each, prefer=False) for each in (queries, values))
        load_queries = PanelsLoad(queries, tile, schedule.row_block, depth, "scratch", along_queries)
        load_keys = self._rows(keys, tile, key_block, depth, banded)
        place: Place = "in place" if in_place else "scratch"
        load_values = PanelsLoad(values, value_tile, columns, key_block, place, along_values, banded)
        each_panel = [Loop(queries.index, tile.width)]
        attend = nested(
            each_panel,
            TileDot(keys, queries, None, "dot", tile, narrows=True, prefetch=prefetch),
            Softmax(stage),
            TileDot(weights_of(stage), values, stage.condition, "total", value_tile, prefetch=prefetch),
        )
        return nested(
            [*outer, Loop(queries.index, schedule.row_block)],
            *nested(each_panel, load_queries),
            Loop(keys.index, key_block, stage.condition, body=(load_keys, load_values, *attend)),
            Store(stage.target, stage.value),
        )

    def _kernel(self, schedule: ProductSchedule, masked: bool) -> MicroKernel:
        """A scale is shared along the reduction, so with int8 a masked term would reach rows that exclude it."""
        chosen = self.kernels[schedule.arithmetic]
        return self.kernels.get("bfloat16", MULTIPLY_ADD) if masked and chosen.packing.scaled else chosen

    def _tile(self, kernel: MicroKernel, schedule: ProductSchedule, padded: bool) -> RegisterTile:
        rows, vectors = schedule.tile_rows, schedule.tile_vectors
        return RegisterTile(kernel, rows, vectors, self.lanes, schedule.unroll, schedule.tail_step, padded)

    def _rows(self, operand: Operand, tile: RegisterTile, items: int, depth: int, banded: str | None) -> RowsLoad:
        along_depth = loads_along_depth(self.nest, operand, prefer=True)
        return RowsLoad(operand, tile, items, depth, "scratch" if tile.padded else "in place", along_depth, banded)

    def _prefetches(self, columns: PanelsLoad, stationary: str) -> tuple[Prefetch, ...]:
        """What streams from memory is fetched while the tiles before it compute."""
        found: list[Prefetch] = []
        if columns.place == "bound" and stationary == "rows":
            found.append("next panel")
        elif not columns.tile.padded:
            found.append("next rows")
        if isinstance(read := columns.operand.term, Read) and self._follows_on(read.tensor):
            found.append("next segment")
        if columns.streams or columns.depth <= SHALLOW:
            found.append("result")
        return tuple(found)

    def _follows_on(self, name: str) -> bool:
        """Whether this is an input in which another segment's part comes right after this one's."""
        ragged = any(dim.ragged for dim in self.nest.stored_dims(name))
        return ragged and self.symbols.is_argument(name) and self.symbols.program.segments != 1

    def _in_place(self, operand: Operand, along: str, kernel: MicroKernel) -> bool:
        """Whether a tile could read the operand where it lies, with `along` as the contiguous index."""
        read, packing = operand.term, kernel.packing
        if not isinstance(read, Read) or self.symbols.unproven(read) or self.nest.step(read, along) != "contiguous":
            return False
        tensor = self.symbols.tensors[read.tensor]
        other = operand.index if along == operand.depth else operand.depth
        whole_words = packing.depth == 1 or (along == operand.depth and (self.dims[along].size or 1) % 2 == 0)
        regular = all(coefficient(subscript, other) is not None for subscript in read.subscripts)
        triangle = any(self.dims[name].upto for name in tensor.dims)
        return tensor.dtype == packing.dtype and not packing.scaled and whole_words and regular and not triangle

    def _is_triangle(self, stage: Contraction, kernel: MicroKernel) -> bool:
        """Whether the rows are a packed triangle of float32, and the condition keeps a tile inside it."""
        if not isinstance(read := stage.rows.term, Read):
            return False
        tensor, (row, step) = self.symbols.tensors[read.tensor], map(Index, (stage.rows.index, stage.rows.depth))
        return (
            read.subscripts == (row, step)
            and self.dims[tensor.dims[1]].upto is not None
            and make("<=", step, row) in parts("and", stage.condition)
            and tensor.dtype == kernel.packing.dtype == "float32"
        )
