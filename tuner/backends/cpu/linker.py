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

from ragtune.errors import RagtuneError
from ragtune.runtime.target import host_arch

_SOURCES = Path(__file__).parent
_EXPORTS = "{ global: ragtune_run; ragtune_pack; ragtune_stop; local: *; };"


def c_compiler(arch: str) -> list[str]:
    native = arch == host_arch()
    for command in [os.environ.get("CC", ""), "cc", "gcc", "clang"] if native else [f"{arch}-linux-gnu-gcc"]:
        words = shlex.split(command)
        if words and shutil.which(words[0]):
            return words
    if importlib.util.find_spec("ziglang"):
        return [sys.executable, "-P", "-m", "ziglang", "cc", "-target", f"{arch}-linux-gnu.2.28"]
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
        for name in ("driver", "pool"):
            built = Path(folder, f"{name}.o")
            _run([*c_compiler(arch), "-O2", "-fPIC", "-c", str(_SOURCES / f"{name}.c"), "-o", str(built)])
            objects[built.name] = built.read_bytes()
    return objects


def _run(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    if done.returncode:
        raise RagtuneError(f"{command[0]} failed: {done.stderr.strip()[-2000:]}")
