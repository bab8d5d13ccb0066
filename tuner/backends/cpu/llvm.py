"""The builder of plain C functions for LLVM: intrinsics, pointers, variables and loops."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import overload

import tvm
from tvm import tirx

from tuner.backends.codegen.tir import BYTES, Builder, Int, Node, Operand, Value, alike, select, type_name, value_of
from tuner.backends.cpu.isa import Isa

_CACHE_LINE = 64
_LINES_AHEAD = 48


def intrinsic(name: str, *operands: Operand) -> Value:
    """An LLVM intrinsic whose operands and result have one type."""
    values = alike(*operands)
    return call(name, values[0].kind, values[0].lanes, *values)


def call(name: str, kind: str, lanes: int, *args: Value) -> Value:
    node = tirx.call_llvm_pure_intrin(type_name(kind, lanes), f"llvm.{name}", *(arg.node for arg in args))
    return Value(node, kind, lanes)


def call_imported(name: str, *args: Value) -> Value:
    """A function of the LLVM source that the module imports. Its result is like its first argument."""
    node = tirx.call_pure_extern(type_name(args[0].kind, args[0].lanes), name, *(arg.node for arg in args))
    return Value(node, args[0].kind, args[0].lanes)


def multiply_add(a: Operand, b: Operand, c: Operand) -> Value:
    return intrinsic("fmuladd", a, b, c)


@overload
def least(a: Value, b: Int) -> Value: ...
@overload
def least(a: Int, b: Int) -> Int: ...
def least(a: Int, b: Int) -> Int:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else intrinsic("smin", a, b)


@overload
def greatest(a: Value, b: Int) -> Value: ...
@overload
def greatest(a: Int, b: Int) -> Int: ...
def greatest(a: Int, b: Int) -> Int:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else intrinsic("smax", a, b)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = value_of(coefficients[-1], x.kind, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, coefficient)
    return result


def clamp(code: Code, x: Value, low: float, high: float) -> Value:
    """A NaN passes through."""
    x = code.let(select(x < low, low, x))
    return code.let(select(x > high, high, x))


def ramp(lanes: int, kind: str = "int32") -> Value:
    return Value(tirx.Ramp(tirx.IntImm(kind, 0), tirx.IntImm(kind, 1), lanes), kind, lanes)


def first_lanes(count: Int, lanes: int) -> Value:
    return ramp(lanes) < value_of(count).cast("int32")


def any_lane(test: Value) -> Value:
    return test if test.lanes == 1 else call("vector.reduce.or", "bool", 1, test)


def _opaque(value: Value) -> Value:
    """The same, but LLVM cannot see how it was made. It takes no instruction."""
    copies = -(-BYTES["float32"] // (value.lanes * BYTES[value.kind]))
    words = value.pick([*range(value.lanes)] * copies).bits_as("float32")
    return intrinsic("arithmetic.fence", words).bits_as(value.kind).pick(range(value.lanes))


def _pointer_type(kind: str) -> Node:
    return tvm.ir.PointerType(tvm.ir.PrimType(kind))


@dataclass(frozen=True)
class Pointer:
    """`pointer + n` moves by elements."""

    base: Node
    kind: str
    offset: Int = 0
    buffer: Node = None
    """A TIR buffer that starts at `base`, if one is declared."""
    known: Mapping[int, Value] = field(default_factory=dict)
    """By offset, the elements that were loaded already and cannot change."""

    def __add__(self, elements: Int) -> Pointer:
        return replace(self, offset=self.offset + elements)

    def as_kind(self, kind: str) -> Pointer:
        return Pointer(self.node(kind), kind)

    def node(self, kind: str | None = None) -> Node:
        distance = value_of(self.offset * BYTES[self.kind]).node
        return tirx.call_intrin(_pointer_type(kind or self.kind), "tirx.handle_add_byte_offset", self.base, distance)

    def address(self) -> Value:
        return Value(tirx.reinterpret("uint64", self.node()), "uint64", 1).cast("int64")

    @staticmethod
    def at(address: Value, kind: str) -> Pointer:
        return Pointer(tirx.reinterpret(_pointer_type(kind), address.node), kind)


class Variable:
    """A value that can be assigned again. LLVM keeps it in a register."""

    def __init__(self, code: Code, initial: Value) -> None:
        self._code, self._kind, self._lanes = code, initial.kind, initial.lanes
        self._buffer = tirx.decl_buffer((1,), type_name(initial.kind, initial.lanes), scope="local", layout=None)
        code.emit(tirx.AllocBuffer(self._buffer))
        self.set(initial)

    def get(self) -> Value:
        return self._code.let(self.peek())

    def peek(self) -> Value:
        """What it holds wherever this value is used, not what it holds now."""
        return Value(tirx.BufferLoad(self._buffer, [0]), self._kind, self._lanes)

    def set(self, value: Operand) -> None:
        self._code.emit(tirx.BufferStore(self._buffer, value_of(value, self._kind, self._lanes).node, [0]))


class Code(Builder):
    """Plain C functions, for LLVM."""

    def __init__(self, isa: Isa) -> None:
        super().__init__()
        self.isa = isa
        self.functions: dict[str, Node] = {}
        self._defined: set[str] = set()

    @contextmanager
    def function(self, name: str, pointers: int) -> Iterator[list[Pointer]]:
        """`int name(int64_t *, ...)`."""
        params = [tirx.Var(f"p{n}", _pointer_type("int64")) for n in range(pointers)]

        def define(body: Node) -> None:
            finished = tirx.SeqStmt([body, tirx.Return(tirx.IntImm("int32", 0))])
            self.functions[name] = tirx.PrimFunc(params, finished, tvm.ir.PrimType("int32")).with_attr(
                "global_symbol", name
            )

        with self._block(define):
            yield [Pointer(param, "int64") for param in params]

    def import_llvm(self, source: str) -> None:
        self.emit(
            tirx.AttrStmt(tirx.IntImm("int32", 0), "pragma_import_llvm", tvm.ir.StringImm(source), tirx.Evaluate(0))
        )

    def wrapping(self, op: str, a: Value, b: Value) -> Value:
        """Of int64. TVM promises LLVM that no integer overflows, which may then drop the test of a subscript."""
        (a, b), instruction = alike(a, b), {"+": "add", "-": "sub", "*": "mul"}[op]
        name, kind = f"wrapping_{instruction}_{a.lanes}", "i64" if a.lanes == 1 else f"<{a.lanes} x i64>"
        self._define(f"{kind} @{name}({kind} %a, {kind} %b)", f"%r = {instruction} {kind} %a, %b", f"ret {kind} %r")
        return call_imported(name, a, b)

    def free_registers(self) -> None:
        """No value stays in a vector register past this point, so the loop that follows has all of them.

        LLVM otherwise may keep an outer loop's constants in registers, and spill the sums of the innermost one.
        """
        clobbers = ",".join(f"~{{{name}}}" for name in self.isa.register_names)
        self._define("i32 @free_registers()", f'call void asm sideeffect "", "{clobbers}"()', "ret i32 0")
        self.emit(tirx.Evaluate(tirx.call_extern("int32", "free_registers")))

    def _define(self, header: str, *lines: str) -> None:
        """A function in LLVM's own language, for what TIR cannot say. It is inlined."""
        if header not in self._defined:
            self._defined.add(header)
            self.import_llvm("\n".join([f"define linkonce_odr {header} {{", *lines, "}\n"]))

    @overload
    def let(self, value: Value) -> Value: ...
    @overload
    def let(self, value: Int) -> Int: ...
    def let(self, value: Int) -> Int:
        """Compute a value here, once. Not with TIR's `Bind`, whose analysis can take exponential time."""
        # A vector of booleans has no form in memory. LLVM merges the copies.
        if isinstance(value, int) or value.kind == "bool" or value.settled:
            return value
        return replace(Variable(self, value).peek(), settled=True)

    def pin(self, pointer: Pointer) -> Pointer:
        """Compute an address here, once."""
        buffer = tirx.decl_buffer((1,), pointer.kind, data_alignment=BYTES[pointer.kind], layout=None)
        self.emit(tirx.DeclBuffer(buffer, data=pointer.node()))
        return Pointer(buffer.data, pointer.kind, 0, buffer)

    def preload(self, pointer: Pointer, offsets: Iterable[int]) -> Pointer:
        """Load these elements here, once. LLVM would load them again after every store, which might change them."""
        return replace(pointer, known={offset: self.load(pointer + offset) for offset in offsets})

    def variable(self, initial: Operand, lanes: int = 1) -> Variable:
        return Variable(self, value_of(initial, lanes=lanes))

    @contextmanager
    def loop(self, start: Int, stop: Int, step: Int = 1) -> Iterator[Value]:
        position, limit, stride = self.variable(start), self.let(stop), self.let(step)
        with self.repeat(position, limit):
            index = position.get()
            yield index
            position.set(index + stride)

    def repeat(self, position: Variable, stop: Int) -> AbstractContextManager[None]:
        """While position < stop."""
        return self.as_long_as(position.peek() < stop)

    def _access(self, pointer: Pointer, lanes: int) -> tuple[Node, Node]:
        if pointer.buffer is None or isinstance(pointer.offset, Value):
            pointer = self.pin(pointer)
        first = value_of(pointer.offset).node
        return pointer.buffer, tirx.Ramp(first, tirx.IntImm("int64", 1), lanes) if lanes > 1 else first

    def load(self, pointer: Pointer, lanes: int = 1, mask: Value | None = None) -> Value:
        """Lanes outside the mask are not touched, and read as 0."""
        if lanes == 1 and isinstance(pointer.offset, int) and pointer.offset in pointer.known:
            return pointer.known[pointer.offset]
        if mask is None:
            buffer, index = self._access(pointer, lanes)
            return self.let(Value(tirx.BufferLoad(buffer, [index]), pointer.kind, lanes))
        zero = value_of(0, pointer.kind, lanes)
        name = type_name(pointer.kind, lanes)
        node = tirx.call_llvm_intrin(name, "llvm.masked.load", pointer.node(), mask.node, zero.node)
        return self.let(Value(node, pointer.kind, lanes))

    def store(self, pointer: Pointer, value: Operand, mask: Value | None = None) -> None:
        stored = value_of(value, pointer.kind)
        if mask is None:
            buffer, index = self._access(pointer, stored.lanes)
            self.emit(tirx.BufferStore(buffer, stored.node, [index]))
            return
        if self.isa.name == "avx512" and not stored.kind.startswith("float") and stored.kind != "int64":
            # LLVM 22 merges a cast into the store, and under a mask of one lane then stores it at its former width.
            stored = _opaque(self.let(stored))
        self._effect("llvm.masked.store", stored.node, pointer.node(), mask.node)

    def prefetch(self, pointer: Pointer, level: int = 2) -> None:
        """Any address will do: a prefetch never faults."""
        self._effect("llvm.prefetch", pointer.node(), *(tirx.IntImm("int32", n) for n in (0, 4 - level, 1)))

    def prefetch_stream(self, pointer: Pointer, elements: int) -> None:
        """For a loop that goes on through memory, this many elements a turn: ask for those of a later turn."""
        line = _CACHE_LINE // BYTES[pointer.kind]
        first = self.pin(pointer + _LINES_AHEAD * line)
        for place in range(0, elements, line):
            self.prefetch(first + place, 1)

    def _effect(self, name: str, *args: Node) -> None:
        self.emit(tirx.Evaluate(tirx.call_llvm_intrin("void", name, *args)))
