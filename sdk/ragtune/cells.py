"""Lengths as people and spreadsheets write them: `12.0`, `1,024`, `1 024`, `1.2e3`."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection
from decimal import Decimal, InvalidOperation

from ragtune.limits import MAX_LENGTH

_MISSING = re.compile(r"|-|n/?a|#n/a|nan|null|none|-?inf(inity)?|#[a-z/0]+[!?]")
_DOTTED_DATE = re.compile(r"\d\d?\.\d\d?\.\d{2,4}|\d{4}\.\d\d?\.\d\d?")
_NUMBER_LIKE = re.compile(r"[-+(]?(?:\d[\d.,'_ ]*|\.\d+)(?:e[-+]?\d+)?[-)]?", re.ASCII)
_PLAIN = re.compile(r"[-+]?(?:\d+[.,]?\d*|\.\d+)(?:e[-+]?\d{1,4})?", re.ASCII)
_GROUPED = re.compile(r"(?P<whole>[-+]?[1-9]\d{0,2}(?P<mark>[.,'_ ])(?:\d{2,3}(?P=mark))*\d{3})(?P<rest>[.,]\d+)?")
_THREE_ZEROS = re.compile(r"\d+[.,]000")


def tidy(cell: str) -> str:
    """A cell without its padding, quotes and typography, in lower case."""
    if cell.isascii() and cell.isdigit():
        return cell
    text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").replace("\u2019", "'").replace("\u200b", "")
    return text.strip().removeprefix('="').strip("\"'\u201c\u201d").strip().casefold()


def looks_like_number(cell: str) -> bool:
    text = tidy(cell)
    return bool(_NUMBER_LIKE.fullmatch(text) and not _DOTTED_DATE.fullmatch(text))


def is_missing(cell: str) -> bool:
    """Empty, or what programs and spreadsheets write in place of a number."""
    return _MISSING.fullmatch(tidy(cell)) is not None


def is_grouped(cell: str, mark: str) -> bool:
    grouped = _GROUPED.fullmatch(tidy(cell))
    return grouped is not None and grouped["mark"] == mark


class LengthColumn:
    """Reads one column's cells. The column as a whole says whether `1.000` is one or a thousand."""

    def __init__(self, cells: Collection[str], semicolons: bool = False) -> None:
        self._all_end_in_zeros = all(_THREE_ZEROS.fullmatch(tidy(cell)) for cell in cells)
        # Spreadsheets separate with semicolons where the comma is the decimal mark, and there a point groups digits.
        self._decimal_mark = "," if semicolons else "."

    def read(self, cell: str) -> int:
        """Raises ValueError with the cause."""
        if len(cell) < 10 and cell.isascii() and cell.isdigit() and int(cell) <= MAX_LENGTH:
            return int(cell)
        text, shown = tidy(cell), cell.strip()[:40]
        if is_missing(text):
            raise ValueError("the length is missing" + (f": found {shown!r}" if text else ""))
        text = self._ungrouped(text, shown)
        try:
            number = Decimal(text.replace(",", ".") if _PLAIN.fullmatch(text) else "?")
        except InvalidOperation:
            raise ValueError(f"{shown!r} is not a length") from None
        if number < 0:
            raise ValueError(f"a length cannot be negative: {shown}")
        if number > MAX_LENGTH:
            raise ValueError(f"{shown} is above the limit of {MAX_LENGTH:,} for a length")
        if number != int(number):
            raise ValueError(f"a length must be a whole number: {shown}")
        return int(number)

    def _ungrouped(self, text: str, shown: str) -> str:
        grouped = _GROUPED.fullmatch(text)
        if not grouped:
            return text
        whole, mark, rest = grouped["whole"], grouped["mark"], grouped["rest"] or ""
        if not rest and whole.count(mark) == 1:
            if mark == self._decimal_mark and self._all_end_in_zeros:
                return text
            if mark == "." and (self._decimal_mark == "." or self._all_end_in_zeros):
                digits = whole.replace(".", "")
                raise ValueError(f"a length must be a whole number: {shown} (if it means {digits}, write it so)")
        return whole.replace(mark, "") + rest
