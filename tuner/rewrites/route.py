"""Sorting tokens by the weights that they pick, so that those with the same weights are the rows of one product.

    y[i,k,n] = sum(d, x[i,d] * w[pick[i,k],n,d])

becomes a sort of all the batch's (i, k) by `pick`, and then for the rows r of each key g

    z[r,n] = sum(d, x[token[r],d] * w[g,n,d]);    y[i,k,n] = z[row[i,k],n]

What only the product reads, and uses the same key, is computed in the sorted order too.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tuner.lowering.algebra import factors_of, join, reads, swap
from tuner.lowering.definitions import Route, Symbols, is_read_once, read_of, rebind, renaming, value_at
from tuner.lowering.stages import SORT
from tuner.ops.ir import (
    SEGMENT,
    Apply,
    Dim,
    Expr,
    Index,
    Length,
    Number,
    Read,
    Reduce,
    Statement,
    children,
    free_indices,
    walk,
    with_children,
)
from tuner.rewrites.rule import Rule, Site

_SHORTEST_SIDE = 4
_MOST_KEYS = 1024
"""Each call goes through all the keys, and among more than this few tokens share one."""


def _route(site: Site) -> Expr | None:
    reduction, symbols = site.reduction, site.symbols
    if reduction.op != "sum" or reduction.condition or not symbols.dims[reduction.index].size:
        return None
    for key, count in _keys(site):
        (token,) = (name for name in free_indices(key) if symbols.dims[name].ragged)
        slot = next(iter(free_indices(key) - {token}), None)
        has_rows = token in free_indices(swap(reduction.term, key, Number(0)))
        if (
            has_rows
            and _is_tokenwise(reduction, token, symbols)
            and all(symbols.dims[n].size for n in site.dims if n != token)
        ):
            sorter = _Sorter(site, _route_of(site, key, token, slot, count))
            product = sorter.define(site.definition.target.name, site.dims, sorter.product(reduction))
            return Read(product.tensor, (read_of(sorter.route.rows), *product.subscripts[1:]))
    return None


def _keys(site: Site) -> Iterator[tuple[Expr, int]]:
    """Each subscript that picks a matrix of weights by token, and how many there are to pick from."""
    symbols, depth = site.symbols, site.reduction.index
    for factor in factors_of(site.reduction.term):
        if not isinstance(factor, Read) or not symbols.program.is_constant(factor.tensor):
            continue
        for key, dim in zip(factor.subscripts, symbols.tensors[factor.tensor].dims, strict=True):
            own = free_indices(key)
            count = symbols.dims[dim].size or 0
            if (
                count > _MOST_KEYS
                or not reads(key)
                or not own <= set(site.dims)
                or len(own) > 2
                or depth not in factor.indices
            ):
                continue
            ragged = [name for name in own if symbols.dims[name].ragged]
            columns = [symbols.dims[name].size or 0 for name in factor.indices - own - {depth, SEGMENT}]
            if len(ragged) == 1 and not symbols.dims[ragged[0]].block and max(columns, default=0) >= _SHORTEST_SIDE:
                yield key, count


def _is_tokenwise(expr: Expr, token: str, symbols: Symbols) -> bool:
    """Whether it needs to know of no segment, so that it can be computed by a token's place in the whole batch."""
    if isinstance(expr, Read):
        tensor = symbols.tensors[expr.tensor]
        ragged = [symbols.dims[name].offsets for name in tensor.dims if symbols.dims[name].ragged]
        own_row = expr.subscripts[:1] == (Index(token),) and symbols.dims[tensor.dims[0]].ragged
        if own_row and ragged == [symbols.dims[token].offsets]:
            return all(_is_tokenwise(each, token, symbols) for each in expr.subscripts[1:])
        if not symbols.is_shared(expr.tensor) or symbols.route_of(tensor):
            return False
    if isinstance(expr, Reduce) and not symbols.dims[expr.index].size:
        return False
    if expr in (Index(token), Index(SEGMENT)) or (isinstance(expr, Length) and symbols.dims[expr.dim].ragged):
        return False
    return all(_is_tokenwise(child, token, symbols) for child in children(expr))


def _route_of(site: Site, key: Expr, token: str, slot: str | None, count: int) -> Route:
    """The one that there is for this key already, or a new one. Its sort goes before this site either way."""
    symbols, owner = site.symbols, site.definition.target.name
    route = next((r for r in symbols.routes.values() if r.key == key and symbols.dims[r.group].size == count), None)
    if route is None:
        row, group, ends = (symbols.fresh_index(token, offsets=None, size=size) for size in (None, count, count + 1))
        symbols.dims[row] = Dim(row, offsets=row)
        route = symbols.routes[row] = Route(
            key,
            token,
            slot,
            row,
            group,
            tokens=symbols.fresh_tensor(owner, (row,), dtype="int64", index_into=token),
            slots=symbols.fresh_tensor(owner, (row,), dtype="int64", index_into=slot) if slot else None,
            rows=symbols.fresh_tensor(
                owner, (token, slot) if slot else (token,), dtype="int64", index_into=row, skip=-1
            ),
            starts=symbols.fresh_tensor(owner, (ends,), dtype="int64", batch_wide=True),
        )
    symbols.stored.update(read.tensor for read in reads(key))
    symbols.row_major.update(read.tensor for read in reads(key))
    site.added.append(Statement(route.rows, Apply(SORT, (key,))))
    return route


class _Sorter:
    """Turns terms over tokens into terms over a route's rows."""

    def __init__(self, site: Site, route: Route) -> None:
        self.site, self.symbols, self.route = site, site.symbols, route
        self._indices = {Index(route.token): read_of(route.tokens)}
        if route.slot and route.slots:
            self._indices[Index(route.slot)] = read_of(route.slots)
        self._done: dict[Read, Read] = {}

    def define(self, like: str, dims: tuple[str, ...], value: Expr) -> Read:
        own = [name for name in dims if Index(name) not in self._indices and name in free_indices(value)]
        target = self.symbols.fresh_tensor(like, (self.route.row, *own))
        self.symbols.row_major.add(target.name)
        self.site.added.append(Statement(target, rebind(value, self.symbols) if isinstance(value, Reduce) else value))
        return read_of(target)

    def product(self, reduction: Reduce) -> Reduce:
        """Rows that take work to compute are stored, since each block of columns reads them again."""
        factors = [self._sorted(factor) for factor in factors_of(reduction.term)]
        rows = [factor for factor in factors if free_indices(factor) <= {self.route.row, reduction.index}]
        if any(read in self._done.values() for read in reads(*rows)):
            term, owner = join("*", rows), self.site.definition.target.name
            stored = term if isinstance(term, Read) else self.define(owner, (reduction.index,), term)
            self.symbols.stored.add(stored.tensor)
            factors = [stored, *(factor for factor in factors if factor not in rows)]
        return replace(reduction, term=join("*", factors))

    def _sorted(self, expr: Expr) -> Expr:
        if isinstance(expr, Index) and expr in self._indices:
            return self._indices[expr]
        if not isinstance(expr, Read):
            return with_children(expr, tuple(map(self._sorted, children(expr))))
        if (value := self._producer(expr)) is not None:
            if expr not in self._done:
                dims = tuple(each.name for each in expr.subscripts if isinstance(each, Index))
                self._done[expr] = self.define(expr.tensor, dims, self._sorted(value))
            return self._done[expr]
        self.symbols.stored.add(expr.tensor)
        self.symbols.row_major.add(expr.tensor)
        group, dims = self.symbols.dims[self.route.group], self.symbols.tensors[expr.tensor].dims
        subscripts = (
            Index(group.name)
            if each == self.route.key and self.symbols.dims[dim].size == group.size
            else self._sorted(each)
            for each, dim in zip(expr.subscripts, dims, strict=True)
        )
        return Read(expr.tensor, tuple(subscripts))

    def _producer(self, read: Read) -> Expr | None:
        """What the read stands for, if that is better computed in the sorted order."""
        source = next((each for each in self.site.definitions if each.target.name == read.tensor), None)
        if not source or source.target.is_integer or not renaming(read, self.symbols):
            return None
        if not self._indices.keys() <= set(read.subscripts) or not is_read_once(read.tensor, self.site.definitions):
            return None
        value = value_at(source, read)
        plain = type(value) is Reduce and value.op != "softmax" and value.condition is None
        pointwise = isinstance(value, Read) or (isinstance(value, Apply) and not value.op.startswith("@"))
        if not (plain or pointwise) or not _is_tokenwise(value, self.route.token, self.symbols):
            return None
        uses_key = self.route.key in walk(value) or any(self._producer(each) for each in reads(value))
        return value if uses_key else None


RULE = Rule("route", "tokens are sorted by the weights that they pick, and multiplied as matrices", _route)
