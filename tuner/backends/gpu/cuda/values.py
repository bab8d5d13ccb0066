"""Values as pieces of Triton's source: scalars, and tiles that broadcast as NumPy's arrays do."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tuner.lowering.algebra import as_float32

Shape = tuple[int, ...]
_FOLDED = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def type_of(kind: str) -> str:
    return "tl.int1" if kind == "bool" else f"tl.{kind}"


@dataclass(frozen=True)
class Value:
    """`//` and `%` round towards zero. A Python number beside a value takes its type."""

    text: str
    kind: str
    shape: Shape = ()
    literal: float | None = None
    """A constant's value."""

    def __add__(self, other: Operand) -> Value:
        return _binary("+", self, other)

    def __sub__(self, other: Operand) -> Value:
        return _binary("-", self, other)

    def __mul__(self, other: Operand) -> Value:
        return _binary("*", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return _binary("/", self, other)

    def __floordiv__(self, other: Operand) -> Value:
        return _binary("//", self, other)

    def __mod__(self, other: Operand) -> Value:
        return _binary("%", self, other)

    def __and__(self, other: Operand) -> Value:
        return _binary("&", self, other)

    def __or__(self, other: Operand) -> Value:
        return _binary("|", self, other)

    def __xor__(self, other: Operand) -> Value:
        return _binary("^", self, other)

    def __lshift__(self, other: Operand) -> Value:
        return _binary("<<", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return _binary(">>", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return _binary("-", other, self)

    def __rtruediv__(self, other: Operand) -> Value:
        return _binary("/", other, self)

    def __lt__(self, other: Operand) -> Value:
        return compare("<", self, other)

    def __le__(self, other: Operand) -> Value:
        return compare("<=", self, other)

    def __gt__(self, other: Operand) -> Value:
        return compare(">", self, other)

    def __ge__(self, other: Operand) -> Value:
        return compare(">=", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __invert__(self) -> Value:
        return Value(f"(~{self.text})", self.kind, self.shape)

    def __bool__(self) -> bool:
        raise TypeError("this value is known only at run time")

    def cast(self, kind: str) -> Value:
        if kind == self.kind:
            return self
        if self.literal is not None and self.kind.startswith("int") and _fits(self.literal, kind):
            return constant(self.literal, kind)
        return Value(f"tl.cast({self.text}, {type_of(kind)})", kind, self.shape)

    def bits_as(self, kind: str) -> Value:
        return Value(f"tl.cast({self.text}, {type_of(kind)}, bitcast=True)", kind, self.shape)

    def spread(self, shape: Shape) -> Value:
        if shape == self.shape:
            return self
        if self.literal is not None:
            return Value(f"tl.full({shape}, {_spelt(self.literal)}, {type_of(self.kind)})", self.kind, shape)
        return Value(f"tl.broadcast_to({self.text}, {shape})", self.kind, shape)

    def along(self, axis: int, rank: int) -> Value:
        """A vector, as a tile of this rank."""
        subscripts = ", ".join(":" if at == axis else "None" for at in range(rank))
        shape = tuple(self.shape[0] if at == axis else 1 for at in range(rank))
        return Value(f"{self.text}[{subscripts}]", self.kind, shape) if rank > 1 else self

    def reduced(self, op: str, axis: int | None = None, keep: bool = False) -> Value:
        """By `sum`, `max` or `min`. The last two pass over a NaN."""
        if axis is None:
            return Value(f"tl.{op}({self.text})", self.kind)
        before, after = self.shape[:axis], self.shape[axis + 1 :]
        if keep:
            return Value(f"tl.{op}({self.text}, {axis}, keep_dims=True)", self.kind, (*before, 1, *after))
        return Value(f"tl.{op}({self.text}, {axis})", self.kind, (*before, *after))


Operand = float | Value
Int = int | Value


def _fits(number: float, kind: str) -> bool:
    return kind in ("int32", "int64") and np.iinfo(kind).min <= number <= np.iinfo(kind).max


def _spelt(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'


def constant(number: float, kind: str = "float32") -> Value:
    exact = as_float32(number) if "float" in kind else int(number)
    return Value(f"tl.full((), {_spelt(exact)}, {type_of(kind)})", kind, literal=exact)


def position(x: Int, kind: str = "int32") -> Value:
    return x.cast(kind) if isinstance(x, Value) else constant(x, kind)


def arange(count: int) -> Value:
    return Value(f"tl.arange(0, {count})", "int32", (count,))


def joint_shape(*values: Value | None) -> Shape:
    return np.broadcast_shapes(*(each.shape for each in values if each is not None))


def _alike(*operands: Operand) -> list[Value]:
    kinds = [each.kind for each in operands if isinstance(each, Value)] or ["float32"]
    kind = "int64" if "int64" in kinds else kinds[0]
    return [each.cast(kind) if isinstance(each, Value) else constant(each, kind) for each in operands]


def _texts(x: Value, y: Value) -> tuple[str, str]:
    """One may be a bare number. Python would compute with two by its own rules."""
    if y.literal is not None:
        return x.text, _spelt(y.literal)
    return (x.text if x.literal is None else _spelt(x.literal)), y.text


def _binary(op: str, a: Operand, b: Operand) -> Value:
    x, y = _alike(a, b)
    if x.kind.startswith("int"):
        if op in _FOLDED and None not in (x.literal, y.literal):
            if _fits(folded := _FOLDED[op](x.literal, y.literal), x.kind):
                return constant(folded, x.kind)
        elif (op, y.literal) in (("+", 0), ("-", 0), (">>", 0), ("*", 1), ("//", 1)):
            return x
        elif (op, x.literal) in (("+", 0), ("*", 1)):
            return y
    return Value("({} {op} {})".format(*_texts(x, y), op=op), x.kind, joint_shape(x, y))


def compare(op: str, a: Operand, b: Operand) -> Value:
    return replace(_binary(op, a, b), kind="bool")


def call(function: str, *operands: Operand, options: str = "") -> Value:
    """Of Triton's, on operands of one type."""
    values = _alike(*operands)
    arguments = ", ".join(filter(None, [*(each.text for each in values), options]))
    return Value(f"tl.{function}({arguments})", values[0].kind, joint_shape(*values))


def select(test: Value | None, yes: Operand, no: Operand) -> Value:
    """With no test, `yes`."""
    x, y = _alike(yes, no)
    if test is None:
        return x
    return Value("tl.where({}, {}, {})".format(test.text, *_texts(x, y)), x.kind, joint_shape(test, x, y))


def least(a: Operand, b: Operand) -> Value:
    return call("minimum", a, b)


def greatest(a: Operand, b: Operand) -> Value:
    return call("maximum", a, b)


def both(*tests: Value | None) -> Value | None:
    found: Sequence[Value] = list(dict.fromkeys(test for test in tests if test is not None))
    if len(found) < 2:
        return found[0] if found else None
    return Value(f"({' & '.join(each.text for each in found)})", "bool", joint_shape(*found))
