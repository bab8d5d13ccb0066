"""What the form for a new job needs."""

import functools
from typing import Annotated, Any

from fastapi import APIRouter, Body, Query
from pydantic import TypeAdapter

from ragtune import Workload, files
from ragtune.errors import InputError
from ragtune.lengths import Column, parse_lengths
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
    data: Annotated[bytes, Body()] = b"", name: str = "the file", column: _Names = None, argument: _Names = None
) -> dict[str, Any]:
    """A file's shapes. With `argument`, each is the offsets argument of the `column` at its place."""
    chosen: Column = column[0] if column else None
    if argument:
        if len(argument) != len(column or ()):
            raise InputError("with several columns, each is ARGUMENT=COLUMN")
        chosen = dict(zip(argument, column or (), strict=True))
    return parse_lengths(files.unpacked(data, name), name, chosen)


@router.post("/preview")
def preview(workload: Workload) -> dict[str, Any]:
    return lengths.describe(workload)
