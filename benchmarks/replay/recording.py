"""A recording: a workload's schedules and their times. It holds no features, so those can change without it."""

from __future__ import annotations

import gzip
import json
import statistics
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.replay.binaries import path_of
from benchmarks.replay.subjects import SUBJECTS
from benchmarks.replay.sweeps import visits_of
from ragtune import RagtuneError, Workload
from ragtune.runtime.target import Target, host_target
from tuner.backends import get_backend
from tuner.costmodel import Examples, Features, beside_default
from tuner.search import features_of
from tuner.space import Schedule, Space
from tuner.trial import Failure, Measurement, Outcome, Rates

RECORDINGS = Path(__file__).parent / "recordings"
"""It has a folder for each instruction set."""
_KEPT_VISITS = 4
RECORD_AGAIN = "`python -m benchmarks.replay record FOLDER` records it again"


@dataclass(frozen=True)
class Recording:
    name: str
    isa: str
    workload: Workload
    space: Space
    generator_version: int
    seconds: float
    """The default schedule's, for a batch."""
    features: Features
    times: dict[Schedule, float]
    """Over the default's, which is first: the median of all its visits. A failure's is infinite."""
    visits: dict[Schedule, list[float] | str]
    """A few short timings, each noisier than a trial, or how it failed."""

    def outcome(self, schedule: Schedule, seed: int) -> Outcome:
        """What a search sees."""
        visits = self.visits[schedule]
        if isinstance(visits, str):
            return Failure(visits, "as recorded")
        relative = visits[zlib.crc32(f"{seed}/{visits}".encode()) * len(visits) >> 32]
        return Measurement(relative * self.seconds, relative)

    def examples(self) -> Examples:
        default = self.features(next(iter(self.times)))
        rows = [beside_default(self.features(schedule), default) for schedule in self.times]
        return Examples(self.workload.hash, f"{self.name} on {self.isa}", rows, 1 / np.array(list(self.times.values())))


def read(name: str, folder: Path) -> Recording:
    """Raises RagtuneError if today's space cannot stand for it. That of another generator is the caller's to tell."""
    stored = json.loads(gzip.decompress((folder / f"{name}.json.gz").read_bytes()))
    workload, target = Workload.parse(stored["workload"]), Target(**stored["target"])
    rows = {Schedule(dict(zip(stored["knobs"], values, strict=True))): rest for values, *rest in stored["trials"]}
    space = get_backend("cpu").space(workload.operator, target, stored["threads"])
    default = next(iter(rows))
    # The space as it was recorded. A schedule that lacks a later knob gives the code that it gave without it.
    knobs = tuple(replace(knob, default=default[knob.name]) for knob in space.knobs if knob.name in default)
    space = replace(space, knobs=knobs, algorithm=tuple(name for name in space.algorithm if name in default))
    if difference := _difference(list(rows), space):
        raise RagtuneError(f"the recording {name} is of another space, as {difference}: {RECORD_AGAIN}")
    return Recording(
        name,
        target.isa,
        workload,
        space,
        stored["generator_version"],
        stored["seconds"],
        features_of(workload, target, stored["threads"], Rates(**stored["rates"])),
        {schedule: time or np.inf for schedule, (time, _) in rows.items()},
        {schedule: visits for schedule, (_, visits) in rows.items()},
    )


def _difference(recorded: Sequence[Schedule], space: Space) -> str | None:
    if changes := [f"{knob} is gone" for knob in recorded[0] if knob not in space.default]:
        return "the knob " + " and the knob ".join(changes)
    illegal = sum(schedule not in space for schedule in recorded)
    return f"{illegal} of its schedules are no longer legal" if illegal else None


def write(name: str, work: Path, rates: Rates, folder: Path) -> None:
    """From the binaries and the timings in the `work` folder."""
    subject, timed = SUBJECTS[name], visits_of(work, name)
    paths = {schedule: path_of(work, subject, schedule) for schedule in subject.schedules()}
    default = next(iter(paths))
    visits = {schedule: timed[path.stem] if schedule != default else [1.0] for schedule, path in paths.items()}
    stored = {
        "workload": subject.workload.to_json(),
        "target": host_target().model_dump(),
        "threads": subject.threads,
        "generator_version": get_backend("cpu").generator_version,
        "rates": asdict(rates),
        "seconds": statistics.median(timed["seconds"]),
        "knobs": list(default),
        "trials": [
            [list(schedule.values()), round(statistics.median(each), 4), each[:_KEPT_VISITS]]
            if isinstance(each, list)
            else [list(schedule.values()), None, each]
            for schedule, each in visits.items()
        ],
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(stored).encode(), mtime=0))
