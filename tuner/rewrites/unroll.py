"""Writing out a short reduction, which makes it pointwise. Another index then fills the lanes, and readers take it in.

min(j, sum(d, t[i,j,d]))    becomes    min(j, t[i,j,0] + t[i,j,1] + t[i,j,2])
"""

from __future__ import annotations

from tuner.lowering.algebra import join, substitute
from tuner.lowering.products import contractions
from tuner.lowering.stages import as_loops
from tuner.ops.ir import Expr, Number, is_integer, walk
from tuner.rewrites.rule import Rule, Site

_OPERATIONS = {"sum": "+", "max": "maximum", "min": "minimum"}
_LARGEST_TERM = 140


def _unroll(site: Site) -> Expr | None:
    reduction = site.reduction
    size = site.symbols.dims[reduction.index].size
    if reduction.op not in _OPERATIONS or reduction.condition or not size or size > site.algorithm.unroll_sums:
        return None
    if size * len(list(walk(reduction.term))) > _LARGEST_TERM or is_integer(reduction.term, site.symbols.tensors):
        return None
    if any(contractions(as_loops(site.definition), site.symbols)):
        return None
    terms = (substitute(reduction.term, {reduction.index: Number(step)}) for step in range(size))
    return join(_OPERATIONS[reduction.op], terms)


RULE = Rule("unroll_sums", "a reduction over a few features is written out", _unroll)
