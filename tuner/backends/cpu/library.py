"""The four generated functions that driver.c calls: task, weigh, layout and prelude."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

from ragtune.runtime.executors.cpu.convention import SEGMENTS, THREADS
from tuner.backends.codegen.tir import Int, Span, Value, compare, divide_up, select, value_of
from tuner.backends.cpu import slots
from tuner.backends.cpu.contraction import ContractionEmitter
from tuner.backends.cpu.layout import LibraryLayout, VariantPart
from tuner.backends.cpu.llvm import Code, Pointer, least
from tuner.backends.cpu.loops import LoopsEmitter
from tuner.backends.cpu.memory import STAGING_BYTES, ScratchAllocator, Segment
from tuner.backends.cpu.nodes import QuantisedLoad, ScatterLoop, SegmentsInLanes
from tuner.backends.cpu.online_softmax import OnlineSoftmaxEmitter
from tuner.backends.cpu.plan import Plan
from tuner.backends.cpu.quantised_contraction import QuantisedEmitter
from tuner.backends.cpu.scattering import Ownership, emit_scatter, emit_zeros
from tuner.backends.cpu.scope import Scope
from tuner.backends.cpu.segment_lanes import emit_tiny_segments
from tuner.backends.cpu.weights import PackedWeights
from tuner.lowering.definitions import Route
from tuner.lowering.nest import Group
from tuner.lowering.stages import Contraction, Loops, Scan, SoftmaxContraction
from tuner.lowering.tiles import ByLength, Node, Pieces, TiledStage, find
from tuner.ops.ir import SEGMENT

_ELEMENT_WORK = 8.0
"""An element that plain loops or a packer move takes about as long as this many multiply-adds in a tile."""


@dataclass(frozen=True)
class _Unit:
    """What the driver knows as a group: a group of a variant's nest, or the packing of one weight."""

    part: VariantPart
    source: Group | PackedWeights
    chunks: Mapping[str, int]
    body: tuple[Node, ...] = ()

    @property
    def tensors(self) -> list[str]:
        if isinstance(self.source, PackedWeights):
            return self.source.sources
        return sorted(self.source.targets | self.source.sources)

    @property
    def route(self) -> Route | None:
        return self.part.variant.nest.route_of(self.source) if isinstance(self.source, Group) else None

    @property
    def scatter(self) -> ScatterLoop | None:
        """If all segments add into one target."""
        return find(self.body, ScatterLoop)[0] if isinstance(self.source, Group) and self.source.scattering else None

    @property
    def tapers(self) -> bool:
        """Under a condition the last rows tend to cost most, so they go first and cheap pieces fill in at the end."""
        stages = self.source.stages if isinstance(self.source, Group) else ()
        return any(isinstance(stage, Contraction | SoftmaxContraction) and stage.condition for stage in stages)


class LibraryEmitter:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.code = plan, Code(plan.isa)
        self.layout = LibraryLayout(self.code, plan)
        self.launches: list[list[_Unit]] = [[] for _ in range(1 + max(len(each.launches) for each in plan.variants))]
        for part in self.layout.parts:  # Variants compute different segments, so their launches run side by side.
            self.launches[0] += [_Unit(part, w, {w.load.operand.index: w.width}) for w in part.weights.values()]
            for launch in part.variant.launches:
                pieces = find(launch.body, Pieces)
                self.launches[launch.number] += [_Unit(part, each.group, each.chunks, each.body) for each in pieces]
        self.units = [unit for launch in self.launches for unit in launch]
        self.allocated_bytes = STAGING_BYTES

    def emit(self) -> Code:
        code = self.code
        with code.function("ragtune_task", 3) as (frame, state, task):
            for kernel in self.plan.micro_kernels:
                if kernel.source:
                    code.import_llvm(kernel.source)
            self._each_unit(task, lambda unit: self._task(unit, frame, state, task))
        with code.function("ragtune_weigh", 4) as (frame, state, task, weights):
            self._each_unit(task, lambda unit: self._weigh(unit, frame, state, task, weights))
        with code.function("ragtune_layout", 2) as (frame, state):
            self.layout.emit_layout(frame, state, self.allocated_bytes, [len(launch) for launch in self.launches])
        with code.function("ragtune_prelude", 2) as (frame, state):
            self.layout.emit_prelude(frame, state)
        return code

    def _each_unit(self, task: Pointer, emit: Callable[[_Unit], None]) -> None:
        chosen = self.code.load(task + slots.GROUP)
        for number, unit in enumerate(self.units):
            with self.code.when(compare("==", chosen, number)):
                emit(unit)

    def _segment_count(self, unit: _Unit, frame: Pointer, state: Pointer) -> Int:
        """As the driver sees them. A scatter's one segment is the batch, and its pieces are shares of the target."""
        if isinstance(unit.source, PackedWeights):
            return unit.source.copies
        if unit.route:
            return unit.part.variant.dims[unit.route.group].size or 0
        return 1 if unit.source.over_tokens or unit.scatter else unit.part.segment_count(frame, state)

    def _segment(self, unit: _Unit, frame: Pointer, state: Pointer, index: Value) -> tuple[Segment, Value | None]:
        """With the test for whether the unit has work there."""
        if isinstance(unit.source, PackedWeights):  # `bind` has no offsets
            return Segment(self.code, unit.part.variant, unit.part.slots, frame, index), None
        if unit.route:
            segment = unit.part.segment(frame, None).of_key(unit.route, state, index)
            return segment, value_of(segment.length(unit.route.row)) > 0
        segment = unit.part.segment(frame, None if unit.source.over_tokens else index)
        return segment, segment.is_chosen()

    def _piece_counts(self, unit: _Unit, segment: Segment) -> dict[str, Int]:
        return {name: self.code.let(divide_up(segment.extent(name), size)) for name, size in unit.chunks.items()}

    def _task(self, unit: _Unit, frame: Pointer, state: Pointer, task: Pointer) -> None:
        code, part = self.code, unit.part
        first, last = code.load(task + slots.FIRST), code.load(task + slots.LAST)
        first_piece, last_piece = code.load(task + slots.FIRST_PIECE), code.load(task + slots.LAST_PIECE)
        scratch = code.load(task + slots.TASK_SCRATCH)
        frame = code.preload(frame, [SEGMENTS, *part.slots.arguments.values(), *part.slots.extents.values()])
        regions = [part.slots.regions[name] for name in unit.tensors if name in part.slots.regions]
        state = code.preload(state, [slots.SHARED_AT, slots.PACKED_AT, *regions])
        if unit.scatter:
            self._scatter(unit, unit.scatter, frame, state, (first_piece, last_piece), scratch)
            return
        stop = least(last, self._segment_count(unit, frame, state))
        if tiny := find(unit.body, SegmentsInLanes):
            assert isinstance(unit.source, Group)
            left = emit_tiny_segments(part.segment(frame, None), unit.source, tiny[0], (first, stop))
            stop = select(left, stop, first)
        with self._each_segment(unit, frame, state, (first, stop), scratch) as scope:
            self._pieces(unit, scope, (first_piece, last_piece), state, scratch)

    @contextmanager
    def _each_segment(self, unit: _Unit, frame: Pointer, state: Pointer, span: Span, scratch: Value) -> Iterator[Scope]:
        """A loop over those of these segments in which the unit has work."""
        code, part, prelude = self.code, unit.part, self.plan.driver.prelude
        # Without the prelude's tables, a task adds up the sizes of the segments before its own.
        running = {name: code.variable(0) for name in unit.tensors if name in part.slots.flat and not prelude}
        if running:
            with code.loop(0, span[0]) as index:
                segment = part.segment(frame, index)
                for name, start in running.items():
                    start.set(start.get() + segment.elements_held(name))

        with code.loop(*span) as index:
            segment, chosen = self._segment(unit, frame, state, index)
            for tiny in find(unit.body, SegmentsInLanes):
                long = value_of(segment.length(self.plan.program.offsets[0])) > tiny.rows
                chosen = long if chosen is None else chosen & long

            def flat_start(name: str) -> Int:
                return code.load(part.table(frame, state, name) + index) if prelude else running[name].get()

            with code.when(chosen):
                shared = (name for name in unit.tensors if name not in part.slots.private)
                storage = {name: segment.storage(name, state, flat_start) for name in shared}
                indices = {unit.route.group if unit.route else SEGMENT: index}
                yield Scope(code, segment, storage, Pointer.at(scratch, "float32"), {}, unit.chunks, indices)
            for name, start in running.items():
                start.set(start.get() + segment.elements_held(name))

    def _scatter(
        self, unit: _Unit, node: ScatterLoop, frame: Pointer, state: Pointer, own: Span, scratch: Value
    ) -> None:
        code, target = self.code, node.stage.target.name
        ownership = Ownership(own, code.load(frame + THREADS)) if node.shared else None
        if node.stage.scatter.adds:
            batch = unit.part.segment(frame, None)
            storage = {target: batch.storage(target, state)}
            emit_zeros(Scope(code, batch, storage, Pointer.at(scratch, "float32"), {}, {}, {}), node, ownership)
        with self._each_segment(unit, frame, state, (0, code.load(frame + SEGMENTS)), scratch) as scope:
            emit_scatter(scope, node, ownership)

    def _pieces(self, unit: _Unit, scope: Scope, wanted: Span, state: Pointer, scratch: Value) -> None:
        code, segment, layout = self.code, scope.segment, unit.part.slots
        counts, storage = self._piece_counts(unit, segment), dict(scope.storage)
        count = _product(counts.values())
        is_whole = isinstance(count, int) and count == 1
        with nullcontext(value_of(0)) if is_whole else code.loop(wanted[0], least(wanted[1], count)) as piece:
            pieces = self._spans(unit, segment, counts, piece)
            for name in (name for name in unit.tensors if name in layout.private):
                address = scratch + code.load(state + layout.regions[name])
                origins = {index: span[0] for index, span in pieces.items()}
                storage[name] = segment.private_storage(name, layout.private[name], address, origins)
            scope = replace(scope, storage=storage, pieces=pieces)
            packed = Pointer.at(code.load(state + slots.PACKED_AT), "float32")
            if isinstance(unit.source, PackedWeights):
                unit.source.emit(scope, packed)
            else:
                self._stages(unit, unit.body, scope, scratch, packed)

    def _spans(self, unit: _Unit, segment: Segment, counts: Mapping[str, Int], piece: Value) -> dict[str, Span]:
        spans: dict[str, Span] = {}
        for name, count in reversed(list(counts.items())):
            if isinstance(count, int) and count == 1:
                continue
            place, piece = piece % count, self.code.let(piece // count)
            place = count - 1 - place if unit.tapers and segment.symbols.dims[name].ragged else place
            start, size = self.code.let(place * unit.chunks[name]), unit.chunks[name]
            spans[name] = start, self.code.let(least(start + size, segment.extent(name)) if size > 1 else start + 1)
        return spans

    def _stages(self, unit: _Unit, nodes: Iterable[Node], scope: Scope, scratch: Value, packed: Pointer) -> None:
        code = self.code
        for node in nodes:
            if isinstance(node, ByLength):  # The short side comes first.
                with code.when(scope.segment.extent(node.index) < node.threshold) if node.short else code.otherwise():
                    self._stages(unit, node.body, scope, scratch, packed)
            if not isinstance(node, TiledStage):
                continue
            allocator = ScratchAllocator(code, scratch)
            if isinstance(node.stage, Contraction):
                weights = unit.part.weights.get(node.stage.target.name)
                emitter = QuantisedEmitter if find(node.body, QuantisedLoad) else ContractionEmitter
                emitter(scope, node, allocator, weights, packed).emit(node.body)
            elif isinstance(node.stage, SoftmaxContraction):
                OnlineSoftmaxEmitter(scope, node, allocator).emit(node.body)
            else:
                LoopsEmitter(node.stage, allocator).emit([scope], node.body)
            self.allocated_bytes = max(self.allocated_bytes, allocator.bytes)

    def _weigh(self, unit: _Unit, frame: Pointer, state: Pointer, task: Pointer, weights: Pointer) -> None:
        code = self.code
        count = code.let(least(code.load(task + slots.LAST), self._segment_count(unit, frame, state)))
        code.store(task + slots.LAST, count)
        with code.loop(0, count) as index:
            if unit.scatter:
                segment, chosen = unit.part.segment(frame, None), None
                pieces: Int = code.load(frame + THREADS) if unit.scatter.shared else 1
            else:
                segment, chosen = self._segment(unit, frame, state, index)
                pieces = _product(self._piece_counts(unit, segment).values())
            work = self._work(unit, segment)
            code.store(weights + 2 * index, pieces)
            floats = (weights + (2 * index + 1)).as_kind("float32")
            code.store(floats, work if chosen is None else select(chosen, work, _ELEMENT_WORK))
            code.store(floats + 1, value_of(float(unit.tapers)))

    def _work(self, unit: _Unit, segment: Segment) -> Value:
        """In multiply-adds. Only its order of magnitude and its ratios matter."""
        if isinstance(unit.source, PackedWeights):
            return value_of(_ELEMENT_WORK * unit.source.words / unit.source.copies)

        def volume(*indices: str) -> Value:
            sizes = (value_of(segment.extent(name)).cast("float32") for name in indices)
            return functools.reduce(operator.mul, sizes, value_of(1.0))

        work = value_of(20 * _ELEMENT_WORK)
        for stage in unit.source.stages:
            work = work + volume(*stage.target.dims) * _ELEMENT_WORK
            if isinstance(stage, SoftmaxContraction):
                work = work + volume(*stage.target.dims, stage.keys.index) * 2.5
            elif stage.indices != stage.target.dims and not (
                isinstance(stage, Loops) and isinstance(stage.reduction, Scan)
            ):
                work = work + volume(*stage.indices) * (1.0 if isinstance(stage, Contraction) else _ELEMENT_WORK)
            if isinstance(stage, Contraction):
                work = work + volume(stage.columns.index, stage.columns.depth) * _ELEMENT_WORK
        return work


def _product(factors: Iterable[Int]) -> Int:
    return functools.reduce(operator.mul, factors, 1)
