"""The fields of nested JSON records, and the layouts in which pandas saves a table as one object."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ragtune.columns import names_length

FieldPath = tuple[str, ...]
"""The keys that lead to a field."""

_DEEPEST = 16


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
