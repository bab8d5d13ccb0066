"""A thin builder of TVM's TIR: the values and statements that every target shares.

Emitters write final code, already tiled and vectorised, so none of TVM's scheduling passes run on it.
A Python number stands for a constant wherever a value may go.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

BYTES = {
    "float32": 4,
    "float64": 8,
    "int32": 4,
    "int64": 8,
    "float16": 2,
    "uint16": 2,
    "uint32": 4,
    "int8": 1,
    "uint8": 1,
}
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
        vectors *= -(-len(lanes) // (self.lanes * len(vectors)))  # TVM takes no more lanes than it is given.
        return Value(tirx.Shuffle(vectors, [tirx.IntImm("int32", n) for n in lanes]), self.kind, len(lanes))


Int = int | Value
Operand = float | Value
Span = tuple[Int, Int]
"""A start, and a stop that is not included."""
_COMPARE = {"<": tirx.LT, "<=": tirx.LE, ">": tirx.GT, ">=": tirx.GE, "==": tirx.EQ, "!=": tirx.NE}


def value_of(x: Operand, kind: str | None = None, lanes: int = 1) -> Value:
    if not isinstance(x, Value):
        kind = kind or ("int64" if isinstance(x, int) else "float32")
        x = Value(tirx.FloatImm(kind, float(x)) if kind.startswith("float") else tirx.IntImm(kind, int(x)), kind)
    return x.spread(max(lanes, x.lanes))


def position(x: Int, kind: str = "int32") -> Value:
    return value_of(x, kind).cast(kind)


def alike(*operands: Operand, lanes: int = 1) -> list[Value]:
    """With one type and one number of lanes."""
    values = [x for x in operands if isinstance(x, Value)]
    lanes = max([lanes, *(value.lanes for value in values)])
    return [value_of(x, values[0].kind if values else None, lanes) for x in operands]


def combine(make: Callable[[Node, Node], Node], a: Operand, b: Operand) -> Value:
    x, y = alike(a, b)
    return Value(make(x.node, y.node), x.kind, x.lanes)


def compare(op: str, a: Operand, b: Operand) -> Value:
    if op == "!=":  # TVM's own is false for a NaN
        return ~compare("==", a, b)
    return replace(combine(_COMPARE[op], a, b), kind="bool")


def select(condition: Value, a: Operand, b: Operand) -> Value:
    x, y = alike(a, b, lanes=condition.lanes)
    return Value(tirx.Select(condition.spread(x.lanes).node, x.node, y.node), x.kind, x.lanes)


def divide_up(a: Int, b: Int) -> Int:
    return (a + b - 1) // b


def round_up(a: Int, b: Int) -> Int:
    return divide_up(a, b) * b


class Builder(ABC):
    """The statements of the function being written. A target's builder adds its memory, loops and calls."""

    def __init__(self) -> None:
        self._blocks: list[list[Node]] = [[]]

    @abstractmethod
    def let(self, value: Value) -> Value:
        """Compute a value here, once."""

    def emit(self, statement: Node) -> None:
        self._blocks[-1].append(statement)

    @contextmanager
    def _block(self, close: Callable[[Node], None]) -> Iterator[None]:
        """Gather the statements written inside, and hand them to `close` as one."""
        self._blocks.append([])
        yield
        body = self._blocks.pop() or [tirx.Evaluate(0)]
        close(tirx.SeqStmt(body) if len(body) > 1 else body[0])

    @contextmanager
    def as_long_as(self, test: Value) -> Iterator[None]:
        with self._block(lambda body: self.emit(tirx.While(test.node, body))):
            yield

    @contextmanager
    def when(self, condition: Value | bool | None) -> Iterator[None]:
        """With no condition, always."""
        if condition is None:
            yield
            return
        test = tirx.IntImm("bool", int(condition)) if isinstance(condition, bool) else condition.node
        with self._block(lambda body: self.emit(tirx.IfThenElse(test, body, None))):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other branch of the `when` just before."""
        taken = self._blocks[-1].pop()
        with self._block(lambda body: self.emit(tirx.IfThenElse(taken.condition, taken.then_case, body))):
            yield
