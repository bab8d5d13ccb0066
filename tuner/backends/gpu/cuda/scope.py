"""Terms on a tile of indices: how a block reads and writes the device's memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from tuner.backends.codegen.terms import Terms
from tuner.backends.gpu.cuda.builder import Code, Memory
from tuner.backends.gpu.cuda.dialect import DIALECT, one_plus_erf
from tuner.backends.gpu.cuda.nodes import Plan
from tuner.backends.gpu.cuda.values import Int, Shape, Value, arange, both, call, joint_shape, least, position, select
from tuner.backends.gpu.edges import edges_of
from tuner.backends.gpu.segment import DeviceSegment
from tuner.lowering.definitions import read_of
from tuner.lowering.stages import TOTAL
from tuner.lowering.tiles import Loop, Store
from tuner.ops.ir import Apply, Expr, Index, Number, Read, children, free_indices

_NEAR = 1 << 28
"""Elements from a tile's first. A few such distances add up in 32 bits."""


@dataclass(frozen=True)
class Place:
    """The values of an index in a tile: `first` plus `lanes`."""

    first: Value
    lanes: Value | None = None
    inside: Value | None = field(default=None, compare=False)
    """Which of them are short of the index's end, unless all must be."""


class Segment(DeviceSegment[Value]):
    """Its number may be a tile of them."""

    code: Code

    def __init__(self, code: Code, plan: Plan, number: Value | None) -> None:
        super().__init__(code, DIALECT, plan, number)
        self.held: dict[str, tuple[Value, list[Place]]] = {}
        """The tiles that earlier stages of the kernel have left in registers."""
        self.loaded: set[str] = set()
        """The tensors that have been read from memory."""

    def scalar(self, role: str, name: str = "") -> Value:
        return self.code.scalar(role, name)

    def entry(self, role: str, name: str, kind: str, at: Value) -> Value:
        return self.code.memory(role, name, kind).load(at)

    def memory(self, name: str) -> Memory:
        """Indices may be int32 or int64, so they are read as words."""
        dtype = "int32" if self.symbols.tensors[name].index_into else self.storage.dtype(name)
        role = "tensor" if self.symbols.is_argument(name) else "scratch"
        return self.code.memory(role, name, "uint8" if dtype == "bool" else dtype)


@dataclass(frozen=True)
class Scope(Terms[Value]):
    segment: Segment
    indices: Mapping[str, Value] = field(default_factory=dict)
    places: Mapping[str, Place] = field(default_factory=dict)
    rank: int = 2
    """Of every tile here."""
    guard: Value | None = None
    """Where memory may be touched at all."""
    known: dict[Expr, Value] = field(default_factory=dict)

    @property
    def code(self) -> Code:
        return self.segment.code

    def at(self, indices: Mapping[str, Int]) -> Self:
        """They must be inside their dimensions."""
        moved = {name: self.code.let(position(place), "index") for name, place in indices.items()}
        places = {name: Place(first) for name, first in moved.items()}
        return replace(self, indices={**self.indices, **moved}, places={**self.places, **places}, known={})

    def over(self, index: str, count: int, axis: int, first: Int | None = None) -> Self:
        """With `count` values of the index along this axis, from `first` or from where it stands.

        That is a multiple of the count.
        """
        code, dim = self.code, self.segment.symbols.dims[index]
        start = self.places[index].first if first is None else code.let(position(first), "first")
        lanes = arange(count).along(axis, self.rank)
        values = code.let(start + lanes, "index")
        inside = None if dim.size and dim.size % count == 0 else code.let(values < self.segment.extent(index), "inside")
        places = {**self.places, index: Place(start, lanes, inside)}
        return replace(self, indices={**self.indices, index: values}, places=places, known={})

    def with_total(self, total: Value) -> Self:
        return replace(self, known={TOTAL: self.code.let(total, "total")})

    def shape(self, indices: Iterable[str]) -> Shape:
        return joint_shape(*(self.indices[index] for index in indices))

    def inside(self, indices: Iterable[str]) -> Value | None:
        """A triangle's columns are inside up to their row."""
        dims, names = self.segment.symbols.dims, [index for index in sorted(indices) if index in self.places]
        ends = [(index, row) for index in names if index in dims and (row := dims[index].upto) in self.indices]
        below = (self.indices[index] <= self.indices[str(row)] for index, row in ends)
        return both(self.guard, *(self.places[index].inside for index in names), *below)

    def span(self, loop: Loop, row: str | None, rows: int, part: str | None) -> tuple[Value, Value]:
        """The steps that `rows` rows from here need, from the start of a block; or this part's share of those."""
        code, size = self.code, loop.block
        steps = edges_of(self, loop.condition, loop.index, (0, self.segment.extent(loop.index)), row, rows)
        start = steps.start if loop.condition is None else code.let(steps.start // size * size, "start")
        if part is None:
            return start, steps.stop
        whole = size * int(self.segment.symbols.dims[part].size or 1)
        share = code.let(DIALECT.greatest(steps.stop - start + (whole - 1), 0) // whole * size, "share")
        start = code.let(start + self.indices[part] * share, "start")
        return start, code.let(least(start + share, steps.stop), "stop")

    def _apply(self, expr: Apply) -> Value:
        is_rough = self.segment.symbols.program.precision in ("bfloat16", "int8")
        if expr.op == "gelu" and is_rough:
            x = self.number(expr.args[0])
            return x * 0.5 * one_plus_erf(self.code, self.code.let(x * math.sqrt(0.5)))
        if expr.op != "+":
            return super()._apply(expr)
        for term, rest in (expr.args, expr.args[::-1]):
            match term, rest:
                case Apply(op="erf"), Number(value=1) if is_rough:
                    return one_plus_erf(self.code, self.number(children(term)[0]))
                case Apply(op="*"), _ if not self.is_integer(term):
                    return call("fma", *map(self.number, (*children(term), rest)))
        return super()._apply(expr)

    def offsets(self, read: Read) -> list[Value]:
        """Their sum is the place in memory, unchecked. What moves within a tile is kept apart, in 32 bits if it can."""
        view = self.segment.views[read.tensor]
        if view.triangle:
            return [view.at([self.integer(each) for each in read.subscripts])]
        terms = [view.base]
        for subscript, stride in zip(read.subscripts, view.strides, strict=True):
            place = self.places[subscript.name] if isinstance(subscript, Index) else Place(self.integer(subscript))
            terms.append(place.first.cast("int64") * stride)
            if place.lanes is not None:
                is_near = isinstance(stride, int) and stride * max(place.lanes.shape) <= _NEAR
                terms.append(place.lanes.cast("int32" if is_near else "int64") * stride)
        alike = [
            [each for each in terms if (bool(each.shape), each.kind) == kind]
            for kind in ((False, "int64"), (True, "int64"), (True, "int32"))
        ]
        return [functools.reduce(Value.__add__, each) for each in alike if each]

    def mask(self, read: Read) -> Value | None:
        return both(self.inside(free_indices(read)), self.holds(self.segment.storage.bounds(read)))

    def load(self, read: Read, wanted: Value | None = None) -> Value:
        """In the type that it is stored in."""
        segment = self.segment
        if read.tensor in segment.held and segment.storage.bounds(read) is None:
            value, places = segment.held[read.tensor]
            if places == [self.places[each.name] if isinstance(each, Index) else None for each in read.subscripts]:
                return value
        segment.loaded.add(read.tensor)
        memory, offsets, mask = segment.memory(read.tensor), self.offsets(read), both(self.mask(read), wanted)
        if not segment.symbols.tensors[read.tensor].index_into:
            return memory.load(*offsets, mask=mask)
        step = self.code.scalar("step", read.tensor)
        at = self.code.let(functools.reduce(Value.__add__, offsets) * step)
        low, high = memory.load(at, mask=mask), memory.load(at + (step - 1), mask=mask)
        wide = high.cast("int64") << 32 | low.cast("int64") & 0xFFFFFFFF
        return self.code.let(select(step > 1, wide, low))

    def read(self, read: Read) -> Value:
        value = self.load(read)
        return value.cast("float32") if "float" in value.kind else value

    def operand(self, term: Expr, index: str, depth: str, dtype: str, condition: Expr | None = None) -> Value:
        """A tile to multiply, with 0 past the end of the depth and where the condition fails.

        One that is stored in the right type is only loaded, which Triton can then do ahead and in the background.
        """
        kept = both(self.places[depth].inside, self.holds(condition))
        if isinstance(term, Read) and self.segment.storage.dtype(term.tensor) == dtype:
            value = self.load(term, kept)
        else:
            value = select(kept, self.number(term), 0.0).cast(dtype)
        return self.code.let(value.spread(self.shape((index, depth))), "operand")

    def value_of(self, node: Store) -> Value:
        is_rounded = node.target.name in self.segment.storage.narrow
        return self.number(node.value) if is_rounded else self.stored(node.target, node.value)

    def store(self, node: Store) -> None:
        self.write(read_of(node.target), self.value_of(node))

    def write(self, element: Read, value: Value) -> None:
        self.segment.memory(element.tensor).store(value, *self.offsets(element), mask=self.mask(element))
