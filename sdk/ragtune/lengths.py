"""Length files, in any of their formats, as a workload's shapes. The format is told by content, not by name."""

from __future__ import annotations

import io
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from ragtune import files
from ragtune.cells import LengthColumn
from ragtune.columns import ColumnError, TableColumn, choose_columns, has_numbers, listing
from ragtune.errors import InputError
from ragtune.files import check_count
from ragtune.json_tables import FieldPath, as_columns, is_json_lines, is_row_numbered, json_lines, leaves, value_at
from ragtune.parquet_tables import open_parquet
from ragtune.shapes import FORMS, Shapes, are_lengths, histogram_key, is_length_key
from ragtune.tables import Counts, check_not_summary, count_rows, read_table
from ragtune.texts import holds_texts
from ragtune.validation import explain

Column = str | Mapping[str, str] | None
"""A column's name, or the column of each offsets argument."""

_Numbered = Iterable[tuple[int, Any]]
"""Entries, each with its line or its place, for messages."""

_SAMPLE = 200
"""Entries that decide which columns hold numbers."""
_AT_ONCE = 1 << 16
_JSON_START = re.compile(r'\s*(\{|\[\s*([-\d"\[\]{]|null|NaN|Inf|true|false))')


class Found(NamedTuple):
    shapes: dict[str, Any]
    columns: Sequence[str] = ()
    """The names of those that were read, if the file has any."""


class TextsError(InputError):
    """A file that was given as lengths holds texts. With a `column_error`, it also has numbers that may be lengths."""

    def __init__(self, file: str, column_error: ColumnError | None = None) -> None:
        cause = f"{column_error}. It also holds texts" if column_error else f"{file} holds texts, not lengths"
        super().__init__(f"{cause}: give those to `ragtune model` with --texts")
        self.file, self.column_error = file, column_error

    def __reduce__(self) -> tuple[type[TextsError], tuple[str, ColumnError | None]]:
        return TextsError, (self.file, self.column_error)


def read_lengths(path: files.FilePath, column: Column = None) -> dict[str, Any]:
    """The `shapes` that a file stands for: a histogram, or recorded batches if it holds lists of lengths."""
    return parse_lengths(files.read_bytes(path), files.display_name(path), column)


def parse_lengths(data: bytes, name: str, column: Column = None) -> dict[str, Any]:
    return find_lengths(data, name, column).shapes


def find_lengths(data: bytes, name: str, column: Column = None) -> Found:
    try:
        return _from_any_format(data, name, column)
    except InputError as error:
        if not holds_texts(data, name, _wanted(column)):
            raise
        column_error = error if isinstance(error, ColumnError) and error.choices else None
        raise TextsError(name, column_error) from None


def _from_any_format(data: bytes, name: str, column: Column) -> Found:
    if data.startswith(b"\x93NUMPY"):
        return _from_array(data, name, column)
    if data.startswith(b"PAR1"):
        return _from_parquet(data, name, column)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"ARROW1")):
        raise InputError(f"{name} is a workbook, an archive or Arrow: save the lengths as CSV, JSON, .npy or Parquet")
    text = files.without_fence(files.decode(data, name))
    if _JSON_START.match(bare := files.without_leading_comments(text)):
        return _from_json_text(bare, name, column)
    return _histogram(*read_table(text, name, _wanted(column)), column)


def _wanted(column: Column) -> list[str]:
    return [column] if isinstance(column, str) else list((column or {}).values())


def _histogram(counts: Counts, used: Sequence[str], column: Column) -> Found:
    def key(row: tuple[int, ...]) -> str:
        return histogram_key(dict(zip(column, row, strict=True)) if isinstance(column, Mapping) and column else row[0])

    return Found({"histogram": {key(row): counts[row] for row in sorted(counts)}}, [listing([name]) for name in used])


def _from_json_text(text: str, name: str, column: Column) -> Found:
    if is_json_lines(text):
        check_count(text.count("\n{"), name)
        return _from_entries(json_lines(text, name), name, column, "line")
    value = files.parse_json(text, name)
    return _from_object(value, name, column) if isinstance(value, dict) else _from_list(value, name, column)


def _from_object(value: dict[str, Any], name: str, column: Column) -> Found:
    if isinstance(value.get("shapes"), dict):
        value = value["shapes"]
    elif "operator" in value and isinstance(value["operator"], dict):
        raise InputError(f"{name} is a workload without shapes, so it holds no lengths")
    if not column and value.keys() & set(FORMS) and value.keys() <= {*FORMS, "batch_size"}:
        return _from_shapes(value, name)
    if is_row_numbered(value):
        if all(isinstance(row, dict) for row in value.values()):
            return _from_list(list(value.values()), name, column)
        raise InputError(
            f"{name} is keyed 0 to {len(value) - 1}, so it may be a histogram, or lengths by row number as pandas "
            'saves them. Put a histogram inside {"histogram": ...}, and save lengths as a list (orient="records")'
        )
    if value and not column and all(map(is_length_key, value)):
        return _from_shapes({"histogram": value}, name)
    if columns := as_columns(value):
        return _from_columns(columns, name, column)
    fields = dict(leaves(value))
    lists = {path: entries for path, entries in fields.items() if isinstance(entries, list)}
    if not lists or set(_wanted(column)) & {".".join(path) for path in fields.keys() - lists.keys()}:
        return _from_list([value], name, column)
    entries = next(iter(lists.values()))
    if len(lists) == 1 and any(isinstance(entry, dict) for entry in entries):
        return _from_list(entries, name, column)
    if len(lists) == 1 and entries and isinstance(entries[0], list) and not isinstance(column, Mapping):
        used = [".".join(path) for path in _chosen(dict.fromkeys(lists, ()), name, column)]
        return Found(_from_list(entries, name, None).shapes, [listing(used)])
    return _from_columns(lists, name, column)


def _from_shapes(fields: dict[str, Any], name: str) -> Found:
    """A `shapes` object, whose lengths may be written as loosely as any file's."""
    for form in ("lengths", "batches"):
        entries = fields.get(form)
        if isinstance(entries, list) and len(fields.keys() & set(FORMS)) == 1 and not _names_offsets(entries):
            found = _from_list(entries, name, None) if form == "lengths" else _batches(enumerate(entries, 1), name)
            others = {key: value for key, value in fields.items() if key != form}
            return _checked(Found(others | found.shapes, found.columns), name)
    return _checked(Found(fields), name)


def _names_offsets(entries: list[Any]) -> bool:
    return bool(entries) and isinstance(entries[0], dict) and all(key.endswith("offsets") for key in entries[0])


def _checked(found: Found, name: str) -> Found:
    try:
        Shapes.model_validate(found.shapes)
    except ValidationError as error:
        raise InputError(f"{name}: {explain(error.errors())}") from None
    return found


def _from_list(entries: list[Any], name: str, column: Column) -> Found:
    check_count(len(entries), name)
    return _from_entries(enumerate(entries, 1), name, column, "entry")


def _from_entries(entries: _Numbered, name: str, column: Column, unit: str) -> Found:
    """Each entry is a length, a record or a batch."""
    rest = iter(entries)
    sample = list(itertools.islice(rest, _SAMPLE))
    entries, first = itertools.chain(sample, rest), sample[0][1] if sample else None
    if isinstance(first, dict):
        records = [dict(leaves(entry)) for _, entry in sample if isinstance(entry, dict)]
        paths = dict.fromkeys(path for record in records for path in record)
        chosen = _chosen({path: [record.get(path) for record in records] for path in paths}, name, column)
        counts = count_rows(_picked(entries, chosen, f"{name}, {unit}"), name, unit=unit)
        return _histogram(counts, [".".join(path) for path in chosen], column)
    if column:
        raise ColumnError(f"{name} has no named columns")
    if isinstance(first, list):
        return _checked(_batches(entries, name, unit), name)
    return _histogram(count_rows(((at, (_cell(entry),)) for at, entry in entries), name, unit=unit), (), None)


def _picked(records: _Numbered, paths: Sequence[FieldPath], place: str) -> Iterator[tuple[int, tuple[str, ...]]]:
    at, record = 0, None
    for at, record in records:
        yield at, tuple([_cell(value_at(record, path)) for path in paths])
    check_not_summary(map(_cell, record.values() if isinstance(record, dict) else ()), f"{place} {at}")


def _batches(entries: _Numbered, name: str, unit: str = "entry") -> Found:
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
    return Found({"batches": batches})


def _chosen(
    samples: Mapping[FieldPath, Iterable[Any]], name: str, column: Column, numeric: Sequence[FieldPath] = ()
) -> list[FieldPath]:
    """The columns to read, given the first values of each. Text holds numbers only if no column is known to."""
    paths, cells = list(samples), [list(map(_cell, values)) for values in samples.values()]
    columns = [
        TableColumn(".".join(path), first, path in numeric if numeric else has_numbers(first), is_nested=len(path) > 1)
        for path, first in zip(paths, cells, strict=True)
    ]
    return [paths[at] for at in choose_columns(columns, _wanted(column), name)]


def _from_columns(columns: Mapping[FieldPath, list[Any] | NDArray[Any]], name: str, column: Column) -> Found:
    paths = _chosen({path: values[:_SAMPLE] for path, values in columns.items()}, name, column)
    chosen = [columns[path] for path in paths]
    if len({len(values) for values in chosen}) > 1:
        raise InputError(f"the chosen columns of {name} differ in length")
    count = len(chosen[0])
    check_count(count, name)
    last = [_cell(values[-1]) for values in columns.values() if len(values) == count > 0]
    check_not_summary(last, f"{name}, row {count}")
    return _count_columns([each if isinstance(each, list) else _values(each) for each in chosen], paths, name, column)


def _count_columns(columns: Sequence[Iterable[Any]], paths: Sequence[FieldPath], name: str, column: Column) -> Found:
    rows = zip(*(map(_cell, values) for values in columns), strict=True)
    return _histogram(count_rows(enumerate(rows, 1), name, unit="row"), [".".join(path) for path in paths], column)


def _cell(value: Any) -> str:
    return "" if value is None else str(value)


def _values(array: NDArray[Any]) -> Iterator[Any]:
    step = _AT_ONCE // max(array[:1].size, 1) or 1
    return itertools.chain.from_iterable(array[at : at + step].tolist() for at in range(0, len(array), step))


def _from_array(data: bytes, name: str, column: Column) -> Found:
    try:
        array = np.load(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # NumPy's header parser lets several kinds through.
        raise InputError(f"{name} is not a readable array of numbers: {error}") from None
    check_count(array.size, name)
    if array.dtype.names:
        return _from_columns({(key,): array[key].ravel() for key in array.dtype.names}, name, column)
    if array.ndim not in (1, 2) or array.dtype.kind not in "iuf":
        raise InputError(f"{name} must hold lengths, or a batch in each row, not {array.dtype} of shape {array.shape}")
    entries = array.ravel() if array.ndim == 2 and array.shape[1] <= 1 else array
    return _from_entries(enumerate(_values(entries), 1), name, column, "entry")


def _from_parquet(data: bytes, name: str, column: Column) -> Found:
    with open_parquet(data, name) as table:
        check_count(table.rows, name)
        if not table.rows:
            raise InputError(f"{name} holds no lengths")
        numeric = [path for path, kind in table.types.items() if re.match("u?int|float|double|decimal", kind)]
        samples = {path: itertools.islice(table.values(path), _SAMPLE) for path in table.types}
        paths = _chosen(samples, name, column, numeric)
        return _count_columns([table.values(path) for path in paths], paths, name, column)
