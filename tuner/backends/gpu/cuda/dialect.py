"""The expression language's functions in Triton. Kernels are compiled so that only an `fma` is one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tuner.backends.codegen.dialect import Dialect
from tuner.backends.codegen.terms import QUOTIENT
from tuner.backends.gpu.cuda.builder import Code
from tuner.backends.gpu.cuda.values import Value, call, compare, constant, greatest, least, position, select
from tuner.backends.gpu.integers import kind_of

_TANH_SERIES = (62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0)
"""Of tanh(x) / x in x², which is within rounding below `_SMALL`."""
_SMALL = 0.25
_LOG2_ERFC = (-0.00294416, 0.02959005, -0.14866564, -0.91850936, -1.62788901)
"""log2(erfc(x)) / x as a polynomial, fitted for the least error in erfc, which is below 1e-6. It falls for ever."""


def _own(name: str) -> Callable[..., Value]:
    return lambda code, *operands: call(name, *operands)


def _polynomial(factors: Sequence[float], x: Value) -> Value:
    """The highest power's factor comes first."""
    result = constant(factors[0])
    for factor in factors[1:]:
        result = call("fma", result, x, factor)
    return result


def one_plus_erf(code: Code, x: Value) -> Value:
    """For a GELU in 16 bits. NVIDIA's erf has so many instructions that it outlasts a shallow product."""
    size = code.let(call("abs", x))
    tail = code.let(call("exp2", _polynomial(_LOG2_ERFC, size) * size))
    return select(x < 0.0, tail, 2.0 - tail)


def _tanh(code: Code, x: Value) -> Value:
    """Triton has it only from NVIDIA's library, which its interpreter lacks."""
    size, series = code.let(call("abs", x)), _polynomial(_TANH_SERIES, code.let(x * x))
    far = code.let(1.0 - 2.0 / (call("exp", size * 2.0) + 1.0))
    return select(size < _SMALL, x * series, select(x < 0.0, far * -1.0, far))


def _pow(code: Code, x: Value, y: Value) -> Value:
    """In float64, since the exponent magnifies the logarithm's rounding. The special cases are C's."""
    size = code.let(call("abs", x))
    power = call("exp", y.cast("float64") * call("log", size.cast("float64"))).cast("float32")
    power = code.let(select(compare("==", y, 0.0) | compare("==", size, 1.0), 1.0, power))
    is_whole, half = code.let(compare("==", call("floor", y), y)), code.let(y * 0.5)
    flips = (x.bits_as("int32") < 0) & is_whole & compare("!=", call("floor", half), half)
    return select((x < 0.0) & (x > -math.inf) & ~is_whole, math.nan, select(flips, power * -1.0, power))


DIALECT = Dialect[Value](
    position_kind="int32",
    integer_kind=kind_of,
    constant=constant,
    position=position,
    compare=compare,
    select=select,
    least=least,
    greatest=greatest,
    difference=lambda a, b, products: a - b,
    functions={
        **{name: _own(name) for name in ("abs", "exp", "log", "erf", "sin", "cos", "floor")},
        "/": lambda code, x, y: x / y,
        QUOTIENT: _own("div_rn"),
        "sqrt": _own("sqrt_rn"),
        "tanh": _tanh,
        "pow": _pow,
    },
)
