"""The ways in which a block can multiply, and which of them a product may use."""

from __future__ import annotations

from dataclasses import dataclass

from ragtune.runtime.executors.gpu.device import ITEM_BYTES, generation_of
from ragtune.runtime.target import Target
from tuner.lowering.definitions import Symbols
from tuner.lowering.products import is_weights
from tuner.lowering.stages import Contraction, Operand, SoftmaxContraction
from tuner.ops.ir import Read

_FIRST_TENSOR_CORES = 80
"""Of those that Triton uses."""
_DEEPEST_INT8 = 2**31 // 127**2
Product = Contraction | SoftmaxContraction


@dataclass(frozen=True)
class Arithmetic:
    name: str
    """Its value of the knob `arithmetic`."""
    dtype: str
    """Of the operands."""
    options: str = ""
    """For `tl.dot`."""

    def __str__(self) -> str:
        return self.name if self == FLOAT32 else f"{self.name} on tensor cores"

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def least_depth(self) -> int:
        return 32 if self == INT8 else 16


FLOAT32 = Arithmetic("float32", "float32", 'input_precision="ieee"')
TF32 = Arithmetic("tf32", "float32", 'input_precision="tf32"')
BFLOAT16, FLOAT16 = Arithmetic("bfloat16", "bfloat16"), Arithmetic("float16", "float16")
INT8 = Arithmetic("int8", "int8", "out_dtype=tl.int32")


def has_tensor_cores(target: Target) -> bool:
    return generation_of(target.isa) >= _FIRST_TENSOR_CORES


def operands_of(stage: Product) -> tuple[Operand, ...]:
    return (stage.rows, stage.columns) if isinstance(stage, Contraction) else (stage.queries, stage.keys, stage.values)


def is_stored_as(dtype: str, operand: Operand, symbols: Symbols) -> bool:
    return isinstance(operand.term, Read) and symbols.tensors[operand.term.tensor].dtype == dtype


def permitted(stage: Product, symbols: Symbols, tensor_cores: bool) -> list[Arithmetic]:
    """The fastest last. A computed term may not fit float16's range, so that is for operands which are stored in it."""
    precision, found = symbols.program.precision, [FLOAT32]
    if not tensor_cores or precision == "float32":
        return found
    if precision != "float16":
        found += [TF32, BFLOAT16]
    if all(is_stored_as("float16", each, symbols) for each in operands_of(stage)):
        found.append(FLOAT16)
    has_weights = isinstance(stage, Contraction) and not stage.condition and is_weights(symbols, stage.columns)
    if precision == "int8" and has_weights and (symbols.dims[operands_of(stage)[0].depth].size or 0) <= _DEEPEST_INT8:
        found.append(INT8)
    return found


def arithmetic_of(stage: Product, wanted: str, symbols: Symbols, tensor_cores: bool) -> Arithmetic:
    """The one that is wanted, or the fastest if this stage may not use that."""
    choices = permitted(stage, symbols, tensor_cores)
    return next((each for each in choices if each.name == wanted), [each for each in choices if each != INT8][-1])
