"""The programs that make hardware, and the cache of what they made."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from ragtune.errors import RagtuneError
from tuner.backends.fpga.parts import Part

_PACKAGES = {
    "verilator": "verilator",
    "yosys": "yosys",
    "g++": "g++",
    "nextpnr-ice40": "nextpnr-ice40",
    "icepack": "fpga-icestorm",
}
ROUTING = ("nextpnr-ice40", "icepack")
_CACHE_BYTES = 1 << 30


def require(programs: Iterable[str]) -> None:
    if missing := [program for program in programs if not shutil.which(program)]:
        packages = " ".join(_PACKAGES[program] for program in missing)
        raise RagtuneError(f"the fpga back end needs {', '.join(missing)}: run `apt install {packages}`")


def require_for(part: Part) -> None:
    require(["yosys", "verilator", "g++", *(ROUTING if part.nextpnr else ())])


def run(command: list[str], folder: Path | None = None) -> str:
    require(command[:1])
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    if done.returncode:
        raise RagtuneError(f"{command[0]} failed: {(done.stderr or done.stdout).strip()[-1500:]}")
    return done.stdout


@functools.cache
def _stamp(program: str) -> str:
    """Changes when the program is upgraded."""
    require([program])
    found = Path(shutil.which(program) or program).resolve()
    return f"{found} {found.stat().st_size} {found.stat().st_mtime_ns}"


def cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return Path(os.environ.get("RAGTUNE_HARDWARE_CACHE") or shared / "ragtune" / "hardware")


def cached(
    inputs: Iterable[str], programs: Iterable[str], make: Callable[[Path], Iterable[str]]
) -> Mapping[str, bytes]:
    """The files that `make` writes in an empty folder and names. One process makes them, and the others wait."""
    root = cache_folder()
    entry = root / hashlib.sha256("\0".join([*inputs, *map(_stamp, programs)]).encode()).hexdigest()[:32]
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock = entry.with_suffix(".lock").open("w")
    except OSError as error:
        raise RagtuneError(f"cannot keep hardware in {root}: {error.strerror}; set RAGTUNE_HARDWARE_CACHE") from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not entry.exists():
            with tempfile.TemporaryDirectory(prefix="ragtune-") as work:
                names, staged = list(make(Path(work))), entry.with_suffix(".part")
                staged.mkdir(exist_ok=True)
                for name in names:
                    shutil.copy(Path(work, name), staged)
            staged.rename(entry)
            _prune(root, entry)
        entry.touch()
        return {path.name: path.read_bytes() for path in entry.iterdir()}


def _prune(root: Path, newest: Path) -> None:
    """Past the limit, drop the entries that were used longest ago, unless another process is using them."""
    with contextlib.suppress(OSError):
        entries = sorted(
            (path for path in root.glob("?" * 32) if path.with_suffix(".lock").exists()), key=os.path.getmtime
        )
        sizes = {entry: sum(path.stat().st_size for path in entry.iterdir()) for entry in entries}
        excess = sum(sizes.values()) - _CACHE_BYTES
        for entry in entries:
            if excess > 0 and entry != newest:
                with contextlib.suppress(BlockingIOError), entry.with_suffix(".lock").open("w") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(entry.rename(entry.with_suffix(".part")))
                    excess -= sizes[entry]
