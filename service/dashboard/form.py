"""What the form for a new job needs."""

import functools
import json
from typing import Annotated, Any

from fastapi import APIRouter, Body, Query, Request, Response
from pydantic import TypeAdapter

from ragtune import Workload, files
from ragtune.columns import ColumnError, listing
from ragtune.errors import InputError
from ragtune.lengths import Column, TextsError, find_lengths
from ragtune.operators import Operator
from ragtune.texts import NumbersError
from service import lengths
from service.api.models import receive_texts
from service.api.parameters import Key, TheService
from service.models.views import TextsView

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
        raise InputError(_for_field(error, "Column")) from None
    except TextsError as error:
        cause = f"{name} holds texts, not lengths"
        if error.column_error:
            cause = f"{_for_field(error.column_error, 'Column')}. It also holds texts"
        raise InputError(f"{cause}: for a model, give those under Texts (on the command line, --texts)") from None
    response.headers["Ragtune-Columns"] = json.dumps(found.columns)
    return found.shapes


@router.post("/models/{digest}/texts")
async def read_text_file(
    service: TheService, digest: Key, request: Request, name: str = "the file", column: _Names = None
) -> TextsView:
    """As the public route, with advice in the form's words."""
    try:
        return await receive_texts(service, digest, request, name, column or ())
    except ColumnError as error:
        raise InputError(_for_field(error, "Text column")) from None
    except NumbersError as error:
        raise InputError(f"{error.cause}: if they are lengths, give the file under Lengths") from None


def _for_field(error: ColumnError, field: str) -> str:
    advice = f"choose a {field} from {listing(error.choices)}" if error.choices else f"leave {field} empty"
    return f"{error.cause}: {advice}"


@router.post("/preview")
def preview(workload: Workload) -> dict[str, Any]:
    return lengths.describe(workload)
