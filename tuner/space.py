"""Knobs, schedules, and the space of schedules that a back end offers."""

from __future__ import annotations

import functools
import itertools
import json
import math
import random
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ragtune.errors import InputError
from tuner import portfolio
from tuner.ops.samples import Lengths

KnobValue = int | str | bool

_ATTEMPTS = 2000
"""Draws before a space counts as having no legal schedule within reach."""


@dataclass(frozen=True)
class Knob:
    name: str
    choices: tuple[KnobValue, ...]
    default: KnobValue
    help: str

    def neighbours(self, value: KnobValue) -> tuple[KnobValue, ...]:
        """The next smaller and larger size, or every other choice if the choices have no order."""
        if all(type(choice) is int for choice in self.choices):
            sizes = sorted(self.choices)
            at = sizes.index(value)
            return (*sizes[max(at - 1, 0) : at], *sizes[at + 1 : at + 2])
        return tuple(choice for choice in self.choices if choice != value)

    def parse(self, given: object) -> KnobValue:
        """The choice that a JSON value, or its text from a command line, stands for."""
        for choice in self.choices:
            if _text(choice) == _text(given):
                return choice
        choices = ", ".join(_text(choice) for choice in self.choices)
        raise InputError(f"the knob {self.name} cannot be {given!r}: the choices are {choices}")


class Schedule(Mapping[str, KnobValue]):
    """A frozen value for every knob. `dict(schedule)` is its JSON form."""

    def __init__(self, values: Mapping[str, KnobValue]) -> None:
        self._values = dict(sorted(values.items()))

    def __getitem__(self, name: str) -> KnobValue:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __eq__(self, other: object) -> bool:
        return self._values == other._values if isinstance(other, Schedule) else super().__eq__(other)

    def __hash__(self) -> int:
        return hash(tuple(self._values.items()))

    def __repr__(self) -> str:
        return f"Schedule({self._values})"

    def changed(self, values: Mapping[str, KnobValue]) -> Schedule:
        return Schedule({**self._values, **values})


@dataclass(frozen=True)
class Space:
    knobs: tuple[Knob, ...]
    objection: Callable[[Schedule], str | None]
    """Why a combination of choices cannot be built, or None if it can."""
    swappable: tuple[str, ...] = ()
    """The knobs that a portfolio may set otherwise for short sequences. Portfolios are paired, never sampled."""
    code_key: Callable[[Schedule], Hashable] = lambda schedule: schedule
    """Equal for legal schedules that compile to the same code, of which a search need try only one."""
    algorithm: tuple[str, ...] = ()
    """The knobs that choose an algorithm or a structure. The others choose its tiles."""
    reached: Callable[[Any, Lengths], Hashable] = lambda code, lengths: code
    """Of a code key, the part that segments of these lengths run."""
    renamed: Callable[[Mapping[str, object]], Mapping[str, object]] = lambda given: given
    """A user's knobs, with any of an earlier release in today's terms."""

    @property
    def default(self) -> Schedule:
        return Schedule({knob.name: knob.default for knob in self.knobs})

    @property
    def size(self) -> int:
        """Combinations of choices, legal or not."""
        return math.prod(len(knob.choices) for knob in self.knobs)

    def __contains__(self, schedule: Schedule) -> bool:
        knobs = self._all_knobs
        return (
            all(knob.name in schedule for knob in self.knobs)
            and all(name in knobs and value in knobs[name].choices for name, value in schedule.items())
            and self.objection(schedule) is None
        )

    def __iter__(self) -> Iterator[Schedule]:
        """Every legal schedule."""
        names = [knob.name for knob in self.knobs]
        for values in itertools.product(*(knob.choices for knob in self.knobs)):
            schedule = Schedule(dict(zip(names, values, strict=True)))
            if self.objection(schedule) is None:
                yield schedule

    def for_lengths(self, lengths: Lengths) -> Space:
        """The same space, in which schedules that differ only for other lengths count as one."""
        return replace(self, code_key=lambda schedule: self.reached(self.code_key(schedule), lengths))

    def simplest(self, schedule: Schedule) -> Schedule:
        """With the default for each knob that changes nothing."""
        code = self.code_key(schedule)
        for knob in (knob for knob in self.knobs if schedule[knob.name] != knob.default):
            simpler = schedule.changed({knob.name: knob.default})
            if self.objection(simpler) is None and self.code_key(simpler) == code:
                schedule = simpler
        return schedule

    def algorithm_of(self, schedule: Schedule) -> dict[str, KnobValue]:
        """The schedule's knobs that choose an algorithm, with a portfolio's threshold if it switches between two."""
        own = {name: schedule[name] for name in schedule if name.removeprefix(portfolio.PREFIX) in self.algorithm}
        switches = any(name.startswith(portfolio.PREFIX) for name in own)
        return own | {portfolio.THRESHOLD: schedule[portfolio.THRESHOLD]} if switches else own

    def sample(self, rng: random.Random) -> Schedule:
        """A legal schedule, drawn uniformly; the default if the legal ones are too rare to find."""
        for _ in range(_ATTEMPTS):
            schedule = Schedule({knob.name: rng.choice(knob.choices) for knob in self.knobs})
            if self.objection(schedule) is None:
                return schedule
        return self.default

    def neighbours(self, schedule: Schedule) -> list[Schedule]:
        """The legal schedules that are one step of one knob away."""
        steps = (
            schedule.changed({knob.name: value})
            for knob in self.knobs
            for value in knob.neighbours(schedule[knob.name])
        )
        return [step for step in steps if self.objection(step) is None]

    def parse(self, given: Mapping[str, object]) -> Schedule:
        """A user's schedule. Knobs that it leaves out take their defaults."""
        schedule = self.default.changed(self._choices(given))
        if objection := self.objection(schedule):
            raise InputError(f"this schedule cannot be built: {objection}")
        return schedule

    def adapt(self, schedule: Schedule) -> Schedule | None:
        """Another space's schedule, with the default for whatever does not apply here. None if that is not legal."""
        kept = {knob.name: schedule[knob.name] for knob in self.knobs if schedule.get(knob.name) in knob.choices}
        return next((each for each in (schedule, self.default.changed(kept)) if each in self), None)

    def fix(self, given: Mapping[str, object]) -> Space:
        """The space with these knobs held still. Its default is the legal schedule nearest to the old default."""
        held = self._choices(given)
        knobs = tuple(
            replace(knob, choices=(held[name],), default=held[name]) if name in held else knob
            for name, knob in self._all_knobs.items()
            if name in held or knob in self.knobs
        )
        space = replace(self, knobs=knobs, swappable=() if portfolio.is_portfolio(held) else self.swappable)
        if objection := self.objection(space.default):
            default = space._nearest_legal()
            if default is None:
                settings = ", ".join(f"{name}={_text(value)}" for name, value in held.items())
                raise InputError(f"no schedule with {settings} can be built: {objection}")
            return replace(space, knobs=tuple(replace(knob, default=default[knob.name]) for knob in knobs))
        return space

    @functools.cached_property
    def _all_knobs(self) -> dict[str, Knob]:
        """With those that only a portfolio has."""
        short = [replace(k, name=portfolio.PREFIX + k.name) for k in self.knobs if k.name in self.swappable]
        threshold = Knob(portfolio.THRESHOLD, portfolio.THRESHOLDS, 32, "lengths below this take the short knobs")
        return {knob.name: knob for knob in (*self.knobs, *short, *([threshold] if short else []))}

    def _choices(self, given: Mapping[str, object]) -> dict[str, KnobValue]:
        if not isinstance(given, Mapping):
            raise InputError(f"a schedule is an object of knobs and their values, not {type(given).__name__}")
        knobs, given = self._all_knobs, self.renamed(given)
        for name in given:
            if name not in knobs:
                raise InputError(f"there is no knob {name!r}: the knobs are {', '.join(k.name for k in self.knobs)}")
        return {name: knobs[name].parse(value) for name, value in given.items()}

    def _nearest_legal(self) -> Schedule | None:
        """Breadth first from the default, then by chance."""
        queue, seen = [self.default], {self.default}
        for schedule in itertools.islice(queue, _ATTEMPTS):
            if self.objection(schedule) is None:
                return schedule
            for knob in self.knobs:
                steps = [schedule.changed({knob.name: value}) for value in knob.neighbours(schedule[knob.name])]
                queue.extend(step for step in steps if step not in seen)
                seen.update(steps)
        drawn = self.sample(random.Random(0))
        return drawn if drawn in self else None


def _text(value: object) -> str:
    if isinstance(value, str):
        return value.strip().lower()
    return json.dumps(value, default=repr)
