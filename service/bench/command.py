"""`ragtune bench`."""

from __future__ import annotations

import click

from ragtune.runtime.bundle import read_bundle, write_bundle
from service.cli.bundle_workload import bundle_options, threads_of, workload_of
from service.cli.output import json_option, note


@click.command()
@bundle_options
@click.option("--seconds", type=click.FloatRange(0, 3600), default=3.0, help="How long to time each batch size.")
@click.option("--thorough", is_flag=True, help="Keep timing the peers that lose clearly.")
@json_option
def bench(
    bundle: str,
    lengths: str | None,
    columns: tuple[str, ...],
    batch_size: str | None,
    threads: int | None,
    seconds: float,
    thorough: bool,
    as_json: bool,
) -> None:
    """Time BUNDLE beside the peers that are installed, and beside the default schedule."""
    from service.bench.arena import Arena

    opened = read_bundle(bundle)
    workload, threads = workload_of(opened.manifest, lengths, columns, batch_size), threads_of(opened.manifest, threads)
    note(f"Timing {bundle} beside its peers...")
    with Arena(threads) as arena:
        report = arena.bench(write_bundle(opened), workload, seconds, "thorough" if thorough else "normal")
    click.echo(report.model_dump_json(indent=2) if as_json else report.text())
