"""A kit's `__main__.py`. It needs only Python, and hands over to the module that kit.json names.

The kit's wheels are unpacked into a temporary folder: those that suit this Python, and that the machine lacks.
"""

from __future__ import annotations

import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path


def _suits(wheel: Path) -> bool:
    python, abi = wheel.stem.split("-")[-3:-1]
    return abi in ("none", "abi3") or python == f"cp{sys.version_info.major}{sys.version_info.minor}"


def _plain(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def main() -> int:
    kit = Path(__file__).resolve().parent
    installed = {_plain(each.metadata["Name"]) for each in importlib.metadata.distributions() if each.metadata["Name"]}
    with tempfile.TemporaryDirectory(prefix="ragtune-kit-") as site:
        for wheel in filter(_suits, sorted(kit.glob("wheels/*.whl"))):
            if (name := _plain(wheel.name.partition("-")[0])) not in installed:
                installed.add(name)
                with zipfile.ZipFile(wheel) as archive:
                    archive.extractall(site)
        paths = filter(None, (str(kit / "code"), site, os.environ.get("PYTHONPATH")))
        command = [sys.executable, "-P", "-m", json.loads((kit / "kit.json").read_text())["module"], str(kit)]
        return subprocess.call([*command, *sys.argv[1:]], env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)})


if __name__ == "__main__":
    sys.exit(main())
