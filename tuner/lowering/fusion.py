"""From definitions to fused stages: online softmax, epilogues, and reductions on a product's tiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tuner.lowering.algebra import make, reads, substitute, swap
from tuner.lowering.centring import centre
from tuner.lowering.definitions import Symbols, in_order, prune, read_of, rebind, renaming, with_log_total
from tuner.lowering.inlining import inline
from tuner.lowering.normal_form import normalise
from tuner.lowering.products import as_contraction, is_float_operand, two_products
from tuner.lowering.stages import (
    LOWEST_FLOAT,
    PRODUCT,
    TOTAL,
    Contraction,
    Loops,
    Operand,
    SoftmaxContraction,
    Stage,
    as_stage,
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
        if definition in definitions and (found := two_products(definition, definitions, symbols, structure)):
            stages[definition.target.name] = found[0]
            definitions = prune(_with_stand_ins(definitions, definition, *found, symbols), symbols)
    for definition in definitions.copy():
        definitions = _expand_softmax(definition, definitions, symbols)
    sealed = frozenset(tensor.name for stage in stages.values() for tensor in stage.targets)
    definitions = inline(definitions, symbols, structure, sealed)
    own = (each for each in definitions if each.target.name in stages or each.target.name not in sealed)
    fused = [stages.get(each.target.name) or as_stage(each, symbols) for each in own]
    fused = _attach_epilogues(fused, symbols) if structure.epilogues else fused
    fused = [as_contraction(stage, symbols, structure) or stage for stage in fused]
    fused = _attach_folds(fused, symbols) if structure.folds else fused
    return symbols, in_order(fused, lambda stage: [tensor.name for tensor in stage.targets], lambda stage: stage.reads)


def _with_stand_ins(
    definitions: list[Statement], consumer: Statement, stage: SoftmaxContraction, softmax: Read | None, symbols: Symbols
) -> list[Statement]:
    """The stage now stands for the tensors that it still reads, so that the others can be dropped."""
    stand_in = Statement(consumer.target, Apply("@stage", stage.terms))
    definitions = [stand_in if each is consumer else each for each in definitions]
    if not (softmax and stage.log_total):
        return definitions
    definitions.append(Statement(stage.log_total, Apply("@stage", (read_of(consumer.target),))))
    return with_log_total(definitions, softmax, read_of(stage.log_total), symbols)


def _expand_softmax(definition: Statement, definitions: list[Statement], symbols: Symbols) -> list[Statement]:
    """Any other softmax is a maximum, a sum and a division."""
    softmax, target = definition.value, definition.target
    if not isinstance(softmax, Reduce) or softmax.op != "softmax":
        return definitions
    others = tuple(name for name in target.dims if name != softmax.index)
    maximum, shift, total, scale = (symbols.fresh_tensor(target.name, others) for _ in range(4))
    weight = make("exp", make("-", softmax.term, read_of(shift)))
    share = make("*", weight, read_of(scale))
    largest = rebind(replace(softmax, op="max"), symbols)
    symbols.shifts.add(largest.index)
    expanded = [
        Statement(maximum, largest),
        Statement(shift, make("maximum", read_of(maximum), Number(LOWEST_FLOAT))),
        Statement(total, rebind(replace(softmax, op="sum", term=weight), symbols)),
        Statement(scale, make("where", make("==", read_of(total), 0), 0, make("/", 1, read_of(total)))),
        Statement(target, make("where", softmax.condition, share, 0) if softmax.condition else share),
    ]
    at, logarithm = definitions.index(definition), make("+", read_of(shift), make("log", read_of(total)))
    return with_log_total([*definitions[:at], *expanded, *definitions[at + 1 :]], read_of(target), logarithm, symbols)


def _attach_epilogues(stages: Sequence[Stage], symbols: Symbols) -> list[Stage]:
    """Let a pointwise stage run on a reduction's result as it leaves the registers."""
    result: dict[str, Stage] = {}
    for stage in stages:
        candidates = stage.reads if isinstance(stage, Loops) and not stage.reduction else []
        for read in reversed(candidates):
            source = result.get(read.tensor)
            if source is None or not source.reduced or stage.target.is_integer:
                continue
            names = renaming(read, symbols)
            if not is_float_operand(read, stage.value, symbols) or not _keeps_log_total(source, stage, read, symbols):
                continue
            if _is_only_use(read, stages) and names is not None and free_indices(read) == set(stage.target.dims):
                moved = _renamed(result.pop(read.tensor), names)
                stage = replace(moved, target=stage.target, value=swap(stage.value, read, moved.value))
                break
        result[stage.target.name] = stage
    return list(result.values())


def _keeps_log_total(source: Stage, epilogue: Stage, read: Read, symbols: Symbols) -> bool:
    """A second target keeps its indices' names. Whatever else is computed for the epilogue might need that target."""
    others = (each for each in epilogue.reads if each != read)
    plain = read == read_of(source.target) and all(symbols.is_argument(each.tensor) for each in others)
    return plain or len(source.targets) == 1


def _attach_folds(stages: Sequence[Stage], symbols: Symbols) -> list[Stage]:
    """Let a reduction over a product's rows or columns take its tiles as they are finished."""
    result: dict[str, Stage] = {}
    for stage in stages:
        reduction = stage.reduction if isinstance(stage, Loops) else None
        if type(reduction) is Reduce and reduction.op in ("sum", "max", "min") and reduction.condition is None:
            for read in reads(reduction.term):
                source, names = result.get(read.tensor), renaming(read, symbols)
                if not isinstance(source, Contraction) or source.fold or not names or not _is_only_use(read, stages):
                    continue
                if not is_float_operand(read, reduction.term, symbols):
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
    assert isinstance(stage, Contraction | SoftmaxContraction)
    stage = replace(stage, value=term(stage.value), condition=stage.condition and term(stage.condition))
    if isinstance(stage, Contraction):
        return replace(stage, rows=operand(stage.rows), columns=operand(stage.columns))
    queries, keys, values = map(operand, (stage.queries, stage.keys, stage.values))
    return replace(stage, queries=queries, keys=keys, values=values, score=term(stage.score))
