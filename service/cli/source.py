"""`ragtune export BUNDLE --source DIR`"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from ragtune import files
from ragtune.errors import InputError
from ragtune.runtime.fpga.image import Image as FpgaImage
from ragtune.runtime.gpu.plan import Image
from service.cli.bundle_workload import read_kernel_bundle

_NAMES = {"cuda": "kernel.cu", "opencl": "kernel.cl"}


def write_sources(path: str, folder: Path) -> list[str]:
    """A folder for each GPU or FPGA library, named by its device class. Returns the files' paths."""
    bundle, written = read_kernel_bundle(path, "export"), []
    manifest = bundle.manifest
    libraries = [library for library in manifest.libraries if library.target.backend != "cpu"]
    if not libraries:
        raise InputError(f"{path} has only CPU libraries, which are machine code: `ragtune explain` shows their loops")
    for library in libraries:
        binary, place = bundle.binaries[library.digest], folder / library.target.device_class
        described = {
            "operator": manifest.operator.canonical(),
            "signature": manifest.signature.model_dump(mode="json"),
            "target": library.target.model_dump(mode="json"),
            "schedule": library.schedule,
        }
        if library.target.backend == "fpga":
            contents = _fpga_files(FpgaImage.from_bytes(binary), described | {"provenance": library.provenance})
        else:
            image = Image.from_bytes(binary)
            launch = json.dumps(described | asdict(image.plan), indent=1)
            contents = {_NAMES[library.target.backend]: image.source.encode(), "launch.json": launch.encode()}
        place.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            files.write_bytes(place / name, content)
            written.append(str(place / name))
    return written


def _fpga_files(image: FpgaImage, described: Mapping[str, object]) -> dict[str, bytes]:
    design = json.dumps({**described, **image.design.model_dump(mode="json")}, indent=1)
    contents = {"accelerator.v": image.verilog.encode(), "design.json": design.encode()}
    return contents | ({"accelerator.bit": image.bitstream} if image.bitstream else {})
