"""A stored schedule is flat. A knob's value goes to every record that has a field of that name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Record = TypeVar("Record", bound="DataclassInstance")


def read_knobs(kind: type[Record], knobs: Mapping[str, Any]) -> Record:
    """A field that the knobs lack keeps its default."""
    return kind(**{field.name: knobs[field.name] for field in fields(kind) if field.name in knobs})
