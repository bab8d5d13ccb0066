"""Functions on float32 that work in float64, since an angle or an exponent magnifies any error before it."""

from __future__ import annotations

import math

from tuner.backends.codegen.tir import Value, alike, compare, select, value_of
from tuner.backends.cpu.isa import Isa
from tuner.backends.cpu.llvm import Code, clamp, intrinsic, polynomial

_ROUNDER = 1.5 * 2**52
"""Adding this leaves the nearest integer in the low bits."""
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(5)]
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in range(6)]
_EXP2 = [math.log(2) ** n / math.factorial(n) for n in range(10)]
_LOG2 = [2 / n / math.log(2) for n in range(1, 16, 2)]


def floor(code: Code, isa: Isa, x: Value) -> Value:
    if isa.name != "sse2":
        return intrinsic("floor", x)
    size = code.let(intrinsic("fabs", x))
    nearest = code.let(intrinsic("copysign", size + 2.0**23 - 2.0**23, x))
    return select(size < 2.0**23, select(nearest > x, nearest - 1.0, nearest), x)


def sine(code: Code, x: Value, quarter_turns: int) -> Value:
    """Of x and that many quarter turns more. It never passes 1."""
    wide = code.let(x.cast("float64"))
    turns = code.let(wide * (2 / math.pi) + _ROUNDER)
    rest = clamp(code, code.let((wide - (turns - _ROUNDER) * (math.pi / 2)).cast("float32")), -1.0, 1.0)
    quadrant, square = code.let((turns.bits_as("int64") & 3).cast("int32") + quarter_turns), code.let(rest * rest)
    value = code.let(select((quadrant & 1) > 0, polynomial(square, _COSINE), rest * polynomial(square, _SINE)))
    return select((quadrant & 2) > 0, value * -1.0, value)


def power(code: Code, isa: Isa, x: Value, y: Value) -> Value:
    """As C's `pow`: a negative number has only whole powers."""
    size = code.let(intrinsic("fabs", x))
    logarithm = _log2(code, size)
    logarithm, exponent = alike(logarithm, y.cast("float64"))
    scaled = clamp(code, code.let(logarithm * exponent), -200.0, 200.0)
    whole = code.let(scaled + _ROUNDER)
    scale = ((whole.bits_as("int64") & 0x7FF) + 1023 & 0x7FF) << 52
    value = (polynomial(code.let(scaled - (whole - _ROUNDER)), _EXP2) * scale.bits_as("float64")).cast("float32")
    x, y, size, value = alike(x, y, size, code.let(value))
    value = code.let(select(compare("==", size, 1.0) & compare("==", y, y), 1.0, value))
    is_whole, half = compare("==", floor(code, isa, y), y), code.let(y * 0.5)
    signed = select(is_whole & compare("!=", floor(code, isa, half), half), intrinsic("copysign", value, x), value)
    real = select((x < 0.0) & (x > -math.inf) & ~is_whole, math.nan, signed)
    return select(compare("==", y, 0.0) | compare("==", x, 1.0), 1.0, real)


def _log2(code: Code, x: Value) -> Value:
    """x = m * 2**e with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1))."""
    bits = x.bits_as("int32")
    exponent = code.let((bits - 0x3F3504F3) >> 23)  # the bits of sqrt(1/2)
    mantissa = code.let((bits - (exponent << 23)).bits_as("float32").cast("float64"))
    ratio = code.let((mantissa - 1.0) / (mantissa + 1.0))
    usual = exponent.cast("float64") + ratio * polynomial(code.let(ratio * ratio), _LOG2)
    unusual = select(compare("==", x, 0.0), value_of(-math.inf, "float64"), x.cast("float64"))
    return code.let(select((x > 0.0) & (x < math.inf), usual, unusual))
