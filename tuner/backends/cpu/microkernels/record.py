"""A micro-kernel is data: an instruction, its shape and types, and the packing that it wants."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal


@dataclass(frozen=True)
class Packing:
    """Operands travel in 32-bit words, each holding `depth` steps of the reduction."""

    dtype: Literal["float32", "bfloat16", "int8"]
    depth: int
    row_bias: int = 0
    """A word that is put into each of a row's by exclusive or, for an instruction that wants them unsigned."""
    short_sums: bool = False
    """The products of the same half of words 2n and 2n + 1 are added in 16 bits: a column's scale leaves room."""

    zero_points: bool = False
    """A row's bytes span its least to its largest value, and not just as far on both sides of 0.

    After an activation that halves their step. Each column's sum of bytes, times the zero point, takes it out again.
    """

    @property
    def scaled(self) -> bool:
        """Whether each row and column has a scale, and the sums are int32."""
        return self.dtype == "int8"


FLOAT32, BFLOAT16, INT8 = Packing("float32", 1), Packing("bfloat16", 2), Packing("int8", 4)


@dataclass(frozen=True)
class Instruction:
    """Adds the products of a row's word and a register of columns' words to a register of sums."""

    name: str
    """An intrinsic, such as `llvm.fmuladd`, or a function in the micro-kernel's `source`.

    `{bits}` stands for a register's width. `{lane}` stands for the lane that holds the row's word.
    """
    operands: tuple[Literal["sums", "row", "columns"], ...]
    word_type: str = "float32"
    """What the row and the columns are passed as."""
    rows: int = 1
    """With 2, it multiplies two rows by two columns over two words, and the sums are that square."""


@dataclass(frozen=True)
class MicroKernel:
    name: str
    """Its value of the knob `arithmetic`."""
    isas: tuple[str, ...]
    packing: Packing
    instruction: Instruction
    by_lane: Instruction | None = None
    """For unrolled steps: the row's word is a lane of a register, so one load serves several steps."""
    in_squares: Instruction | None = None
    """For pairs of steps. The panels are then packed two columns to a register."""
    in_pairs: Instruction | None = None
    """For pairs of steps, in less time than two of `instruction`. It takes the second's row and columns last."""
    tile_rows: int | None = None
    """The default, if it needs more spare registers than a multiply-add does."""
    extension: str | None = None
    """The flag that a CPU must have, beyond its instruction set's."""
    llvm_features: str = ""
    source: str = field(default="", repr=False)
    """LLVM IR that the instructions need. For bfloat16 it also defines `round_bfloat16(low, high)`."""

    def with_zero_points(self) -> MicroKernel:
        return replace(self, packing=replace(self.packing, zero_points=self.packing.scaled))

    def for_small_columns(self) -> MicroKernel:
        """For int8 columns that are never negative. They take the unsigned side, so the rows need no bias."""
        if not self.packing.row_bias:
            return self
        instruction = replace(self.instruction, operands=("sums", "columns", "row"))
        return replace(self, packing=INT8, instruction=instruction, in_pairs=None)
