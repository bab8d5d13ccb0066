"""A segment's memory, as a thread addresses it."""

from __future__ import annotations

from collections.abc import Sequence

from tuner.backends.codegen.storage import stored_kind
from tuner.backends.codegen.tir import Int, Value
from tuner.backends.gpu.opencl.builder import DIALECT, Array, Code
from tuner.backends.gpu.opencl.nodes import Plan
from tuner.backends.gpu.segment import DeviceSegment


def table_entry(code: Code, row: int, at: Int) -> tuple[Array, Value]:
    """Where `Segment.table` reads."""
    return code.memory("tables", "", "int64"), (code.scalar("segments") + 1) * row + at


class Segment(DeviceSegment[Value]):
    code: Code

    def __init__(self, code: Code, plan: Plan, number: Value | None) -> None:
        super().__init__(code, DIALECT, plan, number)

    def scalar(self, role: str, name: str = "") -> Value:
        return self.code.scalar(role, name)

    def entry(self, role: str, name: str, kind: str, at: Value) -> Value:
        return self.code.memory(role, name, kind)[at]

    def element(self, name: str, subscripts: Sequence[Value]) -> tuple[Array, Value]:
        """The memory and the place in it, unchecked. Indices may be int32 or int64, so it is their low word's."""
        code, at, dtype = self.code, self.views[name].at(subscripts), self.storage.dtype(name)
        if self.symbols.tensors[name].index_into:
            return code.memory("tensor", name, "int32"), at * code.scalar("step", name).cast("int64")
        role = "tensor" if self.symbols.is_argument(name) else "scratch"
        # OpenCL has no type for float16 without an extension.
        return code.memory(role, name, "uint16" if dtype == "float16" else stored_kind(dtype)), at
