"""Stages with no register tile in them: vector loops, around at most one reduction."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tuner.backends.codegen.tir import select
from tuner.backends.cpu.llvm import least
from tuner.backends.cpu.memory import ScratchAllocator
from tuner.backends.cpu.nodes import (
    Jam,
    NarrowRows,
    RankLoop,
    ScanLoop,
    ScatterLoop,
    SortKeys,
    VectorLoop,
    VectorReduction,
)
from tuner.backends.cpu.reductions import reduce, reduce_narrow_rows
from tuner.backends.cpu.scans import emit_scan
from tuner.backends.cpu.scattering import emit_scatter, emit_zeros
from tuner.backends.cpu.scope import Scope
from tuner.backends.cpu.selection import emit_selection
from tuner.backends.cpu.sorting import emit_sort
from tuner.backends.cpu.turns import each_turn
from tuner.lowering.definitions import read_of
from tuner.lowering.stages import Stage
from tuner.lowering.tiles import Loop, Node, Store


class LoopsEmitter:
    def __init__(self, stage: Stage, allocator: ScratchAllocator) -> None:
        self.stage, self.allocator = stage, allocator

    def emit(self, scopes: list[Scope], nodes: Iterable[Node]) -> None:
        """Follow the tile IR. There is a scope for each of a turn's vectors, in each row that is jammed."""
        for node in nodes:
            match node:
                case Loop():
                    self._loop(scopes, node)
                case Jam():
                    self._jam(scopes, node)
                case VectorLoop():
                    self._vector_loop(scopes, node)
                case NarrowRows():
                    self._narrow_rows(scopes[0], node)
                case ScanLoop():
                    self._scan(scopes, node)
                case RankLoop():
                    for inner in scopes:
                        emit_selection(inner, node, self.allocator)
                case ScatterLoop():
                    if node.stage.scatter.adds:
                        emit_zeros(scopes[0], node, None)
                    emit_scatter(scopes[0], node, None)
                case SortKeys():
                    emit_sort(scopes[0], node.route)
                case VectorReduction():
                    scopes = self._reduction(scopes, node)
                case Store():
                    for inner in scopes:
                        inner.write(node.target, inner.stored(node.target, node.value))

    def _loop(self, scopes: list[Scope], loop: Loop) -> None:
        code, (start, stop) = scopes[0].code, scopes[0].span(loop.index)
        with code.loop(start, stop, loop.block) as first:
            if loop.index in self.stage.reduced:
                block = {loop.index: (first, code.let(least(first + loop.block, stop)))}
                self.emit([replace(scope, pieces={**scope.pieces, **block}) for scope in scopes], loop.body)
            else:
                self.emit([scope.at({loop.index: first}) for scope in scopes], loop.body)

    def _jam(self, scopes: list[Scope], jam: Jam) -> None:
        code, (start, stop) = scopes[0].code, scopes[0].span(jam.index)
        whole = code.let(stop - (stop - start) % (jam.after or jam.rows))
        with code.loop(*((whole, stop) if jam.after else (start, whole)), jam.rows) as first:
            self.emit([scope.at({jam.index: first + row}) for row in range(jam.rows) for scope in scopes], jam.body)

    def _vector_loop(self, scopes: list[Scope], loop: VectorLoop) -> None:
        each_turn(scopes, loop.vectors, scopes[0].span(loop.vectors.index), lambda inner: self.emit(inner, loop.body))

    def _narrow_rows(self, scope: Scope, node: NarrowRows) -> None:
        if node.reduction:
            self.emit([reduce_narrow_rows(scope, node, node.reduction)], node.body)
            return
        (start, stop), width = scope.span(node.index), scope.extent(node.minor) if node.minor else 1
        with scope.code.loop(start, stop, node.lanes // width) as first:
            rows = scope.across_rows(node.index, first, stop, node.minor, node.lanes)
            rows.prefetch_streams(node.index, self.stage.value, read_of(self.stage.target))
            self.emit([rows], node.body)

    def _scan(self, scopes: list[Scope], loop: ScanLoop) -> None:
        def finish(rows: list[Scope]) -> None:
            if loop.scan.window.last is not None:
                for scope in rows:
                    scope.prefetch_streams(loop.scan.window.row, read_of(self.stage.target))
            self.emit(rows, loop.body)

        emit_scan(scopes, loop.scan, self.allocator, finish)

    def _reduction(self, scopes: list[Scope], node: VectorReduction) -> list[Scope]:
        if node.lookahead and not node.along:
            self._fetch_later_results(scopes)
        totals = reduce(scopes, node)
        if node.resumes:
            later, target = scopes[0].span(node.reduction.index)[0] > 0, read_of(self.stage.target)
            assert not isinstance(later, bool)
            totals = [new + select(later, each.read(target), 0.0) for each, new in zip(scopes, totals, strict=True)]
        return [scope.with_total(total) for scope, total in zip(scopes, totals, strict=True)]

    def _fetch_later_results(self, scopes: list[Scope]) -> None:
        """Those of later segments. A store that misses the cache would hold up the rows that are fetched ahead."""
        nest, target = scopes[0].segment.plan.nest, read_of(self.stage.target)
        if nest.symbols.is_argument(target.tensor) and not any(dim.ragged for dim in nest.stored_dims(target.tensor)):
            for scope in scopes:
                if scope.vector and nest.step(target, scope.vector) == "contiguous":
                    scope.code.prefetch_stream(scope.address(target), scope.lanes)
