"""Finding matrix products: one sum as rows times columns, or two sums with scores between them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tuner.lowering.algebra import as_float32, factors_of, join, parts, reads, swap
from tuner.lowering.definitions import Symbols, is_log_total, is_read_once, reduction_behind
from tuner.lowering.stages import TOTAL, Contraction, Loops, Operand, SoftmaxContraction, Stage
from tuner.lowering.structure import Structure
from tuner.ops.ir import (
    SEGMENT,
    Apply,
    Expr,
    Length,
    Number,
    Read,
    Reduce,
    Statement,
    free_indices,
    is_integer,
    is_wide,
    walk,
)

_SMALLEST_SIDE = 4
"""A product with fewer rows or columns than this would leave a register tile nearly empty."""


def is_weights(symbols: Symbols, operand: Operand) -> bool:
    """Whether the operand is made of weights alone, and can be packed ahead of any call."""
    sources = reads(operand.term)
    return (
        all(name != SEGMENT and symbols.dims[name].size for name in free_indices(operand.term) | {operand.depth})
        and bool(sources)
        and all(symbols.program.is_constant(read.tensor) for read in sources)
        and not any(isinstance(node, Length) for node in walk(operand.term))
    )


def is_float_operand(read: Read, term: Expr, symbols: Symbols) -> bool:
    """Whether the term could take the read's value from a register of floats: it goes into no exact integer."""
    for node in walk(term):
        if node != read and read in reads(node):
            exact = is_integer(node, symbols.tensors) and is_wide(node, symbols.tensors)
            if exact or isinstance(node, Read) or (isinstance(node, Apply) and node.op in ("//", "%")):
                return False
    return not symbols.tensors[read.tensor].is_integer


def is_finite(factor: Expr) -> bool:
    match factor:
        case Number(value=value):
            return math.isfinite(as_float32(value))
        case Apply(op="/", args=(Number(value=dividend), Number(value=divisor))):
            return as_float32(divisor) != 0 and math.isfinite(as_float32(dividend / divisor))
    return False


def _split_product(reduction: Reduce, row: str, column: str, symbols: Symbols) -> tuple[Operand, Operand, Expr] | None:
    """The sum as rows times columns, and TOTAL times the factors that can wait until after it."""
    rows: list[Expr] = []
    columns: list[Expr] = []
    neither: list[Expr] = []
    after: list[Expr] = [TOTAL]
    # A sum of nothing is 0 whatever its factors, such as 1 / len(i). One that may not be finite must then stay inside.
    has_terms = reduction.condition is None and bool(symbols.dims[reduction.index].size)
    for factor in factors_of(reduction.term):
        used = free_indices(factor)
        if not used and (has_terms or is_finite(factor)):
            after.append(factor)
        elif {row, column} <= used:
            return None
        elif row in used:
            rows.append(factor)
        elif column in used:
            columns.append(factor)
        else:
            neither.append(factor)
    if reduction.op != "sum" or not rows or not columns:
        return None
    depth = reduction.index
    return Operand(join("*", rows + neither), row, depth), Operand(join("*", columns), column, depth), join("*", after)


def contractions(stage: Stage, symbols: Symbols) -> Iterator[Contraction]:
    """Each way to see the stage as a product, the likely best first."""
    if not isinstance(stage, Loops) or type(stage.reduction) is not Reduce:
        return
    if any(symbols.dims[name].upto for name in stage.target.dims):
        return
    condition = stage.reduction.condition
    sides = [name for name in stage.target.dims if (symbols.dims[name].size or _SMALLEST_SIDE) >= _SMALLEST_SIDE]
    sides = [name for name in sides if not symbols.dims[name].counts_blocks]
    for column, row in itertools.product(reversed(sides), _longest_first(sides, symbols)):
        product = _split_product(stage.reduction, row, column, symbols) if row != column else None
        if product and (condition is None or column not in free_indices(condition)):
            rows, columns, total = product
            yield Contraction(stage.target, swap(stage.value, TOTAL, total), rows, columns, condition)


def as_contraction(stage: Stage, symbols: Symbols, structure: Structure) -> Contraction | None:
    """None if it is no product, or is better left to plain loops."""
    choice, options = structure.product_of(stage.target.name), list(contractions(stage, symbols))
    if choice != "tiles":
        options = [option for option in options if choice == "auto" and not _is_thin(option, symbols, structure)]
    if (
        structure.transpose
        and options
        and not (symbols.is_argument(stage.target.name) or symbols.route_of(stage.target))
    ):
        return next((option for option in options if option.columns.index == options[0].rows.index), options[0])
    return options[0] if options else None


def _is_thin(product: Contraction, symbols: Symbols, structure: Structure) -> bool:
    """Weights are packed once, so a product with them never is."""
    sides = (symbols.dims[operand.index] for operand in (product.rows, product.columns))
    return not is_weights(symbols, product.columns) and any(map(structure.is_few, sides))


def _longest_first(indices: Sequence[str], symbols: Symbols) -> list[str]:
    """The longest index makes the best rows. One whose size is not fixed counts as longer than any."""
    usable = (index for index in indices if not symbols.dims[index].counts_blocks)
    return sorted(usable, key=lambda index: symbols.dims[index].size or math.inf, reverse=True)


def two_products(
    consumer: Statement, definitions: list[Statement], symbols: Symbols, structure: Structure
) -> tuple[SoftmaxContraction, Read | None] | None:
    """The consumer, the scores that weigh its values, and any softmax between them, if nothing else reads those.

    Beside it is the read of the softmax, if the stage gives that one's logarithm too.
    """
    outer, dims = consumer.value, consumer.target.dims
    if type(outer) is not Reduce or outer.op != "sum" or any(symbols.dims[name].upto for name in dims):
        return None
    choice = structure.product_of(consumer.target.name)

    def private(read: Expr, op: str) -> Reduce | None:
        found = reduction_behind(read, op, definitions, symbols)
        return found if found and isinstance(read, Read) and is_read_once(read.tensor, definitions) else None

    def fused(weights: Expr, values: Expr, score: Expr, condition: Expr | None) -> SoftmaxContraction | None:
        columns = [name for name in dims if name not in free_indices(weights)]
        rows = [name for name in dims if name not in free_indices(values)]
        rows = [name for name in rows if choice == "tiles" or not structure.is_few(symbols.dims[name])]
        if not columns or not symbols.dims[columns[-1]].size or choice == "loops":
            return None
        for row, scores in itertools.product(_longest_first(rows, symbols), reads(score)):
            inner = private(scores, "sum")
            if not inner or inner.condition or not symbols.dims[inner.index].size or row == columns[-1]:
                continue
            if not is_float_operand(scores, score, symbols) or scores in reads(*filter(None, [condition])):
                continue
            if product := _split_product(inner, row, outer.index, symbols):
                (queries, keys, total), operand = product, Operand(values, columns[-1], outer.index)
                term, normalised = swap(score, scores, total), score != weights
                return SoftmaxContraction(consumer.target, TOTAL, queries, keys, operand, term, condition, normalised)
        return None

    factors = factors_of(outer.term)
    for weights in factors:
        softmax, rest = private(weights, "softmax"), [factor for factor in factors if factor != weights]
        if not softmax or softmax.index != outer.index or not rest or factors.count(weights) > 1:
            continue
        if outer.condition is not None and set(parts("and", outer.condition)) != set(parts("and", softmax.condition)):
            continue
        if stage := fused(weights, join("*", rest), softmax.term, softmax.condition):
            assert isinstance(weights, Read)
            if not any(is_log_total(each) and reads(each.value)[0].tensor == weights.tensor for each in definitions):
                return stage, None
            rows = tuple(name for name in dims if name != stage.values.index)
            if {*rows, outer.index} == free_indices(weights):
                return replace(stage, log_total=symbols.fresh_tensor(consumer.target.name, rows)), weights
    # With fixed sizes on both sides, as in a feed-forward layer, the operands are weights that `bind` packs.
    if structure.chains and dims and symbols.dims[outer.index].ragged:
        values = [factor for factor in factors if dims[-1] in free_indices(factor)]
        rest = [factor for factor in factors if factor not in values]
        if values and rest and not (outer.condition and dims[-1] in free_indices(outer.condition)):
            stage = fused(join("*", rest), join("*", values), join("*", rest), outer.condition)
            return (stage, None) if stage else None
    return None
