"""Python's values as C. A user's name is only ever a string, and never an identifier."""

from __future__ import annotations

import string
from collections.abc import Iterable

_PLAIN = frozenset((string.ascii_letters + string.digits + " _.,:;-+=<>()[]`'").encode())


def escaped(text: str) -> str:
    """Nothing in it can end a string or a comment, continue a line or be a trigraph."""
    return "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in text.encode(errors="replace"))


def quoted(text: str) -> str:
    return f'"{escaped(text)}"'


def structure(**fields: str | int | None) -> str:
    """An initialiser. A field that is None is left out, and so is 0."""
    given = {name: int(value) if isinstance(value, bool) else value for name, value in fields.items()}
    return "{" + ", ".join(f".{name} = {value}" for name, value in given.items() if value is not None) + "}"


def array_of(kind: str, items: Iterable[str | int]) -> str:
    """A pointer to constants of this type, which is null if there are none."""
    listed = ",\n".join(map(str, items))
    return f"({kind} const[]){{{listed}}}" if listed else "0"
