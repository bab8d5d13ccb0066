"""The results of the benchmark on real text, as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks.models.text_cases import MIX, SINGLE_PRECISIONS

Cell = dict[str, Any]
"""One case at one thread count: by side, its `quality`, and its `seconds` for each set of texts."""


def _row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _head(words: Sequence[str], numbers: Sequence[str]) -> str:
    return f"{_row([*words, *numbers])}\n|{'---|' * len(words)}{'--:|' * len(numbers)}"


def _ratios(cell: Cell, ours: str, other: str) -> str:
    """How many times as fast, for each set, and the geometric mean."""
    ratios = [cell[other]["seconds"][name] / seconds for name, seconds in cell[ours]["seconds"].items()]
    listed = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    return f"{listed} (**{statistics.geometric_mean(ratios):.2f}**)" if len(ratios) > 1 else f"**{listed}**"


def speed_table(cell: Cell, bundles: Sequence[str]) -> Iterator[str]:
    sets = list(cell[bundles[0]]["seconds"])
    yield _head(["Side"], ["Quality", *(f"{name}, ms" for name in sets), *(f"Our {name} over it" for name in bundles)])
    for side, found in cell.items():
        times = (f"{found['seconds'][name] * 1e3:.1f}" for name in sets)
        ratios = ("" if side == name else _ratios(cell, name, side) for name in bundles)
        yield _row([f"ragtune {side}" if found["is_bundle"] else side, f"{found['quality']:.5f}", *times, *ratios])


def mix_line(cell: Cell, quality: float) -> str:
    """A single precision counts if it keeps the quality that was asked for, or the mix's own if that is lower."""
    bar = min(quality, cell[MIX]["quality"])
    kept = [name for name in SINGLE_PRECISIONS if cell[name]["quality"] >= bar]
    best = min(kept, key=lambda name: statistics.geometric_mean(cell[name]["seconds"].values()))
    return (
        f"The mix, at {cell[MIX]['quality']:.5f}, is {_ratios(cell, MIX, best)} times as fast as {best}, at "
        f"{cell[best]['quality']:.5f}: the fastest single precision that keeps {bar:.5f}."
    )


def long_table(runs: dict[str, dict[int, dict[str, Any]]], ours: str) -> Iterator[str]:
    """`runs` are by side and length. One that failed is empty."""
    lengths = sorted(runs[ours])
    longest = lengths[-1]
    numbers = [f"{longest:,} tokens, s", "Ours over it", *(f"MB at {length:,}" for length in lengths)]
    yield _head(["Side"], ["Quality", *numbers])
    for side, found in runs.items():
        run, times = found[longest], ["", "failed", ""]
        if run:
            ratio = "" if side == ours else f"**{run['seconds'] / runs[ours][longest]['seconds']:.2f}**"
            times = [f"{run['quality']:.5f}", f"{run['seconds']:.1f}", ratio]
        memory = (f"{found[length]['megabytes']:,.0f}" if found[length] else "failed" for length in lengths)
        yield _row([f"ragtune {side}" if side == ours else side, *times, *memory])


def jobs_table(jobs: dict[str, dict[str, Any]]) -> Iterator[str]:
    yield _head(["Job"], ["Wall time, s", "Trials", "Quality on held-out texts", "Top-10 overlap"])
    for name, job in jobs.items():
        quality = job.get("quality") or {}
        figures = [
            "" if quality.get(key) is None else format(quality[key], style)
            for key, style in (("measured", ".5f"), ("top10_overlap", ".0%"))
        ]
        yield _row([name, f"{job['wall_seconds']:.0f}", job["trials_done"], *figures])
