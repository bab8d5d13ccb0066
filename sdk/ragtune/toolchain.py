"""Finding and running the system's C compiler."""

from __future__ import annotations

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from ragtune.errors import InputError, RagtuneError
from ragtune.runtime.target import host_arch

BROKEN_COMPILER = "; it cannot compile plain C: run `apt install gcc libc6-dev`, or set CC to a compiler that works"
"""The advice for a failure on a source file of our own."""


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


def run_compiler(command: list[str], advice: str = "", folder: Path | None = None) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    if done.returncode:
        raise RagtuneError(f"{command[0]} failed: {done.stderr.strip()[-1500:] or f'status {done.returncode}'}{advice}")
