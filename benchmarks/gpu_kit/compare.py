"""Time bundles beside PyTorch. It takes a file that lists the cells, and prints a line of JSON as each one ends."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from measure.bench.gpu.kernel import run_bench
from measure.bench.gpu.model import run_model_bench
from ragtune import Workload
from ragtune.runtime.loading import read_any_bundle
from tuner.backends import backend_of

_SECONDS = 0.1


def compare(cell: dict[str, Any], device: str, defaults: dict[str, bytes]) -> dict[str, Any]:
    path = cell["bundle"]
    workload = Workload(operator=read_any_bundle(path).manifest.to_json()["operator"], shapes=cell["shapes"])
    if "original" in cell:
        return run_model_bench(path, [cell["original"]], workload, device, _SECONDS).model_dump()
    if path not in defaults:
        backend, operator = backend_of(device), workload.operator
        target = backend.local_target(device)
        defaults[path] = backend.build(operator, backend.space(operator, target, 1).default, target, 1)
    return run_bench(Path(path).read_bytes(), defaults[path], workload, device, _SECONDS).model_dump()


def main(cells: Path, device: str) -> int:
    defaults, failures = {}, []
    for cell in json.loads(cells.read_text()):
        found = {"case": cell["case"], "lengths": cell["lengths"], "batch_size": cell["shapes"]["batch_size"]}
        try:
            found |= compare(cell, device, defaults)["contests"][0]
        except Exception as error:  # The other cells may still run.
            failures.append(found.setdefault("problem", f"{type(error).__name__}: {error}".splitlines()[0]))
        print(json.dumps(found), flush=True)
    print(*failures[:1], file=sys.stderr)
    return len(failures) > 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2]))
