"""What a target must spell for itself. Everything else about a term is written once, in terms.py.

Nothing here loads a compiler: a value may be a node of TVM's, or a piece of Triton's source.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

from tuner.ops.ir import Expr


class Computed(Protocol):
    """A value that is known at run time. `//` and `%` round towards zero."""

    @property
    def kind(self) -> str: ...

    def cast(self, kind: str) -> Self: ...

    def __add__(self, other: Self | float, /) -> Self: ...

    def __radd__(self, other: Self | float, /) -> Self: ...

    def __sub__(self, other: Self | float, /) -> Self: ...

    def __mul__(self, other: Self | float, /) -> Self: ...

    def __rmul__(self, other: Self | float, /) -> Self: ...

    def __floordiv__(self, other: Self | float, /) -> Self: ...

    def __mod__(self, other: Self | float, /) -> Self: ...

    def __and__(self, other: Self | float, /) -> Self: ...

    def __or__(self, other: Self | float, /) -> Self: ...

    def __xor__(self, other: Self | float, /) -> Self: ...

    def __rshift__(self, other: Self | float, /) -> Self: ...

    def __lt__(self, other: Self | float, /) -> Self: ...

    def __gt__(self, other: Self | float, /) -> Self: ...

    def __invert__(self) -> Self: ...


V = TypeVar("V", bound=Computed)


class Statements(Protocol[V]):
    def let(self, value: V, /) -> V:
        """Compute a value here, once."""


@dataclass(frozen=True)
class Dialect(Generic[V]):
    position_kind: str
    """The type of indices and lengths."""
    integer_kind: Callable[[Expr], str]
    """A type in which this integer term, and every part of it, is exact."""
    constant: Callable[[float], V]
    position: Callable[[V | int, str], V]
    """An integer in this type."""
    compare: Callable[[str, V, V | float], V]
    select: Callable[[V, V, V | float], V]
    least: Callable[[V, V | int], V]
    greatest: Callable[[V, V | int], V]
    difference: Callable[[V, V, tuple[bool, bool]], V]
    """`a - b`, where each operand that is marked as a product is rounded first, so that equal products cancel."""
    functions: Mapping[str, Callable[..., V]]
    """On float32, by their names in the expression language. Each takes the builder, and then its operands."""


def extreme(select: Callable[[V, V, V], V], compare: Callable[[str, V, V], V], op: str, a: V, b: V) -> V:
    """`max` or `min`, which passes a NaN on."""
    wins = a > b if op == "max" else a < b
    return select(wins | compare("!=", a, a), a, b)
