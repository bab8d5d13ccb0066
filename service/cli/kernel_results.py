"""What a kernel's job found, for people to read. A model's report begins in the same way."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ragtune import Job
from ragtune.runtime.bundle import read_bundle
from ragtune.runtime.executors.base import device_to_load
from service.cli.gains import gain_rows
from service.cli.output import duration, knobs, print_table
from service.operators import call_of
from tuner.backends import get_backend


def print_kernel_job(job: Job, out: Path | None) -> None:
    print_ending(job)
    rows = []
    for result in job.results:
        rows += [*result_rows(result, "schedule"), ("schedule", knobs(result.schedule))]
    print_table([*rows, ("workload", job.workload_hash), ("time spent", phases(job))])
    _print_usage(job, out)


def print_ending(job: Job) -> None:
    ending = "Stopped" if job.state == "cancelled" else "Tuned"
    click.echo(f"{ending} after {job.trials_done} trial{'' if job.trials_done == 1 else 's'}.")


def result_rows(result: Any, what: str) -> list[tuple[str, str]]:
    """What the user gained comes first. `what` names the default: a schedule, or a model's schedules."""
    standing = "confirmed on held-out batches" if result.confirmed else "unconfirmed: no final round timed it"
    return [
        ("device", f"{result.device_class}, {result.threads} thread{'' if result.threads == 1 else 's'}"),
        *gain_rows(result, result.best_seconds),
        ("best", f"{duration(result.best_seconds, result.timing)} a batch"),
        ("default", f"{duration(result.default_seconds, result.timing)} a batch"),
        ("speed-up", f"{result.speedup:.2f}x over the default {what} ({standing})"),
    ]


def phases(job: Job) -> str:
    """Where the job's time went, longest first. Builds that ran side by side each count in full."""
    spent = sorted(job.phases.items(), key=lambda phase: -phase[1])
    return ", ".join(f"{name} {seconds:.1f} s" for name, seconds in spent if seconds >= 0.05) or "under 0.1 s"


def _print_usage(job: Job, out: Path | None) -> None:
    if out is None:
        click.echo(f"\nSave the best bundle with: ragtune best {job.workload_hash} --out {job.operator.kind}.ragtune")
    elif out.is_file():
        manifest = read_bundle(out).manifest
        signature, device = manifest.signature, device_to_load([manifest])
        where = f", device={device!r}" if device else ""
        constants = ", ".join(f"{name}={name}" for name in signature.constants)
        names, outs = call_of(signature)
        arguments = [*(f"{name}={name}" for name in names), *([f"out={outs}"] if outs else [])]
        results = ", ".join(each.name for each in signature.outputs) + ("," if len(signature.outputs) == 1 else "")
        for library in manifest.libraries:
            if described := get_backend(library.target.backend).describe_library(library):
                click.echo(f"\n{described}")
        click.echo("\nimport ragtune")
        click.echo(f"kernel = ragtune.load({str(out)!r}{where})" + (f".bind({constants})" if constants else ""))
        click.echo(f"{results if signature.has_tuple_of_results else 'out'} = kernel({', '.join(arguments)})")
