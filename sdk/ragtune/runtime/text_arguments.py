"""Checks of what users give to a model's methods for text. Each error names the place of the fault."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from numbers import Integral
from typing import Any

from ragtune.errors import InputError

Entry = tuple[str, ...]
"""One text, or a pair."""


def checked_text(text: Any, place: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{place} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place} is not valid Unicode: it has a lone surrogate at {error.start}") from None
    return text


def checked_texts(texts: Any, name: str = "texts") -> list[Entry]:
    items = _items(texts, f"{name} must be a list of strings")
    return [(checked_text(text, f"{name}[{at}]"),) for at, text in enumerate(items)]


def checked_pairs(pairs: Any) -> list[Entry]:
    items = _items(pairs, "pairs must be a list of pairs of strings")
    return [_checked_pair(pair, f"pairs[{at}]") for at, pair in enumerate(items)]


def checked_texts_or_pairs(texts: Any) -> list[Entry]:
    """A pair may also be as transformers' pipeline takes it: {"text": ..., "text_pair": ...}."""
    entries: list[Entry] = []
    for at, item in enumerate(_items(texts, "texts must be a list of strings, or of pairs")):
        place = f"texts[{at}]"
        if isinstance(item, Mapping):
            if item.keys() - {"text_pair"} != {"text"}:
                raise InputError(f"{place} must have the key 'text', and may have 'text_pair', not {list(item)}")
            entries.append(tuple(checked_text(item[key], f"{place}[{key!r}]") for key in sorted(item)))
        elif isinstance(item, Iterable) and not isinstance(item, str | bytes):
            entries.append(_checked_pair(item, place))
        else:
            entries.append((checked_text(item, place),))
    return entries


def check_count(name: str, value: Any, most: int | None = None) -> None:
    """None passes."""
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if value is not None and not (is_whole and 1 <= value <= (most or value)):
        raise InputError(f"{name} must be a whole number from 1{f' to {most}' if most else ''}, not {value!r}")


def check_flag(name: str, value: Any) -> None:
    """None passes."""
    if value is not None and not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}")


def _checked_pair(pair: Any, place: str) -> Entry:
    both = _items(pair, f"{place} must be a pair of strings")
    if len(both) != 2:
        raise InputError(f"{place} must be a pair of strings, not {len(both)} of them")
    return tuple(checked_text(text, f"{place}[{side}]") for side, text in enumerate(both))


def _items(values: Any, rule: str) -> list[Any]:
    if isinstance(values, str):
        raise InputError(f"{rule}, not one string")
    if isinstance(values, bytes | Mapping | Set) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise InputError(f"{rule}, not {type(values).__name__}")
    return list(values)
