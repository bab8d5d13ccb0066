"""Rewrites: other algorithms for the same result. Each is a rule on definitions, blind to an operator's kind."""

from __future__ import annotations

from tuner.lowering.definitions import Symbols, prune
from tuner.lowering.inlining import inline
from tuner.lowering.structure import Structure, statement_of
from tuner.ops.ir import Reduce, Statement
from tuner.rewrites import expand, hoist, reorder, scan, share_rows, split, unroll
from tuner.rewrites.rule import Algorithm, Rule, Site

RULES = (hoist.RULE, reorder.RULE, unroll.RULE, expand.RULE, scan.RULE, share_rows.RULE, split.RULE)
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
        plain = type(definition.value) is Reduce and not any(symbols.dims[d].upto for d in definition.target.dims)
        if not plain or definition not in definitions or len(definitions) > _MOST_DEFINITIONS:
            continue
        site = Site(definition, definitions, symbols, algorithm, structure)
        if (value := rule.apply(site)) is not None:
            at, new = definitions.index(definition), Statement(definition.target, value)
            definitions = prune([*definitions[:at], *site.added, new, *definitions[at + 1 :]], symbols)
            symbols.rewrites.append((rule.name, statement_of(definition.target.name)))
    return definitions
