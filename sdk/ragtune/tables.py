"""Finding the lengths in a table: one a line, or delimited, with or without a header and a title."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ragtune import files
from ragtune.cells import LengthColumn, is_grouped, is_missing, looks_like_number, tidy
from ragtune.columns import ColumnError, TableColumn, choose_columns, folded, has_numbers, has_only_numbers
from ragtune.errors import InputError
from ragtune.files import check_count
from ragtune.limits import MAX_LENGTH, MAX_LENGTHS

Row = tuple[int, list[str]]
"""A line number and its cells."""
Picked = tuple[int, tuple[str, ...]]
"""A line number and the cells of the chosen columns."""

Counts = Counter[tuple[int, ...]]

_SAMPLE = 200
"""Rows that decide the layout."""
_SUMMARY = re.compile(
    r"((grand|sub|overall|column) ?)?"
    r"((total|sum|average|avg|mean|median|min|minimum|max|maximum|count|std|stdev|stddev|standard deviation)s?"
    r"|all|overall|summary|p(50|75|90|95|99)|\d\d(%|th percentile)"
    r"|summe|gesamt|mittelwert|durchschnitt|somme|moyenne|promedio|m[eé]dia|totale|итого|合[计計]|[总總][计計]|平均[值値]?)"
    r"( (of|all|dev|length|len|token|word|size|count|row|value)s?)*"
)
DECLARED = re.compile(r'"?sep=(.)"?\n')
"""Excel's first line, which names the delimiter."""
_LEADING_ZERO = re.compile(r"0\d\d")
"""No number is written so, unless it follows a thousands separator."""


def read_table(text: str, name: str, wanted: Sequence[str]) -> tuple[Counts, list[str]]:
    """Count the rows of the wanted columns, or of the column of lengths. Also gives the names of those it used."""
    if not wanted and (counts := _count_plain(text, name)):
        return counts, []
    delimiter = _delimiter(text)
    check_count(_fewest_lengths(text, delimiter), name)
    rows = _rows(text, delimiter, name)
    if DECLARED.match(text):
        next(rows, None)
    sample = _without_gap_above_header(list(itertools.islice(rows, _SAMPLE)))
    if not sample:
        raise InputError(f"{name} holds no lengths")
    if len(sample) == 1 and not wanted and has_numbers(sample[0][1]):
        return _count_one_line(sample[0], delimiter, name), []
    start, header, numeric = _layout(sample, wanted)
    if start == len(sample):
        raise InputError(f"{name} holds no lengths")
    names = header or [str(at + 1) for at in range(max(len(cells) for _, cells in sample[start:]))]
    if not wanted and delimiter and all(is_grouped(delimiter.join(cells), delimiter) for _, cells in sample):
        row = f"{name}, line {sample[0][0]}: {delimiter.join(sample[0][1])}"
        raise ColumnError(f"{row} may be one length or several. If it is one, put a header above it. If not", names)
    columns = choose_columns(_columns_of(names, numeric, sample[start:]), wanted, name)
    body = _body(itertools.chain(sample[start:], rows), header, len(names), columns, name)
    counts = count_rows(body, name, semicolons=delimiter == ";")
    return counts, [names[at] for at in columns if header or len(names) > 1]


def _columns_of(names: Sequence[str], numeric: Sequence[int], data: Sequence[Row]) -> list[TableColumn]:
    columns = [[cells[at] if at < len(cells) else "" for _, cells in data] for at in range(len(names))]
    places = {at for at, cells in enumerate(columns) if at in numeric or has_only_numbers(cells)}
    # A column of numbers with no name in a header is a data frame's index.
    places = {at for at in places if tidy(names[at]) not in ("", "unnamed: 0")} or places
    return [TableColumn(names[at], cells, at in places) for at, cells in enumerate(columns)]


def check_not_summary(cells: Iterable[str], place: str) -> None:
    """For the last row, where spreadsheets put totals and averages."""
    for label in cells:
        if len(label) < 60 and _SUMMARY.fullmatch(" ".join(re.findall(r"[\w%]+", tidy(label)))):
            raise InputError(
                f"{place}: this row is a total or another summary ({label.strip()}), not a length: remove it"
            )


def count_rows(rows: Iterable[Picked], name: str, semicolons: bool = False, unit: str = "line") -> Counts:
    """Each different row is parsed once, so that ten million cost little more than reading them."""
    seen: dict[tuple[str, ...], int] = {}
    first_lines = []
    for line, key in itertools.islice(rows, MAX_LENGTHS + 1):
        if key in seen:
            seen[key] += 1
        else:
            seen[key] = 1
            first_lines.append(line)
            if not all(map(looks_like_number, key)):  # A corpus given by mistake is refused at its first text.
                _read(key, [LengthColumn(key)] * len(key), name, unit, line)
    check_count(sum(seen.values()), name)
    if not seen:
        raise InputError(f"{name} holds no lengths")
    columns = [LengthColumn(cells, semicolons) for cells in zip(*seen, strict=True)]
    counts: Counts = Counter()
    for line, (key, count) in zip(first_lines, seen.items(), strict=True):
        counts[_read(key, columns, name, unit, line)] += count
    return counts


def _read(cells: Sequence[str], columns: Sequence[LengthColumn], name: str, unit: str, line: int) -> tuple[int, ...]:
    try:
        return tuple(map(LengthColumn.read, columns, cells))
    except ValueError as error:
        raise InputError(f"{name}, {unit} {line}: {error}") from None


def _fewest_lengths(text: str, delimiter: str | None) -> int:
    """A quick count that errs low, so that a file far past the limit is refused without being read through."""
    lines = text.count("\n")
    across = text.count(delimiter) // (lines + 1) if delimiter else 0
    if lines <= MAX_LENGTHS or '"' in text:  # A quoted cell may hold line breaks.
        return across
    return lines - 2 * text.count("\n\n") - text.count("\n#") - _SAMPLE


def _count_one_line(row: Row, delimiter: str | None, name: str) -> Counts:
    line, cells = row
    if delimiter in (",", " ") and (group := next(filter(_LEADING_ZERO.fullmatch, cells), None)):
        raise InputError(f"{name}, line {line}: {group} seems to follow a thousands separator: put one length a line")
    return count_rows(((line, (cell,)) for cell in cells if cell.strip()), name)


def _count_plain(text: str, name: str) -> Counts | None:
    """The usual file, digits alone on each line, several times quicker. None leaves it to the general reader."""
    counts, total = np.zeros(MAX_LENGTH + 1, np.int64), 0
    for piece in files.pieces(text):
        if not re.fullmatch(r"\n*+(?:[0-9]{1,7}+(?:\n++|\Z))++", piece):
            return None
        lengths = np.fromstring(piece, np.int64, sep="\n")
        total += len(lengths)
        check_count(total, name)
        if lengths.max() > MAX_LENGTH:
            return None
        np.add.at(counts, lengths, 1)
    return Counter({(length,): int(counts[length]) for length in np.flatnonzero(counts).tolist()})


def _delimiter(text: str) -> str | None:
    """None for a single column."""
    if declared := DECLARED.match(text):
        return declared[1]
    filled = [line for line in text[: 1 << 18].split("\n")[:_SAMPLE] if line.strip()]
    lines = [line for line in filled if not _is_comment(line)]
    if len(lines) == 1 and not re.search(r"\d", lines[0]):
        lines = filled[filled.index(lines[0]) :]  # Under this header, rows start with ids such as #1.
    scores = {}
    for mark in "\t;|, ":
        if _groups_thousands(mark, lines):
            continue
        try:
            rows = [cells for _, cells in _rows("\n".join(lines), mark, "", is_whole=False)]
        except InputError:
            continue
        split = [len(cells) > 1 for cells in rows if has_numbers(cells)]
        if split and sum(split) * 2 > len(split) and not (mark == "," and _has_decimal_commas(lines)):
            scores[mark] = sum(split) * 2 > len(lines)
    return max(scores, key=scores.__getitem__, default=None)


def _groups_thousands(mark: str, lines: Sequence[str]) -> bool:
    """Whether these are one length a line, with this thousands separator."""
    grouped = [line.strip() for line in lines if is_grouped(line, mark)]
    if len(grouped) == len(lines) and any(f"{mark}0" in line for line in grouped):
        return True
    return bool(grouped) and not all(mark in line.strip() for line in lines)


def _has_decimal_commas(lines: Sequence[str]) -> bool:
    """`12,0` under a header of one name is a number, not two."""
    return "," not in lines[0] and all(re.fullmatch(r"\s*\d+(\.\d{3})*(,0+)?\s*", line) for line in lines[1:])


def _rows(text: str, delimiter: str | None, name: str, is_whole: bool = True) -> Iterator[Row]:
    """The rows that are neither blank nor comments."""
    if delimiter not in (None, " "):
        return delimited_rows(text, str(delimiter), name, is_whole)
    lines = enumerate(map(str.strip, files.lines(text)), 1)
    return ((at, line.split() if delimiter else [line]) for at, line in lines if line and not _is_comment(line))


def delimited_rows(
    text: str, delimiter: str, name: str, is_whole: bool = True, skips_comments: bool = True
) -> Iterator[Row]:
    """The rows that are not blank. Quotes are checked only in a whole file."""
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 26))  # A table may hold the texts beside their lengths.
    reader, number = csv.reader(files.lines(text), delimiter=delimiter, skipinitialspace=True, strict=False), 1
    again, checked = files.lines(text), 0
    try:
        for cells in reader:
            last = reader.line_num
            if last > number and is_whole:
                _check_quotes(itertools.islice(again, number - 1 - checked, last - checked), delimiter)
                checked = last
            if "".join(cells).strip() and not (skips_comments and cells[0][:1] == "#" and _is_comment_row(cells)):
                yield number, cells
            number = last + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {number}: {error}") from None


def _check_quotes(lines: Iterable[str], delimiter: str) -> None:
    """A row that runs over several lines must be quoted properly: a stray quote would hide the rows below it."""
    try:
        next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        raise csv.Error("a quote opens here and does not close at the end of a cell: remove or double it") from None


def _is_comment_row(cells: Sequence[str]) -> bool:
    return _is_comment(cells[0]) and not "".join(cells[1:]).strip()


def _is_comment(line: str) -> bool:
    return line.startswith("#") and not is_missing(line)


def _without_gap_above_header(sample: list[Row]) -> list[Row]:
    """With one column, a spreadsheet writes the blank row between a title and the header as `""`."""
    top = itertools.takewhile(lambda row: len(row[1]) == 1 and not looks_like_number(row[1][0]), sample)
    named = [at for at, (_, cells) in enumerate(top) if not is_missing(cells[0]) and not re.search(r"\d", cells[0])]
    return [row for at, row in enumerate(sample) if at >= max(named, default=0) or row[1] != ['""']]


def _layout(sample: Sequence[Row], wanted: Sequence[str]) -> tuple[int, list[str] | None, list[int]]:
    """Where the data starts, the header above it, and which columns hold numbers."""
    rows = [cells for _, cells in sample]
    with_numbers = [cells for cells in rows if has_numbers(cells)]
    votes = Counter(at for cells in with_numbers for at, cell in enumerate(cells) if looks_like_number(cell))
    numeric = sorted(at for at, count in votes.items() if count * 2 > len(with_numbers))
    for at, cells in enumerate(rows):
        if wanted and not looks_like_number(wanted[0]) and folded(wanted[0]) in map(folded, cells):
            following = rows[at + 1] if at + 1 < len(rows) else []
            if folded(wanted[0]) not in map(folded, following):
                return at + 1, cells, numeric

    def is_data(cells: list[str]) -> bool:
        values = [cells[at] for at in numeric or [0] if at < len(cells)]
        return has_numbers(values) or (len(cells) == 1 and any(map(is_missing, values)))

    start = next((at for at, cells in enumerate(rows) if is_data(cells)), len(rows))
    width = len(with_numbers[-1]) if with_numbers else 1
    # A title may hold a number, such as a year. A header then follows it, wider or after a blank line.
    for at in range(start + 1, min(len(rows) - 1, 8)):
        set_apart = sample[at][0] > sample[at - 1][0] + 1 or all(_filled(cells) < width for cells in rows[:at])
        if width > 1 and set_apart and _filled(rows[at]) >= width and not has_numbers(rows[at]):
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


def _body(rows: Iterable[Row], header: list[str] | None, width: int, columns: list[int], name: str) -> Iterator[Picked]:
    line, cells, above = 0, list[str](), list[str]()
    first, is_single = columns[0], len(columns) == 1
    for number, row in rows:
        if row == header:
            continue  # Files joined end to end.
        line, above, cells = number, cells, row
        if len(cells) != width:
            if "".join(cells[width:]).strip():
                raise InputError(f"{name}, line {line}: {len(cells)} cells where there are {width} columns")
            cells += [""] * (width - len(cells))
        yield line, (cells[first],) if is_single else tuple(cells[at] for at in columns)
    check_not_summary(cells, f"{name}, line {line}")
    if above and above[0].strip() and 0 not in columns and has_only_numbers(cells) and not cells[0].strip():
        raise InputError(f"{name}, line {line}: this last row has no label, so it may be a total: remove or label it")


def _filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
