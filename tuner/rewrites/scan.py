"""A reduction under a moving window as a scan, which takes linear time.

    sum(j, x[j,d], j <= i)    row i is row i - 1 and one more term

Nothing is ever subtracted, so a term that has left the window leaves no rounding error or NaN behind.
"""

from __future__ import annotations

from tuner.lowering.band import window_of
from tuner.lowering.stages import Scan
from tuner.ops.ir import Expr, free_indices
from tuner.rewrites.rule import Rule, Site

_NARROWEST = 5
"""A scan of a closed window takes three operations a row, and a narrower window has hardly more terms."""
_WIDEST = 1 << 16
"""A closed window needs scratch for as many rows."""


def _scan(site: Site) -> Expr | None:
    reduction = site.reduction
    window = reduction.condition and window_of(reduction.condition, reduction.index)
    if reduction.op == "softmax" or not window or window.row not in site.dims:
        return None
    if window.row in free_indices(reduction.term):
        return None
    if window.first and window.last and not _NARROWEST <= (window.width or 0) <= _WIDEST:
        return None
    return Scan(reduction.op, reduction.index, reduction.term, reduction.condition)


RULE = Rule("scan", "a reduction under a moving window is a scan, in linear time", _scan)
