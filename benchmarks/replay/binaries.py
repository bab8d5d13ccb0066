"""Building the recorded schedules into a folder. It can stop at any moment and go on later."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Collection
from pathlib import Path

from benchmarks.replay.subjects import SUBJECTS, Subject
from ragtune.errors import RagtuneError
from ragtune.runtime.target import host_target
from tuner.backends import get_backend
from tuner.space import Schedule


def path_of(folder: Path, subject: Subject, schedule: Schedule) -> Path:
    """Of the bundle, which is an empty file if the compiler refused the schedule."""
    version = get_backend("cpu").generator_version
    key = [version, subject.operator, host_target().device_class, subject.threads, dict(schedule)]
    return folder / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]}.ragtune"


def build_all(folder: Path, deadline: float, names: Collection[str] = SUBJECTS) -> bool:
    """Whether every binary is there. `deadline` is by `time.monotonic`."""
    folder.mkdir(parents=True, exist_ok=True)
    for subject in (SUBJECTS[name] for name in names):
        for schedule in subject.schedules():
            path = path_of(folder, subject, schedule)
            if path.exists():
                continue
            if time.monotonic() > deadline:
                return False
            path.with_suffix(".part").write_bytes(_built(subject, schedule))
            path.with_suffix(".part").replace(path)
    return True


def _built(subject: Subject, schedule: Schedule) -> bytes:
    try:
        return get_backend("cpu").build(subject.workload.operator, schedule, host_target(), subject.threads)
    except RagtuneError:
        return b""
