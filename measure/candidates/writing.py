"""Building the candidates, and writing the folder with all that its benchmark needs."""

from __future__ import annotations

import io
import json
import random
from collections.abc import Callable, Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from ragtune import Workload, files
from ragtune.errors import InputError
from ragtune.runtime.arrays import Array
from ragtune.runtime.bundle import merge_bundles, read_bundle
from ragtune.runtime.target import Target
from tuner.backends import get_backend
from tuner.ops import program_of
from tuner.ops.ir import Program
from tuner.ops.reference import reference_rows
from tuner.ops.samples import Lengths, sample_inputs, total_bytes, with_small_tables
from tuner.space import Schedule, Space

_SHARED_KIB = {"sm_75": 64, "sm_80": 163, "sm_87": 163, "sm_90": 227, "sm_100": 227, "sm_103": 227, "sm_110": 227}
"""A block's limit, from NVIDIA's table of compute capabilities. The other architectures allow 99."""
_CARRIED = {
    "ragtune": ("errors", "limits"),
    "ragtune.runtime": ("arguments", "arrays", "memory"),
    "ragtune.runtime.executors": (),
    "ragtune.runtime.executors.gpu": ("cuda", "device", "dlpack", "plan", "runner"),
    "measure": ("check", "timing"),
    "measure.bench": (),
    "measure.bench.peers": ("torch_linear",),
    "measure.candidates": ("benchmark", "cases", "peers"),
}
_MAIN = "from measure.candidates.benchmark import main\n\nmain()\n"
_TIMED_BATCHES = 4
_EDGES = [0, 1, 15, 17, 31, 33, 63, 64, 65, 127, 129, 200, 0]
_POOL = 65_521
"""An input repeats after this many values, so that a large one takes no room. A prime, so that rows differ."""
_REFERENCE_WORK, _REFERENCE_VALUES = 2e8, 1 << 18
_MOST_BATCH_BYTES = 4 << 30


def cuda_target(architecture: str) -> Target:
    shared = _SHARED_KIB.get(architecture, 99) << 10
    return Target(
        backend="cuda", arch="cuda", isa=architecture, model="nvidia", block_threads=1024, shared_bytes=shared
    )


def write_folder(
    folder: Path,
    workload: Workload,
    target: Target,
    fixed: Mapping[str, object],
    count: int,
    seed: int,
    note: Callable[[str], None],
) -> list[dict[str, Any]]:
    """Each candidate is an ordinary bundle. The first has the default schedule, and none of the others spills."""
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty: candidates go in a new folder")
    backend, operator = get_backend("cuda"), workload.operator
    space, (cases, arrays) = backend.space(operator, target, 1).fix(fixed), _cases(workload)
    folder.mkdir(parents=True, exist_ok=True)
    written: list[dict[str, Any]] = []
    for schedule in _near_default(space, random.Random(seed), 20 * count):
        built = backend.build(operator, schedule, target, 1)
        usage = read_bundle(built).manifest.libraries[0].provenance["assembler"].values()
        if written and any(each["spilled_bytes"] for each in usage):
            continue
        name = f"{len(written):03}.ragtune"
        files.write_bytes(folder / name, merge_bundles([(built, {"checked": False})], workload.to_json()))
        written.append({"bundle": name, "schedule": dict(schedule), "registers": max(u["registers"] for u in usage)})
        note(f"{name}: {', '.join(f'{knob}={value}' for knob, value in schedule.items())}")
        if len(written) == count:
            break
    stored = io.BytesIO()
    np.savez_compressed(stored, allow_pickle=False, **arrays)
    files.write_bytes(folder / "cases.npz", stored.getvalue())
    described = {"operator": operator.model_dump(mode="json"), "tolerance": program_of(operator).tolerance}
    files.write_bytes(folder / "cases.json", json.dumps(described | {"cases": cases}, indent=1).encode())
    _carry_code(folder)
    return written


def _near_default(space: Space, rng: random.Random, walks: int) -> Iterator[Schedule]:
    """The ends of short walks from the default. Most of the whole space is far slower than the default."""
    seen = {space.default}
    yield space.default
    for _ in range(walks):
        schedule = space.default
        for _ in range(rng.randint(1, 6)):
            schedule = rng.choice(space.neighbours(schedule) or [schedule])
        if schedule not in seen:
            seen.add(schedule)
            yield schedule


def _cases(workload: Workload) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    program, sizes = program_of(workload.operator), workload.batch_sizes()
    size = program.segments or len(_EDGES)
    parts = (np.resize(_EDGES[start:], size) for start in range(0, len(_EDGES), size))
    edges = [{name: np.roll(part, shift) for shift, name in enumerate(program.offsets)} for part in parts]
    timed = workload.draw(max(sizes, key=sizes.__getitem__), _TIMED_BATCHES, 0, held_out=True)
    cases: list[dict[str, Any]] = []
    stored: dict[str, Array] = {}
    for number, lengths in enumerate([*edges, *timed]):
        shapes, arrays = _case(program if number >= len(edges) else with_small_tables(program), lengths, number)
        cases.append({"timed": number >= len(edges), "shapes": shapes})
        stored |= {f"{number}/{name}": values for name, values in arrays.items()}
    return cases, stored


def _case(program: Program, lengths: Lengths, seed: int) -> tuple[dict[str, tuple[int, ...]], dict[str, Array]]:
    if (size := total_bytes(program, lengths)) > _MOST_BATCH_BYTES:
        raise InputError(f"a batch takes {size / 2**30:,.1f} GiB, and the limit for candidates is 4 GiB")
    arrays = sample_inputs(program, lengths, seed)
    stored = {
        name: values.reshape(-1)[: None if values.dtype.kind == "i" else _POOL] for name, values in arrays.items()
    }
    arrays = {name: np.resize(stored[name], values.shape) for name, values in arrays.items()}
    rows = reference_rows(program, arrays, _REFERENCE_WORK, _EDGES)
    kept = slice(None, None, rows.values.size // _REFERENCE_VALUES + 1)
    stored = {name: values.view(np.uint16) if values.itemsize == 2 else values for name, values in stored.items()}
    expected: dict[str, Array] = {"@positions": rows.positions[kept], "@values": rows.values[kept].astype(np.float32)}
    return {name: values.shape for name, values in arrays.items()}, stored | expected


def _carry_code(folder: Path) -> None:
    """The launch code as it is, in packages that import nothing else."""
    for package, modules in _CARRIED.items():
        place = folder.joinpath(*package.split("."))
        place.mkdir()
        files.write_bytes(place / "__init__.py", b"")
        for module in modules:
            files.write_bytes(place / f"{module}.py", resources.files(package).joinpath(f"{module}.py").read_bytes())
    files.write_bytes(folder / "__main__.py", _MAIN.encode())
