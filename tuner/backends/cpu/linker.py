"""Linking a kernel's object file with the driver and the thread pool, by the system's C compiler."""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path

from ragtune.toolchain import BROKEN_COMPILER, c_compiler, run_compiler

_SOURCES = Path(__file__).parent
_ENTRY_POINTS = ("run", "pack", "stop", "chunks", "sequence", "pool", "use_pool")
_EXPORTS = f"{{ global: {' '.join(f'ragtune_{name};' for name in _ENTRY_POINTS)} local: *; }};"


def link(kernel: Path, arch: str, *, with_driver: bool = True) -> bytes:
    """The shared library, which exports ragtune_run. It is written beside the object file."""
    exports, library = kernel.with_name("exports.map"), kernel.with_suffix(".so")
    exports.write_text(_EXPORTS)
    support = []
    if with_driver:
        for name, content in _support_objects(arch).items():
            support.append(kernel.with_name(name))
            support[-1].write_bytes(content)
    flags = ["-shared", "-s", "-pthread", f"-Wl,--version-script={exports}", "-Wl,-z,noexecstack", "-Wl,-z,defs"]
    run_compiler([*c_compiler(arch), *flags, "-o", str(library), str(kernel), *map(str, support)])
    return library.read_bytes()


@functools.cache
def _support_objects(arch: str) -> dict[str, bytes]:
    objects = {}
    with tempfile.TemporaryDirectory(prefix="ragtune-") as folder:
        for name in ("driver", "pool", "sequence"):
            built = Path(folder, f"{name}.o")
            run_compiler(
                [*c_compiler(arch), "-O2", "-fPIC", "-c", str(_SOURCES / f"{name}.c"), "-o", str(built)],
                BROKEN_COMPILER,
            )
            objects[built.name] = built.read_bytes()
    return objects
