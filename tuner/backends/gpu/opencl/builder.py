"""The builder of one GPU kernel, and the dialect of its terms. Values are always scalars here.

Positions are 32-bit and addresses 64-bit. What TVM cannot print is a call into opencl.h.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import tirx

from tuner.backends.codegen.dialect import Dialect
from tuner.backends.codegen.terms import QUOTIENT
from tuner.backends.codegen.tir import Builder, Int, Node, Operand, Value, combine, compare, position, value_of
from tuner.backends.gpu.integers import kind_of

UNROLLED = "u"
"""The name of every index whose loop must be unrolled, for the arrays that it indexes to stay in registers."""
_DEVICE_LAUNCH = 2


def real(x: float) -> Value:
    """TVM prints OpenCL's constants to 7 digits, and an infinity by a name that needs a header."""
    with np.errstate(over="ignore"):
        single = np.float32(x)
    if np.isfinite(single) and np.float32(f"{single:e}") == single:
        return value_of(float(single))
    return call("float_of", "float32", value_of(int(single.view(np.uint32)), "uint32"))


def call(name: str, kind: str, *args: Value) -> Value:
    return Value(tirx.call_pure_extern(kind, name, *(arg.node for arg in args)), kind)


def choose(test: Value | None, yes: Value, no: Operand) -> Value:
    """With no test, `yes`."""
    return yes if test is None else call("choose", yes.kind, test, yes, value_of(no, yes.kind))


def both(*tests: Value | None) -> Value | None:
    found = [test for test in tests if test is not None]
    return functools.reduce(Value.__and__, found) if found else None


def least(a: Value, b: Int) -> Value:
    return combine(tirx.Min, a, b)


def greatest(a: Value, b: Int) -> Value:
    return combine(tirx.Max, a, b)


def widen(word: Value, dtype: str, lane: int) -> Value:
    """One of a word's elements, as float32."""
    if dtype == "float16":
        return call("from_float16", "float32", word >> 16 if lane else word)
    if dtype == "bfloat16":
        word = word & 0xFFFF0000 if lane else word << 16
    return call("float_of", "float32", word)


def narrow(values: Sequence[Value], dtype: str) -> list[Value]:
    """As words."""
    if dtype == "float32":
        return [call("bits_of", "uint32", value) for value in values]
    return [call(f"pack_{dtype}", "uint32", *pair) for pair in zip(values[::2], values[1::2], strict=True)]


def to_words(value: Value) -> list[Value]:
    """A float32, an int32 or an int64, low word first."""
    if value.kind == "float32":
        return [call("bits_of", "uint32", value)]
    return [value.cast("uint32"), (value >> 32).cast("uint32")] if value.kind == "int64" else [value.cast("uint32")]


def from_words(words: Sequence[Value], kind: str) -> Value:
    if kind == "float32":
        return call("float_of", kind, words[0])
    return (words[1].cast("uint64") << 32 | words[0].cast("uint64") if kind == "int64" else words[0]).cast(kind)


def _from_header(name: str) -> Callable[..., Value]:
    return lambda code, *operands: call(name, "float32", *operands)


DIALECT = Dialect[Value](
    position_kind="int32",
    integer_kind=kind_of,
    constant=real,
    position=position,
    compare=compare,
    select=choose,
    least=least,
    greatest=greatest,
    difference=lambda a, b, products: call("difference", "float32", a, b) if any(products) else a - b,
    functions={
        "/": lambda code, x, y: x / y,
        "abs": _from_header("fabsf"),
        "sqrt": _from_header("sqrtf"),
        "exp": _from_header("expf"),
        "log": _from_header("logf"),
        "erf": _from_header("erff"),
        "tanh": _from_header("tanhf"),
        "sin": _from_header("sinf"),
        "cos": _from_header("cosf"),
        "floor": _from_header("floorf"),
        "pow": _from_header("powf"),
        QUOTIENT: _from_header("quotient"),
    },
)


@dataclass(frozen=True)
class Array:
    """Registers, the block's shared memory, or an argument in the device's memory."""

    code: Code
    buffer: Node
    kind: str
    space: str

    def _index(self, at: Int) -> list[Node]:
        return [value_of(at, "int32").node]

    def __getitem__(self, at: Int) -> Value:
        """What it holds wherever this value is used, not what it holds now."""
        return Value(tirx.BufferLoad(self.buffer, self._index(at)), self.kind)

    def __setitem__(self, at: Int, value: Operand) -> None:
        self.code.emit(tirx.BufferStore(self.buffer, value_of(value, self.kind).node, self._index(at)))

    def address(self, at: Int) -> Value:
        return Value(tirx.address_of(self[at].node), "handle")

    def words(self, at: Int, count: int) -> list[Value]:
        """One aligned load of 1, 2 or 4 words."""
        loaded = self.code.registers("words", count, "uint32")
        self.code.do(f"load_{self.space}{count}", loaded.address(0), self.address(at))
        return [loaded[n] for n in range(count)]

    def put_words(self, at: Int, words: Sequence[Value]) -> None:
        self.code.do(f"store_{self.space}{len(words)}", self.address(at), *words)


class Code(Builder):
    """The statements of one kernel. Its parameters are those that were asked for while it was written."""

    def __init__(self, threads: int, shared_words: int) -> None:
        super().__init__()
        self.threads, self.has_barriers = threads, False
        self.parameters: dict[tuple[str, str], Node] = {}
        """By role and name, as the launch plan states them. No name of the user's reaches the source."""
        self.thread, self.block = (Value(tirx.Var(name, "int32"), "int32") for name in ("thread", "block"))
        self._head: list[Node] = []
        self._memories: dict[tuple[str, str], Array] = {}
        buffer = tirx.decl_buffer((max(shared_words, 1),), "uint32", "shared", scope="shared", layout=None)
        if shared_words:
            self._head.append(tirx.AllocBuffer(buffer))
        self.shared = Array(self, buffer, "uint32", "shared")

    def scalar(self, role: str, name: str = "") -> Value:
        if (role, name) not in self.parameters:
            self.parameters[role, name] = tirx.Var(role, "int32")
        return Value(self.parameters[role, name], "int32")

    def memory(self, role: str, name: str, kind: str) -> Array:
        if (role, name) not in self._memories:
            pointer = tirx.Var(role, tvm.ir.PointerType(tvm.ir.PrimType(kind), "global"))
            buffer = tirx.decl_buffer((1,), kind, layout=None)
            self._head.append(tirx.DeclBuffer(buffer, data=pointer))
            self.parameters[role, name], self._memories[role, name] = pointer, Array(self, buffer, kind, "global")
        return self._memories[role, name]

    def function(self, name: str, restrict: bool) -> Node:
        body = tirx.SeqStmt([*self._head, *self._blocks[0], tirx.Evaluate(0)])
        for index, tag, count in ((self.thread, "threadIdx.x", self.threads), (self.block, "blockIdx.x", 2**31 - 1)):
            extent = tirx.IntImm("int32", count)
            body = tirx.AttrStmt(
                tirx.IterVar(tvm.ir.Range(0, extent), index.node, 1, tag), "thread_extent", extent, body
            )
        attributes = {"global_symbol": name, "calling_conv": _DEVICE_LAUNCH, "tirx.noalias": restrict}
        return tirx.PrimFunc(list(self.parameters.values()), body).with_attr(attributes)

    def do(self, name: str, *args: Value) -> None:
        self.emit(tirx.Evaluate(tirx.call_extern("void", name, *(arg.node for arg in args))))

    def barrier(self) -> None:
        self.has_barriers = True
        self.do("block_barrier")

    def let(self, value: Int, name: str = "v") -> Value:
        """Compute a value here, once."""
        value = value_of(value, "int32")
        if isinstance(value.node, tirx.Var | tirx.IntImm | tirx.FloatImm):
            return value
        variable = tirx.Var(name, value.kind)
        self.emit(tirx.Bind(variable, value.node))
        return Value(variable, value.kind)

    def registers(self, name: str, count: int, kind: str = "float32", fill: Operand | None = None) -> Array:
        buffer = tirx.decl_buffer((count,), kind, name, scope="local", data_alignment=8, layout=None)
        self.emit(tirx.AllocBuffer(buffer))
        array = Array(self, buffer, kind, "private")
        if fill is not None:
            with self.unrolled(count) as at:
                array[at] = fill
        return array

    @contextmanager
    def _count(self, count: Value, name: str, kind: int) -> Iterator[Value]:
        index = tirx.Var(name, count.kind)
        with self._block(lambda body: self.emit(tirx.For(index, tirx.IntImm(count.kind, 0), count.node, kind, body))):
            yield Value(index, count.kind)

    @contextmanager
    def unrolled(self, count: int) -> Iterator[Int]:
        if count == 1:
            yield 0
            return
        with self._count(position(count), UNROLLED, tirx.ForKind.UNROLLED) as index:
            yield index

    @contextmanager
    def loop(self, start: Int, stop: Int, step: int = 1) -> Iterator[Value]:
        """A stop below the start gives no turns."""
        with self._count(self.let((stop - start + (step - 1)) // step, "turns"), "turn", tirx.ForKind.SERIAL) as turn:
            yield self.let(turn * step + start, "at")
