"""A thin builder of TVM's TIR: values, pointers, loops and plain C functions.

Emitters write final code, already tiled and vectorised, so none of TVM's scheduling passes run on it.
A Python number stands for a constant wherever a value may go.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, overload

import tvm
from tvm import tirx

BYTES = {"float32": 4, "int32": 4, "int64": 8, "float16": 2, "uint16": 2, "uint32": 4, "int8": 1}
Node = Any


def type_name(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"{kind}x{lanes}"


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or a vector. A scalar beside a vector is broadcast."""

    node: Node
    kind: str
    lanes: int = 1
    settled: bool = False
    """It was computed earlier, and costs nothing to use again."""

    def __add__(self, other: Operand) -> Value:
        return self if other == 0 else combine(tirx.Add, self, other)

    def __sub__(self, other: Operand) -> Value:
        return self if other == 0 else combine(tirx.Sub, self, other)

    def __rsub__(self, other: Operand) -> Value:
        return combine(tirx.Sub, other, self)

    def __mul__(self, other: Operand) -> Value:
        return self if other == 1 else combine(tirx.Mul, self, other)

    def __truediv__(self, other: Operand) -> Value:
        return combine(tirx.Div, self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return combine(tirx.Div, other, self)

    def __floordiv__(self, other: Operand) -> Value:
        """Rounds towards zero, so it is for sizes and positions only."""
        return self if other == 1 else combine(tirx.Div, self, other)

    def __rfloordiv__(self, other: Operand) -> Value:
        return combine(tirx.Div, other, self)

    def __mod__(self, other: Operand) -> Value:
        return combine(tirx.Mod, self, other)

    def __and__(self, other: Operand) -> Value:
        return combine(tirx.And if self.kind == "bool" else tirx.BitwiseAnd, self, other)

    def __or__(self, other: Operand) -> Value:
        return combine(tirx.Or if self.kind == "bool" else tirx.BitwiseOr, self, other)

    def __xor__(self, other: Operand) -> Value:
        return combine(tirx.BitwiseXor, self, other)

    def __lshift__(self, other: Operand) -> Value:
        return combine(tirx.LShift, self, other)

    def __rshift__(self, other: Operand) -> Value:
        return combine(tirx.RShift, self, other)

    def __invert__(self) -> Value:
        return Value(tirx.Not(self.node), self.kind, self.lanes)

    def __lt__(self, other: Operand) -> Value:
        return compare("<", self, other)

    def __le__(self, other: Operand) -> Value:
        return compare("<=", self, other)

    def __gt__(self, other: Operand) -> Value:
        return compare(">", self, other)

    def __ge__(self, other: Operand) -> Value:
        return compare(">=", self, other)

    def __bool__(self) -> bool:
        raise TypeError("this value is known only at run time")

    __radd__ = __add__
    __rmul__ = __mul__

    def cast(self, kind: str) -> Value:
        return self if kind == self.kind else Value(tirx.Cast(type_name(kind, self.lanes), self.node), kind, self.lanes)

    def bits_as(self, kind: str) -> Value:
        if kind == self.kind:
            return self
        lanes = self.lanes * BYTES[self.kind] // BYTES[kind]
        if isinstance(self.node, tirx.IntImm) and self.node.value == 0:  # TVM would take it for a null pointer
            return value_of(0, kind, lanes)
        return Value(tirx.call_intrin(type_name(kind, lanes), "tirx.reinterpret", self.node), kind, lanes)

    def spread(self, lanes: int) -> Value:
        return self if lanes == self.lanes else Value(tirx.Broadcast(self.node, lanes), self.kind, lanes)

    def pick(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """These lanes, of this vector followed by the other."""
        vectors = [self.node] if other is None else [self.node, other.node]
        return Value(tirx.Shuffle(vectors, [tirx.IntImm("int32", n) for n in lanes]), self.kind, len(lanes))


Int = int | Value
Operand = float | Value
_COMPARE = {"<": tirx.LT, "<=": tirx.LE, ">": tirx.GT, ">=": tirx.GE, "==": tirx.EQ, "!=": tirx.NE}


def value_of(x: Operand, kind: str | None = None, lanes: int = 1) -> Value:
    if not isinstance(x, Value):
        kind = kind or ("int64" if isinstance(x, int) else "float32")
        x = Value(tirx.FloatImm(kind, float(x)) if kind.startswith("float") else tirx.IntImm(kind, int(x)), kind)
    return x.spread(max(lanes, x.lanes))


def _alike(*operands: Operand, lanes: int = 1) -> list[Value]:
    values = [x for x in operands if isinstance(x, Value)]
    lanes = max([lanes, *(value.lanes for value in values)])
    return [value_of(x, values[0].kind if values else None, lanes) for x in operands]


def combine(make: Callable[[Node, Node], Node], a: Operand, b: Operand) -> Value:
    x, y = _alike(a, b)
    return Value(make(x.node, y.node), x.kind, x.lanes)


def compare(op: str, a: Operand, b: Operand) -> Value:
    if op == "!=":  # TVM's own is false for a NaN
        return ~compare("==", a, b)
    return replace(combine(_COMPARE[op], a, b), kind="bool")


def select(condition: Value, a: Operand, b: Operand) -> Value:
    x, y = _alike(a, b, lanes=condition.lanes)
    return Value(tirx.Select(condition.spread(x.lanes).node, x.node, y.node), x.kind, x.lanes)


def intrinsic(name: str, *operands: Operand) -> Value:
    """An LLVM intrinsic whose operands and result have one type."""
    values = _alike(*operands)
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


def least(a: Int, b: Int) -> Int:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else intrinsic("smin", a, b)


def greatest(a: Int, b: Int) -> Int:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else intrinsic("smax", a, b)


def divide_up(a: Int, b: Int) -> Int:
    return (a + b - 1) // b


def round_up(a: Int, b: Int) -> Int:
    return divide_up(a, b) * b


def ramp(lanes: int, kind: str = "int32") -> Value:
    return Value(tirx.Ramp(tirx.IntImm(kind, 0), tirx.IntImm(kind, 1), lanes), kind, lanes)


def first_lanes(count: Int, lanes: int) -> Value:
    return ramp(lanes) < value_of(count).cast("int32")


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

    def __add__(self, elements: Int) -> Pointer:
        return replace(self, offset=self.offset + elements)

    def as_kind(self, kind: str) -> Pointer:
        return Pointer(self.node(kind), kind)

    def node(self, kind: str | None = None) -> Node:
        distance = value_of(self.offset * BYTES[self.kind]).node
        return tirx.call_intrin(_pointer_type(kind or self.kind), "tirx.handle_add_byte_offset", self.base, distance)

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


class Code:
    """The statements of the function being written."""

    def __init__(self) -> None:
        self._blocks: list[list[Node]] = [[]]
        self.functions: dict[str, Node] = {}

    def emit(self, statement: Node) -> None:
        self._blocks[-1].append(statement)

    @contextmanager
    def _block(self, wrap: Callable[[Node], None]) -> Iterator[None]:
        self._blocks.append([])
        yield
        body = self._blocks.pop()
        wrap(tirx.SeqStmt(body) if len(body) > 1 else body[0] if body else tirx.Evaluate(0))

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

    def variable(self, initial: Operand, lanes: int = 1) -> Variable:
        return Variable(self, value_of(initial, lanes=lanes))

    @contextmanager
    def loop(self, start: Int, stop: Int, step: Int = 1) -> Iterator[Value]:
        position, limit, stride = self.variable(start), self.let(stop), self.let(step)
        with self.repeat(position, limit):
            index = position.get()
            yield index
            position.set(index + stride)

    @contextmanager
    def repeat(self, position: Variable, stop: Int) -> Iterator[None]:
        """While position < stop."""
        test = (position.peek() < stop).node
        with self._block(lambda body: self.emit(tirx.While(test, body))):
            yield

    @contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        test = tirx.IntImm("bool", int(condition)) if isinstance(condition, bool) else condition.node
        with self._block(lambda body: self.emit(tirx.IfThenElse(test, body, None))):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other branch of the `when` just before."""
        taken = self._blocks[-1].pop()
        with self._block(lambda body: self.emit(tirx.IfThenElse(taken.condition, taken.then_case, body))):
            yield

    def _access(self, pointer: Pointer, lanes: int) -> tuple[Node, Node]:
        if pointer.buffer is None or isinstance(pointer.offset, Value):
            pointer = self.pin(pointer)
        first = value_of(pointer.offset).node
        return pointer.buffer, tirx.Ramp(first, tirx.IntImm("int64", 1), lanes) if lanes > 1 else first

    def load(self, pointer: Pointer, lanes: int = 1, mask: Value | None = None) -> Value:
        """Lanes outside the mask are not touched, and read as 0."""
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
        else:
            self._effect("llvm.masked.store", stored.node, pointer.node(), mask.node)

    def prefetch(self, pointer: Pointer, level: int = 2) -> None:
        """Any address will do: a prefetch never faults."""
        self._effect("llvm.prefetch", pointer.node(), *(tirx.IntImm("int32", n) for n in (0, 4 - level, 1)))

    def _effect(self, name: str, *args: Node) -> None:
        self.emit(tirx.Evaluate(tirx.call_llvm_intrin("void", name, *args)))
