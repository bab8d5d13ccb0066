"""`ragtune bench`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from ragtune.errors import InputError
from ragtune.limits import MAX_BATCH_SIZE

if TYPE_CHECKING:
    from ragtune import Workload
    from ragtune.runtime.manifest import Manifest


@click.command()
@click.argument("bundle")
@click.option("--lengths", metavar="FILE", help="Draw batches from these lengths, instead of the tuned ones.")
@click.option("--column", metavar="NAME", help="The column of a table that holds the lengths.")
@click.option("--batch-size", metavar="N[,N...]", help="The default is the tuned one.")
@click.option("--threads", type=click.IntRange(min=1), help="For everyone. The default is the tuned count.")
@click.option("--seconds", type=click.FloatRange(0, 3600), default=3.0, help="How long to time each batch size.")
@click.option("--thorough", is_flag=True, help="Keep timing the peers that lose clearly.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def bench(
    bundle: str,
    lengths: str | None,
    column: str | None,
    batch_size: str | None,
    threads: int | None,
    seconds: float,
    thorough: bool,
    as_json: bool,
) -> None:
    """Time BUNDLE beside the peers that are installed, and beside the default schedule."""
    from ragtune.runtime.bundle import read_bundle, write_bundle
    from ragtune.runtime.cpu import pick_library
    from ragtune.runtime.target import usable_cpus
    from service.bench.arena import Arena

    opened = read_bundle(bundle)
    workload = _workload(opened.manifest, lengths, column, batch_size)
    threads = threads or min(pick_library(opened.manifest.libraries, None).threads, usable_cpus())
    if threads > usable_cpus():
        raise InputError(f"--threads is {threads}, but this machine has {usable_cpus()} CPUs to use")
    click.echo(f"Timing {bundle} beside its peers...", err=True)
    with Arena(threads) as arena:
        report = arena.bench(write_bundle(opened), workload, seconds, "thorough" if thorough else "normal")
    click.echo(report.model_dump_json(indent=2) if as_json else report.text())


def _workload(manifest: Manifest, lengths: str | None, column: str | None, batch_size: str | None) -> Workload:
    from ragtune import Workload
    from ragtune.lengths import read_lengths

    shapes: dict[str, Any] = dict((manifest.workload or {}).get("shapes", {}))
    if lengths:
        tuned_size, shapes = shapes.get("batch_size"), read_lengths(lengths, column)
        if "batches" not in shapes:
            shapes.setdefault("batch_size", tuned_size or manifest.operator.segments or 32)
    elif column:
        raise InputError("--column needs --lengths")
    elif not shapes:
        raise InputError("this bundle does not say which lengths it was tuned for: give --lengths")
    if batch_size:
        sizes = [part.strip() for part in batch_size.split(",")]
        if not all(size.isdecimal() and len(size) < 10 and 0 < int(size) <= MAX_BATCH_SIZE for size in sizes):
            raise InputError(f"--batch-size takes sizes from 1 to {MAX_BATCH_SIZE}, as in 1,8,64, not {batch_size!r}")
        shapes["batch_size"] = [int(size) for size in sizes]
    return Workload.parse({"operator": manifest.operator.canonical(), "shapes": shapes})
