"""Finding the lengths in a table: one a line, or delimited, with or without a header and a title."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ragtune.cells import LengthColumn, is_grouped, is_missing, looks_like_number, tidy
from ragtune.errors import InputError
from ragtune.limits import MAX_LENGTH, MAX_LENGTHS

Row = tuple[int, list[str]]
"""A line number and its cells."""

Counts = Counter[tuple[int, ...]]

_SAMPLE = 200
"""Rows that decide the layout."""
_TOTAL = re.compile(r"(grand )?(total|sum)s?:?")


def read_table(text: str, name: str, wanted: Sequence[str]) -> Counts:
    """Count the rows of the wanted columns, or of the only column of numbers."""
    if not wanted and (counts := _count_plain(text, name)):
        return counts
    delimiter = _delimiter(text)
    rows = _rows(text, delimiter, name)
    sample = list(itertools.islice(rows, _SAMPLE))
    if not sample:
        raise InputError(f"{name} holds no lengths")
    if len(sample) == 1 and not wanted and any(map(looks_like_number, sample[0][1])):
        return count_rows(((sample[0][0], [cell]) for cell in sample[0][1] if cell.strip()), name)
    start, header, numeric = _layout(sample, wanted)
    if start == len(sample):
        raise InputError(f"{name} holds no lengths")
    names = header or [str(at + 1) for at in range(max(len(cells) for _, cells in sample[start:]))]
    # A column of numbers with no name in a header is a data frame's index.
    numeric = [at for at in numeric if at < len(names) and tidy(names[at]) not in ("", "unnamed: 0")] or numeric
    columns = choose_columns(names, numeric, wanted, name)
    body = _body(itertools.chain(sample[start:], rows), header, len(names), columns, name)
    return count_rows(body, name, semicolons=delimiter == ";")


def choose_columns(names: Sequence[str], numeric: Sequence[int], wanted: Sequence[str], name: str) -> list[int]:
    if not wanted:
        if len(numeric) == 1 or len(names) == 1:
            return list(numeric) or [0]
        if not numeric:
            raise InputError(f"{name} has no column of numbers: its columns are {_listing(names)}")
        choices = _listing([names[at] for at in numeric if at < len(names)])
        raise InputError(f"{name} has several columns of numbers: choose with --column from {choices}")
    columns = []
    for column in wanted:
        found = [at for at, given in enumerate(names) if given == column]
        found = found or [at for at, given in enumerate(names) if _folded(given) == _folded(column)]
        if len(found) != 1:
            count = "several columns named" if found else "no column"
            raise InputError(f"{name} has {count} {column!r}: its columns are {_listing(names)}")
        columns.append(found[0])
    return columns


def count_rows(rows: Iterable[Row], name: str, semicolons: bool = False, unit: str = "line") -> Counts:
    """Each different row is parsed once, so that ten million cost little more than reading them."""
    seen: Counter[tuple[str, ...]] = Counter()
    first_line: dict[tuple[str, ...], int] = {}
    for count, (line, cells) in enumerate(rows):
        if count == MAX_LENGTHS:
            check_count(count + 1, name)
        key = tuple(cells)
        first_line.setdefault(key, line)
        seen[key] += 1
    if not seen:
        raise InputError(f"{name} holds no lengths")
    columns = [LengthColumn(cells, semicolons) for cells in zip(*seen, strict=True)]
    counts: Counts = Counter()
    for key, count in seen.items():
        try:
            counts[tuple(column.read(cell) for column, cell in zip(columns, key, strict=True))] += count
        except ValueError as error:
            raise InputError(f"{name}, {unit} {first_line[key]}: {error}") from None
    return counts


def check_count(count: int, name: str) -> None:
    if count > MAX_LENGTHS:
        raise InputError(f"{name} holds more than the limit of {MAX_LENGTHS:,} lengths")


def _count_plain(text: str, name: str) -> Counts | None:
    """The usual file, digits alone on each line, several times quicker. None leaves it to the general reader."""
    if not re.fullmatch(r"(?:[0-9]{1,7}+(?:\n++|\Z))++", text):
        return None
    lengths = np.fromstring(text, np.int64, sep="\n")
    check_count(len(lengths), name)
    if lengths.max() > MAX_LENGTH:
        return None
    return Counter({(length,): count for length, count in enumerate(np.bincount(lengths).tolist()) if count})


def _delimiter(text: str) -> str | None:
    """None for a single column."""
    if declared := re.match(r'"?sep=(.)"?\n', text):
        return declared[1]
    lines = [line for line in text[: 1 << 18].split("\n")[:_SAMPLE] if line.strip() and not _is_comment(line)]
    scores = {}
    for mark in "\t;|, ":
        if any(is_grouped(line, mark) for line in lines) and not all(mark in line.strip() for line in lines):
            continue  # One a line, with thousands separators.
        try:
            rows = [cells for _, cells in _rows("\n".join(lines), mark, "")]
        except InputError:
            continue
        split = [len(cells) > 1 for cells in rows if any(map(looks_like_number, cells))]
        if split and sum(split) * 2 > len(split) and not (mark == "," and _has_decimal_commas(lines)):
            scores[mark] = sum(split) * 2 > len(lines)
    return max(scores, key=scores.__getitem__, default=None)


def _has_decimal_commas(lines: Sequence[str]) -> bool:
    """`12,0` under a header of one name is a number, not two."""
    return "," not in lines[0] and all(re.fullmatch(r"\s*\d+(,0+)?\s*", line) for line in lines[1:])


def _rows(text: str, delimiter: str | None, name: str) -> Iterator[Row]:
    """The rows that are neither blank nor comments."""
    lines = io.StringIO(text)
    if delimiter in (None, " "):
        for number, line in enumerate(lines, 1):
            if (line := line.strip()) and not _is_comment(line):
                yield number, line.split() if delimiter else [line]
        return
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 26))  # A table may hold the texts beside their lengths.
    reader, number = csv.reader(lines, delimiter=str(delimiter), skipinitialspace=True, strict=False), 1
    try:
        for cells in reader:
            if "".join(cells).strip() and not (_is_comment(cells[0]) and not "".join(cells[1:]).strip()):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {number}: {error}") from None


def _is_comment(line: str) -> bool:
    return line.startswith("#") and not is_missing(line)


def _layout(sample: Sequence[Row], wanted: Sequence[str]) -> tuple[int, list[str] | None, list[int]]:
    """Where the data starts, the header above it, and which columns hold numbers."""
    rows = [cells for _, cells in sample]
    with_numbers = [cells for cells in rows if any(map(looks_like_number, cells))]
    votes = Counter(at for cells in with_numbers for at, cell in enumerate(cells) if looks_like_number(cell))
    numeric = sorted(at for at, count in votes.items() if count * 2 > len(with_numbers))
    for at, cells in enumerate(rows):
        if wanted and not looks_like_number(wanted[0]) and _folded(wanted[0]) in map(_folded, cells):
            following = rows[at + 1] if at + 1 < len(rows) else []
            if _folded(wanted[0]) not in map(_folded, following):
                return at + 1, cells, numeric

    def is_data(cells: list[str]) -> bool:
        values = [cells[at] for at in numeric or [0] if at < len(cells)]
        return any(map(looks_like_number, values)) or (len(cells) == 1 and any(map(is_missing, values)))

    start = next((at for at, cells in enumerate(rows) if is_data(cells)), len(rows))
    width = len(with_numbers[-1]) if with_numbers else 1
    # A title may hold a number, such as a year. A header then follows it, wider or after a blank line.
    for at in range(start + 1, min(len(rows) - 1, 8)):
        set_apart = sample[at][0] > sample[at - 1][0] + 1 or all(_filled(cells) < width for cells in rows[:at])
        if width > 1 and set_apart and _filled(rows[at]) >= width and not any(map(looks_like_number, rows[at])):
            start = at + 1
            break
    if not numeric:
        start = min(len(rows), 1)
    while start > 0 and _is_faulty_data(sample, start - 1, width):
        start -= 1
    has_header = start > 0 and len(rows[start - 1]) > max(numeric, default=0)
    return start, rows[start - 1] if has_header else None, numeric


def _is_faulty_data(sample: Sequence[Row], at: int, width: int) -> bool:
    """Whether a row just above the numbers is the first row of data, with a fault, and not the header."""
    line, cells = sample[at]
    is_under_another = at > 0 and sample[at - 1][0] == line - 1
    if width > 1:
        return is_under_another and _filled(sample[at - 1][1]) >= width and len(cells) >= width
    return re.search(r"^\d|(?<=\s)\d+$" if is_under_another else r"^\d\S*$", tidy(cells[0])) is not None


def _body(rows: Iterable[Row], header: list[str] | None, width: int, columns: list[int], name: str) -> Iterator[Row]:
    held: Row | None = None
    for row in rows:
        line, cells = row
        if cells == header:
            continue  # Files joined end to end.
        if len(cells) > width and "".join(cells[width:]).strip():
            raise InputError(f"{name}, line {line}: {len(cells)} cells where there are {width} columns")
        if held:
            yield _picked(held, columns)
        held = row
    if held:
        if any(_TOTAL.fullmatch(tidy(cell)) for cell in held[1]):
            raise InputError(f"{name}, line {held[0]}: this row is a total, not a length: remove it")
        yield _picked(held, columns)


def _picked(row: Row, columns: list[int]) -> Row:
    line, cells = row
    return line, [cells[at] if at < len(cells) else "" for at in columns]


def _filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "", tidy(name))


def _listing(names: Sequence[str]) -> str:
    return ", ".join(name.strip()[:40] for name in names[:30]) + (", ..." if len(names) > 30 else "")
