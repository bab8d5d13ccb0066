"""JSON lines, the fields of nested records, and the layouts in which pandas saves a table as one object."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from ragtune import files
from ragtune.columns import names_length
from ragtune.errors import InputError

FieldPath = tuple[str, ...]
"""The keys that lead to a field."""

JSON_START = re.compile(r"""\{\s*["'}]|\[\s*(["\[\]{]|(null|NaN)\s*,|'.*'\s*[,\]]|-?\d[\d\s,.]*\]?\s*\Z)""")
"""How JSON starts, and a line of prose does not."""
_DEEPEST = 16


def is_json_lines(text: str) -> bool:
    """Whether the first line is a whole value, and more follows."""
    first = re.match(r"\s*+(.*+)\n\s*+\S", text)
    try:
        json.loads(first[1] if first else "")
    except (ValueError, RecursionError):
        return False
    return True


def json_lines(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Many lines are parsed at once, as a list. Only if that fails is each parsed alone, to name the faulty one."""
    start = 1
    for piece in files.pieces(text):
        numbered = {at: line for at, line in enumerate(piece.split("\n"), start) if line.strip()}
        start += piece.count("\n")
        try:
            values = files.parse_json(f"[{','.join(numbered.values())}]", name)
        except InputError:
            values = []
        if len(values) != len(numbered):
            values = [files.parse_json(line, name, at) for at, line in numbered.items()]
        yield from zip(numbered, values, strict=True)


def leaves(record: dict[str, Any], above: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and value and len(above) < _DEEPEST and not _is_keyed_by_numbers(value):
            yield from leaves(value, (*above, key))
        else:
            yield (*above, key), value


def value_at(record: Any, path: FieldPath) -> Any:
    """None if the record lacks the field."""
    for key in path:
        record = record.get(key) if isinstance(record, dict) else None
    return record


def is_row_numbered(value: Any) -> bool:
    """Whether this is an object whose keys are exactly 0 to n - 1."""
    return isinstance(value, dict) and bool(value) and all(str(row) in value for row in range(len(value)))


def as_columns(table: dict[str, Any]) -> dict[FieldPath, list[Any]] | None:
    """The columns of a data frame that was saved with `orient` "columns" or "split"."""
    names, rows = table.get("columns"), table.get("data")
    if isinstance(names, list) and isinstance(rows, list) and len(set(map(str, names))) == len(names):
        fits = all(isinstance(row, list) and len(row) == len(names) for row in rows)
        return {(str(name),): [row[at] for row in rows] for at, name in enumerate(names)} if fits else None
    columns = list(table.values())
    if not columns or not all(_is_keyed_by_numbers(each) and each.keys() == columns[0].keys() for each in columns):
        return None
    # Alone, such an object is as likely a histogram with a name.
    if len(columns) == 1 and not (is_row_numbered(columns[0]) and names_length(next(iter(table)).split("_")[-1])):
        return None
    return {(name,): list(values.values()) for name, values in table.items()}


def _is_keyed_by_numbers(value: Any) -> bool:
    return isinstance(value, dict) and all(map(str.isdecimal, value))
