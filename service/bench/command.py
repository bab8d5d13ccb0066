"""`ragtune bench`."""

from __future__ import annotations

import click

from ragtune.errors import InputError
from ragtune.runtime.bundle import read_bundle, write_bundle
from ragtune.runtime.model_bundle import is_model_bundle, read_model_manifest
from service.cli.bundle_workload import bundle_options, threads_of, workload_of
from service.cli.output import json_option, note


@click.command()
@bundle_options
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
    lengths: str | None,
    columns: tuple[str, ...],
    batch_size: str | None,
    threads: int | None,
    seconds: float,
    thorough: bool,
    originals: tuple[str, ...],
    as_json: bool,
) -> None:
    """Time BUNDLE beside the peers that are installed, and beside the default schedule."""
    from service.bench.arena import Arena

    opened = None if is_model_bundle(bundle) else read_bundle(bundle)
    if opened and originals:
        raise InputError("--original is for the bundle of a whole model")
    manifest = opened.manifest if opened else read_model_manifest(bundle)
    workload, threads = workload_of(manifest, lengths, columns, batch_size), threads_of(manifest, threads)
    note(f"Timing {bundle} beside its peers...")
    with Arena(threads) as arena:
        if opened:
            report = arena.bench(write_bundle(opened), workload, seconds, "thorough" if thorough else "normal")
        else:
            (report,) = arena.bench_model([bundle], originals, workload, seconds)
    click.echo(report.model_dump_json(indent=2) if as_json else report.text())
