"""The normal form of a program: every definition is one reduction of a pointwise term, or is pointwise.

No tensor keeps a `b` dimension here, since a segment only ever sees its own slice, and no two reductions share an
index, so that substitution cannot capture one.

No definition reads a result. A result that a later statement needs is computed as a float32 intermediate and copied
out, so its readers do not see it rounded, and fusion may do with the intermediate as it does with any other.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tuner.lowering.algebra import extent_of, join, make, reads, rewrite, stays_inside, substitute
from tuner.ops.ir import (
    SEGMENT,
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
    free_indices,
    with_children,
)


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

    def fresh_tensor(self, like: str, dims: tuple[str, ...]) -> Tensor:
        name = next(_names(like, self.tensors))
        self.tensors[name] = Tensor(name, dims)
        return self.tensors[name]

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
        return join("and", tests) if tests else None

    def _inside(self, read: Read, at: int, dim: Dim) -> bool:
        subscript = read.subscripts[at]
        if dim.upto:
            return isinstance(subscript, Index) and read.subscripts[0] == Index(self.dims[subscript.name].upto or "")
        if any(map(self.unproven, _outermost_reads(subscript))):
            return False
        if isinstance(subscript, Read) and (into := self.tensors[subscript.tensor].index_into):
            return extent_of(self.dims[into]) == extent_of(dim)
        return stays_inside(subscript, dim, self.dims)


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
    return len({(d.target.name, use) for d in definitions for use in reads(d.value) if use.tensor == name}) == 1


def normalise(program: Program) -> tuple[Symbols, list[Statement]]:
    tensors = [*program.inputs, *(statement.target for statement in program.statements)]
    symbols = Symbols(
        program,
        dict(program.dims),
        {t.name: replace(t, dims=tuple(d for d in t.dims if d != SEGMENT)) for t in tensors},
    )
    sliced = {tensor.name for tensor in tensors if SEGMENT in tensor.dims}
    used = {read.tensor for statement in program.statements for read in reads(statement.value)}
    unrounded = {
        name: symbols.fresh_tensor(name, symbols.tensors[name].dims) for name in program.outputs if name in used
    }

    def simplify(node: Expr) -> Expr:
        if isinstance(node, Read):
            name = unrounded[node.tensor].name if node.tensor in unrounded else node.tensor
            return Read(name, node.subscripts[1:] if node.tensor in sliced else node.subscripts)
        if isinstance(node, Length) and (size := program.dims[node.dim].size):
            return Number(size)
        return node

    definitions: list[Statement] = []
    for statement in program.statements:
        target = symbols.tensors[statement.target.name]
        value = _hoist(rewrite(statement.value, simplify), target.name, target.dims, symbols, definitions)
        if intermediate := unrounded.get(target.name):
            definitions.append(Statement(intermediate, value))
            value = read_of(intermediate)
        definitions.append(Statement(target, value))
    return symbols, prune(definitions, symbols)


def _hoist(expr: Expr, owner: str, scope: tuple[str, ...], symbols: Symbols, definitions: list[Statement]) -> Expr:
    """Give each reduction a definition of its own, and read that instead."""
    if not isinstance(expr, Reduce):
        return with_children(expr, tuple(_hoist(child, owner, scope, symbols, definitions) for child in children(expr)))
    inner = scope if expr.op == "softmax" else (*(name for name in scope if name != expr.index), expr.index)
    condition = expr.condition
    if upto := symbols.dims[expr.index].upto:
        condition = join("and", filter(None, (condition, make("<=", Index(expr.index), Index(upto)))))
    reduction = Reduce(expr.op, expr.index, _hoist(expr.term, owner, inner, symbols, definitions), condition)
    target = symbols.fresh_tensor(owner, tuple(name for name in scope if name in free_indices(reduction)))
    definitions.append(Statement(target, reduction if expr.op == "softmax" else rebind(reduction, symbols)))
    return read_of(target)


def rebind(reduction: Reduce, symbols: Symbols) -> Reduce:
    """The same reduction, over a new index."""
    index = symbols.fresh_index(reduction.index)
    term, *condition = (substitute(child, {reduction.index: Index(index)}) for child in children(reduction))
    return type(reduction)(reduction.op, index, term, *condition)


def prune(definitions: list[Statement], symbols: Symbols) -> list[Statement]:
    """Drop what no output needs."""
    needed, kept = set(symbols.program.outputs), []
    for definition in reversed(definitions):
        if definition.target.name in needed:
            needed |= {read.tensor for read in reads(definition.value)}
            kept.append(definition)
    return kept[::-1]
