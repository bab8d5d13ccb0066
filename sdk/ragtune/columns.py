"""Which column of a table, or field of its records, holds the lengths, and what a column's name says of it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ragtune.cells import is_missing, looks_like_number, tidy
from ragtune.errors import InputError

_LENGTH_WORD = re.compile(r"\w*(len|length|token|tok|word|char|character|frame)s?|sizes?|n")
_OTHER_WORD = re.compile(
    r"(id|uid|idx|index|indice|key|label|class|target|categor(y|ie)|status|code|score|rating|star|price|cost|rank"
    r"|year|month|day|date|time|timestamp|ts|created|latency|duration|second|sec|ms|version|port|pid|seed|epoch"
    r"|offset|indptr|cu|cumulative|position|mask|freq|frequency|percent|temperature|max|limit)s?|row|line|unnamed"
)
_PROSE_OR_RANGE = re.compile(r"\S+\s+\S+\s+\S|\d\s*[-–]\s*\d+$|^\[|[^\x00-\u2e7f]{8}")
_TIMESTAMP = re.compile(r"\d\d:\d\d|^\d{4}-\d\d-\d\d")
_TEXT_NAME = re.compile(r"(text|sentence|prompt|question|query|content|body|message|review|title)s?")
_OTHER_TEXT_NAME = re.compile(r"(passage|document|doc|answer|premise|comment|description|abstract|input)s?|hypothesis")
_FEWEST_RISING = 8


class ColumnError(InputError):
    """A column must be chosen. `cause` and `choices` let a caller with no command line say so in its own words."""

    def __init__(self, cause: str, choices: Sequence[str] = ()) -> None:
        advice = f"choose with --column from {listing(choices)}" if choices else "leave --column out"
        super().__init__(f"{cause}: {advice}")
        self.cause, self.choices = cause, tuple(choices)

    def __reduce__(self) -> tuple[type[ColumnError], tuple[str, Sequence[str]]]:
        return ColumnError, (self.cause, self.choices)


@dataclass(frozen=True)
class TableColumn:
    name: str
    """A nested field's has dots. A table with no header has its columns' places."""
    cells: Sequence[str]
    """The first values."""
    has_numbers: bool
    is_nested: bool = False


def choose_columns(columns: Sequence[TableColumn], wanted: Sequence[str], file: str) -> list[int]:
    """The places of the wanted columns, or of the one that plainly holds the lengths."""
    if wanted:
        return [_find(columns, name, file) for name in wanted]
    numeric = [column for column in columns if column.has_numbers or len(columns) == 1]
    named = [column for column in numeric if names_length(column.name)]
    if len(named) == 1 and [column for column in numeric if not column.is_nested] == named:
        numeric = named
    if not numeric:
        raise InputError(f"{file} has no column of numbers: its columns are {_names(columns)}")
    if len(numeric) > 1:
        raise ColumnError(f"{file} has several columns of numbers", [column.name for column in numeric])
    if objection := _objection(numeric[0], [column for column in columns if column is not numeric[0]]):
        cause = f"{file} may hold no lengths, as its only column of numbers, {_names(numeric)!r}, {objection}"
        raise ColumnError(cause, [column.name for column in columns])
    return [columns.index(numeric[0])]


def _find(columns: Sequence[TableColumn], wanted: str, file: str) -> int:
    found = (
        [at for at, column in enumerate(columns) if column.name == wanted]
        or [at for at, column in enumerate(columns) if folded(column.name) == folded(wanted)]
        or [at for at, column in enumerate(columns) if column.is_nested and column.name.endswith(f".{wanted}")]
    )
    if len(found) != 1:
        count = "several columns named" if found else "no column"
        raise InputError(f"{file} has {count} {wanted!r}: its columns are {_names(columns)}")
    return found[0]


def _objection(column: TableColumn, others: Sequence[TableColumn]) -> str | None:
    """Why these numbers could be something other than lengths."""
    if names_length(column.name):
        return None
    if any(map(_OTHER_WORD.fullmatch, _words(column.name))) or (others and not column.name.strip()):
        return "is named like something else"
    if not others:
        return None
    values = [int(cell) for cell in map(tidy, column.cells) if cell.isdecimal() and len(cell) < 20]
    steps = {after - before for before, after in itertools.pairwise(values)}
    if (len(values) > 2 and steps == {1}) or (len(values) >= _FEWEST_RISING and min(steps) > 0):
        return "counts up as ids do"
    if len(values) > 2 and set(values) <= {0, 1}:
        return "holds only 0 and 1"
    if rival := next(filter(_may_be_what_is_measured, others), None):
        return f"is not named as the length of {_names([rival])!r}"
    return None


def _may_be_what_is_measured(column: TableColumn) -> bool:
    if names_length(column.name) or any(map(_TEXT_NAME.fullmatch, _words(column.name)[-1:])):
        return True
    return any(_PROSE_OR_RANGE.search(cell[:100]) and not _TIMESTAMP.search(cell[:40]) for cell in column.cells)


def names_length(name: str) -> bool:
    """`prompt_tokens` and `rowLength` do; `token_id`, `max_tokens` and `cu_seqlens` do not."""
    words = _words(name)
    is_other = any(map(_OTHER_WORD.fullmatch, words[-1:])) or {"max", "cu", "cumulative"} & set(words)
    return not is_other and any(map(_LENGTH_WORD.fullmatch, words))


def names_other(name: str) -> bool:
    """`_id`, `doc_id` and `label` name something other than texts, even where they hold words."""
    return any(_OTHER_WORD.fullmatch(word) and word != "line" for word in _words(name)[-1:])


def is_usual_name(name: str) -> bool:
    """`text`, `sentence1`, `text_a` and `id` head many tables of texts, and are rare as texts."""
    words = [word for word in _words(name) if len(word) > 1]
    if len(words) != 1 or " " in name.strip():
        return False
    return words[0] in ("id", "idx", "label") or any(
        each.fullmatch(words[0]) for each in (_TEXT_NAME, _OTHER_TEXT_NAME)
    )


def has_numbers(cells: Sequence[str]) -> bool:
    return any(map(looks_like_number, cells))


def has_only_numbers(cells: Sequence[str]) -> bool:
    """Numbers or nothing, so that ids are not taken for lengths that are mostly missing."""
    given = [cell for cell in cells if not is_missing(cell)]
    return bool(given) and all(map(looks_like_number, given))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", tidy(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:200])))


def folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "", tidy(name))


def _names(columns: Sequence[TableColumn]) -> str:
    return listing([column.name for column in columns])


def listing(names: Sequence[str]) -> str:
    listed = ", ".join(name.strip()[:80] for name in names[:30]) + (", ..." if len(names) > 30 else "")
    return listed.encode(errors="backslashreplace").decode()  # A JSON key can hold half a character.
