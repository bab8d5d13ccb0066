"""A file of a model's texts: one a line, CSV, TSV, JSON, JSON lines or Parquet."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from ragtune import files
from ragtune.calibration import Samples
from ragtune.cells import is_missing, looks_like_number
from ragtune.columns import ColumnError, TableColumn, choose_columns, has_numbers, listing, names_length, names_other
from ragtune.errors import InputError
from ragtune.json_tables import JSON_START, FieldPath, as_columns, is_json_lines, json_lines, leaves, value_at
from ragtune.limits import MAX_TEXTS_BYTES
from ragtune.parquet_tables import open_parquet
from ragtune.text_tables import read_text_table

_SAMPLE = 200
"""Rows that decide which columns hold text."""
_LETTER = re.compile(r"[^\W\d_]")
_LONG_WORD = re.compile(r"[^\W\d_]{3,}\W?")
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.+-]+ ?(Z|UTC)?)?")
_TWO_WORDS = re.compile(r"[^\W\d_]\S*\s+(\S+\s+)*?\S*[^\W\d_]|[^\x00-\u2e7f]{2}")


class NumbersError(InputError):
    """What was given as texts is only numbers. `cause` lets a caller with no command line give its own advice."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}: if they are lengths, give the file to --lengths")
        self.cause = cause

    def __reduce__(self) -> tuple[type[NumbersError], tuple[str]]:
        return NumbersError, (self.cause,)


@dataclass(frozen=True)
class _Table:
    """What every format is read as."""

    paths: Sequence[FieldPath]
    values: Callable[[FieldPath], Iterable[Any]]
    lines: Sequence[int] | None = None
    """The line of each row, where the format has lines."""
    is_named: bool = True
    """False for a bare list, whose columns are its texts, or the two sides of its pairs."""

    @functools.cached_property
    def columns(self) -> list[TableColumn]:
        found = []
        for path in self.paths:
            first = [
                value for value in itertools.islice(self.values(path), _SAMPLE) if type(value) in (str, int, float)
            ]
            cells = [cell for cell in map(str, first) if cell.strip()]
            found.append(TableColumn(".".join(path), cells, has_numbers(cells), is_nested=len(path) > 1))
        return found


def parse_texts(data: bytes, name: str, columns: Sequence[str] = ()) -> Samples:
    """Two columns make pairs. With none, the file must have only one column of text. Blank entries are skipped."""
    if len(columns) > 2:
        raise InputError(f"texts come from one column, or pairs from two, and {len(columns)} were named")
    data = files.unpacked(data, name)
    _check_size(len(data), name)
    with _open(data, name, columns) as table:
        paths = [table.paths[at] for at in _choose(table, columns, name)]
        texts = tuple(_entries(table, paths, name))
    if not texts:
        raise InputError(f"{name} holds no texts")
    # The first may be the header of a column of lengths.
    if all(looks_like_number(text) or is_missing(text) for entry in texts[1:] or texts for text in entry):
        raise _only_numbers(name, columns)
    return Samples(texts)


def holds_texts(data: bytes, name: str, columns: Sequence[str]) -> bool:
    """Whether a file in which no lengths were found has texts where they should be."""
    if len(data) > MAX_TEXTS_BYTES and not data.startswith(b"PAR1"):
        data = data[: data.rfind(b"\n", 0, 1 << 20) + 1]
    try:
        with _open(data, name, columns) as table:
            if columns:
                return all(_is_prose(table.columns[at]) for at in choose_columns(table.columns, columns, name))
            if any(names_length(column.name) and column.has_numbers for column in table.columns):
                return False
            return any(_is_prose(column) and not names_other(column.name) for column in table.columns)
    except InputError:
        return False


def _check_size(size: int, name: str) -> None:
    if size > MAX_TEXTS_BYTES:
        raise InputError(
            f"{name} is larger than the limit of {MAX_TEXTS_BYTES >> 20} MiB: a few thousand texts will do"
        )


def _only_numbers(name: str, columns: Sequence[str]) -> NumbersError:
    where = f" in {listing(columns)}" if columns else ""
    return NumbersError(f"{name} holds numbers{where}, not texts")


@contextlib.contextmanager
def _open(data: bytes, name: str, wanted: Sequence[str]) -> Iterator[_Table]:
    if data.startswith(b"PAR1"):
        with open_parquet(data, name) as parquet:
            yield _Table(list(parquet.types), parquet.values)
        return
    if data.startswith(b"\x93NUMPY"):
        raise _only_numbers(name, ())
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"ARROW1")):
        raise InputError(f"{name} is a workbook, an archive or Arrow: save the texts as text, CSV, JSON or Parquet")
    text, suffix = files.decode(data, name), PurePath(name.lower().removesuffix(".gz")).suffix
    text = files.without_fence(text) if text.rstrip().endswith("```") else text
    bare = files.without_leading_comments(text)
    if _is_json(bare.strip(), suffix):
        yield _from_json(bare, name)
        return
    found = read_text_table(text, name, wanted, suffix)
    if len(set(found.names)) < len(found.names):  # Places tell apart the columns that share a name.
        names = [f"{each} ({at})" if found.names.count(each) > 1 else each for at, each in enumerate(found.names, 1)]
    else:
        names = found.names
    columns: dict[FieldPath, list[Any]]
    columns = {(each,): [cells[at] for _, cells in found.rows] for at, each in enumerate(names)}
    is_named = found.has_header or len(names) > 1
    yield _Table(list(columns), columns.__getitem__, [line for line, _ in found.rows], is_named)


def _is_json(text: str, suffix: str) -> bool:
    if suffix in (".json", ".jsonl", ".ndjson"):
        return bool(text)
    is_sentence = suffix == ".txt" and not text.partition("\n")[0].rstrip().endswith(tuple('[]{},"'))
    return JSON_START.match(text) is not None and not is_sentence


def _from_json(text: str, name: str) -> _Table:
    if is_json_lines(text):
        lines, entries = zip(*json_lines(text, name), strict=True)
        return _from_entries(entries, name, lines)
    value = files.parse_json(text, name)
    if not isinstance(value, dict):
        return _from_entries(value if isinstance(value, list) else [value], name)
    if columns := as_columns(value):
        return _from_columns(columns)
    if len(value) > 1 and all(isinstance(row, dict) for row in value.values()):
        return _from_entries(list(value.values()), name)
    lists = {path: entries for path, entries in leaves(value) if isinstance(entries, list)}
    if len(lists) == 1 and any(isinstance(entry, dict | list) for entry in next(iter(lists.values()))):
        return _from_entries(next(iter(lists.values())), name)
    if lists:
        return _from_columns(lists)
    if len(value) == 1 and isinstance(inner := next(iter(value.values())), dict):
        return _from_columns({(next(iter(value)),): list(inner.values())})
    if all(re.search(r"\d", key) for key in value):  # Texts by their ids.
        return _from_entries(list(value.values()), name)
    return _from_entries([value], name)


def _from_columns(columns: Mapping[FieldPath, list[Any]]) -> _Table:
    return _Table(list(columns), columns.__getitem__)


def _from_entries(entries: Sequence[Any], name: str, lines: Sequence[int] | None = None) -> _Table:
    """Each entry is a text, a pair or a record, and all are of one kind."""

    def kind(entry: Any) -> str:
        if isinstance(entry, list) and len(entry) > 1:
            return "a pair" if len(entry) == 2 else f"a list of {len(entry)}"
        return "a record" if isinstance(entry, dict) else "a text"

    given = [(at, kind(entry)) for at, entry in enumerate(entries) if entry not in (None, "", [])]
    first = given[0][1] if given else "a text"
    for at, found in given:
        if found != first:
            raise InputError(f"{_place(name, lines, at)}: this is {found}, and the first entry is {first}")
    if first == "a record":
        paths = dict.fromkeys(path for at, _ in given[:_SAMPLE] for path, _ in leaves(entries[at]))
        return _Table(list(paths), lambda path: (value_at(entry, path) for entry in entries), lines)
    rows = [entry if isinstance(entry, list) else [entry] for entry in entries]
    width = max(map(len, rows), default=1)
    columns: dict[FieldPath, list[Any]]
    columns = {(str(at + 1),): [row[at] if at < len(row) else None for row in rows] for at in range(width)}
    return _Table(list(columns), columns.__getitem__, lines, is_named=width > 2)


def _choose(table: _Table, wanted: Sequence[str], name: str) -> list[int]:
    if not table.is_named:
        if wanted and not all((column,) in table.paths for column in wanted):
            raise ColumnError(f"{name} has no named columns")
        if not wanted:
            return list(range(len(table.paths)))
    if wanted:
        return choose_columns(table.columns, wanted, name)
    if len(table.paths) < 2:
        return list(range(len(table.paths)))
    worded = [at for at, column in enumerate(table.columns) if _has_words(column)]
    found = [at for at in worded if not names_other(table.columns[at].name)]
    if len(found) == 1:
        return found
    if found:
        raise ColumnError(f"{name} has several columns of text", [table.columns[at].name for at in worded])
    names = [column.name for column in table.columns]
    if any(column.has_numbers for column in table.columns) and not any(_is_prose(table.columns[at]) for at in worded):
        raise _only_numbers(name, ())
    raise ColumnError(f"{name} has no column that plainly holds texts", names)


def _has_words(column: TableColumn) -> bool:
    given = [cell for cell in column.cells if not is_missing(cell)]
    worded = [cell for cell in given if _LETTER.search(cell) and not looks_like_number(cell)]
    worded = [cell for cell in worded if not _TIMESTAMP.fullmatch(cell) and cell.lower() not in ("true", "false")]
    return len(worded) * 2 > len(given)


def _is_prose(column: TableColumn) -> bool:
    """Stricter than having words: `12 tokens` and `p17` are not texts."""
    cells = [cell[:200] for cell in column.cells if not is_missing(cell)]
    prose = [cell for cell in cells if _TWO_WORDS.search(cell) or (len(cells) > 2 and _LONG_WORD.fullmatch(cell))]
    return _has_words(column) and len(prose) * 2 > len(cells)


def _entries(table: _Table, paths: Sequence[FieldPath], name: str) -> Iterator[tuple[str, ...]]:
    size, absent = 0, object()
    for at, row in enumerate(itertools.zip_longest(*map(table.values, paths), fillvalue=absent)):
        if absent in row:
            raise InputError(f"the chosen columns of {name} differ in length")
        try:
            entry = tuple(map(_text, row))
            size += sum(len(text.encode()) for text in entry)
        except UnicodeError:
            raise InputError(f"{_place(name, table.lines, at)}: the text is not valid Unicode") from None
        except TypeError as error:
            raise InputError(f"{_place(name, table.lines, at)}: {error}") from None
        _check_size(size, name)  # Parquet packs its columns.
        if all(entry):
            yield entry


def _text(value: Any) -> str:
    if value is None or value != value:  # A data frame writes NaN for a blank.
        return ""
    if isinstance(value, dict | list):
        raise TypeError(f"this is a {'record' if isinstance(value, dict) else 'list'}, not a text")
    text = value.decode() if isinstance(value, bytes) else str(value)
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").strip()


def _place(name: str, lines: Sequence[int] | None, at: int) -> str:
    return f"{name}, line {lines[at]}" if lines else f"{name}, entry {at + 1}"
