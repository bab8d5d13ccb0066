"""What differs between CUDA and OpenCL. A header for each gives both the same names for the kernels to call."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from ragtune.runtime.target import Target
from tuner.backends.gpu import nvrtc

UNROLLED = "u"
"""The name of every index whose loop must be unrolled, for the arrays that it indexes to stay in registers."""


@dataclass(frozen=True)
class Compiled:
    source: str
    binary: bytes = b""
    provenance: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SourceDialect:
    header: str
    """A file beside this one."""
    tvm_target: Callable[[Target], dict[str, str]]
    shared_scope: str
    """TVM's name for the memory that a block shares."""
    kernel_start: str
    """The first word of a kernel's definition, in the text that TVM prints."""
    finish: Callable[[str, Target], Compiled]
    """From the whole source to what a bundle holds."""
    closing_barrier: bool
    """Whether a piece that has barriers must end with one.

    Otherwise PoCL takes a branch near the end for the test that the block has a piece, and so sends all of the block's
    threads the way that the first one went.
    """


def _assemble(source: str, target: Target) -> Compiled:
    """The assembler spills a few registers to fit in one more block, unless it is told that one block will do."""
    cubin, usage = nvrtc.compile_cuda(source, target.isa)
    if spilling := "|".join(name for name, each in usage.items() if each.spilled_bytes):
        source = re.sub(rf"(__launch_bounds__\(\d+)(\) (?:{spilling})\()", r"\1, 1\2", source)
        cubin, usage = nvrtc.compile_cuda(source, target.isa)
    return Compiled(source, cubin, {"assembler": {name: asdict(each) for name, each in usage.items()}})


def _mark_unrolled_loops(source: str, target: Target) -> Compiled:
    """TVM marks them only in CUDA. The driver compiles the source when it is loaded."""
    if target.isa == "opencl-cpu":
        return Compiled(source)
    loop = rf"^( *)(for \(int {UNROLLED}(_\d+)? )"
    return Compiled(re.sub(loop, r"\1#pragma unroll\n\1\2", source, flags=re.MULTILINE))


CUDA = SourceDialect(
    header="cuda.h",
    tvm_target=lambda target: {"kind": "cuda", "arch": target.isa},
    shared_scope="shared.dyn",
    kernel_start='extern "C"',
    finish=_assemble,
    closing_barrier=False,
)
OPENCL = SourceDialect(
    header="opencl.h",
    tvm_target=lambda target: {"kind": "opencl"},
    shared_scope="shared",
    kernel_start="__kernel",
    finish=_mark_unrolled_loops,
    closing_barrier=True,
)
