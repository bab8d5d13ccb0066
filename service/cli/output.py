"""Printing. Results go to standard output, and everything else to standard error."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from ragtune.errors import InputError

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON value.")


def _writable(_: click.Context, __: click.Parameter, path: Path | None) -> Path | None:
    if path and not path.exists() and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"cannot write {path}: {path.parent} is not a folder that can be written to")
    return path


out_option = click.option(
    "--out",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=_writable,
    is_eager=True,  # Options that read a file compare theirs with it.
    help="Save the bundle.",
)


def check_not_an_input(out: Path | None, *inputs: str | None) -> None:
    for given in filter(None, inputs):
        if out and out.exists() and os.path.exists(given) and out.samefile(given):
            raise InputError(f"--out would overwrite {given}, which this command reads: name another file")


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False))


def note(text: str) -> None:
    click.echo(text, err=True)


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def duration(seconds: float, timing: str | None = "measured") -> str:
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.4g} {unit}" + ("" if timing == "measured" else f" ({timing})")


def knobs(schedule: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={str(value).lower()}" for name, value in schedule.items())
