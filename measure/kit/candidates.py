"""A kit of CUDA candidates: bundles that are built ahead, and the code that checks and times them on a GPU."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from measure.kit.packing import carry_code, carry_wheels
from ragtune import Workload, files
from ragtune.errors import InputError, RagtuneError
from ragtune.runtime.bundle import merge_bundles, read_bundle
from ragtune.runtime.target import Target
from tuner.backends import get_backend
from tuner.space import Schedule, Space

_PACKAGES = ("ragtune", "measure", "tuner", "wire", "workers")
NEEDS = ("ml_dtypes", "psutil", "pydantic", "threadpoolctl")
"""Of the check and the timer, beside NumPy, SciPy and CuPy."""


def write_candidates(
    folder: Path,
    workload: Workload,
    target: Target,
    fixed: Mapping[str, object],
    count: int,
    seed: int,
    pythons: Sequence[str],
    note: Callable[[str], None],
) -> list[dict[str, Any]]:
    """Each candidate is an ordinary bundle. The first has the default schedule, and none of the others spills."""
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty: candidates go in a new folder")
    backend, operator = get_backend(target.backend), workload.operator
    space = backend.space(operator, target, 1).fix(fixed)
    backend.require_compiler()
    folder.mkdir(parents=True, exist_ok=True)
    written: list[dict[str, Any]] = []
    for schedule in _near_default(space, random.Random(seed), 20 * count):
        try:
            built = backend.build(operator, schedule, target, 1)
        except RagtuneError:
            if not written:
                raise
            continue
        usage = read_bundle(built).manifest.libraries[0].provenance["assembler"].values()
        if written and any(each["spilled_bytes"] for each in usage):
            continue
        name = f"{len(written):03}.ragtune"
        files.write_bytes(folder / name, merge_bundles([(built, {"checked": False})], workload.to_json()))
        written.append({"bundle": name, "schedule": dict(schedule), "registers": max(u["registers"] for u in usage)})
        note(f"{name}: {', '.join(f'{knob}={value}' for knob, value in schedule.items())}")
        if len(written) == count:
            break
    carry_code(folder, _PACKAGES, "workers.candidates", {"workload": workload.to_json()})
    try:
        carry_wheels(folder, NEEDS, pythons)
    except RagtuneError as error:
        note(f"{error}. The GPU's machine must have these itself: {', '.join(NEEDS)}")
    return written


def _near_default(space: Space, rng: random.Random, walks: int) -> Iterator[Schedule]:
    """The ends of short walks from the default. Most of the whole space is far slower than the default."""
    seen = {space.code_key(space.default)}
    yield space.default
    for _ in range(walks):
        schedule = space.default
        for _ in range(rng.randint(1, 6)):
            schedule = rng.choice(space.neighbours(schedule) or [schedule])
        if space.code_key(schedule) not in seen:
            seen.add(space.code_key(schedule))
            yield schedule
