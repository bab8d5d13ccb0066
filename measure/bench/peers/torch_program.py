"""A program as PyTorch calls on one segment at a time. It is translated once, so a call does not walk the IR.

Every value has an axis for each of the program's dimensions, of size 1 where it does not vary.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from measure.bench.peers.torch_functions import FOLDS, FUNCTIONS, INTEGER_DIVISIONS, least_of, ranked
from tuner.ops import ir
from tuner.ops.ir import SEGMENT, Apply, Expr, Index, Length, Number, Program, Rank, Read, Reduce, Scatter
from tuner.ops.reference_terms import factors_of


@dataclass(frozen=True)
class Segment:
    number: int
    extents: Mapping[str, int]
    tensors: dict[str, Tensor]
    """The inputs, without their axis `b`, and during a call the intermediates."""
    kept: dict[int, Tensor] = field(default_factory=dict)
    """Masks and subscripts that follow from the lengths alone. Only the first call computes them."""


Term = Callable[[Segment], Tensor]


class TorchProgram:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._tensors = {tensor.name: tensor for tensor in program.tensors}
        self._axes = {name: axis for axis, name in enumerate(program.dims)}
        self._ones = (1,) * len(self._axes)
        self._keys = itertools.count()
        self.spans: set[frozenset[str]] = set()
        """The dimensions of each tensor that it makes."""
        self._shared: dict[str, Tensor] = {}
        """What a call computes once, from all the segments."""
        self._updated: dict[tuple[str, int], Tensor] = {}
        """The arrays that are written in place, which a caller would keep."""
        self._phases: list[dict[str, Term]] = [{}]
        """Every segment must have added to a shared tensor before a later phase reads it."""
        for number, each in enumerate(program.statements, 1):
            self._phases[-1][each.target.name] = self._statement(each)
            if each.target.batch_wide and isinstance(each.value, Scatter) and number < len(program.statements):
                self._phases.append({})

    def __call__(self, segments: Sequence[Segment]) -> tuple[list[Tensor], ...]:
        """The parts of each result."""
        self._shared.clear()
        results: dict[str, list[Tensor]] = {name: [] for name in self._program.outputs}
        for phase in self._phases:
            for segment in segments:
                for name, statement in phase.items():
                    segment.tensors[name] = statement(segment)
                if phase is self._phases[-1]:
                    made = {name: segment.tensors.pop(name) for each in self._phases for name in each}
                    for name, parts in results.items():
                        parts.append(made[name])
        return tuple(parts[-1:] if self._tensors[name].batch_wide else parts for name, parts in results.items())

    def _statement(self, statement: ir.Statement) -> Term:
        target = statement.target
        dims, dtype = (
            [dim for dim in target.dims if dim != SEGMENT],
            torch.int64 if target.is_integer else torch.float32,
        )
        self.spans.add(frozenset(dims))
        if isinstance(statement.value, Scatter):
            return self._scatter(target, statement.value, dims, dtype)
        value, axes = self._number(statement.value), [self._axes[dim] for dim in dims]
        order = [*axes, *(axis for axis in self._axes.values() if axis not in axes)]
        own = (slice(None),) * len(axes) + (0,) * (len(order) - len(axes))

        def compute(segment: Segment) -> Tensor:
            shape = [segment.extents[dim] for dim in dims]
            if not all(shape):
                return torch.zeros(shape, dtype=dtype)
            return value(segment).permute(order)[own].to(dtype).expand(shape)

        return self._once(target.name, compute) if target.batch_wide else compute

    def _once(self, name: str, compute: Term) -> Term:
        def shared(segment: Segment) -> Tensor:
            if name not in self._shared:
                self._shared[name] = compute(segment)
            return self._shared[name]

        return shared

    def _scatter(self, target: ir.Tensor, scatter: Scatter, dims: Sequence[str], dtype: torch.dtype) -> Term:
        place = Read(target.name, scatter.subscripts)
        subscripts = [self._number(subscript) for subscript, _ in self._subscripts(place)]
        term, inside = self._number(scatter.term), self._term(self._inside(place))
        self.spans.add(frozenset(scatter.indices))

        def start(segment: Segment) -> Tensor:
            key = target.name, 0 if target.batch_wide else segment.number
            if key in self._updated:
                return self._updated[key]
            zeros = torch.zeros([segment.extents[dim] for dim in dims], dtype=dtype)
            if not scatter.adds:
                self._updated[key] = zeros
            return zeros

        total_of = self._once(target.name, start) if target.batch_wide else start

        def compute(segment: Segment) -> Tensor:
            total = total_of(segment)
            shape = [segment.extents[dim] if dim in scatter.indices else 1 for dim in self._axes]
            if not all(shape):
                return total
            parts, is_inside = [each(segment).expand(shape) for each in (*subscripts, term)], inside(segment)
            *positions, values = parts if is_inside.all() else [each[is_inside.expand(shape)] for each in parts]
            if not positions:
                return total.add_(values.sum())
            return total.index_put_(tuple(positions), values.to(dtype), accumulate=scatter.adds)

        return compute

    def _number(self, expr: Expr) -> Term:
        """In float32 or int64. A condition counts as 0 or 1."""
        value = self._term(expr)
        is_narrow = isinstance(expr, Read) and self._tensors[expr.tensor].dtype not in (*ir.FLOAT_TYPES, "int64")
        return (lambda segment: value(segment).long()) if is_narrow or ir.is_condition(expr) else value

    def _float(self, expr: Expr) -> Term:
        value = self._term(expr)
        return (lambda segment: value(segment).float()) if ir.is_integer(expr, self._tensors) else value

    def _condition(self, expr: Expr) -> Term:
        return self._term(expr if ir.is_condition(expr) else Apply("!=", (expr, Number(0))))

    def _term(self, expr: Expr) -> Term:
        self.spans.add(ir.free_indices(expr) - {SEGMENT})
        compute = self._translate(expr)
        if any(isinstance(node, Read) for node in ir.walk(expr)):
            return compute
        key = next(self._keys)

        def kept(segment: Segment) -> Tensor:
            if key not in segment.kept:
                others = len(segment.kept)
                value = compute(segment)
                for part in list(segment.kept)[others:]:  # Its own parts are not needed again.
                    del segment.kept[part]
                segment.kept[key] = value
            return segment.kept[key]

        return kept

    def _translate(self, expr: Expr) -> Term:
        match expr:
            case Number():
                constant = torch.tensor(expr.value).reshape(self._ones)
                return lambda segment: constant
            case Index() if expr.name == SEGMENT:
                return lambda segment: torch.full(self._ones, segment.number)
            case Index():
                shape = [-1 if dim == expr.name else 1 for dim in self._axes]
                return lambda segment: torch.arange(segment.extents[expr.name]).view(shape)
            case Length():
                return lambda segment: torch.full(self._ones, segment.extents[expr.dim])
            case Read():
                return self._read(expr)
            case Rank():
                return self._rank(expr)
            case Reduce():
                return self._reduce(expr)
        assert isinstance(expr, Apply), "a scatter is a whole statement"
        operand = self._number if ir.is_integer(expr, self._tensors) else self._float
        conditions = len(expr.args) if expr.op in ir.LOGIC else int(expr.op == "where")
        args = [*map(self._condition, expr.args[:conditions]), *map(operand, expr.args[conditions:])]
        may_be_zero = expr.op in INTEGER_DIVISIONS and not isinstance(expr.args[1], Number)
        function = (INTEGER_DIVISIONS if may_be_zero else FUNCTIONS)[expr.op]
        return lambda segment: function(*[arg(segment) for arg in args])

    def _subscripts(self, read: Read) -> list[tuple[Expr, str]]:
        pairs = zip(read.subscripts, self._program.tensor(read.tensor).dims, strict=True)
        return [(subscript, dim) for subscript, dim in pairs if dim != SEGMENT]

    def _spans_all(self, subscript: Expr, dim: str) -> bool:
        """Whether it is an index that runs over just this dimension's extent."""
        if not isinstance(subscript, Index) or subscript.name == SEGMENT:
            return False
        own, other = self._program.dims[subscript.name], self._program.dims[dim]
        return own == other or (not own.typical and (own.size, own.offsets) == (other.size, other.offsets))

    def _read(self, read: Read) -> Term:
        """Axes that are read whole stay views, and the others are gathered."""
        pairs = self._subscripts(read)
        uses = [name for subscript, _ in pairs for name in ir.free_indices(subscript)]
        whole = {
            at: self._axes[subscript.name]
            for at, (subscript, dim) in enumerate(pairs)
            if isinstance(subscript, Index) and self._spans_all(subscript, dim) and uses.count(subscript.name) == 1
        }
        if len(whole) == len(pairs):
            in_order = sorted(whole, key=whole.__getitem__)
            spread = tuple(slice(None) if axis in whole.values() else None for axis in self._axes.values())
            return lambda segment: segment.tensors[read.tensor].permute(in_order)[spread]

        gathered = [at for at in range(len(pairs)) if at not in whole]
        subscripts = [(self._number(pairs[at][0]), pairs[at][1]) for at in gathered]
        inside = self._term(self._inside(read))
        # A gather gives every axis of the program, and then the whole ones, which take the places kept for them.
        places = {axis: len(self._axes) + rank for rank, axis in enumerate(whole.values())}
        order = [*(places.get(axis, axis) for axis in self._axes.values()), *places]
        spare = tuple(range(len(self._axes), len(order)))

        def gather(segment: Segment) -> Tensor:
            tensor = segment.tensors[read.tensor]
            if not tensor.numel():
                return tensor.new_zeros(self._ones)
            positions = tuple(at(segment).clamp(0, segment.extents[dim] - 1) for at, dim in subscripts)
            values, is_inside = tensor.permute([*gathered, *whole])[positions].permute(order), inside(segment)
            values = values.squeeze(spare) if spare else values
            return values if is_inside.all() else torch.where(is_inside, values, values.new_zeros(()))

        return gather

    def _inside(self, read: Read) -> Expr:
        """The condition that the read, and every read in its subscripts, is inside its tensor and not skipped."""
        bounds: list[Expr] = [Apply("==", (Number(0), Number(0)))]
        for each in ir.walk(read):
            if not isinstance(each, Read):
                continue
            if each is not read and (skip := self._tensors[each.tensor].skip) is not None:
                bounds.append(Apply("!=", (each, Number(skip))))
            for subscript, dim in self._subscripts(each):
                if not self._spans_all(subscript, dim):
                    bounds += [Apply(">=", (subscript, Number(0))), Apply("<", (subscript, Length(dim)))]
        return functools.reduce(lambda first, second: Apply("and", (first, second)), bounds)

    def _reduce(self, expr: Reduce) -> Term:
        axis, op, is_exact = self._axes[expr.index], expr.op.removeprefix("int_"), ir.is_integer(expr, self._tensors)
        nothing = torch.full(self._ones, 0 if is_exact else -torch.inf if op == "logsumexp" else 0.0)
        if op == "softmax":
            total = self._softmax(expr)
        elif expr.op in ("sum", "mean") and (sides := _sides(expr)):
            total = self._contraction(sides, expr.index)
        else:
            fold, neutral = FOLDS[expr.op]
            terms = self._along(expr.index, _masked(expr.term, expr.condition, neutral), is_exact)

            def total(segment: Segment) -> Tensor:
                return fold(terms(segment), axis, keepdim=True)

        if op in ("sum", "softmax", "logsumexp") or (op != "mean" and expr.condition is None):
            return lambda segment: total(segment) if segment.extents[expr.index] else nothing
        count = self._count(expr)

        def counted(segment: Segment) -> Tensor:
            if not segment.extents[expr.index]:
                return nothing
            if op == "mean":
                return total(segment) / count(segment).clamp(min=1)
            return torch.where(count(segment) > 0, total(segment), 0)

        return counted

    def _count(self, expr: Reduce) -> Term:
        return self._term(Reduce("sum", expr.index, Number(1.0), expr.condition))

    def _rank(self, expr: Rank) -> Term:
        axis, is_exact = self._axes[expr.index], ir.is_integer(expr.term, self._tensors)
        terms = self._along(expr.index, _masked(expr.term, expr.condition, least_of(is_exact)), is_exact)
        count, rank = self._count(expr), self._term(Index(expr.rank) if expr.rank else Number(0))
        gives_places = expr.op == "argtopk"
        missing = torch.full(self._ones, -1 if gives_places else 0 if is_exact else 0.0)

        def compute(segment: Segment) -> Tensor:
            if not segment.extents[expr.index]:
                return missing
            values, places = ranked(terms(segment), axis, segment.extents[expr.rank] if expr.rank else 1)
            found = (places if gives_places else values).transpose(axis, self._axes[expr.rank or expr.index])
            return torch.where(rank(segment) < count(segment), found, missing)

        return compute

    def _along(self, index: str, expr: Expr, is_exact: bool = False) -> Term:
        """In float32 unless it is exact, and with the index's whole extent even if it does not vary."""
        value = self._number(expr) if is_exact else self._float(expr)
        return lambda segment: value(segment).expand(
            [segment.extents[index] if dim == index else -1 for dim in self._axes]
        )

    def _softmax(self, expr: Reduce) -> Term:
        axis, scores = self._axes[expr.index], self._along(expr.index, _masked(expr.term, expr.condition, -torch.inf))
        # A row with no terms gives zeros.
        return lambda segment: scores(segment).movedim(axis, -1).softmax(-1).nan_to_num_(0).movedim(-1, axis)

    def _contraction(self, sides: Sequence[Expr], index: str) -> Term:
        left, right = (self._along(index, side) for side in sides)
        axis, every = self._axes[index], list(self._axes.values())
        others = [each for each in every if each != axis]
        return lambda segment: torch.einsum(left(segment), every, right(segment), every, others).unsqueeze(axis)


def _masked(term: Expr, condition: Expr | None, neutral: float) -> Expr:
    return term if condition is None else Apply("where", (condition, term, Number(neutral)))


def _sides(expr: Reduce) -> list[Expr] | None:
    """A summed product as the two operands of an `einsum`, each with as few indices as it can have."""
    sides = factors_of(expr.term)
    if len(sides) < 2:
        return None

    def indices(*terms: Expr) -> int:
        return len(frozenset[str]().union(*map(ir.free_indices, terms)))

    while len(sides) > 2:
        pairs = itertools.combinations(range(len(sides)), 2)
        first, second = min(pairs, key=lambda pair: indices(sides[pair[0]], sides[pair[1]]))
        sides[first] = Apply("*", (sides[first], sides.pop(second)))
    if (condition := expr.condition) is not None:
        sides.sort(key=lambda side: indices(side, condition) - indices(side))
        sides[0] = _masked(sides[0], condition, 0.0)
    return sides
