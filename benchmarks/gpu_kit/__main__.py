"""`python -m benchmarks.gpu_kit FOLDER`: pack the kit."""

from __future__ import annotations

import argparse
import shutil
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

from benchmarks.gpu_kit.cases import LENGTHS, ON_A_GPU, REHEARSAL, drawn_lengths
from measure.kit.packing import BORROWED_PYTHON, carry_code, carry_wheels
from ragtune.errors import InputError, RagtuneError
from ragtune.lengths import read_lengths

ROOT = Path(__file__).parents[2]
MOST_BYTES = 60 << 20
_PACKAGES = ("ragtune", "db", "measure", "service", "tuner", "wire", "workers")
_LEFT_OUT = {
    *("apache-tvm", "apache-tvm-ffi", "amaranth", "psycopg"),  # CUDA and SQLite need none of these.
    *("huggingface-hub", "numpy", "onnxruntime", "safetensors", "scipy", "tokenizers"),  # The machine has these.
}
_TESTS = ("tuner/backends/gpu/cuda/test_results.py", "tuner/backends/gpu/cuda/test_schedules.py", "sdk/runtime/gpu")


def pack(folder: Path, lengths: Path | None, pythons: list[str]) -> int:
    """Returns its size."""
    if folder.exists() and any(folder.iterdir()) and not (folder / "kit.json").exists():
        raise InputError(f"{folder} is neither empty nor an earlier kit")
    for name in LENGTHS if lengths else ():
        read_lengths(lengths / f"{name}.txt")
    for part in ("code", "wheels", "tests", "lengths"):
        shutil.rmtree(folder / part, ignore_errors=True)
    (folder / "lengths").mkdir(parents=True)
    settings = {"gpu": ON_A_GPU, "rehearsal": REHEARSAL, "has_real_lengths": lengths is not None}
    carry_code(folder, _PACKAGES, "benchmarks.gpu_kit.run", settings)
    for name in LENGTHS:
        drawn = "".join(f"{length}\n" for length in drawn_lengths(name)).encode()
        (folder / "lengths" / f"{name}.txt").write_bytes((lengths / f"{name}.txt").read_bytes() if lengths else drawn)
    sources = [ROOT / "benchmarks" / "gpu_kit", ROOT / "tests" / "support", *(ROOT / "tests" / each for each in _TESTS)]
    for path in (each for source in sources for each in ([source] if source.is_file() else source.rglob("*.py"))):
        place = folder / ("code" if path.is_relative_to(ROOT / "benchmarks") else "") / path.relative_to(ROOT)
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, place)
    (folder / "code" / "benchmarks" / "__init__.py").touch()
    listed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    needed = [each for each in listed if each.name not in _LEFT_OUT and (not each.marker or each.marker.evaluate())]
    carry_wheels(folder, [*(each.name for each in needed), "redis", "pytest", "pytest-xdist"], pythons)
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_kit", description="Pack a kit for a borrowed GPU.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--lengths", type=Path, help=f"a folder with {', '.join(LENGTHS)} as .txt [drawn like them]")
    parser.add_argument("--python", action="append", help=f"the machine's Python; it repeats [{BORROWED_PYTHON}]")
    asked = parser.parse_args()
    try:
        size = pack(asked.folder, asked.lengths, asked.python or [BORROWED_PYTHON])
    except RagtuneError as error:
        sys.exit(f"Error: {error}")
    if size >= MOST_BYTES:
        sys.exit(f"Error: the kit takes {size / 2**20:.1f} MiB, and must stay under {MOST_BYTES >> 20}")
    print(f"packed {size / 2**20:.1f} MiB. On the GPU's machine: python {asked.folder}")


if __name__ == "__main__":
    main()
