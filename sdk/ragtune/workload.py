"""A workload: an operator and the shapes that it meets."""

from __future__ import annotations

import functools
import hashlib
import json
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, ValidationError, ValidationInfo, field_validator

from ragtune import sampling
from ragtune.errors import InputError
from ragtune.operators import Operator
from ragtune.shapes import Shapes
from ragtune.validation import Counted, explain

HASH_VERSION = 1


class Workload(Counted):
    """An operator and its shapes. Two spellings of one workload are equal, and have one hash."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    operator: Operator
    shapes: Shapes

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise InputError(explain(error.errors())) from None

    @field_validator("shapes")
    @classmethod
    def _canonical_shapes(cls, shapes: Shapes, info: ValidationInfo) -> Shapes:
        operator = info.data.get("operator")
        if not operator:
            return shapes
        if unknown := set(shapes.indices or ()) - set(operator.drawn_inputs):
            choices = ", ".join(operator.drawn_inputs) or "this operator has none"
            raise ValueError(f"indices names {reprlib.repr(min(unknown))}, which is no input with indices: {choices}")
        return shapes.canonical_for(operator.offsets_arguments, operator.segments)

    @classmethod
    def parse(cls, value: object) -> Workload:
        """Check the JSON form of a workload. Raises InputError."""
        if isinstance(value, Workload):
            return value
        if not isinstance(value, Mapping):
            raise InputError(f"a workload is a JSON object with an operator and shapes, not {reprlib.repr(value)}")
        if "kind" in value and "operator" not in value:
            raise InputError('this is an operator alone: a workload holds it as {"operator": {...}, "shapes": {...}}')
        return cls(**{str(name): field for name, field in value.items()})

    def to_json(self) -> dict[str, Any]:
        """The canonical form, which `parse` reads back."""
        return {"operator": self.operator.canonical(), "shapes": self.shapes.to_json()}

    @functools.cached_property
    def hash(self) -> str:
        return _digest(self.to_json())

    @property
    def operator_hash(self) -> str:
        return _digest({"operator": self.operator.canonical()})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Workload) and self.hash == other.hash

    def __hash__(self) -> int:
        return int(self.hash[:15], 16)

    def batch_sizes(self) -> dict[int, float]:
        """The weight of each batch size, smallest size first. They sum to 1."""
        return sampling.batch_weights(self.shapes)

    def draw(
        self, batch_size: int, count: int, seed: int, held_out: bool = False
    ) -> list[dict[str, NDArray[np.int64]]]:
        """`count` batches, each the lengths of its segments by offsets argument.

        `held_out` draws from a stream of its own; of recorded batches, from a quarter that is otherwise never drawn,
        if there are four different ones of this size.
        """
        batches = sampling.draw(self.shapes, batch_size, count, seed, held_out)
        return [self._by_argument(batch) for batch in batches]

    def quantiles(self, count: int) -> dict[str, NDArray[np.int64]]:
        """`count` evenly spaced lengths that stand for the distribution, by offsets argument."""
        return self._by_argument(sampling.rows_at(self.shapes, (np.arange(count) + 0.5) / count))

    def _by_argument(self, rows: NDArray[np.int64]) -> dict[str, NDArray[np.int64]]:
        arguments = self.operator.offsets_arguments
        return {name: rows[:, sorted(arguments).index(name)].copy() for name in arguments}


def _digest(form: dict[str, Any]) -> str:
    text = json.dumps({"version": HASH_VERSION, **form}, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
