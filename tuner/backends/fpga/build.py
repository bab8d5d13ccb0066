"""From a design to a bundle."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

from ragtune.operators import Operator
from ragtune.runtime.bundle import Bundle, digest_of, read_bundle, write_bundle
from ragtune.runtime.executors.fpga.image import Design, FpgaImage
from ragtune.runtime.manifest import Library
from ragtune.runtime.target import Target
from tuner.backends.fpga.parts import part_named
from tuner.backends.fpga.simulation import simulator_of, verilog_of
from tuner.backends.fpga.synthesis import fit, route
from tuner.backends.packaging import bundle_of
from tuner.space import Schedule


def build_bundle(
    operator: Operator, schedule: Schedule, design: Design, target: Target, generator_version: int
) -> bytes:
    verilog = verilog_of(design.hardware)
    binary = FpgaImage(design, verilog, simulator_of(verilog)).to_bytes()
    library = Library(
        digest=digest_of(binary),
        target=target,
        threads=1,
        schedule=dict(schedule),
        generator_version=generator_version,
        provenance=_clock(design),
    )
    return bundle_of(operator, library, binary)


def implement(content: bytes) -> bytes:
    """A finalist's bundle, with its resources, and on an open part its bitstream and clock. It must fit."""
    bundle = read_bundle(content)
    (library,) = bundle.manifest.libraries
    image, part = FpgaImage.from_bytes(bundle.binaries[library.digest]), part_named(library.target.isa)
    resources = fit(image.verilog, part)
    if part.nextpnr:
        bitstream, mhz = route(image.verilog, part)
        design = image.design.model_copy(update={"clock_mhz": mhz, "clock": "routed"})
        image = replace(image, design=design, bitstream=bitstream)
    binary = image.to_bytes()
    provenance = {**library.provenance, **_clock(image.design), "resources": asdict(resources)}
    library = library.model_copy(update={"digest": digest_of(binary), "provenance": provenance})
    return write_bundle(Bundle(bundle.manifest.model_copy(update={"libraries": (library,)}), {library.digest: binary}))


def _clock(design: Design) -> dict[str, Any]:
    return {"clock_mhz": design.clock_mhz, "clock": design.clock}
