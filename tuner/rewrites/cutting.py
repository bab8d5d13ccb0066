"""Putting two indices in the place of one, in a term and in the tensors that only it reads."""

from __future__ import annotations

from dataclasses import dataclass, field

from tuner.lowering.algebra import make, rewrite, substitute
from tuner.lowering.definitions import LOG_TOTAL, is_log_total, is_read_once, renaming, value_at
from tuner.ops.ir import Apply, Expr, Index, Number, Read, Reduce, Scatter
from tuner.rewrites.rule import Site


@dataclass
class Cut:
    """index = outer * size + inner"""

    site: Site
    index: str
    outer: str
    inner: str
    size: int
    inner_last: bool = False
    """Whether `inner` is the last axis of the tensors that are cut."""
    condition: Expr | None = None
    """Where it fails, their sums are not needed."""
    takes_producers: bool = True
    _done: dict[Read, Read] = field(default_factory=dict)

    def order(self, dims: tuple[str, ...]) -> list[str]:
        """Blocks of a segment come first, and an index of a fixed size is cut where it stands."""
        at = dims.index(self.index)
        if not self.site.symbols.dims[self.outer].counts_blocks:
            return [*dims[:at], self.outer, self.inner, *dims[at + 1 :]]
        others = [*dims[:at], *dims[at + 1 :]]
        return [self.outer, *others, self.inner] if self.inner_last else [self.outer, self.inner, *others]

    def __call__(self, expr: Expr) -> Expr:
        position = make("+", make("*", Index(self.outer), self.size), Index(self.inner))
        simpler: dict[Expr, Expr] = {
            Index(self.index): position,
            Apply("//", (position, Number(self.size))): Index(self.outer),
            Apply("%", (position, Number(self.size))): Index(self.inner),
        }
        return rewrite(rewrite(expr, self._producer), lambda node: simpler.get(node, node))

    def _producer(self, node: Expr) -> Expr:
        if not self.takes_producers or not isinstance(node, Read) or Index(self.index) not in node.subscripts:
            return node
        site = self.site
        source = next((each for each in site.definitions if each.target.name == node.tensor), None)
        names = source and renaming(node, site.symbols)
        if not source or not names or not is_read_once(node.tensor, site.definitions):
            return node
        if isinstance(source.value, Reduce | Scatter) and type(source.value) is not Reduce:
            return node
        if source.target.is_integer or source.target.batch_wide or is_log_total(source):
            return node
        if node.tensor in site.symbols.row_major:
            return node
        value = value_at(source, node)
        if isinstance(value, Reduce) and value.op == "softmax":
            if names[value.index].name == self.index:
                return node
            value = Reduce("softmax", names[value.index].name, value.term, value.condition)
        if node not in self._done:
            value = self(value)
            if isinstance(value, Reduce) and value.op == "sum" and not value.condition:
                value = Reduce("sum", value.index, value.term, self.condition)
            dims = tuple(name.name for name in names.values())
            self._done[node] = site.define(self.order(dims), value, like=node.tensor)
            if isinstance(value, Reduce) and value.op == "softmax":
                whole = {
                    self.outer: make("//", Index(self.index), self.size),
                    self.inner: make("%", Index(self.index), self.size),
                }
                site.log_totals.append((node, Apply(LOG_TOTAL, (substitute(self._done[node], whole),))))
        return self._done[node]
