"""Tune each model on one length file, and time its bundle beside the peers on every file."""

from __future__ import annotations

import itertools
import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from benchmarks.models.cases import CASES
from measure.bench.session import BenchSession
from ragtune import Workload, read_lengths
from ragtune.files import write_bytes
from ragtune.runtime.model_bundle import read_model_manifest

Cell = dict[str, Any]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("work", type=click.Path(file_okay=False, path_type=Path))
@click.option("--case", "cases", multiple=True, type=click.Choice(list(CASES)), help="Repeats. Default: all.")
@click.option("--file", "files", multiple=True, help="A .txt file of FOLDER, as in mnli. Repeats. Default: all.")
@click.option("--threads", "thread_counts", multiple=True, type=click.IntRange(min=1), default=(1, 2), help="Repeats.")
@click.option("--trials", type=click.IntRange(min=0), help="For each model. Default: that of `ragtune model`.")
@click.option("--seconds", type=float, default=1.5, show_default=True, help="Of interleaved timing a cell.")
def main(
    folder: Path,
    work: Path,
    cases: Sequence[str],
    files: Sequence[str],
    thread_counts: Sequence[int],
    trials: int | None,
    seconds: float,
) -> None:
    """WORK keeps bundles and results, so a run that is stopped goes on where it was."""
    work.mkdir(parents=True, exist_ok=True)
    out, names = work / "speed.json", files or [path.stem for path in sorted(folder.glob("*.txt"))]
    cells: dict[str, Cell] = json.loads(out.read_text()) if out.exists() else {}
    # Cases that differ only in precision are timed together, beside the same peers.
    groups: dict[tuple[str, int], list[str]] = {}
    for name in cases or CASES:
        groups.setdefault((CASES[name].model, CASES[name].batch_size), []).append(name)
    for threads in thread_counts:
        with BenchSession(threads) as session:
            for ((_, size), members), file in itertools.product(groups.items(), names):
                keys = [f"{name} {threads} {file}" for name in members]
                if cells.keys() >= set(keys):
                    continue
                bundles = [str(CASES[name].bundle(folder, work, trials)) for name in members]
                originals = sorted({original for name in members for original in CASES[name].originals(work)})
                shapes = read_lengths(folder / f"{file}.txt") | {"batch_size": size}
                workload = Workload.parse({"operator": read_model_manifest(bundles[0]).operator, "shapes": shapes})
                reports = session.bench_model(bundles, originals, workload, seconds)
                cells |= {key: report.model_dump(mode="json") for key, report in zip(keys, reports, strict=True)}
                write_bytes(out, json.dumps(cells, indent=1).encode())
                click.echo(f"{file}: {reports[0].text()}\n", err=True)
    click.echo(f"| Case | Threads | Over | {' | '.join(names)} | Mean |\n|---|--:|---|{'--:|' * (len(names) + 1)}")
    for name, threads in itertools.product(cases or CASES, thread_counts):
        for row in _rows([cells[f"{name} {threads} {file}"]["contests"][0] for file in names]):
            click.echo(f"| `{name}` | {threads} | {row} |")


def _rows(comparisons: Sequence[Cell]) -> Iterator[str]:
    yield f"(the bundle, ms) | {' | '.join(format(comparison['seconds'] * 1e3, '.1f') for comparison in comparisons)} |"
    speedups = [_speedups(comparison) for comparison in comparisons]
    for peer in sorted(speedups[0]):
        ratios = [each[peer] for each in speedups]
        mean = statistics.geometric_mean(ratios)
        yield f"{peer} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} | **{mean:.2f}**"


def _speedups(comparison: Cell) -> dict[str, float]:
    """Over each library in its best layout, and over padded PyTorch."""
    found: dict[str, float] = {}
    for peer in comparison["peers"]:
        found.setdefault(peer["library"], peer["seconds"] / comparison["seconds"])
        if (peer["library"], peer["layout"]) == ("pytorch", "padded"):
            found["pytorch padded"] = peer["seconds"] / comparison["seconds"]
    return found


if __name__ == "__main__":
    main()
