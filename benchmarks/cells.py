"""The command of a benchmark that tunes its cases, and times each cell's bundles beside the fastest peers."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import click

from benchmarks.algorithm_cases import AZURE_TRACE, Case
from benchmarks.algorithm_table import DEFAULT, ONE_THREAD, RELEASE, TUNED, Cell
from benchmarks.command import RAGTUNE
from benchmarks.tuned_bundles import TunedBundles
from measure.bench.results import PeerChoice
from measure.bench.session import BenchSession
from ragtune import Workload
from ragtune.errors import RagtuneError
from ragtune.files import write_bytes
from ragtune.runtime.target import allowed_cpus, host_target

_MAIN = "main"


@dataclass(frozen=True)
class Benchmark:
    cases: Mapping[str, Case]
    row: Callable[[Cell], str]
    tables: Callable[[Sequence[Cell]], Iterable[str]]
    libraries: Sequence[str] | None = None
    """Those of its peers. By default, all that are installed."""


@dataclass(frozen=True)
class _Subject:
    case: str
    size: str
    workload: Workload
    definition: Case = field(compare=False)

    @property
    def name(self) -> str:
        return f"{self.case}-{self.size}"

    @property
    def is_main(self) -> bool:
        return self.size == self.definition.main_size

    @property
    def relatives(self) -> dict[str, _Subject]:
        return {
            label: replace(self, size=f"{self.size}-{label}", workload=self.definition.relative(label, self.workload))
            for label in self.definition.relatives
        }


def command_of(benchmark: Benchmark, description: str, cache: str) -> click.Command:
    @click.command(help=description, context_settings={"show_default": True})
    @click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
    @click.option(
        "--case", "cases", multiple=True, type=click.Choice(list(benchmark.cases)), help="Repeats. Default: all."
    )
    @click.option("--size", "sizes", multiple=True, help="A size's name, or main. Repeats. Default: all.")
    @click.option(
        "--threads", "thread_counts", multiple=True, type=click.IntRange(min=1), default=(1, 2), help="Repeats."
    )
    @click.option("--trials", type=click.IntRange(min=0), default=32, help="0 times only the default, with no service.")
    @click.option("--tune-main-only", is_flag=True, help="Run no job for the other sizes.")
    @click.option("--tune-one-thread", is_flag=True, help="Run the bundles that are tuned on one thread on more too.")
    @click.option(
        "--release", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="Its ragtune command."
    )
    @click.option("--release-trials", type=click.IntRange(min=0), default=32, help="0 leaves the release out.")
    @click.option("--cache", type=click.Path(file_okay=False, path_type=Path), default=cache)
    @click.option("--port", type=click.IntRange(0, 65535), default=0, help="Of the service. 0 is any free one.")
    @click.option(
        "--bench-seconds", type=float, default=0.5, help="Of interleaved timing a cell, in three passes or more."
    )
    @click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="JSON, saved after each cell.")
    @click.option("--resume", is_flag=True, help="Skip the cells that --out has already.")
    def main(**options: Any) -> None:
        _run(benchmark, **options)

    return main


def _run(
    benchmark: Benchmark,
    folder: Path,
    cases: Sequence[str],
    sizes: Sequence[str],
    thread_counts: Sequence[int],
    trials: int,
    tune_main_only: bool,
    tune_one_thread: bool,
    release: Path | None,
    release_trials: int,
    cache: Path,
    port: int,
    bench_seconds: float,
    out: Path | None,
    resume: bool,
) -> None:
    if max(thread_counts) > len(allowed_cpus()):
        raise click.UsageError(f"--threads can be at most {len(allowed_cpus())}, the CPUs that this process may use")
    if resume and not out:
        raise click.UsageError("--resume needs --out")
    subjects = _subjects(folder, {name: benchmark.cases[name] for name in cases or benchmark.cases}, sizes)
    # Cells that this run does not measure stay in the file.
    saved = map(Cell.model_validate, json.loads(out.read_text()) if out and out.exists() else [])
    cells = {cell.key: cell for cell in saved}
    wanted = {(each.case, each.size, threads): each for each in subjects for threads in thread_counts}
    todo = [(each, key[2]) for key, each in wanted.items() if not (resume and key in cells)]

    sources, failures = {}, []
    if release_trials:
        command = str(release.absolute()) if release else None
        sources[RELEASE] = TunedBundles(cache / RELEASE, command, release_trials, port)
    if trials:
        sources[TUNED] = TunedBundles(cache / TUNED, RAGTUNE, trials, port)
    jobs = [(each, 1 if tune_one_thread else threads) for each, threads in todo if each.is_main or not tune_main_only]
    jobs += [(relative, threads) for each, threads in jobs for relative in each.relatives.values()]
    for label, bundles in sources.items():
        failures += _tune(label, bundles, list(dict.fromkeys(jobs)))

    for threads in dict.fromkeys(threads for _, threads in todo):
        with BenchSession(threads) as session:
            for subject in (each for each, count in todo if count == threads):
                key, start = (subject.case, subject.size, threads), time.perf_counter()
                try:
                    cells[key] = _measure(session, subject, threads, sources, cache, bench_seconds, benchmark.libraries)
                    click.echo(f"{benchmark.row(cells[key])} timed in {time.perf_counter() - start:.0f} s", err=True)
                except RagtuneError as error:
                    cells.pop(key, None)
                    failures.append(f"{subject.name}, threads={threads}: {error}")
                    click.echo(failures[-1], err=True)
                if out:
                    write_bytes(out, json.dumps([cell.model_dump() for cell in cells.values()], indent=1).encode())
    click.echo("\n".join(benchmark.tables([cells[key] for key in wanted if key in cells])))
    if failures:
        raise click.ClickException("\n".join(["these are missing from the tables:", *failures]))


def _subjects(folder: Path, cases: Mapping[str, Case], sizes: Sequence[str]) -> list[_Subject]:
    known = list(dict.fromkeys([_MAIN, *(size for case in cases.values() for size in case.sizes)]))
    if unknown := set(sizes) - set(known):
        raise click.UsageError(f"no chosen case has the size {min(unknown)}: the sizes are {', '.join(known)}")
    chosen = [
        (case, size)
        for case in cases
        for size in cases[case].sizes
        if not sizes or size in sizes or (_MAIN in sizes and size == cases[case].main_size)
    ]
    try:
        return [_Subject(case, size, cases[case].workload(size, folder), cases[case]) for case, size in chosen]
    except FileNotFoundError:
        raise click.UsageError(f"the decoding cases need {folder / AZURE_TRACE}") from None


def _tune(label: str, bundles: TunedBundles, jobs: Sequence[tuple[_Subject, int]]) -> list[str]:
    """The jobs that failed. The service has stopped by the time that anything is timed."""
    failures = []
    with bundles:
        for subject, threads in jobs:
            title = f"{label} {subject.name}, threads={threads}"
            try:
                if seconds := bundles.tune(subject.name, subject.workload, threads):
                    click.echo(f"{title}: the job took {seconds:.0f} s", err=True)
            except RuntimeError as error:
                failures.append(f"{title}: {error}")
                click.echo(failures[-1], err=True)
    return failures


def _bundles(
    session: BenchSession, subject: _Subject, threads: int, sources: Mapping[str, TunedBundles]
) -> tuple[dict[str, bytes], list[str]]:
    """Each by its label, and the labels of those that were tuned on one thread instead."""
    bundles, borrowed = {DEFAULT: session.default_bundle(subject.workload.operator)}, []
    for label, source in sources.items():
        own, single = (source.path(subject.name, subject.workload, count) for count in (threads, 1))
        if own.exists():
            bundles[label] = own.read_bytes()
        elif single.exists():
            bundles[label] = single.read_bytes()
            borrowed.append(label)
    return bundles, borrowed


def _served(bundles: Mapping[str, bytes]) -> bytes:
    return bundles.get(TUNED, bundles[DEFAULT])


def _measure(
    session: BenchSession,
    subject: _Subject,
    threads: int,
    sources: Mapping[str, TunedBundles],
    cache: Path,
    seconds: float,
    libraries: Sequence[str] | None,
) -> Cell:
    bundles, borrowed = _bundles(session, subject, threads, sources)
    served, is_one_segment = _served(bundles), subject.definition.is_one_segment
    runs = {label: (bundle, threads) for label, bundle in bundles.items()}
    for label, relative in subject.relatives.items():
        runs[label] = (_served(_bundles(session, relative, threads, sources)[0]), threads)
    if is_one_segment and threads > 1:
        runs[ONE_THREAD] = (served, 1)

    name = f"{subject.name}-{subject.workload.hash[:8]}-{threads}threads.json"
    shortlist = cache / "peers" / host_target().device_class / name
    known = json.loads(shortlist.read_text()) if shortlist.exists() else []
    found = session.side_by_side(
        runs, subject.workload, seconds, PeerChoice(known, subject.definition.named_peers, libraries)
    )
    shortlist.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(shortlist, json.dumps(found.shortlist, indent=1).encode())
    roof = session.roofline(served, found.batches)
    return Cell(
        case=subject.case,
        size=subject.size,
        threads=threads,
        is_main=subject.is_main,
        is_one_segment=is_one_segment,
        seconds=found.bundles,
        tuned_on_one_thread=borrowed,
        peers=found.peers,
        prepadded_peers=found.prepadded_peers,
        roofline_seconds=roof.seconds,
        bound=roof.bound,
        named_peers=found.named_peers,
        scratch_bytes=found.scratch_bytes,
        over_padding=sources[TUNED].over_padding(subject.name, subject.workload, threads) if TUNED in sources else None,
    )
