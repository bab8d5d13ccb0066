"""Length files, in any of their formats, as a workload's shapes. The format is told by content, not by name."""

from __future__ import annotations

import importlib
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ragtune import files
from ragtune.cells import looks_like_number
from ragtune.errors import InputError
from ragtune.shapes import FORMS, histogram_key
from ragtune.tables import Counts, check_count, choose_columns, count_rows, read_table

Column = str | Mapping[str, str] | None
"""A column's name, or the column of each offsets argument."""

_JSON_START = re.compile(r'\s*(\{|\[\s*([-\d"\[\]{]|null|NaN|Inf|true|false))')


def read_lengths(path: files.FilePath, column: Column = None) -> dict[str, Any]:
    """The `shapes` that a file stands for: a histogram, or recorded batches if it holds lists of lengths."""
    return parse_lengths(files.read_bytes(path), files.display_name(path), column)


def parse_lengths(data: bytes, name: str, column: Column = None) -> dict[str, Any]:
    if data.startswith(b"\x93NUMPY"):
        return _from_array(data, name, column)
    if data.startswith(b"PAR1"):
        return _from_parquet(data, name, column)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{name} is a workbook or an archive: save the lengths as CSV, JSON or .npy")
    text = files.decode(data, name)
    if _JSON_START.match(bare := files.without_leading_comments(text)):
        return _from_json_text(bare, name, column)
    return _shapes(read_table(text, name, _wanted(column)), column)


def _wanted(column: Column) -> list[str]:
    return [column] if isinstance(column, str) else list((column or {}).values())


def _shapes(counts: Counts, column: Column) -> dict[str, Any]:
    def key(row: tuple[int, ...]) -> str:
        return histogram_key(dict(zip(column, row, strict=True)) if isinstance(column, Mapping) and column else row[0])

    return {"histogram": {key(row): counts[row] for row in sorted(counts)}}


def _from_json_text(text: str, name: str, column: Column) -> dict[str, Any]:
    first, _, rest = text.strip().partition("\n")
    if rest and _is_json(first):
        numbered = [(at, line) for at, line in enumerate(text.split("\n"), 1) if line.strip()]
        return _from_entries([(at, files.parse_json(line, name, at)) for at, line in numbered], name, column, "line")
    value = files.parse_json(text, name)
    if isinstance(value, dict):
        return _from_object(value, name, column)
    return _from_entries(list(enumerate(value, 1)), name, column, "entry")


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _from_object(value: dict[str, Any], name: str, column: Column) -> dict[str, Any]:
    if isinstance(value.get("shapes"), dict):
        value = value["shapes"]
    if not column and value.keys() & set(FORMS) and value.keys() <= {*FORMS, "batch_size"}:
        if isinstance(value.get("lengths"), list):
            return {**_without(value, "lengths"), **_from_object({"": value["lengths"]}, name, None)}
        return value
    if value and not column and all(key.isdecimal() for key in value):
        return {"histogram": value}
    lists = {key: entries for key, entries in value.items() if isinstance(entries, list)}
    if len(lists) == 1 and (not column or any(isinstance(entry, dict) for entry in next(iter(lists.values())))):
        return _from_entries(list(enumerate(next(iter(lists.values())), 1)), name, column, "entry")
    return _from_columns(lists, name, column) if lists else _from_entries([(1, value)], name, column, "entry")


def _without(fields: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}


def _from_entries(entries: Sequence[tuple[int, Any]], name: str, column: Column, unit: str) -> dict[str, Any]:
    """Each entry, numbered for messages, is a length, a record or a batch."""
    first = entries[0][1] if entries else None
    if isinstance(first, dict):
        records = [(at, entry if isinstance(entry, dict) else {}) for at, entry in entries]
        names = list(dict.fromkeys(key for _, record in records[:200] for key in record))
        numeric = [at for at, key in enumerate(names) if _has_numbers(record.get(key) for _, record in records[:200])]
        keys = [names[at] for at in choose_columns(names, numeric, _wanted(column), name)]
        rows = ((at, [_cell(record.get(key)) for key in keys]) for at, record in records)
        return _shapes(count_rows(rows, name, unit=unit), column)
    if column:
        raise InputError(f"{name} has no named columns: leave --column out")
    if isinstance(first, list):
        return {"batches": [entry for _, entry in entries]}
    return _shapes(count_rows(((at, [_cell(entry)]) for at, entry in entries), name, unit=unit), None)


def _from_columns(columns: Mapping[str, Sequence[Any]], name: str, column: Column) -> dict[str, Any]:
    names = list(columns)
    numeric = [at for at, key in enumerate(names) if _has_numbers(columns[key][:200])]
    chosen = [columns[names[at]] for at in choose_columns(names, numeric, _wanted(column), name)]
    if len({len(values) for values in chosen}) > 1:
        raise InputError(f"the chosen columns of {name} differ in length")
    rows = ((at, [_cell(value) for value in row]) for at, row in enumerate(zip(*chosen, strict=True), 1))
    return _shapes(count_rows(rows, name, unit="row"), column)


def _has_numbers(values: Iterable[Any]) -> bool:
    return any(looks_like_number(_cell(value)) for value in values)


def _cell(value: Any) -> str:
    return "" if value is None else str(value)


def _from_array(data: bytes, name: str, column: Column) -> dict[str, Any]:
    try:
        array = np.load(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # NumPy's header parser lets several kinds through.
        raise InputError(f"{name} is not a readable array of numbers: {error}") from None
    check_count(array.size, name)
    if array.dtype.names:
        return _from_columns({key: array[key].ravel().tolist() for key in array.dtype.names}, name, column)
    if array.ndim not in (1, 2) or array.dtype.kind not in "iuf":
        raise InputError(f"{name} must hold lengths, or a batch in each row, not {array.dtype} of shape {array.shape}")
    entries = array.ravel() if array.ndim == 2 and array.shape[1] == 1 else array
    return _from_entries(list(enumerate(entries.tolist(), 1)), name, column, "entry")


def _from_parquet(data: bytes, name: str, column: Column) -> dict[str, Any]:
    try:
        parquet = importlib.import_module("pyarrow.parquet")
    except ImportError:
        raise InputError(f"{name} is a Parquet file: run `pip install pyarrow` to read it") from None
    try:
        file = parquet.ParquetFile(io.BytesIO(data))
        check_count(file.metadata.num_rows, name)
        fields = [field for field in file.schema_arrow if not field.name.startswith("__index_level_")]
        numeric = [at for at, field in enumerate(fields) if re.match("u?int|float|double|decimal", str(field.type))]
        names = [field.name for field in fields]
        chosen = [names[at] for at in choose_columns(names, numeric, _wanted(column), name)]
        columns = file.read(columns=chosen).to_pydict()
    except InputError:
        raise
    except (OSError, ValueError, NotImplementedError) as error:
        raise InputError(f"{name} is not a readable Parquet file: {error}") from None
    return _from_columns(columns, name, column)
