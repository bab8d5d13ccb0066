"""`ragtune export BUNDLE --source DIR`"""

from __future__ import annotations

from pathlib import Path

from ragtune import files
from ragtune.errors import InputError
from ragtune.runtime.executors.base import get_executor
from service.cli.bundle_workload import read_kernel_bundle


def write_sources(path: str, folder: Path) -> list[str]:
    """A folder for each library that has a source, named by its device class. Returns the files' paths."""
    bundle, written = read_kernel_bundle(path, "export"), []
    for library in bundle.manifest.libraries:
        place = folder / library.target.device_class
        for name, content in get_executor(library.target.backend).source_files(bundle, library).items():
            place.mkdir(parents=True, exist_ok=True)
            written.append(str(files.write_bytes(place / name, content)))
    if not written:
        raise InputError(f"{path} has only CPU libraries, which are machine code: `ragtune explain` shows their loops")
    return written
