"""Whether a design fits its part, by Yosys; and on an open part its bitstream and clock rate, by nextpnr."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path

from ragtune.errors import RagtuneError
from tuner.backends.fpga import tools
from tuner.backends.fpga.parts import Part, Resources

_COSTS: dict[str, dict[str, float]] = {
    "luts": {
        r"LUT[1-6]|SB_LUT4|INV|SRL16E|SRLC32E|RAM(32|64)X1S": 1,
        r"RAM(32|64)X1D|RAM128X1S": 2,
        r"RAM(32|64)M|RAM128X1D|RAM256X1S": 4,
        r"RAM32M16|RAM64M8|RAM256X1D|RAM512X1S|RAM32X16DR8|RAM64X8SW": 8,
    },
    "flip_flops": {r"FD[RSCP]E|SB_DFF\w*": 1},
    "dsps": {r"DSP48E[12]": 1},
    "block_rams": {r"RAMB36E[12]|SB_RAM40_4K\w*": 1, r"RAMB18E[12]": 0.5},
}
"""What each kind of cell takes."""


def _script(part: Part, top: str) -> str:
    if part.family == "ice40":
        return f"synth_ice40 -top {top}"
    return f"synth_xilinx -family {part.family} -top {top} -flatten -noiopad -noclkbuf"


def synthesise(verilog: str, part: Part) -> Resources:
    script = f"read_verilog accelerator.v; {_script(part, 'accelerator')}; tee -q -o cells.txt stat"

    def make(folder: Path) -> list[str]:
        (folder / "accelerator.v").write_text(verilog)
        tools.run(["yosys", "-q", "-p", script], folder)
        return ["cells.txt"]

    report = tools.cached([verilog, script], ["yosys"], make)["cells.txt"].decode()
    # Yosys has printed the count on either side of the name.
    cells = re.findall(r"^ +([A-Z]\w+) +(\d+)$", report, re.M)
    cells += [pair[::-1] for pair in re.findall(r"^ +(\d+) +([A-Z]\w+)$", report, re.M)]
    luts, flip_flops, dsps, block_rams = (
        sum(cost * int(count) for kinds, cost in costs.items() for name, count in cells if re.fullmatch(kinds, name))
        for costs in _COSTS.values()
    )
    if not luts:
        raise RagtuneError(f"this Yosys reports no LUTs in a form that is known here: {report[-500:]}")
    return Resources(int(luts), int(flip_flops), int(dsps), float(block_rams))


def fit(verilog: str, part: Part) -> Resources:
    used = synthesise(verilog, part)
    if over := used.beyond(part.room):
        raise RagtuneError(f"it does not fit the {part.name}: by Yosys it needs {over}")
    return used


def route(verilog: str, part: Part) -> tuple[bytes, float]:
    """The bitstream, and the clock rate in MHz that its timing allows."""
    source, script = verilog + _shell(verilog), f"read_verilog design.v; {_script(part, 'shell')} -json design.json"
    placing = ["nextpnr-ice40", *part.nextpnr, "--json", "design.json", "--asc", "design.asc", "--seed", "1"]
    placing += ["--freq", str(part.assumed_mhz), "--timing-allow-fail", "--report", "report.json", "--quiet"]

    def make(folder: Path) -> list[str]:
        (folder / "design.v").write_text(source)
        tools.run(["yosys", "-q", "-p", script], folder)
        tools.run(placing, folder)
        tools.run(["icepack", "design.asc", "design.bit"], folder)
        return ["design.bit", "report.json"]

    made = tools.cached([source, script, *placing], ["yosys", *tools.ROUTING], make)
    mhz = min(clock["achieved"] for clock in json.loads(made["report.json"])["fmax"].values())
    return made["design.bit"], math.floor(10 * mhz) / 10


def _shell(verilog: str) -> str:
    """The buses have more wires than a package has pins, so they end in two shift registers."""
    wires, widths = [".aclk(clock)"], {"input": 0, "output": 0}
    for side, top, name in re.findall(r"^  (input|output) (?:\[(\d+):0\] )?(\w+);$", verilog, re.M):
        if name != "aclk":
            wires.append(f".{name}({side}s[{widths[side]} +: {int(top or 0) + 1}])")
            widths[side] += int(top or 0) + 1
    return f"""
module shell(input clock, input serial_in, input capture, output serial_out);
  reg [{widths["input"] - 1}:0] inputs;
  wire [{widths["output"] - 1}:0] outputs;
  reg [{widths["output"] - 1}:0] captured;
  accelerator core({", ".join(wires)});
  always @(posedge clock) begin
    inputs <= (inputs << 1) | serial_in;
    captured <= capture ? outputs : captured >> 1;
  end
  assign serial_out = captured[0];
endmodule
"""
