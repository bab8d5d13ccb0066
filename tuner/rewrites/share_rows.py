"""Making rows of the indices that share an operand, as the heads of a group share their keys.

    sum(d, q[h,d] * k[j,h // 4,d])    becomes    sum(d, q[4 * g + r,d] * k[j,g,d])

The keys no longer depend on `r`, so a tile of four rows reads them once. This is for products that have no other rows.
"""

from __future__ import annotations

from tuner.lowering.algebra import make, reads, substitute
from tuner.ops.ir import Apply, Expr, Index, Number, free_indices
from tuner.rewrites.cutting import Cut
from tuner.rewrites.rule import Rule, Site


def _share_rows(site: Site) -> Expr | None:
    reduction, symbols = site.reduction, site.symbols
    if reduction.op != "sum":
        return None
    for read in reads(reduction.term):
        rows = [name for name in site.dims if name not in free_indices(read)]
        if reduction.index not in free_indices(read) or not all(site.structure.is_few(symbols.dims[r]) for r in rows):
            continue
        for subscript in read.subscripts:
            match subscript:
                case Apply(op="//", args=(Index(name=index), Number(value=int() as group))) if index in site.dims:
                    size = symbols.dims[index].size
                    if size and group > 1 and size % group == 0:
                        return _in_groups(site, index, size // group, group)
    return None


def _in_groups(site: Site, index: str, groups: int, group: int) -> Expr:
    outer, inner = (site.symbols.fresh_index(index, size=size) for size in (groups, group))
    cut = Cut(site, index, outer, inner, group)
    grouped = site.define(cut.order(site.dims), cut(site.reduction))
    return substitute(grouped, {outer: make("//", Index(index), group), inner: make("%", Index(index), group)})


RULE = Rule("share_rows", "the indices that share an operand become rows, so that it is read once", _share_rows)
