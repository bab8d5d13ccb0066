"""One job, run several times on fresh installs. Its picks are then timed together, on batches that no job saw."""

from __future__ import annotations

import tempfile
from pathlib import Path

import click

from benchmarks.command import tune
from benchmarks.jobs import arguments_of, calls_of, time_together
from benchmarks.strategies import UNRECORDED


@click.command(help=__doc__)
@click.option("--case", type=click.Choice(list(UNRECORDED)), default="linear", show_default=True)
@click.option("--trials", type=click.IntRange(min=1), default=32, show_default=True)
@click.option("--runs", type=click.IntRange(min=2), default=5, show_default=True)
def main(case: str, trials: int, runs: int) -> None:
    workload = UNRECORDED[case]
    batches = arguments_of(workload, workload.draw(next(iter(workload.batch_sizes())), 32, 1234, held_out=True))
    with tempfile.TemporaryDirectory(prefix="ragtune-") as folder:
        done = [tune(workload, Path(folder, str(run)), trials=trials) for run in range(runs)]
        later = time_together([calls_of(bundle, batches) for _, bundle, _ in done], 4.0)
    fastest = min(each.seconds for each in later)
    click.echo("| Run | Wall time | Over the default | Reported | Later | Difference | Over the fastest pick |")
    click.echo("|--:" * 7 + "|")
    for run, ((job, _, wall), timed) in enumerate(zip(done, later, strict=True), 1):
        result = job["results"][0]
        times = f"{result['best_seconds'] * 1e3:.3f} ms | {timed.seconds * 1e3:.3f} ms"
        shares = f"{result['best_seconds'] / timed.seconds - 1:+.1%} | {timed.seconds / fastest - 1:.1%}"
        click.echo(f"| {run} | {wall:.0f} s | {result['speedup']:.2f}× | {times} | {shares} |")
    click.echo(f"\nDifferent picks: {len({str(job['results'][0]['schedule']) for job, _, _ in done})}")


if __name__ == "__main__":
    main()
