"""`ragtune hash` and `ragtune lengths`, and the options by which any command names a workload."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click
from pydantic import ValidationError

from ragtune import Workload, files
from ragtune.errors import InputError
from ragtune.lengths import Column, read_lengths
from ragtune.shapes import Shapes
from ragtune.summary import summarise
from ragtune.validation import explain
from service.cli.connect import Command
from service.cli.output import json_option, note, print_json, print_table

batch_size_option = click.option(
    "--batch-size", metavar="N", help="32 (the default), several as 1,8,64, or with weights as 1:90,64:10."
)


def workload_options(command: Command) -> Command:
    """The command gets `path`, `lengths`, `columns` and `batch_size`, which are `load_workload`'s arguments."""
    path = click.argument("path", metavar="WORKLOAD.json")
    lengths = click.option("--lengths", metavar="FILE", help="Lengths that supply or replace the workload's shapes.")
    column = click.option(
        "--column", "columns", metavar="NAME", multiple=True, help="Its column; or ARGUMENT=COLUMN, repeated."
    )
    return path(lengths(column(batch_size_option(command))))


def load_workload(path: str, lengths: str | None, columns: Sequence[str], batch_size: str | None) -> Workload:
    if columns and lengths is None:
        raise InputError("--column names a column of the --lengths file, and none was given")
    fields = files.read_json(path)
    if not isinstance(fields, dict):
        return Workload.parse(fields)
    replaced = fields.get("shapes")
    if lengths is not None:
        fields["shapes"] = read_lengths(lengths, parse_columns(columns))
    elif "shapes" not in fields and "operator" in fields:
        raise InputError(f"{files.display_name(path)} has no shapes: add them, or give --lengths FILE")
    if batch_size is not None and isinstance(fields.get("shapes"), dict):
        fields["shapes"]["batch_size"] = parse_batch_size(batch_size)
    workload = Workload.parse(fields)
    used = workload.shapes.to_json().get("batch_size")
    if lengths and not batch_size and used and isinstance(replaced, dict) and replaced.get("batch_size", used) != used:
        note(f"--lengths replaces the workload's shapes, so the batch size is {used}: set it with --batch-size")
    return workload


def parse_columns(columns: Sequence[str]) -> Column:
    pairs = {name: column for name, equals, column in (text.partition("=") for text in columns) if equals}
    if columns and len(pairs) == len(columns) and all(name.isidentifier() for name in pairs):
        return pairs
    if len(columns) > 1:
        raise InputError("with several --column options, each is ARGUMENT=COLUMN for a different offsets argument")
    return columns[0] if columns else None


def parse_batch_size(text: str) -> Any:
    try:
        if ":" in text:
            return {int(size): float(weight) for size, weight in (part.split(":") for part in text.split(","))}
        return [int(size) for size in text.split(",")]
    except ValueError:
        raise InputError(f"--batch-size takes 32, 1,8,64 or 1:90,64:10, not {text!r}") from None


@click.command("hash")
@workload_options
@json_option
def print_hash(as_json: bool, **source: Any) -> None:
    """Print a workload's hash."""
    workload = load_workload(**source)
    if as_json:
        print_json({"workload_hash": workload.hash, "operator_hash": workload.operator_hash})
    else:
        click.echo(workload.hash)


@click.command("lengths")
@click.argument("path", metavar="FILE")
@click.option("--column", metavar="NAME", help="The column that holds the lengths.")
@batch_size_option
@json_option
def describe_lengths(path: str, column: str | None, batch_size: str | None, as_json: bool) -> None:
    """Summarise a length file, and the share that padding would waste."""
    fields = read_lengths(path, column) | ({} if batch_size is None else {"batch_size": parse_batch_size(batch_size)})
    try:
        shapes = Shapes.model_validate(fields).canonical_for(["offsets"], None)
    except ValueError as error:
        cause = explain(error.errors()) if isinstance(error, ValidationError) else error
        raise InputError(f"{files.display_name(path)}: {cause}") from None
    summary = summarise(shapes)
    if as_json:
        print_json(summary)
        return
    waste = summary.pop("padding_waste")
    sizes = "as recorded" if shapes.batches else f"of {', '.join(shapes.batch_size or ())}"
    rows = [(name, round(value, 2)) for name, value in summary.items() if value is not None]
    print_table([*rows, ("padding", f"would waste {waste:.1%} of the rows, in batches {sizes}")])
