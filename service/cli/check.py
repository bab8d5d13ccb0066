"""`ragtune check`"""

from __future__ import annotations

import json
import math
import subprocess
import sys
from typing import Any

import click

from ragtune import Workload
from ragtune.errors import InputError, RagtuneError
from ragtune.runtime.executors.base import get_executor
from ragtune.runtime.loading import read_any_bundle
from ragtune.runtime.manifest import Library
from ragtune.runtime.target import Target
from service.cli.backends import backend_option, device_and_threads
from service.cli.bundle_workload import bundle_options, workload_of
from service.cli.kinds import kind_of
from service.cli.options import parse_percent
from service.cli.output import duration, json_option, note, print_json, print_table

_LEEWAY = 2.0
"""A shared machine's speed varies. Where the default schedule has slowed too, up to this much is put down to that."""
_AGAINST = {
    "recorded": "the time recorded in the bundle",
    "speedup": "its recorded speed-up over the default schedule",
    "default": "the default schedule",
}


@click.command()
@bundle_options
@backend_option
@click.option("--threshold", metavar="PERCENT", default="25", callback=parse_percent, help="The slowdown allowed. [25]")
@click.option("--against", type=click.Choice(list(_AGAINST)), help="What it may not be slower than.")
@click.option("--strict", is_flag=True, help="Make no allowance for a machine that is slower than it was.")
@json_option
def check(
    bundle: str,
    threshold: float,
    against: str | None,
    strict: bool,
    threads: int | None,
    backend: str | None,
    as_json: bool,
    **shapes: Any,
) -> None:
    """Verify BUNDLE and time it again. Fail if it is wrong, or has slowed.

    It is held to its recorded time where that was measured on this device class, with these lengths and threads.
    Elsewhere it is held to the default schedule, built here and timed in turns with it. No service is needed.
    """
    opened = read_any_bundle(bundle)
    workload = workload_of(opened.manifest, **shapes)
    device, threads = device_and_threads(opened.kernels, backend, threads)
    executor = get_executor(device)
    here = executor.target(device)
    library = executor.pick(opened.kernels[0], here, threads)
    objection = _objection(library, workload, threads, None if against == "speedup" else here)
    if objection and against in ("recorded", "speedup"):
        raise InputError(f"--against {against} cannot be used, since {objection}: use --against default")
    if objection and not against:
        note(f"Comparing with the default schedule, since {objection}.")
    against = against or ("default" if objection else "recorded")

    expectation = _expectation(library, against, strict) | {"allowed": 1 + threshold / 100}
    asked = {"workload": workload.to_json(), "threads": threads, "device": device, "expectation": expectation}
    found = _examine(kind_of(workload).checker, bundle, asked)
    report: dict[str, Any] = {"timing": "emulated" if here.is_emulated else "measured"}
    report |= {"correct": "seconds" in found, "against": against, "threshold": threshold, "threads": threads}
    report |= dict.fromkeys(("seconds", "default_seconds", "expected_seconds", "slowdown")) | found
    fault = _fault(report)
    if as_json:
        print_json({"passed": not fault, **report})
    else:
        _print(report, fault)
    if fault:
        raise RagtuneError(f"{bundle} {fault}")


def _expectation(library: Library, against: str, strict: bool) -> dict[str, Any]:
    if against == "default":
        return {"relative": 1.0, "bounds": None}
    seconds = library.provenance["seconds"]
    bounds = (seconds, seconds * (1 if strict else _LEEWAY)) if against == "recorded" else None
    return {"relative": seconds / library.provenance["default_seconds"], "bounds": bounds}


def _objection(library: Library, workload: Workload, threads: int, here: Target | None) -> str | None:
    """Why the bundle's recorded times say nothing of a timing here."""
    recorded = library.provenance
    times = [recorded.get("seconds"), recorded.get("default_seconds")]
    if not all(isinstance(time, int | float) and 0 < time < math.inf for time in times):
        return "the library that runs here has no recorded time"
    if recorded.get("timing", "measured") != "measured":
        return f"its recorded time is {recorded['timing']}"
    if here and library.target.device_class != here.device_class:
        return f"it was timed on {library.target.device_class}, and this is {here.device_class}"
    if recorded.get("workload_hash") != workload.hash:
        return "it was timed on other lengths"
    return None if library.threads == threads else f"it was timed with {library.threads} threads"


def _examine(checker: str, path: str, asked: dict[str, Any]) -> dict[str, Any]:
    command = [sys.executable, "-P", "-m", checker, path]
    done = subprocess.run(command, input=json.dumps(asked), capture_output=True, text=True)
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise RagtuneError(f"the check stopped with status {done.returncode}: {last_line}")
    found: dict[str, Any] = json.loads(done.stdout)
    if "refusal" in found:
        raise (InputError if found["bad_input"] else RagtuneError)(found["refusal"])
    return found


def _name_of(library: dict[str, Any]) -> str:
    return f"kernel {library['kernel']}" if "kernel" in library else "library"


def _fault(report: dict[str, Any]) -> str | None:
    for library in report["libraries"]:
        if library["status"] not in ("ok", "skipped"):
            which = f"its {_name_of(library)} for {library['device_class']}"
            return f"is wrong: {which} gave {library['status']}: {library['detail']}"
    if report["slowdown"] > report["threshold"]:
        amounts = f"{report['slowdown']:.0f}% slower than {_AGAINST[report['against']]}"
        return f"has slowed: it is {amounts}, and the threshold is {report['threshold']:g}%"
    return None


def _print(report: dict[str, Any], fault: str | None) -> None:
    rows = [(_name_of(one), f"{one['device_class']}: {one['status']}; {one['detail']}") for one in report["libraries"]]
    if report["correct"]:
        expected, measured = (duration(report[name], report["timing"]) for name in ("expected_seconds", "seconds"))
        rows.append(("expected", f"{expected} a batch, by {_AGAINST[report['against']]}"))
        rows.append(("measured", f"{measured} a batch, {report['slowdown']:+.1f}%"))
    print_table([*rows, ("result", "failed" if fault else "passed")])
