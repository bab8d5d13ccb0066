"""From definitions to fused stages: online softmax, epilogues, and reductions on a product's tiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tuner.lowering.algebra import make, reads, substitute, swap
from tuner.lowering.centring import centre
from tuner.lowering.definitions import Symbols, normalise, prune, read_of, rebind, renaming
from tuner.lowering.inlining import inline
from tuner.lowering.products import as_contraction, two_products
from tuner.lowering.stages import (
    LOWEST_FLOAT,
    PRODUCT,
    TOTAL,
    Contraction,
    Loops,
    Operand,
    Stage,
    as_loops,
)
from tuner.lowering.structure import Structure
from tuner.ops.ir import Apply, Expr, Index, Number, Program, Read, Reduce, Statement, free_indices

Rewriter = Callable[[list[Statement], Symbols], list[Statement]]
"""From definitions to others that give the same results."""


def fuse(
    program: Program, structure: Structure | None = None, rewriter: Rewriter | None = None
) -> tuple[Symbols, list[Stage]]:
    structure = structure or Structure()
    symbols, definitions = normalise(program)
    definitions = inline(centre(definitions, symbols), symbols, structure)
    definitions = rewriter(definitions, symbols) if rewriter else definitions
    stages: dict[str, Stage] = {}
    for definition in reversed(definitions):
        if definition in definitions and (online := two_products(definition, definitions, symbols, structure)):
            stages[definition.target.name] = online
            # It now stands for the tensors that it still reads, so that the others can be dropped.
            stand_in = Statement(definition.target, Apply("@stage", online.terms))
            definitions = prune([stand_in if d is definition else d for d in definitions], symbols)
    expanded = [new for definition in definitions for new in _expand_softmax(definition, symbols)]
    found = [stages.get(d.target.name) or as_loops(d) for d in inline(expanded, symbols, structure, frozenset(stages))]
    found = _attach_epilogues(found, symbols) if structure.epilogues else found
    found = [as_contraction(stage, symbols, structure) or stage for stage in found]
    return symbols, _attach_folds(found, symbols) if structure.folds else found


def _expand_softmax(definition: Statement, symbols: Symbols) -> list[Statement]:
    """Any other softmax is a maximum, a sum and a division."""
    softmax, target = definition.value, definition.target
    if not isinstance(softmax, Reduce) or softmax.op != "softmax":
        return [definition]
    others = tuple(name for name in target.dims if name != softmax.index)
    maximum, shift, total, scale = (symbols.fresh_tensor(target.name, others) for _ in range(4))
    weight = make("exp", make("-", softmax.term, read_of(shift)))
    share = make("*", weight, read_of(scale))
    largest = rebind(replace(softmax, op="max"), symbols)
    symbols.shifts.add(largest.index)
    return [
        Statement(maximum, largest),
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
            names = renaming(read, symbols)
            if _is_only_use(read, stages) and names is not None and free_indices(read) == set(stage.target.dims):
                moved = _renamed(result.pop(read.tensor), names)
                stage = replace(moved, target=stage.target, value=swap(stage.value, read, moved.value))
                break
        result[stage.target.name] = stage
    return list(result.values())


def _attach_folds(stages: Sequence[Stage], symbols: Symbols) -> list[Stage]:
    """Let a reduction over a product's rows or columns take its tiles as they are finished."""
    result: dict[str, Stage] = {}
    for stage in stages:
        reduction = stage.reduction if isinstance(stage, Loops) else None
        if type(reduction) is Reduce and reduction.op != "mean" and reduction.condition is None:
            for read in reads(reduction.term):
                source, names = result.get(read.tensor), renaming(read, symbols)
                if not isinstance(source, Contraction) or source.fold or not names or not _is_only_use(read, stages):
                    continue
                moved = _renamed(source, names)
                assert isinstance(moved, Contraction)
                whole = free_indices(read) == {*stage.target.dims, reduction.index} and read not in reads(stage.value)
                if whole and reduction.index in (moved.rows.index, moved.columns.index):
                    fold = replace(reduction, term=swap(reduction.term, read, swap(moved.value, TOTAL, PRODUCT)))
                    stage = replace(moved, target=stage.target, value=stage.value, fold=fold)
                    del result[read.tensor]
                    break
        result[stage.target.name] = stage
    return list(result.values())


def _is_only_use(read: Read, stages: Sequence[Stage]) -> bool:
    return len({(each.target.name, use) for each in stages for use in each.reads if use.tensor == read.tensor}) == 1


def _renamed(stage: Stage, names: dict[str, Index]) -> Stage:
    def term(expr: Expr) -> Expr:
        return substitute(expr, names)

    def operand(old: Operand) -> Operand:
        return Operand(term(old.term), names.get(old.index, Index(old.index)).name, old.depth)

    if isinstance(stage, Loops):
        reduction = stage.reduction and term(stage.reduction)
        assert isinstance(reduction, Reduce | None)
        return Loops(stage.target, term(stage.value), reduction)
    stage = replace(stage, value=term(stage.value), condition=stage.condition and term(stage.condition))
    if isinstance(stage, Contraction):
        return replace(stage, rows=operand(stage.rows), columns=operand(stage.columns))
    queries, keys, values = map(operand, (stage.queries, stage.keys, stage.values))
    return replace(stage, queries=queries, keys=keys, values=values, score=term(stage.score))
