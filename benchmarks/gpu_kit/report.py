"""The kit's report: report.md for people, and the same with every cell and log as report.json."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import platform
import re
import statistics
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.gpu_kit.cases import TARGETS, TUNING_TARGET
from benchmarks.gpu_kit.steps import Outcome

_KEPT_CHARACTERS = 200_000
Cell = dict[str, Any]


def _machine() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("torch", "triton", "cupy-cuda13x", "transformers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        found["gpu"] = subprocess.run(query, capture_output=True, text=True, timeout=5, check=True).stdout.strip()
    return found


def _ratio(cell: Cell, layout: str) -> float | None:
    """The rival's time over the bundle's."""
    times = [
        peer["seconds"] for peer in cell.get("peers", ()) if peer["seconds"] and layout in ("best", peer["layout"])
    ]
    rival = cell.get("default_seconds") if layout == "default" else min(times, default=None)
    return rival / cell["seconds"] if rival else None


def _summary(cells: Sequence[Cell]) -> Iterator[dict[str, Any]]:
    for case, targets in TARGETS.items():
        own = [cell for cell in cells if cell["case"] == case]
        tuned = {"default": TUNING_TARGET} if any(cell.get("default_seconds") for cell in own) else {}
        for layout, target in (targets | tuned).items():
            ratios = [ratio for cell in own if (ratio := _ratio(cell, layout))]
            mean = statistics.geometric_mean(ratios) if ratios else None
            facts = {"cells": len(ratios), "mean": mean, "least": min(ratios, default=None)}
            yield {"case": case, "against": layout, "target": target, **facts}


def _table(header: Sequence[str], rows: Iterator[Sequence[object]]) -> list[str]:
    lines = ("| " + " | ".join(str(each).replace("|", "/") for each in row) + " |" for row in (header, *rows))
    return ["", next(lines), "|---" * len(header) + "|", *lines, ""]


def _cell_row(cell: Cell) -> list[object]:
    def micro(seconds: float | None) -> str:
        return f"{seconds * 1e6:,.1f}" if seconds else ""

    peers = (
        f"{' '.join(filter(None, (p['layout'], p['variant'])))}: {micro(p['seconds']) or p['note']}"
        for p in cell.get("peers", ())
    )
    times = micro(cell.get("seconds")), micro(cell.get("default_seconds"))
    return [cell["case"], cell["lengths"], cell["batch_size"], *times, cell.get("problem") or "; ".join(peers)]


def _target_row(row: dict[str, Any]) -> list[object]:
    if row["mean"] is None:
        return [row["case"], row["against"], row["target"], 0, "", "", "not measured"]
    verdict = "met" if row["mean"] >= row["target"] else "missed"
    return [
        row["case"],
        row["against"],
        row["target"],
        row["cells"],
        f"{row['mean']:.2f}",
        f"{row['least']:.2f}",
        verdict,
    ]


def write_report(folder: Path, facts: dict[str, Any], outcomes: Sequence[Outcome], cells: Sequence[Cell]) -> str:
    """Returns report.md's text."""
    log = "".join(outcome.output for outcome in outcomes if outcome.name == "tests")
    ended = re.findall(r"^\[gw\d+\] \[ *\d+%\] (PASSED|FAILED|ERROR) (.*?) *$", log, re.MULTILINE)
    tests = dict(Counter(state.lower() for state, _ in ended))
    summary, machine = [] if facts["emulated"] else list(_summary(cells)), _machine()
    lines = [f"# ragtune on {facts['device']}", "", ", ".join(f"{name} {value}" for name, value in machine.items()), ""]
    if facts["emulated"]:
        lines.append(
            "This is a rehearsal in Triton's interpreter, on tiny sizes. Its times are emulated, and show no speed."
        )
    if not facts["real_lengths"]:
        lines.append("The lengths are drawn to have the range and mean of each file, and are not the files' own.")
    lines += [
        "",
        "## Steps",
        *_table(("Step", "Seconds", "Result"), ((o.name, f"{o.seconds:.0f}", o.problem or "done") for o in outcomes)),
    ]
    lines += [f"Tests: {', '.join(f'{count} {state}' for state, count in tests.items()) or 'none ended'}."]
    lines += [f"- {state.lower()}: `{name.rpartition('/tests/')[2]}`" for state, name in ended if state != "PASSED"]
    if summary:
        lines += ["", "## Speed over each rival", "", "The mean is geometric, over length files and batch sizes."]
        lines += _table(("Case", "Against", "Target", "Cells", "Mean", "Least", ""), map(_target_row, summary))
    lines += ["", f"## {'Emulated microseconds' if facts['emulated'] else 'Microseconds'} of kernels for a batch"]
    lines += _table(("Case", "Lengths", "Batch size", "Bundle", "Default", "PyTorch"), map(_cell_row, cells))
    steps = [
        asdict(o) | {"output": o.output[-_KEPT_CHARACTERS:], "errors": o.errors[-_KEPT_CHARACTERS:]} for o in outcomes
    ]
    whole = facts | {"machine": machine, "tests": tests, "summary": summary, "cells": cells, "steps": steps}
    (folder / "report.json").write_text(json.dumps(whole, indent=1))
    (folder / "report.md").write_text("\n".join(lines))
    return "\n".join(lines)
