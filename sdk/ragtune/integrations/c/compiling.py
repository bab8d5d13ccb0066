"""Building libragtune_bundle.so from the runtime's C files, a bundle's table and its own libraries."""

from __future__ import annotations

import functools
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ragtune.integrations.c.folders import LIBRARY
from ragtune.toolchain import BROKEN_COMPILER, c_compiler, run_compiler

SOURCES = Path(__file__).absolute().parent
_COMPILE = ["-std=gnu11", "-D_GNU_SOURCE", "-O2", "-ftree-vectorize", "-fPIC", "-fvisibility=hidden"]
# With -Bsymbolic its calls to itself stay its own, when a process holds the libraries of two bundles.
_LINK = ["-shared", "-s", f"-Wl,-soname,{LIBRARY}", "-Wl,-Bsymbolic", "-Wl,-z,noexecstack", "-Wl,--as-needed"]
# Before glibc 2.34, these parts of the C library were files of their own.
_C_LIBRARY = ["-pthread", "-ldl"]


def compile_library(table: str, binaries: Mapping[str, bytes], arch: str) -> bytes:
    """`table` is C that includes each of the binaries as a file, by its key."""
    program, *options = c_compiler(arch)
    compiler = (str(Path(shutil.which(program) or program).absolute()), *options)  # It is run in another folder.
    objects = _runtime_objects(compiler)
    with tempfile.TemporaryDirectory(prefix="ragtune-") as name:
        folder = Path(name)
        for file, content in {**binaries, **objects, "table.c": table.encode()}.items():
            (folder / file).write_bytes(content)
        shutil.copy(SOURCES / "table.h", folder)
        run_compiler([*compiler, *_COMPILE, *_LINK, "-o", LIBRARY, "table.c", *objects, *_C_LIBRARY], folder=folder)
        return (folder / LIBRARY).read_bytes()


@functools.cache
def _runtime_objects(compiler: tuple[str, ...]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="ragtune-") as name:
        run_compiler([*compiler, *_COMPILE, "-c", *map(str, sorted(SOURCES.glob("*.c")))], BROKEN_COMPILER, Path(name))
        return {path.name: path.read_bytes() for path in sorted(Path(name).glob("*.o"))}
