"""From a hardware design to its Verilog and its compiled simulator."""

from __future__ import annotations

import functools
import importlib.metadata
from pathlib import Path

from ragtune.runtime.executors.fpga import arithmetic, isa
from ragtune.runtime.executors.fpga.image import Hardware
from tuner.backends.fpga import tools

_HERE = Path(__file__).parent
_FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-w", "-DVL_NO_LEGACY")
_RUNTIME = ("verilated", "verilated_threads")
# Memories lose their zeros, which nothing reads, and which would be a line of Verilog for each word.
_TO_VERILOG = (
    "read_rtlil design.il; delete t:$meminit_v2; hierarchy -check -top accelerator; proc -norom; flatten; "
    "opt -keepdc; wreduce -keepdc; opt_clean -purge; memory_collect; write_verilog -noattr accelerator.v"
)


@functools.cache
def _sources() -> list[str]:
    paths = [*sorted((_HERE / "rtl").glob("*.py")), Path(isa.__file__), Path(arithmetic.__file__)]
    return [importlib.metadata.version("amaranth"), *(path.read_text() for path in paths)]


def verilog_of(hardware: Hardware) -> str:
    def make(folder: Path) -> list[str]:
        from tuner.backends.fpga.rtl.accelerators import netlist_of

        (folder / "design.il").write_text(netlist_of(hardware))
        tools.run(["yosys", "-q", "-p", _TO_VERILOG], folder)
        return ["accelerator.v"]

    return tools.cached([hardware.digest, _TO_VERILOG, *_sources()], ["yosys"], make)["accelerator.v"].decode()


def simulator_of(verilog: str) -> bytes:
    harness = (_HERE / "harness.cpp").read_text()

    def make(folder: Path) -> list[str]:
        (folder / "accelerator.v").write_text(verilog)
        options = ["-O3", "--x-assign", "fast", "-Wno-fatal", "-Wno-lint", "-Wno-style", "--output-split", "0"]
        tools.run(["verilator", "--cc", *options, "--Mdir", ".", "accelerator.v"], folder)
        # As one file, Verilator's headers are read once.
        parts = [f'#include "{path.name}"\n' for path in sorted(folder.glob("Vaccelerator*.cpp"))]
        (folder / "all.cpp").write_text("".join(parts) + harness)
        runtime = tools.cached(["runtime", *_FLAGS], ["verilator", "g++"], _make_runtime)
        (folder / "runtime.o").write_bytes(runtime["runtime.o"])
        linking = ["-shared", "-s", "-pthread", "-Wl,--gc-sections", "-Wl,-Bsymbolic", "-o", "simulator.so"]
        tools.run([*_compiler(), "-O1", "all.cpp", "runtime.o", *linking], folder)
        return ["simulator.so"]

    return tools.cached([verilog, harness, *_FLAGS], ["verilator", "g++"], make)["simulator.so"]


def _make_runtime(folder: Path) -> list[str]:
    """Nothing in it runs in each cycle, so it is not optimised."""
    (folder / "runtime.cpp").write_text("".join(f'#include "{name}.cpp"\n' for name in _RUNTIME))
    tools.run([*_compiler(), "-O0", "-ffunction-sections", "-fdata-sections", "-c", "runtime.cpp"], folder)
    return ["runtime.o"]


def _compiler() -> list[str]:
    include = Path(tools.run(["verilator", "--getenv", "VERILATOR_ROOT"]).strip(), "include")
    return ["g++", *_FLAGS, f"-I{include}", f"-I{include / 'vltstd'}"]
