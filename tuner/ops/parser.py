"""Statements as text in, a checked program out. Python's parser gives the tree; nothing is evaluated."""

from __future__ import annotations

import ast
import itertools
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

from ragtune.errors import InputError
from ragtune.limits import MAX_DEPTH, MAX_INTEGER, MAX_RANK, MAX_REDUCTIONS, MAX_TERMS
from tuner.ops import ir
from tuner.ops.ir import SEGMENT, Apply, Dim, Expr, Index, Length, Number, Program, Read, Reduce, Statement, Tensor

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%",
    ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!=",
    ast.And: "and", ast.Or: "or", ast.BitAnd: "and", ast.BitOr: "or", ast.Not: "not", ast.USub: "neg",
}  # fmt: skip
_NAME = re.compile(r"(?<![\w.])(?!(?:and|or|not)\b)[A-Za-z_]\w*")


def parse_program(
    dims: Sequence[Dim],
    inputs: Sequence[Tensor],
    compute: Sequence[str],
    *,
    dtype: str = "float32",
    precision: str = "float32",
    segments: int | None = None,
    results: Mapping[str, str] | None = None,
) -> Program:
    """`results` names the results in order, each with its type. Without it, the last statement is one of `dtype`."""
    by_name = {dim.name: dim for dim in dims}
    tensors = {tensor.name: tensor for tensor in inputs}
    statements = []
    terms = reductions = 0
    for number, text in enumerate(compute):
        statement = _Parser(text, f"compute[{number}]", by_name, tensors).statement()
        tensors[statement.target.name] = statement.target
        statements.append(statement)
        nodes = list(itertools.islice(ir.walk(statement.value), MAX_TERMS + 1))
        terms += len(nodes)
        reductions += sum(isinstance(node, Reduce) for node in nodes)
        if terms > MAX_TERMS or reductions > MAX_REDUCTIONS:
            limits = f"{MAX_TERMS} terms and {MAX_REDUCTIONS} reductions"
            raise InputError(f"compute[{number}]: the expression is too large here: it may have {limits} in all")
    results = results or {statements[-1].target.name: dtype}
    typed = [Statement(replace(s.target, dtype=results.get(s.target.name, "float32")), s.value) for s in statements]
    return Program(by_name, tuple(inputs), tuple(typed), tuple(results), segments, precision)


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


class _Parser:
    def __init__(self, text: str, place: str, dims: Mapping[str, Dim], tensors: Mapping[str, Tensor]) -> None:
        self.text = re.sub(r"\s", " ", text).strip()
        self.place, self.dims, self.tensors = place, dims, tensors

    def fail(self, where: ast.expr | int, problem: str) -> NoReturn:
        column = where if isinstance(where, int) else where.col_offset
        start = max(0, column - 60)
        excerpt = self.text[start : column + 40].encode("ascii", "replace").decode()
        raise InputError(f"{self.place}, column {column + 1}: {problem}\n  {excerpt}\n  {' ' * (column - start)}^")

    def statement(self) -> Statement:
        if stray := re.search(r"[^A-Za-z0-9_ .,()\[\]+\-*/%<>=!&|]", self.text):
            self.fail(stray.start(), f"{stray[0]!a} cannot appear in a statement")
        try:
            with warnings.catch_warnings(action="ignore"):
                # Names are masked, so that a user may call something `in` or `lambda`.
                body = ast.parse(_NAME.sub(lambda name: "x" * len(name[0]), self.text)).body
        except SyntaxError as error:
            self.fail((error.offset or len(self.text) + 1) - 1, error.msg)
        except (RecursionError, MemoryError):
            self.fail(0, f"terms nest at most {MAX_DEPTH} deep")
        if len(body) != 1 or not isinstance(body[0], ast.Assign) or len(body[0].targets) != 1:
            self.fail(0, "a statement looks like name[i,d] = term")
        left = body[0].targets[0]
        name, subscripts = self.split(left)
        indices = tuple(map(self.name, subscripts))
        if name in self.tensors or name == "inf" or (not indices and (name in self.dims or name == SEGMENT)):
            self.fail(left, f"the name {name} is already in use")
        if len(set(indices)) < len(indices):
            self.fail(left, "an index appears twice on the left")
        if problem := shape_problem(indices, self.dims):
            self.fail(left, problem)
        return Statement(Tensor(name, indices), self.term(body[0].value, frozenset({SEGMENT, *indices}), 0))

    def name(self, node: ast.expr) -> str:
        if not isinstance(node, ast.Name):
            self.fail(node, "expected a name")
        return self.text[node.col_offset : node.end_col_offset]

    def dim(self, node: ast.expr) -> str:
        if (name := self.name(node)) not in self.dims:
            self.fail(node, f"{name} is not a dimension: the dimensions are {', '.join(self.dims)}")
        return name

    def split(self, node: ast.expr) -> tuple[str, list[ast.expr]]:
        if not isinstance(node, ast.Subscript):
            return self.name(node), []
        return self.name(node.value), node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]

    def term(self, node: ast.expr, scope: frozenset[str], depth: int) -> Expr:
        if depth > MAX_DEPTH:
            self.fail(node, f"terms nest at most {MAX_DEPTH} deep")
        depth += 1
        match node:
            case ast.Constant(value=int() as whole) if whole > MAX_INTEGER:
                self.fail(node, f"an integer is at most {MAX_INTEGER}: write a larger number as in 1e12")
            case ast.Constant(value=int() | float() as value):
                return Number(value)
            case ast.Name() if self.name(node) == "inf":
                return Number(math.inf)
            case ast.Name() if self.name(node) in scope:
                return Index(self.name(node))
            case ast.Name() if self.name(node) in self.dims:
                self.fail(node, f"the index {self.name(node)} is neither on the left nor reduced over")
            case ast.Name() | ast.Subscript():
                return self.read(node, scope, depth)
            case ast.Call(keywords=[]):
                return self.call(node, scope, depth)
            case ast.UnaryOp(op=ast.UAdd()):
                return self.term(node.operand, scope, depth)
            case ast.UnaryOp() if type(node.op) in _OPERATORS:
                return self.apply(node, _OPERATORS[type(node.op)], self.term(node.operand, scope, depth))
            case ast.BinOp() if type(node.op) in _OPERATORS:
                sides = (self.term(side, scope, depth) for side in (node.left, node.right))
                return self.apply(node, _OPERATORS[type(node.op)], *sides)
            case ast.BoolOp():
                parts = [self.term(value, scope, depth + len(node.values)) for value in node.values]
                return self.chain(node, _OPERATORS[type(node.op)], parts)
            case ast.Compare() if all(type(op) in _OPERATORS for op in node.ops):
                terms = [self.term(side, scope, depth + len(node.ops)) for side in (node.left, *node.comparators)]
                links = [Apply(_OPERATORS[type(op)], (terms[n], terms[n + 1])) for n, op in enumerate(node.ops)]
                return self.chain(node, "and", links)
        self.fail(node, "this is not a term: use numbers, indices, tensors, + - * /, comparisons and functions")

    def chain(self, node: ast.expr, op: str, parts: Sequence[Expr]) -> Expr:
        return parts[0] if len(parts) == 1 else self.apply(node, op, self.chain(node, op, parts[:-1]), parts[-1])

    def apply(self, node: ast.expr, op: str, *args: Expr) -> Expr:
        if op == "neg" and isinstance(args[0], Number):
            return Number(-args[0].value)
        if op in ("+", "-", "*") and self.magnitude(Apply(op, args)) > 2**62:
            self.fail(node, "this index arithmetic could pass 64 bits: start it with 1.0 * to compute in floats")
        if op in ("//", "%"):
            divisor = args[1]
            if not all(ir.is_integer(arg, self.tensors) for arg in args):
                self.fail(node, f"{op} takes indices and whole numbers")
            if not isinstance(divisor, Length) and not (isinstance(divisor, Number) and divisor.value > 0):
                self.fail(node, f"the right side of {op} is a positive whole number or a len()")
        conditions = args[:1] if op == "where" else args
        if op in (*ir.LOGIC, "where") and not all(map(ir.is_condition, conditions)):
            self.fail(node, f"{op} takes a comparison, such as j <= i")
        return Apply(op, args)

    def magnitude(self, expr: Expr) -> float:
        """The most that index arithmetic can come to. It is 0 for any other term."""
        if not ir.is_integer(expr, self.tensors):
            return 0
        match expr:
            case Number():
                return abs(expr.value)
            case Apply(op="*"):
                return math.prod(map(self.magnitude, expr.args))
            case Apply():
                return sum(map(self.magnitude, expr.args))
            case Index(name=name) | Length(dim=name) if name != SEGMENT:
                return self.dims[name].size or MAX_INTEGER
        return MAX_INTEGER

    def read(self, node: ast.expr, scope: frozenset[str], depth: int) -> Expr:
        name, nodes = self.split(node)
        if name not in self.tensors:
            self.fail(node, f"{name} is not defined: the tensors so far are {', '.join(self.tensors)}")
        tensor = self.tensors[name]
        if len(nodes) != len(tensor.dims):
            self.fail(node, f"{name}[{','.join(tensor.dims)}] takes {len(tensor.dims)} subscripts, not {len(nodes)}")
        subscripts = tuple(self.term(item, scope, depth) for item in nodes)
        for item, subscript, dim in zip(nodes, subscripts, tensor.dims, strict=True):
            if problem := self.subscript_problem(subscript, dim):
                self.fail(item, f"{name}[{','.join(tensor.dims)}]: {problem}")
        return Read(name, subscripts)

    def subscript_problem(self, subscript: Expr, name: str) -> str | None:
        if not ir.is_integer(subscript, self.tensors):
            return "a subscript is made of indices, whole numbers and + - * // %"
        if name == SEGMENT:
            return None if subscript == Index(SEGMENT) else "a segment reads only its own slice, b"
        dim = self.dims[name]
        if isinstance(subscript, Number) and not 0 <= subscript.value < (dim.size or math.inf):
            return f"{subscript.value} is outside {name}"
        if dim.size and isinstance(subscript, Read):
            into = self.dims[self.tensors[subscript.tensor].index_into or name]
            if into.size and into.size > dim.size:
                return f"{subscript.tensor} indexes {into.name}, of size {into.size}, but {name} has size {dim.size}"
        if isinstance(subscript, Index) and (index := self.dims.get(subscript.name)):
            if index.ragged and dim.ragged and index.offsets != dim.offsets:
                return f"{index.name} runs over {index.offsets}, but {name} over {dim.offsets}"
            if index.size and dim.size and index.size > dim.size:
                return f"{index.name} has size {index.size}, but {name} has size {dim.size}"
        return None

    def call(self, node: ast.Call, scope: frozenset[str], depth: int) -> Expr:
        op, args = self.name(node.func), node.args
        if op in ir.REDUCTIONS:
            if len(args) not in (2, 3):
                self.fail(node, f"write {op}(index, term) or {op}(index, term, condition)")
            index = self.dim(args[0])
            if op == "softmax" and index not in scope:
                self.fail(args[0], f"softmax keeps its index, so {index} must be on the left or reduced over")
            term, *condition = (self.term(arg, scope | {index}, depth) for arg in args[1:])
            if condition and not self.is_on_indices(condition[0]):
                self.fail(args[2], "a reduction's condition compares indices, as in j <= i; for values, use where")
            return Reduce(op, index, term, *condition)
        counts = {**ir.FUNCTIONS, "len": 1}
        if op not in counts:
            self.fail(node, f"{op} is not a function: the choices are {', '.join((*counts, *ir.REDUCTIONS))}")
        if len(args) != counts[op]:
            self.fail(node, f"{op} takes {counts[op]} arguments, not {len(args)}")
        if op == "len":
            return Length(self.dim(args[0]))
        return self.apply(node, op, *(self.term(arg, scope, depth) for arg in args))

    def is_on_indices(self, expr: Expr) -> bool:
        if not isinstance(expr, Apply) or not ir.is_condition(expr):
            return False
        if expr.op in ir.LOGIC:
            return all(map(self.is_on_indices, expr.args))
        return all(ir.is_integer(arg, self.tensors) for arg in expr.args)
