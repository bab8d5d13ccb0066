"""Tune models on real text, and time their bundles beside the peers, with each side's quality."""

from __future__ import annotations

import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.models.text_cases import CASES, MIX, Case, Entry, Texts, read_texts
from benchmarks.models.text_tables import Cell, jobs_table, long_table, mix_line, speed_table
from measure.bench.peers.models import LIBRARIES, is_installed
from measure.bench.session import timing_environment
from ragtune.files import write_bytes
from ragtune.runtime.model_bundle import read_model_manifest

_RELEASED = "released"
_CALIBRATION_TEXTS = 300
"""NNCF's own default."""
_LEAST_FLOAT32_QUALITY = 0.9999
"""Below it, a side that computes in float32 is not running the same model."""


class Results:
    """What has been measured, in a file, so that a run which is stopped goes on where it was."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._cells: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {}

    def get(self, key: str, measure: Callable[[], Any]) -> Any:
        if key not in self._cells:
            click.echo(f"timing {key}", err=True)
            self._cells[key] = measure()
            write_bytes(self._path, json.dumps(self._cells, indent=1).encode())
        return self._cells[key]


@dataclass(frozen=True)
class Run:
    """A case with its texts and its bundles."""

    case: Case
    texts: Texts
    bundles: dict[str, Path]
    work: Path

    @functools.cached_property
    def tokenizer(self) -> Any:
        import transformers

        return transformers.AutoTokenizer.from_pretrained(self.case.model)

    @property
    def peers(self) -> list[str]:
        return [library for library in self.case.peers if is_installed(library)]

    def tokenise(self, entries: Sequence[Entry], most: int | None = None) -> list[dict[str, list[int]]]:
        """As the original's own tokenizer does it."""
        most = most or read_model_manifest(self.bundles["float32"]).text.max_length
        names = ["input_ids", *["token_type_ids"] * self.case.takes_pairs]
        encoded = (self.tokenizer(*entry, truncation=True, max_length=most) for entry in entries)
        return [{name: each[name] for name in names} for each in encoded]

    def in_a_child(self, task: str, sides: Sequence[str], threads: int, **request: Any) -> dict[str, Any]:
        libraries = [side for side in sides if side in LIBRARIES]
        calibrates = task == "convert" and "openvino_int8" in libraries
        request |= {
            "threads": threads,
            "bundles": {side: str(self.bundles[side]) for side in sides if side in self.bundles},
            "peers": {
                name: self.case.onnx_file(self.work) if LIBRARIES[name].reads_onnx else self.case.model
                for name in libraries
            },
            "calibration": self.tokenise(self.texts.untimed[:_CALIBRATION_TEXTS], 256) if calibrates else [],
            "cache": str(self.work / "peers"),
        }
        environment = timing_environment(threads)
        if task == "alone":  # An allocator that keeps freed memory would add to the peak.
            environment = {name: value for name, value in environment.items() if not name.startswith("MALLOC_")}
        with tempfile.NamedTemporaryFile() as answer:
            command = [sys.executable, "-m", "benchmarks.models.text_timing", task, answer.name]
            subprocess.run(command, input=json.dumps(request).encode(), stdout=sys.stderr, env=environment, check=True)
            return dict(json.load(answer))

    def convert(self) -> None:
        """Once for each set of peers, in a process of its own."""
        done = self.work / "peers" / f"{self.case.name}-{'-'.join(self.peers)}.done"
        if self.peers and not done.exists():
            self.in_a_child("convert", self.peers, 1)
            done.touch()

    def in_turns(self, threads: int, passes: int | None) -> Cell:
        sets = {name: self.tokenise(self.texts.timed[name]) for name in self.case.sets}
        options = {"gives_scores": self.case.takes_pairs, "is_slow": self.case.is_slow}
        passes = passes or (2 if self.case.is_slow else 3)
        found = self.in_a_child("in_turns", [*self.bundles, *self.peers], threads, sets=sets, passes=passes, **options)
        rows = {side: [row for name in sets for row in found[name][side]["rows"]] for side in found[self.case.sets[0]]}
        return {
            side: {
                "is_bundle": side in self.bundles,
                "quality": self.quality(side, rows[side], rows["float32"]),
                **{key: {name: found[name][side][key] for name in sets} for key in ("seconds", "how")},
            }
            for side in rows
        }

    def alone(self, side: str, length: int, threads: int) -> dict[str, Any]:
        """On the passages, joined into one text. A peer that fails, as for lack of memory, gives nothing."""
        passages = sorted((entry[0] for entry in self.texts.untimed), key=len, reverse=True)
        [tokens] = self.tokenise([("\n\n".join(passages),)], length)
        if len(tokens["input_ids"]) < length:
            raise click.ClickException(f"the texts have fewer than {length:,} tokens in all")
        try:
            return self.in_a_child("alone", [side], threads, sets={"long": [tokens]})
        except subprocess.CalledProcessError:
            if side in self.bundles:
                raise
            return {}

    def quality(self, side: str, rows: Sequence[Any], expected: Sequence[Any]) -> float:
        """The mean cosine to float32's embeddings, or the correlation with its scores."""
        one, other = np.array(rows), np.array(expected)
        if self.case.takes_pairs:
            found = float(np.corrcoef(one.ravel(), other.ravel())[0, 1])
        else:
            found = float(np.mean((one * other).sum(1) / np.linalg.norm(one, axis=1) / np.linalg.norm(other, axis=1)))
        is_exact = side == _RELEASED or (side in LIBRARIES and LIBRARIES[side].precision == "float32")
        if is_exact and not found >= _LEAST_FLOAT32_QUALITY:
            raise click.ClickException(f"{side} does not compute what the float32 bundle does: its quality is {found}")
        return found


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("work", type=click.Path(file_okay=False, resolve_path=True, path_type=Path))
@click.option("--case", "cases", multiple=True, type=click.Choice(list(CASES)), help="Repeats. Default: all.")
@click.option("--threads", "thread_counts", multiple=True, type=click.IntRange(min=1), default=(1, 2), help="Repeats.")
@click.option("--trials", type=click.IntRange(min=0), help="For each bundle. Default: that of `ragtune model`.")
@click.option("--quality", type=float, default=0.999, show_default=True, help="What each mix is tuned to.")
@click.option("--passes", type=click.IntRange(min=1), help="Timed passes. Default: 3, or 2 for a slow case.")
@click.option("--released", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="An older reranker.")
@click.option("--peers-only", is_flag=True, help="Only export and quantise the models for the peers.")
def main(
    folder: Path,
    work: Path,
    cases: Sequence[str],
    thread_counts: Sequence[int],
    trials: int | None,
    quality: float,
    passes: int | None,
    released: Path | None,
    peers_only: bool,
) -> None:
    """FOLDER has BEIR's queries.jsonl and corpus.jsonl. WORK keeps bundles, the peers' files, and results."""
    work.mkdir(parents=True, exist_ok=True)
    results, jobs = Results(work / "texts.json"), {}
    for name in cases or CASES:
        case = CASES[name]
        run = Run(case, read_texts(folder, case.takes_pairs), {}, work)
        run.convert()
        if peers_only:
            continue
        for kind in case.bundles:
            run.bundles[kind] = path = case.bundle(kind, run.texts, work, quality, trials)
            if path.with_suffix(".json").exists():
                jobs[path.stem] = json.loads(path.with_suffix(".json").read_text())
        if released and case.takes_pairs:
            run.bundles[_RELEASED] = released.resolve()
        # A bundle that is tuned again is timed again.
        stamp = max(int(path.stat().st_mtime) for path in run.bundles.values())
        for threads in thread_counts:
            key = f"{name} {'+'.join(path.stem for path in run.bundles.values())} {stamp}"
            if case.lengths:
                lines = list(_long_report(run, results, key, threads, max(thread_counts)))
            else:
                cell = results.get(f"{key} {threads}", functools.partial(run.in_turns, threads, passes))
                lines = list(speed_table(cell, case.bundles))
                lines += ["", mix_line(cell, quality)] if MIX in case.bundles else []
            click.echo("\n".join([f"### {name}, {threads} thread{'s' * (threads > 1)}", "", *lines, ""]))
    if jobs:
        click.echo("\n".join(jobs_table(jobs)))


def _long_report(run: Run, results: Results, key: str, threads: int, most_threads: int) -> Iterator[str]:
    """The shorter texts only show how memory grows, so they run once, on the most threads."""
    lengths = run.case.lengths if threads == most_threads else run.case.lengths[-1:]
    runs: dict[str, dict[int, dict[str, Any]]] = {}
    for side in (*run.bundles, *run.peers):
        runs[side] = {}
        for length in lengths:
            found = results.get(f"{key} {threads} {side} {length}", functools.partial(run.alone, side, length, threads))
            runs[side][length] = dict(found)
            if found:
                runs[side][length]["quality"] = run.quality(side, found["rows"], runs["float32"][length]["rows"])
    return long_table(runs, "float32")


if __name__ == "__main__":
    main()
