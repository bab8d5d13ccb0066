"""An FPGA library: a zip of the design, its Verilog, its compiled simulator and, if it was routed, its bitstream."""

from __future__ import annotations

import hashlib
import io
import zipfile
import zlib
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field

from ragtune.errors import BundleError
from ragtune.limits import MAX_UNPACKED_BYTES
from ragtune.runtime.archive import write_archive
from ragtune.runtime.executors.fpga.arithmetic import Activation
from ragtune.runtime.manifest import Frozen

_Count = Annotated[int, Field(ge=1)]


class Engine(Frozen):
    """A grid of multipliers with its buffers. A buffer's line is what the grid takes in one cycle."""

    depth: _Count
    """Input channels in a cycle."""
    columns: _Count
    """Output channels in a cycle."""
    lanes: _Count
    """Results requantised in a cycle."""
    input_lines: _Count
    weight_lines: _Count
    parameter_lines: _Count
    activation: Activation | None = None
    """It has tables only if this needs them, or is None. The array's instructions choose among what it has."""


class Hardware(Frozen):
    """All that the Verilog depends on."""

    architecture: Literal["array", "dataflow"]
    engines: tuple[Engine, ...] = Field(min_length=1)
    fifo_words: int = 0
    revision: int

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()

    @property
    def identity(self) -> int:
        """What its first register reads."""
        return int(self.digest[:8], 16)

    @property
    def multipliers(self) -> int:
        return sum(engine.depth * engine.columns for engine in self.engines)


class Layer(Frozen):
    weight: str
    bias: str | None
    """Names of arguments."""
    inputs: _Count
    outputs: _Count
    activation: Activation
    padded_inputs: _Count
    padded_outputs: _Count


class Tiling(Frozen):
    """The template of the array's instructions. A call's offsets fill it in."""

    rows: _Count
    columns: _Count
    input_slots: _Count
    weight_slots: _Count
    outer: Literal["columns", "rows"]
    pack: bool


class Design(Frozen):
    hardware: Hardware
    input: str
    layers: tuple[Layer, ...] = Field(min_length=1)
    grouped: bool
    tiling: Tiling | None
    memory_latency: _Count
    """Of the simulated memory, in cycles."""
    clock_mhz: float = Field(gt=0)
    clock: Literal["assumed", "routed"]
    host: str
    """The architecture that the simulator was compiled for."""


@dataclass(frozen=True)
class FpgaImage:
    design: Design
    verilog: str
    simulator: bytes
    bitstream: bytes = b""

    def to_bytes(self) -> bytes:
        """The same image always gives the same bytes."""
        members = {
            "design.json": self.design.model_dump_json(indent=1).encode(),
            "accelerator.v": self.verilog.encode(),
            "simulator.so": self.simulator,
        }
        if self.bitstream:
            members["accelerator.bit"] = self.bitstream
        return write_archive(members, stored=members)

    @classmethod
    def from_bytes(cls, binary: bytes) -> Self:
        try:
            with zipfile.ZipFile(io.BytesIO(binary)) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                    raise ValueError("it is too large")
                design = Design.model_validate_json(archive.read("design.json"))
                bitstream = archive.read("accelerator.bit") if "accelerator.bit" in archive.namelist() else b""
                return cls(design, archive.read("accelerator.v").decode(), archive.read("simulator.so"), bitstream)
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError) as error:
            raise BundleError(f"the bundle's FPGA design cannot be read: {str(error).splitlines()[0]}") from None
