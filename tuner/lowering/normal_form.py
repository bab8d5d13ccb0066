"""The normal form of a program: every definition is one reduction of a pointwise term, or is pointwise.

No tensor keeps a `b` dimension here, since a segment only ever sees its own slice, and no two reductions share an
index, so that substitution cannot capture one.

A scatter is a definition too, and is never inlined. A `topk` reads its term again at the place that a rank found.

No definition reads a result. A result that a later statement needs is computed as an intermediate and copied
out, so its readers do not see it rounded, and fusion may do with the intermediate as it does with any other.
"""

from __future__ import annotations

from dataclasses import replace

from tuner.lowering.algebra import join, make, reads, rewrite, substitute
from tuner.lowering.definitions import LOG_TOTAL, Symbols, prune, read_of, rebind
from tuner.ops import ir
from tuner.ops.ir import SEGMENT, Apply, Expr, Index, Length, Number, Program, Rank, Read, Reduce, Scatter, Statement

_SMALL_TERM = 20


def normalise(program: Program) -> tuple[Symbols, list[Statement]]:
    symbols = Symbols(
        program,
        dict(program.dims),
        {t.name: replace(t, dims=tuple(d for d in t.dims if d != SEGMENT)) for t in program.tensors},
    )
    sliced = {tensor.name for tensor in program.tensors if SEGMENT in tensor.dims}
    used = {node.tensor for node in program.nodes() if isinstance(node, Read)}
    unrounded = {
        tensor.name: symbols.fresh_tensor(tensor.name, tensor.dims, dtype="int64" if tensor.is_integer else "float32")
        for tensor in (symbols.tensors[name] for name in program.outputs if name in used)
    }

    def simplify(node: Expr) -> Expr:
        match node:
            case Read():
                name = unrounded[node.tensor].name if node.tensor in unrounded else node.tensor
                return Read(name, node.subscripts[1:] if node.tensor in sliced else node.subscripts)
            case Length() if size := program.dims[node.dim].size:
                return Number(size)
            case Apply(op="pow", args=(base, Number(value=2))) if _is_small_float(base, symbols):
                return Apply("*", (base, base))
        return node

    hoister = _Hoister(symbols, shares_softmax=not _reduces_a_logarithm(program))
    for statement in program.statements:
        target, value = symbols.tensors[statement.target.name], rewrite(statement.value, simplify)
        if isinstance(value, Scatter) and target.name in sliced:
            value = replace(value, subscripts=value.subscripts[1:])
        value = hoister.statement(target, value)
        if intermediate := unrounded.get(target.name):
            hoister.definitions.append(Statement(intermediate, value))
            value = read_of(intermediate)
        hoister.definitions.append(Statement(target, value))
    return symbols, prune(hoister.definitions, symbols)


def _is_small_float(term: Expr, symbols: Symbols) -> bool:
    nodes = list(ir.walk(term))
    plain = len(nodes) <= _SMALL_TERM and not any(isinstance(node, Reduce) for node in nodes)
    return plain and not ir.is_integer(term, symbols.tensors)


def _reduces_a_logarithm(program: Program) -> bool:
    """Whether some reduction needs a `logsumexp`. What reads the softmax might, and then could not also give it."""
    later: set[str] = set()

    def needs(expr: Expr) -> bool:
        own = any(isinstance(node, Reduce) and node.op == "logsumexp" for node in ir.walk(expr))
        return own or any(read.tensor in later for read in reads(expr))

    for statement in program.statements:
        reductions = (node for node in ir.walk(statement.value) if isinstance(node, Reduce))
        if any(needs(child) for node in reductions for child in ir.children(node)):
            return True
        if needs(statement.value):
            later.add(statement.target.name)
    return False


class _Hoister:
    """Gives each reduction a definition of its own, and reads that instead."""

    def __init__(self, symbols: Symbols, shares_softmax: bool) -> None:
        self.symbols, self.definitions, self._shares_softmax = symbols, list[Statement](), shares_softmax
        self._softmaxes: dict[tuple[Expr, bool], dict[str, Read]] = {}
        self._ranks: dict[tuple[Expr, bool], tuple[Read, Expr]] = {}

    def statement(self, target: ir.Tensor, value: Expr) -> Expr:
        self._owner, self._batch_wide = target.name, target.batch_wide and not isinstance(value, Scatter)
        return self._hoisted(value, value.indices if isinstance(value, Scatter) else target.dims)

    def _hoisted(self, expr: Expr, scope: tuple[str, ...]) -> Expr:
        if not isinstance(expr, Reduce):
            return ir.with_children(expr, tuple(self._hoisted(child, scope) for child in ir.children(expr)))
        if isinstance(expr, Rank):
            return self._rank(expr, scope)
        if expr.op == "softmax":
            return self._softmax(expr, scope, "softmax")
        if expr.op == "logsumexp":
            softmax = self._softmax(replace(expr, op="softmax"), _with_last(scope, expr.index), "logsumexp")
            total = self._define(Apply(LOG_TOTAL, (substitute(softmax, {expr.index: Number(0)}),)), scope)
            self.symbols.stored.add(total.tensor)
            return total
        return self._define(rebind(self._pointwise(expr, _with_last(scope, expr.index)), self.symbols), scope)

    def _pointwise(self, reduction: Reduce, scope: tuple[str, ...]) -> Reduce:
        """The same reduction, with none inside it."""
        condition = reduction.condition and self._hoisted(reduction.condition, scope)
        if upto := self.symbols.dims[reduction.index].upto:
            condition = join("and", filter(None, (condition, make("<=", Index(reduction.index), Index(upto)))))
        return replace(reduction, term=self._hoisted(reduction.term, scope), condition=condition)

    def _softmax(self, softmax: Reduce, scope: tuple[str, ...], use: str) -> Read:
        """A softmax and the `logsumexp` of the same terms share a definition."""
        uses = self._softmaxes.setdefault((softmax, self._batch_wide), {})
        other = uses.get("softmax" if use == "logsumexp" else "logsumexp")
        if other and self._shares_softmax and use not in uses:
            uses[use] = other
        else:
            uses[use] = self._define(self._pointwise(softmax, scope), scope)
        return uses[use]

    def _rank(self, rank: Rank, scope: tuple[str, ...]) -> Expr:
        key = replace(rank, op="argtopk"), self._batch_wide
        if key not in self._ranks:
            ranked = self._pointwise(key[0], _with_last(scope, rank.index))
            order = _with_last(scope, rank.rank) if rank.rank else scope
            self._ranks[key] = self._define(rebind(ranked, self.symbols), order), ranked.term
        place, term = self._ranks[key]
        if rank.op == "argtopk":
            return place
        return make("where", make(">=", place, 0), substitute(term, {rank.index: place}), 0)

    def _define(self, value: Expr, order: tuple[str, ...]) -> Read:
        dims = tuple(name for name in order if name in ir.free_indices(value))
        dtype = "int64" if ir.is_integer(value, self.symbols.tensors) else "float32"
        target = self.symbols.fresh_tensor(self._owner, dims, dtype=dtype, batch_wide=self._batch_wide)
        self.definitions.append(Statement(target, value))
        return read_of(target)


def _with_last(scope: tuple[str, ...], index: str) -> tuple[str, ...]:
    return (*(name for name in scope if name != index), index)
