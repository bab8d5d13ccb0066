"""Check and time a bundle on this machine, for `ragtune check`: `python -P -m workers.check BUNDLE`.

It reads a workload, threads, a device and an `Expectation` as JSON from standard input, and prints its findings.
"""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ragtune import Workload
from ragtune.errors import InputError, RagtuneError
from ragtune.runtime.bundle import Bundle, read_bundle, write_bundle
from ragtune.runtime.executors.base import get_executor
from ragtune.runtime.manifest import Library
from tuner.backends import get_backend
from tuner.trial import Failure, Measurement, Outcome
from workers.measuring import Measurer, Task

_TIMINGS = 3
"""A busy machine only ever adds time, so a timing over the limit is repeated, and the best one counts."""


@dataclass(frozen=True)
class Expectation:
    relative: float
    """Of the default schedule's time here."""
    bounds: tuple[float, float] | None
    """The expected time stays between these, however the default schedule fares."""
    allowed: float
    """How many times the expected time still passes."""

    def seconds(self, default_seconds: float) -> float:
        low, high = self.bounds or (0.0, math.inf)
        return min(max(self.relative * default_seconds, low), high)


def examine(path: str, task: Task, expected: Expectation) -> dict[str, Any]:
    bundle = read_bundle(path)
    chosen = get_executor(task.runs_on).pick(bundle, task.target, task.threads)
    with Measurer() as measurer:
        measurer.start(task.target.backend)
        libraries = [checked(measurer, task, bundle, library) for library in bundle.manifest.libraries]
        if not all(map(has_passed, libraries)):
            return {"libraries": libraries}
        default, ours = default_bundle(measurer, task), alone(bundle, chosen)
        found = best_timing(lambda: measurer.retime(task, [ours], default)[1][0], expected)
    if isinstance(found, Failure):
        libraries[bundle.manifest.libraries.index(chosen)] |= {"status": found.status, "detail": found.detail}
        return {"libraries": libraries}
    return {"libraries": libraries, **found}


def default_bundle(measurer: Measurer, task: Task) -> bytes:
    space = get_backend(task.target.backend).space(task.workload.operator, task.target, task.threads)
    default = measurer.build(task, space.default)
    if isinstance(default, Failure):
        raise RagtuneError(f"the default schedule, which is timed beside it, does not build: {default.detail}")
    return default.bundle


def best_timing(time: Callable[[], Outcome], expected: Expectation) -> dict[str, float] | Failure:
    timings: dict[float, Measurement] = {}
    for _ in range(_TIMINGS):
        if isinstance(timed := time(), Failure):
            return timed
        timings[timed.seconds / expected.seconds(timed.control_seconds)] = timed
        if min(timings) <= expected.allowed:
            break
    ratio, best = min(timings), timings[min(timings)]
    times = {"seconds": best.seconds, "default_seconds": best.control_seconds, "expected_seconds": best.seconds / ratio}
    return times | {"slowdown": (ratio - 1) * 100}


def has_passed(library: dict[str, Any]) -> bool:
    return library["status"] in ("ok", "skipped")


def checked(measurer: Measurer, task: Task, bundle: Bundle, library: Library) -> dict[str, Any]:
    names = {"device_class": library.target.device_class, "threads": library.threads}
    if not get_executor(task.runs_on).runs(bundle, library, task.target):
        kind = get_backend(task.target.backend).device_kind
        return names | {"status": "skipped", "detail": f"it does not run on this {kind}"}
    found = measurer.check(task, alone(bundle, library))
    if isinstance(found, Failure):
        return names | {"status": found.status, "detail": found.detail}
    return names | {"status": "ok", "detail": f"its largest error is {found.error:.1e} of the output's scale"}


def alone(bundle: Bundle, library: Library) -> bytes:
    manifest = bundle.manifest.model_copy(update={"libraries": (library,), "workload": None})
    return write_bundle(Bundle(manifest, bundle.binaries))


def main(examine: Callable[[str, Task, Expectation], dict[str, Any]]) -> None:
    asked = json.load(sys.stdin)
    try:
        device = asked["device"]
        task = Task(Workload.parse(asked["workload"]), get_executor(device).target(device), asked["threads"], device)
        found = examine(sys.argv[1], task, Expectation(**asked["expectation"]))
    except RagtuneError as error:
        found = {"refusal": str(error), "bad_input": isinstance(error, InputError)}
    print(json.dumps(found, allow_nan=False))


if __name__ == "__main__":
    main(examine)
