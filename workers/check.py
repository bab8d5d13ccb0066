"""Check and time a bundle on this machine, for `ragtune check`: `python -P -m workers.check BUNDLE`.

It reads a workload and a thread count as JSON from standard input, and prints what it found as JSON.
"""

from __future__ import annotations

import json
import sys
from typing import Any

from ragtune import Workload
from ragtune.errors import InputError
from ragtune.runtime.bundle import Bundle, read_bundle, write_bundle
from ragtune.runtime.cpu import pick_library
from ragtune.runtime.manifest import Library
from ragtune.runtime.target import host_arch, host_flags, host_target
from tuner.backends import get_backend
from tuner.trial import Failure, Measurement
from workers.measuring import Built, Measurer, Task

_TIMINGS = 3
"""A busy machine only ever adds time, so a timing over the limit is repeated, and the best one counts."""


def examine(bundle: Bundle, task: Task, most_seconds: float | None, most_relative: float | None) -> dict[str, Any]:
    chosen = pick_library(bundle.manifest.libraries, task.threads)
    with Measurer() as measurer:
        measurer.start()
        libraries = [_verdict(measurer, task, bundle, library) for library in bundle.manifest.libraries]
        if any(library["status"] not in ("ok", "skipped") for library in libraries):
            return {"libraries": libraries}
        space = get_backend(task.target.backend).space(task.workload.operator, task.target, task.threads)
        default, ours = measurer.build(task, space.default), _alone(bundle, chosen)
        if isinstance(default, Failure) and most_relative:
            raise InputError(f"the default schedule is needed to compare with, and does not build: {default.detail}")
        timings: list[Measurement] = []
        for _ in range(_TIMINGS):
            _, (timed,) = measurer.retime(task, [ours], default.bundle if isinstance(default, Built) else ours)
            if isinstance(timed, Failure):
                libraries[bundle.manifest.libraries.index(chosen)] |= {"status": timed.status, "detail": timed.detail}
                return {"libraries": libraries}
            timings.append(timed)
            if timed.seconds <= (most_seconds or timed.seconds) and timed.relative <= (most_relative or timed.relative):
                break
    best = min(timings, key=lambda timed: timed.relative if most_relative else timed.seconds)
    default_seconds = best.control_seconds if isinstance(default, Built) else None
    return {"libraries": libraries, "seconds": best.seconds, "default_seconds": default_seconds}


def _verdict(measurer: Measurer, task: Task, bundle: Bundle, library: Library) -> dict[str, Any]:
    names = {"device_class": library.target.device_class, "threads": library.threads}
    if library.target.arch != host_arch() or not host_flags().issuperset(library.flags):
        return names | {"status": "skipped", "detail": "it does not run on this CPU"}
    found = measurer.check(task, _alone(bundle, library))
    if isinstance(found, Failure):
        return names | {"status": found.status, "detail": found.detail}
    return names | {"status": "ok", "detail": f"its largest error is {found.error:.1e} of the output's scale"}


def _alone(bundle: Bundle, library: Library) -> bytes:
    manifest = bundle.manifest.model_copy(update={"libraries": (library,), "workload": None})
    return write_bundle(Bundle(manifest, bundle.binaries))


def main() -> None:
    asked = json.load(sys.stdin)
    try:
        task = Task(Workload.parse(asked["workload"]), host_target(), asked["threads"])
        found = examine(read_bundle(sys.argv[1]), task, asked["most_seconds"], asked["most_relative"])
    except InputError as error:
        found = {"refusal": str(error)}
    print(json.dumps(found, allow_nan=False))


if __name__ == "__main__":
    main()
