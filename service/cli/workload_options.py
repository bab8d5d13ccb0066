"""The options by which any command names a workload."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from ragtune import Workload, files
from ragtune.errors import InputError
from ragtune.lengths import Column, Found, find_lengths
from service.cli.options import together
from service.cli.output import note

batch_size_option = click.option(
    "--batch-size", metavar="N", help="32 (the default), several as 1,8,64, or with weights as 1:90,64:10."
)
shape_options = together(
    click.option("--lengths", metavar="FILE", help="Lengths that supply or replace the workload's shapes."),
    click.option(
        "--column", "columns", metavar="NAME", multiple=True, help="Its column; or ARGUMENT=COLUMN, repeated."
    ),
    batch_size_option,
)
workload_options = together(click.argument("path", metavar="WORKLOAD.json"), shape_options)
"""The command gets `path`, `lengths`, `columns` and `batch_size`, which are `load_workload`'s arguments."""


def load_workload(path: str, lengths: str | None, columns: Sequence[str], batch_size: str | None) -> Workload:
    check_columns(lengths, columns)
    if path == lengths == "-":
        raise InputError("standard input can give the workload or the lengths, not both: put one in a file")
    fields = files.read_json(path)
    if not isinstance(fields, dict):
        return Workload.parse(fields)
    replaced = fields.get("shapes")
    if lengths is not None:
        fields["shapes"] = load_lengths(lengths, parse_columns(columns)).shapes
        if isinstance(replaced, dict) and "indices" in replaced:
            fields["shapes"]["indices"] = replaced["indices"]
    elif "shapes" not in fields and "operator" in fields:
        raise InputError(f"{files.display_name(path)} has no shapes: add them, or give --lengths FILE")
    if isinstance(fields.get("shapes"), dict):
        fields["shapes"] = with_batch_size(fields["shapes"], batch_size)
    workload = Workload.parse(fields)
    used = workload.shapes.to_json().get("batch_size")
    if lengths and not batch_size and used and isinstance(replaced, dict) and replaced.get("batch_size", used) != used:
        note(f"--lengths replaces the workload's shapes, so the batch size is {used}: set it with --batch-size")
    return workload


def load_lengths(path: str, column: Column) -> Found:
    name = files.display_name(path)
    found = find_lengths(files.read_bytes(path), name, column)
    if found.columns:
        plural = "s" if len(found.columns) > 1 else ""
        note(f"lengths are from the column{plural} {', '.join(map(repr, found.columns))} of {name}")
    return found


def check_columns(lengths: str | None, columns: Sequence[str]) -> None:
    if columns and lengths is None:
        raise InputError("--column names a column of the --lengths file, and none was given")


def parse_columns(columns: Sequence[str]) -> Column:
    pairs = {name: column for name, equals, column in (text.partition("=") for text in columns) if equals}
    if columns and len(pairs) == len(columns) and all(name.isidentifier() for name in pairs):
        return pairs
    if len(columns) > 1:
        raise InputError("with several --column options, each is ARGUMENT=COLUMN for a different offsets argument")
    return columns[0] if columns else None


def with_batch_size(shapes: dict[str, Any], batch_size: str | None) -> dict[str, Any]:
    return shapes if batch_size is None else shapes | {"batch_size": parse_batch_size(batch_size)}


def parse_batch_size(text: str) -> Any:
    try:
        if ":" in text:
            return {int(size): float(weight) for size, weight in (part.split(":") for part in text.split(","))}
        return [int(size) for size in text.split(",")]
    except ValueError:
        raise InputError(f"--batch-size takes 32, 1,8,64 or 1:90,64:10, not {text!r}") from None
