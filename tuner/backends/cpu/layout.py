"""The generated functions that run once a call: which variants have work, and where each tensor lies in scratch."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from ragtune.runtime.executors.cpu.convention import SEGMENTS
from tuner.backends.codegen.storage import stored_kind
from tuner.backends.codegen.tir import BYTES, Int, Value, compare, round_up, select, value_of
from tuner.backends.cpu import slots, vector_math
from tuner.backends.cpu.llvm import Code, Pointer, greatest
from tuner.backends.cpu.memory import Segment, TensorSlots, capped_product, capped_sum
from tuner.backends.cpu.plan import Plan, Variant
from tuner.backends.cpu.weights import PackedWeights

_LANES = 16


@dataclass(frozen=True)
class VariantPart:
    """A variant's share of a library: its slots and its packed weights."""

    code: Code
    variant: Variant
    number: int
    slots: TensorSlots
    weights: dict[str, PackedWeights]

    def segment(self, frame: Pointer, index: Value | None) -> Segment:
        return Segment(self.code, self.variant, self.slots, frame, index).read_extents()

    def segment_count(self, frame: Pointer, state: Pointer) -> Value:
        """0 if the variant has no work in this batch."""
        count = self.code.load(frame + SEGMENTS)
        return count * ((self.code.load(state + slots.ACTIVE) >> self.number) & 1) if self.variant.guard else count

    def table(self, frame: Pointer, state: Pointer, name: str) -> Pointer:
        tables = Pointer.at(self.code.load(state + slots.SHARED_AT), "int64")
        return tables + self.slots.flat[name] * self.code.load(frame + SEGMENTS)


class LibraryLayout:
    def __init__(self, code: Code, plan: Plan) -> None:
        self.code, self.plan, self.packed_words = code, plan, 0
        self.parts: list[VariantPart] = []
        for number, variant in enumerate(plan.variants):
            weights = {}
            for name, load in variant.bound_loads.items():
                weights[name] = PackedWeights(variant.symbols, load, self.packed_words)
                self.packed_words += -(-weights[name].words // 16) * 16
            own = TensorSlots(variant, [part.slots for part in self.parts])
            self.parts.append(VariantPart(code, variant, number, own, weights))

    def emit_layout(self, frame: Pointer, state: Pointer, thread_start: int, launch_sizes: Sequence[int]) -> None:
        """`thread_start` is the bytes of a thread's scratch that stages take for themselves."""
        code, driver = self.code, self.plan.driver
        self._survey(frame, state)
        tables = sum(len(part.slots.flat) for part in self.parts)
        shared_bytes: Int = round_up(code.load(frame + SEGMENTS) * (8 * tables), 64)
        thread_bytes: Int = thread_start
        for part in self.parts:
            sizes = self._sizes(part, frame, state)
            shared_bytes = self._place(part, state, {name: sizes[name] for name in part.slots.shared}, shared_bytes)
            for group in part.variant.nest.groups:
                own = {name: sizes[name] for name, owner in part.slots.private.items() if owner is group}
                thread_bytes = code.let(greatest(thread_bytes, self._place(part, state, own, thread_start)))
        for slot, value in {
            slots.PACKED_BYTES: 4 * self.packed_words,
            slots.SHARED_BYTES: shared_bytes,
            slots.THREAD_BYTES: thread_bytes,
            slots.BALANCE: slots.BALANCES.index(driver.balance),
            slots.TASKS_PER_THREAD: driver.tasks_per_thread,
            slots.MOST_SEGMENTS: greatest(code.load(frame + SEGMENTS), self._most_keys()),
            slots.LAUNCHES: len(launch_sizes),
            **dict(enumerate(itertools.accumulate(launch_sizes, initial=0), slots.GROUPS)),
        }.items():
            code.store(state + slot, value)

    def _most_keys(self) -> int:
        """That a group loops over in place of segments: a route's, or the copies of a weight."""
        keys = [
            part.variant.dims[route.group].size or 1
            for part in self.parts
            for route in part.variant.symbols.routes.values()
        ]
        return max([1, self.plan.program.segments or 1, *keys])

    def _survey(self, frame: Pointer, state: Pointer) -> None:
        """From the longest segment: the variants that may have work, and whether work goes by rows."""
        code, names, extents = self.code, self.plan.program.offsets, self.parts[0].slots.extents
        addresses = {name: code.load(frame + extents[name]) for name in names}
        linear = {part.number: len(names) == 1 and part.variant.nest.is_linear for part in self.parts}
        by_rows = any(linear.values()) and not self.parts[0].variant.symbols.routes
        by_rows = by_rows and not all(group.over_tokens for group in self.parts[0].variant.nest.groups)
        longest = {name: self._longest(frame, addresses[name]) for name in names if by_rows or len(self.parts) > 1}
        active, alone = value_of(0), value_of(0) > 0
        for part in self.parts:
            tests = [longest[name] >= each.low for each in part.variant.guard for name in each.offsets]
            bit = 1 << part.number
            active = code.let(active + (select(functools.reduce(operator.and_, tests), bit, 0) if tests else bit))
        for number in (number for number in linear if by_rows and linear[number]):
            alone = alone | compare("==", active, 1 << number)
        code.store(state + slots.ACTIVE, active)
        code.store(state + slots.LINEAR_OFFSETS, select(alone, addresses[names[0]], 0))
        code.store(state + slots.LONGEST, longest.get(names[0], 0))

    def _longest(self, frame: Pointer, address: Value) -> Value:
        code, offsets, count = self.code, Pointer.at(address, "int64"), self.code.load(frame + SEGMENTS)
        whole, wide = code.let(count // _LANES * _LANES), code.variable(0, _LANES)
        with code.loop(0, whole, _LANES) as at:
            wide.set(greatest(wide.get(), code.load(offsets + at + 1, _LANES) - code.load(offsets + at, _LANES)))
        longest = code.variable(vector_math.fold_lanes(code, wide.get(), greatest))
        with code.loop(whole, count) as at:
            longest.set(greatest(longest.get(), code.load(offsets + at + 1) - code.load(offsets + at)))
        return longest.get()

    def _sizes(self, part: VariantPart, frame: Pointer, state: Pointer) -> dict[str, Int]:
        """Each intermediate's elements: for the largest piece if it is private, and otherwise for the batch."""
        code, private, count = self.code, part.slots.private, part.segment_count(frame, state)
        sizes = {name: code.variable(0) for name in part.slots.regions}
        whole = [name for name in sizes if part.variant.symbols.is_shared(name)]
        nest = part.variant.nest
        ragged = [name for name in sizes if name not in whole and any(dim.ragged for dim in nest.stored_dims(name))]

        def held(segment: Segment, name: str) -> Int:
            return segment.elements_held(name, part.variant.chunks(private[name]) if name in private else None)

        if ragged:
            with code.loop(0, count) as index:
                segment = part.segment(frame, index)
                for name in ragged:
                    merge = greatest if name in private else capped_sum
                    sizes[name].set(merge(sizes[name].get(), held(segment, name)))
        if whole:  # Even a batch of no segments has these. Only packing has no offsets.
            with code.when(compare("!=", code.load(frame + part.slots.extents[self.plan.program.offsets[0]]), 0)):
                segment = part.segment(frame, None)
                for name in whole:
                    sizes[name].set(held(segment, name))
        if fixed := [name for name in sizes if name not in ragged + whole]:
            with code.when(count > 0):
                segment = part.segment(frame, None)
                for name in fixed:
                    if name in private:
                        sizes[name].set(segment.elements(name, part.variant.chunks(private[name])))
                    else:
                        sizes[name].set(capped_product(code, [segment.elements(name), count]))
        return {name: size.get() for name, size in sizes.items()}

    def _place(self, part: VariantPart, state: Pointer, sizes: dict[str, Int], start: Int) -> Int:
        for name, size in sizes.items():
            self.code.store(state + part.slots.regions[name], start)
            start = self.code.let(
                capped_sum(start, round_up(size * BYTES[stored_kind(part.variant.symbols.tensors[name].dtype)], 64))
            )
        return start

    def emit_prelude(self, frame: Pointer, state: Pointer) -> None:
        """Once a batch, where each segment starts in each flat tensor."""
        code = self.code
        for part in self.parts:
            starts = {name: code.variable(0) for name in part.slots.flat if self.plan.driver.prelude}
            if starts:
                with code.loop(0, part.segment_count(frame, state)) as index:
                    segment = part.segment(frame, index)
                    for name, start in starts.items():
                        code.store(part.table(frame, state, name) + index, start.get())
                        start.set(start.get() + segment.elements_held(name))
