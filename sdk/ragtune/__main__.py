"""Where `ragtune` and `python -m ragtune` start, so that a user's db.py or service.py is not taken for ours."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

_COMMON_NAMES = ("db", "service", "tuner", "wire", "workers")
_PARENT = Path(__file__).resolve().parents[1]
_OUR_FOLDER = _PARENT.parent if _PARENT.name == "sdk" else _PARENT
"""Where the other packages are: beside this one when installed, and one level up in a checkout."""


def main() -> None:
    _drop_rival_folders()
    if importlib.util.find_spec("service") is None or importlib.util.find_spec("tuner") is None:
        sys.exit("ragtune-runtime has no command line: install the ragtune distribution in its place")
    importlib.import_module("service.cli").main(prog_name="ragtune")


def _drop_rival_folders() -> None:
    """From this process's path, and from PYTHONPATH, which its children inherit. They start with -P."""
    listed = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    if rivals := {os.path.abspath(folder) for folder in listed if _is_rival(folder)}:
        kept = (os.path.abspath(folder) for folder in listed)
        os.environ["PYTHONPATH"] = os.pathsep.join(folder for folder in kept if folder not in rivals)
        sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) not in rivals]


def _is_rival(folder: str) -> bool:
    path = Path(folder).resolve()
    return path != _OUR_FOLDER and any(PathFinder.find_spec(name, [str(path)]) for name in _COMMON_NAMES)


if __name__ == "__main__":
    if not sys.flags.safe_path and Path(sys.path[0]).resolve() != _OUR_FOLDER:
        del sys.path[0]  # the current folder, which -m put there
    main()
