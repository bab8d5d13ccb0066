"""The dialect of CPU vectors: functions on float32, with no calls and no branches.

All but `rough_gelu` are good to a few units in the last place. The coefficients are minimax fits, lowest power first.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from tuner.backends.codegen.dialect import Dialect
from tuner.backends.codegen.terms import QUOTIENT
from tuner.backends.codegen.tir import Value, compare, position, select, value_of
from tuner.backends.cpu import wide_math
from tuner.backends.cpu.isa import Isa
from tuner.backends.cpu.llvm import Code, call, clamp, greatest, intrinsic, least, multiply_add, polynomial
from tuner.lowering.algebra import as_float32

_LOG2_E = math.log2(math.e)
# 2**x on 0..1, and exact at both ends, so that exp(0) is 1 from whichever side it is reached.
_EXP2 = (1.0, 0.693151712, 0.240159273, 0.0558186769, 0.00899099465, 0.00187931862)
_ERF = (  # erf(x) / x as a ratio in x*x, up to 3.95
    (1.12837914, 0.191550104, 0.0528754212, 0.00380815323, 0.000284687638, 2.02591097e-06),
    (1.0, 0.503089536, 0.11455954, 0.0150550731, 0.00117072391, 3.78318266e-05),
)
# (cdf(x) - 0.5) / x in x*x, up to 3.82. There the cdf reaches 1, and the fit rises ever after.
_NORMAL_CDF = (
    0.398663031,
    -0.0656880058,
    0.00929620805,
    -0.000926039181,
    5.99743899e-05,
    -2.22905008e-06,
    3.5648215e-08,
)
_TANH = (  # tanh(x) / x as a ratio in x*x, up to 9
    (1.0, 0.133810278, 0.00349559067, 2.0609121e-05, 1.33547092e-08),
    (1.0, 0.467143434, 0.025876992, 0.000328563884, 7.7765791e-07),
)
ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in the low bits


@functools.cache
def dialect_of(isa: Isa) -> Dialect[Value]:
    return Dialect(
        position=position,
        compare=compare,
        position_kind="int64",
        integer_kind=lambda term: "int64",
        constant=lambda number: value_of(as_float32(number)),
        select=select,
        least=least,
        greatest=greatest,
        difference=_difference,
        functions={
            "/": divide,
            "abs": lambda code, x: intrinsic("fabs", x),
            "sqrt": lambda code, x: intrinsic("sqrt", x),
            "exp": lambda code, x: exp(code, isa, x),
            "log": log,
            "erf": erf,
            "tanh": tanh,
            QUOTIENT: lambda code, x, y: x / y,
            "floor": lambda code, x: wide_math.floor(code, isa, x),
            "sin": lambda code, x: wide_math.sine(code, x, 0),
            "cos": lambda code, x: wide_math.sine(code, x, 1),
            "pow": lambda code, x, y: wide_math.power(code, isa, x, y),
        },
    )


def _difference(a: Value, b: Value, products: tuple[bool, bool]) -> Value:
    def rounded(x: Value, is_product: bool) -> Value:
        return intrinsic("arithmetic.fence", x) if is_product else x

    return rounded(a, products[0]) - rounded(b, products[1])


def by_register(code: Code, x: Value, lanes: int, function: Callable[[Value], Value]) -> Value:
    """Apply a function of one register's worth to a vector of several."""
    if x.lanes <= lanes:
        return function(x)
    low, high = (by_register(code, half, lanes, function) for half in _halves(code, x))
    return code.let(low.pick(range(2 * low.lanes), high))


def _halves(code: Code, x: Value) -> tuple[Value, Value]:
    half = x.lanes // 2
    return code.let(x.pick(range(half))), code.let(x.pick(range(half, x.lanes)))


def fold_lanes(code: Code, x: Value, merge: Callable[[Value, Value], Value]) -> Value:
    while x.lanes > 1:
        x = code.let(merge(*_halves(code, x)))
    return x


def joined(code: Code, parts: Sequence[Value]) -> Value:
    """One vector from a power of two of them."""
    if len(parts) == 1:
        return parts[0]
    low, high = joined(code, parts[: len(parts) // 2]), joined(code, parts[len(parts) // 2 :])
    return code.let(low.pick(range(2 * low.lanes), high))


def sum_each(code: Code, vectors: Sequence[Value]) -> Value:
    """The sum of each vector's lanes, in a lane of its own. Neighbouring vectors share their shuffles."""
    count, parts = len(vectors), list(vectors)
    while parts[0].lanes * len(parts) > count:
        if len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [
                code.let(a.pick(range(0, 2 * a.lanes, 2), b) + a.pick(range(1, 2 * a.lanes, 2), b)) for a, b in pairs
            ]
        else:
            (x,) = parts
            parts = [code.let(x.pick(range(0, x.lanes, 2)) + x.pick(range(1, x.lanes, 2)))]
    return joined(code, parts)


def fold_rows(code: Code, x: Value, width: int, neutral: float, merge: Callable[[Value, Value], Value]) -> Value:
    """Merge the rows of this width that lie one after another in the lanes. The first lanes hold the result."""
    rows = x.lanes // width
    while rows > 1:
        half, padding = (rows + 1) // 2, value_of(neutral, lanes=x.lanes)
        lanes = 1 << (half * width - 1).bit_length()
        upper = [half * width + lane if half * width + lane < rows * width else x.lanes for lane in range(lanes)]
        x, rows = code.let(merge(x.pick(range(lanes)), x.pick(upper, padding))), half
    return x


def larger(a: Value, b: Value) -> Value:
    return _keeping_nan(a, select(a > b, a, b))


def smaller(a: Value, b: Value) -> Value:
    return _keeping_nan(a, select(a < b, a, b))


def _keeping_nan(a: Value, chosen: Value) -> Value:
    """x86's own `max` and `min` pass on only their second operand's NaN. A word with every bit set is a NaN too."""
    ones = select(compare("!=", a, a), value_of(-1, "int32"), 0)
    return (chosen.bits_as("int32") | ones).bits_as("float32")


def divide(code: Code, x: Value, y: Value) -> Value:
    """With one division for all the lanes, if they share `y`."""
    if y.lanes >= x.lanes:
        return x / y
    # The reciprocal of a huge number would be subnormal, and so 0.
    scale = code.let(select(intrinsic("fabs", y) > 2.0**125, 0.25, 1.0))
    return x * scale * code.let(1.0 / (y * scale))


def exp(code: Code, isa: Isa, x: Value) -> Value:
    """2 to the power of x * log2(e): a whole part, which goes in the exponent's bits, and a fraction."""
    if isa.name == "avx512" and x.lanes >= 16:
        return by_register(code, code.let(x * _LOG2_E), 16, lambda part: _exp2_avx512(code, part))
    x = clamp(code, code.let(x), -126.5 / _LOG2_E, 128.5 / _LOG2_E)  # where those bits are of 0 and of infinity
    biased = code.let(multiply_add(x, _LOG2_E, -0.5) + (ROUNDER + 127))
    fraction = code.let(multiply_add(x, _LOG2_E, (ROUNDER + 127) - biased))
    return code.let(polynomial(fraction, _EXP2) * (biased.bits_as("int32") << 23).bits_as("float32"))


def _exp2_avx512(code: Code, x: Value) -> Value:
    every_lane, usual_rounding, round_down = value_of(-1, "int16"), value_of(4, "int32"), value_of(9, "int32")
    fraction = code.let(
        call("x86.avx512.mask.reduce.ps.512", "float32", 16, x, round_down, x, every_lane, usual_rounding)
    )
    power = polynomial(fraction, _EXP2)
    return code.let(call("x86.avx512.mask.scalef.ps.512", "float32", 16, power, x, x, every_lane, usual_rounding))


def _saturating(code: Code, x: Value, limit: float, ratio: Sequence[Sequence[float]]) -> Value:
    """An odd function that never passes 1, and is exactly 1 past the limit: `1 + f(x)` is 0 far to the left."""
    square = code.let(x * x)
    inside = code.let(x * polynomial(square, ratio[0]) / polynomial(square, ratio[1]))
    return select(square > limit * limit, intrinsic("copysign", 1.0, x), clamp(code, inside, -1.0, 1.0))


def erf(code: Code, x: Value) -> Value:
    return _saturating(code, x, 3.95, _ERF)


def rough_gelu(code: Code, x: Value) -> Value:
    """Within 7e-5 of `x`'s size, in half the instructions."""
    below = code.let(multiply_add(x, polynomial(code.let(x * x), _NORMAL_CDF), 0.5))
    return x * clamp(code, below, 0.0, 1.0)


def tanh(code: Code, x: Value) -> Value:
    return _saturating(code, x, 9.0, _TANH)


def log(code: Code, x: Value) -> Value:
    """x = m * 2**e with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1))."""
    bits = x.bits_as("int32")
    exponent = code.let((bits - 0x3F3504F3) >> 23)  # the bits of sqrt(1/2)
    mantissa = code.let((bits - (exponent << 23)).bits_as("float32"))
    ratio = code.let((mantissa - 1.0) / (mantissa + 1.0))
    series = ratio * polynomial(code.let(ratio * ratio), [2 / n for n in (1, 3, 5, 7, 9)])
    usual = multiply_add(exponent.cast("float32"), math.log(2), series)
    unusual = select(compare("==", x, 0.0), -math.inf, select(x < 0.0, math.nan, x))
    return select((x > 0.0) & (x < math.inf), usual, unusual)


def widen(stored: Value) -> Value:
    """From a tensor's float type to float32. bfloat16 is stored as uint16, and integers stay as they are."""
    if stored.kind == "uint16":
        return (stored.cast("int32") << 16).bits_as("float32")
    return stored.cast("float32") if stored.kind == "float16" else stored


def narrow(code: Code, x: Value, kind: str) -> Value:
    if kind != "uint16":
        return x.cast(kind)
    x = code.let(x)
    bits = x.bits_as("int32").cast("uint32")
    to_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return select(compare("==", x, x), to_even, 0x7FC0).cast("uint16")
