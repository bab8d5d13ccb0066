"""`ragtune bench`."""

from __future__ import annotations

from typing import Any

import click

from ragtune.errors import InputError
from ragtune.runtime.loading import read_any_bundle
from service.cli.backends import backend_option, device_and_threads
from service.cli.bundle_workload import bundle_options, workload_of
from service.cli.kinds import kind_of
from service.cli.output import json_option, note


@click.command()
@bundle_options
@backend_option
@click.option("--seconds", type=click.FloatRange(0, 3600), default=3.0, help="How long to time each batch size.")
@click.option("--thorough", is_flag=True, help="Keep timing the peers that lose clearly.")
@click.option(
    "--original",
    "originals",
    metavar="MODEL",
    multiple=True,
    help="For a model's bundle, what the peers run: an .onnx file, or a Hugging Face name or folder. Repeats.",
)
@json_option
def bench(
    bundle: str,
    threads: int | None,
    backend: str | None,
    seconds: float,
    thorough: bool,
    originals: list[str],
    as_json: bool,
    **shapes: Any,
) -> None:
    """Time BUNDLE beside the peers that are installed, and beside the default schedule."""
    from measure.bench.session import BenchSession

    opened = read_any_bundle(bundle)
    workload = workload_of(opened.manifest, **shapes)
    kind = kind_of(workload)
    if originals and not kind.has_original:
        raise InputError("--original is for the bundle of a whole model")
    device, threads = device_and_threads(opened.kernels, backend, threads)
    note(f"Timing {bundle} beside its peers...")
    with BenchSession(threads, device) as session:
        report = kind.bench(session, bundle, workload, seconds, thorough, originals)
    click.echo(report.model_dump_json(indent=2) if as_json else report.text())
