"""What the form for a new job needs."""

import functools
import json
from typing import Annotated, Any

from fastapi import APIRouter, Body, Query, Response
from pydantic import TypeAdapter

from ragtune import Workload, files
from ragtune.columns import ColumnError, listing
from ragtune.errors import InputError
from ragtune.lengths import Column, find_lengths
from ragtune.operators import Operator
from service import lengths

router = APIRouter()

_Names = Annotated[list[str] | None, Query()]


@functools.cache
def _schema() -> dict[str, Any]:
    return TypeAdapter(Operator).json_schema()


@router.get("/operators")
def get_operators() -> dict[str, Any]:
    return _schema()


@router.post("/lengths")
def read_length_file(
    response: Response,
    data: Annotated[bytes, Body()] = b"",
    name: str = "the file",
    column: _Names = None,
    argument: _Names = None,
) -> dict[str, Any]:
    """A file's shapes. With `argument`, each is the offsets argument of the `column` at its place.

    A header lists the columns that were read, as JSON.
    """
    chosen: Column = column[0] if column else None
    if argument:
        if len(argument) != len(column or ()):
            raise InputError("with several columns, each is ARGUMENT=COLUMN")
        chosen = dict(zip(argument, column or (), strict=True))
    try:
        found = find_lengths(files.unpacked(data, name), name, chosen)
    except ColumnError as error:
        advice = f"choose a Column from {listing(error.choices)}" if error.choices else "leave Column empty"
        raise InputError(f"{error.cause}: {advice}") from None
    response.headers["Ragtune-Columns"] = json.dumps(found.columns)
    return found.shapes


@router.post("/preview")
def preview(workload: Workload) -> dict[str, Any]:
    return lengths.describe(workload)
