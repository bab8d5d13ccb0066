"""Filling a kit's folder with ragtune's own code, and with wheels of what that needs."""

from __future__ import annotations

import importlib.metadata
import json
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from ragtune import files
from ragtune.errors import RagtuneError

BORROWED_PYTHON = "3.12"
_TOO_LARGE = ("numpy", "scipy")
_GLIBC = range(17, 29)
_DOWNLOAD_SECONDS = 300


def carry_code(folder: Path, packages: Iterable[str], module: str, settings: Mapping[str, Any]) -> None:
    """`python FOLDER` will run the module, with the folder as its first argument. kit.json has the settings."""
    for package in packages:
        source = str(resources.files(package))
        shutil.copytree(source, folder / "code" / package, ignore=shutil.ignore_patterns("__pycache__"))
    files.write_bytes(folder / "__main__.py", resources.files(__package__).joinpath("start.py").read_bytes())
    files.write_bytes(folder / "kit.json", json.dumps({"module": module, **settings}, indent=1).encode())


def carry_wheels(folder: Path, names: Sequence[str], pythons: Iterable[str]) -> None:
    """For x86-64 Linux, in the versions that are installed here, with whatever they need but NumPy and SciPy."""
    wanted = [f"{name}=={importlib.metadata.version(name)}" for name in names]
    platforms = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in _GLIBC)]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--retries=1"]
    command += [f"--dest={folder / 'wheels'}", *(f"--platform={each}" for each in platforms), *wanted]
    for python in pythons:
        try:
            done = subprocess.run(
                [*command, f"--python-version={python}"], capture_output=True, text=True, timeout=_DOWNLOAD_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise RagtuneError(f"pip could not fetch the wheels in {_DOWNLOAD_SECONDS} s") from None
        if done.returncode:
            last_line = done.stderr.strip().rpartition("\n")[2]
            raise RagtuneError(f"pip could not fetch the wheels for Python {python}: {last_line}")
    for wheel in (each for name in _TOO_LARGE for each in folder.glob(f"wheels/{name}-*.whl")):
        wheel.unlink()


def usual_pythons() -> list[str]:
    return sorted({BORROWED_PYTHON, f"{sys.version_info.major}.{sys.version_info.minor}"})
