"""Stages that store a product's operand in the type that it is multiplied in.

The product then only copies it. Weights that are bound are packed once.
"""

from __future__ import annotations

from tuner.backends.gpu.cuda.arithmetic import INT8, Arithmetic
from tuner.lowering.algebra import make, reads
from tuner.lowering.definitions import Symbols, read_of, rebind
from tuner.lowering.products import is_weights
from tuner.lowering.stages import TOTAL, Loops, Operand
from tuner.ops.ir import SEGMENT, Expr, Number, Reduce, Tensor, free_indices

_LARGEST = 127.0


def packed(
    operand: Operand, arithmetic: Arithmetic, product: Tensor, symbols: Symbols
) -> tuple[list[Loops], Operand, Expr | None]:
    """The stages, the operand that they leave, and for int8 the factor that each of its rows has lost."""
    term, depth = operand.term, operand.depth
    outer = (*sorted(free_indices(term) - {SEGMENT, operand.index, depth}), operand.index)
    is_shared = is_weights(symbols, operand) and all(symbols.is_shared(read.tensor) for read in reads(term))
    wide = product.batch_wide or is_shared
    target = symbols.fresh_tensor(product.name, (*outer, depth), dtype=arithmetic.dtype, batch_wide=wide)
    result = Operand(read_of(target), operand.index, depth)
    if arithmetic != INT8:
        return [Loops(target, term)], result, None
    largest = symbols.fresh_tensor(product.name, outer, batch_wide=wide)
    finding = Loops(largest, TOTAL, rebind(Reduce("max", depth, make("abs", term)), symbols))
    steps = make("floor", make("+", make("*", make("/", term, read_of(largest)), Number(_LARGEST)), Number(0.5)))
    # A row of zeros gives NaNs here, and so does one that is not finite. Its factor says which it was.
    rounding = Loops(target, make("where", make("<=", make("abs", steps), Number(_LARGEST)), steps, Number(0.0)))
    return [finding, rounding], result, make("*", read_of(largest), Number(1 / _LARGEST))
