"""Whether lines of text are a table, and if so its header and its rows. Prose has commas too."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ragtune import files
from ragtune.cells import looks_like_number
from ragtune.columns import folded, is_usual_name, names_length
from ragtune.errors import InputError
from ragtune.tables import DECLARED, Row, delimited_rows

_DELIMITERS = "\t,;|"
_SAMPLE = 200
"""Rows that decide the layout."""
_LOWEST_HEADER = 10
"""A title and notes may fill the rows above it."""
_NAME = re.compile(r"\S{0,40}( \S{1,20}){0,3}(?<![.!?。])")


@dataclass(frozen=True)
class TextTable:
    names: list[str]
    """Without a header, the columns' places."""
    rows: list[Row]
    has_header: bool


def read_text_table(text: str, name: str, wanted: Sequence[str], suffix: str) -> TextTable:
    """Unless a column is wanted or the file is named as a table, only a header of usual names makes it one."""
    is_table = bool(wanted) or suffix in (".csv", ".tsv")
    delimiters = _DELIMITERS
    if declared := DECLARED.match(text):
        text, delimiters, is_table = "\n" + text[declared.end() :], declared[1], True
    samples = {mark: _sample(text, mark) for mark in delimiters}
    for mark, sample in samples.items():
        if (at := _header_row(sample, wanted, is_table)) is not None:
            rows = list(_rows(text, mark, name))
            return _table(rows[at][1], rows[at + 1 :], name, has_header=True)
    for mark, sample in samples.items():
        width = _usual_width(sample)
        if is_table and width > 1 and all(len(cells) == width for _, cells in sample):
            places = [str(at + 1) for at in range(width)]
            return _table(places, list(_rows(text, mark, name)), name, has_header=False)
    return _one_column(text, name, wanted, is_table, may_have_header=is_table or suffix != ".txt")


def _rows(text: str, delimiter: str, name: str, is_whole: bool = True) -> Iterator[Row]:
    if delimiter == "\t" and not _is_well_quoted(text, delimiter):
        # Most programs write TSV with no quoting at all, so a text may open with a quotation mark.
        return ((number, line.rstrip("\n").split("\t")) for number, line in _filled_lines(text))
    return delimited_rows(text, delimiter, name, is_whole, skips_comments=False)


def _is_well_quoted(text: str, delimiter: str) -> bool:
    if '"' not in text:
        return True
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    try:
        for _ in csv.reader(files.lines(text), delimiter=delimiter, strict=True):
            pass
    except csv.Error:
        return False
    return True


def _filled_lines(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(files.lines(text), 1) if line.strip())


def _sample(text: str, delimiter: str) -> list[Row]:
    try:
        return list(itertools.islice(_rows(text, delimiter, "", is_whole=False), _SAMPLE))
    except InputError:
        return []


def _usual_width(sample: Sequence[Row]) -> int:
    widths = Counter(len(cells) for _, cells in sample)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _header_row(sample: Sequence[Row], wanted: Sequence[str], is_table: bool) -> int | None:
    """The place of a header of several columns."""
    for at, (_, cells) in enumerate(sample[:_LOWEST_HEADER]):
        below = [row for _, row in sample[at + 1 :]]
        if len(cells) < 2 or sum(len(row) > 1 for row in below) * 2 < len(below):
            continue
        if _has_wanted_name(cells, wanted):
            return at
        is_title = not "".join(cells[1:]).strip() and any("".join(row[1:]).strip() for row in below)
        if is_title or not all(map(_may_be_name, cells)):
            continue
        if any(map(is_usual_name, cells)) and (is_table or at == 0 or _usual_width(sample) == len(cells)):
            return at
        if any(_heads_lengths(cell, _column(below, place)) for place, cell in enumerate(cells)):
            return at
        if is_table and at == 0 and any(_heads(cell, _column(below, place)) for place, cell in enumerate(cells)):
            return at
    return None


def _has_wanted_name(cells: Sequence[str], wanted: Sequence[str]) -> bool:
    return any(not looks_like_number(name) and folded(name) in map(folded, cells) for name in wanted)


def _may_be_name(cell: str) -> bool:
    return _NAME.fullmatch(cell.strip()) is not None and not looks_like_number(cell)


def _column(rows: Sequence[list[str]], place: int) -> list[str]:
    return [row[place] for row in rows if place < len(row) and row[place].strip()]


def _heads(cell: str, below: Sequence[str]) -> bool:
    """Whether a cell is unlike nearly all those under it."""
    return _may_be_name(cell) and sum(map(_may_be_name, below)) * 10 < len(below)


def _heads_lengths(cell: str, below: Sequence[str]) -> bool:
    return names_length(cell) and sum(map(looks_like_number, below)) * 2 > len(below)


def _table(header: list[str], rows: Sequence[Row], name: str, has_header: bool) -> TextTable:
    body, width = [], len(header)
    for line, cells in rows:
        if "".join(cells[width:]).strip():
            raise InputError(
                f"{name}, line {line}: {len(cells)} cells where there are {width} columns: put the text in quotes"
            )
        if cells != header:  # Files joined end to end repeat it.
            body.append((line, cells + [""] * (width - len(cells))))
    return TextTable([cell.strip() for cell in header], body, has_header)


def _one_column(text: str, name: str, wanted: Sequence[str], is_table: bool, may_have_header: bool) -> TextTable:
    rows = [(number, [line.strip()]) for number, line in _filled_lines(text)]
    if not rows or not (is_table or (may_have_header and is_usual_name(rows[0][1][0]))):
        return TextTable(["1"], rows, has_header=False)
    for mark in _DELIMITERS:
        if _is_well_quoted(text, mark):
            unquoted = list(delimited_rows(text, mark, name, skips_comments=False))
            if all(len(cells) == 1 for _, cells in unquoted):
                rows = unquoted
                break
    for at, (_, cells) in enumerate(rows[:_LOWEST_HEADER]):
        is_first = at == 0 or rows[at][0] > rows[at - 1][0] + 1 or rows[at - 1][1][0].startswith("#")
        is_word = at == 0 and " " not in cells[0] and _heads(cells[0], [row[0] for _, row in rows[1:_SAMPLE]])
        if _has_wanted_name(cells, wanted) or (is_first and is_usual_name(cells[0])) or is_word:
            return _table(cells, rows[at + 1 :], name, has_header=True)
    return TextTable(["1"], rows, has_header=False)
