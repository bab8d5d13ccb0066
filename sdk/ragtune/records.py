"""The service's answers."""

from __future__ import annotations

from typing import Any


class Record(dict[str, Any]):
    """A JSON object whose fields also read as attributes. A field that a later service adds simply appears."""

    def __getattr__(self, name: str) -> Any:
        try:
            value = self[name]
        except KeyError:
            raise AttributeError(f"there is no field {name!r}: the fields are {', '.join(self)}") from None
        if isinstance(value, list):
            return [Record(item) if isinstance(item, dict) else item for item in value]
        return Record(value) if isinstance(value, dict) else value
