"""Record real timings of many schedules, and replay search strategies against them."""

from __future__ import annotations

import math
import time
from pathlib import Path

import click

from benchmarks.replay import across, recording, report
from benchmarks.replay.binaries import build_all
from benchmarks.replay.priors import held_out_models, write_prior
from benchmarks.replay.subjects import SUBJECTS
from benchmarks.replay.sweeps import time_all
from measure.rates import host_rates
from ragtune import RagtuneError
from ragtune.runtime.target import host_target
from tuner.backends import get_backend


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("work", type=click.Path(file_okay=False, path_type=Path))
@click.option("--seconds", type=click.FloatRange(min=0), default=math.inf, help="Stop after this long.")
@click.option("--only", multiple=True, type=click.Choice(list(SUBJECTS)), help="Repeats. The others stay as they are.")
def record(work: Path, seconds: float, only: tuple[str, ...]) -> None:
    """Record this CPU's instruction set, and train the prior. WORK holds binaries and timings, so a rerun goes on."""
    deadline, names = time.monotonic() + seconds, only or tuple(SUBJECTS)
    if not (build_all(work, deadline, names) and time_all(work, deadline, names)):
        raise click.ClickException("the time is up: run it again to go on")
    for name in names:
        recording.write(name, work, host_rates(), recording.RECORDINGS / host_target().isa)
    write_prior(_recordings())


@main.command()
def prior() -> None:
    """Train the prior again from the recordings, as after a change to the features."""
    write_prior(_recordings())


@main.command()
@click.option("--seeds", type=click.IntRange(min=1), default=20, show_default=True)
@click.option("--isa", default="avx2", show_default=True, help="Whose recordings are replayed.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Save the curves.")
def run(seeds: int, isa: str, plot: Path | None) -> None:
    """Replay each strategy. The model that transfers to a workload has seen no workload of its operator."""
    recordings = _recordings()
    replayed = [each for each in recordings if each.isa == isa]
    if not replayed:
        raise click.UsageError(f"the recordings are of {', '.join(sorted({each.isa for each in recordings}))}")
    models = held_out_models(replayed, recordings)
    found = [report.result_of(each, model, seeds) for each, model in zip(replayed, models, strict=True)]
    click.echo("\n".join(report.lines_of(found)))
    if plot:
        report.plot(found, plot)


@main.command("across")
@click.option("--seeds", type=click.IntRange(min=1), default=5, show_default=True)
def across_cpus(seeds: int) -> None:
    """Replay the search on each instruction set, with no prior and with a prior from each."""
    click.echo("\n".join(across.lines_of(_recordings(), seeds)))


def _recordings() -> list[recording.Recording]:
    paths = [path for name in SUBJECTS for path in sorted(recording.RECORDINGS.glob(f"*/{name}.json.gz"))]
    try:
        recordings = [recording.read(path.name.removesuffix(".json.gz"), path.parent) for path in paths]
    except RagtuneError as error:
        raise click.ClickException(str(error)) from None
    now = get_backend("cpu").generator_version
    for isa, then in sorted({(each.isa, each.generator_version) for each in recordings}):
        if then != now:
            cause = f"recordings of {isa} have the times of generator {then}, and this is {now}"
            click.echo(f"Warning: {cause}: on such a CPU, {recording.RECORD_AGAIN}", err=True)
    return recordings


if __name__ == "__main__":
    main()
