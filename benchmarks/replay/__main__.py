"""Record real timings of many schedules, and replay search strategies against them."""

from __future__ import annotations

import math
import time
from pathlib import Path

import click

from benchmarks.replay import recording, standings
from benchmarks.replay.binaries import build_all
from benchmarks.replay.priors import held_out_models, write_prior
from benchmarks.replay.subjects import SUBJECTS
from benchmarks.replay.sweeps import time_all
from workers.measuring.rates import host_rates


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("work", type=click.Path(file_okay=False, path_type=Path))
@click.option("--seconds", type=click.FloatRange(min=0), default=math.inf, help="Stop after this long.")
@click.option(
    "--only",
    multiple=True,
    type=click.Choice(list(SUBJECTS)),
    help="Repeats. The others are kept as this generator's, which is right only if their code is as it was.",
)
def record(work: Path, seconds: float, only: tuple[str, ...]) -> None:
    """Make the recordings and the prior again. WORK holds binaries and timings, so that a second run goes on."""
    deadline, names = time.monotonic() + seconds, only or tuple(SUBJECTS)
    if not (build_all(work, deadline, names) and time_all(work, deadline, names)):
        raise click.ClickException("the time is up: run it again to go on")
    for name in SUBJECTS:
        if name in names:
            recording.write(name, work, host_rates())
        else:
            recording.carry_over(name)
    write_prior([recording.read(name) for name in SUBJECTS])


@main.command()
def prior() -> None:
    """Train the prior again from the recordings, as after a change to the features."""
    write_prior([recording.read(name) for name in SUBJECTS])


@main.command()
@click.option("--seeds", type=click.IntRange(min=1), default=20, show_default=True)
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Save the curves.")
def run(seeds: int, plot: Path | None) -> None:
    """Replay each strategy. The model that transfers to a workload has seen no workload of its operator."""
    recordings = [recording.read(name) for name in SUBJECTS]
    models = held_out_models(recordings)
    found = [standings.standing_of(each, models[each.name], seeds) for each in recordings]
    click.echo("\n".join(standings.lines_of(found)))
    if plot:
        standings.plot(found, plot)


if __name__ == "__main__":
    main()
