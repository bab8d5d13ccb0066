"""Linking a kernel's object file with the driver and the thread pool, by the system's C compiler."""

from __future__ import annotations

import functools
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ragtune.errors import InputError, RagtuneError
from ragtune.runtime.target import host_arch

_SOURCES = Path(__file__).parent
_ENTRY_POINTS = ("run", "pack", "stop", "chunks", "sequence", "pool", "use_pool")
_EXPORTS = f"{{ global: {' '.join(f'ragtune_{name};' for name in _ENTRY_POINTS)} local: *; }};"
_BROKEN = "; it cannot compile plain C: run `apt install gcc libc6-dev`, or set CC to a compiler that works"


def c_compiler(arch: str) -> list[str]:
    """For another machine Zig comes first: it links against an old C library, so that the result loads on any board."""
    native = arch == host_arch()
    zig = [sys.executable, "-P", "-m", "ziglang", "cc", "-target", f"{arch}-linux-gnu.2.28"]
    has_zig = importlib.util.find_spec("ziglang") is not None
    for command in [os.environ.get("CC", ""), "cc", "gcc", "clang"] if native else [f"{arch}-linux-gnu-gcc"]:
        try:
            words = shlex.split(command)
        except ValueError as error:
            raise InputError(f"CC must be a command, not {command!r}: {error}") from None
        if words and shutil.which(words[0]) and (native or not has_zig):
            return words
    if has_zig:
        return zig
    package = "gcc" if native else f"gcc-{arch.replace('_', '-')}-linux-gnu"
    raise RagtuneError(f"linking a kernel needs a C compiler: run `apt install {package}` or `pip install ziglang`")


def link(kernel: Path, arch: str, *, with_driver: bool = True) -> bytes:
    """The shared library, which exports ragtune_run. It is written beside the object file."""
    exports, library = kernel.with_name("exports.map"), kernel.with_suffix(".so")
    exports.write_text(_EXPORTS)
    support = []
    for name, content in _support_objects(arch).items() if with_driver else ():
        support.append(kernel.with_name(name))
        support[-1].write_bytes(content)
    flags = ["-shared", "-s", "-pthread", f"-Wl,--version-script={exports}", "-Wl,-z,noexecstack", "-Wl,-z,defs"]
    _run([*c_compiler(arch), *flags, "-o", str(library), str(kernel), *map(str, support)])
    return library.read_bytes()


@functools.cache
def _support_objects(arch: str) -> dict[str, bytes]:
    objects = {}
    with tempfile.TemporaryDirectory(prefix="ragtune-") as folder:
        for name in ("driver", "pool", "sequence"):
            built = Path(folder, f"{name}.o")
            _run([*c_compiler(arch), "-O2", "-fPIC", "-c", str(_SOURCES / f"{name}.c"), "-o", str(built)], _BROKEN)
            objects[built.name] = built.read_bytes()
    return objects


def _run(command: list[str], advice: str = "") -> None:
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    if done.returncode:
        raise RagtuneError(f"{command[0]} failed: {done.stderr.strip()[-1500:] or f'status {done.returncode}'}{advice}")
