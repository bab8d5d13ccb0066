"""Rewrites: other algorithms for the same result. Each is a rule on definitions, blind to an operator's kind."""

from __future__ import annotations

from tuner.lowering.definitions import Symbols, prune, with_log_total
from tuner.lowering.inlining import inline
from tuner.lowering.structure import Structure, statement_of
from tuner.ops.ir import INTEGER_REDUCTIONS, Apply, Reduce, Statement, is_integer, is_wide, walk
from tuner.rewrites import expand, hoist, reorder, route, scan, share_rows, split, unroll
from tuner.rewrites.rule import Algorithm, Rule, Site

RULES = (route.RULE, hoist.RULE, reorder.RULE, unroll.RULE, expand.RULE, scan.RULE, share_rows.RULE, split.RULE)
"""In the order that they are applied. Each sees what the earlier ones made."""
_PASSES = 4
"""A rule may apply to its own results, as along a chain of products."""
_MOST_DEFINITIONS = 160
"""Rewriting stops here, which keeps a kernel's code and its table of intermediates bounded."""


def apply_rules(
    algorithm: Algorithm, structure: Structure, definitions: list[Statement], symbols: Symbols
) -> list[Statement]:
    for rule in RULES:
        for _ in range(_PASSES if getattr(algorithm, rule.name) else 0):
            rewritten = _one_pass(rule, algorithm, structure, definitions, symbols)
            if rewritten is definitions:
                break
            definitions = inline(rewritten, symbols, structure)
    return definitions


def _one_pass(
    rule: Rule, algorithm: Algorithm, structure: Structure, definitions: list[Statement], symbols: Symbols
) -> list[Statement]:
    """Readers come first, since a rule may take what they read along with them."""
    for definition in definitions[::-1]:
        if (
            not _may_apply(rule, definition, symbols)
            or definition not in definitions
            or len(definitions) > _MOST_DEFINITIONS
        ):
            continue
        site = Site(definition, definitions, symbols, algorithm, structure)
        if (value := rule.apply(site)) is not None:
            at, new = definitions.index(definition), Statement(definition.target, value)
            # A sort that a later site added is needed here already.
            definitions = list(dict.fromkeys([*definitions[:at], *site.added, new, *definitions[at + 1 :]]))
            for softmax, logarithm in site.log_totals:
                definitions = with_log_total(definitions, softmax, logarithm, symbols)
            definitions = prune(definitions, symbols)
            symbols.rewrites.append((rule.name, statement_of(definition.target.name)))
    return definitions


def _may_apply(rule: Rule, definition: Statement, symbols: Symbols) -> bool:
    target, value, tensors = definition.target, definition.value, symbols.tensors
    if type(value) is not Reduce or any(symbols.dims[name].upto for name in target.dims):
        return False
    if target.batch_wide or symbols.route_of(target):
        return False
    if value.op in INTEGER_REDUCTIONS.values():
        return rule is scan.RULE
    sums = (node for node in walk(value.term) if isinstance(node, Apply) and node.op in ("+", "-"))
    return not (rule.splits_sums and any(is_integer(node, tensors) and is_wide(node, tensors) for node in sums))
