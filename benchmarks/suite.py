"""Tune every case on every length file through the service, and time each bundle beside its peers."""

from __future__ import annotations

import contextlib
import itertools
import json
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from benchmarks.cases import CASES
from benchmarks.server import serve
from measure.bench.results import Entry
from measure.bench.session import BenchSession
from ragtune.files import write_bytes

Cell = dict[str, Any]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--case", "cases", multiple=True, type=click.Choice(list(CASES)), help="Repeats. Default: all.")
@click.option("--file", "files", multiple=True, help="A .txt file of FOLDER, as in mnli. Repeats. Default: all.")
@click.option("--threads", "thread_counts", multiple=True, type=click.IntRange(min=1), default=(1, 2), help="Repeats.")
@click.option("--trials", type=click.IntRange(min=0), default=64, show_default=True)
@click.option("--tune-seconds", type=float, help="A budget for each job, beside --trials.")
@click.option("--bench-seconds", type=float, default=1.5, show_default=True, help="Of interleaved timing a cell.")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="benchmark.json", show_default=True)
@click.option("--resume", is_flag=True, help="Skip the cells that --out has already.")
def main(
    folder: Path,
    cases: Sequence[str],
    files: Sequence[str],
    thread_counts: Sequence[int],
    trials: int,
    tune_seconds: float | None,
    bench_seconds: float,
    out: Path,
    resume: bool,
) -> None:
    available = {path.stem: path for path in sorted(folder.glob("*.txt"))}
    names = [name.removesuffix(".txt") for name in files] or list(available)
    if not names or not set(names) <= set(available):
        raise click.UsageError(f"the .txt files in {folder} are: {', '.join(available) or 'none'}")
    # Cells that this run does not measure stay in the file.
    cells = {_key(cell): cell for cell in (json.loads(out.read_text()) if out.exists() else [])}
    wanted = [
        (threads, case, name)
        for threads, case in itertools.product(thread_counts, cases or CASES)
        for name in CASES[case].sources or names
    ]
    todo = [key for key in wanted if not (resume and key in cells)]

    with serve() if todo else contextlib.nullcontext() as server:
        for threads, keys in itertools.groupby(todo, key=lambda key: key[0]):
            with BenchSession(threads) as session:
                for _, case, name in keys:
                    workload = CASES[case].workload(folder / f"{name}.txt")
                    tuned = server.tune(workload, trials=trials, seconds=tune_seconds, threads=threads)
                    start = time.perf_counter()
                    unseen = CASES[case].workload(folder / f"{name}.txt", seed=1)
                    report = session.bench(tuned.bundle.read_bytes(), unseen, bench_seconds, "quick")
                    cell = cells[threads, case, name] = {
                        "case": case,
                        "file": name,
                        "trials": tuned.job["trials_done"],
                        "over_padding": tuned.over_padding,
                        "tune_seconds": tuned.wall_seconds,
                        "bench_seconds": time.perf_counter() - start,
                        **report.model_dump(mode="json"),
                    }
                    write_bytes(out, json.dumps(list(cells.values()), indent=1).encode())
                    spent = f"tuned in {cell['tune_seconds']:.0f} s, timed in {cell['bench_seconds']:.0f} s"
                    click.echo(f"{_row(cell)} {spent}", err=True)
    click.echo("\n".join(table([cells[key] for key in wanted], names)))


def table(cells: Sequence[Cell], files: Sequence[str]) -> Iterator[str]:
    """Speed-ups over the best float32 peer: a row for each case and thread count, and a column for each file."""
    yield f"| Case | Threads | Over | {' | '.join(files)} | Mean | Tuning gained | Over padding |"
    yield f"|---|--:|---|{'--:|' * (len(files) + 3)}"
    rows: dict[tuple[str, str, int], dict[str, Cell]] = {}
    for cell in sorted(cells, key=lambda cell: list(CASES).index(cell["case"])):
        shapes = f", {cell['file']}" if CASES[cell["case"]].sources else ""
        rows.setdefault((cell["case"], shapes, cell["threads"]), {})[cell["file"]] = cell
    for (case, shapes, threads), row in rows.items():
        comparisons = {file: cell["contests"][0] for file, cell in row.items()}
        speedups = {file: each["float32_speedup"] for file, each in comparisons.items() if each["float32_speedup"]}
        if not speedups:
            yield f"| `{case}`{shapes} | {threads} | no peer is installed |"
            continue
        mean = statistics.geometric_mean(speedups.values())
        gains = [each["default_seconds"] / each["seconds"] for each in comparisons.values() if each["default_seconds"]]
        columns = [f"{speedups[file]:.2f}" if file in speedups else "" for file in files]
        padded = [cell["over_padding"] for cell in row.values() if cell["over_padding"]]
        columns += [f"**{mean:.2f}**", _mean_text(gains), _mean_text(padded)]
        peer = statistics.mode(_best_float32(comparisons[file]) for file in speedups)
        yield f"| `{case}`{shapes} | {threads} | {peer} | {' | '.join(columns)} |"


def _mean_text(ratios: Sequence[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}" if ratios else ""


def _best_float32(comparison: Cell) -> str:
    timed = (Entry.model_validate(peer) for peer in comparison["peers"] if peer["timing"] == "interleaved")
    return min((peer for peer in timed if peer.is_float32), key=lambda peer: peer.seconds or 0).library


def _key(cell: Cell) -> tuple[int, str, str]:
    return cell["threads"], cell["case"], cell["file"]


def _row(cell: Cell) -> str:
    comparison = cell["contests"][0]
    speedup = comparison["speedup"]
    times = [comparison["seconds"], comparison["default_seconds"], speedup and speedup * comparison["seconds"]]
    columns = [cell["case"], cell["threads"], cell["file"], *(f"{t * 1e3:.2f}" if t else "–" for t in times)]
    columns += [f"{speedup:.2f}×" if speedup else "–", comparison["best_peer"] or "none installed"]
    if comparison["float32_speedup"] not in (None, speedup):
        columns[-1] += f"; {comparison['float32_speedup']:.2f}× the best in float32"
    return f"| {' | '.join(map(str, columns))} |"


if __name__ == "__main__":
    main()
