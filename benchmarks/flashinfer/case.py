"""What a family makes of a definition, and the pieces that the families share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks.flashinfer.definition import Definition
from ragtune.runtime.arrays import Array

Fields = dict[str, Any]

FLOAT8_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
"""A kernel takes float8 as bytes, and looks each up in this table."""


@dataclass(frozen=True)
class Case:
    operator: Fields
    """Its outputs have the definition's names."""
    inputs: Mapping[str, Array]
    """The reference's."""
    arguments: Mapping[str, Any]
    """The kernel's: views of the inputs, and their indices in another format."""
    note: str = ""
    is_ranking: bool = False
    """Whether each row of the result is sorted by a score, so that rounding may swap two neighbours."""
    resized: Definition | None = None
    """The definition that the inputs are for, if the real one is too large."""


class Inexpressible(Exception):
    """Says what the language would need."""


def expression(
    definition: Definition, dims: Fields, inputs: Fields, compute: Sequence[str], also: Sequence[Fields] = ()
) -> Fields:
    """An input is a string of one-letter dimensions, and has the definition's type, or else is given in full.

    The operator's type is float32, so that a product rounds nothing that the reference does not.
    """
    typed = {
        name: {"dims": list(of), "dtype": _stored_type(definition, name)} if isinstance(of, str) else of
        for name, of in inputs.items()
    }
    outputs = [{"name": name, "dtype": spec.dtype} for name, spec in definition.outputs.items()]
    return {"kind": "expression", "dims": dims, "inputs": typed, "compute": compute, "outputs": [*outputs, *also]}


def _stored_type(definition: Definition, name: str) -> str:
    dtype = definition.inputs[name].dtype
    return "uint8" if dtype == "float8_e4m3fn" else dtype


def as_stored(inputs: Mapping[str, Array], names: Mapping[str, Any]) -> dict[str, Array]:
    """Those of the inputs that are named, with float8 viewed as bytes."""
    return {
        name: values.view(np.uint8) if values.dtype == ml_dtypes.float8_e4m3fn else values
        for name, values in inputs.items()
        if name in names
    }


def offsets_of(lengths: Sequence[int] | Array) -> Array:
    return np.concatenate([[0], np.cumsum(lengths)])


def softplus(term: str) -> str:
    return f"(maximum({term}, 0) + log(1 + exp(-abs({term}))))"
