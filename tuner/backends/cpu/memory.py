"""Where each tensor of a segment lies: in an argument, in shared scratch, or in a thread's own."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from ragtune.runtime.executors.cpu.convention import ARGUMENTS, SEGMENTS
from tuner.backends.codegen import storage
from tuner.backends.codegen.storage import TensorView, stored_kind, triangular
from tuner.backends.codegen.tir import Int, Value, round_up, select, value_of
from tuner.backends.cpu import slots
from tuner.backends.cpu.isa import Isa
from tuner.backends.cpu.llvm import Code, Pointer, call, least
from tuner.backends.cpu.vector_math import dialect_of
from tuner.backends.signature import sizes_of
from tuner.lowering.definitions import Route
from tuner.lowering.guards import Guard
from tuner.lowering.nest import Group, Nest
from tuner.ops.ir import Dim

STAGING_BYTES = 4096
"""The start of a thread's scratch, where scattered elements are gathered into a vector."""
_TOO_LARGE = 2**48


class Lowered(Protocol):
    """What terms and their storage need to know of a plan."""

    @property
    def nest(self) -> Nest: ...
    @property
    def isa(self) -> Isa: ...
    @property
    def storage_multiple(self) -> int: ...
    @property
    def guard(self) -> Guard: ...
    def chunks(self, group: Group) -> Mapping[str, int]: ...


class TensorSlots:
    """Which slot or table holds the place of each tensor."""

    def __init__(self, plan: Lowered, earlier: Sequence[TensorSlots] = ()) -> None:
        """`earlier` are those of the library's other variants."""
        program, nest = plan.nest.symbols.program, plan.nest
        names = [*program.outputs, *(tensor.name for tensor in program.inputs)]
        self.arguments = {name: ARGUMENTS + n for n, name in enumerate(names)}
        extents = [*program.offsets, *sizes_of(program)]
        self.extents = {name: ARGUMENTS + len(names) + n for n, name in enumerate(extents)}
        self.private = {name: group for group in nest.groups for name in sorted(nest.private(group))}
        targets = [each.name for stage in nest.stages for each in stage.targets if each.name not in self.arguments]
        self.shared = [name for name in targets if name not in self.private]
        top = slots.STATE_SLOTS - 1 - sum(len(each.regions) for each in earlier)
        self.regions: dict[str, int] = {name: top - n for n, name in enumerate(targets)}
        """The state slot with each intermediate's distance, in bytes, from the start of its scratch."""
        flat = [name for name in (*names, *self.shared) if _is_flat(nest.stored_dims(name))]
        first = sum(len(each.flat) for each in earlier)
        self.flat: dict[str, int] = {name: n for n, name in enumerate(flat, first)}
        """Tensors whose segments start at sums of products, and the number of the table that the prelude gives each."""


def _is_flat(dims: Sequence[Dim]) -> bool:
    return any(dim.ragged for dim in dims[1:]) or any(dim.block for dim in dims)


def capped_product(code: Code, factors: Sequence[Int]) -> Int:
    """A size that stops at more than any machine has, instead of wrapping round to a small one."""
    product: Int = 1
    for factor in sorted(factors, key=lambda factor: isinstance(factor, Value)):
        if isinstance(factor, Value):
            product = call("smul.fix.sat", "int64", 1, value_of(product), factor, value_of(0, "int32"))
        else:
            product = product * factor
        product = code.let(least(product, _TOO_LARGE))
    return product


def capped_sum(a: Int, b: Int) -> Int:
    return least(a + b, _TOO_LARGE)


class Segment(storage.Segment[Value]):
    """One segment of the batch, or with `index` None the whole batch as one."""

    code: Code

    def __init__(self, code: Code, plan: Lowered, layout: TensorSlots, frame: Pointer, index: Value | None) -> None:
        super().__init__(code, dialect_of(plan.isa), plan.nest.symbols, 0 if index is None else index)
        self.plan, self.layout, self.frame = plan, layout, frame
        self._whole = index is None
        self._lengths: dict[str, Int] = {}
        self._offsets: dict[str, Pointer] = {}

    def of_key(self, route: Route, state: Pointer, key: Value) -> Segment:
        """The whole batch, but for the route's rows, of which it has those with this key."""
        starts = self.storage(route.starts.name, state).base
        self.starts[route.row] = self.code.load(starts + key)
        self._lengths[route.row] = self.code.let(self.code.load(starts + key + 1) - self.starts[route.row])
        return self

    def read_extents(self) -> Segment:
        """Load every length here, outside all the loops that use them."""
        code = self.code
        for name, slot in self.layout.extents.items():
            given = code.load(self.frame + slot)
            if name not in self.symbols.program.offsets:
                self._lengths[name] = given
                continue
            self._offsets[name] = offsets = Pointer.at(given, "int64")
            self.starts[name] = 0 if self._whole else code.load(offsets + self.index)
            end = code.load(offsets + (code.load(self.frame + SEGMENTS) if self._whole else self.index + 1))
            self._lengths[name] = code.let(end - self.starts[name])
        for route in self.symbols.routes.values():
            offsets = self._offsets[str(self.symbols.dims[route.token].offsets)]
            tokens = code.load(offsets + code.load(self.frame + SEGMENTS))
            self.starts[route.row] = 0
            self._lengths[route.row] = code.let(tokens * (self.extent(route.slot) if route.slot else 1))
        return self

    def length(self, name: str) -> Int:
        return self._lengths[name]

    def is_chosen(self) -> Value | None:
        """Whether the variant computes this segment. None if it computes all."""
        tests = []
        for each in self.plan.guard:
            length = value_of(functools.reduce(least, map(self.length, each.offsets)))
            tests += [length >= each.low] if each.low else []
            tests += [length < each.high] if each.high else []
        return functools.reduce(operator.and_, tests) if tests else None

    def elements_held(self, name: str, chunks: Mapping[str, int] | None = None) -> Int:
        """Only a flat or a private intermediate can leave out the segments that are not chosen."""
        optional = name in self.layout.private or (name in self.layout.flat and name not in self.layout.arguments)
        chosen, elements = self.is_chosen() if optional else None, self.elements(name, chunks)
        return elements if chosen is None else select(chosen, value_of(elements), 0)

    def stored_order(self, name: str) -> list[int]:
        return self.plan.nest.stored_order(name)

    def _hoisted(self, stride: Int) -> Int:
        return self.code.let(stride)

    def rows_left(self, dim: str) -> Int:
        """Rows from this segment's start to the end of the batch."""
        name = str(self.symbols.dims[dim].offsets)
        return self.code.load(self._offsets[name] + self.code.load(self.frame + SEGMENTS)) - self.starts[name]

    def _shape(self, name: str, chunks: Mapping[str, int]) -> list[Int]:
        dims = self.stored_dims(name)
        shape = [self.extent(dim.name) for dim in dims]
        for axis, (dim, extent) in enumerate(zip(dims, shape, strict=True)):
            if dim.name in chunks:  # room for a whole piece, so that its strides are constants
                shape[axis] = min(extent, chunks[dim.name]) if isinstance(extent, int) else chunks[dim.name]
            elif dim.within and dim.block and name in self.layout.private:
                shape[axis] = dim.block
        if len(dims) > 1 and name not in self.layout.arguments and dims[-1].size != 1:
            shape[-1] = self.code.let(round_up(shape[-1], self.plan.storage_multiple))
        return shape

    def elements(self, name: str, chunks: Mapping[str, int] | None = None) -> Int:
        shape = self._shape(name, chunks or {})
        return triangular(shape[0]) if self.is_triangle(name) else capped_product(self.code, shape)

    def storage(self, name: str, state: Pointer, flat_start: Callable[[str], Int] | None = None) -> TensorView[Pointer]:
        """An argument, or an intermediate that several groups see."""
        code = self.code
        if name in self.layout.arguments:
            address = code.load(self.frame + self.layout.arguments[name])
        else:
            address = code.load(state + slots.SHARED_AT) + code.load(state + self.layout.regions[name])
        strides, size = self.strides(name, self._shape(name, {}))
        start = flat_start(name) if flat_start and name in self.layout.flat else self.start(name, strides, size)
        first = Pointer.at(address, stored_kind(self.symbols.tensors[name].dtype)) + start
        return TensorView(code.pin(first), strides, self.is_triangle(name))

    def private_storage(
        self, name: str, group: Group, address: Value, origins: Mapping[str, Int]
    ) -> TensorView[Pointer]:
        """Room for one piece, addressed with the segment's own indices."""
        strides, _ = self.strides(name, self._shape(name, self.plan.chunks(group)))
        corner = [origins.get(dim, 0) for dim in self.symbols.tensors[name].dims]
        shift = sum(origin * stride for origin, stride in zip(corner, strides, strict=True))
        first = Pointer.at(address, stored_kind(self.symbols.tensors[name].dtype))
        return TensorView(self.code.pin(first + (0 - shift)), strides)


class ScratchAllocator:
    """Hands out a thread's scratch to the stage being written, a cache line at a time."""

    def __init__(self, code: Code, address: Value) -> None:
        self._code, self._base = code, Pointer.at(address, "float32")
        self.bytes = STAGING_BYTES

    def take(self, words: int) -> Pointer:
        pointer = self._code.pin(self._base + self.bytes // 4)
        self.bytes += 64 * -(-words // 16)
        return pointer
