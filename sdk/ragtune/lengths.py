"""Length files, in any of their formats, as a workload's shapes. The format is told by content, not by name."""

from __future__ import annotations

import importlib
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from ragtune import files
from ragtune.cells import LengthColumn, looks_like_number
from ragtune.errors import InputError
from ragtune.files import check_count
from ragtune.shapes import FORMS, Shapes, are_lengths, histogram_key, is_length_key
from ragtune.tables import Counts, choose_columns, count_rows, read_table
from ragtune.validation import explain

Column = str | Mapping[str, str] | None
"""A column's name, or the column of each offsets argument."""

_Numbered = Iterable[tuple[int, Any]]
"""Entries, each with its line or its place, for messages."""

_SAMPLE = 200
"""Entries that decide which columns hold numbers."""
_AT_ONCE = 1 << 16
_JSON_START = re.compile(r'\s*(\{|\[\s*([-\d"\[\]{]|null|NaN|Inf|true|false))')


def read_lengths(path: files.FilePath, column: Column = None) -> dict[str, Any]:
    """The `shapes` that a file stands for: a histogram, or recorded batches if it holds lists of lengths."""
    return parse_lengths(files.read_bytes(path), files.display_name(path), column)


def parse_lengths(data: bytes, name: str, column: Column = None) -> dict[str, Any]:
    if data.startswith(b"\x93NUMPY"):
        return _from_array(data, name, column)
    if data.startswith(b"PAR1"):
        return _from_parquet(data, name, column)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"ARROW1")):
        raise InputError(f"{name} is a workbook, an archive or Arrow: save the lengths as CSV, JSON, .npy or Parquet")
    text = files.decode(data, name)
    if fence := re.match(r"\s*```\w*", text):  # Pasted from Markdown.
        text = "\n" * fence[0].count("\n") + text[fence.end() :].rstrip().removesuffix("```")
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
    if (first := re.match(r"\s*+(.*+)\n\s*+\S", text)) and _is_json(first[1]):
        check_count(text.count("\n{"), name)
        return _from_entries(_json_lines(text, name), name, column, "line")
    value = files.parse_json(text, name)
    return _from_object(value, name, column) if isinstance(value, dict) else _from_list(value, name, column)


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _json_lines(text: str, name: str) -> _Numbered:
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


def _from_object(value: dict[str, Any], name: str, column: Column) -> dict[str, Any]:
    if isinstance(value.get("shapes"), dict):
        value = value["shapes"]
    elif "operator" in value and isinstance(value["operator"], dict):
        raise InputError(f"{name} is a workload without shapes, so it holds no lengths")
    if not column and value.keys() & set(FORMS) and value.keys() <= {*FORMS, "batch_size"}:
        return _from_shapes(value, name)
    if value and not column and all(map(is_length_key, value)):
        return _from_shapes({"histogram": value}, name)
    lists = {key: entries for key, entries in value.items() if isinstance(entries, list)}
    if len(lists) == 1 and (not column or any(isinstance(entry, dict) for entry in next(iter(lists.values())))):
        return _from_list(next(iter(lists.values())), name, column)
    return _from_columns(lists, name, column) if lists else _from_list([value], name, column)


def _from_shapes(fields: dict[str, Any], name: str) -> dict[str, Any]:
    """A `shapes` object, whose lengths may be written as loosely as any file's."""
    for form in ("lengths", "batches"):
        entries = fields.get(form)
        if isinstance(entries, list) and len(fields.keys() & set(FORMS)) == 1 and not _names_offsets(entries):
            found = _from_list(entries, name, None) if form == "lengths" else _batches(enumerate(entries, 1), name)
            fields = {key: value for key, value in fields.items() if key != form} | found
            break
    return _checked(fields, name)


def _names_offsets(entries: list[Any]) -> bool:
    return bool(entries) and isinstance(entries[0], dict) and all(key.endswith("offsets") for key in entries[0])


def _checked(fields: dict[str, Any], name: str) -> dict[str, Any]:
    try:
        Shapes.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"{name}: {explain(error.errors())}") from None
    return fields


def _from_list(entries: list[Any], name: str, column: Column) -> dict[str, Any]:
    check_count(len(entries), name)
    return _from_entries(enumerate(entries, 1), name, column, "entry")


def _from_entries(entries: _Numbered, name: str, column: Column, unit: str) -> dict[str, Any]:
    """Each entry is a length, a record or a batch."""
    rest = iter(entries)
    sample = list(itertools.islice(rest, _SAMPLE))
    entries, first = itertools.chain(sample, rest), sample[0][1] if sample else None
    if isinstance(first, dict):
        records = [entry for _, entry in sample if isinstance(entry, dict)]
        names = list(dict.fromkeys(key for record in records for key in record))
        keys = _chosen({key: [record.get(key) for record in records] for key in names}, name, column)
        filled = ((at, entry if isinstance(entry, dict) else {}) for at, entry in entries)
        rows = ((at, tuple(map(_cell, map(record.get, keys)))) for at, record in filled)
        return _shapes(count_rows(rows, name, unit=unit), column)
    if column:
        raise InputError(f"{name} has no named columns: leave --column out")
    if isinstance(first, list):
        return _checked(_batches(entries, name, unit), name)
    return _shapes(count_rows(((at, (_cell(entry),)) for at, entry in entries), name, unit=unit), None)


def _batches(entries: _Numbered, name: str, unit: str = "entry") -> dict[str, Any]:
    batches, total = [], 0
    for at, batch in entries:
        if not isinstance(batch, list) or not batch:
            raise InputError(f"{name}, {unit} {at}: a batch is a list of one length or more")
        total += len(batch)
        check_count(total, name)
        if not are_lengths(batch):
            reader = LengthColumn(list(map(_cell, batch)))
            try:
                batch = [entry if isinstance(entry, dict) else reader.read(_cell(entry)) for entry in batch]
            except ValueError as error:
                raise InputError(f"{name}, {unit} {at}: {error}") from None
        batches.append(batch)
    return {"batches": batches}


def _chosen(samples: Mapping[str, Iterable[Any]], name: str, column: Column) -> list[str]:
    """The names of the columns to read, given the first values of each."""
    names = list(samples)
    numeric = [at for at, key in enumerate(names) if any(looks_like_number(_cell(value)) for value in samples[key])]
    return [names[at] for at in choose_columns(names, numeric, _wanted(column), name)]


def _from_columns(columns: Mapping[str, list[Any] | NDArray[Any]], name: str, column: Column) -> dict[str, Any]:
    chosen = [columns[key] for key in _chosen({key: each[:_SAMPLE] for key, each in columns.items()}, name, column)]
    if len({len(values) for values in chosen}) > 1:
        raise InputError(f"the chosen columns of {name} differ in length")
    check_count(len(chosen[0]), name)
    return _count_columns([each if isinstance(each, list) else _values(each) for each in chosen], name, column)


def _count_columns(columns: Sequence[Iterable[Any]], name: str, column: Column) -> dict[str, Any]:
    rows = zip(*(map(_cell, values) for values in columns), strict=True)
    return _shapes(count_rows(enumerate(rows, 1), name, unit="row"), column)


def _cell(value: Any) -> str:
    return "" if value is None else str(value)


def _values(array: NDArray[Any]) -> Iterator[Any]:
    step = _AT_ONCE // max(array[:1].size, 1) or 1
    return itertools.chain.from_iterable(array[at : at + step].tolist() for at in range(0, len(array), step))


def _from_array(data: bytes, name: str, column: Column) -> dict[str, Any]:
    try:
        array = np.load(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # NumPy's header parser lets several kinds through.
        raise InputError(f"{name} is not a readable array of numbers: {error}") from None
    check_count(array.size, name)
    if array.dtype.names:
        return _from_columns({key: array[key].ravel() for key in array.dtype.names}, name, column)
    if array.ndim not in (1, 2) or array.dtype.kind not in "iuf":
        raise InputError(f"{name} must hold lengths, or a batch in each row, not {array.dtype} of shape {array.shape}")
    entries = array.ravel() if array.ndim == 2 and array.shape[1] <= 1 else array
    return _from_entries(enumerate(_values(entries), 1), name, column, "entry")


def _from_parquet(data: bytes, name: str, column: Column) -> dict[str, Any]:
    try:
        parquet = importlib.import_module("pyarrow.parquet")
    except ImportError:
        raise InputError(f"{name} is a Parquet file: run `pip install pyarrow` to read it") from None
    try:
        file = parquet.ParquetFile(io.BytesIO(data))
        check_count(file.metadata.num_rows, name)
        if not file.metadata.num_rows:
            raise InputError(f"{name} holds no lengths")
        fields = [field for field in file.schema_arrow if not field.name.startswith("__index_level_")]
        names = [field.name for field in fields]
        numeric = [at for at, field in enumerate(fields) if re.match("u?int|float|double|decimal", str(field.type))]
        if numeric or column:
            chosen = [names[at] for at in choose_columns(names, numeric, _wanted(column), name)]
        else:  # The numbers may have been saved as text.
            chosen = _chosen({key: itertools.islice(_parquet_values(file, key), _SAMPLE) for key in names}, name, None)
        return _count_columns([_parquet_values(file, key) for key in chosen], name, column)
    except InputError:
        raise
    except Exception as error:  # Arrow has a kind of error for each way that a file can be damaged.
        raise InputError(f"{name} is not a readable Parquet file: {error}") from None


def _parquet_values(file: Any, key: str) -> Iterator[Any]:
    batches = file.iter_batches(_AT_ONCE // 8, columns=[key])
    return itertools.chain.from_iterable(batch.column(0).to_pylist() for batch in batches)
