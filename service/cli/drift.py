"""`ragtune drift`"""

from __future__ import annotations

import functools
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from ragtune import Client, Job, Workload
from ragtune.errors import InputError, JobError, RequestError
from ragtune.limits import MAX_TRIALS
from ragtune.runtime.bundle import Bundle
from ragtune.runtime.loading import read_any_bundle
from ragtune.runtime.manifest import Library, Manifest
from ragtune.runtime.model_bundle import ModelBundle
from ragtune.runtime.target import host_target
from service import lengths as distributions
from service.cli.bundle_workload import bundle_options, workload_of
from service.cli.connect import connected, server_options
from service.cli.following import follow, require_boards
from service.cli.kinds import kind_of
from service.cli.options import parse_percent
from service.cli.output import (
    check_not_an_input,
    duration,
    json_option,
    knobs,
    note,
    out_option,
    print_json,
    print_table,
)
from service.cli.signals import StopRequest
from service.embedded.stack import Stack
from tuner.backends import get_backend
from tuner.trial import TIE

_TRIALS = click.IntRange(0, MAX_TRIALS)


@dataclass(frozen=True)
class _Jobs:
    """Jobs on the new lengths, for the device and threads of the schedule in use."""

    client: Client
    stack: Stack | None
    workload: Workload
    device: str
    threads: int
    stop: StopRequest

    def start(self, **request: Any) -> Job:
        if self.stack:
            require_boards(self.client, self.stack, [self.device], self.stop)
            request["idempotency_key"] = self.stack.watch.new_key()
        return self.client.submit(self.workload, devices=self.device, threads=self.threads, **request)

    def finish(self, job: Job, what: str) -> Job:
        note(f"job {job.id}: {what}")
        follow(job, self.stack, self.stop)
        if job.state != "succeeded":
            raise (InputError if job.bad_input else JobError)(job.error or f"job {job.id} was cancelled")
        return job


@click.command()
@bundle_options
@click.option("--probe", type=_TRIALS, default=16, show_default=True, help="Trials to measure the gain; 0 skips it.")
@click.option("--retune", is_flag=True, help="Then start a job on the new lengths.")
@click.option(
    "--min-gain", metavar="PERCENT", callback=parse_percent, help="Retune only if the probe gained this much."
)
@click.option("--trials", type=_TRIALS, help="The retune's budget; 64 if not given.")
@click.option("--device", metavar="NAME", help="A board or a class; needed if several classes were tuned.")
@out_option
@server_options
@json_option
def drift(
    bundle: str,
    lengths: str | None,
    columns: Sequence[str],
    batch_size: str | None,
    probe: int,
    retune: bool,
    min_gain: float | None,
    trials: int | None,
    device: str | None,
    threads: int | None,
    out: Path | None,
    server: str | None,
    token: str | None,
    as_json: bool,
) -> None:
    """Compare --lengths with those that BUNDLE was tuned for, and measure what a retune would gain.

    BUNDLE may also be a workload's hash, for the bundle that is served.
    The gain comes from a short search on the new lengths, whose winner is then timed in turns with the schedule in use.
    """
    if lengths is None:
        raise InputError("give the lengths that the kernel sees now with --lengths FILE")
    if not retune and (out or trials is not None or min_gain is not None):
        raise InputError("--trials, --min-gain and --out belong to a retune: add --retune")
    if min_gain is not None and not probe:
        raise InputError("--min-gain needs the probe, which --probe 0 skips")
    check_not_an_input(out, lengths)
    is_hash = bool(re.fullmatch("[0-9a-fA-F]{64}", bundle)) and not Path(bundle).exists()
    stop, measures = StopRequest(), bool(probe or retune)
    with ExitStack() as cleanup:
        # Only when it is needed, so that faulty files are refused, and lengths compared, without a service.
        connect = functools.cache(lambda: cleanup.enter_context(connected(server, token, tuning=measures)))
        opened = _served(connect()[0], bundle, device, threads) if is_hash else read_any_bundle(bundle)
        manifest, kernels = opened.manifest, [kernel.manifest for kernel in opened.kernels]
        if manifest.workload is None:
            raise InputError(f"{bundle} does not say which lengths it was tuned for")
        tuned, seen = Workload.parse(manifest.workload), workload_of(manifest, lengths, columns, batch_size)
        report = {"tuned_workload_hash": tuned.hash, "workload_hash": seen.hash, **distributions.compare(tuned, seen)}
        report |= {"probe": None, "job": None}
        if not as_json:
            _print_lengths(report)
        if measures:
            client, stack = connect()
            libraries = [_library_in_use(client, kernel, device, threads) for kernel in kernels]
            in_use = libraries[0]
            jobs = _Jobs(client, stack, seen, device or in_use.target.device_class, threads or in_use.threads, stop)
            schedules = [
                _schedule_at(one, kernel, jobs.threads) for one, kernel in zip(libraries, kernels, strict=True)
            ]
            schedule = kind_of(seen).schedule_of(manifest, in_use.target.device_class, schedules)
            report["probe"] = _probe(jobs, schedule, probe) if probe else None
            if retune and (min_gain is None or report["probe"]["gain"] >= min_gain):
                report["job"] = _retune(jobs, trials, out)
    if as_json:
        print_json(report)
    else:
        print_table(_outcome(report, retune))


def _served(client: Client, workload_hash: str, device: str | None, threads: int | None) -> Bundle | ModelBundle:
    with tempfile.TemporaryDirectory(prefix="ragtune-") as folder:
        return read_any_bundle(client.download(workload_hash, Path(folder, "served.ragtune"), device, threads))


def _library_in_use(client: Client, manifest: Manifest, device: str | None, threads: int | None) -> Library:
    libraries = [library for library in manifest.libraries if not library.target.is_baseline] or manifest.libraries
    classes = sorted({library.target.device_class for library in libraries})
    if device:
        wanted = next((board.device_class for board in client.devices() if board.name == device), device)
    else:
        wanted = classes[0] if len(classes) == 1 else host_target().device_class
    if wanted not in classes:
        raise InputError(f"this bundle is not tuned for {wanted}: choose --device from {', '.join(classes)}")
    of_class = [library for library in libraries if library.target.device_class == wanted]
    return min(of_class, key=lambda library: abs(library.threads - (threads or 1)))


def _schedule_at(library: Library, manifest: Manifest, threads: int) -> dict[str, Any]:
    """Without the knobs that only its own thread count has."""
    backend = get_backend(library.target.backend)
    own, asked = (
        backend.space(manifest.operator, library.target, count).default for count in (library.threads, threads)
    )
    return {name: value for name, value in library.schedule.items() if name in asked or name not in own}


def _probe(jobs: _Jobs, schedule: dict[str, Any], trials: int) -> dict[str, Any]:
    search = jobs.finish(jobs.start(trials=trials), "a short search on the new lengths")
    try:
        # Its final round has the given schedule meet the stored best, which is now the search's winner.
        match = jobs.start(schedule=schedule)
    except RequestError as error:
        raise InputError(f"this release cannot build the schedule in use ({error}): use --probe 0 --retune") from None
    jobs.finish(match, "timing the schedule in use against their best")
    current = match.results[0]
    finals = match.finalists()
    best = min((one for one in finals if one["seconds"]), key=lambda one: one["seconds"])
    gain = current.best_seconds / best["seconds"] - 1
    is_tie = gain <= max(TIE, *(one["noise"] or 0 for one in finals))
    return {
        "trials": search.trials_done,
        "device_class": current.device_class,
        "timing": current.timing,
        "current_seconds": current.best_seconds,
        "best_seconds": best["seconds"],
        "schedule": schedule if is_tie else best["schedule"],
        "gain": 0.0 if is_tie else gain * 100,
    }


def _retune(jobs: _Jobs, trials: int | None, out: Path | None) -> Job:
    job = jobs.start(trials=trials)
    if jobs.stack or out:
        jobs.finish(job, "tuning for the new lengths")
    if out:
        job.download(out)
    return job


def _print_lengths(report: dict[str, Any]) -> None:
    rows: list[Sequence[object]] = [("", "TUNED", "SEEN", "")]
    for name, part in report["lengths"].items():
        rows.append((name, "", "", f"distance {part['distance']:.2f}{', drifted' if part['drifted'] else ''}"))
        figures = ("min", "median", "mean", "p95", "max")
        rows += [(f"  {one}", round(part["tuned"][one], 1), round(part["seen"][one], 1), "") for one in figures]
    sizes = report["batch_size"]
    rows.append(("batch size", f"{sizes['tuned']:g}", f"{sizes['seen']:g}", "drifted" if sizes["drifted"] else ""))
    print_table(rows)
    click.echo("The lengths have drifted." if report["drifted"] else "The lengths have not drifted.")


def _outcome(report: dict[str, Any], retune: bool) -> Iterator[tuple[str, str]]:
    if probe := report["probe"]:
        yield "in use", f"{duration(probe['current_seconds'], probe['timing'])} a batch, on the new lengths"
        yield "probed", f"{duration(probe['best_seconds'], probe['timing'])} a batch, after {probe['trials']} trials"
        yield "gain", f"{probe['gain']:.1f}%, by {knobs(probe['schedule'])}" if probe["gain"] else "none beyond noise"
    if job := report["job"]:
        yield "retune", f"job {job.id}: {job.state}"
        yield "workload", job.workload_hash
    elif retune:
        yield "retune", "not started: the gain is below --min-gain"
