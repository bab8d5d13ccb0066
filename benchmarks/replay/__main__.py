"""Record real timings of many schedules, and replay search strategies against them."""

from __future__ import annotations

import math
import time
from pathlib import Path

import click

from benchmarks.replay import recording, report
from benchmarks.replay.binaries import build_all
from benchmarks.replay.priors import held_out_models, write_prior
from benchmarks.replay.subjects import SUBJECTS
from benchmarks.replay.sweeps import time_all
from measure.rates import host_rates
from ragtune import RagtuneError
from tuner.backends import get_backend


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("work", type=click.Path(file_okay=False, path_type=Path))
@click.option("--seconds", type=click.FloatRange(min=0), default=math.inf, help="Stop after this long.")
@click.option("--only", multiple=True, type=click.Choice(list(SUBJECTS)), help="Repeats. The others stay as they are.")
def record(work: Path, seconds: float, only: tuple[str, ...]) -> None:
    """Make the recordings and the prior again. WORK holds binaries and timings, so that a second run goes on."""
    deadline, names = time.monotonic() + seconds, only or tuple(SUBJECTS)
    if not (build_all(work, deadline, names) and time_all(work, deadline, names)):
        raise click.ClickException("the time is up: run it again to go on")
    for name in names:
        recording.write(name, work, host_rates())
    write_prior(_recordings())


@main.command()
def prior() -> None:
    """Train the prior again from the recordings, as after a change to the features."""
    write_prior(_recordings())


@main.command()
@click.option("--seeds", type=click.IntRange(min=1), default=20, show_default=True)
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Save the curves.")
def run(seeds: int, plot: Path | None) -> None:
    """Replay each strategy. The model that transfers to a workload has seen no workload of its operator."""
    recordings = _recordings()
    models = held_out_models(recordings)
    found = [report.result_of(each, models[each.name], seeds) for each in recordings]
    click.echo("\n".join(report.lines_of(found)))
    if plot:
        report.plot(found, plot)


def _recordings() -> list[recording.Recording]:
    try:
        recordings = [recording.read(name, recording.RECORDINGS) for name in SUBJECTS]
    except RagtuneError as error:
        raise click.ClickException(str(error)) from None
    now = get_backend("cpu").generator_version
    for each in recordings:
        if each.generator_version != now:
            cause = f"the recording {each.name} has the times of generator {each.generator_version}, and this is {now}"
            click.echo(f"Warning: {cause}: {recording.RECORD_AGAIN}", err=True)
    return recordings


if __name__ == "__main__":
    main()
