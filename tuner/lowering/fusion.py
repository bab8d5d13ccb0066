"""From definitions to fused stages: inlining, online softmax, epilogues, and finding contractions."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from tuner.lowering.algebra import as_float32, extent_of, join, make, parts, reads, substitute, swap
from tuner.lowering.centring import centre
from tuner.lowering.definitions import Symbols, normalise, prune, read_of, rebind, value_at
from tuner.lowering.stages import TOTAL, Contraction, Loops, Operand, SoftmaxContraction, Stage
from tuner.ops.ir import Apply, Expr, Index, Number, Program, Read, Reduce, Statement, free_indices, walk

LOWEST_FLOAT = -float.fromhex("0x1.fffffep127")
"""Exactly float32's lowest, which is the usual mask."""
_LARGEST_TERM = 150
"""Inlining stops at this many nodes, or a chain of statements could double the code at every step."""
_SMALLEST_SIDE = 4
"""A product with fewer rows or columns than this would leave a register tile nearly empty."""


def fuse(program: Program, *, epilogues: bool = True, transpose: bool = False) -> tuple[Symbols, list[Stage]]:
    symbols, definitions = normalise(program)
    definitions = _inline(centre(definitions, symbols), symbols)
    stages: dict[str, Stage] = {}
    for definition in reversed(definitions):
        if online := _online_softmax(definition, definitions, symbols):
            stages[definition.target.name] = online
            # It now stands for the tensors that it still reads, so that the others can be dropped.
            stand_in = Statement(definition.target, Apply("@stage", online.terms))
            definitions = prune([stand_in if d is definition else d for d in definitions], symbols)
    expanded = [new for definition in definitions for new in _expand_softmax(definition, symbols)]
    found = [stages.get(d.target.name) or _as_loops(d) for d in _inline(expanded, symbols, frozenset(stages))]
    found = _attach_epilogues(found, symbols) if epilogues else found
    return symbols, [_as_contraction(stage, symbols, transpose) or stage for stage in found]


def _as_loops(definition: Statement) -> Loops:
    if isinstance(definition.value, Reduce):
        return Loops(definition.target, TOTAL, definition.value)
    return Loops(definition.target, definition.value)


def _inline(definitions: list[Statement], symbols: Symbols, sealed: frozenset[str] = frozenset()) -> list[Statement]:
    """Put pointwise definitions in their readers, unless that computes them again and again."""
    pointwise: dict[str, Statement] = {}
    result = []
    for definition in definitions:
        if definition.target.name not in sealed:
            value = _inlined(definition, pointwise, symbols)
            definition = Statement(definition.target, value)
            if not isinstance(value, Reduce):
                pointwise[definition.target.name] = definition
        result.append(definition)
    return prune(result, symbols)


def _inlined(reader: Statement, pointwise: dict[str, Statement], symbols: Symbols) -> Expr:
    value = reader.value
    scope = set(reader.target.dims)
    if isinstance(value, Reduce):
        scope.add(value.index)
    for read in dict.fromkeys(reads(value)):
        if read.tensor not in pointwise or symbols.unproven(read):
            continue
        source = pointwise[read.tensor]
        body = value_at(source, read)
        # An operand of a matrix product is computed once, as it is packed.
        operand = isinstance(value, Reduce) and value.op == "sum" and read in parts("*", value.term)
        once = scope <= free_indices(read) or (operand and len(free_indices(read)) > 1)
        candidate = swap(value, read, body)
        if (once or isinstance(body, Read | Number)) and sum(1 for _ in walk(candidate)) <= _LARGEST_TERM:
            value = candidate
    return value


def _renaming(read: Read, symbols: Symbols) -> dict[str, Index] | None:
    """The reader's name for each of the tensor's indices, if it reads every element exactly once."""
    names: dict[str, Index] = {}
    for name, subscript in zip(symbols.tensors[read.tensor].dims, read.subscripts, strict=True):
        if not isinstance(subscript, Index) or subscript in names.values() or subscript.name not in symbols.dims:
            return None
        theirs, ours = symbols.dims[name], symbols.dims[subscript.name]
        if extent_of(theirs) != extent_of(ours) or bool(theirs.upto) != bool(ours.upto):
            return None
        names[name] = subscript
    return names


def _factors(term: Expr) -> list[Expr]:
    if isinstance(term, Apply) and term.op == "/":
        return [*_factors(term.args[0]), Apply("/", (Number(1.0), term.args[1]))]
    factors = parts("*", term)
    return factors if len(factors) == 1 else [part for factor in factors for part in _factors(factor)]


def _is_finite(factor: Expr) -> bool:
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
    for factor in _factors(reduction.term):
        used = free_indices(factor)
        if not used and (has_terms or _is_finite(factor)):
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


def _as_contraction(stage: Stage, symbols: Symbols, transpose: bool) -> Contraction | None:
    if not isinstance(stage, Loops) or not stage.reduction or any(symbols.dims[d].upto for d in stage.target.dims):
        return None
    condition = stage.reduction.condition
    sides = [name for name in stage.target.dims if (symbols.dims[name].size or _SMALLEST_SIDE) >= _SMALLEST_SIDE]
    options = []
    for column, row in itertools.product(reversed(sides), _longest_first(sides, symbols)):
        product = _split_product(stage.reduction, row, column, symbols) if row != column else None
        if product and (condition is None or column not in free_indices(condition)):
            rows, columns, total = product
            options.append(Contraction(stage.target, swap(stage.value, TOTAL, total), rows, columns, condition))
    if transpose and options and not symbols.is_argument(stage.target.name):
        return next((option for option in options if option.columns.index == options[0].rows.index), options[0])
    return options[0] if options else None


def _longest_first(indices: list[str], symbols: Symbols) -> list[str]:
    """The longest index makes the best rows. One whose size is not fixed counts as longer than any."""
    return sorted(indices, key=lambda index: symbols.dims[index].size or math.inf, reverse=True)


def _online_softmax(consumer: Statement, definitions: list[Statement], symbols: Symbols) -> SoftmaxContraction | None:
    outer = consumer.value
    if not isinstance(outer, Reduce) or outer.op != "sum" or any(symbols.dims[d].upto for d in consumer.target.dims):
        return None
    fetch = functools.partial(_private_reduction, definitions=definitions, symbols=symbols)
    factors = _factors(outer.term)
    for weights in factors:
        softmax = fetch(weights, "softmax")
        rest = [factor for factor in factors if factor != weights]
        if not softmax or softmax.index != outer.index or not rest or factors.count(weights) > 1:
            continue
        if outer.condition is not None and set(parts("and", outer.condition)) != set(parts("and", softmax.condition)):
            continue
        values = join("*", rest)
        columns = [name for name in consumer.target.dims if name not in free_indices(weights)]
        rows = [name for name in consumer.target.dims if name not in free_indices(values)]
        if not columns or not symbols.dims[columns[-1]].size:
            continue
        for row, scores in itertools.product(_longest_first(rows, symbols), reads(softmax.term)):
            inner = fetch(scores, "sum")
            if not inner or inner.condition or not symbols.dims[inner.index].size or row == columns[-1]:
                continue
            if product := _split_product(inner, row, outer.index, symbols):
                queries, keys, total = product
                operand, score = Operand(values, columns[-1], outer.index), swap(softmax.term, scores, total)
                return SoftmaxContraction(consumer.target, TOTAL, queries, keys, operand, score, softmax.condition)
    return None


def _private_reduction(read: Expr, op: str, definitions: list[Statement], symbols: Symbols) -> Reduce | None:
    """The reduction behind a read, in the reader's indices, if nothing else uses it."""
    if not isinstance(read, Read):
        return None
    source = next((d.value for d in definitions if d.target.name == read.tensor), None)
    uses = {(d.target.name, use) for d in definitions for use in reads(d.value) if use.tensor == read.tensor}
    if not isinstance(source, Reduce) or source.op != op or len(uses) > 1 or not (names := _renaming(read, symbols)):
        return None
    index = names[source.index].name if op == "softmax" else source.index
    return Reduce(op, index, substitute(source.term, names), source.condition and substitute(source.condition, names))


def _expand_softmax(definition: Statement, symbols: Symbols) -> list[Statement]:
    """Any other softmax is a maximum, a sum and a division."""
    softmax, target = definition.value, definition.target
    if not isinstance(softmax, Reduce) or softmax.op != "softmax":
        return [definition]
    others = tuple(name for name in target.dims if name != softmax.index)
    maximum, shift, total, scale = (symbols.fresh_tensor(target.name, others) for _ in range(4))
    weight = make("exp", make("-", softmax.term, read_of(shift)))
    share = make("*", weight, read_of(scale))
    return [
        Statement(maximum, rebind(replace(softmax, op="max"), symbols)),
        Statement(shift, make("maximum", read_of(maximum), Number(LOWEST_FLOAT))),
        Statement(total, rebind(replace(softmax, op="sum", term=weight), symbols)),
        Statement(scale, make("where", make("==", read_of(total), 0), 0, make("/", 1, read_of(total)))),
        Statement(target, make("where", softmax.condition, share, 0) if softmax.condition else share),
    ]


def _attach_epilogues(stages: Sequence[Stage], symbols: Symbols) -> list[Stage]:
    """Let a pointwise stage run on a reduction's result as it leaves the registers."""
    result: dict[str, Stage] = {}
    for stage in stages:
        candidates = stage.reads if isinstance(stage, Loops) and not stage.reduction else []
        for read in reversed(candidates):
            source = result.get(read.tensor)
            if source is None or not source.reduced:
                continue
            uses = {(other.target.name, use) for other in stages for use in other.reads if use.tensor == read.tensor}
            names = _renaming(read, symbols)
            if len(uses) == 1 and names is not None and free_indices(read) == set(stage.target.dims):
                moved = _renamed(result.pop(read.tensor), names)
                stage = replace(moved, target=stage.target, value=swap(stage.value, read, moved.value))
                break
        result[stage.target.name] = stage
    return list(result.values())


def _renamed(stage: Stage, names: dict[str, Index]) -> Stage:
    def term(expr: Expr) -> Expr:
        return substitute(expr, names)

    def operand(old: Operand) -> Operand:
        return Operand(term(old.term), names.get(old.index, Index(old.index)).name, old.depth)

    if isinstance(stage, SoftmaxContraction):
        queries, keys, values = map(operand, (stage.queries, stage.keys, stage.values))
        condition = stage.condition and term(stage.condition)
        return SoftmaxContraction(stage.target, term(stage.value), queries, keys, values, term(stage.score), condition)
    assert isinstance(stage, Loops)
    reduction = stage.reduction and term(stage.reduction)
    assert isinstance(reduction, Reduce | None)
    return Loops(stage.target, term(stage.value), reduction)
