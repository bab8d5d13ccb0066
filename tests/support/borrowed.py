"""A new environment with only what a borrowed GPU machine has, as links to the packages that are installed here."""

import importlib.metadata
import subprocess
import sys
import venv
from pathlib import Path

from packaging.requirements import Requirement

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def borrowed_python(folder, *names):
    venv.create(folder, symlinks=True)
    site, waiting, seen = next(folder.glob("lib/*/site-packages")), list(names), set()
    for name in waiting:
        found = importlib.metadata.distribution(name)
        if found.name not in seen:
            seen.add(found.name)
            needs = map(Requirement, found.requires or ())
            waiting += [each.name for each in needs if not each.marker or each.marker.evaluate({"extra": ""})]
            for top in {path.parts[0] for path in found.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(Path(found.locate_file(top)))
    for absent in ("tvm", "ragtune", "celery"):
        assert subprocess.run([folder / "bin/python", "-P", "-c", f"import {absent}"], capture_output=True).returncode
    return folder / "bin/python"
