"""`ragtune hash` and `ragtune lengths`"""

from __future__ import annotations

from typing import Any

import click
from pydantic import ValidationError

from ragtune import files
from ragtune.errors import InputError
from ragtune.shapes import Shapes
from ragtune.summary import summarise
from ragtune.validation import explain
from service.cli.output import json_option, print_json, print_table
from service.cli.workload_options import (
    batch_size_option,
    load_lengths,
    load_workload,
    with_batch_size,
    workload_options,
)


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
    fields = with_batch_size(load_lengths(path, column).shapes, batch_size)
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
