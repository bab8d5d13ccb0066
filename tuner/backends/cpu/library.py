"""The four generated functions that driver.c calls: task, weigh, layout and prelude."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from ragtune.runtime.executors.cpu.convention import SEGMENTS
from tuner.backends.codegen.tir import Int, Span, Value, compare, divide_up, round_up, value_of
from tuner.backends.cpu import slots
from tuner.backends.cpu.contraction import ContractionEmitter
from tuner.backends.cpu.llvm import Code, Pointer, greatest, least
from tuner.backends.cpu.loops import emit_loops
from tuner.backends.cpu.memory import STAGING_BYTES, ScratchAllocator, Segment, TensorSlots, capped_sum
from tuner.backends.cpu.online_softmax import OnlineSoftmaxEmitter
from tuner.backends.cpu.plan import Plan
from tuner.backends.cpu.scope import Scope
from tuner.backends.cpu.weights import PackedWeights
from tuner.lowering.nest import Group
from tuner.lowering.stages import Contraction, Loops, SoftmaxContraction
from tuner.lowering.tiles import ByLength, Node, Pieces, TiledStage, find
from tuner.ops.ir import SEGMENT

_ELEMENT_WORK = 8.0
"""An element that plain loops or a packer move takes about as long as this many multiply-adds in a tile."""


@dataclass(frozen=True)
class _Unit:
    """What the driver knows as a group: a group of the nest, or the packing of one weight."""

    source: Group | PackedWeights
    chunks: Mapping[str, int]
    body: tuple[Node, ...] = ()

    @property
    def tensors(self) -> list[str]:
        if isinstance(self.source, PackedWeights):
            return self.source.sources
        return sorted(self.source.targets | self.source.sources)

    @property
    def tapers(self) -> bool:
        """Under a condition the last rows tend to cost most, so they go first and cheap pieces fill in at the end."""
        stages = self.source.stages if isinstance(self.source, Group) else ()
        return any(not isinstance(stage, Loops) and stage.condition for stage in stages)


class LibraryEmitter:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.code, self.layout = plan, Code(), TensorSlots(plan)
        self.weights: dict[str, PackedWeights] = {}
        self.packed_words = 0
        for name, load in plan.bound_loads.items():
            self.weights[name] = PackedWeights(plan.symbols, load, self.packed_words)
            self.packed_words += -(-self.weights[name].words // 16) * 16
        self.launches = [[_Unit(each, {each.load.operand.index: each.width}) for each in self.weights.values()]]
        for launch in plan.launches:
            self.launches.append([_Unit(each.group, each.chunks, each.body) for each in find(launch.body, Pieces)])
        self.units = [unit for launch in self.launches for unit in launch]
        self.allocated_bytes = STAGING_BYTES

    def emit(self) -> Code:
        code = self.code
        with code.function("ragtune_task", 3) as (frame, state, task):
            for kernel in self.plan.micro_kernels:
                if kernel.source:
                    code.import_llvm(kernel.source)
            self._each_unit(task, lambda unit: self._task(unit, frame, state, task))
        with code.function("ragtune_weigh", 3) as (frame, task, weights):
            self._each_unit(task, lambda unit: self._weigh(unit, frame, task, weights))
        with code.function("ragtune_layout", 2) as (frame, state):
            self._lay_out(frame, state)
        with code.function("ragtune_prelude", 2) as (frame, state):
            self._prelude(frame, state)
        return code

    def _each_unit(self, task: Pointer, emit: Callable[[_Unit], None]) -> None:
        chosen = self.code.load(task + slots.GROUP)
        for number, unit in enumerate(self.units):
            with self.code.when(compare("==", chosen, number)):
                emit(unit)

    def _segment_count(self, unit: _Unit, frame: Pointer) -> Int:
        if isinstance(unit.source, PackedWeights):
            return unit.source.copies
        return 1 if unit.source.over_tokens else self.code.load(frame + SEGMENTS)

    def _segment(self, frame: Pointer, index: Value | None, unit: _Unit | None = None) -> Segment:
        source = unit.source if unit else None
        whole = isinstance(source, Group) and source.over_tokens
        segment = Segment(self.code, self.plan, self.layout, frame, None if whole else index)
        return segment if isinstance(source, PackedWeights) else segment.read_extents()  # `bind` has no offsets

    def _piece_counts(self, unit: _Unit, segment: Segment) -> dict[str, Int]:
        return {name: self.code.let(divide_up(segment.extent(name), size)) for name, size in unit.chunks.items()}

    def _table(self, frame: Pointer, state: Pointer, name: str) -> Pointer:
        tables = Pointer.at(self.code.load(state + slots.SHARED_AT), "int64")
        return tables + self.layout.flat.index(name) * self.code.load(frame + SEGMENTS)

    def _task(self, unit: _Unit, frame: Pointer, state: Pointer, task: Pointer) -> None:
        code, prelude = self.code, self.plan.driver.prelude
        first, last, first_piece, last_piece, scratch = (code.load(task + slot) for slot in range(slots.FIRST, 6))
        # Without the prelude's tables, a task adds up the sizes of the segments before its own.
        running = {name: code.variable(0) for name in unit.tensors if name in self.layout.flat and not prelude}
        if running:
            with code.loop(0, first) as index:
                segment = self._segment(frame, index)
                for name, start in running.items():
                    start.set(start.get() + segment.elements(name))

        with code.loop(first, least(last, self._segment_count(unit, frame))) as index:
            segment = self._segment(frame, index, unit)

            def flat_start(name: str) -> Int:
                return code.load(self._table(frame, state, name) + index) if prelude else running[name].get()

            private = [name for name in unit.tensors if name in self.layout.private]
            storage = {name: segment.storage(name, state, flat_start) for name in unit.tensors if name not in private}
            counts = self._piece_counts(unit, segment)
            with code.loop(first_piece, least(last_piece, _product(counts.values()))) as piece:
                pieces = self._spans(unit, segment, counts, piece)
                for name in private:
                    address = scratch + code.load(state + self.layout.regions[name])
                    origins = {index: span[0] for index, span in pieces.items()}
                    storage[name] = segment.private_storage(name, self.layout.private[name], address, origins)
                staging = Pointer.at(scratch, "float32")
                scope = Scope(code, segment, storage, staging, pieces, unit.chunks, {SEGMENT: index})
                self._piece(unit, scope, scratch, Pointer.at(code.load(state + slots.PACKED_AT), "float32"))
            for name, start in running.items():
                start.set(start.get() + segment.elements(name))

    def _spans(self, unit: _Unit, segment: Segment, counts: Mapping[str, Int], piece: Value) -> dict[str, Span]:
        spans: dict[str, Span] = {}
        for name, count in reversed(list(counts.items())):
            if isinstance(count, int) and count == 1:
                continue
            place, piece = piece % count, self.code.let(piece // count)
            place = count - 1 - place if unit.tapers and self.plan.dims[name].ragged else place
            start, size = self.code.let(place * unit.chunks[name]), unit.chunks[name]
            spans[name] = start, self.code.let(least(start + size, segment.extent(name)) if size > 1 else start + 1)
        return spans

    def _piece(self, unit: _Unit, scope: Scope, scratch: Value, packed: Pointer) -> None:
        if isinstance(unit.source, PackedWeights):
            unit.source.emit(scope, packed)
        else:
            self._stages(unit.body, scope, scratch, packed)

    def _stages(self, nodes: Iterable[Node], scope: Scope, scratch: Value, packed: Pointer) -> None:
        code = self.code
        for node in nodes:
            if isinstance(node, ByLength):  # The short side comes first.
                with code.when(scope.segment.extent(node.index) < node.threshold) if node.short else code.otherwise():
                    self._stages(node.body, scope, scratch, packed)
                continue
            assert isinstance(node, TiledStage)
            allocator = ScratchAllocator(code, scratch)
            if isinstance(node.stage, Contraction):
                ContractionEmitter(scope, node, allocator, self.weights.get(node.stage.target.name), packed).emit(
                    node.body
                )
            elif isinstance(node.stage, SoftmaxContraction):
                OnlineSoftmaxEmitter(scope, node, allocator).emit(node.body)
            else:
                emit_loops([scope], node.body)
            self.allocated_bytes = max(self.allocated_bytes, allocator.bytes)

    def _weigh(self, unit: _Unit, frame: Pointer, task: Pointer, weights: Pointer) -> None:
        code, count = self.code, self._segment_count(unit, frame)
        code.store(task + slots.LAST, count)
        with code.loop(0, count) as index:
            segment = self._segment(frame, index, unit)
            code.store(weights + 2 * index, _product(self._piece_counts(unit, segment).values()))
            floats = (weights + (2 * index + 1)).as_kind("float32")
            code.store(floats, self._work(unit, segment))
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
            elif stage.reduced:
                work = work + volume(*stage.target.dims, *stage.reduced) * (
                    _ELEMENT_WORK if isinstance(stage, Loops) else 1.0
                )
            if isinstance(stage, Contraction):
                work = work + volume(stage.columns.index, stage.columns.depth) * _ELEMENT_WORK
        return work

    def _lay_out(self, frame: Pointer, state: Pointer) -> None:
        code, layout, driver = self.code, self.layout, self.plan.driver
        segments = code.load(frame + SEGMENTS)
        sizes = {name: code.variable(0) for name in layout.regions}
        if sizes:
            with code.loop(0, segments) as index:
                segment = self._segment(frame, index)
                for name, size in sizes.items():
                    if name in layout.private:
                        size.set(greatest(size.get(), segment.elements(name, self.plan.chunks(layout.private[name]))))
                    else:
                        size.set(capped_sum(size.get(), segment.elements(name)))

        def place(names: list[str], start: Int) -> Int:
            for name in names:
                code.store(state + layout.regions[name], start)
                start = code.let(capped_sum(start, round_up(sizes[name].get() * 4, 64)))
            return start

        thread_bytes: Int = self.allocated_bytes
        for group in self.plan.nest.groups:
            own = [name for name, owner in layout.private.items() if owner is group]
            thread_bytes = greatest(thread_bytes, place(own, self.allocated_bytes))
        firsts = [sum(map(len, self.launches[:number])) for number in range(len(self.launches) + 1)]
        for slot, value in {
            slots.PACKED_BYTES: 4 * self.packed_words,
            slots.SHARED_BYTES: place(layout.shared, round_up(segments * (8 * len(layout.flat)), 64)),
            slots.THREAD_BYTES: thread_bytes,
            slots.BALANCE: slots.BALANCES.index(driver.balance),
            slots.TASKS_PER_THREAD: driver.tasks_per_thread,
            slots.LAUNCHES: len(self.launches),
            **dict(enumerate(firsts, slots.GROUPS)),
        }.items():
            code.store(state + slot, value)

    def _prelude(self, frame: Pointer, state: Pointer) -> None:
        """Once a batch, where each segment starts in each flat tensor."""
        code = self.code
        starts = {name: code.variable(0) for name in self.layout.flat if self.plan.driver.prelude}
        if starts:
            with code.loop(0, code.load(frame + SEGMENTS)) as index:
                segment = self._segment(frame, index)
                for name, start in starts.items():
                    code.store(self._table(frame, state, name) + index, start.get())
                    start.set(start.get() + segment.elements(name))


def _product(factors: Iterable[Int]) -> Int:
    return functools.reduce(operator.mul, factors, 1)
