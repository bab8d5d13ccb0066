"""What a model's job found, for people to read."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from ragtune import Job
from ragtune.runtime.executors.base import device_to_load
from ragtune.runtime.model_bundle import open_model
from service.cli.kernel_results import phases, print_ending, result_rows
from service.cli.output import duration, knobs, print_table

_LONGEST_LABEL = 44
_NUMBER = re.compile(r"(?<![^._/])\d+(?=[._/])")
"""A block's, as in `encoder.layer.3.output`."""
_TEXT_CALLS = {
    "embed": "vectors = model.embed(texts)",
    "score": "scores = model.score(pairs)",
    "classify": "labels = model.classify(texts)",
    "tag": "entities = model.tag(texts)",
    "embed_sparse": "weights = model.embed_sparse(texts)",
    "embed_tokens": "vectors = model.embed_tokens(texts)",
}


def print_model_job(job: Job, out: Path | None) -> None:
    print_ending(job)
    profiles = {profile.device_class: profile for profile in job.kernels()}
    for result in job.results:
        profile = profiles[result.device_class]
        check = profile.check
        worst = f"error {check.error:.1e}, cosine {check.least_cosine:.6f} in the worst row of any output"
        print_table(
            [
                *result_rows(result, "schedules"),
                ("checked", f"against {check.reference}: {worst}"),
                *_quality_rows(job),
                *_model_knob_rows(result.schedule),
                ("workload", job.workload_hash),
                ("time spent", phases(job)),
            ]
        )
        click.echo()
        _print_kernels(profile.kernels, profile.get("between_seconds") or 0.0, result.timing)
    if job.operator.get("quality"):
        _print_frontier(job.frontier, job.quality.metric or "quality")
        _print_layers(job.layers)
    elif layers := next(iter(profiles.values())).calibration:
        click.echo()
        print_table([("LAYER", "INT8 ERROR ON THE SAMPLES"), *((one.layer, f"{one.error:.2%}") for one in layers)])
    _print_usage(job, out)


def _quality_rows(job: Job) -> list[tuple[str, str]]:
    """A job in one precision has a measured quality too, if it was given texts."""
    if not job.get("quality") or job.quality.measured is None:
        return []
    quality = job.quality
    found = f"{quality.metric} to float32 of {_closeness(quality.measured)} on {quality.held_out:,} held-out texts"
    rows = [("quality", found if quality.asked is None else f"{found}; {quality.asked} was asked")]
    if quality.top10_overlap is not None:
        rows.append(("rankings", f"{quality.top10_overlap:.1%} of float32's top 10 stay in the top 10"))
    return rows


def _model_knob_rows(schedule: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Those of the whole model. A kernel's or a layer's has a dot in its name."""
    whole = {name: value for name, value in schedule.items() if "." not in name}
    return [("schedule", knobs(whole))] if whole else []


def _closeness(value: float) -> str:
    return f"{value:.6f}"


def _print_frontier(plans: Sequence[Any], metric: str) -> None:
    if not plans:
        return
    slowest = max(plan.seconds for plan in plans)
    rows: list[Sequence[object]] = [("PLAN", "TIME", "SPEED", metric.upper(), "")]
    for plan in sorted(plans, key=lambda plan: -plan.seconds):
        figures = duration(plan.seconds), f"{slowest / plan.seconds:.2f}x", _closeness(plan.quality)
        rows.append((plan.name, *figures, "chosen" if plan.chosen else ""))
    click.echo()
    print_table(rows)


def _print_layers(layers: Sequence[Any]) -> None:
    """Layers whose names differ only in their block's number share a row, if they share a precision."""
    blocks: dict[str, dict[str, list[int]]] = {}
    for one in layers:
        number = _NUMBER.search(one.layer)
        choice = one.precision + ("" if one.smoothing is None else ", smoothed")
        numbers = blocks.setdefault(_NUMBER.sub("*", one.layer, count=1), {}).setdefault(choice, [])
        numbers += [int(number[0])] if number else []
    rows = [
        (name, choice, _ranges(numbers)) for name, by_choice in blocks.items() for choice, numbers in by_choice.items()
    ]
    if rows:
        click.echo()
        print_table([("LAYER", "PRECISION", "WHERE * IS"), *rows])


def _ranges(numbers: Sequence[int]) -> str:
    """As in `0-2, 5`."""
    ranges = []
    for _, run in itertools.groupby(enumerate(sorted(set(numbers))), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ", ".join(ranges)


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
            device = device_to_load(reader.manifest.kernels)
        where = f", device={device!r}" if device else ""
        click.echo(f"\nimport ragtune\nmodel = ragtune.load({str(out)!r}{where})")
        if all(name.isidentifier() for name in names):
            click.echo(f"out = model({', '.join(f'{name}={name}' for name in (*names, 'offsets'))})")
        if text and (text.embedding or text.score or text.method != "embed"):
            click.echo(_TEXT_CALLS[text.method])
