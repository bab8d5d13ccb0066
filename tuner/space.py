"""Knobs, schedules, and the space of schedules that a back end offers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

Value = int | str | bool


@dataclass(frozen=True)
class Knob:
    name: str
    choices: tuple[Value, ...]
    default: Value
    help: str


class Schedule(Mapping[str, Value]):
    """A frozen value for every knob. `dict(schedule)` is its JSON form."""

    def __init__(self, values: Mapping[str, Value]) -> None:
        self._values = dict(sorted(values.items()))

    def __getitem__(self, name: str) -> Value:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(tuple(self._values.items()))

    def __repr__(self) -> str:
        return f"Schedule({self._values})"


@dataclass(frozen=True)
class Space:
    knobs: tuple[Knob, ...]
    objection: Callable[[Schedule], str | None]
    """Why a combination of choices cannot be built, or None if it can."""

    @property
    def default(self) -> Schedule:
        return Schedule({knob.name: knob.default for knob in self.knobs})
