"""Where each tensor of a segment lies: in an argument, in shared scratch, or in a thread's own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ragtune.runtime.cpu import ARGUMENTS, SEGMENTS
from tuner.backends.cpu import slots
from tuner.backends.cpu.plan import Plan
from tuner.backends.cpu.tir import Code, Int, Pointer, Value, call, least, round_up, value_of
from tuner.backends.signature import sizes_of
from tuner.lowering.algebra import extent_of
from tuner.lowering.nest import Group

STAGING_BYTES = 4096
"""The start of a thread's scratch, where scattered elements are gathered into a vector."""
_TOO_LARGE = 2**48
_KINDS = {"bfloat16": "uint16"}


@dataclass(frozen=True)
class Storage:
    base: Pointer
    strides: Sequence[Int]
    triangle: bool = False

    def at(self, subscripts: Sequence[Int]) -> Pointer:
        if self.triangle:
            return self.base + (subscripts[0] * (subscripts[0] + 1) // 2 + subscripts[1])
        return self.base + sum(subscript * stride for subscript, stride in zip(subscripts, self.strides, strict=True))


class Layout:
    """Which slot or table holds the place of each tensor."""

    def __init__(self, plan: Plan) -> None:
        program, nest = plan.program, plan.nest
        names = [*program.outputs, *(tensor.name for tensor in program.inputs)]
        self.arguments = {name: ARGUMENTS + n for n, name in enumerate(names)}
        extents = [*program.offsets, *sizes_of(program)]
        self.extents = {name: ARGUMENTS + len(names) + n for n, name in enumerate(extents)}
        self.private = {name: group for group in nest.groups for name in sorted(nest.private(group))}
        targets = [stage.target.name for stage in nest.stages if stage.target.name not in self.arguments]
        self.shared = [name for name in targets if name not in self.private]
        self.regions = {name: slots.STATE_SLOTS - 1 - n for n, name in enumerate(targets)}
        """The state slot with each intermediate's distance, in bytes, from the start of its scratch."""
        self.flat = [n for n in (*names, *self.shared) if any(dim.ragged for dim in nest.stored_dims(n)[1:])]
        """Tensors whose segments start at sums of products. The prelude gives each a table."""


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


class Segment:
    """One segment of the batch, or with `index` None the whole batch as one."""

    def __init__(self, code: Code, plan: Plan, layout: Layout, frame: Pointer, index: Value | None) -> None:
        self.code, self.plan, self.layout, self.frame = code, plan, layout, frame
        self.index: Int = 0 if index is None else index
        self._whole = index is None
        self._starts: dict[str, Int] = {}
        self._extents: dict[int | str, Int] = {}
        self._offsets: dict[str, Pointer] = {}

    def read_extents(self) -> Segment:
        """Load every length here, outside all the loops that use them."""
        code = self.code
        for name, slot in self.layout.extents.items():
            given = code.load(self.frame + slot)
            if name not in self.plan.program.offsets:
                self._extents[name] = given
                continue
            self._offsets[name] = offsets = Pointer.at(given, "int64")
            self._starts[name] = 0 if self._whole else code.load(offsets + self.index)
            end = code.load(offsets + (code.load(self.frame + SEGMENTS) if self._whole else self.index + 1))
            self._extents[name] = code.let(end - self._starts[name])
        return self

    def extent(self, dim: str) -> Int:
        key = extent_of(self.plan.dims[dim])
        return key if isinstance(key, int) else self._extents[key]

    def rows_left(self, dim: str) -> Int:
        """Rows from this segment's start to the end of the batch."""
        name = str(self.plan.dims[dim].offsets)
        return self.code.load(self._offsets[name] + self.code.load(self.frame + SEGMENTS)) - self._starts[name]

    def _shape(self, name: str, chunks: Mapping[str, int]) -> list[Int]:
        dims = self.plan.nest.stored_dims(name)
        shape = [self.extent(dim.name) for dim in dims]
        for axis, (dim, extent) in enumerate(zip(dims, shape, strict=True)):
            if dim.name in chunks:  # room for a whole piece, so that its strides are constants
                shape[axis] = min(extent, chunks[dim.name]) if isinstance(extent, int) else chunks[dim.name]
        if len(dims) > 1 and name not in self.layout.arguments and dims[-1].size != 1:
            shape[-1] = self.code.let(round_up(shape[-1], self.plan.settings.storage_multiple))
        return shape

    def _is_triangle(self, name: str) -> bool:
        return name in self.layout.arguments and any(dim.upto for dim in self.plan.nest.stored_dims(name))

    def elements(self, name: str, chunks: Mapping[str, int] | None = None) -> Int:
        shape = self._shape(name, chunks or {})
        return shape[0] * (shape[0] + 1) // 2 if self._is_triangle(name) else capped_product(self.code, shape)

    def _strides(self, name: str, chunks: Mapping[str, int]) -> tuple[list[Int], Int]:
        """By the tensor's own order of dimensions, and the size of the whole."""
        strides: dict[int, Int] = {}
        size: Int = 1
        for axis, extent in reversed(
            list(zip(self.plan.nest.stored_order(name), self._shape(name, chunks), strict=True))
        ):
            strides[axis], size = size, self.code.let(size * extent)
        return [strides[axis] for axis in sorted(strides)], size

    def storage(self, name: str, state: Pointer, flat_start: Callable[[str], Int]) -> Storage:
        """An argument, or an intermediate that several groups see."""
        code, program, tensor = self.code, self.plan.program, self.plan.symbols.tensors[name]
        if name in self.layout.arguments:
            address = code.load(self.frame + self.layout.arguments[name])
        else:
            address = code.load(state + slots.SHARED_AT) + code.load(state + self.layout.regions[name])
        strides, size = self._strides(name, {})
        dims = self.plan.nest.stored_dims(name)
        start: Int
        if name in self.layout.flat:
            start = flat_start(name)
        elif dims and dims[0].offsets:
            start = self._starts[dims[0].offsets] * strides[self.plan.nest.stored_order(name)[0]]
        else:
            shared = name in self.layout.arguments and program.layout(program.tensor(name)) == "shared"
            start = 0 if shared else self.index * size
        kind = "int64" if tensor.index_into else _KINDS.get(tensor.dtype, tensor.dtype)
        return Storage(code.pin(Pointer.at(address, kind) + start), strides, self._is_triangle(name))

    def private_storage(self, name: str, group: Group, address: Value, origins: Mapping[str, Int]) -> Storage:
        """Room for one piece, addressed with the segment's own indices."""
        strides, _ = self._strides(name, self.plan.chunks(group))
        corner = [origins.get(dim, 0) for dim in self.plan.symbols.tensors[name].dims]
        shift = sum(origin * stride for origin, stride in zip(corner, strides, strict=True))
        return Storage(self.code.pin(Pointer.at(address, "float32") + (0 - shift)), strides)


class Arena:
    """Hands out a thread's scratch to the stage being written, a cache line at a time."""

    def __init__(self, code: Code, address: Value) -> None:
        self._code, self._base = code, Pointer.at(address, "float32")
        self.bytes = STAGING_BYTES

    def take(self, words: int) -> Pointer:
        pointer = self._code.pin(self._base + self.bytes // 4)
        self.bytes += 64 * -(-words // 16)
        return pointer
