"""A job's labels: a map of text to text, which means nothing to the service, and by which jobs are found."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping

from ragtune.errors import InputError
from ragtune.limits import MAX_LABEL_KEY, MAX_LABEL_VALUE, MAX_LABELS


def check_labels(labels: object) -> dict[str, str]:
    if not isinstance(labels, Mapping):
        raise InputError(f"labels are a map of text to text, not {reprlib.repr(labels)}")
    if len(labels) > MAX_LABELS:
        raise InputError(f"there are {len(labels):,} labels, and the limit is {MAX_LABELS}")
    for key, value in labels.items():
        _check_label(key, value)
    return dict(labels)


def parse_label(text: str) -> tuple[str, str]:
    """The key ends at the first `=`, so the value may hold more."""
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"a label is KEY=VALUE, not {reprlib.repr(text)}")
    _check_label(key, value)
    return key, value


def _check_label(key: object, value: object) -> None:
    name = reprlib.repr(key)
    if not isinstance(key, str) or not key or "=" in key or any(character < " " for character in key):
        raise InputError(f"a label's key is text that is not empty, and has no = or control character, not {name}")
    if len(key) > MAX_LABEL_KEY:
        raise InputError(f"the label {name} has a key of {len(key):,} characters, and the limit is {MAX_LABEL_KEY}")
    if not isinstance(value, str):
        raise InputError(f"the label {name} must have text as its value, not {reprlib.repr(value)}")
    if len(value) > MAX_LABEL_VALUE:
        limit = MAX_LABEL_VALUE
        raise InputError(f"the label {name} has a value of {len(value):,} characters, and the limit is {limit}")
    # PostgreSQL can store neither a NUL nor half of a surrogate pair.
    if any(character == "\0" or "\ud800" <= character <= "\udfff" for character in key + value):
        raise InputError(f"the label {name} holds a NUL, or text that is not valid Unicode")
