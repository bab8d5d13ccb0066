"""The ways in which a block can multiply, as records."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ragtune.runtime.target import Target


@dataclass(frozen=True)
class MicroKernel:
    """`down` by `across` threads multiply `rows` by `depth` by `columns` together, and add to sums in float32."""

    name: str
    """Its value of the knob `arithmetic`."""
    instruction: str
    """For descriptions."""
    emitter: str
    """A subclass of `tile.BlockTile`, as "module:name", so that a search need not load the compiler."""
    runs_on: Callable[[Target], bool]
    dtype: str
    """Of the operands in shared memory."""
    rows: int
    columns: int
    depth: int
    down: int
    across: int
    operand_registers: Callable[[int, int], int]
    """For a thread that has this many rows and columns."""
    run: int | None = None
    """How many of a thread's columns lie side by side, if the instruction settles that."""
    chains: bool = False
    """Whether its sums can be the rows of another product without passing through shared memory."""


MULTIPLY_ADD = MicroKernel(
    name="float32",
    instruction="float32",
    emitter="tuner.backends.gpu.tile:ThreadTile",
    runs_on=lambda target: True,
    dtype="float32",
    rows=1,
    columns=1,
    depth=4,
    down=1,
    across=1,
    operand_registers=lambda rows, columns: 4 * (rows + columns),
)
TENSOR_CORES = MicroKernel(
    name="bfloat16",
    instruction="bfloat16 on tensor cores",
    emitter="tuner.backends.gpu.tile:TensorCoreTile",
    runs_on=lambda target: target.isa.startswith("sm_") and int(target.isa.removeprefix("sm_")) >= 80,
    dtype="bfloat16",
    rows=16,
    columns=16,
    depth=16,
    down=8,
    across=4,
    operand_registers=lambda rows, columns: 2 * rows + 8,
    run=2,
    chains=True,
)
MICRO_KERNELS = [MULTIPLY_ADD, TENSOR_CORES]
"""Fastest last. Of two with one name that a device has, the later is used."""


def micro_kernels(precision: str, target: Target) -> dict[str, MicroKernel]:
    """What the precision permits and the device has, by name."""
    permitted = ("float32", "bfloat16") if precision in ("bfloat16", "int8") else ("float32",)
    return {kernel.name: kernel for kernel in MICRO_KERNELS if kernel.dtype in permitted and kernel.runs_on(target)}
