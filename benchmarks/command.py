"""Running a job through the command line, as a user does."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ragtune import Workload

RAGTUNE = str(Path(sys.executable).with_name("ragtune"))


class Tuned(NamedTuple):
    job: dict[str, Any]
    bundle: Path
    wall_seconds: float

    @property
    def over_padding(self) -> float | None:
        """The winner's time on padded batches over its time on real ones, if the job measured that."""
        [result] = self.job["results"]
        padded = result.get("baselines", {}).get("padded")
        return padded / result["best_seconds"] if padded else None


def environment_of(home: Path) -> dict[str, str]:
    """With none of the caller's settings."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("RAGTUNE_")}
    return kept | {"RAGTUNE_HOME": str(home)}


def run_job(
    command: str, subject: str | Path, bundle: Path, home: Path, flags: Mapping[str, object], ragtune: str = RAGTUNE
) -> Tuned:
    """`ragtune tune` or `ragtune model`. A flag that is None is left out."""
    options = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    arguments, start = [ragtune, command, str(subject), f"--out={bundle}", "--json", *options], time.perf_counter()
    done = subprocess.run(arguments, env=environment_of(home), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"ragtune {command} failed:\n{done.stderr[-2000:]}")
    return Tuned(json.loads(done.stdout), bundle, time.perf_counter() - start)


def tune(workload: Workload, folder: Path, ragtune: str = RAGTUNE, /, **flags: object) -> Tuned:
    """The folder holds the bundle and the home, so a new one is a fresh install."""
    folder.mkdir(exist_ok=True)
    given = folder / "workload.json"
    given.write_text(json.dumps(workload.to_json()))
    return run_job("tune", given, folder / "tuned.ragtune", folder / "home", flags, ragtune)
