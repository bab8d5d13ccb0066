"""The four forms of a workload's shapes, and their one canonical form."""

from __future__ import annotations

import functools
import math
import re
import reprlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from operator import length_hint
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, ConfigDict, PlainValidator, model_validator

from ragtune.distributions import Distribution, IndexLawOrName
from ragtune.limits import MAX_BATCH_SIZE, MAX_BATCH_SIZES, MAX_LENGTH, MAX_LENGTHS, MAX_NAMES
from ragtune.validation import AtMost, Counted

DEFAULT_BATCH_SIZE = 32
FORMS = ("lengths", "histogram", "distribution", "batches")

Entry = int | dict[str, int]
"""One segment: its length, or a record of its lengths by offsets argument."""

_WHOLE_TEXT = re.compile(r"\s*(\d{1,19})(?:\.0*)?\s*")


def is_length_key(key: str) -> bool:
    return _WHOLE_TEXT.fullmatch(key.removeprefix("-")) is not None


def are_lengths(entries: Sequence[Any]) -> bool:
    """Whether all are plain lengths within the limit. It is much quicker than a look at each."""
    return set(map(type, entries)) == {int} and min(entries) >= 0 and max(entries) <= MAX_LENGTH


def _whole(value: object, what: str, low: int, high: int) -> int:
    if type(value) is int and low <= value <= high:
        return value
    if isinstance(value, Real) and not isinstance(value, bool):
        number: Any = value
        if low <= number <= high and number == int(number):
            return int(number)
    raise ValueError(f"{what} must be a whole number from {low} to {high:,}, not {reprlib.repr(value)}")


def _key_number(key: object, what: str, low: int, high: int) -> int:
    """JSON keys are text."""
    digits = _WHOLE_TEXT.fullmatch(key) if isinstance(key, str) else None
    return _whole(int(digits[1]) if digits else key, what, low, high)


def _listed(value: object, what: str) -> list[Any]:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list | tuple | range):
        raise ValueError(f"{what} must be a list, not {reprlib.repr(value)}")
    if not 0 < len(value) <= MAX_LENGTHS:
        raise ValueError(f"{what} must hold from 1 to {MAX_LENGTHS:,} entries, not {len(value):,}")
    return list(value)


def _entries(value: object, what: str = "lengths") -> list[Entry]:
    entries = _listed(value, what)
    if are_lengths(entries):
        return entries
    for at, entry in enumerate(entries):
        if isinstance(entry, Mapping):
            _check_record(len(entry))
            entries[at] = {str(name): _whole(n, f"{what}[{at}].{name}", 0, MAX_LENGTH) for name, n in entry.items()}
        else:
            entries[at] = _whole(entry, f"{what}[{at}]", 0, MAX_LENGTH)
    return entries


def _batches(value: object) -> list[list[Entry]]:
    batches = _listed(value, "batches")
    sizes = list(map(length_hint, batches))
    if sum(sizes) > MAX_LENGTHS or max(sizes) > MAX_BATCH_SIZE:
        raise ValueError(f"batches may hold {MAX_LENGTHS:,} lengths in all, and {MAX_BATCH_SIZE:,} each")
    return [_entries(batch, f"batches[{at}]") for at, batch in enumerate(batches)]


def _check_record(lengths: int) -> None:
    if lengths > MAX_NAMES:
        raise ValueError(f"a record has {lengths:,} lengths: the limit is {MAX_NAMES}")


def histogram_key(entry: Entry) -> str:
    """`12`, or `kv_offsets=900,offsets=12` for a record."""
    return str(entry) if isinstance(entry, int) else ",".join(f"{name}={entry[name]}" for name in sorted(entry))


def histogram_entry(key: object) -> Entry:
    if isinstance(key, str) and "=" in key:
        _check_record(key.count(",") + 1)
        pairs = (part.partition("=") for part in key.split(","))
        return {name.strip(): _key_number(length, "a length", 0, MAX_LENGTH) for name, _, length in pairs}
    return _key_number(key, "a length", 0, MAX_LENGTH)


def _histogram(value: object) -> dict[str, int]:
    if not isinstance(value, Mapping):
        raise ValueError(f'must map lengths to counts, as in {{"12": 5}}, not {reprlib.repr(value)}')
    if len(value) > MAX_LENGTHS:
        raise ValueError(f"must hold from 1 to {MAX_LENGTHS:,} entries, not {len(value):,}")
    counts: defaultdict[str, int] = defaultdict(int)
    for given, count in value.items():
        key = histogram_key(histogram_entry(given))
        counts[key] += _whole(count, f"the count of {key}", 0, 10**15)
    if not any(counts.values()):
        raise ValueError("must count at least one length")
    return {key: count for key, count in counts.items() if count}


def _batch_weights(value: object) -> dict[str, int]:
    """Weights as the smallest whole numbers in the same ratio, so that 90:10 and 0.9:0.1 hash alike."""
    weights: dict[int, Fraction] = {}
    if isinstance(value, Mapping):
        _check_size_count(sum(weight != 0 for weight in value.values()) or 1)
        pairs = [(_key_number(size, "a batch size", 1, MAX_BATCH_SIZE), weight) for size, weight in value.items()]
    else:
        sizes = _listed(value, "batch_size") if isinstance(value, list | tuple | np.ndarray) else [value]
        pairs = list(Counter(_whole(size, "a batch size", 1, MAX_BATCH_SIZE) for size in sizes).items())
        _check_size_count(len(pairs))
    for size, weight in pairs:
        if isinstance(weight, bool) or not isinstance(weight, Real) or weight < 0 or not weight < 1e30:
            raise ValueError(f"the weight of {size} must be a number, 0 or more, not {reprlib.repr(weight)}")
        if not weight < 1e-30:
            weights[size] = weights.get(size, Fraction()) + Fraction(str(weight))
    _check_size_count(len(weights))
    scale = math.lcm(*(weight.denominator for weight in weights.values()))
    unit = math.gcd(*(int(weight * scale) for weight in weights.values()))
    return {str(size): int(weights[size] * scale) // unit for size in sorted(weights)}


def _check_size_count(count: int) -> None:
    if not 0 < count <= MAX_BATCH_SIZES:
        raise ValueError(f"must give weight to from 1 to {MAX_BATCH_SIZES} sizes, not {count}")


_BatchSize = int | list[int] | dict[str, float]


@dataclass(frozen=True, eq=False)
class Tabulated:
    """A sample or recorded batches as arrays, with a column for each offsets argument, sorted by name."""

    rows: NDArray[np.int64]
    """The distinct ones, in order."""
    counts: NDArray[np.float64]
    batches: dict[int, NDArray[np.int64]]
    """The recorded ones of each size: lengths by batch, segment and argument."""


class Shapes(Counted):
    """The lengths that an operator meets. Give one of `lengths`, `histogram`, `distribution` and `batches`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    batch_size: Annotated[dict[str, int], BeforeValidator(_batch_weights, _BatchSize)] | None = None
    lengths: Annotated[list[Entry], PlainValidator(lambda value: _entries(value), list[Entry])] | None = None
    histogram: Annotated[dict[str, int], BeforeValidator(_histogram)] | None = None
    distribution: Distribution | None = None
    batches: Annotated[list[list[Entry]], PlainValidator(_batches, list[list[Entry]])] | None = None
    indices: Annotated[dict[str, IndexLawOrName], AtMost(MAX_NAMES)] | None = None
    """By input, how tuning draws its indices."""

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        given = [form for form in FORMS if getattr(self, form) is not None]
        if len(given) != 1:
            raise ValueError(f"give exactly one of {', '.join(FORMS)}; found {' and '.join(given) or 'none'}")
        if self.batches and self.batch_size and set(self.batch_size) != {str(len(batch)) for batch in self.batches}:
            raise ValueError("recorded batches have their own sizes: leave batch_size out")
        return self

    def canonical_for(self, arguments: Sequence[str], segments: int | None) -> Shapes:
        """These shapes with samples counted and everything sorted, checked against an operator's needs."""
        indices = dict(sorted(self.indices.items())) if self.indices else None
        if self.batches:
            batches = [_all_fitted(batch, arguments) for batch in self.batches]
            _check_sizes(map(len, batches), segments)
            batches.sort(key=lambda batch: batch if len(arguments) == 1 else [_row_of(entry) for entry in batch])
            return Shapes.model_construct(batches=batches, indices=indices)
        weights = self.batch_size or {str(segments or DEFAULT_BATCH_SIZE): 1}
        _check_sizes(map(int, weights), segments)
        if self.distribution:
            _fitted(0, arguments)
            return Shapes.model_construct(batch_size=weights, distribution=self.distribution, indices=indices)
        repeats: Iterable[int]
        if self.histogram:
            entries, repeats = list(map(histogram_entry, self.histogram)), self.histogram.values()
        else:
            entries, repeats = _counted(self.lengths or [])
        fitted = _all_fitted(entries, arguments)
        rows = list(map(_row_of, fitted))
        histogram: dict[str, int] = {}
        for _, key, count in sorted(zip(rows, map(histogram_key, fitted), repeats, strict=True)):
            histogram[key] = histogram.get(key, 0) + count
        return Shapes.model_construct(batch_size=weights, histogram=histogram, indices=indices)

    @functools.cached_property
    def tabulated(self) -> Tabulated:
        """Of canonical shapes. It is kept, since a job draws from them many times."""
        if self.histogram:
            rows = np.array([_row_of(histogram_entry(key)) for key in self.histogram], np.int64)
            return Tabulated(rows, np.array(list(self.histogram.values()), np.float64), {})
        by_size: dict[int, list[Sequence[Any]]] = {}
        for batch in self.batches or ():
            by_size.setdefault(len(batch), []).append(batch if type(batch[0]) is int else list(map(_row_of, batch)))
        batches = {size: np.array(same, np.int64).reshape(len(same), size, -1) for size, same in by_size.items()}
        every = np.concatenate([same.reshape(-1, same.shape[2]) for same in batches.values()])
        rows, counts = np.unique(every, return_counts=True, axis=0 if every.shape[1] > 1 else None)
        return Tabulated(rows.reshape(len(counts), -1), counts.astype(np.float64), batches)

    def to_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = self.model_dump(mode="json", exclude_defaults=True)
        if self.batch_size and len(self.batch_size) == 1:
            fields["batch_size"] = int(next(iter(self.batch_size)))
        return fields


def _row_of(entry: Entry) -> tuple[int, ...]:
    """An entry's lengths, in the order of their arguments' names."""
    return (entry,) if isinstance(entry, int) else tuple(entry[name] for name in sorted(entry))


def _counted(entries: list[Entry]) -> tuple[list[Entry], Iterable[int]]:
    """The distinct entries, and how often each occurs."""
    if are_lengths(entries):
        lengths = Counter(entries)
        return list(lengths), lengths.values()
    keys = Counter(map(histogram_key, entries))
    return list(map(histogram_entry, keys)), keys.values()


def _all_fitted(entries: list[Entry], arguments: Sequence[str]) -> list[Entry]:
    if len(arguments) == 1 and dict not in map(type, entries):
        return entries
    return [_fitted(entry, arguments) for entry in entries]


def _fitted(entry: Entry, arguments: Sequence[str]) -> Entry:
    names = sorted(entry) if isinstance(entry, dict) else list(arguments[:1])
    if names != sorted(arguments):
        given = f"a record of {', '.join(names) or 'nothing'}" if isinstance(entry, dict) else "one length"
        raise ValueError(f"this operator needs a length for {' and '.join(arguments)} in each entry, not {given}")
    return entry[arguments[0]] if isinstance(entry, dict) and len(arguments) == 1 else entry


def _check_sizes(sizes: Iterable[int], segments: int | None) -> None:
    for size in sizes:
        if segments is not None and size != segments:
            raise ValueError(f"the batch size must be {segments}, one segment for each of the groups, not {size}")
