"""What a model's job found, for people to read."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ragtune import Job
from ragtune.runtime.model_bundle import open_model
from service.cli.kernel_results import phases, print_ending, result_rows
from service.cli.output import duration, print_table

_LONGEST_LABEL = 44


def print_model_job(job: Job, out: Path | None) -> None:
    print_ending(job)
    profiles = {profile.device_class: profile for profile in job.kernels()}
    for result in job.results:
        profile = profiles[result.device_class]
        check = profile.check
        print_table(
            [
                *result_rows(result, "schedules"),
                ("checked", f"against {check.reference}: error {check.error:.1e}, cosine {check.least_cosine:.6f}"),
                ("workload", job.workload_hash),
                ("time spent", phases(job)),
            ]
        )
        click.echo()
        _print_kernels(profile.kernels, profile.get("between_seconds") or 0.0, result.timing)
    if layers := next(iter(profiles.values())).calibration:
        click.echo()
        print_table([("LAYER", "INT8 ERROR ON THE SAMPLES"), *((one.layer, f"{one.error:.2%}") for one in layers)])
    _print_usage(job, out)


def _print_kernels(kernels: Sequence[Any], between: float, timing: str | None) -> None:
    total = sum(kernel.seconds for kernel in kernels) + between or 1
    rows: list[Sequence[object]] = [("KERNEL", "", "RESULT", "CALLS", "TIME", "SHARE", "DEFAULT", "TRIALS")]
    for kernel in sorted(kernels, key=lambda kernel: -kernel.seconds):
        label = kernel.label if len(kernel.label) <= _LONGEST_LABEL else f"{kernel.label[: _LONGEST_LABEL - 3]}..."
        default = duration(kernel.default_seconds, kernel.timing) if kernel.default_seconds else "-"
        trials = f"{kernel.trials_done}" + (f" (+{kernel.stored_trials} stored)" if kernel.stored_trials else "")
        times = duration(kernel.seconds, kernel.timing), f"{kernel.seconds / total:.0%}", default
        rows.append((kernel.kernel, label, kernel.shape, kernel.calls, *times, trials))
    rows.append(("", "between kernels", "", "", duration(between, timing), f"{between / total:.0%}", "", ""))
    print_table(rows)


def _print_usage(job: Job, out: Path | None) -> None:
    if out is None:
        click.echo(f"\nSave the best bundle with: ragtune best {job.workload_hash} --out model.ragtune")
    elif out.is_file():
        with open_model(out) as reader:
            text, names = reader.manifest.text, [one.name for one in reader.steps.inputs if not one.optional]
        click.echo(f"\nimport ragtune\nmodel = ragtune.load({str(out)!r})")
        if all(name.isidentifier() for name in names):
            click.echo(f"out = model({', '.join(f'{name}={name}' for name in (*names, 'offsets'))})")
        if text and (text.embedding or text.score):
            click.echo("scores = model.score(pairs)" if text.score else "vectors = model.embed(texts)")
