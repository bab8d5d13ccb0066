"""The builder of one kernel's source."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tuner.backends.gpu.cuda.values import Int, Operand, Shape, Value, constant, joint_shape, position, type_of

Role = tuple[str, str]
"""A role and a name, as the launch plan states them. No name of the user's reaches the source."""


@dataclass(frozen=True)
class Memory:
    """An argument in the device's memory."""

    code: Code
    name: str
    kind: str

    def load(self, *offsets: Value, mask: Value | None = None) -> Value:
        """At the sum of the offsets. What the mask excludes is not read, and gives 0."""
        pointer = self._pointer(offsets, mask)
        guard = "" if mask is None else f", {mask.text}, 0"
        return self.code.let(Value(f"tl.load({pointer.text}{guard})", self.kind, pointer.shape), "read")

    def store(self, value: Value, *offsets: Value, mask: Value | None = None) -> None:
        pointer, guard = self._pointer(offsets, mask, value), "" if mask is None else f", {mask.text}"
        self.code.emit(f"tl.store({pointer.text}, {value.cast(self.kind).text}{guard})")

    def _pointer(self, offsets: tuple[Value, ...], *others: Value | None) -> Value:
        terms = [self.name, *(each.text for each in offsets if each.literal != 0)]
        return Value(" + ".join(terms), "pointer", joint_shape(*offsets)).spread(joint_shape(*offsets, *others))


class Code:
    """Its parameters are those that were asked for while it was written."""

    def __init__(self) -> None:
        self.block = Value("tl.program_id(0)", "int32")
        self.blocks = Value("tl.num_programs(0)", "int32")
        self._parameters: dict[Role, tuple[str, str]] = {}
        self._lines: list[tuple[str, Callable[[], bool]]] = []
        self._depth, self._numbers = 1, itertools.count()
        self._wanted: Callable[[], bool] = lambda: True

    def scalar(self, role: str, name: str = "") -> Value:
        return Value(self._parameter((role, name), "tl.int32"), "int32")

    def memory(self, role: str, name: str, kind: str) -> Memory:
        return Memory(self, self._parameter((role, name), f"tl.pointer_type({type_of(kind)})"), kind)

    def _parameter(self, role: Role, annotation: str) -> str:
        return self._parameters.setdefault(role, (f"{role[0]}_{len(self._parameters)}", annotation))[0]

    def function(self, name: str) -> tuple[str, list[Role]]:
        """The definition, and its parameters in order."""
        body = "\n".join(line for line, wanted in self._lines if wanted())
        words = set(re.findall(r"\w+", body))
        used = {role: each for role, each in self._parameters.items() if each[0] in words}
        parameters = "".join(f"    {parameter}: {annotation},\n" for parameter, annotation in used.values())
        return f"@triton.jit\ndef {name}(\n{parameters}):\n{body}\n", list(used)

    def emit(self, line: str) -> None:
        self._lines.append(("    " * self._depth + line, self._wanted))

    def let(self, value: Value, name: str = "v") -> Value:
        """Compute a value here, once."""
        return value if value.literal is not None or value.text.isidentifier() else self.variable(name, value)

    def variable(self, name: str, start: Operand, shape: Shape | None = None) -> Value:
        """It stands for what it holds wherever it is used."""
        start = start if isinstance(start, Value) else constant(start)
        start = start if shape is None else start.spread(shape)
        variable = Value(f"{name}{next(self._numbers)}", start.kind, start.shape)
        self.emit(f"{variable.text} = {start.text}")
        return variable

    def assign(self, variable: Value, value: Value) -> None:
        self.emit(f"{variable.text} = {value.cast(variable.kind).spread(variable.shape).text}")

    def barrier(self) -> None:
        """After it, a block's threads see what the others have stored."""
        self.emit("tl.debug_barrier()")

    @contextmanager
    def only_if(self, wanted: Callable[[], bool]) -> Iterator[None]:
        """The lines inside are left out, unless this holds once the whole kernel is written."""
        outer, self._wanted = self._wanted, wanted
        yield
        self._wanted = outer

    @contextmanager
    def _indented(self, head: str) -> Iterator[None]:
        self.emit(head)
        self._depth += 1
        yield
        self._depth -= 1

    @contextmanager
    def when(self, test: Value | None) -> Iterator[None]:
        """With no test, always."""
        if test is None:
            yield
            return
        with self._indented(f"if {test.text}:"):
            yield

    @contextmanager
    def as_long_as(self, test: Value) -> Iterator[None]:
        with self._indented(f"while {test.text}:"):
            yield

    @contextmanager
    def loop(self, start: Int, stop: Int, step: Int = 1) -> Iterator[Value]:
        turn = Value(f"turn{next(self._numbers)}", "int32")
        ends = (each.text if each.literal is None else str(each.literal) for each in map(position, (start, stop, step)))
        with self._indented(f"for {turn.text} in range({', '.join(ends)}):"):
            yield self.variable("at", turn)  # In the interpreter, the turn itself is a Python number.
