"""Recomputing against storing: which pointwise definitions are put in their readers."""

from __future__ import annotations

from tuner.lowering.algebra import reads, subscript_reads, swap
from tuner.lowering.definitions import Symbols, prune, value_at
from tuner.lowering.products import as_contraction
from tuner.lowering.stages import SORT, UNLESS, as_loops, is_sort
from tuner.lowering.structure import Structure
from tuner.ops.ir import Apply, Expr, Number, Read, Reduce, Scatter, Statement, free_indices, walk

_LARGEST_TERM = 150
"""Inlining stops at this many nodes, or a chain of statements could double the code at every step."""


def inline(
    definitions: list[Statement], symbols: Symbols, structure: Structure, sealed: frozenset[str] = frozenset()
) -> list[Statement]:
    pointwise: dict[str, Statement] = {}
    result = []
    for definition in definitions:
        if definition.target.name not in sealed:
            value = _inlined(definition, pointwise, symbols, structure)
            definition = Statement(definition.target, value)
            if (
                not isinstance(value, Reduce | Scatter)
                and not is_sort(value)
                and definition.target.name not in symbols.stored
            ):
                pointwise[definition.target.name] = definition
        result.append(definition)
    return prune(result, symbols)


def _inlined(reader: Statement, pointwise: dict[str, Statement], symbols: Symbols, structure: Structure) -> Expr:
    value = reader.value
    scope = set(value.indices if isinstance(value, Scatter) else reader.target.dims)
    if isinstance(value, Reduce):
        scope.add(value.index)
    if any(isinstance(node, Apply) and node.op in (UNLESS, SORT) for node in walk(value)):
        return value  # Its reads are not the definition's own.
    for read in dict.fromkeys(reads(value)):
        if read.tensor not in pointwise or symbols.unproven(read):
            continue
        body = value_at(pointwise[read.tensor], read)
        if read in subscript_reads(value) + _scattered_by(value) and _may_be_absent(body, symbols):
            continue  # Stored, it is a subscript of 0. In its reader, it would make that read give 0.
        candidate = swap(value, read, body)
        once = scope <= free_indices(read) or _is_operand(read, Statement(reader.target, value), symbols, structure)
        wanted = {"never": False, "once": once, "always": True}[structure.recompute]
        if (wanted or isinstance(body, Read | Number)) and sum(1 for _ in walk(candidate)) <= _LARGEST_TERM:
            value = candidate
    return value


def _scattered_by(value: Expr) -> list[Read]:
    return reads(*value.subscripts) if isinstance(value, Scatter) else []


def _may_be_absent(term: Expr, symbols: Symbols) -> bool:
    return any(symbols.unproven(read) or symbols.tensors[read.tensor].skip is not None for read in reads(term))


def _is_operand(read: Read, reader: Statement, symbols: Symbols, structure: Structure) -> bool:
    """An operand of a matrix product is computed once, as it is packed."""
    value = reader.value
    if not isinstance(value, Reduce) or value.index not in free_indices(read) or len(free_indices(read)) < 2:
        return False
    return as_contraction(as_loops(reader), symbols, structure) is not None
