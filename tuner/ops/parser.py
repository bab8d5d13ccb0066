"""Statements as text in, a checked program out."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ragtune.errors import InputError
from ragtune.limits import MAX_RANK, MAX_REDUCTIONS, MAX_TERMS
from tuner.ops import ir
from tuner.ops.ir import (
    SEGMENT,
    Apply,
    Dim,
    Expr,
    Index,
    Number,
    Program,
    Rank,
    Read,
    Reduce,
    Scatter,
    Statement,
    Tensor,
)
from tuner.ops.term_parser import Names, TermParser


@dataclass(frozen=True)
class Result:
    """What is declared of a result. Without a type, it has the operator's, or int64 if it holds places."""

    dtype: str | None = None
    dims: tuple[str, ...] | None = None


def parse_program(
    dims: Sequence[Dim],
    inputs: Sequence[Tensor],
    compute: Sequence[str],
    *,
    dtype: str = "float32",
    precision: str = "float32",
    segments: int | None = None,
    results: Mapping[str, Result] | None = None,
) -> Program:
    """`results` are in the order that a call returns them. Without them, the last statement is the only one."""
    names = Names({dim.name: dim for dim in dims}, {t.name: t for t in inputs}, frozenset(t.name for t in inputs))
    statements: list[Statement] = []
    terms = reductions = 0
    for number, text in enumerate(compute):
        parser = _StatementParser(text, f"compute[{number}]", names)
        statement = parser.statement(results or {})
        nodes = list(itertools.islice(ir.walk(statement.value), MAX_TERMS + 1))
        terms += len(nodes)
        reductions += sum(isinstance(node, Reduce) for node in nodes)
        if terms > MAX_TERMS or reductions > MAX_REDUCTIONS:
            limits = f"{MAX_TERMS} terms and {MAX_REDUCTIONS} reductions"
            raise InputError(f"compute[{number}]: the expression is too large here: it may have {limits} in all")
        is_last = number == len(compute) - 1
        result = results.get(statement.target.name) if results else Result() if is_last else None
        statements += parser.define(statement, result, dtype, is_last)
    outputs = tuple(results or [statements[-1].target.name])
    defined = [each.target.name for each in statements if each.target.name not in names.aliases.values()]
    for at, name in enumerate(outputs):
        if name not in defined:
            raise InputError(f"outputs[{at}]: no statement computes {name}: the choices are {', '.join(defined)}")
    return Program(names.dims, tuple(inputs), tuple(statements), outputs, segments, precision)


def shape_problem(names: Sequence[str], dims: Mapping[str, Dim]) -> str | None:
    """Why a tensor cannot have these dimensions."""
    if len(names) > MAX_RANK:
        return f"a tensor has at most {MAX_RANK} dimensions"
    for name in names:
        if name != SEGMENT and name not in dims:
            return f"{name} is not a dimension: the dimensions are {', '.join(dims)}"
    if SEGMENT in names[1:] or (SEGMENT in names and any(dims[name].ragged for name in names[1:])):
        return "b can only be the first dimension of a tensor that is not ragged"
    return None


class _StatementParser(TermParser):
    def statement(self, results: Mapping[str, Result]) -> Statement:
        """Its target has the type of its value."""
        match self.tree():
            case [ast.Assign(targets=[left], value=right)]:
                adds = False
            case [ast.AugAssign(target=left, op=ast.Add(), value=right)]:
                adds = True
            case _:
                self.fail(0, "a statement looks like name[i,d] = term, or name[col[e],d] += term")
        name, subscripts = self.split(left)
        if name in self.tensors or name == "inf" or (not subscripts and (name in self.dims or name == SEGMENT)):
            self.fail(left, f"the name {name} is already in use")
        declared = results.get(name, Result()).dims
        if adds or any(isinstance(each, ast.Subscript) for each in subscripts) or declared is not None:
            return self.scatter(left, right, adds, declared)
        indices = tuple(map(self.name, subscripts))
        if len(set(indices)) < len(indices):
            self.fail(left, "an index appears twice on the left")
        if problem := shape_problem(indices, self.dims):
            self.fail(left, problem)
        value = self.term(right, frozenset({SEGMENT, *indices}), 0)
        exact = "bool" if ir.is_condition(value) else "int64" if ir.is_integer(value, self.tensors) else "float32"
        return Statement(Tensor(name, indices, exact, batch_wide=self.follows_a_scatter(indices, value)), value)

    def scatter(self, left: ast.expr, right: ast.expr, adds: bool, declared: tuple[str, ...] | None) -> Statement:
        name, nodes = self.split(left)
        subscripts = tuple(self.term(node, frozenset({SEGMENT, *self.dims}), 0) for node in nodes)
        if declared is not None and len(declared) != len(nodes):
            self.fail(left, f"outputs gives {name} {len(declared)} dimensions, and here it has {len(nodes)}")
        dims = declared or tuple(self.dim_behind(*pair, name) for pair in zip(nodes, subscripts, strict=True))
        if problem := shape_problem(dims, self.dims):
            self.fail(left, problem)
        for node, subscript, dim in zip(nodes, subscripts, dims, strict=True):
            if problem := self.subscript_problem(subscript, dim):
                self.fail(node, f"{name}[{','.join(dims)}]: {problem}")
        used = (node.name for each in subscripts for node in ir.walk(each) if isinstance(node, Index))
        free = frozenset[str]().union(*map(ir.free_indices, subscripts)) - {SEGMENT}
        indices = sorted(dict.fromkeys(each for each in used if each in free), key=lambda n: not self.dims[n].ragged)
        term = self.term(right, frozenset({SEGMENT, *indices}), 0)
        exact = ir.is_integer(term, self.tensors)
        whole_batch = SEGMENT not in dims and not any(self.dims[dim].ragged for dim in dims)
        target = Tensor(name, dims, "int64" if exact else "float32", batch_wide=whole_batch)
        return Statement(target, Scatter(subscripts, term, tuple(indices), adds))

    def dim_behind(self, node: ast.expr, subscript: Expr, target: str) -> str:
        if isinstance(subscript, Index):
            return subscript.name
        into = self.tensors[subscript.tensor].index_into if isinstance(subscript, Read) else None
        if not (dim := into or self.ranked_dim(subscript)):
            example = f'{{"name": "{target}", "dims": [...]}}'
            self.fail(node, f"this subscript does not say its dimension: give them in outputs, as in {example}")
        return dim

    def ranked_dim(self, expr: Expr) -> str | None:
        """The dimension whose places a rank gave, if this is one of those or arithmetic on one."""
        if isinstance(expr, Rank):
            return expr.index if expr.op == "argtopk" else None
        if isinstance(expr, Apply) and not ir.is_condition(expr) and ir.is_integer(expr, self.tensors):
            return next(filter(None, map(self.ranked_dim, expr.args)), None)
        return self.names.places.get(expr.tensor) if isinstance(expr, Read) else None

    def follows_a_scatter(self, indices: Sequence[str], value: Expr) -> bool:
        """Whether it is made from a tensor that all segments added into, and from nothing of any one segment."""
        nodes = list(ir.walk(value))
        read = [self.tensors[node.tensor] for node in nodes if isinstance(node, Read)]
        dims = {*indices, *(dim for tensor in read for dim in tensor.dims)}
        dims |= {node.index for node in nodes if isinstance(node, Reduce)}
        dims |= {node.dim for node in nodes if isinstance(node, ir.Length)}
        if SEGMENT in dims or Index(SEGMENT) in nodes or any(self.dims[dim].ragged for dim in dims):
            return False
        computed = [tensor for tensor in read if tensor.name not in self.names.inputs]
        return bool(computed) and all(tensor.batch_wide for tensor in computed)

    def define(self, statement: Statement, result: Result | None, dtype: str, is_last: bool) -> list[Statement]:
        """Make its name known. A result is converted as it is stored, and later statements see it as it was."""
        target, value, names = statement.target, statement.value, self.names
        updates = isinstance(value, Scatter) and not value.adds
        if updates and not result:
            self.fail(0, f"{target.name} is written in place, so it must be among the outputs. To add, write +=")
        if result is None:
            self.declare(target, value)
            return [statement]
        stored = replace(target, dtype=result.dtype or ("int64" if self.ranked_dim(value) else dtype))
        if not (stored.batch_wide or SEGMENT in stored.dims or self.is_ragged(stored)):
            self.refuse_shared(stored)
        self.tensors[target.name] = stored
        if isinstance(value, Scatter) and updates:
            names.unreadable[target.name] = "is written in place"
            return [Statement(stored, replace(value, term=self.converted(value.term, stored)))]
        if not isinstance(value, Scatter) and (is_last or not (target.is_integer or stored.is_integer)):
            return [Statement(stored, self.converted(value, stored))]
        if len(set(target.dims)) < len(target.dims):  # No statement could copy it, having one index for two axes.
            names.unreadable[target.name] = "is a result with one dimension twice"
            if stored.dtype not in ("float32", target.dtype):
                self.fail(
                    0, f"{target.name} has one dimension twice, so it cannot be {stored.dtype}: add another to dims"
                )
            return [Statement(stored, value)]
        if isinstance(value, Scatter) and stored.dtype == target.dtype:
            return [Statement(stored, value)]
        exact = replace(target, name=f"{target.name}'0")
        names.aliases[target.name] = exact.name
        self.declare(exact, value)
        copy = Read(exact.name, tuple(map(Index, exact.dims)))
        return [Statement(exact, value), Statement(stored, self.converted(copy, stored))]

    def is_ragged(self, tensor: Tensor) -> bool:
        return any(self.dims[dim].ragged for dim in tensor.dims)

    def refuse_shared(self, result: Tensor) -> None:
        raise InputError(
            f"{self.place}: the result needs a ragged dimension, or else one slice for each "
            f"segment, as in {result.name}[{','.join(('b', *result.dims))}]"
        )

    def declare(self, target: Tensor, value: Expr) -> None:
        self.tensors[target.name] = target
        if target.is_integer and not isinstance(value, Scatter) and not self.holds_data(value):
            self.names.magnitudes[target.name] = self.magnitude(value)
        if dim := self.ranked_dim(value):
            self.names.places[target.name] = dim

    def converted(self, value: Expr, result: Tensor) -> Expr:
        """For a result of integers, an integer that its type can hold."""
        if result.dtype == "bool":
            return value if ir.is_condition(value) else Apply("!=", (value, Number(0)))
        if not result.is_integer:
            return value
        whole = value if ir.is_integer(value, self.tensors) else Apply("int", (value,))
        if result.dtype == "int64":
            return whole
        limits = np.iinfo(result.dtype)
        return Apply("minimum", (Apply("maximum", (whole, Number(int(limits.min)))), Number(int(limits.max))))
