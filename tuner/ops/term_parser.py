"""A term as text in, a checked expression out. Python's parser gives the tree; nothing is evaluated."""

from __future__ import annotations

import ast
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from ragtune.errors import InputError
from ragtune.limits import MAX_DEPTH, MAX_INTEGER, MAX_RANKS
from tuner.ops import ir
from tuner.ops.ir import SEGMENT, Apply, Dim, Expr, Index, Length, Number, Rank, Read, Reduce, Tensor

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%",
    ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!=",
    ast.And: "and", ast.Or: "or", ast.BitAnd: "and", ast.BitOr: "or", ast.Not: "not", ast.USub: "neg",
}  # fmt: skip
_NAME = re.compile(r"(?<![\w.])(?!(?:and|or|not)\b)[A-Za-z_]\w*")


@dataclass
class Names:
    """What a statement may use, and what is known of the integers among it."""

    dims: Mapping[str, Dim]
    tensors: dict[str, Tensor]
    inputs: frozenset[str]
    magnitudes: dict[str, float] = field(default_factory=dict)
    """Of the integer tensors that are made of indices and lengths alone, the most that each can hold."""
    places: dict[str, str] = field(default_factory=dict)
    """Of the tensors that a rank gave, the dimension that their places lie in."""
    aliases: dict[str, str] = field(default_factory=dict)
    """Of a result, the intermediate that holds it before it is converted."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """The results that no statement may read, each with the reason."""


class TermParser:
    def __init__(self, text: str, place: str, names: Names) -> None:
        self.text = re.sub(r"\s", " ", text).strip()
        self.place, self.names, self.dims, self.tensors = place, names, names.dims, names.tensors
        has_int64 = any(self.tensors[n].dtype == "int64" and not self.tensors[n].index_into for n in names.inputs)
        self.largest_number = ir.LARGEST_WHOLE if has_int64 else MAX_INTEGER

    def fail(self, where: ast.expr | int, problem: str) -> NoReturn:
        column = where if isinstance(where, int) else where.col_offset
        start = max(0, column - 60)
        excerpt = self.text[start : column + 40].encode("ascii", "replace").decode()
        raise InputError(f"{self.place}, column {column + 1}: {problem}\n  {excerpt}\n  {' ' * (column - start)}^")

    def tree(self) -> list[ast.stmt]:
        if stray := re.search(r"[^A-Za-z0-9_ .,()\[\]+\-*/%<>=!&|]", self.text):
            self.fail(stray.start(), f"{stray[0]!a} cannot appear in a statement")
        try:
            with warnings.catch_warnings(action="ignore"):
                # Names are masked, so that a user may call something `in` or `lambda`.
                return ast.parse(_NAME.sub(lambda name: "x" * len(name[0]), self.text)).body
        except SyntaxError as error:
            self.fail((error.offset or len(self.text) + 1) - 1, error.msg)
        except (RecursionError, MemoryError):
            self.fail(0, f"terms nest at most {MAX_DEPTH} deep")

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
            case ast.Constant(value=int() as whole) if whole > self.largest_number:
                self.fail(node, f"an integer is at most {self.largest_number}: write a larger number as in 1e12")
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
        if op in ("+", "-", "*") and self.magnitude(Apply(op, args)) > ir.LARGEST_WHOLE:
            if self.is_index_arithmetic(Apply(op, args)):
                self.fail(node, "this index arithmetic could pass 64 bits: start it with 1.0 * to compute in floats")
            return Apply(op, (Apply("*", (Number(1.0), args[0])), args[1]))
        if op in ("//", "%"):
            divisor = args[1]
            if not all(ir.is_integer(arg, self.tensors) for arg in args):
                self.fail(node, f"{op} takes indices and whole numbers: for a float, use int() or floor()")
            positive = isinstance(divisor, Length) or (isinstance(divisor, Number) and divisor.value > 0)
            if not positive and not self.holds_data(divisor):
                self.fail(node, f"the right side of {op} is a positive whole number or a len(), or an integer input")
        if op in (*ir.LOGIC, "where"):
            count = 1 if op == "where" else len(args)
            args = (*map(self.as_condition, args[:count]), *args[count:])
            if not all(map(ir.is_condition, args[:count])):
                self.fail(node, f"{op} takes a comparison, such as j <= i")
        return args[0] if op == "int" and ir.is_integer(args[0], self.tensors) else Apply(op, args)

    def as_condition(self, expr: Expr) -> Expr:
        is_bool = isinstance(expr, Read) and self.tensors[expr.tensor].dtype == "bool"
        return Apply("!=", (expr, Number(0))) if is_bool else expr

    def is_index_arithmetic(self, expr: Expr) -> bool:
        if isinstance(expr, Apply):
            return expr.op in ir.INTEGER_ARITHMETIC and all(map(self.is_index_arithmetic, expr.args))
        return expr.tensor in self.names.inputs if isinstance(expr, Read) else not isinstance(expr, Reduce)

    def holds_data(self, expr: Expr) -> bool:
        """Whether it is made from integers other than indices and lengths."""
        if isinstance(expr, Read):
            return self.tensors[expr.tensor].is_integer and expr.tensor not in self.names.magnitudes
        if isinstance(expr, Reduce):
            return ir.is_integer(expr, self.tensors)
        return isinstance(expr, Apply) and (expr.op == "int" or any(map(self.holds_data, expr.args)))

    def magnitude(self, expr: Expr) -> float:
        """The most that index arithmetic can come to. It is 0 for floats, and for data, which may wrap round."""
        if not ir.is_integer(expr, self.tensors):
            return 0
        match expr:
            case Number():
                return abs(expr.value)
            case Apply() if ir.is_condition(expr):
                return 1
            case Apply(op="*"):
                return math.prod(map(self.magnitude, expr.args))
            case Apply():
                return sum(map(self.magnitude, expr.args))
            case Index(name=name) | Length(dim=name) if name != SEGMENT:
                return self.dims[name].size or MAX_INTEGER
            case Read() if not self.tensors[expr.tensor].index_into:
                return self.names.magnitudes.get(expr.tensor, 0)
            case Reduce():
                return 0
        return MAX_INTEGER

    def read(self, node: ast.expr, scope: frozenset[str], depth: int) -> Expr:
        name, nodes = self.split(node)
        if name not in self.tensors:
            defined = (each for each in self.tensors if each not in self.names.aliases.values())
            self.fail(node, f"{name} is not defined: the tensors so far are {', '.join(defined)}")
        if reason := self.names.unreadable.get(name):
            self.fail(node, f"{name} {reason}, so no statement can read it")
        tensor = self.tensors[name]
        if len(nodes) != len(tensor.dims):
            self.fail(node, f"{name}[{','.join(tensor.dims)}] takes {len(tensor.dims)} subscripts, not {len(nodes)}")
        subscripts = tuple(self.term(item, scope, depth) for item in nodes)
        for item, subscript, dim in zip(nodes, subscripts, tensor.dims, strict=True):
            if problem := self.subscript_problem(subscript, dim):
                self.fail(item, f"{name}[{','.join(tensor.dims)}]: {problem}")
        return Read(self.names.aliases.get(name, name), subscripts)

    def subscript_problem(self, subscript: Expr, name: str) -> str | None:
        if not ir.is_integer(subscript, self.tensors):
            return "a subscript is made of indices, whole numbers and + - * // %, or is an int() of something else"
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
        if op in ir.REDUCTIONS or op in ir.RANKS:
            return self.reduction(node, op, scope, depth)
        counts = {**ir.FUNCTIONS, "len": 1}
        if op not in counts:
            self.fail(
                node, f"{op} is not a function: the choices are {', '.join((*counts, *ir.REDUCTIONS, *ir.RANKS))}"
            )
        if len(args) != counts[op]:
            self.fail(node, f"{op} takes {counts[op]} arguments, not {len(args)}")
        if op == "len":
            return Length(self.dim(args[0]))
        return self.apply(node, op, *(self.term(arg, scope, depth) for arg in args))

    def reduction(self, node: ast.Call, op: str, scope: frozenset[str], depth: int) -> Expr:
        args = list(node.args)
        form = "index, term, k" if op.endswith("topk") else "index, term"
        if len(args) - form.count(",") not in (1, 2):
            self.fail(node, f"write {op}({form}) or {op}({form}, condition)")
        index, rank = self.dim(args[0]), args.pop(2) if op.endswith("topk") else None
        if op == "softmax" and index not in scope:
            self.fail(args[0], f"softmax keeps its index, so {index} must be on the left or reduced over")
        term, *conditions = (self.term(arg, scope | {index}, depth) for arg in args[1:])
        condition = self.as_condition(conditions[0]) if conditions else None
        if condition and not self.is_on_indices(condition):
            self.fail(args[2], "a reduction's condition compares indices, as in j <= i; for values, use where")
        exact = ir.is_integer(term, self.tensors)
        if rank:
            return Rank(op, index, term, condition, self.rank_index(rank, Reduce("max", index, term, condition), scope))
        if op == "argmin":  # Unlike a negation, this turns every integer round.
            term = Apply("-", (Number(-1), term)) if exact else Apply("neg", (term,))
        if op in ir.RANKS:
            return Rank("argtopk", index, term, condition)
        if exact and self.holds_data(term):
            op = ir.INTEGER_REDUCTIONS.get(op, op)
        return Reduce(op, index, term, condition)

    def rank_index(self, node: ast.expr, ranked: Reduce, scope: frozenset[str]) -> str:
        if not isinstance(node, ast.Name) or self.name(node) not in self.dims:
            self.fail(
                node, 'the rank is an index of a fixed size: add one to dims, as in "k": 8, and put it on the left'
            )
        name = self.name(node)
        if not 0 < (self.dims[name].size or 0) <= MAX_RANKS:
            self.fail(node, f"the rank {name} must have a fixed size, of at most {MAX_RANKS}")
        if name not in scope:
            self.fail(node, f"the index {name} is neither on the left nor reduced over")
        if name == ranked.index or name in ir.free_indices(ranked):
            self.fail(node, f"what is ranked cannot depend on the rank {name}")
        return name

    def is_on_indices(self, expr: Expr) -> bool:
        if not isinstance(expr, Apply) or not ir.is_condition(expr):
            return False
        if expr.op in ir.LOGIC:
            return all(map(self.is_on_indices, expr.args))
        return all(ir.is_integer(arg, self.tensors) for arg in expr.args)
