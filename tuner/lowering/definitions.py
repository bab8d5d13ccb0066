"""Definitions, the form that a program is lowered in (see normal_form.py), and the symbols that they use."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from tuner.lowering.algebra import extent_of, join, make, reads, stays_inside, substitute
from tuner.ops.ir import (
    Apply,
    Dim,
    Expr,
    Index,
    Length,
    Number,
    Program,
    Read,
    Reduce,
    Statement,
    Tensor,
    children,
)

Step = TypeVar("Step")
LOG_TOTAL = "@logsumexp"
"""Of a read of a softmax: the logarithm of that row's denominator. Whatever computes the softmax gives this too."""


@dataclass(frozen=True)
class Route:
    """The batch's tokens, once for each slot, sorted by a key. The rows with one key are a segment of their own."""

    key: Expr
    token: str
    slot: str | None
    """The key's indices."""
    row: str
    """The index of the sorted rows. Its dimension's offsets have its own name."""
    group: str
    """An index that stands for the key, in a stage over those rows."""
    tokens: Tensor
    """By row, its token's place in the batch."""
    slots: Tensor | None
    rows: Tensor
    """By token and slot, the row, or -1 if the key is outside its dimension."""
    starts: Tensor
    """By key, its first row. One more follows the last."""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.rows, self.tokens, self.starts, *filter(None, [self.slots]))


@dataclass(frozen=True)
class Symbols:
    """The dimensions and tensors of a program being lowered."""

    program: Program
    dims: dict[str, Dim]
    tensors: dict[str, Tensor]
    stored: set[str] = field(default_factory=set)
    """Pointwise tensors that are never inlined."""
    exact: set[str] = field(default_factory=set)
    """The indices of sums that stay in float32, whatever the program's precision."""
    shifts: set[str] = field(default_factory=set)
    """The indices of the maxima that shift a softmax. They may pass over a NaN, which the weights carry."""
    rewrites: list[tuple[str, str]] = field(default_factory=list)
    """Each rule that was applied, and the user's tensor that it was applied to."""
    routes: dict[str, Route] = field(default_factory=dict)
    """By the index of their rows."""
    row_major: set[str] = field(default_factory=set)
    """Intermediates that a route reads across segments, so that their axes must stay in order."""

    def fresh_index(self, like: str, **changes: Any) -> str:
        name = next(_names(like, self.dims))
        self.dims[name] = replace(self.dims[like], name=name, upto=None, **changes)
        return name

    def blocks_of(self, index: str, block: int) -> tuple[str, str]:
        """An index that counts the blocks of a ragged one, and a new one for the places in a block.

        All definitions share the first, so that their stages can share a loop over it.
        """
        wanted = self.dims[index].offsets, block
        counters = (dim.name for dim in self.dims.values() if dim.counts_blocks and (dim.offsets, dim.block) == wanted)
        counter = next(counters, None) or self.fresh_index(index, block=block)
        return counter, self.fresh_index(index, block=block, within=counter)

    def position(self, place: str) -> Expr:
        """In the segment, of a place in a block."""
        dim = self.dims[place]
        assert dim.within and dim.block
        return make("+", make("*", Index(dim.within), dim.block), Index(place))

    def fresh_tensor(self, like: str, dims: tuple[str, ...], **changes: Any) -> Tensor:
        name = next(_names(like, self.tensors))
        self.tensors[name] = replace(Tensor(name, dims, batch_wide=self.tensors[like].batch_wide), **changes)
        return self.tensors[name]

    def route_of(self, tensor: Tensor) -> Route | None:
        """The one whose rows it has."""
        return self.routes.get(tensor.dims[0]) if tensor.dims else None

    def is_shared(self, name: str) -> bool:
        """Whether every segment sees the whole of it."""
        tensor = self.tensors[name]
        if tensor.batch_wide or self.route_of(tensor):
            return True
        return self.is_argument(name) and self.program.layout(self.program.tensor(name)) == "shared"

    def is_argument(self, name: str) -> bool:
        return name in self.program.outputs or any(tensor.name == name for tensor in self.program.inputs)

    def unproven(self, read: Read) -> list[int]:
        """The positions of the subscripts that may fall outside the tensor."""
        names = self.tensors[read.tensor].dims
        return [at for at, name in enumerate(names) if not self._inside(read, at, self.dims[name])]

    def bounds(self, read: Read, unproven: Callable[[Read], list[int]] | None = None) -> Expr | None:
        """The condition that a read is inside its tensor, and so is each read that gives it a subscript."""
        tests = []
        for each in dict.fromkeys(reads(read)):
            for at in (unproven or self.unproven)(each):
                dim = self.dims[self.tensors[each.tensor].dims[at]]
                last = each.subscripts[0] if dim.upto else make("-", Length(dim.name), 1)
                tests += [make("<=", 0, each.subscripts[at]), make("<=", each.subscripts[at], last)]
            if each != read and (skip := self.tensors[each.tensor].skip) is not None:
                tests.append(make("!=", each, skip))
        return join("and", tests) if tests else None

    def _inside(self, read: Read, at: int, dim: Dim) -> bool:
        subscript = read.subscripts[at]
        if dim.upto:
            return isinstance(subscript, Index) and read.subscripts[0] == Index(self.dims[subscript.name].upto or "")
        if any(map(self.unproven, _outermost_reads(subscript))):
            return False
        if any(self.tensors[each.tensor].skip is not None for each in reads(subscript)):
            return False
        if isinstance(subscript, Read) and (into := (indices := self.tensors[subscript.tensor]).index_into):
            checked = not indices.pages or self.page_reader(subscript) is not None
            return checked and extent_of(self.dims[into]) == extent_of(dim)
        return self.page_reader(read) is not None or stays_inside(subscript, dim, self.dims)

    def page_reader(self, read: Read) -> Expr | None:
        """If this reads a table of pages at an entry that its segment uses, the position whose page that is."""
        if not (pages := self.tensors[read.tensor].pages):
            return None
        match read.subscripts:
            case (Apply(op="//", args=(position, Number(value=size))),) if size == pages[1]:
                return position if stays_inside(position, self.dims[pages[0]], self.dims) else None
        return None


def _outermost_reads(expr: Expr) -> list[Read]:
    return [expr] if isinstance(expr, Read) else [read for child in children(expr) for read in _outermost_reads(child)]


def _names(like: str, taken: dict[str, Dim] | dict[str, Tensor]) -> Iterator[str]:
    stem = like.partition("'")[0]
    return (name for n in itertools.count(1) if (name := f"{stem}'{n}") not in taken)


def read_of(tensor: Tensor) -> Read:
    return Read(tensor.name, tuple(map(Index, tensor.dims)))


def value_at(definition: Statement, read: Read) -> Expr:
    """What a read of the defined tensor stands for, in the reader's indices."""
    return substitute(definition.value, dict(zip(definition.target.dims, read.subscripts, strict=True)))


def renaming(read: Read, symbols: Symbols) -> dict[str, Index] | None:
    """The reader's name for each of the tensor's indices, if it reads every element exactly once."""
    names: dict[str, Index] = {}
    for name, subscript in zip(symbols.tensors[read.tensor].dims, read.subscripts, strict=True):
        if not isinstance(subscript, Index) or subscript in names.values() or subscript.name not in symbols.dims:
            return None
        theirs, ours = symbols.dims[name], symbols.dims[subscript.name]
        if extent_of(theirs) != extent_of(ours) or bool(theirs.upto) != bool(ours.upto):
            return None
        names[name] = subscript
    return names


def reduction_behind(read: Expr, op: str, definitions: Sequence[Statement], symbols: Symbols) -> Reduce | None:
    """The reduction that a read stands for, in the reader's indices."""
    if not isinstance(read, Read):
        return None
    source = next((d.value for d in definitions if d.target.name == read.tensor), None)
    if type(source) is not Reduce or source.op != op or not (names := renaming(read, symbols)):
        return None
    index = names[source.index].name if op == "softmax" else source.index
    return Reduce(op, index, substitute(source.term, names), source.condition and substitute(source.condition, names))


def is_read_once(name: str, definitions: Sequence[Statement]) -> bool:
    readers = (each for each in definitions if not is_log_total(each))
    return len({(d.target.name, use) for d in readers for use in reads(d.value) if use.tensor == name}) == 1


def is_log_total(definition: Statement) -> bool:
    return isinstance(definition.value, Apply) and definition.value.op == LOG_TOTAL


def with_log_total(definitions: list[Statement], softmax: Read, value: Expr, symbols: Symbols) -> list[Statement]:
    """The definitions, now that the softmax's logarithm is this value, in the indices that the read has."""
    changed = []
    for definition in definitions:
        if is_log_total(definition) and (own := reads(definition.value)[0]).tensor == softmax.tensor:
            names = [subscript.name for subscript in softmax.subscripts if isinstance(subscript, Index)]
            definition = Statement(definition.target, substitute(value, dict(zip(names, own.subscripts, strict=True))))
            if not is_log_total(definition):
                symbols.stored.discard(definition.target.name)
        changed.append(definition)
    return in_order(changed, lambda each: [each.target.name], lambda each: reads(each.value))


def in_order(
    steps: Sequence[Step], makes: Callable[[Step], list[str]], uses: Callable[[Step], list[Read]]
) -> list[Step]:
    """Each after those that it reads, and otherwise as they were."""
    waiting, ordered = list(steps), []
    while waiting:
        unmade = {name for step in waiting for name in makes(step)}
        at = next(n for n, step in enumerate(waiting) if unmade.isdisjoint(read.tensor for read in uses(step)))
        ordered.append(waiting.pop(at))
    return ordered


def rebind(reduction: Reduce, symbols: Symbols) -> Reduce:
    """The same reduction, over a new index."""
    index = symbols.fresh_index(reduction.index)
    term, *condition = (substitute(child, {reduction.index: Index(index)}) for child in children(reduction))
    return replace(reduction, index=index, term=term, condition=condition[0] if condition else None)


def prune(definitions: list[Statement], symbols: Symbols) -> list[Statement]:
    """Drop what no output needs. A sort is kept by its `rows`, which whatever has its other tensors ends in."""
    needed, kept = set(symbols.program.outputs), []
    for definition in reversed(definitions):
        if definition.target.name in needed:
            needed |= {read.tensor for read in reads(definition.value)}
            kept.append(definition)
    return kept[::-1]
